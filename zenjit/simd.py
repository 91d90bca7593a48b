"""Vectors for your own kernels: in a `@zj.kernel`, a `@post.custom` step, or a `@numba.njit` function.

Vectors also take Python's operators, and comparisons, which combine with `& | ^ ~`.
"""

from __future__ import annotations

import operator as _operator
import typing as _typing

import numpy as _np

from ._custom import njit as _njit
from ._custom import rules as _rules
from ._custom import vectors as _vectors
from ._custom.contexts import elementwise as _elementwise
from ._custom.contexts import in_kernels as _in_kernels
from ._custom.contexts import in_loops as _in_loops
from ._custom.contexts import tier as _tier
from ._custom.contexts import with_meaning as _with_meaning
from .dispatch.machine import isa as _isa
from .kernels import simd as _simd
from .kernels.lang import foreign as _foreign

__all__ = [
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "astype",
    "concatenate",
    "cos",
    "dot",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fma",
    "full",
    "lanes",
    "load",
    "log",
    "log1p",
    "lookup",
    "max",
    "maximum",
    "min",
    "minimum",
    "prefetch",
    "registers",
    "rint",
    "scratch",
    "sin",
    "sqrt",
    "store",
    "sum",
    "take",
    "tanh",
    "tile",
    "unroll",
    "view",
    "where",
]
__dir__ = __all__.copy  # leaves out what is only imported

_Vector = _typing.Any

# Numba compiles users' functions for its own target, whatever the `isa` option says.
_foreign.compile_for(_isa.best())


@_elementwise("absolute")
def abs(x: _Vector) -> _Vector:
    """The magnitude of each lane of `x`."""
    return _operator.abs(*_njit.floats(x))


@_elementwise("minimum", _vectors.minimum)
def minimum(a: _Vector, b: _Vector) -> _Vector:
    """The smaller of `a` and `b` in each lane; NaN if either is."""
    return _simd.minimum(*_njit.numbers(a, b))


@_elementwise("maximum", _vectors.maximum)
def maximum(a: _Vector, b: _Vector) -> _Vector:
    """The larger of `a` and `b` in each lane; NaN if either is."""
    return _simd.maximum(*_njit.numbers(a, b))


@_elementwise("where")
def where(condition: _Vector, a: _Vector, b: _Vector) -> _Vector:
    """`a` in the lanes where the comparison `condition` holds, else `b`."""
    return _simd.where(condition, *_njit.numbers(a, b, beside=condition))


@_elementwise("fma")
def fma(a: _Vector, b: _Vector, c: _Vector) -> _Vector:
    """`a * b + c`, rounded once where the CPU can."""
    return _simd.fma(*_njit.floats(a, b, c))


@_elementwise("sqrt")
def sqrt(x: _Vector) -> _Vector:
    """The square root of each lane of `x`."""
    return _simd.sqrt(*_njit.floats(x))


@_elementwise("exp")
def exp(x: _Vector) -> _Vector:
    """e to the power of each lane of `x`."""
    return _foreign.as_written(_simd.exp, *_njit.floats(x))


@_elementwise("log")
def log(x: _Vector) -> _Vector:
    """The natural logarithm of each lane of `x`."""
    return _foreign.as_written(_simd.log, *_njit.floats(x))


@_elementwise("tanh")
def tanh(x: _Vector) -> _Vector:
    """The hyperbolic tangent of each lane of `x`."""
    return _foreign.as_written(_simd.tanh, *_njit.floats(x))


@_elementwise("erf")
def erf(x: _Vector) -> _Vector:
    """The error function of each lane of `x`."""
    return _foreign.as_written(_simd.erf, *_njit.floats(x))


@_elementwise("expm1")
def expm1(x: _Vector) -> _Vector:
    """`exp(x) - 1` in each lane, accurate near 0."""
    return _foreign.as_written(_simd.expm1, *_njit.floats(x))


@_elementwise("log1p")
def log1p(x: _Vector) -> _Vector:
    """`log(1 + x)` in each lane, accurate near 0."""
    return _foreign.as_written(_simd.log1p, *_njit.floats(x))


@_elementwise("sin")
def sin(x: _Vector) -> _Vector:
    """The sine of each lane of `x`, in radians."""
    return _foreign.as_written(_simd.trigonometry.sin, *_njit.floats(x))


@_elementwise("cos")
def cos(x: _Vector) -> _Vector:
    """The cosine of each lane of `x`, in radians."""
    return _foreign.as_written(_simd.trigonometry.cos, *_njit.floats(x))


@_elementwise("floor")
def floor(x: _Vector) -> _Vector:
    """Each lane of `x` rounded down to a whole number."""
    return _foreign.as_written(_simd.floats.floor, *_njit.floats(x))


@_elementwise("rint")
def rint(x: _Vector) -> _Vector:
    """Each lane of `x` rounded to the nearest whole number, ties to even."""
    return _foreign.as_written(_simd.rint, *_njit.floats(x))


@_in_loops
def sum(x: _Vector) -> _Vector:
    """The sum of the lanes of `x`, as a number. The sum of a comparison counts the lanes where it holds."""
    (x,) = _njit.floats(x)
    return _simd.total(x) if x.lanes else x


@_in_loops
def max(x: _Vector) -> _Vector:
    """The largest lane of `x`, as a number; NaN if any is."""
    (x,) = _njit.floats(x)
    return _simd.reduce(x, _simd.maximum) if x.lanes else x


@_in_loops
def min(x: _Vector) -> _Vector:
    """The smallest lane of `x`, as a number; NaN if any is."""
    (x,) = _njit.floats(x)
    return _simd.reduce(x, _simd.minimum) if x.lanes else x


@_in_loops
def load(
    array: _np.ndarray, index: int, fill: float = 0.0, *, lanes: int | None = None, dtype: _typing.Any = None
) -> _Vector:
    """The vector `array.flat[index : index + lanes(array)]`. Lanes outside the array, at either end, hold `fill`.

    In a kernel, `dtype` converts the elements, and `lanes` asks for more or fewer than fill a register of that type.
    """
    return _njit.load(array, index, fill)


@_in_loops
def store(array: _np.ndarray, index: int, value: _Vector) -> None:
    """Write the vector `value` from `array.flat[index]` on. Lanes outside the array, at either end, are dropped."""
    _njit.store(array, index, value)


@_with_meaning
def lanes(kind: _typing.Any = "float32") -> int:
    """The lanes that `load` gives for `kind`, an array or a type. It works in plain Python too."""
    if _rules.lanes_of(kind):
        return kind.lanes
    return _tier().lanes(_rules.widened(_rules.element(kind.dtype if isinstance(kind, _np.ndarray) else kind)))


_foreign.constant_of_type(lanes, _njit.lanes)


@_with_meaning
def registers() -> int:
    """The vector registers of the tier, which a tile and its operands must fit. It works in plain Python too."""
    return _tier().registers


@_in_kernels
def argmax(x: _Vector) -> _Vector:
    """The index of the first lane of `x` that holds the largest value, or a NaN."""


@_in_kernels
def argmin(x: _Vector) -> _Vector:
    """The index of the first lane of `x` that holds the smallest value, or a NaN."""


@_in_kernels
def any(x: _Vector) -> _Vector:
    """Whether any lane of `x` is true, as one truth value for `if` and `while`."""


@_in_kernels
def all(x: _Vector) -> _Vector:
    """Whether every lane of `x` is true."""


@_in_kernels
def full(value: float, dtype: _typing.Any = "float32", *, lanes: int | None = None) -> _Vector:
    """A vector of `dtype` with `value` in every lane. `lanes` is a power of two, by default one register's."""


@_in_kernels
def arange(dtype: _typing.Any = "int32", *, lanes: int | None = None) -> _Vector:
    """The vector 0, 1, 2 and so on, of `dtype`. `lanes` is as in `full`."""


@_in_kernels
def astype(x: _Vector, dtype: _typing.Any) -> _Vector:
    """The lanes of `x` as `dtype`, as NumPy's `astype` converts them."""


@_in_kernels
def view(x: _Vector, dtype: _typing.Any) -> _Vector:
    """The bytes of `x` as a vector of `dtype`."""


@_in_kernels
def concatenate(vectors: tuple[_Vector, ...]) -> _Vector:
    """One vector from two, four or eight `vectors` alike. A slice, such as `v[:8]` or `v[1::2]`, takes one apart."""


@_in_kernels
def lookup(table: _typing.Any, codes: _Vector) -> _Vector:
    """`table[codes & 15]`, in registers, for a constant table of 16 entries."""


@_in_kernels
def take(array: _np.ndarray, indices: _Vector) -> _Vector:
    """`array.flat[indices]`, with 0 in each lane whose index lies outside the array."""


@_in_kernels
def dot(sums: _Vector, a: _Vector, b: _Vector) -> _Vector:
    """`sums` plus, in each 32-bit lane, the products of `a` and `b` there: four bytes, two int16 or two bfloat16."""


@_in_kernels
def prefetch(array: _np.ndarray, index: int) -> None:
    """Ask for the cache line `index` elements after the start of `array`. Any index is safe."""


@_in_kernels
def unroll(start: int, stop: int | None = None, step: int = 1) -> _typing.Any:
    """`range(start, stop, step)` of constants, with its turns written out, so its index picks from a tile for free."""


@_in_kernels
def tile(shape: int | tuple[int, ...], fill: _Vector = 0.0) -> _typing.Any:
    """An array of vectors, of a constant `shape`, in registers. Each starts as `fill`; a number makes them float32."""


@_in_kernels
def scratch(shape: int | tuple[int, ...], dtype: _typing.Any = "float32") -> _typing.Any:
    """An array of zeros of `dtype` and a constant `shape`, in memory that is the task's own."""
