"""Planning gathers, scatters and scans.

A gather's or a scatter's `x` comes with its indexed axes last, after axes that match those of the other array. Its
stride is 0 along those where only the indices tell elements apart. So one form serves `x[i]` and `take_along_axis`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...kernels.data import indexing as kernels
from ...kernels.data import scans
from ...kernels.grids import Grid
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand, broadcast_shapes
from ..program.plans import Plan
from . import transformer
from .elementwise import contiguous

_NANOSECONDS_PER_BYTE = 0.03  # of a contiguous row, in cache
_NANOSECONDS_PER_PICK = 0.5  # of an element that is found on its own
_NANOSECONDS_PER_ROW = 4
_TASKS_PER_THREAD = 4  # enough for the others to make up for a slow thread
_WIDTH_UNIT = 64  # elements, so that threads seldom share a cache line


def _grid(plan: Plan, rows: int, columns: int, nanoseconds: float, whole_rows: bool = False) -> tuple[Grid, int]:
    """And its threads. `nanoseconds` is the cost of one row."""
    threads = plan.threads_for(rows * nanoseconds)
    height = ceil_div(rows, threads * _TASKS_PER_THREAD) if threads > 1 else rows
    width = columns if whole_rows else round_up(ceil_div(columns, ceil_div(threads, rows)), _WIDTH_UNIT)
    return Grid(rows, columns, height, width), threads


def _lines(*operands: Operand) -> tuple[int, list[kernels.Lines]]:
    """Arrays of one shape, with the longest rows that are evenly spaced in all of them, and those rows' length."""
    shape, columns, steps = operands[0].shape, 1, [1] * len(operands)
    end = len(shape)
    while end:
        if shape[end - 1] > 1:
            own = [operand.step(end - 1) for operand in operands]
            if columns > 1 and own != [step * columns for step in steps]:
                break
            columns, steps = columns * shape[end - 1], own if columns == 1 else steps
        end -= 1
    return columns, [kernels.Lines(operand.rows(end), step) for operand, step in zip(operands, steps, strict=True)]


def _as_words(x: Operand) -> Operand:
    """Moving elements takes one kernel for each width."""
    return replace(x, dtype=f"int{8 * x.itemsize}")


def _out_of_range(mode: str, axis: int, size: int, index: int) -> Exception:
    if mode != "bins":
        return IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    if index < 0:
        return ValueError(f"bincount's values must not be negative, got {index}")
    return IndexError(f"bincount got {index}, but inside jit it has only the {size} bins of minlength")


def _located(plan: Plan, mode: str, axes: Sequence[int], x: Operand, ids: Sequence[Operand]) -> tuple[Operand, Operand]:
    """`x` without its indexed axes, and the offsets along them. All indices are checked before any later phase."""
    offsets = plan.temporary(broadcast_shapes(*(each.shape for each in ids)), "int64")
    first = x.ndim - len(ids)
    for n, (axis, each) in enumerate(zip(axes, ids, strict=True) if offsets.size else ()):
        size = x.shape[first + n]
        columns, (lines,) = _lines(each.broadcast_to(offsets.shape, "an index"))
        grid, threads = _grid(plan, offsets.size // columns, columns, columns * _NANOSECONDS_PER_PICK)
        task = kernels.locate.bind(
            ids=lines,
            offsets=offsets,
            grid=grid,
            size=size,
            step=x.step(first + n),
            adding=n > 0,
            fault=plan.fault(partial(_out_of_range, mode, axis, size)),
            mode=mode,
        )
        plan.phase(task, grid.tasks, threads)
    rest = replace(x, shape=x.shape[:first], strides=x.strides[:first])
    return rest, offsets.broadcast_to(rest.shape, "an index")


def _row_cost(columns: int, itemsize: int, whole: bool) -> float:
    return _NANOSECONDS_PER_ROW + columns * (itemsize * _NANOSECONDS_PER_BYTE if whole else _NANOSECONDS_PER_PICK)


def gather(plan: Plan, mode: str, axes: tuple[int, ...], x: Operand, *operands: Operand) -> None:
    """The operands are the indices, and a contiguous result. `axes` are the user's numbers for the indexed ones."""
    *ids, out = operands
    x, offsets = _located(plan, mode, axes, x, ids)
    if out.size:
        columns, (source, places) = _lines(_as_words(x), offsets)
        whole = (source.step, places.step) == (1, 0)
        grid, threads = _grid(plan, out.size // columns, columns, _row_cost(columns, x.itemsize, whole))
        task = kernels.gather.bind(x=source, offsets=places, out=_as_words(out), grid=grid, whole=whole)
        plan.phase(task, grid.tasks, threads)
        plan.describe(task, "an index picks a whole row" if whole else "an index picks scattered elements")


def _can_part(x: Operand) -> bool:
    """Whether elements that lie apart along an axis with a stride can never meet, whatever the indices."""
    return replace(
        x, shape=tuple(n if s else 1 for n, s in zip(x.shape, x.strides, strict=True))
    ).has_distinct_elements()


def scatter(plan: Plan, mode: str, axes: tuple[int, ...], op: str, x: Operand, values: Operand, *ids: Operand) -> None:
    """`op` is the ufunc that combines an element and its value, in the values' type; or empty, to replace it."""
    parted = _can_part(x)
    x, offsets = _located(plan, mode, axes, x, ids)
    if not x.size:
        return
    if not op and x.dtype == values.dtype:
        x, values = _as_words(x), _as_words(values)
    elif x.dtype == values.dtype == "bool":
        x, values = _as_words(x), _as_words(values)
        op = {"add": "maximum", "multiply": "minimum"}.get(op, op)
    # Elements can meet only along axes where x has no stride. Those keep their order, and no task cuts them.
    long = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    apart = [axis for axis in long if x.strides[axis] and parted]
    meeting = [axis for axis in long if axis not in apart]
    outer = [axis for axis in apart if meeting and axis < meeting[-1]]
    inner = apart[len(outer) :]
    order = outer + meeting + inner
    columns, (into, places, source) = _lines(*(each.transpose(*order) for each in (x, offsets, values)))
    together, behind = (math.prod(x.shape[axis] for axis in group) for group in (meeting + inner, inner))
    whole = (into.step, places.step) == (1, 0)
    turns = max(1, together // columns) if meeting else 1
    cost = turns * _row_cost(columns, x.itemsize, whole)
    grid, threads = _grid(plan, x.size // (turns * columns), columns, cost, whole_rows=columns > behind)
    task = kernels.scatter.bind(x=into, offsets=places, values=source, grid=grid, turns=turns, op=op, whole=whole)
    plan.phase(task, grid.tasks, threads)
    plan.describe(task, "an index picks a whole row" if whole else "an index picks scattered elements")


def rope_and_scatter(
    plan: Plan, mode: str, axes: tuple[int, ...], interleaved: bool, dtype: str, into: Operand, *operands: Operand
) -> None:
    """A `scatter` of the rope, of type `dtype`, of the first three operands. An index picks a whole contiguous row."""
    parted, (x, cos, sin, *ids) = _can_part(into), operands
    into, offsets = _located(plan, mode, axes, into, ids)
    apart = [axis for axis in range(into.ndim - 1) if into.strides[axis] and parted]
    meeting = [axis for axis in range(into.ndim - 1) if axis not in apart]
    x, cos, sin, into, offsets = (
        each.transpose(*apart, *meeting, into.ndim - 1) for each in (x, cos, sin, into, offsets)
    )
    compute, together = "float64" if dtype == "float64" else "float32", math.prod(x.shape[len(apart) : -1])
    transformer.rope(plan, x, cos, sin, into, interleaved, compute, offsets, together)


def scan(plan: Plan, op: str, axis: int, x: Operand, out: Operand) -> None:
    """`out` is contiguous, and has the type of `x`."""
    if not x.size:
        return
    if x.dtype == "bool":
        x, out, op = _as_words(x), _as_words(out), {"add": "maximum", "multiply": "minimum"}.get(op, op)
    x, length = contiguous(plan, x, 0), x.shape[axis]
    before, behind = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if behind == 1:
        grid, threads = _grid(plan, before, length, _row_cost(length, x.itemsize, False), whole_rows=True)
        grid = Grid(before, length, round_up(grid.height, scans.CHAINS), length)
        task = scans.along_rows.bind(x=x, out=out, grid=grid, op=op)
    else:
        grid, threads = _grid(plan, before, behind, length * _row_cost(behind, x.itemsize, True))
        task = scans.down_columns.bind(x=x, out=out, grid=grid, length=length, op=op)
    plan.phase(task, grid.tasks, threads)
    plan.describe(task, "the axis goes in order, and the others fill the lanes")
