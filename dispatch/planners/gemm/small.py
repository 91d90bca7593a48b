"""Float products with small results, which read both sides where they lie: tiny batches, and long K in pieces."""

from __future__ import annotations

import math

from ....kernels import simd
from ....kernels.gemm import small as kernels
from ....kernels.simd import FLOATS, ceil_div, round_up
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..elementwise import Chain
from . import methods, packs
from .packs import Weight

_SIDE = 128  # beyond it, a pack's taller tile repays the packing
_THIN_WEIGHT = 1024  # elements; with more, rows that do not fill the tile are better off with `in_place`
_LONG_SIDE = 64  # up to this, a result has too few tiles to share among threads without reading the sides many times
_PIECE, _MOST_PIECES = 1024, 64  # long enough that adding the pieces costs about 1% of making them
_TASK_SUMS = 4096  # so that they wait for the epilogue in L1
_NANOSECONDS_PER_MATRIX = 10
_ONE_PANEL = kernels.Panels(62, 0)


def suits(plan: Plan, x: Operand, weight: Weight, out: Operand, precision: str) -> bool:
    packed, (*batch, m, n), k = weight.packed, out.shape, x.shape[-1]
    stored = packed.format.code if packed else weight.data.dtype
    if plan.settings.batch_invariant or not k or x.dtype not in FLOATS or stored not in FLOATS:
        return False
    precision = methods.for_call(plan.target, methods.Input(x.dtype, precision=precision), weight, m, False).precision
    if any(methods.packed_type(dtype, precision) != dtype for dtype in (x.dtype, stored)):
        return False
    if weight.matrices.size != math.prod(batch):  # rows that share a weight make one taller product
        return False
    if k >= 2 * _PIECE:
        plain_rows = not packed or (packed.format.unit == 1 and not packed.format.header_bytes)
        return plain_rows and min(m, n) >= kernels.HEIGHT and max(m, n) <= _LONG_SIDE
    thin_batch = math.prod(batch) > 1 and k * n <= _THIN_WEIGHT  # a lone one keeps the bits that it has in a group
    return not packed and max(m, n, k) <= _SIDE and (m >= kernels.HEIGHT or thin_batch)


def _stack(matrices: Operand) -> kernels.Stack:
    return kernels.Stack(matrices.rows(-2), matrices.step(-2), matrices.step(-1))


def _right(plan: Plan, weight: Weight) -> tuple[Operand, kernels.Panels]:
    """[..., K, N], or that of the first panel, and where the others lie."""
    packed = weight.packed
    if not packed:
        matrices = packs.readable(plan, weight.data)
        return matrices.view((*matrices.shape[:-2], matrices.shape[-1])).mT, _ONE_PANEL
    form, starts, itemsize = packed.format, weight.matrices, packed.format.bits // 8
    shape, strides = (*starts.shape, packed.length, form.columns), (*starts.strides, form.row_bytes, itemsize)
    panels = kernels.Panels(int(math.log2(form.columns)), packed.panel_bytes // itemsize)
    return Operand(starts.slot, form.code, shape, strides, starts.offset), panels


def _cuts(plan: Plan, batch: int, m: int, k: int, n: int, compute: str) -> tuple[kernels.Cuts, int]:
    """The tasks, and how many threads they deserve. Pieces decide the bits, so they go by the shape alone."""
    tuning, lanes = plan.tuning, plan.target.lanes(compute)
    fmas = round_up(m, kernels.HEIGHT) * k * ceil_div(n, lanes)
    nanoseconds = fmas / tuning.fmas_per_nanosecond + _NANOSECONDS_PER_MATRIX
    threads = plan.threads_for(batch * nanoseconds)
    pieces = max(1, min(k // _PIECE, _MOST_PIECES // batch))
    piece = round_up(ceil_div(k, pieces), 16)  # whole lines and vectors
    height = round_up(ceil_div(m, ceil_div(threads, batch * pieces)), kernels.HEIGHT)
    together = max(1, min(_TASK_SUMS // (m * n), batch // threads)) if height >= m and pieces == 1 else 1
    return kernels.Cuts(batch, m, k, n, together, height, piece), threads


def multiply(plan: Plan, x: Operand, weight: Weight, out: Operand, compute: str, chain: Chain) -> None:
    """`out` and the chain's operands are [..., M, N]."""
    (*batch, m, n), k = out.shape, x.shape[-1]
    a = x if x.dtype == compute else elementwise.converted(plan, x, compute)
    b, panels = _right(plan, weight)
    cuts, threads = _cuts(plan, math.prod(batch), m, k, n, compute)
    widest = min(2 * plan.target.lanes(compute), 1 << panels.shift)
    width = min(max(1 << (n - 1).bit_length(), 16 // simd.itemsize(compute)), widest)
    whole, plain = cuts.pieces == 1, out.dtype == compute and not chain.steps
    finish = None if whole and plain else elementwise.epilogue(plan, compute, compute, out, chain)
    sums = out if not finish else plan.temporary((0 if whole else cuts.batch * cuts.pieces, m, n), compute)
    task = kernels.small_products.bind(
        a=_stack(a.broadcast_to((*batch, m, k), "")),
        b=_stack(b),
        panels=panels,
        out=_stack(sums),
        finish=finish if whole else None,
        cuts=cuts,
        width=width,
        turned=n > 1 and b.step(-1) != 1,
    )
    plan.phase(task, cuts.tasks, threads)
    why = "the result is small, so both sides are read in place"
    if not whole:
        adding = kernels.add_pieces.bind(sums=sums, finish=finish, cuts=cuts)
        plan.phase(adding, cuts.batch, plan.threads_for(sums.nbytes / plan.tuning.bytes_per_nanosecond))
        why += f", and K is cut into {cuts.pieces} pieces"
    plan.describe(task, why, (kernels.HEIGHT, width))
