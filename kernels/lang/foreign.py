"""What it takes for the vocabulary to work in a user's own `@njit` function, which all of Numba compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import errors, types
from numba.core.imputils import lower_constant
from numba.core.typeconv.rules import default_type_manager
from numba.core.types.misc import Omitted
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import box, models, overload, overload_method, register_model

from ..simd import targets
from ..simd.dtypes import llvm_type
from ..simd.targets import Target, builder, emitting
from ..simd.values import ADDRESS, Pointer, Value, as_value
from .kinds import Array, UserVectorType, from_numba, to_numba
from .staging import register

FLOATS = ("float32", "float64")
NumbaError = errors.NumbaError


def compile_for(tier: Target) -> None:
    """Give users' functions this tier's vectors. A variable that starts as a number may then become one."""
    targets.default = tier
    for dtype in FLOATS:
        for number in (types.float32, types.float64, types.int64):
            default_type_manager.set_safe_convert(number, UserVectorType(dtype, tier.lanes(dtype)))


@register_model(UserVectorType)
class _Unaligned(models.PrimitiveModel):
    """Lists, dicts, arrays and generators do not align their memory for a vector. A packed structure needs nothing."""

    def __init__(self, manager: Any, kind: UserVectorType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([llvm_type(kind.element, kind.lanes)], packed=True))


@lower_constant(UserVectorType)
def _constant(context: Any, into: Any, vector: UserVectorType, number: Any) -> Any:
    """Each thread of a `prange` starts its share of a total from one."""
    with emitting(into):
        return to_numba(as_value(number, vector.element, vector.lanes))[1]


@overload_method(UserVectorType, "__hash__")
def _hash(vector: Any) -> None:
    """Numba merely asserts that a set's type is `Hashable`. So a vector claims to be, and refuses here."""
    raise errors.TypingError(f"a {vector} cannot be in a set or be a key")


@box(UserVectorType)
def _as_array(kind: UserVectorType, value: Any, c: Any) -> Any:
    """Python gets a NumPy array. To refuse would leave holes in the list or tuple that Numba is filling."""
    with emitting(c.builder):
        vector = from_numba(kind, value)
        row, lanes = to_numba([vector[lane] for lane in range(kind.lanes)])
    objects = [c.pyapi.unserialize(c.pyapi.serialize_object(constant)) for constant in (np.array, kind.element)]
    objects.insert(1, c.box(row, lanes))
    array = c.pyapi.call_function_objargs(objects[0], objects[1:])
    for made in objects:
        c.pyapi.decref(made)
    return array


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let any @njit function call this staged one."""
    register(function, [(types.VarArg(types.Any),)])
    return function


def constant_of_type(function: Callable[..., Any], of_name: Callable[[str], Any]) -> None:
    """In @njit code, `function(kind="float32")` of an array, a dtype or its name is the constant `of_name(name)`."""

    @overload(function, prefer_literal=True, strict=False)
    def _(kind: Any = "float32") -> Callable[..., Any]:
        named = kind.value if isinstance(kind, Omitted) else getattr(kind, "literal_value", kind)
        try:
            constant = of_name(str(getattr(named, "dtype", named)))
        except TypeError as error:
            raise errors.TypingError(str(error)) from None
        return lambda kind="float32": constant


def type_calls(functions: list[Any], signature: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """In @njit code, a call of one of them has the `signature(function, arguments, keywords)`, of Numba's types."""
    for function in functions:

        @infer_global(function)
        class Calls(AbstractTemplate):
            prefer_literal = True

            def generic(self, arguments: Any, keywords: Any, function: Any = function) -> Any:
                return signature(function, arguments, keywords)


def elements(array: Array) -> tuple[Pointer, Value]:
    """Where a contiguous array's elements start, and their number."""
    start = builder().bitcast(array.field("data"), ADDRESS)
    return Pointer(start, array.kind.dtype.name), Value(array.field("nitems"), "int64")


def as_written(function: Callable[[Value], Value], x: Value) -> Value:
    """A function kept from `fastmath=True`, under which LLVM would cancel its rounding steps.

    Numba loosens each operation that has no flag yet, and each call on scalars.
    """
    block, blocks = builder().block, builder().function.blocks
    first, known = len(block.instructions), len(blocks)
    result = function(x if x.lanes else as_value(x, x.dtype, 2))
    for emitted in (*block.instructions[first:], *(each for new in blocks[known:] for each in new.instructions)):
        if isinstance(emitted, ir.Instruction) and emitted.opname in ("fadd", "fsub", "fmul", "fdiv", "fcmp"):
            emitted.flags.append("afn")  # it allows nothing for these
    return result if x.lanes else result[0]
