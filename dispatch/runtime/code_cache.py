"""Machine code for a kernel: from this process, else from disk, else compiled.

An entry is an object file behind its SHA-256, named by a hash of all that went into it and written by renaming.
So racing processes write equal files, and anything damaged, foreign or stale is only a miss.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm
import platformdirs

from ...kernels import lang, runtime
from ...kernels.experts import groups
from ...kernels.gemm import blocking, streaming, tasks
from ...kernels.lang import Variant, compiler_lock
from ...kernels.simd import TIERS, Target
from ..machine import settings, system
from . import interrupts, threads, tracing
from .compilers import Job, crew, symbol_of

T = TypeVar("T")

_ENTRY = re.compile(r"\w+_[0-9a-f]{32}\.o(\.\w+\.tmp)?")
_KERNELS_PER_PROCESS = 6  # another process takes as long to start as about four take to compile
# These have one variant each, so another process can start on them before any call asks.
_RUNTIME = runtime.launch, runtime.worker, runtime.meeting
_OF_PRODUCTS = blocking.blocked, tasks.product_task, streaming.streamed, groups.cut_runs, groups.compute_piece
_addresses: dict[tuple[Variant, Target], int] = {}
compile_listeners: list[Callable[[str], None]] = []  # told a kernel's name before it compiles


def folder() -> Path:
    chosen = os.environ.get("ZENJIT_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("zenjit")


def entries() -> dict[Path, int]:
    """Our own files, with their sizes. The folder may be one that the user keeps other things in."""
    found = {}
    for path in folder().glob("*.o*"):
        with contextlib.suppress(OSError):  # another process has just renamed or removed it
            if _ENTRY.fullmatch(path.name):
                found[path] = path.stat().st_size
    return found


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _read(symbol: str) -> bytes | None:
    try:
        stored = (folder() / f"{symbol}.o").read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _checksum(symbol, stored[32:]) else None


def _write(symbol: str, code: bytes) -> None:
    with contextlib.suppress(OSError):  # a folder that cannot be written costs only a compile in the next process
        folder().mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{symbol}.o.", folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(symbol, code) + code)
            os.chmod(temporary, 0o644)  # an image may be built by one user and run by another
            os.replace(temporary, folder() / f"{symbol}.o")
        finally:
            Path(temporary).unlink(missing_ok=True)


def immortal(thing: Any) -> Any:
    """Keep an object through interpreter shutdown, when pool threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    # llvmlite's memory manager keeps an object's code and constants within reach of each other.
    return immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True))


def _load(variant: Variant, tier: Target) -> int:
    symbol = symbol_of(variant, tier)
    if not _engine().get_function_address(symbol):
        code = _read(symbol)
        if code is None:
            for listener in compile_listeners:
                listener(variant.name)
            code = crew.code_of(symbol) or lang.object_code(variant, tier, symbol)
            _write(symbol, code)
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(symbol)


def _undisturbed(work: Callable[[], T]) -> T:
    def locked() -> T:
        with compiler_lock:
            return work()

    with interrupts.deferred():
        # Another thread would wait for ever for a lock that this one holds.
        return work() if compiler_lock.is_locked() else threads.on_roomy_stack(locked)


@cache
def _float_mode_swapper() -> Callable[[None, int], int]:
    start = time.perf_counter()
    code = _undisturbed(_load_first)
    tracing.pending.compile_seconds += time.perf_counter() - start
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(code)


def _load_first() -> int:
    """Every process loads this kernel first. If it is missing, so are all, and another process is sure to pay."""
    variant, generic, now = runtime.float_mode.bind().variant, TIERS["generic"], settings.current()
    if now.threads > 1 and _read(symbol_of(variant, generic)) is None:
        crew.hire(1)
        common = [(kernel, generic) for kernel in _RUNTIME] + [(kernel, now.isa) for kernel in _OF_PRODUCTS]
        crew.offer([Job(own := Variant(kernel, []), tier, symbol_of(own, tier)) for kernel, tier in common])
    return _load(variant, generic)


def in_default_float_mode(work: Callable[..., T], *arguments: Any) -> T:
    """For work whose numbers are kept for later calls, which must not see this caller's rounding or flushing."""
    swap = _float_mode_swapper()
    mode = swap(None, -1)
    try:
        return work(*arguments)
    finally:
        swap(None, mode)


def compiling(work: Callable[[], T]) -> T:
    """Do work that drives Numba or LLVM, whatever the caller's signal handlers, stack and floating-point mode."""
    return _undisturbed(partial(in_default_float_mode, work))


def address(variant: Variant, tier: Target) -> int:
    """Where the kernel's code lies in this process."""
    if (variant, tier) not in _addresses:
        with _counted():
            _addresses[variant, tier] = compiling(partial(_load, variant, tier))
    return _addresses[variant, tier]


@contextlib.contextmanager
def _counted() -> Iterator[None]:
    spent, start = tracing.pending.compile_seconds, time.perf_counter()
    yield
    tracing.pending.compile_seconds = spent + time.perf_counter() - start


def _jobs(kernels: Iterable[tuple[Variant, Target]]) -> list[Job]:
    """For those that are on no disk."""
    jobs = [Job(*kernel, in_default_float_mode(symbol_of, *kernel)) for kernel in kernels]
    return [job for job in jobs if _read(job.symbol) is None]


def compile_together(kernels: Iterable[tuple[Variant, Target]], cores: int) -> None:
    """Compile these side by side, if many are on no disk or another process is at hand. The slowest come first."""
    unloaded = [kernel for kernel in dict.fromkeys(kernels) if kernel not in _addresses]
    if not crew.processes and (cores < 2 or len(unloaded) < 2 * _KERNELS_PER_PROCESS):
        return
    with _counted(), contextlib.ExitStack() as ending:
        jobs = crew.offer(_jobs(unloaded))
        if (team := min(cores, len(jobs) // _KERNELS_PER_PROCESS)) > 1:
            ending.callback(crew.dismiss)
            crew.hire(team - 1)
        for job in chain(filter(Job.keep, jobs), jobs):  # what no other process has taken, and then the rest
            address(job.variant, job.tier)


# A child forked in the middle of a compile would wait for its lock forever.
system.at_fork(
    before=compiler_lock.acquire,
    after_in_parent=compiler_lock.release,
    after_in_child=compiler_lock.release,
)
