"""What a user's kernel is told: of a mistake while it compiles, and of a fault while it runs.

A fault is one word: its value, its function and line, and its kind. So threads that race to report cannot mix two.
"""

from __future__ import annotations

import linecache
import zlib
from collections.abc import Sequence
from typing import Any

from .. import _ipython
from ..kernels import simd
from ..kernels.lang import checked
from ..kernels.simd import Value
from ..kernels.simd.bounded import opaque

INDEX, STRIDED, STEP = 1, 2, 3
_KINDS = {
    INDEX: (IndexError, "index {} is out of bounds"),
    STRIDED: (ValueError, "an array of several axes must be C-contiguous to be read flat; index its rows first"),
    STEP: (ValueError, "a range's step is {}; it must not be 0, nor carry the count past 64 bits"),
}
_KIND_BITS, _LINE_BITS, _NAME_BITS = 2, 11, 13
_VALUE_SHIFT = _KIND_BITS + _LINE_BITS + _NAME_BITS
_LARGEST = 2 ** (63 - _VALUE_SHIFT) - 1


def _site(function: Any, line: int) -> int:
    """It holds in any process, and wherever in its file the function stands."""
    name = zlib.crc32(function.__qualname__.encode() + function.__code__.co_code) % 2**_NAME_BITS
    return name << _LINE_BITS | min(max(line - function.__code__.co_firstlineno, 0), 2**_LINE_BITS - 1)


def require(condition: Value, kind: int, value: Any = 0) -> None:
    """Unless the condition holds, the task ends here."""

    def word() -> Value:
        site = _site(checked.compiling[-1].function, checked.line())
        return (
            simd.clamp(opaque(simd.convert(value, "int64")), -_LARGEST, _LARGEST) << _VALUE_SHIFT
            | site << _KIND_BITS
            | kind
        )

    checked.leave_if(~condition, word)


def at_line(problem: str, file: str, line: int) -> str:
    """The problem, and the user's line as a traceback would show it."""
    while linecache.getline(file, line).lstrip().startswith("@"):
        line += 1
    return (
        f"{problem}\n  {_ipython.source_name(file)}, line {line}\n    {linecache.getline(file, line).strip()}".rstrip()
    )


def error_of(functions: Sequence[Any], word: int) -> Exception:
    """`functions` are the kernel's own, and then its helpers."""
    kind, text = _KINDS[word % 2**_KIND_BITS]
    value, (name, line) = word >> _VALUE_SHIFT, divmod(word % 2**_VALUE_SHIFT >> _KIND_BITS, 2**_LINE_BITS)
    problem = f"kernel {functions[0].__name__}: " + text.format(
        value if abs(value) < _LARGEST else f"{value} or beyond"
    )
    codes = [function.__code__ for function in functions if _site(function, 0) >> _LINE_BITS == name]
    return kind(at_line(problem, codes[0].co_filename, codes[0].co_firstlineno + line) if codes else problem)
