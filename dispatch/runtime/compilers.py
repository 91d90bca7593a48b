"""Other processes that compile kernels beside this one, since Numba holds the GIL and llvmlite has one lock.

Each is a new interpreter that imports only zenjit, and lives until a program is compiled or it has long had
nothing to do. Whatever goes wrong with one, its kernels are left for this process to compile.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from ...kernels import lang
from ...kernels.lang import Kernel, Variant
from ...kernels.simd import Target
from ..machine import system

# It takes its path from this process before it imports anything of ours.
_SCRIPT = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"
_IMPORTABLE = {"zenjit", "numpy", "ml_dtypes", "builtins", "copyreg", "operator", "_operator"}  # never a user's module
_PROCESS_BYTES = 1 << 30  # of the machine's memory for each; one takes about a sixth of that
_MOST = 7  # with more, a batch only waits for its longest kernel
_PATIENCE_SECONDS = 10  # with another process's kernel
_IDLE_SECONDS = 3  # it bridges the loading of a small model's weights


def symbol_of(variant: Variant, tier: Target) -> str:
    return f"{variant.kernel.name}_{lang.digest(variant, tier)}"


class Job:
    """A kernel to compile. `code` becomes its object file if another process takes it and succeeds."""

    def __init__(self, variant: Variant, tier: Target, symbol: str) -> None:
        self.variant, self.tier, self.symbol = variant, tier, symbol
        self.code: bytes | None = None
        self.done = threading.Event()
        self._taken = threading.Lock()

    def take(self) -> bool:
        """True for the first to ask."""
        return self._taken.acquire(blocking=False)

    def keep(self) -> bool:
        """Take it for this process, if no other has."""
        if taken := self.take():
            self.done.set()
        return taken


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


def _affordable(count: int) -> int:
    # Where Python is embedded or frozen, `sys.executable` is the application.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0
    return min(count, _MOST, system.usable_cores() - 1, system.memory_bytes() // _PROCESS_BYTES)


class Crew:
    """The processes and their jobs."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self._jobs: dict[str, Job] = {}
        self._waiting: deque[Job] = deque()
        self._news = threading.Condition()

    def hire(self, count: int) -> None:
        """Start processes until there are this many."""
        # The system may refuse a process or a thread.
        with contextlib.suppress(OSError, RuntimeError), system.unbound():
            for _ in range(_affordable(count) - len(self.processes)):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
                self.processes.append(process)
                threading.Thread(target=self._feed, args=(process,), daemon=True).start()

    def offer(self, jobs: Sequence[Job]) -> list[Job]:
        """They come before all earlier ones. Returns them, or those that already stand for the same kernels."""
        with self._news:
            jobs = [self._jobs.setdefault(job.symbol, job) for job in jobs]
            self._waiting.extendleft(reversed(jobs))
            self._news.notify_all()
        return jobs

    def code_of(self, symbol: str) -> bytes | None:
        """The object file, if another process has begun it and succeeds."""
        job = self._jobs.pop(symbol, None)
        if job and not job.keep() and not job.done.wait(_PATIENCE_SECONDS):
            self.dismiss()
        return job.code if job else None

    def dismiss(self) -> None:
        with self._news:
            processes, self.processes = self.processes, []
            self._waiting.clear()
            self._jobs = {symbol: job for symbol, job in self._jobs.items() if job.code}  # a call may yet ask
            self._news.notify_all()
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def _next(self, process: Any) -> Job | None:
        with self._news:
            while process in self.processes:
                if self._waiting:
                    if (job := self._waiting.popleft()).take():
                        return job
                elif not self._news.wait(_IDLE_SECONDS):
                    break
        return None

    def _feed(self, process: Any) -> None:
        def ask(message: Any) -> Any:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        system.block_broken_pipes()
        with contextlib.suppress(Exception), process, contextlib.ExitStack() as ending:  # the process may die
            ending.callback(self._forget, process)
            ask([entry for entry in sys.path if isinstance(entry, str)])
            while job := self._next(process):
                try:
                    if request := _request(job):
                        job.code = ask(request)
                finally:
                    job.done.set()

    def _forget(self, process: Any) -> None:
        process.kill()
        process.wait()
        with self._news:
            self.processes = [other for other in self.processes if other is not process]


crew = Crew()
atexit.register(crew.dismiss)


def _disown() -> None:
    """A forked child has no feeders. It keeps the parent's processes, since dropping them would warn."""
    _disowned.append(vars(crew).copy())
    Crew.__init__(crew)


_disowned: list[Any] = []
system.at_fork(after_in_child=_disown)
