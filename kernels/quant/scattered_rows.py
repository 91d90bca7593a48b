"""Decoding one row of a quantized array whose elements do not lie side by side, as in a transpose."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Constant, Record, kernel
from ..simd import Pointer, Value
from .codes import per_element, pick_codes
from .quantization import decode
from .signatures import DecodeRow


class Strided(Record):
    first: Pointer
    steps: tuple[int, ...]  # in elements, for each axis

    def moved(self, places: list[Any]) -> Strided:
        """To these places on the leading axes."""
        return self.replace(first=self.first + sum(p * step for p, step in zip(places, self.steps, strict=False)))

    def gather(self, columns: Value | None, count: Any) -> Value:
        """None stands for the first column alone."""
        return self.first[0] if columns is None else simd.gather(self.first, columns * self.steps[-1], count)


class Scattered(Record):
    """A quantized array with any strides."""

    codes: Strided
    parameters: tuple[Strided | None, ...]  # the scale, the zero point and the offset
    index: Pointer | None
    shape: tuple[int, ...]
    block: tuple[int, ...]
    code: str
    axis: Constant[int]  # along which codes share bytes and a group index runs
    lookup: str  # without a group index along it, a row has "one" block, one for "each" element, or must "divide"

    def places(self, row: Any) -> list[Any]:
        """A row's place on each leading axis."""
        places: list[Any] = []
        for size in reversed(self.shape[:-1]):
            row, place = divmod(row, size)
            places.insert(0, place)
        return places

    def _element(self, axis: int, place: Any) -> Any:
        return place >> (per_element(self.code).bit_length() - 1) if axis == self.axis else place

    def _group(self, axis: int, place: Any) -> Any:
        if self.index is not None and axis == self.axis:
            return self.index[place].to("int64")
        return place // self.block[axis]

    def _groups(self, columns: Value, count: Any) -> Value | None:
        if self.index is not None and self.axis == len(self.shape) - 1:
            return simd.gather(self.index, columns, count).to("int64")
        return None if self.lookup == "one" else columns if self.lookup == "each" else columns // self.block[-1]

    def decode(self, row: Any, out: Pointer) -> None:
        compute, places = "float64" if out.dtype == "float64" else "float32", self.places(row)
        codes = self.codes.moved([self._element(axis, place) for axis, place in enumerate(places)])
        blocks = [self._group(axis, place) for axis, place in enumerate(places)]
        parameters = [p and p.moved(blocks) for p in self.parameters]
        for j in simd.loop(0, self.shape[-1], simd.lanes()):
            columns, count = simd.constant(range(simd.lanes()), "int64") + j, self.shape[-1] - j
            elements = codes.gather(self._element(len(places), columns), count)
            code = pick_codes(elements, self.code, [*places, columns][self.axis])
            groups = self._groups(columns, count)
            found = (p and p.gather(groups, count).to(compute) for p in parameters)
            simd.store(out + j, decode(code.to(compute), *found), count)


@kernel(DecodeRow)
def scattered_row(row: int, out: Bytes, /, source: Scattered, *, floats: str) -> None:
    source.decode(row, out.view(floats))
