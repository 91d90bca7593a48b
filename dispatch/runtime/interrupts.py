"""Holding back Ctrl-C, and other signals, over work that must not stop halfway."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SIGNALS = tuple(signal.valid_signals())


@contextmanager
def deferred() -> Iterator[None]:
    """Run Python's signal handlers, any of which may raise, only once the block has ended.

    Numba fills its tables of types and functions on first use. Stopped in there, it never gets the rest, and no later
    compile in the process succeeds. An exception that lands in one of LLVM's finalizers is lost instead.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # no Python handler can run on this thread
        return
    handlers: dict[int, Any] = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    received: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding:
            received[number] = frame
        else:  # it came while the handlers were being put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        with ExitStack() as last_first:  # it runs every step, whichever of them raise
            holding = False
            for number, frame in reversed(received.items()):
                last_first.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                last_first.callback(signal.signal, number, handler)
