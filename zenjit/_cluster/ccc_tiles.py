"""CCC of Dask arrays: one task for each tile of the result, so that no machine needs to hold it whole."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from .._ops import ccc
from .._ops.ccc import Codes
from .._options import options


def in_bands(array: np.ndarray, chunks: Any) -> Any:
    """Chunks of whole rows. They are views, where `from_array` would copy a mapped file into memory."""
    sizes, name = da.core.normalize_chunks((chunks, -1), array.shape, dtype=array.dtype), f"codes-{uuid.uuid4().hex}"
    bands = {(name, i, 0): array[start:stop] for i, (start, stop) in enumerate(pairwise([0, *accumulate(sizes[0])]))}
    return da.Array(bands, name, sizes, array.dtype)


def whole_rows(array: Any, name: str) -> Any:
    if np.isnan(array.shape).any():
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return array.rechunk({1: -1}) if array.ndim == 2 else array


def _on_dask(codes: Codes) -> Codes:
    return codes if isinstance(codes.array, da.Array) else codes._replace(array=in_bands(codes.array, "auto"))


def _tile(work: Callable[..., np.ndarray], left: Codes, right: Codes, a: np.ndarray, b: np.ndarray | None) -> Any:
    with options(threads=1):  # Dask gives each task one core
        return work(left._replace(array=a), None if b is None else right._replace(array=b))


def _tasks(work: Callable[..., np.ndarray], left: Codes, right: Codes | None) -> dict[tuple[int, int], Any]:
    """A task for each tile. Without `right`, those below the diagonal have none."""

    def bands(codes: Codes) -> list[tuple[Codes, Any]]:
        starts = [0, *accumulate(codes.array.chunks[0])][:-1]
        return [(codes._replace(array=None, start=n), (codes.array.name, i, 0)) for i, n in enumerate(starts)]

    across = bands(right or left)
    return {
        (i, j): (partial(_tile, work, a, b), a_key, b_key if right or j > i else None)
        for i, (a, a_key) in enumerate(bands(left))
        for j, (b, b_key) in enumerate(across)
        if right or j >= i
    }


def all_pairs(left: Codes, right: Codes | None, metric: bool) -> Any:
    left, right = _on_dask(left), right and _on_dask(right)
    name, sides = f"{'ccc' if metric else 'ccc-tally'}-{tokenize(left, right)}", [left.array, (right or left).array]
    computed = _tasks(partial(ccc.all_pairs, metric=metric), left, right)
    tasks = {
        (name, i, j, 0, 0): computed.get((i, j), (_mirror, (name, j, i, 0, 0)))
        for i, j in np.ndindex(*(side.numblocks[0] for side in sides))
    }
    chunks = (*(side.chunks[0] for side in sides), (2,), (2,))
    return da.Array(
        HighLevelGraph.from_collections(name, tasks, sides), name, chunks, np.float64 if metric else np.int32
    )


def _mirror(tile: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tile.transpose(1, 0, 3, 2))


def _hits(left: Codes, right: Codes | None, threshold: float) -> np.ndarray:
    """A pair of chunks may be larger than a tile."""
    return ccc.merged(ccc.tile_hits(*tile, threshold) for tile in ccc.tiles(left, right))


def hits(left: Codes, right: Codes | None, threshold: float) -> Any:
    """A chunk, of unknown length, for each chunk of `left`."""
    left, right = _on_dask(left), right and _on_dask(right)
    name, sides = f"ccc-pairs-{tokenize(left, right, threshold)}", [left.array, (right or left).array]
    tiles = _tasks(partial(_hits, threshold=threshold), left, right)
    tasks: dict[Any, Any] = {(name, i): (ccc.merged, []) for i in range(left.array.numblocks[0])}
    for (i, j), task in tiles.items():
        tasks[f"tile-{name}", i, j] = task
        tasks[name, i][1].append((f"tile-{name}", i, j))
    chunks = ((np.nan,) * left.array.numblocks[0],)
    return da.Array(HighLevelGraph.from_collections(name, tasks, sides), name, chunks, ccc.HIT)
