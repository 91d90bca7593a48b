"""Vectors, tiles and pointers as Numba values, and `@staged`, which makes a Python function an intrinsic over them.

A staged function runs while the kernel compiles. Its loops unroll, its `if`s choose code, and lists of vectors
(register tiles) cross into Numba as tuples. Loops whose length is known only at run time stay in Numba.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from .dtypes import ELEMENTS, is_float, itemsize, llvm_type
from .values import ADDRESS, Pointer, Value, builder, constant, emitting, in_users_code, target


class VectorType(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({element} x {lanes})")


class UserVectorType(VectorType, types.Hashable):
    """A vector in a user's own function, where it lies in a packed structure; see `foreign.py`."""


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, ADDRESS)


class Array:
    """A NumPy array that a user's own `@njit` function passed in."""

    def __init__(self, kind: Any, fields: Any) -> None:
        self.kind, self.fields = kind, fields


def _numba_context() -> Any:
    """Only for its data models, which all of Numba's contexts share."""
    from .frontend import context

    return context()


def from_numba(kind: Any, value: Any) -> Any:
    """What a staged function gets for a Numba value. Literals arrive as plain Python constants."""
    if isinstance(kind, types.IntegerLiteral | types.StringLiteral | types.BooleanLiteral):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, VectorType):
        value = builder().extract_value(value, 0) if isinstance(kind, UserVectorType) else value
        return Value(value, kind.element, kind.lanes)
    if isinstance(kind, PointerType):
        return Pointer(value, kind.element)
    if isinstance(kind, types.BaseTuple):
        return [from_numba(item, builder().extract_value(value, i)) for i, item in enumerate(kind)]
    if isinstance(kind, types.Array):
        context = _numba_context()
        return Array(kind, context.make_array(kind)(context, builder(), value))
    if kind.name in ELEMENTS:
        return Value(value, kind.name)
    raise errors.TypingError(f"simd functions take vectors, numbers and arrays, got {kind}")


def to_numba(result: Any) -> tuple[Any, Any]:
    """The Numba type and the LLVM value of what a staged function returned."""
    if result is None:
        return types.none, _numba_context().get_dummy_value()
    if isinstance(result, int | float | np.number):
        result = constant(result, "bool" if isinstance(result, bool) else np.asarray(result).dtype.name)
    if isinstance(result, Pointer):
        return PointerType(result.dtype), result.ir
    if isinstance(result, Value):
        if result.lanes and in_users_code():
            packed = ir.LiteralStructType([result.ir.type], packed=True)(ir.Undefined)
            return UserVectorType(result.dtype, result.lanes), builder().insert_value(packed, result.ir, 0)
        if result.lanes:
            return VectorType(result.dtype, result.lanes), result.ir
        if is_float(result.dtype) and itemsize(result.dtype) < 4:
            result = result.to("float32")
        return types.boolean if result.dtype == "bool" else getattr(types, result.dtype), result.ir
    items = [to_numba(item) for item in result]
    kind = types.BaseTuple.from_types([item[0] for item in items])
    return kind, _numba_context().make_tuple(builder(), kind, [item[1] for item in items])


def rehearse(function: Callable[..., Any], kinds: Sequence[Any]) -> tuple[Any, ir.Module]:
    """Run a staged function into a throwaway module: its result type, and the code it would emit."""
    module = ir.Module()
    parameters = [_numba_context().get_value_type(kind) for kind in kinds]
    body = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "rehearsal")
    with emitting(ir.IRBuilder(body.append_basic_block())):
        return to_numba(function(*map(from_numba, kinds, body.args)))[0], module


def register(key: Any, function: Callable[..., Any], patterns: Sequence[Any], *, operand: Any = None) -> None:
    """Have Numba compile calls of `key` by staging `function`; with `operand`, only where one has that type."""
    results: dict[Any, Any] = {}
    ours = getattr(function, "__module__", "").startswith(__package__.rpartition(".")[0])
    returns_nothing = ours and getattr(function, "__annotations__", {}).get("return") == "None"

    class Template(templates.AbstractTemplate):
        prefer_literal = True

        def generic(self, args: Any, kws: Any) -> Any:
            if operand and not any(isinstance(arg, operand) for arg in args):
                return None
            if kws:
                raise errors.TypingError(f"pass the arguments of {key.__name__} by position")
            if returns_nothing:  # there is no type to find, and the longest functions are among these
                return types.none(*args)
            if (args, target()) not in results:
                try:
                    results[args, target()] = rehearse(function, args)[0]
                except TypeError as error:  # Numba adds the source line only to its own errors
                    raise errors.TypingError(str(error)) from error
            return results[args, target()](*args)

    Template.key = key
    templates.infer_global(key, types.Function(Template))

    def lower(context: Any, into: Any, signature: Any, values: Any) -> Any:
        with emitting(into):
            return to_numba(function(*map(from_numba, signature.args, values)))[1]

    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make straight-line Python over vectors callable from Numba code. Other staged functions call it as it is."""
    register(function, function, [(types.VarArg(types.Any),)])
    return function


@staged
def local(dtype: str, count: int) -> Pointer:
    """Room for a few elements on the stack."""
    slot = cgutils.alloca_once(builder(), ir.ArrayType(llvm_type(dtype), count))
    slot.align = 64
    return Pointer(builder().bitcast(slot, ADDRESS), dtype)


def _register_operators() -> None:
    either = [(VectorType, types.Any), (types.Any, VectorType), (VectorType, VectorType)]
    for name in ("add", "sub", "mul", "truediv", "pow", "and_", "or_", "xor", "lshift", "rshift"):
        for key in (getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))):
            register(key, getattr(operator, name), either, operand=VectorType)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        register(getattr(operator, name), getattr(operator, name), either, operand=VectorType)
    for key in (operator.neg, operator.pos, operator.invert, abs):
        register(key, key, [(VectorType,)], operand=VectorType)
    for key in (operator.add, operator.iadd, operator.sub, operator.isub, operator.getitem):
        register(key, key, [(PointerType, types.Integer)], operand=PointerType)
    register(operator.setitem, operator.setitem, [(PointerType, types.Integer, types.Any)], operand=PointerType)


_register_operators()
