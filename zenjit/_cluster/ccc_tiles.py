"""CCC of Dask arrays: one task for each tile of the result, so that no machine needs to hold it whole."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from .._ops import ccc
from .._options import options
from .._tensors.arrays import as_array


def _tile(left: np.ndarray, right: np.ndarray | None, missing: bool, fields: int | None, metric: bool) -> np.ndarray:
    with options(threads=1):  # Dask gives each task one core
        return ccc.pairs(left, right, missing, fields, metric)


def _bands(codes: Any, name: str) -> Any:
    """Chunks of whole vectors."""
    codes = codes if isinstance(codes, da.Array) else da.from_array(as_array(codes, name))
    if np.isnan(codes.shape).any():
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return codes.rechunk({1: -1}) if codes.ndim == 2 else codes


def pairs_by_tile(left: Any, right: Any, missing: bool, fields: Any, metric: bool) -> Any:
    mirrored = right is None
    left = _bands(left, "left")
    right = left if mirrored else _bands(right, "right")
    ccc.checked_fields(left, right, fields)
    name = f"{'ccc' if metric else 'ccc-tally'}-{tokenize(left, right, mirrored, missing, fields)}"
    tasks: dict[Any, Any] = {}
    for i, j in np.ndindex(left.numblocks[0], right.numblocks[0]):
        if mirrored and j < i:
            tasks[name, i, j, 0, 0] = (_mirror, (name, j, i, 0, 0))
        else:
            other = None if mirrored and i == j else (right.name, j, 0)
            tasks[name, i, j, 0, 0] = (_tile, (left.name, i, 0), other, missing, fields, metric)
    graph = HighLevelGraph.from_collections(name, tasks, [left, right])
    return da.Array(graph, name, (left.chunks[0], right.chunks[0], (2,), (2,)), np.float64 if metric else np.int32)


def _mirror(tile: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tile.transpose(1, 0, 3, 2))
