"""Recording what a function does to a vector, to do the same later in any kernel without calling the function again."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._tensors.arrays import bfloat16
from ..kernels import simd
from ..kernels.simd import Value


class Result(NamedTuple):
    """The result of an earlier entry; 0 is the function's argument."""

    position: int


class Entry(NamedTuple):
    function: Callable[..., Value]
    arguments: tuple[Result | float | bool, ...]


_LOGIC = (operator.and_, operator.or_, operator.xor, operator.invert)


def choose(condition: Value, a: Value, b: Value) -> Value:
    return simd.where(condition, a, b)


def _power(base: Value, exponent: float) -> Value:
    if exponent % 1 == 0.5:
        return simd.sqrt(base) if exponent == 0.5 else simd.sqrt(base) ** int(2 * exponent)
    return base ** int(exponent)


# What an entry may call, by the name that it has in a pickle.
_OPERATORS = "add sub mul truediv and_ or_ xor lt le gt ge eq ne neg pos abs invert"
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(simd, name) for name in ("minimum", "maximum", "fma", "sqrt", "exp", "log", "tanh", "erf")},
    "where": choose,
    "power": _power,
}


def _emit(entry: Entry, results: Sequence[Value]) -> Value:
    """Numbers, and comparisons where a number is wanted, take the type of the function's argument."""
    function, like = entry.function, results[0]
    arguments: list[Any] = [results[a.position] if isinstance(a, Result) else a for a in entry.arguments]
    if function is _power:
        return _power(simd.splat(arguments[0], like.dtype, like.lanes), arguments[1])
    masks = len(arguments) if function in _LOGIC else 1 if function is choose else 0
    if not all(isinstance(a, bool) or getattr(a, "dtype", None) == "bool" for a in arguments[:masks]):
        raise TypeError(
            "simd.where takes a comparison first"
            if function is choose
            else "&, |, ^ and ~ take comparisons, each in parentheses: (v > 0) & (v < 1)"
        )
    return function(*(simd.splat(a, "bool" if i < masks else like.dtype, like.lanes) for i, a in enumerate(arguments)))


def replay(entries: Sequence[Entry], x: Value) -> Value:
    results = [x]
    for entry in entries:
        results.append(_emit(entry, results))
    return results[-1]


class Tape:
    """Each entry is also emitted at once, so that a mistake raises on the line that makes it."""

    def __init__(self, x: Value) -> None:
        self.entries: list[Entry] = []
        self._results = [x]
        self.argument = Vector(self, 0)

    def record(self, function: Callable[..., Value], *arguments: Any) -> Vector:
        entry = Entry(function, tuple(map(self._operand, arguments)))
        self._results.append(_emit(entry, self._results))
        self.entries.append(entry)
        return Vector(self, len(self.entries))

    def _operand(self, value: Any) -> Result | float | bool:
        if isinstance(value, Vector):
            if value._tape is not self:
                raise TypeError("this vector belongs to another custom step")
            return Result(value._position)
        if isinstance(value, np.ndarray):
            if value.ndim:
                raise TypeError("an array cannot be used here; put post.add(array) or post.mul(array) in the chain")
            value = value[()]
        if isinstance(value, bool | np.bool_):
            return bool(value)
        if isinstance(value, Real) or getattr(value, "dtype", None) == bfloat16:
            return float(value)
        raise TypeError(f"expected a vector or a real number, got {type(value).__name__}")


class _Recording(threading.local):
    tape: Tape | None = None


recording = _Recording()


def _method(function: Callable[..., Any], *, swap: bool = False) -> Any:
    return lambda self, *others: self._tape.record(function, *((*others, self) if swap else (self, *others)))


def _refusal(message: str) -> Any:
    def refuse(self: Vector, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(message)

    return refuse


# A NumPy scalar on the left of an operator arrives as a ufunc.
_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


class Vector:
    """What a custom step computes with: some neighbouring elements of the result."""

    __slots__ = ("_position", "_tape")

    def __init__(self, tape: Tape, position: int) -> None:
        self._tape, self._position = tape, position

    __add__, __radd__ = _method(operator.add), _method(operator.add, swap=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, swap=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, swap=True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, swap=True)
    __and__ = __rand__ = _method(operator.and_)
    __or__ = __ror__ = _method(operator.or_)
    __xor__ = __rxor__ = _method(operator.xor)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __neg__, __pos__ = _method(operator.neg), _method(operator.pos)
    __abs__, __invert__ = _method(operator.abs), _method(operator.invert)

    def __pow__(self, exponent: Any) -> Vector:
        constant = self._tape._operand(exponent)
        if isinstance(constant, Result) or constant % 0.5:
            raise TypeError("an exponent must be a constant multiple of 0.5; write simd.exp(b * simd.log(a))")
        return self._tape.record(_power, self, constant)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Vector:
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or keywords:
            raise TypeError(f"np.{ufunc.__name__} does not take a vector; use the functions of zenjit.simd")
        return self._tape.record(_UFUNCS[ufunc.__name__], *inputs)

    __rpow__ = _refusal("a vector cannot be an exponent; write simd.exp(v * math.log(base))")
    __bool__ = _refusal(
        "a vector has no single truth value, which if, and, or, min and max need;"
        " use simd.where, & and |, simd.minimum and simd.maximum"
    )
    __float__ = __int__ = __index__ = _refusal("a vector is not one number; use the functions of zenjit.simd")
    __array__ = __array_function__ = _refusal("NumPy does not take a vector; use the functions of zenjit.simd")
    __getitem__ = __iter__ = __len__ = _refusal("a custom step treats all elements alike, and cannot pick among them")
