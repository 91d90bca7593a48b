"""A line under a notebook's cell while zenjit keeps it waiting.

A thread looks at the cell's stack a few times a second. So a call pays nothing, and a wait in native code shows too.
"""

from __future__ import annotations

import contextvars
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any, NamedTuple

import numpy as np

from ... import _ipython as ipython
from ...dispatch.runtime import code_cache, pool
from ...kernels import runtime

QUIET_SECONDS = 2.0  # a shorter wait, such as most first calls have, is not worth a message
_TICK_SECONDS = 0.2
_LINGER_SECONDS = 1.0  # bridges the gaps between the weights of a model, so that the line does not flicker
_PREPARING = {
    "zenjit.dispatch.runtime.compilers": "compiling",
    "zenjit.kernels.lang.backend": "compiling",
    "zenjit._tensors.packs": "packing weights",
    "zenjit._ops.quantization": "quantizing",
}


class _Work(NamedTuple):
    function: str  # the one that the user called
    preparing: str  # empty while the operator itself runs
    seen_before: bool  # this very call


def _work(thread: int) -> _Work | None:
    """What the thread is doing in zenjit."""
    innermost = sys._current_frames().get(thread)
    stack = [(f, str(f.f_globals.get("__name__"))) for f, _ in traceback.walk_stack(innermost)] if innermost else []
    ours = [(frame, module) for frame, module in stack if module.startswith("zenjit.")]
    if not ours or ours[-1][0].f_trace:  # a debugger is stepping through it
        return None
    call, modules = ours[-1][0], {module for _, module in ours}
    # Keeping the frame would keep the caller's arrays alive, so it is marked, by a flag that only debuggers read.
    seen_before, call.f_trace_lines = not call.f_trace_lines, False
    preparing = next((doing for module, doing in _PREPARING.items() if module in modules), "")
    return _Work(call.f_code.co_name, preparing, seen_before)


def _share_done() -> float | None:
    """Of the tasks that the pool is working through, if it is."""
    state = pool.state.copy()
    team, first, last = state[[runtime.TEAM, runtime.FIRST, runtime.LAST]]
    if not state[runtime.BUSY] or first >= last:
        return None
    shares = first + (last - first) * np.arange(team + 1) // team
    reached = state[runtime.SEATS + runtime.NEXT :: runtime.SEAT][:team].clip(shares[:-1], shares[1:])
    return (reached - shares[:-1]).sum() / (last - first)


class _Line:
    """One output of the cell, which is rewritten in place."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def show(self, message: dict[str, str]) -> None:
        from IPython.display import display

        if message != self._shown:
            self._shown = message
            if self._handle is None:
                self._handle = display(message, raw=True, display_id=True)
            else:
                self._handle.update(message or {"text/plain": "", "text/html": ""}, raw=True)


def _with_bar(text: str, share: float | None) -> dict[str, str]:
    bar = "<progress>" if share is None else f'<progress value="{share:.2f}">'
    return {"text/plain": text, "text/html": f"{bar}</progress> <small>{escape(text)}</small>"}


class _Cell:
    """Watches the thread that makes it, until `end`."""

    def __init__(self) -> None:
        self.kernels: list[str] = []
        self.muted = False  # the call shows a bar of its own
        self._watched, self._ended = threading.get_ident(), threading.Event()
        self._show = _Line().show
        # The context tells Jupyter which cell the output belongs to.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._watch,), daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join()

    def _watch(self) -> None:
        preparing = running = 0.0  # seconds: of all preparation in the cell, and of the present call
        last = needed = time.monotonic()
        while not self._ended.wait(_TICK_SECONDS):
            work, before, last = None if self.muted else _work(self._watched), last, time.monotonic()
            running = running + last - before if work and work.seen_before else 0.0
            preparing += last - before if work and work.preparing else 0.0
            waited = max(running, preparing if work and work.preparing else 0.0)
            if work and waited >= QUIET_SECONDS:
                needed = last
                self._show(self._message(work, waited))
            elif last - needed > _LINGER_SECONDS:
                self._show({})
        self._show({})

    def _message(self, work: _Work, seconds: float) -> dict[str, str]:
        doing, share = work.preparing or "running", None if work.preparing else _share_done()
        if doing == "compiling" and self.kernels:
            doing = f"compiling kernel {len(self.kernels)} ({self.kernels[-1].partition('(')[0]})"
        return _with_bar(f"zenjit {work.function}: {doing}, {seconds:.0f} s", share)


_cell: _Cell | None = None


def _begin(info: Any = None) -> None:
    global _cell
    _end()
    _cell = _Cell()


def _end(result: Any = None) -> None:
    global _cell
    cell, _cell = _cell, None
    if cell:
        cell.end()


def _compiling(kernel: str) -> None:
    if cell := _cell:
        cell.kernels.append(kernel)


@contextmanager
def _notebook_bar(cell: _Cell) -> Iterator[Callable[[str, float], None]]:
    line, muted, cell.muted = _Line(), cell.muted, True
    try:
        yield lambda text, share: line.show(_with_bar(text, share))
    finally:
        cell.muted = muted
        line.show({})


@contextmanager
def _terminal_bar() -> Iterator[Callable[[str, float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal:  # an old rich ends even a disabled bar with a blank line
        yield lambda text, share: None
        return
    # It draws only when told to, since a thread that refreshed it would disturb timings.
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(console=console, transient=True, **quiet) as shown:  # type: ignore[arg-type]
        task = shown.add_task("", total=1)
        yield lambda text, share: shown.update(task, description=text, completed=share, refresh=True)


@contextmanager
def bar(function: str, steps: int) -> Iterator[Callable[[str], None]]:
    """A bar in a notebook or a terminal, and the function to call as each step starts, with what it does."""
    with _notebook_bar(_cell) if _cell else _terminal_bar() as show:
        started, due = itertools.count(), 0.0

        def advance(doing: str) -> None:
            nonlocal due
            done = next(started)
            if time.monotonic() >= due:
                show(f"zenjit {function}: {doing}", done / steps)
                due = time.monotonic() + _TICK_SECONDS

        yield advance


def install() -> None:
    """Watch this cell and all later ones, if this is a Jupyter kernel."""
    shell = ipython.shell()
    if getattr(shell, "kernel", None) is not None and _compiling not in code_cache.compile_listeners:
        code_cache.compile_listeners.append(_compiling)
        shell.events.register("pre_run_cell", _begin)
        shell.events.register("post_run_cell", _end)
        _begin()
