"""Holding back Ctrl-C over work that must not stop halfway."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred() -> Iterator[None]:
    """Deliver a SIGINT only once the block has ended.

    Numba fills its tables of types and functions on first use. Stopped in there, it never gets the rest, and no later
    compile in the process succeeds. An interrupt that lands in one of LLVM's finalizers is lost instead.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no Python handler can run on this thread
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, None)
