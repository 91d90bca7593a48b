"""Errors of tracing, which show the user's line."""

from __future__ import annotations

import linecache
import sys
from types import FrameType
from typing import NamedTuple

from .._ipython import source_name

_LIBRARIES = ("zenjit", "numpy", "contextlib", "functools")  # a mistake is never on one of their lines


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{source_name(self.file)}, line {self.number}\n    {linecache.getline(*self).strip()}".rstrip()


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def users_line() -> Line | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else None


class Untraceable(TypeError):
    """Code that `jit` cannot turn into a program."""

    def __init__(self, problem: str, remedy: str = "", line: Line | None = None) -> None:
        super().__init__(f"jit cannot trace {problem}. {remedy}\n  {line or users_line()}" if remedy else problem)


class WrittenConstant(Untraceable, ValueError):
    """NumPy's own error for an array that is read-only is a ValueError."""


def written_constant(line: Line | None = None) -> WrittenConstant:
    remedy = "To write to it, pass it in as an argument; for a new array, use np.zeros_like(x, shape=...) or the like."
    return WrittenConstant(
        "a write to a constant: an array that the function did not get from its arguments", remedy, line
    )
