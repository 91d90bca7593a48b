"""Cutting a matrix of outputs into tasks."""

from __future__ import annotations

from typing import Any

from . import simd
from .lang import Record, Span, nth_span
from .lang.loops import run_time_range
from .simd import ceil_div


class Batches(Record):
    """`count` items, such as rows, dealt out `size` to a task."""

    count: int
    size: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.count, self.size)

    def __getitem__(self, index: Any) -> Any:
        """The `range` of a task's items."""
        own = nth_span(index, self.size, self.count)
        return run_time_range(own.start, own.stop)


class Grid(Record):
    """`rows` x `columns` outputs, cut into tasks of `height` x `width`."""

    rows: int
    columns: int
    height: int
    width: int
    by_columns: bool = False  # threads start on even runs of the tasks, so this decides which axis they part

    @property
    def down(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def across(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def tasks(self) -> int:
        return self.down * self.across

    def __getitem__(self, index: Any) -> tuple[Span, Span]:
        """A task's rows and columns."""
        slow, fast = divmod(index, simd.where(self.by_columns, self.down, self.across))
        row, column = simd.where(self.by_columns, fast, slow), simd.where(self.by_columns, slow, fast)
        return nth_span(row, self.height, self.rows), nth_span(column, self.width, self.columns)
