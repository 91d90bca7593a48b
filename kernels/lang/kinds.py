"""Numba's types for the language's values, and the way between those values and Numba's."""

from __future__ import annotations

from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, datamodel, errors, types
from numba.extending import lower_cast, models, register_model

from ..simd.dtypes import ELEMENTS, is_float, itemsize, llvm_type
from ..simd.targets import builder, emitting, in_users_code
from ..simd.values import ADDRESS, Pointer, Value, as_value, constant
from .records import NUMBERS, Record, annotations_of


class VectorType(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({element} x {lanes})")

    def unify(self, context: Any, other: Any) -> VectorType | None:
        """A variable may start as a number and become a vector that can hold it."""
        numbers = (types.Integer, types.Float) if is_float(self.element) else types.Integer
        return self if isinstance(other, types.Boolean if self.element == "bool" else numbers) else None


class UserVectorType(VectorType, types.Hashable):
    """A vector in a user's own @njit function, where it lies in a packed structure; see `foreign.py`."""


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


class RecordType(types.Type):
    def __init__(self, record: type[Record], members: tuple[Any, ...]) -> None:
        self.record, self.members = record, members
        super().__init__(record.__name__)

    @property
    def key(self) -> Any:
        return self.record, self.members


class ConstantType(types.Dummy):
    """Any other Python object. It is part of the type, so it is known while the code compiles."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, key_of(value)
        super().__init__(f"constant({value if isinstance(value, str) else type(value).__name__})")

    @property
    def key(self) -> Any:
        return self._key


def key_of(value: Any) -> Any:
    """Tells apart constants that are equal but compile differently, such as 1 and 1.0."""
    if type(value) is str:
        return value
    if type(value) in (tuple, list):
        return tuple(map(key_of, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), repr(value) if isinstance(value, float) else value


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


@lower_cast(types.Number, VectorType)
@lower_cast(types.Boolean, VectorType)
def _splat(context: Any, into: Any, number: Any, vector: VectorType, value: Any) -> Any:
    with emitting(into):
        return to_numba(as_value(from_numba(number, value), vector.element, vector.lanes))[1]


@register_model(PointerType)
@register_model(ConstantType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ADDRESS)


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RecordType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType(map(value_type, kind.members)))


def value_type(kind: Any) -> ir.Type:
    return datamodel.default_manager[kind].get_value_type()


class Array:
    """A NumPy array that a user's own `@njit` function passed in."""

    def __init__(self, kind: Any, value: Any) -> None:
        self.kind, self._value = kind, value

    def field(self, name: str) -> Any:
        return datamodel.default_manager[self.kind].get(builder(), self._value, name)


class _Method(Record):
    function: Any
    owner: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self.owner, *arguments, **keywords)


def is_constant(value: Any) -> bool:
    """Whether no part of it waits for the run."""
    if isinstance(value, list | tuple):
        return all(map(is_constant, value))
    if isinstance(value, MethodType):
        return is_constant(value.__self__)
    return not isinstance(value, Value | Pointer | Record)


def from_numba(kind: Any, value: Any) -> Any:
    """What a staged function gets for a Numba value. Constants arrive as themselves, and tuples as lists."""
    if isinstance(kind, types.IntegerLiteral | types.StringLiteral | types.BooleanLiteral):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, ConstantType):
        return kind.value
    if isinstance(kind, VectorType):
        value = builder().extract_value(value, 0) if isinstance(kind, UserVectorType) else value
        return Value(value, kind.element, kind.lanes)
    if isinstance(kind, PointerType):
        return Pointer(value, kind.element)
    if isinstance(kind, RecordType):
        record = object.__new__(kind.record)
        vars(record)["_whole"] = _Whole(kind, value)
        return record
    if isinstance(kind, types.BaseTuple):
        return [from_numba(item, builder().extract_value(value, i)) for i, item in enumerate(kind)]
    if isinstance(kind, types.Array):
        return Array(kind, value)
    if kind.name in ELEMENTS:
        return Value(value, kind.name)
    raise errors.TypingError(f"simd functions take vectors, numbers and arrays, got {kind}")


class _Whole(NamedTuple):
    kind: RecordType
    value: Any

    def member(self, i: int) -> Any:
        kind = self.kind.members[i]
        return (
            kind.value if isinstance(kind, ConstantType) else from_numba(kind, builder().extract_value(self.value, i))
        )


def at_run_time(value: Any) -> Any:
    """A number as a value, so that code which takes it is the same for every number."""
    if isinstance(value, int | float | np.number):
        return constant(value, NUMBERS.get(type(value)) or np.asarray(value).dtype.name)
    return value


def _field(record: Record, name: str) -> Any:
    value, dtype = getattr(record, name), NUMBERS.get(annotations_of(type(record))[name])
    if dtype and dtype != "float64" and (isinstance(value, float) or is_float(getattr(value, "dtype", ""))):
        raise TypeError(f"{type(record).__name__}.{name} must be an integer, got a float")
    return as_value(value, dtype) if dtype else value


def to_numba(result: Any) -> tuple[Any, Any]:
    """The Numba type and the LLVM value of what a staged function returned."""
    if result is None:
        return types.none, ADDRESS(None)
    if type(result) in (int, bool):
        return types.literal(result), at_run_time(result).ir
    result = at_run_time(result)
    if isinstance(result, Pointer):
        return PointerType(result.dtype), result.ir
    if isinstance(result, Value):
        return _value_to_numba(result)
    if isinstance(result, MethodType) and not is_constant(result):
        result = _Method(result.__func__, result.__self__)
    if isinstance(result, Record) and isinstance(whole := vars(result).get("_whole"), _Whole):
        return whole
    if isinstance(result, Record):
        members = [to_numba(_field(result, name)) for name in result.fields]
        kind = RecordType(type(result), tuple(member for member, _ in members))
    elif type(result) in (list, tuple):
        members = [to_numba(item) for item in result]
        kind = types.BaseTuple.from_types([member for member, _ in members])
    elif is_constant(result):
        return ConstantType(result), ADDRESS(None)
    else:
        raise TypeError(f"{type(result).__name__} holds run-time values, so it must be a Record")
    built = cgutils.get_null_value(value_type(kind))
    for i, (member, value) in enumerate(members):
        if not isinstance(member, ConstantType):
            built = builder().insert_value(built, value, i)
    return kind, built


def _value_to_numba(value: Value) -> tuple[Any, Any]:
    if value.lanes and in_users_code():
        packed = ir.LiteralStructType([value.ir.type], packed=True)(ir.Undefined)
        return UserVectorType(value.dtype, value.lanes), builder().insert_value(packed, value.ir, 0)
    if value.lanes:
        return VectorType(value.dtype, value.lanes), value.ir
    if is_float(value.dtype) and itemsize(value.dtype) < 4:
        value = value.to("float32")
    if "int" in value.dtype:  # one integer type, as in Python; Numba would make a float of uint64 plus int64
        value = value.to("int64")
    return types.boolean if value.dtype == "bool" else getattr(types, value.dtype), value.ir
