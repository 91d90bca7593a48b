"""Vectors for your own kernels: in a `@post.custom` step, or in a `@numba.njit` function.

Vectors also take `+ - * /`, `**` with a constant, and comparisons, which combine with `& | ^ ~`.
"""

from __future__ import annotations

import functools as _functools
import operator as _operator
import typing as _typing

import numpy as _np

from ._custom import njit as _njit
from ._custom import vectors as _vectors
from .dispatch.machine import isa as _isa
from .kernels import simd as _simd
from .kernels.lang import foreign as _foreign

__all__ = [
    "abs",
    "erf",
    "exp",
    "fma",
    "lanes",
    "load",
    "log",
    "maximum",
    "minimum",
    "sqrt",
    "store",
    "sum",
    "tanh",
    "where",
]
__dir__ = __all__.copy  # leaves out what is only imported

_Vector = _typing.Any
_Function = _typing.Callable[..., _typing.Any]

# Numba compiles users' functions for its own target, whatever the `isa` option says.
_foreign.compile_for(_isa.best())


def _public(step: str | _Function | None) -> _typing.Callable[[_Function], _Function]:
    """Numba stages the decorated function. A custom step records or calls `step`; None if it has no use there."""

    def decorate(function: _Function) -> _Function:
        name, count = function.__name__, function.__code__.co_argcount
        least = count - len(function.__defaults__ or ())

        @_functools.wraps(function)
        def either(*arguments: _typing.Any) -> _Vector:
            if not least <= len(arguments) <= count:
                parameters = ", ".join(function.__code__.co_varnames[:count])
                raise TypeError(f"simd.{name} takes ({parameters}), got {len(arguments)} argument(s)")
            if not _vectors.is_recording():
                _simd.targets.builder()  # raises outside compiled code
                return function(*arguments)
            if step is None:
                raise TypeError(f"simd.{name} is for @njit loops; a custom step treats each element on its own")
            return _vectors.record(step, *arguments) if isinstance(step, str) else step(*arguments)

        return _foreign.staged(either)

    return decorate


@_public("absolute")
def abs(x: _Vector) -> _Vector:
    """The magnitude of each lane."""
    return _operator.abs(*_njit.floats(x))


@_public(_vectors.minimum)
def minimum(a: _Vector, b: _Vector) -> _Vector:
    """The smaller in each lane; NaN if either is."""
    return _simd.minimum(*_njit.numbers(a, b))


@_public(_vectors.maximum)
def maximum(a: _Vector, b: _Vector) -> _Vector:
    """The larger in each lane; NaN if either is."""
    return _simd.maximum(*_njit.numbers(a, b))


@_public("where")
def where(condition: _Vector, a: _Vector, b: _Vector) -> _Vector:
    """`a` in the lanes where the comparison holds, else `b`."""
    return _simd.where(condition, *_njit.numbers(a, b, beside=condition))


@_public("fma")
def fma(a: _Vector, b: _Vector, c: _Vector) -> _Vector:
    """`a * b + c`, rounded once where the CPU can."""
    return _simd.fma(*_njit.floats(a, b, c))


@_public("sqrt")
def sqrt(x: _Vector) -> _Vector:
    """The square root of each lane."""
    return _simd.sqrt(*_njit.floats(x))


@_public("exp")
def exp(x: _Vector) -> _Vector:
    """e to the power of each lane."""
    return _foreign.as_written(_simd.exp, *_njit.floats(x))


@_public("log")
def log(x: _Vector) -> _Vector:
    """The natural logarithm of each lane."""
    return _foreign.as_written(_simd.log, *_njit.floats(x))


@_public("tanh")
def tanh(x: _Vector) -> _Vector:
    """The hyperbolic tangent of each lane."""
    return _foreign.as_written(_simd.tanh, *_njit.floats(x))


@_public("erf")
def erf(x: _Vector) -> _Vector:
    """The error function of each lane."""
    return _foreign.as_written(_simd.erf, *_njit.floats(x))


@_public(None)
def sum(x: _Vector) -> _Vector:
    """The sum of a vector's lanes, as a number. The sum of a comparison counts the lanes where it holds."""
    (x,) = _njit.floats(x)
    return _simd.total(x) if x.lanes else x


@_public(None)
def load(array: _np.ndarray, index: int, fill: float = 0.0) -> _Vector:
    """The vector `array.flat[index : index + lanes(array)]`. Lanes outside the array, at either end, hold `fill`."""
    return _njit.load(array, index, fill)


@_public(None)
def store(array: _np.ndarray, index: int, value: _Vector) -> None:
    """Write a vector from `array.flat[index]` on. Lanes outside the array, at either end, are dropped."""
    _njit.store(array, index, value)


def lanes(kind: _typing.Any = "float32") -> int:
    """The elements in a vector, for an array or a type. It works in plain Python too."""
    return _njit.lanes(_np.dtype(kind.dtype if isinstance(kind, _np.ndarray) else kind).name)


_foreign.constant_of_type(lanes, _njit.lanes)
