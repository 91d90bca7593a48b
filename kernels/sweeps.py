"""Passes over one contiguous row, for staged functions.

A row's last vector overlaps the one before it instead of being partial, since AVX2 has no masked moves of 8- and
16-bit elements. Only a row shorter than one vector takes the slow way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import simd
from .simd import Pointer, Value
from .simd.loops import loop

Read = Callable[[Pointer], Value]  # given the start of a row, the vector at the pass's current place in it


class Sweep(NamedTuple):
    """Vectors of `width` lanes of `dtype`.

    `paired` is for passes that touch only bfloat16. The even elements then fill the first half of the lanes and the
    odd ones the second, which takes shifts and masks instead of shuffles.
    """

    dtype: str
    width: int
    paired: bool = False

    @classmethod
    def over(cls, target: simd.Target, dtype: str, registers: int, *arrays: str | None) -> Sweep:
        """The best sweep for arrays of these types; None stands for an absent one."""
        paired = dtype == "float32" and set(arrays) - {None} == {"bfloat16"}
        return cls(dtype, registers * target.lanes(dtype), paired)

    def load(self, source: Pointer, count: Any = None) -> Value:
        if not self.paired:
            return simd.load_as(self.dtype, source, self.width, count)
        pairs = simd.load(source, self.width, count).view("int32")
        return simd.join([pairs << 16, pairs & -0x10000]).view("float32")

    def store(self, destination: Pointer, value: Value, count: Any = None) -> None:
        if self.paired:
            # A NaN that comes of bfloat16 values has no low bits to carry from, so it needs no case of its own.
            word = value.view("uint32")
            even, odd = simd.split(word + 0x7FFF + ((word >> 16) & 1), self.width // 2)
            picks = [lane + lane % 2 * self.width for lane in range(self.width)]
            value = simd.shuffle((even >> 16).view("bfloat16"), odd.view("bfloat16"), picks)
        simd.store(destination, value, count)

    def fill(
        self, out: Pointer, size: Value, formula: Callable[[Read], Value], upcoming: Sequence[Pointer] = ()
    ) -> None:
        """Store `formula(read)` all along `out`, which may be a row that it reads. `upcoming` rows are prefetched."""

        def step(j: Value) -> None:
            for row in upcoming:
                for offset in range(0, self.width * simd.itemsize(row.dtype), simd.CACHE_LINE):
                    simd.prefetch(simd.advance(row + j, offset))
            self.store(out + j, formula(lambda row: self.load(row + j)))

        back = simd.at_least(size - self.width, 0)
        last = formula(lambda row: self.load(row + back, size))  # before any of it is overwritten
        loop(0, back, self.width, step)
        self.store(out + back, last, size)

    def fold(
        self,
        size: Value,
        term: Callable[[Read], Value],
        combine: Callable[..., Sequence[Value]],
        neutral: float,
        results: int = 1,
    ) -> Sequence[Value]:
        """Run `totals = combine(term(read), *totals)` along a row, lane by lane, from totals that are `neutral`."""
        back = simd.at_least(size - self.width, 0)
        start = [simd.splat(neutral, self.dtype, self.width)] * results
        totals = loop(0, back, self.width, lambda j, *now: combine(term(lambda row: self.load(row + j)), *now), start)
        order = sorted(range(self.width), key=lambda lane: self.paired and lane % 2)
        lane = simd.constant(order, "int32")
        fresh = (lane >= (-back & (self.width - 1))) & (lane < size - back)
        return combine(simd.where(fresh, term(lambda row: self.load(row + back, size)), neutral), *totals)
