"""The Custom Correlation Coefficient of local arrays, on the exact integer product."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _lookalikes
from .._call import Operator, call
from .._tensors.arrays import abstract_among
from ..dispatch.planners import genomics
from ..kernels.genomics.codes import TOTALS, Coding
from ..kernels.simd import INTEGERS, ceil_div

HIT = np.dtype([("i", np.int64), ("j", np.int64), ("a", np.uint8), ("b", np.uint8), ("ccc", np.float64)])
_TILE_ROWS = 4096  # of counts: its products take 64 MiB, and counting its two sides a few percent of its time

_CHUNK = Operator("ccc_tally", "left right products", genomics.tally, updates=(2, 3, 4))
_FINISH = Operator("ccc_finish", "products", genomics.finish)
_HITS = Operator("ccc_pairs", "products", genomics.hits, updates=(3, 5, 6))


class Codes(NamedTuple):
    """One side: a NumPy or Dask array of vectors, and how to read it."""

    name: str
    array: Any
    fields: int
    coding: Coding
    start: int = 0  # the number of its first vector, in the whole that it is a part of

    def part(self, start: int, stop: int) -> Codes:
        return self._replace(array=self.array[start:stop], start=self.start + start)

    def chunk(self, start: int, fields: int) -> Any:
        per_item = 4 if self.coding.packed else 1
        return self.array[:, start // per_item : ceil_div(start + fields, per_item)]


def checked(array: Any, name: str, missing: bool, fields: Any) -> Codes:
    """For anything with a shape and a dtype."""
    count = None if fields is None else _checks.integer(fields, "fields", 0)
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; it must be [vectors, fields]")
    if array.dtype.name not in (INTEGERS if count is None else ("uint8", "int8")):
        wanted = "integer codes 0..3" if count is None else "packed codes as uint8"
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold {wanted}")
    if count is not None and array.shape[1] != ceil_div(count, 4):
        raise ValueError(
            f"fields is {count}, which packs into {ceil_div(count, 4)} bytes, but {name} has shape {array.shape}"
        )
    return Codes(name, array, array.shape[1] if count is None else count, Coding(count is not None, missing))


def check_pair(left: Codes, right: Codes | None) -> None:
    if right and left.fields != right.fields:
        raise ValueError(f"left has {left.fields} fields and right has {right.fields}; their fields must match")
    if 4 * left.fields >= 2**31:
        raise ValueError(f"there are {left.fields} fields, whose tallies could overflow int32; the most is {2**29 - 1}")


def warn_of_dosages(codes: Codes) -> None:
    if isinstance(codes.array, np.ndarray):
        _lookalikes.genetic_codes(codes.array, codes.name, codes.coding.packed)


def _counts_zeros(left: Codes, right: Codes | None) -> bool:
    return left.coding.missing or (right or left).coding.missing


def _sums(left: Codes, right: Codes | None) -> tuple[Any, Any, Any]:
    """The products of the sides' bit counts, and each side's totals. Without `right`, only the upper products."""
    traced, both = abstract_among((left.array, right and right.array)), _counts_zeros(left, right)

    def new(like: Any, *shape: int) -> np.ndarray:
        return like(traced[0] if traced else 0, np.int32, "C", shape=shape)

    left_totals = new(np.zeros_like, TOTALS, len(left.array))
    right_totals = new(np.zeros_like, TOTALS, len(right.array)) if right else left_totals
    shape = [(1 + both) * totals.shape[1] for totals in (left_totals, right_totals)]
    products, most = new(np.empty_like if left.fields else np.zeros_like, *shape), genomics.chunk_fields(sum(shape))
    # Packed codes cannot be wrong, so their tiles need no numbers and share one plan.
    sides = tuple(genomics.Side(s.name, s.coding, 0 if s.coding.packed else s.start) for s in (left, right or left))
    for start in range(0, left.fields if products.size else 0, most):
        chunk = genomics.Chunk(min(most, left.fields - start), start == 0, both)
        codes = [side and side.chunk(start, chunk.fields) for side in (left, right)]
        call(_CHUNK, (chunk, sides), None, *codes, products, left_totals, right_totals)
    return products, left_totals, right_totals


def all_pairs(left: Codes, right: Codes | None, metric: bool) -> np.ndarray:
    return call(_FINISH, (_counts_zeros(left, right), metric, right is None), None, *_sums(left, right))


def tile_hits(left: Codes, right: Codes | None, threshold: float) -> np.ndarray:
    """The hits of one tile, in order."""
    sums, static = _sums(left, right), (_counts_zeros(left, right), threshold, right is None)
    counts = np.empty(len(left.array), np.int64)
    call(_HITS, static, None, *sums, counts, None, None, None)
    hits = np.empty(counts.sum(), HIT)
    if hits.size:
        places, values = np.empty(hits.size, np.int64), np.empty(hits.size)
        call(_HITS, static, None, *sums, counts, counts.cumsum(), places, values)
        hits["i"], hits["j"] = left.start + np.arange(counts.size).repeat(counts), (right or left).start + (places >> 2)
        hits["a"], hits["b"], hits["ccc"] = places >> 1 & 1, places & 1, values
    return hits


def tiles(left: Codes, right: Codes | None) -> list[tuple[Codes, Codes | None]]:
    """Row by row. Without `right`, those on the diagonal have no right side, and those below it are left out."""
    size = _TILE_ROWS // (1 + _counts_zeros(left, right))
    down, across = ([s.part(i, i + size) for i in range(0, len(s.array), size)] for s in (left, right or left))
    return [
        (a, b if right or j > i else None) for i, a in enumerate(down) for j, b in enumerate(across) if right or j >= i
    ]


def merged(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The hits of tiles that come row by row, in order."""
    hits = np.concatenate([np.empty(0, HIT), *parts])
    return hits[np.argsort(hits["i"], kind="stable")]
