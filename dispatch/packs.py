"""Choosing a weight's packed form, and planning the pass that writes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..kernels import simd
from ..kernels.gemm import dequantizing, packing
from ..kernels.gemm.layout import FLOAT4_ZERO, NIBBLES, Layout
from ..kernels.simd import Target
from . import elementwise, quantization
from .operands import Operand, c_strides
from .plans import Bound, Plan, ceil_div, round_up
from .quantization import Quantized
from .tuning import SLIM_SHARE, Tuning, even_part, tuning

SHORT_RUN = 32  # elements whose four-bit products fit int16 sums; also the smallest common group
_PACK_TASK_BYTES = 1 << 17


def layout_for(target: Target, dtype: str, unsigned_input: bool = False) -> tuple[Layout, int]:
    """The layout that keeps this type whole, and what integers are raised by to fit it.

    VNNI multiplies unsigned by signed bytes, so eight-bit weights take the sign that the input lacks.
    """
    columns = tuning(target).panel_vectors * target.lanes("float64" if dtype == "float64" else "float32")
    if dtype in ("int4", "uint4"):
        raised = 8 if dtype == "int4" else 0
        return Layout("uint4", 8, columns, raised), raised
    if dtype in ("int8", "uint8"):
        code = "uint8" if target.vnni and not unsigned_input else "int8"
        raised = 0 if code == dtype else 128 if code == "uint8" else -128
        return Layout(code, 4 if target.vnni else 2, columns, raised), raised
    if dtype == "float4_e2m1fn":
        return Layout(dtype, 8, columns, FLOAT4_ZERO), 0
    return Layout(dtype, 2 if dtype == "bfloat16" else 1, columns), 0


def fitted(target: Target, layout: Layout, columns: int) -> Layout:
    """The layout, with slim panels if those hold this many columns with much less padding."""
    slim = layout.columns * tuning(target, slim=True).panel_vectors // tuning(target).panel_vectors
    saves = round_up(columns, slim) < SLIM_SHARE * round_up(columns, layout.columns)
    return layout._replace(columns=slim) if saves else layout


def tuning_for(target: Target, layout: Layout) -> Tuning:
    return tuning(target, slim=layout.columns < layout_for(target, layout.code)[0].columns)


@dataclass(frozen=True, eq=False)
class Geometry:
    """The shape of a pack: a stack of matrices, each of `columns` outputs by `taps` x `length` inputs.

    Equal geometries share an object, so plans are keyed by its identity.
    """

    layout: Layout
    stack: tuple[int, ...]
    columns: int
    taps: int
    length: int
    depth: int  # of a tap as stored: `length`, reordered and padded
    group: int  # stored elements that share parameters
    segment: int  # stored elements between copies of the parameters

    @property
    def segments(self) -> int:
        return ceil_div(self.depth, self.segment)

    def bytes_for(self, depth: int) -> int:
        """Of one panel, from the start of a tap."""
        heads = ceil_div(depth, self.segment) * self.layout.parameter_offset()
        return heads + depth // self.layout.unit * self.layout.row_bytes

    @property
    def tap_bytes(self) -> int:
        return self.bytes_for(self.depth)

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.layout.columns)

    @property
    def matrix_bytes(self) -> int:
        return self.panels * self.taps * self.tap_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.stack) * self.matrix_bytes


_shared = lru_cache(maxsize=4096)(Geometry)


def geometry(
    target: Target, layout: Layout, shape: tuple[int, ...], group: int = 0, groups: int = 1, in_order: bool = True
) -> Geometry:
    """For a weight of shape [..., N, taps, K] with this many groups along K, of at most `group` elements."""
    *stack, columns, taps, length = shape
    layout, size = fitted(target, layout, columns), group if groups > 1 else length
    # Whole short runs let the integer tile unroll; they are worth up to a tenth of padding.
    whole_runs = layout.code in NIBBLES and (size % SHORT_RUN == 0 or size >= 10 * SHORT_RUN)
    align = SHORT_RUN if whole_runs else layout.unit
    longest = tuning(target).block_depth
    if groups <= 1 or not length:
        depth = round_up(length, align)
        return _shared(
            layout,
            tuple(stack),
            columns,
            taps,
            length,
            depth,
            max(depth, align),
            even_part(depth, longest, max(align, 16)),
        )
    pieces = ceil_div(size, longest)
    segment = round_up(ceil_div(size, pieces), align)
    depth = round_up(length, align) if in_order and pieces * segment == size else groups * pieces * segment
    return _shared(layout, tuple(stack), columns, taps, length, depth, pieces * segment, segment)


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


def packer(plan: Plan, matrices: Operand, into: Geometry, raised: int = 0, rounded: str = "") -> Bound:
    """The `fetch` closure for a `readable` weight."""
    along_k = matrices.is_contiguous(-1) and not (matrices.shape[-1] == 1 and matrices.step(-3) == 1)
    spec = packing.PackSpec(matrices.dtype, into.layout._replace(zero=0), along_k, rounded, raised)
    return Bound(
        packing.pack(plan.target, spec),
        length=matrices.shape[-1],
        tap_stride=matrices.step(-2),
        spacing=matrices.step(-3 if along_k else -1),
        segment=into.segment,
    )


def dequantizer(plan: Plan, weight: Weight, into: Geometry) -> Bound:
    """The `fetch` closure for a quantized weight that has no pack."""
    q, dtype = weight.quantized, into.layout.code
    assert q
    ndim = len(q.layout.shape)
    turned = q.layout.axis == ndim - 2
    q = q.transpose(*range(ndim - 2), ndim - 1, ndim - 2) if turned else q
    decoder = quantization.row_decoder(plan, q, dtype)
    height, width = dequantizing.PIECE[turned]
    piece = Operand(0, dtype, (height, width), c_strides((height, width), simd.itemsize(dtype)))
    piece = piece.mT if turned else piece
    return Bound(
        dequantizing.dequantize_block(plan.target, dtype, turned, into.layout.columns),
        first=weight.data,
        stored_rows=math.prod(q.layout.shape[-2:-1]),
        axes=decoder["axes"],
        block=decoder["convert"]["block"],
        convert=decoder["convert"],
        pack=packer(plan, piece.view((piece.shape[0], 1, piece.shape[1])), into),
    )


def taker(plan: Plan, matrix: Operand, packed: Geometry, ids: Operand | list[int], out: Operand) -> Bound:
    """The task that decodes one of these columns of a packed matrix into its row of `out`."""
    return Bound(
        packing.take_columns(plan.target, packed.layout, out.dtype),
        matrix=matrix,
        ids=ids,
        out=out,
        depth=packed.depth,
        segment=packed.segment,
        panel_bytes=packed.tap_bytes,
    )


def pack(plan: Plan, matrices: Operand, into: Geometry, out: Operand, raised: int = 0, rounded: str = "") -> None:
    """Add the phase that writes the codes of a [..., N, taps, K] weight. Parameters are left to the caller."""
    if not into.nbytes:
        return
    matrices = readable(plan, matrices)
    panel_columns = into.layout.columns
    # Several panels to a task, so that a source contiguous along N is read in whole cache lines.
    width = panel_columns * max(_PACK_TASK_BYTES // (into.taps * into.tap_bytes), 4 * simd.CACHE_LINE // panel_columns)
    task = Bound(
        packing.pack_all(plan.target),
        matrices=matrices.rows(-3),
        out=out,
        fetch=packer(plan, matrices, into, raised, rounded),
        taps=into.taps,
        depth=into.depth,
        columns=into.columns,
        width=width,
        panel_columns=panel_columns,
        tap_bytes=into.tap_bytes,
        matrix_bytes=into.matrix_bytes,
    )
    plan.phase(task, math.prod(into.stack) * ceil_div(into.columns, width), plan.threads_for(matrices.size / 4))


def packed_for_call(plan: Plan, matrices: Operand, dtype: str, unsigned_input: bool = False) -> Weight:
    """A plain weight, packed into the workspace as this type."""
    layout, raised = layout_for(plan.target, dtype, unsigned_input)
    into = geometry(plan.target, layout, matrices.shape)
    out = plan.temporary((into.nbytes,), "uint8")
    pack(plan, matrices, into, out, raised)
    return Weight(out, into)
