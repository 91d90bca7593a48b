"""Passes over one contiguous row, for staged functions.

A row's last vector overlaps the one before it instead of being partial, since AVX2 has no masked moves of 8- and
16-bit elements. Only a row shorter than one vector takes the slow way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import simd
from ..simd import Pointer, Value

Formula = Callable[["Read"], Value]

NARROW = 8  # lanes for a stretch too short for a vector: one word of four-bit codes

# Elements summed in vectors before the sum widens: floats lose no accuracy, and the squares of bytes fit in int32.
_BLOCK = 4096
_ALIGNING_VECTORS = 8  # aligning its stores costs a row one more vector, which a shorter one does not repay


class Sweep(NamedTuple):
    """Vectors of `width` lanes of `dtype`.

    `paired` is for passes that touch only bfloat16. The even elements then fill the first half of the lanes and the
    odd ones the second, which takes shifts and masks instead of shuffles.
    """

    dtype: str
    width: int
    paired: bool = False

    @classmethod
    def over(cls, dtype: str, registers: int, *arrays: Pointer | None) -> Sweep:
        """The best sweep for these arrays; None stands for an absent one."""
        paired = dtype == "float32" and {a.dtype for a in arrays if a is not None} == {"bfloat16"}
        return cls(dtype, registers * simd.lanes(dtype), paired)

    def load(self, source: Pointer, count: Any = None, fill: Any = None) -> Value:
        if not self.paired:
            return simd.load_as(self.dtype, source, self.width, count, fill)
        pairs = simd.load(source, self.width, count).view("int32")
        return simd.join([pairs << 16, pairs & -0x10000]).view("float32")

    def _in_order(self, value: Value) -> Value:
        if self.paired:
            # A NaN that comes of bfloat16 values has no low bits to carry from, so it needs no case of its own.
            word = value.view("uint32")
            even, odd = simd.split(word + 0x7FFF + ((word >> 16) & 1), self.width // 2)
            picks = [lane + lane % 2 * self.width for lane in range(self.width)]
            value = simd.shuffle((even >> 16).view("bfloat16"), odd.view("bfloat16"), picks)
        return value

    def _next(self, j: Value, formula: Formula, upcoming: Sequence[Pointer]) -> Value:
        for row in upcoming:
            simd.prefetch(row + j, 1, self.width)
        return self._in_order(formula(Read(self, j)))

    def cover(
        self, start: Any, end: Any, step: Callable[..., Any], carried: Sequence[Value] = (), unit: int = 1
    ) -> list[Value]:
        """`carried = step(read, *carried)` over a stretch, for a step that does not mind meeting an element twice.

        Vectors start on multiples of `unit`. What whole ones cannot reach goes in `NARROW` lanes, since a stretch may
        be a block of only a few elements.
        """
        last, narrow = (end - self.width) & -unit, self._replace(width=NARROW)
        rest = simd.where(start <= last, last + self.width, start)
        carried = simd.fold(
            start, rest, self.width, lambda j, *now: step(Read(self, simd.at_most(j, last)), *now), carried
        )
        return simd.fold(rest, end, NARROW, lambda j, *now: step(Read(narrow, j, end - j), *now), carried)

    def fill(self, out: Pointer, size: Any, formula: Formula, upcoming: Sequence[Pointer] = ()) -> None:
        """Store `formula(read)` all along `out`, which may be a row that it reads. `upcoming` rows are prefetched."""
        back = simd.at_least(size - self.width, 0)
        last = self._in_order(formula(Read(self, back, size)))  # before any of it is overwritten

        def middle(start: Any) -> None:
            simd.fold(start, back, self.width, lambda j: simd.store(out + j, self._next(j, formula, upcoming)))

        def from_a_line() -> None:
            """NumPy aligns arrays to 16 bytes, where every 512-bit store would straddle two cache lines."""
            first = self._next(simd.constant(0, "int64"), formula, upcoming)
            middle(((-simd.address(out) - 1) & (simd.CACHE_LINE - 1)) // itemsize + 1)
            simd.store(out, first)

        itemsize = simd.itemsize(out.dtype)
        if simd.target().vector_bytes == simd.CACHE_LINE <= self.width * itemsize:
            simd.branch(back >= _ALIGNING_VECTORS * self.width, from_a_line, lambda: middle(0), likely=None)
        else:
            middle(0)
        simd.store(out + back, last, size)

    def stream(self, out: Pointer, size: Any, formula: Formula, upcoming: Sequence[Pointer] = ()) -> None:
        """`fill` past the caches, for a row that `is_whole_lines`. Follow with `simd.fence`."""
        simd.fold(0, size, self.width, lambda j: simd.stream(out + j, self._next(j, formula, upcoming)))

    def is_whole_lines(self, row: Pointer, size: Any) -> Value:
        """Whether a row is whole vectors and whole cache lines."""
        ends = simd.address(row) | simd.address(row + size)
        return ((ends & (simd.CACHE_LINE - 1)) | (size & (self.width - 1))) == 0

    def _fold(
        self,
        start: Any,
        size: Any,
        term: Formula,
        combine: Callable[..., Sequence[Value]],
        neutral: float,
        count: int,
    ) -> Sequence[Value]:
        """Run `totals = combine(term(read), *totals)` lane by lane, from `count` totals that are `neutral`."""
        back = simd.at_least(size - self.width, 0)
        totals = [simd.splat(neutral, self.dtype, self.width)] * count
        totals = simd.fold(0, back, self.width, lambda j, *now: combine(term(Read(self, start + j)), *now), totals)
        last = term(Read(self, start + back, size))  # first, since LLVM packs a mask that has to cross a branch
        lane = simd.constant(sorted(range(self.width), key=lambda lane: self.paired and lane % 2), "int32")
        seen = -back & (self.width - 1)
        fresh = (lane - seen).view("uint32") < size - back - seen
        return combine(simd.where(fresh, last, neutral), *totals)

    def largest(self, size: Any, term: Formula, least: float = -math.inf) -> Value:
        """The largest term of a row, passing over NaN."""
        return simd.largest(self._fold(0, size, term, lambda x, peak: [simd.at_least(peak, x)], least, 1)[0])

    def sums(self, size: Any, term: Formula, *powers: int) -> list[Value]:
        """For each power, 1 or 2, the sum of that power of a row's terms, as a float64 or an int64."""
        wide = "float64" if simd.is_float(self.dtype) else "int64"

        def add(x: Value, *totals: Value) -> list[Value]:
            square = (lambda total: simd.fma(x, x, total)) if wide == "float64" else (lambda total: x * x + total)
            return [total + x if power == 1 else square(total) for power, total in zip(powers, totals, strict=True)]

        def block(start: Value, *before: Value) -> list[Value]:
            found = self._fold(start, simd.at_most(size - start, _BLOCK), term, add, 0, len(powers))
            return [total + simd.total(lanes) for total, lanes in zip(before, found, strict=True)]

        return simd.fold(0, size, _BLOCK, block, [simd.constant(0, wide)] * len(powers))


class Read(NamedTuple):
    """A pass's current place. Given the start of a row, it returns the vector that lies there."""

    sweep: Sweep
    offset: Value
    available: Value | None = None

    @property
    def width(self) -> int:
        return self.sweep.width

    def __call__(self, row: Pointer, fill: Any = None) -> Value:
        return self.sweep.load(row + self.offset, self.available, fill)
