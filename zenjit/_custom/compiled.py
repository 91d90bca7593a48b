"""`zj.simd` in a user's kernel: each function checks its arguments and calls the vocabulary. The rest are ufuncs."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ..kernels import lang, simd
from ..kernels.formulas.operations import cast
from ..kernels.lang import checked
from ..kernels.lang.staging import is_rehearsing
from ..kernels.runtime import SCRATCH_BYTES
from ..kernels.simd import CACHE_LINE, Value, bounded, elementary, floats, target
from . import rules
from .indexing import Array, Tile
from .operands import converted, described, integer, operand, ufunc, vector

_MODERATE = 60.0  # the exp of its negative, times a unit in the last place, is still a normal float32
STACK_BYTES = 1 << 14  # for all tiles: many times any CPU's registers, and a part of the smallest stack of a thread


def _array(value: Any) -> Array:
    if not isinstance(value, Array):
        raise TypeError(f"expected an array among the kernel's arguments or its scratch, got {described(value)}")
    return value


def lanes(kind: Any) -> int:
    if isinstance(kind, Value) and kind.lanes:
        return kind.lanes
    return target().lanes(rules.widened(kind.start.dtype if isinstance(kind, Array) else rules.element(kind)))


def registers() -> int:
    return target().registers


def load(array: Any, index: Any, fill: Any, *, lanes: Any, dtype: Any) -> Value:
    dtype = rules.widened(_array(array).start.dtype) if dtype is None else rules.element(dtype)
    fill = converted(fill, dtype, rules.lane_count(lanes, dtype, target()))
    return bounded.load_within(*_array(array).flat(), integer(index), fill, cast)


def store(array: Any, index: Any, value: Any) -> None:
    _array(array).require_writable()
    value = converted(value, array.start.dtype, rules.lanes_of(value) or lanes(array))
    start, size = array.flat()
    bounded.store_within(start, size, integer(index), value)


def prefetch(array: Any, index: Any) -> None:
    simd.prefetch(_array(array).start + integer(index))


def take(array: Any, indices: Any) -> Value:
    start, size = _array(array).flat()
    if "int" not in vector(indices, "indices").dtype:
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    places, dtype = indices.to("int64"), rules.widened(start.dtype)
    found, zero = bounded.is_below(places, size), simd.zeros(dtype, places.lanes)
    return simd.branch(
        size > 0,
        lambda: simd.where(found, simd.gather(start, simd.where(found, places, 0)).to(dtype), zero),
        lambda: zero,
    )


def lookup(table: Any, codes: Any) -> Value:
    if isinstance(table, lang.Record):
        table = ()
    entries = rules.table_of(table)
    if "int" not in vector(codes, "codes").dtype:
        raise TypeError(f"codes must be integers, got {codes.dtype}")
    index = codes.to(f"int{8 * entries.itemsize}")
    return simd.lookup(entries.tolist(), entries.dtype.name, index & 15 if entries.itemsize == 1 else index)


def full(value: Any, dtype: Any, *, lanes: Any) -> Value:
    dtype = rules.element(dtype)
    return converted(value, dtype, rules.lane_count(lanes, dtype, target()))


def arange(dtype: Any, *, lanes: Any) -> Value:
    dtype = rules.element(dtype)
    return simd.constant(range(rules.lane_count(lanes, dtype, target())), "int32").to(dtype)


def astype(x: Any, dtype: Any) -> Value:
    return converted(x, rules.element(dtype), rules.lanes_of(x))


def view(x: Any, dtype: Any) -> Value:
    dtype, nbytes = rules.element(dtype), vector(x, "x").lanes * simd.itemsize(rules.element(x.dtype))
    rules.lane_count(nbytes // simd.itemsize(dtype), dtype, target())
    return x.view(dtype)


def concatenate(vectors: Any) -> Value:
    if not isinstance(vectors, list | tuple) or len({(vector(v, "each").dtype, v.lanes) for v in vectors}) != 1:
        raise TypeError("vectors must be a tuple of vectors of one type and length")
    rules.lane_count(len(vectors) * vectors[0].lanes, vectors[0].dtype, target())
    return simd.join(vectors)


def where(condition: Any, a: Any, b: Any) -> Value:
    condition, a, b = map(operand, (condition, a, b))
    if rules.type_of(condition) != "bool":
        raise TypeError("simd.where takes a comparison first")
    count = rules.shared_lanes([condition, a, b])
    dtype = rules.common_type([a, b], count, target())
    return simd.where(condition, converted(a, dtype, count), converted(b, dtype, count))


def dot(sums: Any, a: Any, b: Any) -> Value:
    sums = converted(sums, *rules.dot_type(operand(a), operand(b), target()))
    if a.dtype in ("bfloat16", "int16"):
        return (simd.dot_words if a.dtype == "int16" else simd.dot_bfloat16)(sums, a, b)
    if a.dtype != b.dtype:
        return simd.dot_bytes(sums, *((a, b) if a.dtype == "uint8" else (b, a)))
    # The step is for unsigned by signed. Flipping a top bit moves a byte by 128, and a second step takes that back.
    top = simd.splat(128, "uint8", a.lanes)
    if a.dtype == "int8":
        return simd.dot_bytes(sums, a.view("uint8") ^ top, b) - simd.dot_bytes(sums * 0, top, b)
    return simd.dot_bytes(sums, a, (b ^ top).view("int8")) - simd.dot_bytes(sums * 0, a, top.view("int8"))


def exp(x: Any) -> Value:
    """Most vectors have no lane near overflow or underflow, and get the same bits for two thirds of the work."""
    if not rules.lanes_of(x) or x.dtype not in ("float32", "float64"):
        return ufunc("exp", x)

    def moderate() -> Value:
        n, e = elementary.exp_parts(x)
        return simd.fma(e, floats.two_to(n, x), floats.two_to(n, x))

    sizes = functools.reduce(simd.at_least, simd.split(abs(x), builtins.min(x.lanes, target().lanes(x.dtype))))
    return simd.branch(~simd.any_lane(~(sizes < _MODERATE)), moderate, lambda: simd.exp(x))


def _reduced(x: Any, combine: Callable[[Value, Value], Value]) -> Any:
    x = operand(x)
    return simd.reduce(x.to(rules.widened(x.dtype)), combine) if rules.lanes_of(x) else x


def sum(x: Any) -> Any:
    if rules.lanes_of(x) and not simd.is_float(x.dtype):
        x = x.to("int64" if simd.itemsize(x.dtype) >= 4 else "int32")
    return _reduced(x, operator.add)


def _extreme(x: Any, combine: Callable[[Value, Value], Value]) -> Any:
    """NaN is looked for beside the chain of comparisons, which would be three times as long with it."""
    found = _reduced(x, combine)
    return simd.where(simd.any_lane(x != x), math.nan, found) if rules.lanes_of(x) and simd.is_float(x.dtype) else found


def max(x: Any) -> Any:
    return _extreme(x, simd.at_least)


def min(x: Any) -> Any:
    return _extreme(x, simd.at_most)


def _first_lane(x: Any, extreme: Callable[[Any], Any]) -> Any:
    if not rules.lanes_of(operand(x)):
        return integer(0)
    x = x.to(rules.widened(x.dtype))
    return simd.smallest(simd.where((x == extreme(x)) | (x != x), arange("int32", lanes=x.lanes), x.lanes))


def argmax(x: Any) -> Any:
    return _first_lane(x, max)


def argmin(x: Any) -> Any:
    return _first_lane(x, min)


def any(x: Any) -> Value:
    found = ufunc("not_equal", x, 0)
    return simd.any_lane(found) if found.lanes else found


def all(x: Any) -> Value:
    return ~any(ufunc("equal", x, 0))


def unroll(start: Any, stop: Any, step: Any) -> Any:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    turns = range(*(rules.constant(each, "each bound of unroll", -(2**61), 2**61) for each in bounds))
    rules.constant(len(turns), "the number of unrolled turns", 0, rules.MOST_TURNS)
    return checked.Unrolled(turns.start, turns.stop, turns.step, len(turns))


def use_stack(nbytes: int) -> None:
    """Count the tiles of the function that is being lowered."""
    routine = checked.compiling[-1]
    total = nbytes + (0 if is_rehearsing() else routine.stack_bytes)
    if total > STACK_BYTES:
        raise TypeError(f"tiles take {total} bytes, and may take {STACK_BYTES}; simd.scratch has room for more")
    if not is_rehearsing():
        routine.stack_bytes = total


def tile(shape: Any, fill: Any) -> Tile:
    shape, fill = rules.constant_shape(shape), fill if rules.lanes_of(fill) else full(fill, "float32", lanes=None)
    use_stack(math.prod(shape) * builtins.max(fill.lanes * simd.itemsize(fill.dtype), 16))
    return Tile(lang.registers(fill, *shape), [*map(integer, shape)], fill.dtype, fill.lanes)


def scratch(shape: Any, dtype: Any) -> Array:
    shape, dtype, routine = rules.constant_shape(shape), rules.element(dtype), checked.compiling[-1]
    strides = [integer(simd.itemsize(dtype) * builtins.min(math.prod(shape[i:]), 2**40)) for i in range(1, len(shape))]
    start, nbytes = 0, simd.round_up(math.prod(shape) * simd.itemsize(dtype), CACHE_LINE)
    if not is_rehearsing():
        if routine is not checked.compiling[0]:
            raise TypeError("a helper cannot make scratch; make it in the kernel, and pass it in")
        start, routine.scratch_bytes = routine.scratch_bytes, routine.scratch_bytes + nbytes
    if start + nbytes > SCRATCH_BYTES:
        raise TypeError(f"scratch takes {start + nbytes} bytes, and may take {SCRATCH_BYTES}; pass a larger array in")
    memory = simd.pointer(checked.frame()[checked.SCRATCH] + start, "uint8")
    for offset in simd.loop(0, nbytes, CACHE_LINE):  # or a result could depend on earlier calls
        simd.store(memory + offset, simd.zeros("uint8", CACHE_LINE))
    return Array(memory.view(dtype), [*map(integer, shape)], strides, True)
