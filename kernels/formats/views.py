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

    def _view(self, dtype: str, offset: int, segments: int, rows: int, width: int) -> np.ndarray:
        """[matrices, panels, taps, segments, rows of a segment, width of a row]"""
        g = self.geometry
        shape = math.prod(g.stack), g.panels, g.taps, segments, rows, width
        item, segment = np.dtype(dtype).itemsize, g.bytes_for(g.segment)
        strides = g.matrix_bytes, g.panel_bytes, g.tap_bytes, segment, width * item, item
        return np.ndarray(shape, dtype, self.data, offset, strides)

    def _by_column(self, view: np.ndarray) -> np.ndarray:
        """[..., N, taps, rest] from [matrices, panels, columns of a panel, taps, ...]."""
        g = self.geometry
        return view.reshape(*g.stack, g.panels * g.format.columns, g.taps, -1)[..., : g.columns, :, :]

    def _parameter(self, name: str) -> np.ndarray:
        form, rows = self.geometry.format, self.geometry.format.parts if name == "multipliers" else 1
        view = self._view(getattr(form, name), form.parameter_offset(name), self.geometry.segments, rows, form.columns)
        return np.moveaxis(view, -1, 2)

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
        found = []
        for at, segments, depth in parts:
            if segments * depth:
                rows = self._view("uint8", at + form.header_bytes, segments, depth // form.unit, form.row_bytes)
                lanes = form.elements(rows).reshape(*rows.shape[:-1], form.columns, form.unit)
                found.append(self._by_column(np.moveaxis(lanes, -2, 2)))
        return np.concatenate(found, -1)
