"""One packed form of a weight: choosing its format, building it, and getting the weight back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from .._call import Operator, call
from ..dispatch.planners.gemm import packs
from ..dispatch.planners.gemm.packs import Geometry
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import code_cache, pack_memory, tracing
from ..kernels.formats import KINDS, PARAMETERS, Format
from ..kernels.formats.views import PackView
from ..kernels.quant.codes import NARROW_CODES
from ..kernels.simd import Target, ceil_div
from .arrays import freeze
from .quantized import QuantizedArray

LEAST_GROUP = 4  # elements along K to a scale; with fewer, a pack would be larger than the floats


Arrangement = Callable[[np.ndarray], np.ndarray]  # from a weight's own axes to [..., N, taps, K]


def as_matrices(array: np.ndarray) -> np.ndarray:
    """The arrangement of [..., N, K], or of [K]."""
    return np.atleast_2d(array)[..., None, :]


def _plan_pack(plan: Plan, into: Geometry, raised: int, codes: Operand, out: Operand) -> None:
    packs.pack(plan, codes, into, out, raised)


def _plan_repack(plan: Plan, kind: str, into: Geometry, raised: int, blocks: Operand, out: Operand) -> None:
    packs.repack(plan, kind, blocks, into, out, raised)


_PACK, _REPACK = Operator("prepack", "weight pack", _plan_pack), Operator("prepack", "weight pack", _plan_repack)


def _order(packed: Geometry, group: int, group_index: np.ndarray | None) -> np.ndarray | None:
    """Which element along K each stored place holds, or -1; None if they are in order, padded only at the end."""
    if group_index is None and (packed.group >= packed.depth or packed.group == group):
        return None
    if packed.length >= 2**31:
        raise ValueError(f"a row of the weight has {packed.length} elements; with such groups the most is {2**31 - 1}")
    group_of = np.arange(packed.length) // group if group_index is None else group_index
    members = np.argsort(group_of, kind="stable")
    groups = group_of[members]
    order = np.full(packed.depth, -1, np.int32)
    order[groups * packed.group + np.arange(packed.length) - np.searchsorted(groups, groups)] = members
    return None if np.array_equal(order[: packed.length], np.arange(packed.length)) else order


def _narrowest(zeros: np.ndarray) -> str:
    return next((t for t in ("uint8", "int8") if np.array_equal(zeros, zeros.astype(np.int64).astype(t))), "float32")


def _parameters(q: QuantizedArray, arrange: Arrangement, depth_axis: int) -> list[np.ndarray | None]:
    """Scales, zero points and offsets as [..., N, taps, groups]."""

    def spread(parameter: np.ndarray) -> np.ndarray:
        for axis, (size, block) in enumerate(zip(q.shape, q.block_size, strict=True)):
            if axis != depth_axis % q.ndim and parameter.shape[axis] != size:
                parameter = parameter.take(np.arange(size) // block, axis)
        return arrange(parameter)

    return [None if p is None else spread(p) for p in (q.scale, q.zero_point, q.offset)]


def pack_key(target: Target, dtype: str, unsigned_input: bool = False, sums: bool = False) -> Hashable:
    """Equal for the packs of one weight that would have the same bytes."""
    return packs.format_for(target, dtype, unsigned_input), sums


def derived(held: dict[Hashable, Any], key: Hashable, build: Callable[[], Pack]) -> Pack:
    """The pack with this key, made on first use."""
    if key not in held:
        with tracing.packing():
            held.setdefault(key, code_cache.in_default_float_mode(build))
    return held[key]


class Pack:
    """The panels that the tile loop reads, for one width of vector.

    `dtype` may be a narrower float type to round to. With `sums`, it serves inputs that have a zero point.
    `depth_axis` is the axis of the weight that becomes K.
    """

    def __init__(
        self,
        weight: np.ndarray | QuantizedArray,
        target: Target,
        dtype: str,
        unsigned_input: bool = False,
        sums: bool = False,
        arrange: Arrangement = as_matrices,
        depth_axis: int = -1,
    ) -> None:
        self.dtype = dtype
        form, self.raised = packs.format_for(target, dtype, unsigned_input)
        if isinstance(weight, QuantizedArray) and weight._layout.code in KINDS:
            self._take_blocks(weight, target, form)
            return
        if isinstance(weight, QuantizedArray):
            codes, group, index = arrange(weight.codes), weight.block_size[depth_axis], weight.group_index
            scale, zero_point, offset = _parameters(weight, arrange, depth_axis)
        else:
            codes, group, index = arrange(weight), 0, None
            scale = zero_point = offset = None
        parameters = {"scales": scale, "offsets": offset}
        if zero_point is not None and zero_point.size:
            zeros = zero_point.astype(np.float32) + self.raised
            # The usual constant ones become part of the kernel, and take no room.
            if zeros.min() == zeros.max() and zeros.item(0) in (0, 8, 128, form.zero):
                form = replace(form, zero=int(zeros.item(0)))
            else:
                form, parameters["zeros"] = replace(form, zero=0), zeros.astype(_narrowest(zeros))
        form = replace(form, **{name: p.dtype.name for name, p in parameters.items() if p is not None})  # type: ignore[arg-type]
        if sums and form.partner:
            form = replace(form, sums="float32")
        groups = 1 if scale is None else scale.shape[-1]
        largest = group if index is None else int(np.bincount(index, minlength=1).max())
        self.geometry = packs.geometry(target, form, codes.shape, largest, groups, index is None)
        self.order = _order(self.geometry, group, index)
        self.data = pack_memory.empty(self.geometry.nbytes)
        with tracing.packing():
            self._fill(codes, parameters)
        freeze(self.data, self.order)

    def _take_blocks(self, weight: QuantizedArray, target: Target, form: Format) -> None:
        """Straight from GGUF's blocks, with nothing else in memory."""
        name, (*rows, depth) = weight._layout.code, weight.shape
        kind = KINDS[name]
        form = replace(form, scales=kind.scale_type, offsets=kind.offset_type)
        self.geometry = packs.geometry(target, form, (*(rows or [1]), 1, depth), kind.group, depth // kind.group)
        self.order = None
        self.data = pack_memory.empty(self.geometry.nbytes)
        with tracing.packing():
            call(_REPACK, (name, self.geometry, self.raised), None, weight._arrays[0], self.data)
        freeze(self.data)

    def _fill(self, codes: np.ndarray, parameters: dict[str, np.ndarray | None]) -> None:
        packed, view = self.geometry, PackView(self.geometry, self.data)
        if self.order is not None:  # padding repeats a code, against which A holds zero
            codes = codes.view(f"u{codes.itemsize}").take(self.order, -1, mode="clip").view(codes.dtype)
        call(_PACK, (packed, self.raised), None, codes, self.data)
        if packed.format.sums and codes.size:
            starts = np.arange(0, codes.shape[-1], packed.segment)
            raised = np.diff(starts, append=codes.shape[-1]) * (self.raised - packed.format.zero)
            view.write("sums", np.add.reduceat(codes, starts, -1, np.int32) + raised)
        for name, values in parameters.items():
            if values is not None and packed.nbytes:
                view.write(name, values.take(np.arange(packed.segments) * packed.segment // packed.group, -1))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.order is None else self.order.nbytes)

    def in_order(self, stored: np.ndarray) -> np.ndarray:
        """Undo the reordering and padding of the last axis."""
        if self.order is None:
            return stored[..., : self.geometry.length]
        return stored.take(np.argsort(self.order)[self.order.size - self.geometry.length :], -1)

    def codes(self) -> np.ndarray:
        packed = self.geometry
        dtype = NARROW_CODES.get(self.dtype, self.dtype)
        if not packed.nbytes:
            return np.empty((*packed.stack, packed.columns, packed.taps, packed.length), dtype)
        codes = PackView(packed, self.data).elements()
        if self.dtype in NARROW_CODES:
            codes -= self.raised
        else:
            codes ^= abs(self.raised)  # raising by half the range flips the top bit
        return self.in_order(codes).view(dtype)

    def blocks(self) -> np.ndarray:
        """GGUF's blocks again, for a kind that has a format of its own."""
        kind, view = KINDS[self.dtype], PackView(self.geometry, self.data)
        scale, offset, multipliers = map(view.read, ("scales", "offsets", "multipliers"))
        assert scale is not None
        by_block = (*scale.shape, -1)
        multipliers = None if multipliers is None else multipliers.reshape(by_block)
        return kind.assembled(view.elements().reshape(by_block), scale, offset, multipliers)

    def parameters(self) -> list[np.ndarray | None]:
        """Scales, zero points and offsets as [..., N, taps, groups]."""
        packed, view = self.geometry, PackView(self.geometry, self.data)
        firsts = slice(None, None, ceil_div(packed.group, packed.segment))
        scale, zeros, offset = (p if p is None else p[..., firsts] for p in map(view.read, PARAMETERS[:3]))
        assert scale is not None
        zeros = np.full(scale.shape, packed.format.zero) if zeros is None else zeros.astype(np.float32)
        return [scale, zeros - self.raised, offset]
