"""Planning Winograd's convolution: whether it pays, the size of its tiles, and its jobs."""

from __future__ import annotations

from ....kernels import simd
from ....kernels.conv import winograd as kernels
from ....kernels.conv.winograd import CHUNK
from ....kernels.simd import Target, ceil_div, round_up
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..gemm.methods import Input
from ..gemm.packs import Weight
from ..gemm.products import Product
from . import windows
from .direct import Result, Source
from .windows import Convolution

TILES = (2, 4)  # outputs along a side. Each step up multiplies the rounding error and the filter's size.
_LEAST_CHANNELS = 16  # with fewer, the transforms take longer than the products that they save
_JOB_TILES = 24  # each job streams the whole filter again
_MOST_JOB_BYTES = 3 << 19  # of transformed input

# Costs in vector steps.
_STEPS_PER_POINT = 14  # to transform a vector of channels, going in or coming out
_STEPS_PER_LOADED_VECTOR = 8  # of a filter that streams from L3 or beyond
_STEPS_PER_MADE_VECTOR = 60  # to transform and pack a filter that was not prepacked


def _tiles(conv: Convolution, m: int) -> int:
    return conv.batch * ceil_div(conv.down.out, m) * ceil_div(conv.across.out, m)


def _steps(conv: Convolution, m: int, packed: bool) -> float:
    """The cost of this size of tile, times the lanes of a vector."""
    tiles, weights = _tiles(conv, m), conv.inputs * conv.outputs
    each_weight = tiles + (_STEPS_PER_LOADED_VECTOR if packed else _STEPS_PER_MADE_VECTOR)
    return (m + 2) ** 2 * (weights * each_weight + tiles * (conv.inputs + conv.outputs) * _STEPS_PER_POINT)


def best_tile(conv: Convolution, packed: bool) -> int:
    return min(TILES, key=lambda m: _steps(conv, m, packed))


def is_faster(conv: Convolution, packed: bool, products_per_step: float) -> bool:
    """Than the direct kernel, whose dot step does this many products in each lane."""
    direct = conv.products / products_per_step
    return min(conv.inputs, conv.outputs) >= _LEAST_CHANNELS and _steps(conv, best_tile(conv, packed), packed) < direct


def filter_shape(target: Target, m: int, inputs: int, outputs: int) -> tuple[int, ...]:
    """Of a transformed filter: [chunks, points, C, columns of a chunk]."""
    width = min(CHUNK, round_up(outputs, target.lanes()))
    return ceil_div(outputs, width), (m + 2) ** 2, inputs, width


def transform_filter(plan: Plan, m: int, weight: Operand, out: Operand) -> None:
    """Add the phase that fills `out`, of `filter_shape`, from a [3, 3, C, C_out] filter."""
    weight = elementwise.contiguous(plan, elementwise.converted(plan, weight, "float32"), 0)
    channels, columns = weight.shape[2:]
    task = kernels.transform_filter.bind(
        weight=weight, out=out, channels=channels, columns=columns, width=out.shape[-1], m=m
    )
    plan.phase(task, channels, plan.threads_for(out.size))


def _cut(product: Product, conv: Convolution, m: int, threads: int) -> tuple[int, int]:
    """How many blocks the tiles fall into, and the output channels of a job."""
    units, chunks = ceil_div(_tiles(conv, m), product.height), ceil_div(conv.outputs, CHUNK)
    tallest = min(_JOB_TILES, _MOST_JOB_BYTES // ((m + 2) ** 2 * 4 * conv.inputs))
    blocks = ceil_div(units, max(tallest // product.height, 1))
    if chunks == 1:
        blocks = min(round_up(blocks, threads), units)
    # Threads that share a block's tiles each transform them, so channels are parted only to even out the end.
    parts = 1 if threads == 1 else min(chunks, ceil_div(2 * product.plan.tuning.tasks_per_thread * threads, blocks))
    return blocks, ceil_div(chunks, parts) * CHUNK


def convolve(plan: Plan, conv: Convolution, m: int, source: Source, weight: Weight, result: Result) -> None:
    """`weight` is the pack of a transformed filter."""
    assert weight.packed
    points, tiles = (m + 2) ** 2, _tiles(conv, m)
    x = elementwise.converted(plan, source.x, source.x.dtype if source.x.dtype in simd.FLOATS else "float32")
    product = Product(plan, Input("float32"), weight, "float32")
    threads = plan.threads_for(points * product.nanoseconds(tiles, conv.outputs))
    blocks, width = _cut(product, conv, m, threads)
    height = min(tiles, round_up(ceil_div(tiles, blocks), product.height))
    threads = min(threads, blocks * ceil_div(conv.outputs, width))
    pitch = round_up(conv.inputs, 16) | 16  # an odd number of cache lines keeps rows off the same sets of L1
    rows = height | 1  # an odd number spreads a tile's points over the sets of L1
    memory = plan.temporary((threads, ceil_div(points * rows * (pitch + CHUNK), CHUNK), CHUNK), "float32")
    images = windows.images(x, conv.down, conv.across, windows.zeros(plan, conv.inputs * x.itemsize))
    taken = [0]  # each call runs on its own copy of the program
    task = kernels.winograd.bind(
        jobs=kernels.Jobs(taken, tiles, blocks, product.height, conv.outputs, width),
        work=kernels.Workspace(memory, memory.shape[1], rows, pitch, kernels.keep_sums.bind(memory=memory)),
        images=images,
        transform=kernels.transform_input.bind(images=images, channels=conv.inputs, m=m, source=x.dtype),
        matrices=weight.data,
        matrix_bytes=weight.packed.matrix_bytes,
        product=product.closure,
        finish=result.finish(plan),
        m=m,
    )
    plan.phase(task, threads, threads)
    product.describe(height, f"jobs of {height} tiles by {min(width, conv.outputs)} channels")
    plan.why = f"Winograd F({m}x{m}, 3x3) takes {points} products for {m * m} outputs, not {9 * m * m}; {plan.why}"
