"""Binding the kernels that fetch a block of keys or of values, and multiply by it."""

from __future__ import annotations

from typing import Any, cast

from ....kernels import simd
from ....kernels.attention import in_place, rounding, task
from ....kernels.formats import Format
from ....kernels.gemm import packing, tile
from ....kernels.gemm.microkernels import Microkernel
from ....kernels.gemm.rounding import round_panels
from ....kernels.lang import Bound, Kernel
from ....kernels.runtime import SCRATCH_BYTES
from ....kernels.simd import ceil_div, round_up
from ...program.operands import Operand
from ...program.plans import Plan
from ..quantized_rows import row_reader
from .methods import ENDLESS, Method, Problem, Side


class Scratch:
    """Hands out places in a task's scratch."""

    def __init__(self, taken: int) -> None:
        self.end = taken

    def take(self, nbytes: int) -> int:
        start = round_up(self.end, simd.CACHE_LINE)
        self.end = start + nbytes
        assert self.end <= SCRATCH_BYTES
        return start


def _source(plan: Plan, side: Side, heads: int, decoded_at: int, product: Any) -> task.Source:
    """One whose product reads the rows as they are."""
    x, unit = side.x, side.decoded_bytes or 1
    strides = (*(stride // unit for stride in x.strides[:-2]), 0)
    matrices = Operand(x.slot, x.dtype, (*x.shape[:-2], heads // x.shape[-3]), strides, x.offset).rows(None)
    spacing, decode = x.strides[-2], None
    if side.quantized:
        matrices, spacing, decode = matrices.replace(first=None), unit, row_reader(plan, side.quantized, "float32")
    return task.Source(matrices, spacing, cast(Any, decode), decoded_at, product, spacing, spacing)


def _packer(kernel: Kernel, side: Side, form: Format, length: int) -> Bound:
    how = packing.Conversion(side.x.dtype, form, "" if side.rounded == side.x.dtype else side.rounded)
    return kernel.bind(plain=packing.Plain(length, 0, side.x.step(-2)), segment=ENDLESS, how=how)


def _key_packer(k: Side, form: Format) -> Bound:
    if not form.scales:
        return _packer(packing.pack_rows, k, form, k.dim)
    return round_panels.bind(floats=_key_packer(k, Format("float32", form.columns)), segment=ENDLESS, form=form)


def _value_packer(v: Side, form: Format) -> Bound:
    if form.code == "int16":
        return rounding.round_values.bind(spacing=v.x.step(-2), source=v.x.dtype, form=form)
    return _packer(packing.pack_columns, v, form, ENDLESS)  # the task asks for no more values than there are


def sources(
    plan: Plan, problem: Problem, method: Method, heads: int, depth: int, scratch: Scratch
) -> list[task.Source]:
    """Of the keys and of the values."""
    k, v, block = problem.k, problem.v, method.block

    def plain(side: Side, product: Any) -> task.Source:
        return _source(plan, side, heads, scratch.take(block * side.decoded_bytes), product)

    if not (method.scoring and method.mixing):
        return [
            plain(side, product.bind(types=side.in_place(problem.compute)))
            for side, product in ((k, in_place.score), (v, in_place.mix))
        ]

    def packed(side: Side, m: Microkernel, pack: Any, panels: int, panel_bytes: int, key_bytes: int) -> task.Source:
        source = plain(side, tile.strip.bind(segment=ENDLESS, run=ENDLESS, m=m))
        spare = 4 * max(depth * nr, block) if m.integer else 0  # a panel of keys as floats, or the values' scales
        places = {"packed_at": scratch.take(panels * panel_bytes), "spare_at": scratch.take(spare)}
        return source.replace(pack=pack, key_bytes=key_bytes, panel_bytes=panel_bytes, **places)

    keys, values, nr = method.scoring.b, method.mixing.b, method.scoring.b.columns
    key_panel, value_bytes = keys.bytes_for(depth, ENDLESS), values.row_bytes // values.unit
    value_panel = block * value_bytes + simd.CACHE_LINE
    return [
        packed(k, method.scoring, _key_packer(k, keys), ceil_div(block, nr), key_panel, key_panel // nr),
        packed(v, method.mixing, _value_packer(v, values), ceil_div(v.dim, nr), value_panel, value_bytes),
    ]
