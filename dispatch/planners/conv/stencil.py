"""Planning the stencil path: its pack, its tile, and the windows that its tasks copy."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ....kernels import simd
from ....kernels.conv import stencil as kernels
from ....kernels.conv.stencil import MOST_PIXELS, WINDOW_BYTES, Blocks, Tile
from ....kernels.formats import BytePairs, ByteQuads, Format, Geometry
from ....kernels.simd import Target, ceil_div, round_up
from ...program.operands import Operand, replace
from ...program.plans import Plan
from .. import elementwise
from ..gemm import packs
from ..gemm.packs import Weight
from . import windows
from .direct import Result, Source
from .windows import Axis, Convolution

QUAD = 4  # codes; each line of a filter is padded to these
_LEAST_PIXELS = 16  # of an image: a task keeps to one, and fewer would leave much of its tiles empty
_MOST_DEPTH = 1 << 15  # of codes: no sum then passes int32
_TALLEST = 8  # more rows would run out of address registers
_NEAR_BYTES = 1 << 17  # of a window, and of a chunk of panels: both stay in L2
_WIDEST_CHUNK = 256
_BATCH_SUMS = 2048  # enough to repay a call of the epilogue, and few enough that its stores drain under the next tiles
_PIXELS_FOR_A_FILTER = 192  # each task streams its panels again, which at this height costs little
_SPARE_REGISTERS = {"floats": 1, "bytes": 1, "words": 2, "pairs": 3}  # a broadcast; products; a vector of ones
_CODES = {"floats": "float32", "bytes": "uint8", "words": "int16", "pairs": "uint8"}
_shared = lru_cache(maxsize=4096)(Geometry)


def _reach(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


def fits(conv: Convolution, codes: bool) -> bool:
    """Whether the path can run it at all."""
    window = _reach(conv.down, 1) * _reach(conv.across, _LEAST_PIXELS) * conv.inputs * (2 if codes else 4)
    if codes and conv.inputs % QUAD and conv.across.dilation > 1:  # a step would straddle two taps
        return False
    enough = conv.down.out * conv.across.out >= _LEAST_PIXELS and conv.down.size * conv.across.size * conv.outputs
    return conv.groups == 1 and bool(enough) and 0 < window <= WINDOW_BYTES and conv.taps * conv.inputs <= _MOST_DEPTH


def _rows(target: Target, step: str, vectors: int) -> int:
    spare = max(_SPARE_REGISTERS[step], 2 * (vectors == 3))  # with every register in use, LLVM spills that tile
    return min((target.registers - vectors - spare) // vectors, _TALLEST)


def _step(target: Target, form: Format) -> str:
    return {1: "floats", 2: "words"}.get(form.unit) or ("bytes" if target.byte_dot else "pairs")


def geometry(target: Target, columns: int, depth: int, codes: bool, small: bool = False) -> Geometry:
    """Of the pack. `small` says that no pair of its codes can saturate a sum in int16."""
    kind = ByteQuads if small or target.byte_dot else BytePairs
    form = kind("int8", 0, scales="float32", sums="int32") if codes else Format("float32", 0)

    def cost(vectors: int) -> float:
        """Columns, padding included, by the share of loads in a tile."""
        rows = _rows(target, _step(target, form), vectors)
        return round_up(columns, vectors * target.lanes()) * (1 + (rows + vectors) / (2 * rows * vectors))

    vectors = min((2, 1, 3) if target.registers < 32 else (4, 2, 1, 3), key=cost)
    return _shared(replace(form, columns=vectors * target.lanes()), (), columns, 1, depth, depth, depth, depth)


def is_narrower(target: Target, columns: int) -> bool:
    """Whether its panels of floats hold this many columns with a fifth less padding than the product's."""
    own, other = (
        geometry(target, columns, 0, False),
        packs.fitted(target, packs.format_for(target, "float32")[0], columns),
    )
    return own.panels * own.format.columns <= 0.8 * round_up(columns, other.columns)


def _simplest(conv: Convolution, x: Operand, joins_images: bool) -> tuple[Convolution, Operand]:
    """A 1x1 filter with no padding skips the pixels that it does not read, and takes the rest as one line if it can."""
    down, across = conv.down, conv.across
    if conv.taps > 1 or any(axis.before or axis.after for axis in (down, across)):
        return conv, x
    strides = x.strides[0], x.strides[1] * down.stride, x.strides[2] * across.stride, x.strides[3]
    x = replace(x, shape=(conv.batch, down.out, across.out, conv.inputs), strides=strides)
    images = 1 if joins_images else conv.batch
    x = x.reshape((images, 1, conv.pixels // images, conv.inputs)) or x
    down, across = (Axis(size, size, 1) for size in x.shape[1:3])
    return conv._replace(batch=x.shape[0], down=down, across=across), x


def _blocks(plan: Plan, conv: Convolution, packed: Geometry, rows: int, pixel_bytes: int, threads: int) -> Blocks:
    """Tasks part the pixels first, and then the columns."""
    down, across, nr = conv.down, conv.across, packed.format.columns
    wanted = 2 * plan.tuning.tasks_per_thread * threads if threads > 1 else 1
    least = _PIXELS_FOR_A_FILTER if packed.nbytes > _NEAR_BYTES else rows
    share = min(max(ceil_div(conv.pixels, wanted), least), MOST_PIXELS)

    def too_large(lines: int, pixels: int) -> bool:
        nbytes = _reach(down, lines) * _reach(across, pixels) * pixel_bytes
        return nbytes > (_NEAR_BYTES if lines * pixels > _PIXELS_FOR_A_FILTER else WINDOW_BYTES)

    lines, pixels = (
        min(ceil_div(share, across.out), max(MOST_PIXELS // across.out, 1), down.out),
        min(share, across.out),
    )
    while too_large(lines, pixels):
        lines, pixels = (lines * 3 // 4 or 1, pixels) if lines > 1 else (1, pixels * 3 // 4)
    lines, even = (ceil_div(axis.out, ceil_div(axis.out, n)) for axis, n in ((down, lines), (across, pixels)))
    pixels = even if even == across.out else min(round_up(even, rows), pixels)
    tasks = conv.batch * ceil_div(down.out, lines) * ceil_div(across.out, pixels)
    columns = nr * ceil_div(packed.panels, ceil_div(wanted, tasks) if 2 * tasks <= wanted else 1)
    chunk = min(columns, nr * max(min(_NEAR_BYTES // packed.panel_bytes, _WIDEST_CHUNK // nr), 1))
    return Blocks(lines, pixels, columns, conv.outputs, chunk, rows * max(_BATCH_SUMS // (rows * chunk), 1))


def _turns(conv: Convolution, unit: int, steps: tuple[int, ...]) -> tuple[int, list[int]]:
    """How many steps lie side by side, and the offset of each such turn. `steps` part lines, pixels and channels."""
    length = conv.across.taps * conv.inputs
    taps, channels = np.divmod(np.arange(0, length if unit == 1 else round_up(length, QUAD), unit), conv.inputs)
    line = taps * conv.across.dilation * steps[1] + channels * steps[2]
    offsets = (np.arange(conv.down.taps)[:, None] * conv.down.dilation * steps[0] + line).ravel()
    unroll = next(n for n in (4, 3, 2, 1) if offsets.size % n == 0 and (np.diff(offsets.reshape(-1, n)) == 4).all())
    return unroll, offsets[::unroll].tolist()


def convolve(plan: Plan, conv: Convolution, source: Source, weight: Weight, result: Result) -> None:
    assert weight.packed
    packed, form, scale = weight.packed, weight.packed.format, source.scale
    step, lanes, by_image = _step(plan.target, form), plan.target.lanes(), bool(scale and scale.strides[0])
    code, rows = _CODES[step], _rows(plan.target, step, form.columns // lanes)
    conv, x = _simplest(conv, source.x, not by_image)
    # The few planes of an NCHW image are read as they lie. Many would each take a cache line of their own.
    planar = not x.is_contiguous(-1) and x.strides[2] == x.itemsize and step == "floats" and conv.inputs <= QUAD
    x = x if planar else elementwise.contiguous(plan, x)
    padded = any(axis.before > 0 or axis.after > 0 for axis in (conv.down, conv.across))
    copies, itemsize = padded or x.dtype != code or conv.inputs % form.unit > 0, simd.itemsize(code)
    cycles = conv.pixels * packed.panels * form.columns / lanes * (packed.depth / form.unit + 8)  # the epilogue is 8
    threads = plan.threads_for(cycles / plan.tuning.fmas_per_nanosecond)
    blocks = _blocks(plan, conv, packed, rows, conv.inputs * itemsize, threads)
    images, steps, copy = windows.images(x, conv.down, conv.across), x.strides[1:], None
    if copies:
        planes, channels = (conv.inputs, 1) if planar else (1, conv.inputs)
        line = _reach(conv.across, blocks.pixels) * channels * itemsize
        plane = _reach(conv.down, blocks.lines) * line
        steps = line, channels * itemsize, plane if planar else itemsize
        copy = kernels.copy_window.bind(
            images=images,
            channels=channels,
            planes=planes,
            plane_spacing=x.strides[3],
            plane_step=plane,
            source=x.dtype,
            code=code,
        )
    unroll, offsets = _turns(conv, form.unit, steps)
    added = rows * conv.down.stride * conv.across.stride * x.strides[2]  # input bytes, for each tile
    streams_input = packed.nbytes <= _NEAR_BYTES < x.nbytes and added > 0
    task = kernels.stencil.bind(
        images=images,
        blocks=blocks,
        copy=copy,
        line_step=steps[0],
        pixel_step=steps[1],
        input_pace=min(ceil_div(added, packed.panels * len(offsets)), simd.CACHE_LINE) if streams_input else 0,
        weights=kernels.Filter(weight.data, packed.panel_bytes, offsets, len(offsets)),
        codes=scale and kernels.Codes(scale, scale.step(0), source.zero, 128 * (x.dtype == "int8")),
        finish=result.finish(plan),
        tile=Tile(step, form, rows, unroll),
    )
    bands = conv.batch * ceil_div(conv.down.out, blocks.lines) * ceil_div(conv.across.out, blocks.pixels)
    plan.phase(task, bands * ceil_div(conv.outputs, blocks.columns), threads)
    where = "a padded copy of its window" if copies else "the image as it lies"
    size = f"{blocks.lines * blocks.pixels}x{min(blocks.columns, conv.outputs)}"
    plan.describe(
        task, f"one loop sums the whole filter; each task of {size} outputs reads {where}", (rows, form.columns)
    )
