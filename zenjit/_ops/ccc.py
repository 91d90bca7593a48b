"""The Custom Correlation Coefficient of local arrays, on the exact integer product."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks, _lookalikes
from .._call import Operator, call
from .._tensors.arrays import abstract_among, as_array
from ..dispatch.planners import genomics
from ..kernels import genomics as kernels
from ..kernels.simd import INTEGERS, ceil_div

_CHUNK = Operator("ccc_tally", "left right products", genomics.tally, updates=(2, 3, 4))
_FINISH = Operator("ccc_finish", "products", genomics.finish)


def checked_fields(left: Any, right: Any, fields: Any) -> int:
    """The number of fields, for anything with a shape and a dtype."""
    count = None if fields is None else _checks.integer(fields, "fields", 0)
    for name, codes in (("left", left), ("right", left if right is None else right)):
        if codes.ndim != 2:
            raise ValueError(f"{name} has shape {codes.shape}; it must be [vectors, fields]")
        if codes.dtype.name not in (INTEGERS if count is None else ("uint8", "int8")):
            wanted = "integer codes 0..3" if count is None else "packed codes as uint8"
            raise TypeError(f"{name} has dtype {codes.dtype}; it must hold {wanted}")
        if count is not None and codes.shape[1] != ceil_div(count, 4):
            raise ValueError(
                f"fields is {count}, which packs into {ceil_div(count, 4)} bytes, but {name} has shape {codes.shape}"
            )
        if codes.shape[1] != left.shape[1]:
            raise ValueError(f"left has shape {left.shape} and right has shape {codes.shape}; their fields must match")
    count = left.shape[1] if count is None else count
    if 4 * count >= 2**31:
        raise ValueError(f"there are {count} fields, whose tallies could overflow int32; the most is {2**29 - 1}")
    return count


def pairs(left: Any, right: Any, missing: bool, fields: Any, metric: bool) -> np.ndarray:
    left, right = as_array(left, "left"), None if right is None else as_array(right, "right")
    count, per_item = checked_fields(left, right, fields), 1 if fields is None else 4
    traced = abstract_among((left, right))

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros_like(traced[0], np.int32, "C", shape=shape) if traced else np.zeros(shape, np.int32)

    left_totals = zeros(len(left), kernels.TOTALS)
    right_totals = left_totals if right is None else zeros(len(right), kernels.TOTALS)
    rows = kernels.rows_per_vector(missing)
    products = zeros(rows * len(left_totals), rows * len(right_totals))
    chunk = genomics.chunk_fields(sum(products.shape))
    for start in range(0, count if products.size else 0, chunk):
        part = np.s_[:, start // per_item : (start + chunk) // per_item]
        static = (genomics.Fields(min(chunk, count - start), fields is not None, missing),)
        call(
            _CHUNK,
            static,
            None,
            left[part],
            None if right is None else right[part],
            products,
            left_totals,
            right_totals,
        )
    for name, codes in (("left", left), ("right", right)):
        if isinstance(codes, np.ndarray):
            _lookalikes.genetic_codes(codes, name, fields is not None)
    return call(_FINISH, (missing, metric, right is None), None, products, left_totals, right_totals)
