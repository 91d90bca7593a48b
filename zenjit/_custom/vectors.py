"""Recording what a function does to a vector, as a formula that any kernel can run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from .._tensors.arrays import bfloat16
from ..kernels.formulas.expression import Formula, Term
from ..kernels.formulas.operations import SUPPORTED
from ..kernels.formulas.steps import REAL, Recorded

# By the names of Python's `operator`.
OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "invert",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
}
_ON_COMPARISONS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")


def _gives_truth(op: str) -> bool:
    return op in _ON_COMPARISONS or not {"f->?", "ff->?"}.isdisjoint(getattr(getattr(np, op, None), "types", ()))


class _Recording:
    def __init__(self) -> None:
        self.terms = [Term("input", REAL)]
        self.numbers: list[float] = []

    def add(self, term: Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1

    def operand(self, value: Any, dtype: str) -> int:
        """Its term in this type."""
        if not isinstance(value, Vector):
            self.numbers.append(_number(value))
            return self.add(Term("input", dtype))
        if value._recording is not self:
            raise TypeError("this vector belongs to another custom step")
        return value._term if self.terms[value._term].dtype == dtype else self.add(Term("cast", dtype, (value._term,)))


class _Now(threading.local):
    recording: Any = None


_now = _Now()


def is_recording() -> bool:
    return _now.recording is not None


def _number(value: Any) -> float:
    if isinstance(value, np.ndarray):
        if value.ndim:
            raise TypeError("an array cannot be used here; put post.add(array) or post.mul(array) in the chain")
        value = value[()]
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real) or getattr(value, "dtype", None) == bfloat16:
        return float(value)
    raise TypeError(f"expected a vector or a real number, got {type(value).__name__}")


def _is_comparison(value: Any) -> bool:
    if isinstance(value, Vector):
        return value._recording.terms[value._term].dtype == "bool"
    return isinstance(_number(value), bool)


def record(op: str, *operands: Any) -> Vector:
    """One more term of the step that is being recorded."""
    recording = _now.recording
    if recording is None:
        raise TypeError("this vector belongs to a custom step that has been recorded already")
    masks = len(operands) if op in _ON_COMPARISONS else 1 if op == "where" else 0
    terms = tuple(recording.operand(value, "bool" if i < masks else REAL) for i, value in enumerate(operands))
    if not all(map(_is_comparison, operands[:masks])):
        raise TypeError(
            "simd.where takes a comparison first"
            if op == "where"
            else "&, |, ^ and ~ take comparisons, each in parentheses: (v > 0) & (v < 1)"
        )
    return Vector(recording, recording.add(Term(op, "bool" if _gives_truth(op) else REAL, terms)))


def recorded(function: Callable[[Vector], Any], name: str) -> Recorded:
    outer, recording = _now.recording, _Recording()
    try:
        _now.recording = recording
        result = function(Vector(recording, 0))
    finally:
        _now.recording = outer
    if not isinstance(result, Vector | int | float):
        raise TypeError(f"it must return a vector, but returned {type(result).__name__}")
    output = recording.operand(result, REAL)
    return Recorded.of(name, Formula(tuple(recording.terms), (output,)), recording.numbers)


def inlined(step: Recorded, x: Any) -> Vector:
    """The terms of another step, in the one that is being recorded."""
    recording = _now.recording
    places = [recording.operand(x, REAL)]
    recording.numbers += step.numbers
    for op, dtype, operands in step.formula.terms[1:]:
        places.append(recording.add(Term(op, dtype, tuple(places[i] for i in operands))))
    return Vector(recording, places[step.formula.outputs[0]])


def maximum(a: Any, b: Any) -> Vector:
    """Of two zeros, `simd.maximum` gives the first, and NumPy the second."""
    return record("maximum", b, a)


def minimum(a: Any, b: Any) -> Vector:
    return record("minimum", b, a)


def _whole_power(base: Vector, exponent: int) -> Vector:
    if exponent < 2:
        return +base if exponent == 1 else record("positive", 1) if exponent == 0 else 1 / _whole_power(base, -exponent)
    even = _whole_power(base * base, exponent // 2)
    return even * base if exponent % 2 else even


def _method(name: str, *, swap: bool = False) -> Any:
    return lambda self, *others: record(OPERATORS[name], *((*others, self) if swap else (self, *others)))


def _refusal(message: str) -> Any:
    def refuse(self: Vector, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(message)

    return refuse


class Vector:
    """What a custom step computes with: some neighbouring elements of the result."""

    __slots__ = ("_recording", "_term")

    def __init__(self, recording: _Recording, term: int) -> None:
        self._recording, self._term = recording, term

    __add__, __radd__ = _method("add"), _method("add", swap=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", swap=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", swap=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", swap=True)
    __and__ = __rand__ = _method("and_")
    __or__ = __ror__ = _method("or_")
    __xor__ = __rxor__ = _method("xor")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __neg__, __pos__, __abs__, __invert__ = _method("neg"), _method("pos"), _method("abs"), _method("invert")

    def __pow__(self, exponent: Any) -> Vector:
        if isinstance(exponent, Vector) or (constant := _number(exponent)) % 0.5:
            raise TypeError("an exponent must be a constant multiple of 0.5; write np.power(a, b)")
        if constant % 1:
            return _whole_power(record("sqrt", self), int(2 * constant))
        return _whole_power(self, int(constant))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        ops = [name] if ufunc.nout == 1 else [f"{name}_{which}" for which in range(ufunc.nout)]
        loops = ("f" * ufunc.nin + "->" + "f" * ufunc.nout, "d" * ufunc.nin + "->d", "f" * ufunc.nin + "->?")
        if ops[0] not in SUPPORTED or not (name in _ON_COMPARISONS or set(loops) & set(ufunc.types)):
            raise TypeError(f"np.{name} does not take a vector; a step computes on floats and comparisons alone")
        if method != "__call__" or keywords:
            raise TypeError(f"np.{name} does not take a vector in this way; call it with its operands alone")
        results = tuple(record(op, *inputs) for op in ops)
        return results if ufunc.nout > 1 else results[0]

    __rpow__ = _refusal("a vector cannot be an exponent; write np.power(base, v)")
    __bool__ = _refusal(
        "a vector has no single truth value, which if, and, or, min and max need;"
        " use simd.where, & and |, simd.minimum and simd.maximum"
    )
    __float__ = __int__ = __index__ = _refusal("a vector is not one number; use the functions of zenjit.simd")
    __array__ = __array_function__ = _refusal("NumPy does not take a vector here; use its ufuncs, or zenjit.simd")
    __getitem__ = __iter__ = __len__ = _refusal("a custom step treats all elements alike, and cannot pick among them")
