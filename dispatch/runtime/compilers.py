"""Other processes that compile kernels beside this one, since Numba holds the GIL and llvmlite has one lock.

Each is a new interpreter that imports only zenjit, and lives for one batch. Whatever goes wrong with one, its kernels
are left for this process to compile.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from ...kernels import lang
from ...kernels.lang import Kernel, Variant
from ...kernels.simd import Target
from ..machine import isa

# It takes its path from this process before it imports anything of ours.
_SCRIPT = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"
_IMPORTABLE = {"zenjit", "numpy", "ml_dtypes", "builtins", "copyreg", "operator", "_operator"}  # never a user's module
_PROCESS_BYTES = 1 << 30  # of the machine's memory for each; one takes about a sixth of that
_MOST = 7  # with more, a batch only waits for its longest kernel


def symbol_of(variant: Variant, tier: Target) -> str:
    return f"{variant.kernel.name}_{lang.digest(variant, tier)}"


class Job:
    """A kernel to compile. `code` becomes its object file if another process takes it and succeeds."""

    def __init__(self, variant: Variant, tier: Target, symbol: str) -> None:
        self.variant, self.tier, self.symbol = variant, tier, symbol
        self.code: bytes | None = None
        self.done = threading.Event()

    def result(self, deadline: float) -> bytes | None:
        self.done.wait(max(deadline - time.monotonic(), 0))
        return self.code


def taken_from(waiting: deque[Job]) -> Iterator[Job]:
    """Each job goes to one thread."""
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


def _named(module: str, name: str) -> Any:
    __import__(module)
    return getattr(sys.modules[module], name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        named = value.function if isinstance(value, Kernel) else value
        if isinstance(named, type | FunctionType) and named.__module__.partition(".")[0] not in _IMPORTABLE:
            raise pickle.PicklingError(named)
        if isinstance(value, Target):  # without what it has cached
            return Target, tuple(getattr(value, name) for name in value.__dataclass_fields__)
        return (_named, (named.__module__, value.name)) if isinstance(value, Kernel) else NotImplemented


def _request(job: Job) -> bytes | None:
    """None for a kernel that cannot be sent, such as one with a user's own step."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump((job.variant.kernel, job.variant.key, job.tier, job.symbol))
    except Exception:
        return None
    return file.getvalue()


def serve() -> None:
    """The life of the other process. It ends with its input."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    reply = None  # the first says that it is ready
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        request, reply = pickle.load(sys.stdin.buffer), None
        with contextlib.suppress(Exception):  # the caller meets the error itself
            kernel, key, tier, symbol = pickle.loads(request)
            variant = Variant(kernel, key)
            if symbol_of(variant, tier) == symbol:  # or the sources have changed since the caller read them
                reply = lang.object_code(variant, tier, symbol)


def _feed(process: Any, waiting: deque[Job]) -> None:
    def ask(message: Any) -> Any:
        pickle.dump(message, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    if sys.platform != "win32":  # where a program has made it fatal, writing to a dead process would be
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with contextlib.suppress(Exception), process:  # the process may die
        ask([entry for entry in sys.path if isinstance(entry, str)])
        for job in taken_from(waiting):
            try:
                if request := _request(job):
                    job.code = ask(request)
            finally:
                job.done.set()


def _affordable(count: int) -> int:
    # Where Python is embedded or frozen, `sys.executable` is the application.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0
    return min(count, _MOST, isa.usable_cores() - 1, isa.memory_bytes() // _PROCESS_BYTES)


@contextlib.contextmanager
def helping(waiting: deque[Job], count: int) -> Iterator[None]:
    """Meanwhile up to this many processes take jobs from the left."""
    processes, feeders = [], []
    try:
        with contextlib.suppress(OSError, RuntimeError), isa.unbound():  # the system may refuse a process or a thread
            for _ in range(_affordable(count)):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
                processes.append(process)
                feeder = threading.Thread(target=_feed, args=(process, waiting), daemon=True)
                feeder.start()
                feeders.append(feeder)
        yield
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        for feeder in feeders:
            feeder.join(1)  # a forked child may hold its pipe open
