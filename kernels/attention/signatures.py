"""The closures that attention is put together from, beside the GEMM's `Multiply`, and what they are called with."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Closure, Record, Span, Table

MAX_STRIP = 8  # rows whose scores exist at once


class Sight(Record):
    """Which of a matrix's keys each of its rows may see."""

    keys: int
    lag: int  # how many keys before the last one the first query stands
    window: int
    group: int  # rows to a query

    def stop(self, row: Any) -> Any:
        return row // self.group + self.keys - self.lag

    def start(self, row: Any) -> Any:
        return self.stop(row) - self.window

    def cut(self, keys: Span, rows: Span, unit: Any) -> Span:
        """Those of these keys that any of the rows sees. At the front only whole units are dropped."""
        start = keys.start + simd.at_least(self.start(rows.start) - keys.start, 0) // unit * unit
        return Span(start, simd.clamp(self.stop(rows.stop - 1), keys.start, keys.stop) - start)


class Patch(Record):
    """Where a strip of rows meets a block of keys."""

    first_row: int  # of the matrix, counting through all matrices
    rows: Span
    keys: Span
    scores: Bytes
    weights: Bytes
    stride: int  # elements between rows of scores, and of weights
    states: Bytes


class Start(Closure):
    """Copies queries, padded with zeros to whole vectors, lists the copies in `table`, and clears their states."""

    def __call__(self, rows: Span, table: Table, copies: Bytes, own: Bytes) -> None: ...


class Weigh(Closure):
    """Masks the scores, and turns them into weights relative to new peaks. Returns whether any key is unmasked."""

    def __call__(self, patch: Patch, sight: Sight) -> int:
        raise NotImplementedError


class MixUnmasked(Closure):
    """Adds the weighted values to the states, and never reads a masked key's value."""

    def __call__(self, patch: Patch, values: Bytes) -> None: ...


class RoundWeights(Closure):
    """Multiplies the weights by their keys' scales, and turns each row, in place, into a scale and int16 codes."""

    def __call__(self, patch: Patch, scales: Bytes) -> None: ...
