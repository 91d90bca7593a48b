"""Planning quantization and dequantization, and a quantized array as a plan sees it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

from ...kernels import legacy, simd
from ...kernels.lang import Bound
from ...kernels.quant import blocks, ranges
from ...kernels.quant.codes import FOUR_BIT
from ...kernels.quant.quantization import NARROW, WIDE, RowSpec, convert_row
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise

ARRAYS = 5  # of a quantized array

_PIECE_ELEMENTS = 1 << 12  # 16 KiB of float32, which is still in L1 when it is read again to be encoded
_TASK_ELEMENTS = 1 << 14  # about 3 us: long enough to hide the cost of taking a task
_MIN_TILE_COLUMNS = 2048  # shorter stretches of a row defeat the prefetcher
_MIN_VALUES_PER_RANGE = 64  # with fewer, merging the pieces' ranges costs as much as measuring them
_PIECES_PER_THREAD = 8  # lets the others make up for a thread that is late
_NANOSECONDS_PER_ELEMENT = 0.12


class Layout(NamedTuple):
    """What a quantized array is, apart from its arrays."""

    code: str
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
        paired = self.axis if self.code in FOUR_BIT else None
        return tuple(ceil_div(n, 2) if axis == paired else n for axis, n in enumerate(self.shape))


class Quantized(NamedTuple):
    """A quantized operand. Its parameters all have one shape, at the array's rank; `group_index` is int32 and dense."""

    layout: Layout
    codes: Any  # an Operand, of uint8 pairs if they are four bits wide
    scale: Any  # an Operand of float32, float16 or bfloat16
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
        if inner == last and (q.group_index or (code in FOUR_BIT and shape[inner] % 2)):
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


def _axes(layout: Layout) -> list[int]:
    """The `Axes` table of `kernels/quant/blocks.py`."""
    outermost, *inner = list(zip(layout.shape[:-1], layout.block[:-1], strict=True)) or [(1, 1)]
    return [*outermost, len(inner), *(word for n, block in reversed(inner) for word in (n, block, ceil_div(n, block)))]


def _converter(plan: Plan, q: Quantized, floats: str, encoding: bool) -> Bound:
    code, columns, block = q.layout.code, q.layout.shape[-1], q.layout.block[-1]
    if q.group_index:
        lookup = "index"
    elif block == 1 < columns:
        lookup = "each"
    else:
        lookup = "divide" if code in FOUR_BIT and block % 2 and block < columns else "run"  # a run starts on a byte
    types = tuple(o.dtype if o else None for o in (q.scale, q.zero_point, q.offset))
    half = plan.settings.f16_fma and floats == "float16" and code in ("int8", "uint8") and lookup == "run"
    half = half and q.scale.size == 1 and not q.offset and types[1] != "float32"
    return legacy.Bound(
        convert_row(plan.target, RowSpec(encoding, floats, code, types, lookup, half)),
        codes=q.codes.rows(),
        scale=q.scale and q.scale.rows(),
        zero_point=q.zero_point and q.zero_point.rows(),
        offset=q.offset and q.offset.rows(),
        index=q.group_index,
        block=block,
    )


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
        unit = WIDE if self.block < WIDE else 1 + (q.layout.code in FOUR_BIT and self.block % 2)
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

    def phase(self, kept: Operand | None = None, *, whole_tiles: bool = False, **steps: Bound | None) -> None:
        pieces, threads = (self.tiles, 1) if whole_tiles else (self.tiles * self.parts, self.threads)
        share = max(_TASK_ELEMENTS, self.floats.size // (_PIECES_PER_THREAD * threads))
        batch = min(ceil_div(share, self.height * self.width), ceil_div(pieces, threads))
        task = legacy.Bound(
            blocks.each_piece(self.plan.target),
            floats=self.floats.rows(),
            itemsize=self.floats.itemsize,
            axes=_axes(self.layout),
            members=self.members,
            columns=self.floats.shape[-1],
            block=self.block,
            chunk=self.chunk,
            down=1 if whole_tiles else self.down,
            across=1 if whole_tiles else self.across,
            height=self.height,
            width=self.width,
            pieces=pieces,
            batch=batch,
            ranges=kept,
            ranges_bytes=kept.nbytes // pieces if kept else 0,
            **(dict.fromkeys(("measure", "solve", "convert")) | steps),
        )
        self.plan.phase(task, ceil_div(pieces, batch), threads)


def quantize(plan: Plan, x: Operand, q: Quantized, rule: ranges.Rule | None) -> Bound | None:
    """Add phases that fill `q`'s parameters by the rule, if there is one, and its codes, if it has any.

    What is filled must have contiguous rows. Returns the main kernel.
    """
    if not x.size:
        return None
    q, x = _merged(_in_rows(plan, q), elementwise.contiguous(plan, x.view(x.shape or (1,))))
    walk = _Walk(plan, q, x, bool(q.codes) + bool(rule))
    convert = _converter(plan, q, x.dtype, encoding=True) if q.codes else None
    if rule is None:
        walk.phase(convert=convert)
        return convert
    compute, pitch = ranges.range_type(x.dtype), round_up(walk.chunk, NARROW)
    measure = legacy.Bound(ranges.measure(plan.target, x.dtype, walk.block == 1), block=walk.block, pitch=pitch)
    solve = legacy.Bound(
        ranges.solve(plan.target, compute, rule),
        parts=walk.parts,
        pitch=pitch,
        scale=q.scale.rows(),
        zero_point=q.zero_point and q.zero_point.rows(),
    )
    if walk.parts == 1:
        walk.phase(measure=measure, solve=solve, convert=convert)
    else:
        kept = plan.temporary((walk.tiles, walk.parts, 2, pitch), compute)
        walk.phase(kept, measure=measure)
        walk.phase(kept, whole_tiles=True, solve=solve)
        if convert:
            walk.phase(convert=convert)
    return convert or measure


def is_turned(q: Quantized) -> bool:
    """Whether rows cannot be decoded as they are, because pairs or the group index run along another axis."""
    return q.layout.axis < len(q.layout.shape) - 1 and (q.layout.code in FOUR_BIT or q.group_index is not None)


def dequantize(plan: Plan, q: Quantized, out: Operand) -> Bound | None:
    """Add phases that store `q`'s values in `out`, whose rows are contiguous. Returns the main kernel."""
    if not out.size:
        return None
    if is_turned(q):
        axes = list(range(out.ndim))
        axes[q.layout.axis], axes[-1] = axes[-1], axes[q.layout.axis]
        values = plan.temporary([out.shape[axis] for axis in axes], out.dtype)
        convert = dequantize(plan, q.transpose(*axes), values)
        elementwise.apply(plan, values.transpose(*axes), out, "float64" if out.dtype == "float64" else "float32")
        return convert
    q, out = _merged(_in_rows(plan, q), out.view(out.shape or (1,)))
    convert = _converter(plan, q, out.dtype, encoding=False)
    _Walk(plan, q, out, 1).phase(convert=convert)
    return convert


def dequantized(plan: Plan, q: Quantized, dtype: str) -> Operand:
    """`q`'s values in this float type, C-ordered in the workspace."""
    out = plan.temporary(q.layout.shape, dtype)
    dequantize(plan, q, out)
    return out


def row_decoder(plan: Plan, q: Quantized, dtype: str) -> Bound:
    """The closure `decode(row, out)`: a row's values in this float type. Rows count through all but the last axis.

    A transposed array is first copied whole, by phases added here.
    """
    if is_turned(q):  # its values stand in as codes with no parameters
        q = Quantized(q.layout._replace(code=dtype), dequantized(plan, q, dtype), None)
    q = _in_rows(plan, q)
    layout = q.layout._replace(block=tuple(max(size, 1) for size in q.layout.block))
    convert = _converter(plan, q, dtype, encoding=False)
    return legacy.Bound(blocks.one_row(plan.target), axes=_axes(layout), columns=layout.shape[-1], convert=convert)
