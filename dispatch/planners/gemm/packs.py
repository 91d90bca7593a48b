"""Choosing a weight's packed form, and planning the pass that writes it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ....kernels import formats, simd
from ....kernels.formats import KINDS, Format, Geometry, Planes
from ....kernels.gemm import dequantizing, packing, repacking, rounding
from ....kernels.lang import Bound
from ....kernels.simd import Target, ceil_div, round_up
from ...machine.tuning import Tiling, tiling
from ...program.operands import Operand, c_strides
from ...program.plans import Plan
from .. import elementwise, quantization
from ..quantization import Quantized

_PACK_TASK_BYTES = 1 << 17
_shared = lru_cache(maxsize=4096)(Geometry)


def panel_columns(target: Target, dtype: str = "float32", slim: bool = False) -> int:
    """NR."""
    return tiling(target, slim).panel_vectors * target.lanes("float64" if dtype == "float64" else "float32")


def format_for(target: Target, dtype: str, unsigned_input: bool = False) -> tuple[Format, int]:
    """The format that keeps this type whole in wide panels, and what integers are raised by to fit it."""
    return formats.format_for(target, dtype, panel_columns(target, dtype), unsigned_input)


def fitted(target: Target, form: Format, columns: int) -> Format:
    """The format, with slim panels if those hold this many columns with much less padding."""
    slim = panel_columns(target, form.code, slim=True)
    saves = round_up(columns, slim) < tiling(target).slim_share * round_up(columns, form.columns)
    return replace(form, columns=slim) if saves else form


def tiling_for(target: Target, form: Format) -> Tiling:
    return tiling(target, slim=form.columns < panel_columns(target, form.code))


def even_part(depth: int, typical: int, unit: int) -> int:
    """The length, in whole units, of even parts of `depth` that are at most half as long again as `typical`.

    A short last block would cost a pass over the sums for little work.
    """
    units = max(ceil_div(depth, unit), 1)
    parts = 1 if 2 * units * unit <= 3 * typical else ceil_div(units, max(typical // unit, 1))
    return ceil_div(units, parts) * unit


def geometry(
    target: Target, form: Format, shape: tuple[int, ...], group: int = 0, groups: int = 1, in_order: bool = True
) -> Geometry:
    """For a weight of shape [..., N, taps, K] with this many groups along K, of at most `group` elements."""
    *stack, columns, taps, length = shape
    form, size, longest = fitted(target, form, columns), group if groups > 1 else length, tiling(target).kc
    align = form.alignment(size)
    depth = round_up(length, align)
    if form.parts > 1:
        segment = form.parts * group
    elif groups <= 1 or not length:
        group, segment = max(depth, align), even_part(depth, longest, max(align, 16))
    else:
        pieces = ceil_div(size, longest)
        segment = round_up(ceil_div(size, pieces), align)
        group = pieces * segment
        depth = depth if in_order and group == size else groups * group
    return _shared(form, tuple(stack), columns, taps, length, depth, group, segment)


def packed(geometry: Geometry) -> packing.Packed:
    return packing.Packed(geometry.panel_bytes, geometry.tap_bytes, geometry.segment)


class Weight(NamedTuple):
    """A product's right side as a plan sees it: a plain [..., N, taps, K] array, a pack's bytes, or quantized codes."""

    data: Operand
    packed: Geometry | None = None
    order: Operand | None = None  # the input that each stored place along K stands for; -1 for padding
    quantized: Quantized | None = None  # [..., N, K], where `data` is its codes

    @property
    def shape(self) -> tuple[int, ...]:
        packed = self.packed
        if self.quantized:
            return (
                *self.quantized.layout.shape[:-2],
                *(1, *self.quantized.layout.shape)[-2:-1],
                1,
                self.quantized.layout.shape[-1],
            )
        return (*packed.stack, packed.columns, packed.taps, packed.length) if packed else self.data.shape

    @property
    def matrices(self) -> Operand:
        """An operand of the stack's shape, whose elements lie at the start of each matrix."""
        stack = self.shape[:-3]
        spacing = self.packed.matrix_bytes if self.packed else 1 if self.quantized else None
        strides = self.data.strides[:-3] if spacing is None else c_strides(stack, spacing)
        return Operand(self.data.slot, "uint8", stack, strides, self.data.offset)


def readable(plan: Plan, matrices: Operand) -> Operand:
    """A plain [..., N, taps, K] weight that is contiguous along N or K: itself, or else a copy."""
    along_n = matrices.shape[-3] > 1 and matrices.step(-3) == 1
    return matrices if along_n else elementwise.contiguous(plan, matrices)


def packer(matrices: Operand, form: Format, segment: int, raised: int = 0, rounded: str = "") -> Bound:
    """The `Fetch` for a `readable` weight. Floats that go to an integer format are rounded, with scales."""
    if form.scales and simd.is_float(matrices.dtype) and not simd.is_float(form.code):
        floats = packer(matrices, Format("float32", form.columns), segment)
        return rounding.round_panels.bind(floats=floats, segment=segment, form=form)
    along_k = matrices.is_contiguous(-1) and not (matrices.shape[-1] == 1 and matrices.step(-3) == 1)
    along_k = along_k or isinstance(form, Planes)
    plain = packing.Plain(matrices.shape[-1], matrices.step(-2), matrices.step(-3 if along_k else -1))
    if isinstance(form, Planes):
        return repacking.pack_planes.bind(plain=plain, segment=segment, raised=raised, form=replace(form, zero=0))
    how = packing.Conversion(
        matrices.dtype, replace(form, zero=0), "" if rounded == matrices.dtype else rounded, raised
    )
    return (packing.pack_rows if along_k else packing.pack_columns).bind(plain=plain, segment=segment, how=how)


def dequantizer(plan: Plan, weight: Weight, into: Geometry) -> Bound:
    """The `fetch` closure for a quantized weight that has no pack."""
    q, dtype = weight.quantized, into.format.code
    assert q
    ndim = len(q.layout.shape)
    turned = q.layout.axis == ndim - 2
    q = q.transpose(*range(ndim - 2), ndim - 1, ndim - 2) if turned else q
    height, width = dequantizing.PIECE[turned]
    piece = Operand(0, dtype, (height, width), c_strides((height, width), simd.itemsize(dtype)))
    piece = piece.mT if turned else piece
    return dequantizing.dequantize_block.bind(
        first=weight.data,
        stored_rows=math.prod(q.layout.shape[-2:-1]),
        source=quantization.coded_rows(plan, q, dtype),
        pack=packer(piece.view((piece.shape[0], 1, piece.shape[1])), into.format, into.segment),
        dtype=dtype,
        turned=turned,
        nr=into.format.columns,
    )


def column_decoder(weight: Weight, dtype: str) -> Bound:
    """The `DecodeRow` whose rows are the columns of one packed matrix."""
    geometry = weight.packed
    assert geometry
    return packing.packed_column.bind(
        matrix=weight.data,
        packed=packed(geometry),
        depth=geometry.depth,
        length=geometry.length,
        order=weight.order,
        source=geometry.format,
        floats=dtype,
    )


def unpacked(plan: Plan, weight: Weight, shape: tuple[int, int], dtype: str) -> Operand:
    """One packed matrix as plain [N, K]."""
    out = plan.temporary(shape, dtype)
    plan.phase(packing.take_columns.bind(decode=column_decoder(weight, dtype), out=out.rows()), shape[0], 1)
    return out


def pack(plan: Plan, matrices: Operand, into: Geometry, out: Operand, raised: int = 0) -> None:
    """Add the phase that writes the codes of a [..., N, taps, K] weight. Parameters are left to the caller."""
    if not into.nbytes:
        return
    matrices = elementwise.contiguous(plan, matrices) if isinstance(into.format, Planes) else readable(plan, matrices)
    nr = into.format.columns
    # Several panels to a task, so that a source contiguous along N is read in whole cache lines.
    width = nr * max(_PACK_TASK_BYTES // into.panel_bytes, 4 * simd.CACHE_LINE // nr)
    task = packing.pack_all.bind(
        matrices=matrices.rows(-3),
        out=out,
        fetch=packer(matrices, into.format, into.segment, raised),
        packed=packed(into),
        taps=into.taps,
        depth=into.depth,
        columns=into.columns,
        width=width,
        nr=nr,
    )
    plan.phase(task, math.prod(into.stack) * ceil_div(into.columns, width), plan.threads_for(matrices.size / 4))


def repack(plan: Plan, kind: str, blocks: Operand, into: Geometry, out: Operand, raised: int) -> None:
    """Add the phase that writes the whole pack of a [..., N, bytes] array of GGUF's blocks."""
    form, dtype = into.format, KINDS[kind].dtype
    shape = form.columns, 1, repacking.PIECE
    codes = Operand(0, dtype if simd.is_float(dtype) else "int8", shape, c_strides(shape, 1))
    task = repacking.repack_blocks.bind(
        rows=elementwise.contiguous(plan, blocks).rows(),
        out=out,
        pack=packer(codes, form, into.segment, raised),
        columns=into.columns,
        depth=into.depth,
        panel_bytes=into.panel_bytes,
        size=KINDS[kind].size,
        kind=kind,
        form=form,
    )
    plan.phase(task, math.prod(into.stack) * into.panels, plan.threads_for(blocks.size))


def packed_for_call(plan: Plan, matrices: Operand, dtype: str, unsigned_input: bool = False) -> Weight:
    """A plain weight, packed into the workspace as this type."""
    form, raised = format_for(plan.target, dtype, unsigned_input)
    into = geometry(plan.target, form, matrices.shape)
    out = plan.temporary((into.nbytes,), "uint8")
    pack(plan, matrices, into, out, raised)
    return Weight(out, into)
