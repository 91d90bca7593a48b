"""Vectors, scalars and pointers while a kernel compiles: each operation emits its LLVM instruction."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .conversion import converted
from .dtypes import half_type, is_float, is_signed, itemsize, llvm_type
from .targets import builder, instruction, suffix, target

I32, I64 = ir.IntType(32), ir.IntType(64)
ADDRESS = ir.IntType(8).as_pointer()
Scalar = Any  # a `Value` with no lanes, which a kernel uses as an int, a float or a bool


def _operator(floats: str | None, signed: str | None, unsigned: str | None = None, *, swap: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        if floats and all(v.dtype == "bool" for v in (self, other) if isinstance(v, Value) and v.lanes == a.lanes):
            raise TypeError("a comparison is not a number; write simd.where(comparison, 1.0, 0.0)")
        name = floats if is_float(a.dtype) else signed if is_signed(a.dtype) else unsigned or signed
        if name is None:
            raise TypeError(f"this operator does not apply to {a.dtype} values")
        return arithmetic(getattr(builder(), name), a, b)

    return method


def _comparison(symbol: str) -> Any:
    def method(self: Value, other: Any) -> Value:
        a, b = unify(self, other)
        if is_float(a.dtype):
            a, b = (v.to("float32") if itemsize(v.dtype) < 4 else v for v in (a, b))
            compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if is_signed(a.dtype) else builder().icmp_unsigned
        return Value(compare(symbol, a.ir, b.ir), "bool", a.lanes)

    return method


class Value:
    """A vector of `lanes` elements, or a scalar when `lanes` is 0. One wider than a register takes several."""

    __array_ufunc__ = None  # NumPy scalars defer to the operators here

    def __init__(self, value: Any, dtype: str, lanes: int = 0) -> None:
        self.ir, self.dtype, self.lanes = value, dtype, lanes

    def like(self, value: Any) -> Value:
        return Value(value, self.dtype, self.lanes)

    def retyped(self, value: Any, dtype: str) -> Value:
        return Value(value, dtype, self.lanes)

    def choose(self, a: Any, b: Any) -> Value:
        """For a comparison: `a` where it holds, else `b`."""
        if self.lanes and not isinstance(a, Value) and not isinstance(b, Value):
            a = constant(a, "float32")
        a, b = (as_value(v, v.dtype, self.lanes) for v in unify(a, b))
        return a.like(builder().select(self.ir, a.ir, b.ir))

    def to(self, dtype: str) -> Value:
        """The same numbers in another type."""
        return self if dtype == self.dtype else converted(self, dtype)

    def view(self, dtype: str) -> Value:
        """The same bits as another type; a vector's lanes change to keep its size."""
        lanes = self.lanes * itemsize(self.dtype) // itemsize(dtype)
        return Value(builder().bitcast(self.ir, llvm_type(dtype, lanes)), dtype, lanes)

    def __getitem__(self, which: int | Value | slice | Sequence[int]) -> Value:
        """One lane, or the vector of several."""
        if isinstance(which, int | Value):
            return Value(builder().extract_element(self.ir, as_value(which, "int32").ir), self.dtype)
        return shuffle(self, self, range(self.lanes)[which] if isinstance(which, slice) else which)

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", swap=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", None), _operator("fdiv", None, swap=True)
    __lshift__, __rlshift__ = _operator(None, "shl"), _operator(None, "shl", swap=True)
    __rshift__, __rrshift__ = _operator(None, "ashr", "lshr"), _operator(None, "ashr", "lshr", swap=True)
    __and__ = __rand__ = _operator(None, "and_")
    __or__ = __ror__ = _operator(None, "or_")
    __xor__ = __rxor__ = _operator(None, "xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        """As in Python, the quotient rounds down. As in NumPy, a divisor of 0 gives 0 for both."""
        a, b = unify(self, other)
        if is_float(a.dtype):
            raise TypeError(f"// and % do not apply to {a.dtype} values")
        if isinstance(other, int) and other > 0 and other & (other - 1) == 0:
            return a >> (other.bit_length() - 1), a & (other - 1)
        if a.lanes or not is_signed(a.dtype):
            quotient = _floor_quotient(a, b)
        else:
            quotient = branch(b > 0, lambda: _quotient_by_positive(a, b), lambda: _floor_quotient(a, b))
        return quotient, (b == 0).choose(0, a - quotient * b)

    def __floordiv__(self, other: Any) -> Value:
        return divmod(self, other)[0]

    def __mod__(self, other: Any) -> Value:
        return divmod(self, other)[1]

    def __rfloordiv__(self, other: Any) -> Value:
        return unify(other, self)[0] // self

    def __rmod__(self, other: Any) -> Value:
        return unify(other, self)[0] % self

    def __neg__(self) -> Value:
        return arithmetic(builder().fneg, self) if is_float(self.dtype) else 0 - self

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __abs__(self) -> Value:
        if is_float(self.dtype):
            return arithmetic(generic("fabs"), self)
        return self.like(builder().select((self < 0).ir, (-self).ir, self.ir))

    def __pow__(self, exponent: int) -> Value:
        if isinstance(exponent, Value) or exponent != int(exponent):
            raise TypeError("a vector's exponent must be a constant whole number; use sqrt, or exp and log")
        if exponent < 2:
            return (
                self if exponent == 1 else constant(1, self.dtype, self.lanes) if exponent == 0 else 1 / self**-exponent
            )
        return (self * self) ** (exponent // 2) * self if exponent % 2 else (self * self) ** (exponent // 2)

    def __bool__(self) -> bool:
        if not self.lanes:
            raise TypeError("this number is known only at run time; branch on it in a kernel or a @routine")
        raise TypeError("a vector has no single truth value; choose with simd.where, and combine with & and |")


def _floor_quotient(a: Value, b: Value) -> Value:
    traps = (b == 0) | (b == -1) if is_signed(a.dtype) else b == 0  # the least integer over -1 would
    divide = builder().sdiv if is_signed(a.dtype) else builder().udiv
    quotient = arithmetic(divide, a, traps.choose(1, b))
    rest = a - quotient * b
    return traps.choose(a * b, ((rest != 0) & ((rest ^ b) < 0)).choose(quotient - 1, quotient))


def _quotient_by_positive(a: Value, b: Value) -> Value:
    """Sizes and indices are divided so often that they have this short way: below 0, it is `~(~a // b)`."""
    sign = a >> (8 * itemsize(a.dtype) - 1)
    return arithmetic(builder().udiv, a ^ sign, b) ^ sign


def merged(*arms: tuple[Any, Any]) -> Any:
    """One result from each (result, block) that leads here: None, a value, a pointer, or nested lists of them."""
    first = arms[0][0]
    if first is None:
        return None
    if isinstance(first, list | tuple):
        return [merged(*((result[i], block) for result, block in arms)) for i in range(len(first))]
    chosen = builder().phi(first.ir.type)
    for result, block in arms:
        chosen.add_incoming(result.ir, block)
    return first.like(chosen)


def branch(
    condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None, *, likely: bool | None = True
) -> Any:
    """A run-time `if` in a staged function. Both arms return alike; see `merged`."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    arms = []
    with builder().if_else(condition.ir, likely=likely) as blocks:
        for block, arm in zip(blocks, (then, otherwise), strict=True):
            with block:
                arms.append((arm(), builder().block))
    return merged(*arms)


class Pointer:
    """The address of elements of one type. Adding to it counts elements. It may have any alignment."""

    def __init__(self, value: Any, dtype: str) -> None:
        self.ir, self.dtype = value, dtype

    def like(self, value: Any) -> Pointer:
        return Pointer(value, self.dtype)

    def __add__(self, count: Any) -> Pointer:
        offset = as_value(count, "int64") * itemsize(self.dtype)
        return Pointer(builder().gep(self.ir, [offset.ir]), self.dtype)

    def __sub__(self, count: Any) -> Pointer:
        return self + -count

    def __getitem__(self, index: Any) -> Any:
        return (self + index).read(0)

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).write(as_value(value, self.dtype))

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.ir, dtype)

    def typed(self, kind: ir.Type) -> Any:
        return builder().bitcast(self.ir, kind.as_pointer())

    def read(self, lanes: int) -> Value:
        return Value(builder().load(self.typed(llvm_type(self.dtype, lanes)), align=1), self.dtype, lanes)

    def write(self, value: Value) -> Any:
        return builder().store(value.ir, self.typed(value.ir.type), align=1)


class _Splat(ir.Constant):
    """LLVM's short form of a uniform vector. Spelling out 64 lanes would make most of the text it has to parse."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(element.type, lanes), element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def _as_float32(number: Any) -> float:
    """From Python 3.15, llvmlite refuses to round a large number to infinity."""
    return ctypes.c_float(number).value


def constant(number: Any, dtype: str, lanes: int = 0) -> Value:
    """A number in every lane, or a sequence with one for each."""
    if is_float(dtype) and itemsize(dtype) < 4:
        return constant(number, "float32", lanes).to(dtype)
    element = llvm_type(dtype)
    kind: Callable[[Any], Any] = {"float32": _as_float32, "float64": float}.get(dtype, int)
    if isinstance(number, Sequence):
        return Value(ir.Constant(llvm_type(dtype, len(number)), [element(kind(n)) for n in number]), dtype, len(number))
    if not lanes:
        return Value(element(kind(number)), dtype)
    return Value(_Splat(element(kind(number)), lanes), dtype, lanes)


def as_value(value: Any, dtype: str, lanes: int = 0) -> Value:
    """A number, scalar or vector in this type, repeated across the lanes if it is not yet a vector."""
    if isinstance(value, int | float | np.number | np.bool_):
        return constant(value, dtype, lanes)
    if not isinstance(value, Value):
        raise TypeError(f"expected a vector or a number, got {type(value).__name__}")
    value = value.to(dtype)
    if value.lanes or not lanes:
        return value
    single = builder().insert_element(ir.Constant(llvm_type(dtype, 1), ir.Undefined), value.ir, I32(0))
    return Value(single, dtype, 1)[[0] * lanes]


def unify(*values: Any) -> list[Value]:
    """Operands in one type. A vector's wins; among scalars a float's, then the widest."""
    known = [v for v in values if isinstance(v, Value)]
    if not known:
        return [constant(v, "float64" if any(isinstance(v, float) for v in values) else "int64") for v in values]
    lead = max(known, key=lambda v: (v.lanes > 0, v.dtype != "bool", is_float(v.dtype), itemsize(v.dtype)))
    for value in known:
        if value.lanes and (value.lanes != lead.lanes or value.dtype not in (lead.dtype, "bool")):
            raise TypeError(f"vectors differ: {value.lanes} x {value.dtype} and {lead.lanes} x {lead.dtype}")
    floating = any(isinstance(v, float) or (isinstance(v, Value) and is_float(v.dtype)) for v in values)
    dtype = lead.dtype if is_float(lead.dtype) or not floating else "float32" if lead.lanes else "float64"
    return [as_value(value, dtype, lead.lanes) for value in values]


def generic(name: str) -> Callable[..., Any]:
    """LLVM's portable intrinsic of this name, for operands and result of one type."""
    return lambda *operands: instruction(f"llvm.{name}.{suffix(operands[0].type)}", operands[0].type, *operands)


def arithmetic(emit: Callable[..., Any], *operands: Value) -> Value:
    """Apply an instruction. Narrow floats go through float32, but for float16 where the CPU computes in it."""
    first = operands[0]
    if not is_float(first.dtype) or itemsize(first.dtype) >= 4:
        return first.like(emit(*(v.ir for v in operands)))
    if first.dtype == "float16" and target().native.computes_float16:
        halves = (builder().bitcast(v.ir, half_type(v.lanes)) for v in operands)
        return first.like(builder().bitcast(emit(*halves), first.ir.type))
    return arithmetic(emit, *(v.to("float32") for v in operands)).to(first.dtype)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes picked from `a` followed by `b`."""
    mask = ir.Constant(ir.VectorType(I32, len(picks)), [I32(pick) for pick in picks])
    return Value(builder().shuffle_vector(a.ir, b.ir, mask), a.dtype, len(picks))
