"""The packs of a convolution's stencil path, whose panels hold a whole filter with no headers between its taps."""

from __future__ import annotations

import numpy as np

from ..dispatch.planners.conv import stencil
from ..dispatch.runtime import pack_memory
from ..kernels.formats import Geometry
from ..kernels.simd import Target
from .arrays import freeze
from .packs import Pack
from .quantized import QuantizedArray

_LARGEST_PAIR = (2**15 - 1) // 255  # of two codes of one sign, whose products with any bytes then fit int16


class _Panels(Pack):
    def __init__(self, geometry: Geometry, matrix: np.ndarray, *header: np.ndarray) -> None:
        """`matrix` is [K, N], and each part of the header [N]."""
        self.geometry, self.order, self.data = geometry, None, pack_memory.empty(geometry.nbytes)
        panels, nr, unit = geometry.panels, geometry.format.columns, geometry.format.unit
        parts = []
        for lanes in (*(part[None, None] for part in header), matrix.reshape(-1, unit, geometry.columns)):
            lanes = np.pad(lanes, [(0, 0), (0, 0), (0, panels * nr - geometry.columns)])
            lanes = lanes.reshape(*lanes.shape[:2], panels, nr).transpose(2, 0, 3, 1)
            parts.append(np.ascontiguousarray(lanes).reshape(panels, -1).view(np.uint8))
        np.concatenate(parts, 1, out=self.data.reshape(panels, -1))
        freeze(self.data)


def is_by_column(weight: np.ndarray | QuantizedArray) -> bool:
    """Whether a filter is bytes with a scale for each output channel or for all, that less their zero are int8."""
    if not isinstance(weight, QuantizedArray) or weight.dtype.name not in ("int8", "uint8") or not weight.size:
        return False
    if weight.scale.shape not in ((1, 1, 1, 1), (1, 1, 1, weight.shape[3])) or weight.group_index is not None:
        return False
    zero, codes = np.zeros((), int) if weight.zero_point is None else weight.zero_point, weight.codes
    if weight.offset is not None or zero.dtype.kind not in "iu":
        return False
    low, high = (end((0, 1, 2)).astype(np.int64) - zero for end in (codes.min, codes.max))
    return bool(low.min() >= -128 and high.max() <= 127)


def of_floats(weight: np.ndarray, target: Target) -> Pack:
    matrix = weight.reshape(-1, weight.shape[3])
    return _Panels(stencil.geometry(target, matrix.shape[1], len(matrix), False), matrix)


def of_codes(q: QuantizedArray, target: Target) -> Pack:
    """For a filter that `is_by_column`."""
    columns = q.shape[3]
    centered = q.codes.view(np.uint8) - (0 if q.zero_point is None else q.zero_point.astype(np.uint8))  # it wraps
    lines = centered.view(np.int8).reshape(q.shape[0], -1, columns)
    matrix = np.pad(lines, [(0, 0), (0, -lines.shape[1] % stencil.QUAD), (0, 0)]).reshape(-1, columns)
    # A code alone cannot pass the limit, so only the sum of a pair matters.
    small = abs(np.add(matrix[::2], matrix[1::2], dtype=np.int16)).max() <= _LARGEST_PAIR
    scales = np.broadcast_to(q.scale.astype(np.float32).ravel(), columns)
    geometry = stencil.geometry(target, columns, len(matrix), True, bool(small))
    return _Panels(geometry, matrix, scales, matrix.sum(0, np.int32))
