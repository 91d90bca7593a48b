"""One packed form of a weight: building it from [..., N, taps, K] matrices, and getting them back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._call import Operator, call
from ..dispatch.planners.gemm import packs
from ..dispatch.planners.gemm.packs import Geometry
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import pool, tracing
from ..kernels.formats import PARAMETERS
from ..kernels.simd import Target, ceil_div
from .quantized import QuantizedArray

LEAST_GROUP = 4  # elements along K to a scale; with fewer, a pack would be larger than the floats


class Matrices(NamedTuple):
    """A weight on its way into a pack, or out of one. Parameters broadcast to [..., N, taps, groups]."""

    codes: np.ndarray  # [..., N, taps, K], one element to an item
    group: int = 0  # elements along K that share parameters; 0 for all
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    offset: np.ndarray | None = None
    group_index: np.ndarray | None = None


class Needs(NamedTuple):
    """What the left side of a product asks of a pack."""

    dtype: str = ""  # a narrower float type to round to
    unsigned_input: bool = False
    sums: bool = False  # the input has a zero point


def _plan_pack(plan: Plan, into: Geometry, raised: int, codes: Operand, out: Operand) -> None:
    packs.pack(plan, codes, into, out, raised)


def _plan_take(plan: Plan, packed: Geometry, compute: str, data: Operand, ids: Operand) -> None:
    out = plan.result((ids.size, packed.depth), compute, 0)
    task = packs.taker(data, packed, ids, out)
    plan.phase(task, ids.size, plan.threads_for(out.size))
    plan.describe(task, "each row is one lane of a packed panel")


_PACK = Operator("prepack", "weight pack", _plan_pack)
_TAKE = Operator("embedding", "table ids", _plan_take)


def _order(source: Matrices, packed: Geometry) -> np.ndarray | None:
    """Which element along K each stored place holds, or -1; None if they are in order, padded only at the end."""
    if source.group_index is None and (packed.group >= packed.depth or packed.group == source.group):
        return None
    if packed.length >= 2**31:
        raise ValueError(f"a row of the weight has {packed.length} elements; with such groups the most is {2**31 - 1}")
    group_of = np.arange(packed.length) // source.group if source.group_index is None else source.group_index
    members = np.argsort(group_of, kind="stable")
    groups = group_of[members]
    order = np.full(packed.depth, -1, np.int32)
    order[groups * packed.group + np.arange(packed.length) - np.searchsorted(groups, groups)] = members
    return None if np.array_equal(order[: packed.length], np.arange(packed.length)) else order


def _narrowest(zeros: np.ndarray) -> str:
    return next((t for t in ("uint8", "int8") if np.array_equal(zeros, zeros.astype(np.int64).astype(t))), "float32")


class Pack:
    """The panels that the tile loop reads, for one width of vector."""

    def __init__(self, source: Matrices, target: Target, needs: Needs = Needs()) -> None:  # noqa: B008 - immutable
        codes, self.dtype = source.codes, needs.dtype or source.codes.dtype.name
        layout, self.raised = packs.format_for(target, self.dtype, needs.unsigned_input)
        parameters = {"scales": source.scale, "offsets": source.offset}
        if source.zero_point is not None and source.zero_point.size:
            zeros = source.zero_point.astype(np.float32) + self.raised
            # The usual constant ones become part of the kernel, and take no room.
            if zeros.min() == zeros.max() and zeros.item(0) in (0, 8, 128):
                layout = replace(layout, zero=int(zeros.item(0)))
            else:
                layout, parameters["zeros"] = replace(layout, zero=0), zeros.astype(_narrowest(zeros))
        layout = replace(layout, **{name: p.dtype.name for name, p in parameters.items() if p is not None})  # type: ignore[arg-type]
        if needs.sums and layout.partner:
            layout = replace(layout, sums="float32")
        groups = 1 if source.scale is None else source.scale.shape[-1]
        largest = (
            source.group if source.group_index is None else int(np.bincount(source.group_index, minlength=1).max())
        )
        self.geometry = packed = packs.geometry(
            target, layout, codes.shape, largest, groups, source.group_index is None
        )
        self.order = _order(source, packed)
        if self.order is not None:  # padding repeats a code, against which A holds zero
            codes = codes.view(f"u{codes.itemsize}").take(self.order, -1, mode="clip").view(codes.dtype)
        self.data = pool.aligned_empty(packed.nbytes)
        with tracing.packing():
            call(_PACK, (packed, self.raised), None, codes, self.data)
            if layout.sums and codes.size:
                starts = np.arange(0, codes.shape[-1], packed.segment)
                raised = np.diff(starts, append=codes.shape[-1]) * (self.raised - layout.zero)
                self._write("sums", np.add.reduceat(codes, starts, -1, np.int32) + raised)
            for name, values in parameters.items():
                if values is not None and packed.nbytes:
                    self._write(name, values.take(np.arange(packed.segments) * packed.segment // packed.group, -1))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.order is None else self.order.nbytes)

    def _view(self, dtype: Any, offset: int, segments: int, inner: tuple[int, ...] = ()) -> np.ndarray:
        """[..., panels, columns of a panel, taps, segments, *inner] over the pack, with `inner` rows to a segment."""
        packed, size = self.geometry, np.dtype(dtype).itemsize
        shape = (int(np.prod(packed.stack)), packed.panels, packed.format.columns, packed.taps, segments, *inner)
        strides = (
            packed.matrix_bytes,
            packed.taps * packed.tap_bytes,
            size,
            packed.tap_bytes,
            packed.bytes_for(packed.segment),
        )
        return np.ndarray(shape, dtype, self.data, offset, strides + (packed.format.row_bytes,) * len(inner))

    def _parameter(self, name: str) -> np.ndarray:
        layout = self.geometry.format
        return self._view(getattr(layout, name), layout.parameter_offset(name), self.geometry.segments)

    def _write(self, name: str, values: np.ndarray) -> None:
        packed, place = self.geometry, self._parameter(name)
        values = np.broadcast_to(values, (*packed.stack, packed.columns, packed.taps, packed.segments))
        padding = [(0, 0)] * len(packed.stack) + [(0, -packed.columns % packed.format.columns), (0, 0), (0, 0)]
        place[...] = np.pad(values, padding, "edge").reshape(place.shape)

    def _by_column(self, view: np.ndarray) -> np.ndarray:
        """[..., N, taps, rest] from a `_view`."""
        packed = self.geometry
        return view.reshape(*packed.stack, packed.panels * packed.format.columns, packed.taps, -1)[
            ..., : packed.columns, :, :
        ]

    def in_order(self, stored: np.ndarray) -> np.ndarray:
        """Undo the reordering and padding of the last axis."""
        if self.order is None:
            return stored[..., : self.geometry.length]
        return stored.take(np.argsort(self.order)[self.order.size - self.geometry.length :], -1)

    def codes(self) -> np.ndarray:
        packed, layout = self.geometry, self.geometry.format
        if not packed.nbytes:
            return np.empty((*packed.stack, packed.columns, packed.taps, packed.length), self.dtype)
        whole, rest = divmod(packed.depth, packed.segment)
        parts = [(0, whole, packed.segment), (whole * packed.bytes_for(packed.segment), 1, rest)]
        views = (
            self._view(layout.lane, at + layout.header_bytes, n, (k // layout.unit,)) for at, n, k in parts if n * k
        )
        lanes = np.ascontiguousarray(np.concatenate([self._by_column(view) for view in views], -1))
        codes = layout.elements(lanes)
        codes ^= abs(self.raised)  # raising by half the range flips the top bit
        return self.in_order(codes).view(self.dtype)

    def parameters(self) -> list[np.ndarray | None]:
        """Scales, zero points and offsets as [..., N, taps, groups]."""
        packed, layout = self.geometry, self.geometry.format
        firsts = slice(None, None, ceil_div(packed.group, packed.segment))
        scale, zeros, offset = (
            self._by_column(self._parameter(n))[..., firsts] if getattr(layout, n) else None for n in PARAMETERS[:3]
        )
        assert scale is not None
        return [
            scale,
            (np.full(scale.shape, layout.zero) if zeros is None else zeros.astype(np.float32)) - self.raised,
            offset,
        ]

    def take(self, ids: np.ndarray, compute: str) -> np.ndarray:
        """The values of these rows of a single matrix. The ids are checked already."""
        return self.in_order(
            call(_TAKE, (self.geometry, compute), None, self.data, np.ascontiguousarray(ids, np.int64))
        )


def matrices_of(q: QuantizedArray) -> Matrices:
    """From a quantized [..., N, K] or [K], whose group index, if any, runs along K."""

    def spread(parameter: np.ndarray | None) -> np.ndarray | None:
        for axis, (size, block) in enumerate(zip(q.shape[:-1], q.block_size, strict=False)):
            if parameter is not None and 1 < block < size:
                parameter = parameter.take(np.arange(size) // block, axis)
        return None if parameter is None else np.atleast_2d(parameter)[..., None, :]

    codes = np.atleast_2d(q.codes)[..., None, :]
    return Matrices(codes, q.block_size[-1], spread(q.scale), spread(q.zero_point), spread(q.offset), q.group_index)
