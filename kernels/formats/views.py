"""A pack's bytes as NumPy sees them: for writing its headers, and for getting the weight back."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .geometry import Geometry


@dataclass(frozen=True)
class PackView:
    geometry: Geometry
    data: np.ndarray

    def _view(self, dtype: str, offset: int, segments: int, rows: int = 1) -> np.ndarray:
        """[matrices, panels, columns of a panel, taps, segments, rows of a segment]"""
        g = self.geometry
        shape = math.prod(g.stack), g.panels, g.format.columns, g.taps, segments, rows
        item, segment = np.dtype(dtype).itemsize, g.bytes_for(g.segment)
        strides = g.matrix_bytes, g.panel_bytes, item, g.tap_bytes, segment, g.format.row_bytes
        return np.ndarray(shape, dtype, self.data, offset, strides)

    def _by_column(self, view: np.ndarray) -> np.ndarray:
        """[..., N, taps, rest] from a `_view`."""
        g = self.geometry
        return view.reshape(*g.stack, g.panels * g.format.columns, g.taps, -1)[..., : g.columns, :, :]

    def _parameter(self, name: str) -> np.ndarray:
        g = self.geometry
        return self._view(getattr(g.format, name), g.format.parameter_offset(name), g.segments)

    def read(self, name: str) -> np.ndarray | None:
        """One of the headers' parameters as [..., N, taps, segments], if the format has it."""
        return self._by_column(self._parameter(name)) if getattr(self.geometry.format, name) else None

    def write(self, name: str, values: np.ndarray) -> None:
        """The inverse of `read`. Columns past the last repeat its values."""
        g, place = self.geometry, self._parameter(name)
        padding = [(0, 0)] * len(g.stack) + [(0, -g.columns % g.format.columns), (0, 0), (0, 0)]
        place[...] = np.pad(values, padding, "edge").reshape(place.shape)

    def elements(self) -> np.ndarray:
        """A new [..., N, taps, depth] array of the stored elements' bits."""
        g, form = self.geometry, self.geometry.format
        whole, rest = divmod(g.depth, g.segment)
        parts = [(0, whole, g.segment), (whole * g.bytes_for(g.segment), 1, rest)]
        views = (self._view(form.lane, at + form.header_bytes, n, k // form.unit) for at, n, k in parts if n * k)
        return form.elements(np.ascontiguousarray(np.concatenate([self._by_column(view) for view in views], -1)))
