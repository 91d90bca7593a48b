"""Cutting keys into parts, and sharing out the work, for sequences whose lengths are known only at run time."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Rows
from ..lang import Bytes, List, Record, Table, Task, kernel
from ..simd import ceil_div, round_up

LEAST_PART = 128  # keys: about 1 us of work


def capacity(keys: Any) -> Any:
    """The most keys of the numbers that are cut into the same parts as this one, and so may share its plan.

    The steps are finer at first, so that a short cache does not get threads too soon.
    """
    return round_up(keys, simd.where(keys <= 32, 32, simd.where(keys <= 64, 64, LEAST_PART)))


class Extent(Record):
    """A matrix's keys, in `parts` parts that are each `span` long."""

    keys: int
    span: int
    parts: int


class Cutting(Record):
    """It serves the planner too, so a sequence has the same bits whether its length is a shape or a value."""

    reach: int  # the most keys that the rows see, from a block's start
    wanted: int  # parts
    block: int

    def length(self, keys: Any) -> Any:
        length = simd.where(capacity(keys) < self.reach, capacity(keys), self.reach)
        return simd.where(length > 0, length, 1)

    def extent(self, keys: Any) -> Extent:
        length = self.length(keys)
        span = round_up(ceil_div(length, self.wanted), self.block)
        return Extent(keys, span, ceil_div(length, span))


class Team(Record):
    """Chooses how many threads a phase gets, through the count of its `in_turns` tasks."""

    count: Table
    tasks: int
    threads: int
    per_unit: float  # threads that a unit of work is worth

    def choose(self, work: Any) -> None:
        threads = simd.at_least(simd.convert(work * self.per_unit, "int64"), 1)
        self.count[0] = simd.where(threads < self.threads, simd.at_most(threads, self.tasks), self.tasks)


@kernel(Task)
def measure(
    index: int,
    scratch: Bytes,
    /,
    lengths: Rows,
    matrices: int,
    most: int,
    cutting: Cutting,
    extents: List[Extent],
    attending: Team,
    merging: Team,
) -> None:
    """A lone task. The lengths are checked already, but another thread may have changed them."""
    keys, parts = 0, 0
    for matrix in range(matrices):
        extent = cutting.extent(simd.clamp(simd.convert(lengths[matrix][0], "int64"), 0, most))
        extents[matrix] = extent
        keys, parts = keys + min(extent.keys, cutting.reach), parts + extent.parts
    attending.choose(keys)
    merging.choose(parts)


@kernel(Task)
def in_turns(index: int, scratch: Bytes, /, task: Task, tasks: int, count: Table) -> None:
    for i in range(index, tasks, count[0]):
        task(i, scratch)
