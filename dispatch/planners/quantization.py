"""Planning quantization and dequantization, and a quantized array as a plan sees it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

from ...kernels import simd
from ...kernels.formats import KINDS
from ...kernels.grids import Batches
from ...kernels.lang import Bound
from ...kernels.quant import blocks, ranges
from ...kernels.quant.codes import per_element, stored_length
from ...kernels.quant.quantization import WIDE, Conversion, Parameters, convert_row
from ...kernels.rows.sweeps import NARROW
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise, gguf_rows

ARRAYS = 5  # of a quantized array

_PIECE_ELEMENTS = 1 << 12  # 16 KiB of float32, which is still in L1 when it is read again to be encoded
_TASK_ELEMENTS = 1 << 14  # about 3 us: long enough to hide the cost of taking a task
_MIN_TILE_COLUMNS = 2048  # shorter stretches of a row defeat the prefetcher
_MIN_VALUES_PER_RANGE = 64  # with fewer, merging the pieces' ranges costs as much as measuring them
_PIECES_PER_THREAD = 8  # lets the others make up for a thread that is late
_NANOSECONDS_PER_ELEMENT = 0.12


class Layout(NamedTuple):
    """What a quantized array is, apart from its arrays."""

    code: str  # a type of NumPy's, or one of `NARROW_CODES`
    shape: tuple[int, ...]
    block: tuple[int, ...]  # positive, and perhaps larger than the shape
    # The axis along which four-bit codes share bytes and a group index runs: the last, until it is transposed.
    axis: int

    def transpose(self, *axes: int) -> Layout:
        shape, block = (tuple(sizes[a] for a in axes) for sizes in (self.shape, self.block))
        return Layout(self.code, shape, block, axes.index(self.axis) if axes else self.axis)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the array that holds the codes."""
        return tuple(stored_length(self.code, n) if a == self.axis else n for a, n in enumerate(self.shape))


class Quantized(NamedTuple):
    """A quantized operand. Its parameters all have one shape, at the array's rank; `group_index` is int32 and dense."""

    layout: Layout
    codes: Any  # an Operand, of uint8 pairs if they are four bits wide
    scale: Any  # an Operand of float32, float16 or bfloat16; None for GGUF's blocks, which hold their own
    zero_point: Operand | None = None  # int8, uint8, int16 or int32; float32 only if some have a fraction
    offset: Operand | None = None
    group_index: Operand | None = None

    @property
    def ranked(self) -> list[Any]:
        """The operands that have the array's rank."""
        return [self.codes, self.scale, self.zero_point, self.offset]

    def transpose(self, *axes: int) -> Quantized:
        return _with_arrays(self, self.layout.transpose(*axes), [o and o.transpose(*axes) for o in self.ranked])


def _with_arrays(q: Quantized, layout: Layout, arrays: list[Any]) -> Quantized:
    return q._replace(layout=layout, codes=arrays[0], scale=arrays[1], zero_point=arrays[2], offset=arrays[3])


def _in_rows(plan: Plan, q: Quantized) -> Quantized:
    """With at least one axis, no block larger than the array, and contiguous rows."""
    shape = q.layout.shape or (1,)
    block = tuple(map(min, q.layout.block or (1,), shape))
    arrays = [o and elementwise.contiguous(plan, o.view(o.shape or (1,))) for o in q.ranked]
    return _with_arrays(q, Layout(q.layout.code, shape, block, len(shape) - 1), arrays)


def _merged(q: Quantized, floats: Operand) -> tuple[Quantized, Operand]:
    """The same blocks over as few axes as the strides allow, so that rows are long."""
    for axis in reversed(range(floats.ndim - 1)):
        code, shape, block, last = q.layout
        inner = axis + 1
        if block[inner] != shape[inner] and (block[axis] > 1 or shape[inner] % block[inner]):
            continue
        if inner == last and (q.group_index or shape[inner] % per_element(code)):
            continue
        given = [floats, *q.ranked]
        arrays = [
            o and o.reshape((*o.shape[:axis], o.shape[axis] * o.shape[inner], *o.shape[inner + 1 :])) for o in given
        ]
        if all(not old or (new and new.is_contiguous(-1)) for old, new in zip(given, arrays, strict=True)):
            floats = cast(Operand, arrays[0])
            block = (*block[:axis], block[axis] * block[inner], *block[inner + 1 :])
            q = _with_arrays(q, Layout(code, floats.shape, block, last - 1), arrays[1:])
    return q, floats


def _axes(layout: Layout) -> blocks.Axes:
    sizes = list(zip(layout.shape[:-1], layout.block[:-1], strict=True)) or [(1, 1)]
    outermost, *inner = (blocks.BlockedAxis(n, block, ceil_div(n, block)) for n, block in sizes)
    return blocks.Axes(outermost, len(inner), cast(Any, inner[::-1]))


def _conversion(plan: Plan, q: Quantized, floats: str, encoding: bool) -> Conversion:
    code, columns, block = q.layout.code, q.layout.shape[-1], q.layout.block[-1]
    if q.group_index:
        lookup = "index"
    elif block == 1 < columns:
        lookup = "each"
    else:
        lookup = "divide" if block % per_element(code) and block < columns else "run"  # a run starts on a byte
    half = plan.settings.f16_fma and floats == "float16" and code in ("int8", "uint8") and lookup == "run"
    half = half and q.scale.size == 1 and not q.offset and not (q.zero_point and q.zero_point.dtype == "float32")
    return Conversion(encoding, floats, code, lookup, half)


def _converter(q: Quantized, how: Conversion) -> Bound:
    parameters = Parameters(*(o and o.rows() for o in (q.scale, q.zero_point, q.offset)))
    return convert_row.bind(
        codes=q.codes.rows(), parameters=parameters, index=q.group_index, block=q.layout.block[-1], how=how
    )


class Main(NamedTuple):
    """The kernel that does most of the work, for `plan.describe`."""

    kernel: Bound
    why: str


def _main(kernel: Bound, half: bool) -> Main:
    return Main(kernel, "FP16 arithmetic where the scale fits" if half else "exact arithmetic")


class _Walk:
    """An array cut into tiles of whole blocks, and those into pieces where there are too few for the threads."""

    def __init__(self, plan: Plan, q: Quantized, floats: Operand, passes: int) -> None:
        self.plan, self.floats, self.layout = plan, floats, q.layout
        self.threads = plan.threads_for(passes * floats.size * _NANOSECONDS_PER_ELEMENT)
        self.members, columns = math.prod(q.layout.block[:-1]), floats.shape[-1]
        self.block = 1 if q.group_index else q.layout.block[-1]
        groups = ceil_div(columns, self.block)
        reach = _PIECE_ELEMENTS if self.members == 1 else max(_TASK_ELEMENTS // self.members, _MIN_TILE_COLUMNS)
        # Tiles start on a byte, and with small blocks on a whole step.
        unit = WIDE if self.block < WIDE else math.lcm(self.block, per_element(q.layout.code)) // self.block
        self.chunk = min(round_up(ceil_div(reach, self.block), unit), groups)
        self.tiles = math.prod(q.scale.shape[:-1]) * ceil_div(groups, self.chunk)
        self.height, self.width = self.members, self.chunk * self.block
        self.down = self.across = 1
        if self.threads > 1:
            parts = min(_PIECES_PER_THREAD * self.threads // self.tiles, self.height * self.width // _PIECE_ELEMENTS)
            parts = min(parts, self.members * self.block // _MIN_VALUES_PER_RANGE)
            self.height = ceil_div(self.members, max(parts, 1))
            self.down = ceil_div(self.members, self.height)
            if self.chunk == 1 and parts >= 2 * self.down:
                self.width = round_up(ceil_div(self.block, parts // self.down), simd.CACHE_LINE)
                self.across = ceil_div(self.block, self.width)
        self.parts = self.down * self.across

    def phase(
        self,
        *,
        measure: Bound | None = None,
        solve: Bound | None = None,
        convert: Bound | None = None,
        kept: Operand | None = None,
        whole_tiles: bool = False,
    ) -> None:
        down, across, threads = (1, 1, 1) if whole_tiles else (self.down, self.across, self.threads)
        count, columns = self.tiles * down * across, self.floats.shape[-1]
        share = max(_TASK_ELEMENTS, self.floats.size // (_PIECES_PER_THREAD * threads))
        pieces = Batches(count, min(ceil_div(share, self.height * self.width), ceil_div(count, threads)))
        task = blocks.each_piece.bind(
            floats=self.floats.rows(),
            itemsize=self.floats.itemsize,
            axes=_axes(self.layout),
            tiling=blocks.Tiling(self.members, columns, self.block, self.chunk, down, across, self.height, self.width),
            pieces=pieces,
            ranges=kept,
            ranges_bytes=kept.nbytes // count if kept else 0,
            measure=measure,
            solve=solve,
            convert=convert,
        )
        self.plan.phase(task, pieces.tasks, threads)


def quantize(plan: Plan, x: Operand, q: Quantized, rule: ranges.Rule | None) -> Main | None:
    """Add phases that fill `q`'s parameters by the rule, if there is one, and its codes, if it has any.

    What is filled must have contiguous rows. Returns the main kernel.
    """
    if not x.size:
        return None
    q, x = _merged(_in_rows(plan, q), elementwise.contiguous(plan, x.view(x.shape or (1,))))
    walk = _Walk(plan, q, x, 2 if q.codes and rule else 1)
    how = _conversion(plan, q, x.dtype, encoding=True)
    if rule is None:
        walk.phase(convert=(main := _converter(q, how)))
        return _main(main, how.half)
    convert = _converter(q, how) if q.codes else None
    compute, pitch = ranges.range_type(x.dtype), round_up(walk.chunk, NARROW)
    measure = ranges.measure.bind(block=walk.block, pitch=pitch, source=x.dtype, each=walk.block == 1)
    solve = ranges.solve.bind(
        compute=compute,
        rule=rule,
        parts=walk.parts,
        pitch=pitch,
        scale=q.scale.rows(),
        zero_point=q.zero_point and q.zero_point.rows(),
    )
    if walk.parts == 1:
        walk.phase(measure=measure, solve=solve, convert=convert)
    else:
        kept = plan.temporary((walk.tiles, walk.parts, 2, pitch), compute)
        walk.phase(measure=measure, kept=kept)
        walk.phase(solve=solve, kept=kept, whole_tiles=True)
        if convert:
            walk.phase(convert=convert)
    return _main(convert, how.half) if convert else _main(measure, half=False)


def is_turned(q: Quantized) -> bool:
    """Whether rows cannot be decoded as they are, because pairs or the group index run along another axis."""
    return q.layout.axis < len(q.layout.shape) - 1 and (per_element(q.layout.code) > 1 or q.group_index is not None)


def dequantize(plan: Plan, q: Quantized, out: Operand) -> Main | None:
    """Add phases that store `q`'s values in `out`, whose rows are contiguous. Returns the main kernel."""
    if not out.size:
        return None
    if is_turned(q):
        axes = list(range(out.ndim))
        axes[q.layout.axis], axes[-1] = axes[-1], axes[q.layout.axis]
        values = plan.temporary([out.shape[axis] for axis in axes], out.dtype)
        main = dequantize(plan, q.transpose(*axes), values)
        elementwise.apply(plan, values.transpose(*axes), out, "float64" if out.dtype == "float64" else "float32")
        return main
    if q.layout.code in KINDS:
        return _main(gguf_rows.dequantize(plan, q.layout.code, q.codes, out), half=False)
    q, out = _merged(_in_rows(plan, q), out.view(out.shape or (1,)))
    how = _conversion(plan, q, out.dtype, encoding=False)
    convert = _converter(q, how)
    _Walk(plan, q, out, 1).phase(convert=convert)
    return _main(convert, how.half)


def dequantized(plan: Plan, q: Quantized, dtype: str) -> Operand:
    """`q`'s values in this float type, C-ordered in the workspace."""
    out = plan.temporary(q.layout.shape, dtype)
    dequantize(plan, q, out)
    return out


def coded_rows(plan: Plan, q: Quantized, dtype: str) -> blocks.CodedRows:
    """`q` for a kernel that decodes it to this type. A transposed array is first copied whole, by phases added here."""
    if is_turned(q):  # its values stand in as codes with no parameters
        q = Quantized(q.layout._replace(code=dtype), dequantized(plan, q, dtype), None)
    q = _in_rows(plan, q)
    layout = q.layout._replace(block=tuple(max(size, 1) for size in q.layout.block))
    convert: Any = _converter(q, _conversion(plan, q, dtype, encoding=False))
    return blocks.CodedRows(_axes(layout), layout.shape[-1], layout.block[-1], convert)


def row_decoder(plan: Plan, q: Quantized, dtype: str) -> Bound:
    """The `DecodeRow` of `coded_rows`."""
    if q.layout.code in KINDS and not is_turned(q):
        return gguf_rows.decoder(plan, q.layout.code, q.codes, dtype)
    return blocks.one_row.bind(source=coded_rows(plan, q, dtype))
