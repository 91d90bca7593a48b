"""Loads and stores. With `count`, only that many leading elements are touched, so a tail never leaves its array."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .arithmetic import at_least, where
from .control import local, loop
from .dtypes import itemsize, llvm_type
from .lanewise import first_lanes, split
from .targets import builder, instruction, suffix, target
from .values import ADDRESS, I32, I64, Pointer, Scalar, Value, as_value, branch, constant

CACHE_LINE = 64


def pointer(where: Any, dtype: str) -> Pointer:
    """A pointer to this type, from another pointer or from an integer address."""
    if isinstance(where, Pointer):
        return where.view(dtype)
    return Pointer(builder().inttoptr(as_value(where, "int64").ir, ADDRESS), dtype)


def address(source: Pointer) -> Scalar:
    return Value(builder().ptrtoint(source.ir, I64), "int64")


def advance(source: Pointer, nbytes: Any) -> Pointer:
    """The pointer moved by bytes rather than elements."""
    return (source.view("uint8") + nbytes).view(source.dtype)


def _copy(source: Pointer, destination: Pointer, count: Any) -> None:
    """Stands in for a masked move, which LLVM would otherwise unroll into a branch for every lane."""
    for i in loop(0, count):
        (destination + i).write(source[i])


def load(source: Pointer, lanes: int, count: Any = None) -> Value:
    """A vector of the pointer's type. Lanes from `count` on are zero."""

    def tail() -> Value:
        zero = constant(0, "uint8", lanes * itemsize(source.dtype)).view(source.dtype)
        if target().native.masks_loads(source.dtype):
            name = f"llvm.masked.load.{suffix(zero.ir.type)}.p0"
            return zero.like(instruction(name, zero.ir.type, source.ir, I32(1), first_lanes(count, lanes).ir, zero.ir))
        buffer = local(source.dtype, lanes)
        buffer.write(zero)
        _copy(source, buffer, count)
        return buffer.read(lanes)

    return source.read(lanes) if count is None else branch(count >= lanes, lambda: source.read(lanes), tail)


def load_as(dtype: str, source: Pointer, lanes: int, count: Any = None, fill: Any = None) -> Value:
    """`load`, converted. Lanes from `count` on hold `fill`, by default zero."""
    if fill is None or count is None:
        return load(source, lanes, count).to(dtype)
    return branch(
        count >= lanes,
        lambda: source.read(lanes).to(dtype),
        lambda: where(first_lanes(count, lanes), load(source, lanes, count).to(dtype), fill),
    )


def _store_by_halves(destination: Pointer, value: Value, count: Any) -> None:
    """One store for each bit of `count`."""
    count = as_value(count, "int64")
    while value.lanes > 1:
        low, high = split(value, value.lanes // 2)
        wanted = count & low.lanes != 0
        with builder().if_then(wanted.ir):
            destination.write(low)
        destination, value = destination + (count & low.lanes), where(wanted, high, low)


def store(destination: Pointer, value: Value, count: Any = None) -> None:
    """Store a vector, converted to the pointer's type."""
    value = value.to(destination.dtype)

    def whole() -> None:
        destination.write(value)

    def tail() -> None:
        if target().native.masks_stores:
            name, mask = f"llvm.masked.store.{suffix(value.ir.type)}.p0", first_lanes(count, value.lanes)
            instruction(name, ir.VoidType(), value.ir, destination.ir, I32(1), mask.ir)
        else:
            _store_by_halves(destination, value, at_least(count, 0))

    branch(count is None or count >= value.lanes, whole, tail)


def stream(destination: Pointer, value: Value) -> None:
    """Store past the caches, to an address aligned to the vector's size or a cache line. Follow with `fence`."""
    value = value.to(destination.dtype)
    write = destination.write(value)
    write.align = min(value.lanes * itemsize(value.dtype), CACHE_LINE)
    write.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))


def gather(source: Pointer, index: Value, count: Any = None) -> Value:
    """`source[index]` for a vector of indices. Lanes from `count` on repeat the first."""
    if count is not None:
        index = where(first_lanes(count, index.lanes), index, index[0])
    result = ir.Constant(llvm_type(source.dtype, index.lanes), ir.Undefined)
    for lane in range(index.lanes):  # separate loads beat the gather instruction on AMD
        result = builder().insert_element(result, source[index[lane]].ir, I32(lane))
    return Value(result, source.dtype, index.lanes)


def prefetch(source: Pointer, level: int = 1, count: int = 1) -> None:
    """Ask for the cache lines of `count` elements in L1, or with level 2 in L2. Any address is safe."""
    for offset in range(0, count * itemsize(source.dtype), CACHE_LINE):
        instruction("llvm.prefetch.p0", ir.VoidType(), advance(source, offset).ir, I32(0), I32(4 - level), I32(1))
