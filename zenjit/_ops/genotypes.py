"""Packing dosages as 2-bit codes, and looking for missing ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._call import Operator, call
from .._tensors.arrays import as_array
from ..dispatch.planners import genomics
from ..kernels.simd import FLOATS, INTEGERS, ceil_div

_DOSAGES = Operator("from_dosages", "dosages mask", genomics.dosages, updates=(2,))
_MISSING = Operator("missing_genotypes", "codes", genomics.missing_marks)
_BAND_ELEMENTS = 1 << 22  # bounds the copy that a transposed input needs


def packed_dosages(array: Any) -> tuple[np.ndarray, int]:
    """Packed codes, and the number of people."""
    mask = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    dosages = as_array(array.data if np.ma.isMaskedArray(array) else array, "dosages")
    if dosages.ndim != 2:
        raise ValueError(f"dosages has shape {dosages.shape}; it must be [markers, people]")
    if dosages.dtype.name not in FLOATS + INTEGERS:
        raise TypeError(f"dosages has dtype {dosages.dtype}; it must hold integers or floats")
    markers, people = dosages.shape
    packed, bad = np.empty((markers, ceil_div(people, 4)), np.uint8), np.zeros(markers, np.uint8)
    height = ceil_div(_BAND_ELEMENTS, max(people, 1))
    for start in range(0, markers, height):
        band = slice(start, start + height)
        call(_DOSAGES, (), packed[band], dosages[band], None if mask is None else mask[band], bad[band])
    if bad.any():
        marker = int(bad.argmax())
        row = dosages[marker]
        wrong = (row > 0) & (row != 1) & (row != 2) & (True if mask is None else ~mask[marker])
        raise ValueError(
            f"dosages[{marker}, {wrong.argmax()}] is {row[wrong][0]}; each must be 0, 1 or 2, or if it is missing "
            "negative, NaN or masked"
        )
    return packed, people


def any_missing(packed: np.ndarray, fields: int, inverted: bool) -> bool:
    return bool(call(_MISSING, (fields, inverted), None, packed).any())
