"""Planning a formula's loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...kernels import runtime, simd
from ...kernels.formulas.expression import REDUCTIONS, Formula, Term
from ...kernels.formulas.folds import FloatSum
from ...kernels.formulas.loops import Cuts, Room, formula_loops
from ...kernels.formulas.places import Axes
from ...kernels.formulas.schedule import Access, Schedule, needed, schedule_of
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import copy_into

_TASK_ELEMENTS = 1 << 14  # a few microseconds: long enough to hide the cost of taking a task
_STRIP_ELEMENTS = 1 << 11  # with its result and a kept term, a strip stays in L1 from one pass to the next
_COLUMN_ELEMENTS = 1 << 16  # the same for L2, as columns need wider strips
_WIDEST = 1024  # rows of a strip; across them, a page of each operand at a time
_TILE = 64  # the side of a block in which a gathered operand's cache lines are used whole
_TURNS = 16  # additions in a chain, as in NumPy's pairwise sums
_STREAMS = 8  # runs across the rows read this many places at once, which prefetchers and L1's ways can follow
_SHORT_ROW, _MANY_ROWS = 8, 512  # such rows cost less to gather than to fold one by one
_TASKS = 64  # long rows are cut until there are this many; not by the threads, on which bits must not depend
_NANOSECONDS_PER_INSTRUCTION, _NANOSECONDS_PER_ROW = 0.03, 2  # for each element; only to choose the threads


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, in bytes


def evaluate(
    plan: Plan, formula: Formula, shape: tuple[int, ...], reduced: tuple[int, ...], *operands: Operand
) -> None:
    """The operands are the formula's inputs, broadcast to `shape`, and then its outputs, all with any strides.

    An output has that shape too, but for one that is the same all along the `reduced` axes, where its size is 1.
    An output may be an input, element for element; otherwise none overlaps another operand.
    """
    if not any(math.prod(output.shape) for output in operands[formula.inputs :]):
        return
    if formula.is_copy:
        source, out = map(_as_words, operands)
        if _turn(plan, source, out):
            return
        formula, shape, operands = Formula((Term("input", out.dtype),), (0,)), out.shape, (source, out)
    kept, folded, across = _arranged(formula, shape, reduced, operands)
    accesses = _accesses(formula, kept, folded, across, reduced, operands)
    _add_phases(plan, schedule_of(formula, accesses, across), kept, folded, operands)


def _as_words(x: Operand) -> Operand:
    """So that all types of one width share a copy's code."""
    size = np.dtype(x.dtype).itemsize
    word = math.gcd(size, 8)
    return replace(x, dtype=f"int{8 * word}", shape=(*x.shape, size // word), strides=(*x.strides, word))


def _turn(plan: Plan, source: Operand, out: Operand) -> bool:
    """Plan a copy by tiles, if it transposes the last two axes of a dense result."""
    axes = sorted(_merged(_axes(out.shape, range(out.ndim), (source, out))), key=lambda axis: -axis.strides[1])
    sizes = tuple(axis.size for axis in axes)
    source, out = (
        replace(x, shape=sizes, strides=tuple(axis.strides[n] for axis in axes)) for n, x in enumerate((source, out))
    )
    turns = len(axes) > 1 and out.is_contiguous() and source.step(-2) == 1 and source.step(-1) not in (0, 1)
    if turns:
        plan.describe(copy_into(plan, source, out), "a copy that transposes")
    return turns


def _axes(shape: Sequence[int], which: Any, operands: Sequence[Operand]) -> list[_Axis]:
    return [
        _Axis(shape[axis], tuple(0 if x.shape[axis] == 1 else x.strides[axis] for x in operands))
        for axis in which
        if shape[axis] != 1
    ]


def _merged(axes: list[_Axis], in_order: bool = False) -> list[_Axis]:
    """With any two that are evenly spaced in all the operands made one."""
    for i, j in itertools.permutations(range(len(axes)), 2):
        outer, inner = axes[i], axes[j]
        if (j == i + 1 or not in_order) and outer.strides == tuple(inner.size * s for s in inner.strides):
            both = _Axis(outer.size * inner.size, inner.strides)
            return _merged([both if n == j else axis for n, axis in enumerate(axes) if n != i], in_order)
    return axes


def _arranged(
    formula: Formula, shape: Sequence[int], reduced: Sequence[int], operands: Sequence[Operand]
) -> tuple[list[_Axis], list[_Axis], bool]:
    """The kept and the reduced axes, each with the innermost last, and whether vectors lie across the rows.

    Where nothing is reduced, the rows are the axis that suits vectors best.
    """
    in_order = any(term.op in ("argmax", "argmin") for term in formula.terms)  # they count in C's order
    kept = _merged(_axes(shape, (axis for axis in range(len(shape)) if axis not in reduced), operands))
    folded = _merged(_axes(shape, sorted(reduced), operands), in_order)
    itemsizes, inputs = [x.itemsize for x in operands], formula.inputs

    def gathers(axis: _Axis, among: Sequence[int] = range(len(operands))) -> int:
        return sum(1 + (n >= inputs) for n in among if axis.strides[n] not in (0, itemsizes[n]))

    def sort(axes: list[_Axis], among: Sequence[int] = range(len(operands))) -> None:
        axes.sort(key=lambda axis: (-gathers(axis, among), -sum(map(abs, axis.strides))))

    none = _Axis(1, (0,) * len(operands))
    sort(kept)
    if not any(term.op in REDUCTIONS for term in formula.terms) and not reduced:
        folded, kept = kept[-1:], kept[:-1]
        gathered = [n for n in range(len(operands)) if folded and gathers(folded[0], [n])]
        kept.sort(key=lambda axis: (-gathers(axis, gathered), -sum(map(abs, axis.strides))))
        return kept or [none], folded or [none], False
    if any(axis.size == 0 for axis in folded):
        return kept or [none], [none._replace(size=0)], False
    if not in_order:
        sort(folded)
    if not kept or not folded:
        return kept or [none], folded or [none], False
    full = [n for n in range(len(operands)) if any(axis.strides[n] for axis in folded)]
    sort(kept, full)
    across = gathers(kept[-1], full) < gathers(folded[-1], full)
    if not across and folded[-1].size < _SHORT_ROW and math.prod(axis.size for axis in kept) >= _MANY_ROWS:
        kept.sort(key=lambda axis: (min(axis.size, _TILE), -gathers(axis)))
        across = True
    return kept, folded, across


def _accesses(
    formula: Formula,
    kept: list[_Axis],
    folded: list[_Axis],
    across: bool,
    reduced: Sequence[int],
    operands: Sequence[Operand],
) -> tuple[Access, ...]:
    full = [any(axis.strides[n] for axis in folded) for n in range(len(operands))]
    if not folded[-1].size:  # strides say nothing, and only what the outputs of whole rows need is there to be read
        full = [not x.size for x in operands]
        used = needed(formula, (t for n, t in enumerate(formula.outputs, formula.inputs) if not full[n]))
        full[: formula.inputs] = [t not in used for t, term in enumerate(formula.terms) if term.op == "input"]
        return tuple(Access(varies, 1 if varies else None) for varies in full)
    steps = [
        {0: 0, x.itemsize: 1}.get(s) for x, s in zip(operands, (kept if across else folded)[-1].strides, strict=True)
    ]
    return tuple(Access(varies, step if varies or across else None) for varies, step in zip(full, steps, strict=True))


def _record(axes: list[_Axis]) -> Axes:
    *outer, inner = axes
    table: Any = [word for axis in (inner, *reversed(outer or [inner])) for word in (axis.size, *axis.strides)]
    return Axes(inner.size, math.prod(axis.size for axis in outer), max(len(outer), 1), table)


def _cuts(plan: Plan, schedule: Schedule, kept: Axes, reduced: Axes) -> Cuts:
    length = max(reduced.outer * reduced.length, 1)
    gathers = any(access.full and access.step is None for access in schedule.accesses)
    if schedule.across:
        run = _TURNS if reduced.length <= _TURNS else _STREAMS
        width = (
            _WIDEST if len(schedule.passes) == 1 else min(round_up(ceil_div(_COLUMN_ELEMENTS, length), 256), _WIDEST)
        )
        width = min(width, round_up(ceil_div(_STRIP_ELEMENTS, length), _TILE)) if gathers else width
    else:
        run = _TILE * 4 if gathers and kept.length > 1 else _TASK_ELEMENTS
        for step in schedule.passes:
            if any(isinstance(schedule.folds[t], FloatSum) for t in step.reductions):
                run = min(run, _TURNS * schedule.lanes(plan.target, step.terms) * schedule.registers(step))
        width = _TILE if gathers and not schedule.kept else min(ceil_div(_STRIP_ELEMENTS, length), _WIDEST)
    width = min(width, kept.length)
    strips, runs = kept.outer * ceil_div(kept.length, width), max(reduced.outer * ceil_div(reduced.length, run), 1)
    parts = min(ceil_div(_TASKS, strips), max(width * length // _TASK_ELEMENTS, 1))
    if schedule.folds:  # each part's state is merged, by every part of each later pass
        parts = 1 if strips >= _TASKS // 4 else min(parts, max(math.isqrt(length) // 4, 1))
    share = ceil_div(runs, parts)
    batch = 1 if share < runs else max(_TASK_ELEMENTS // (width * length), strips // (4 * _TASKS), 1)
    return Cuts(width, strips, batch, run, runs, share, ceil_div(runs, share))


def _add_phases(
    plan: Plan, schedule: Schedule, kept_axes: list[_Axis], folded: list[_Axis], operands: Sequence[Operand]
) -> None:
    kept, reduced, passes = _record(kept_axes), _record(folded), len(schedule.passes)
    cuts = _cuts(plan, schedule, kept, reduced)
    pitch = 8 * round_up(cuts.width, 16) + simd.CACHE_LINE * (1 + 7 * schedule.across)  # a vector may pass the end
    kept_start, kept_length = (
        cuts.parts * len(schedule.states) * pitch,
        round_up(reduced.length, plan.target.vector_bytes),
    )
    widest = max((simd.itemsize(schedule.formula.terms[t].dtype) for t in schedule.kept), default=0)
    kept_pitch = cuts.width * reduced.outer * kept_length * widest
    nbytes = kept_start + len(schedule.kept) * kept_pitch
    assert len(schedule.table) * pitch <= runtime.SCRATCH_BYTES
    phased = cuts.parts > 1 and bool(schedule.folds or schedule.row_outputs)
    lasts = phased or nbytes + len(schedule.table) * pitch > runtime.SCRATCH_BYTES
    lasting: Any = plan.temporary((cuts.strips * nbytes,), "uint8") if lasts else None
    room = Room(lasting, nbytes, pitch, kept_start, kept_pitch, kept_length)

    rows = kept.outer * kept.length
    elements = rows * reduced.outer * reduced.length
    instructions = schedule.cost + sum(x.itemsize for x in operands if any(x.strides)) / 4 * max(passes, 1)
    nanoseconds = elements * instructions * _NANOSECONDS_PER_INSTRUCTION
    threads = plan.threads_for(nanoseconds + (0 if schedule.across else rows * passes * _NANOSECONDS_PER_ROW))
    stages = [(n, n) for n in range(passes + bool(schedule.row_outputs))] if phased else [(0, passes)]
    for first, last in stages:
        task = formula_loops.bind(
            operands=list(operands),
            kept=kept,
            reduced=reduced,
            cuts=cuts,
            room=room,
            first=first,
            last=last,
            formula=schedule.formula,
            accesses=schedule.accesses,
            across=schedule.across,
        )
        batches = ceil_div(cuts.strips, cuts.batch)
        plan.phase(
            task, batches * (cuts.parts if first < passes else 1), threads if first < passes or batches > 2 else 1
        )
    why = f"vectors lie {'across' if schedule.across else 'along'} the rows"
    plan.describe(task, why, name=f"formula({schedule.formula})")
    plan.flops = elements * sum(term.op != "input" for term in schedule.formula.terms)
