"""Where a formula's loops find their operands, and how they move vectors to and from there."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Record, Table
from ..simd import Pointer, Value


class Axes(Record):
    """Some axes of all the operands. The innermost is looped over, and one index counts through the others."""

    length: int  # of the innermost
    outer: int  # the product of the others' sizes
    count: int  # of the others, at least one
    table: Table  # for each, from the innermost: its size, and each operand's stride in bytes

    def strides(self, operands: int) -> list[Value]:
        return [self.table[1 + n] for n in range(operands)]

    def moved(self, starts: list[Value], index: Value) -> list[Value]:
        """The operands' addresses at this index of the outer axes."""
        words = 1 + len(starts)

        def along(axis: Any, steps: Value, addresses: Any) -> list[Value]:
            return [address + steps * self.table[axis * words + n] for n, address in enumerate(addresses, 1)]

        def turn(axis: Value, rest: Value, *addresses: Value) -> list[Value]:
            rest, steps = divmod(rest, self.table[axis * words])
            return [rest, *along(axis, steps, addresses)]

        rest, *addresses = simd.fold(1, self.count, 1, turn, [index, *starts])
        return along(self.count, rest, addresses)


def _pointer(address: Value, dtype: str) -> Pointer:
    return simd.pointer(address, "uint8" if dtype == "bool" else dtype)


def read(address: Value, dtype: str, lanes: int, count: Any = None, step: int | None = 1, stride: Any = 0) -> Value:
    """A vector whose lanes are `step` elements apart, which is `stride` bytes. None stands for any step."""
    source = _pointer(address, dtype)
    if step == 1:
        value = simd.load(source, lanes, count)
    elif step == 0:
        value = simd.splat(source[0], source.dtype, lanes)
    elif step == -1 and count is None:
        value = simd.load(source - (lanes - 1), lanes)[::-1]
    elif step == 2 and count is None:  # the second load ends at the last element that is wanted
        both = simd.join([simd.load(source, lanes), simd.load(source + (lanes - 1), lanes)])
        value = both[[2 * lane + (2 * lane >= lanes) for lane in range(lanes)]]
    else:
        places = (lane if count is None else simd.at_most(count - 1, lane) for lane in range(lanes))
        value = simd.join([simd.load(simd.advance(source, place * stride), 1) for place in places])
    return value.to(dtype)


def write(address: Value, value: Value, count: Any = None, step: int | None = 1, stride: Any = 0) -> None:
    into = _pointer(address, value.dtype)

    def scatter() -> None:
        if count is None:
            for lane in range(value.lanes):
                simd.advance(into, lane * stride)[0] = value.to(into.dtype)[lane]
            return
        buffer = simd.local(into.dtype, value.lanes)
        simd.store(buffer, value)
        for lane in simd.loop(0, simd.at_most(count, value.lanes)):
            simd.advance(into, lane * stride)[0] = buffer[lane]

    dense = step == 1 or (count is not None and stride == simd.itemsize(into.dtype))
    simd.branch(dense, lambda: simd.store(into, value, count), scatter)
