"""Planning the direct paths of a convolution."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ....kernels import simd
from ....kernels.conv import depthwise as depthwise_kernels
from ....kernels.conv import taps as kernels
from ....kernels.conv.depthwise import PIXELS, Tile
from ....kernels.grids import Grid
from ....kernels.lang import Bound
from ....kernels.simd import ceil_div, round_up
from ...machine import system
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..elementwise import Chain
from ..gemm import splitting
from ..gemm.inputs import prepare
from ..gemm.methods import Input
from ..gemm.packs import Weight
from ..gemm.products import Product
from . import windows
from .windows import Axis, Convolution

_GROUPED_ROWS = 102  # so that the lines and pages of a task's pixels are still at hand for the next group
_COLUMNS_PER_WIDENED_ROW = 3  # short tasks each decode the filter, which beyond this costs more than widening saves
_LEAST_WIDENED_BYTES = 1 << 21  # a smaller float32 copy of the input stays in the caches
_CACHED_BYTES = 1 << 23  # a larger input is taken to come from memory, where prefetching the next group pays
_UNROLLED_SPANS = range(3, 33, 2)  # filters of these widths get kernels of their own, at strides 1 and 2


class Source(NamedTuple):
    """[N, H, W, C] floats; or codes, with a scale and perhaps a zero point for each pixel, as [N, H, W, 1]."""

    x: Operand
    scale: Operand | None = None
    zero: Operand | None = None
    precision: str = "f32"

    def product(self, plan: Plan, weight: Weight, real: str) -> Product:
        return Product(plan, Input(self.x.dtype, "static" if self.scale else "float", self.precision), weight, real)

    def prepared(self, product: Product, groups: int, view: Callable[[Operand], Operand] = lambda x: x) -> Operand:
        """[N, H, W, groups, row], in the form that the product reads."""
        x = view(self.x)
        x = elementwise.contiguous(product.plan, x) if groups > 1 else x  # the groups of a pixel must lie in order
        x = x.view((*x.shape[:3], groups, x.shape[3] // groups))
        scale, zero = (p and view(p).broadcast_to(x.shape[:4], "x") for p in (self.scale, self.zero))
        return prepare(product, x, scale, zero)


class Result(NamedTuple):
    """Where sums go: through the chain, into [N, H, W, C]."""

    out: Operand
    chain: Chain
    real: str  # of the sums
    compute: str
    others: tuple[Any, ...] = ()  # the `Result`s that take each further C columns of the sums

    def finish(self, plan: Plan) -> Bound:
        each = [elementwise.epilogue(plan, r.real, r.compute, r.out, r.chain) for r in (self, *self.others)]
        if not self.others:
            return each[0]
        return kernels.by_columns.bind(finishes=each, width=self.out.shape[-1], itemsize=simd.itemsize(self.real))


def _widened_pitch(length: int) -> int:
    return round_up(length, 32) | 16  # an odd number of cache lines keeps rows off the same sets of L1


def _rows_to_widen(product: Product, conv: Convolution, x: Operand) -> int:
    """How many 16-bit rows a task can widen in its scratch; 0 where one pass over the whole input is better."""
    as_they_lie = x.is_contiguous(-1) and not product.weight.order and product.geometry.depth == conv.inputs
    if x.dtype not in ("bfloat16", "float16") or product.main.a != "float32" or not as_they_lie:
        return 0
    rows = (kernels.TABLE_BYTES - simd.CACHE_LINE) // (8 + 4 * _widened_pitch(conv.inputs))
    rows -= rows % product.height
    large = 4 * conv.pixels * conv.inputs >= _LEAST_WIDENED_BYTES
    return rows if large and conv.outputs <= _COLUMNS_PER_WIDENED_ROW * rows else 0


def pointwise(plan: Plan, conv: Convolution, source: Source, weight: Weight, result: Result) -> None:
    def sampled(x: Operand) -> Operand:
        image, line, pixel, channel = x.strides
        strides = image, line * conv.down.stride, pixel * conv.across.stride, channel
        return replace(x, shape=(conv.batch, conv.down.out, conv.across.out, x.shape[3]), strides=strides)

    product, why = source.product(plan, weight, result.real), "a 1x1 filter is a plain product"
    if widened := _rows_to_widen(product, conv, source.x):
        rows = source.x.view((*source.x.shape[:3], 1, conv.inputs))
        _multiply(plan, conv, product, rows, result, f"{why}, and each task widens its own rows", widened)
        return
    splitting.multiply(
        plan, product, source.prepared(product, 1, sampled), product.weight.matrices, result.finish(plan)
    )
    plan.why = f"{why}; {plan.why}"


def over_taps(plan: Plan, conv: Convolution, source: Source, weight: Weight, result: Result) -> None:
    product = source.product(plan, weight, result.real)
    why = f"the tile sums over {conv.taps} taps through a table of addresses, with no im2col buffer"
    _multiply(plan, conv, product, source.prepared(product, conv.groups), result, why)


def over_lines(plan: Plan, conv: Convolution, source: Source, weight: Weight, result: Result) -> None:
    """The taps of a filter's line lie side by side in a padded image, so they make one long tap."""
    across = conv.across
    x = windows.padded_lines(plan, source.x, across, result.real)
    merged = conv._replace(across=Axis(x.shape[2], across.out, 1, across.stride), inputs=across.taps * conv.inputs)
    rows = replace(x, shape=(*x.shape[:3], 1, merged.inputs), strides=(*x.strides[:3], 0, x.itemsize))
    why = f"a first layer: with {conv.inputs} channels, each line of the filter is one tap of {merged.inputs} values"
    _multiply(plan, merged, Source(x).product(plan, weight, result.real), rows, result, why)


def _multiply(
    plan: Plan, conv: Convolution, product: Product, rows: Operand, result: Result, why: str, widened: int = 0
) -> None:
    pixels, columns, groups, matrices = conv.pixels, conv.outputs, conv.groups, product.weight.matrices
    threads = plan.threads_for(groups * product.nanoseconds(pixels, columns))
    wanted, free = plan.tuning.tasks_per_thread * threads, not splitting.forced_split(plan, columns)
    cut = splitting.cut(product, groups, pixels, columns, threads)
    height, width, widen = cut.height, cut.width, None
    tallest = min(widened or height, kernels.TABLE_BYTES // (8 * conv.taps), _GROUPED_ROWS if groups > 1 else height)
    if height > tallest:
        height = min(tallest, round_up(ceil_div(pixels, ceil_div(pixels, tallest)), product.height))
    down = ceil_div(pixels, height)
    if widened:
        widen = kernels.widen.bind(length=conv.inputs, pitch=_widened_pitch(conv.inputs), source=rows.dtype)
        width = columns if down >= wanted and free else width
    together = ceil_div(groups, ceil_div(wanted, down)) if width >= columns else 1
    prefetched = rows.strides[3] if together > 1 and rows.nbytes > _CACHED_BYTES else 0
    each = kernels.Groups(matrices, matrices.strides[0], rows.strides[3], columns, width, prefetched)
    grid = Grid(pixels, groups * each.pieces, height, together, conv.channels >= pixels if free else cut.by_columns)
    # The zeros span every group, and a row may be padded to a whole step.
    zeros = windows.zeros(plan, (groups - 1) * rows.strides[3] + (rows.shape[-1] + 64) * rows.itemsize)
    task = kernels.over_taps.bind(
        images=windows.images(rows, conv.down, conv.across, zeros),
        groups=each,
        grid=grid,
        widen=widen,
        product=product.closure,
        finish=result.finish(plan),
    )
    plan.phase(task, grid.tasks, threads)
    product.describe(max(height, product.apart_rows + 1), f"tasks of {height}x{min(width, columns)} outputs")
    plan.why = f"{why}; {plan.why}"


def _depthwise_tile(conv: Convolution, lanes: int, source: str, real: str, panel: int) -> Tile:
    if conv.outputs % lanes == 0:
        tile = Tile(source, real, panel, "broadcast")
    elif lanes % conv.outputs == 0 and 2 * conv.outputs % conv.inputs == 0:  # a vector's inputs fill two at most
        tile = Tile(source, real, panel, "shuffle", conv.inputs, conv.outputs)
    else:
        return Tile(source, real, panel, "gather")
    across = conv.across
    unrolled = across.taps in _UNROLLED_SPANS and across.stride <= 2 and across.dilation == 1
    return tile._replace(span=across.taps, stride=across.stride) if unrolled else tile


def depthwise(plan: Plan, conv: Convolution, source: Source, weight: Weight, result: Result) -> None:
    assert weight.packed
    real, across, lanes = result.real, conv.across, plan.target.lanes(result.real)
    plain = conv.inputs == conv.outputs == 1
    # An element that is loaded only once for each tap is widened on the way.
    x = elementwise.converted(plan, source.x, source.x.dtype if plain and source.x.dtype in simd.FLOATS else real)
    tile = _depthwise_tile(conv, lanes, x.dtype, real, weight.packed.format.columns)
    if tile.span > 1:
        across = across._replace(taps=1, stride=1)
    words, lines = plan.target.lanes("int64"), conv.batch * conv.down.out
    fitting = depthwise_kernels.TABLE_BYTES // (8 * conv.down.taps * across.taps) // words * words
    length = min(round_up(across.out, PIXELS), ((fitting - tile.span) // tile.stride + 1) // PIXELS * PIXELS)
    steps = conv.pixels * ceil_div(conv.channels, lanes) * (conv.taps * conv.inputs + 8)  # the epilogue counts as 8
    threads = plan.threads_for(steps / plan.tuning.fmas_per_nanosecond)
    parts = ceil_div(plan.tuning.tasks_per_thread * threads, lines) if threads > 1 else 1  # of a line, as of a signal
    grid = Grid(
        lines, across.out, windows.lines_per_task(lines, threads), round_up(ceil_div(across.out, parts), PIXELS)
    )
    streaming = (
        parts == 1 and x.is_contiguous(1) and conv.down.stride <= conv.down.taps and x.nbytes > system.cache_bytes()[2]
    )
    added = conv.down.stride * x.strides[1] if streaming else 0
    vectors = ceil_div(across.out, PIXELS) * ceil_div(conv.channels, lanes)
    task = depthwise_kernels.depthwise.bind(
        images=windows.images(x, conv.down, across, windows.zeros(plan, x.shape[3] * x.itemsize)),
        groups=depthwise_kernels.Groups(weight.data, conv.channels, conv.inputs, conv.outputs),
        finish=result.finish(plan),
        grid=grid,
        length=length,
        tile=tile,
        pace=ceil_div(added, vectors),
    )
    plan.phase(task, grid.tasks, threads)
    kind = "depthwise" if conv.inputs == 1 else f"narrow groups of {conv.inputs} channels"
    plan.describe(task, f"{kind}: a vector runs over the channels of several groups", (PIXELS, lanes))
