"""Planning a formula's loops."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels import runtime, simd
from ...kernels.formulas.expression import Formula, Term
from ...kernels.formulas.folds import FloatSum
from ...kernels.formulas.loops import Cuts, Room, formula_loops
from ...kernels.formulas.places import Axes
from ...kernels.formulas.schedule import STEPS, Access, Schedule, needed, schedule_of
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import copy_into
from .nests import Axis, Nest, arranged, axes_of, merged

_TASK_ELEMENTS = 1 << 14  # a few microseconds: long enough to hide the cost of taking a task
_STRIP_ELEMENTS = 1 << 11  # with its result and a kept term, a strip stays in L1 from one pass to the next
_COLUMN_ELEMENTS = 1 << 16  # the same for L2, as columns need wider strips
_WIDEST = 1024  # rows of a strip; across them, a page of each operand at a time
_TILE = 64  # the side of a block in which a gathered operand's cache lines are used whole
_TURNS = 16  # additions in a chain, as in NumPy's pairwise sums
_STREAMS = 8  # runs across the rows read this many places at once, which prefetchers and L1's ways can follow
_TASKS = 64  # long rows are cut until there are this many; not by the threads, on which bits must not depend
_NANOSECONDS_PER_INSTRUCTION, _NANOSECONDS_PER_ROW = 0.03, 2  # for each element; only to choose the threads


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
    nest = arranged(plan, formula, shape, reduced, operands)
    _add_phases(plan, schedule_of(formula, _accesses(formula, nest), nest.across), nest)


def _as_words(x: Operand) -> Operand:
    """So that all types of one width share a copy's code."""
    size = np.dtype(x.dtype).itemsize
    word = math.gcd(size, 8)
    return replace(x, dtype=f"int{8 * word}", shape=(*x.shape, size // word), strides=(*x.strides, word))


def _turn(plan: Plan, source: Operand, out: Operand) -> bool:
    """Plan a copy by tiles, if it transposes the last two axes of a dense result."""
    axes = sorted(merged(axes_of(out.shape, range(out.ndim), (source, out))), key=lambda axis: -axis.strides[1])
    sizes = tuple(axis.size for axis in axes)
    source, out = (
        replace(x, shape=sizes, strides=tuple(axis.strides[n] for axis in axes)) for n, x in enumerate((source, out))
    )
    turns = len(axes) > 1 and out.is_contiguous() and source.step(-2) == 1 and source.step(-1) not in (0, 1)
    if turns:
        plan.describe(copy_into(plan, source, out), "a copy that transposes")
    return turns


def _accesses(formula: Formula, nest: Nest) -> tuple[Access, ...]:
    operands = nest.operands
    if not nest.folded[-1].size:  # strides say nothing, and only what outputs of whole rows need is there to be read
        full = [not x.size for x in operands]
        used = needed(formula, (t for n, t in enumerate(formula.outputs, formula.inputs) if not full[n]))
        full[: formula.inputs] = [t not in used for t, term in enumerate(formula.terms) if term.op == "input"]
        return tuple(Access(varies, 1 if varies else None) for varies in full)
    accesses = []
    for n, x in enumerate(operands):
        varies, step = any(axis.strides[n] for axis in nest.folded), nest.vector.strides[n] / x.itemsize
        known = (varies or nest.across) and step in (STEPS if n < formula.inputs and not nest.is_short else (0, 1))
        accesses.append(Access(varies, int(step) if known else None))
    return tuple(accesses)


def _record(axes: list[Axis]) -> Axes:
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


def _room(plan: Plan, schedule: Schedule, reduced: Axes, cuts: Cuts, phased: bool) -> Room:
    lanes = plan.target.vector_bytes  # the most of a vector that may pass an end
    pitch = 8 * round_up(cuts.width, lanes) + simd.CACHE_LINE
    lines, length = (reduced.length, cuts.width) if schedule.across else (cuts.width, reduced.length)
    length = round_up(length, max((schedule.lanes(plan.target, step.terms) for step in schedule.passes), default=1))
    widest = max((simd.itemsize(schedule.formula.terms[t].dtype) for t in schedule.kept), default=0)
    start, kept_pitch = cuts.parts * len(schedule.states) * pitch, reduced.outer * lines * length * widest
    nbytes, free = start + len(schedule.kept) * kept_pitch, runtime.SCRATCH_BYTES - len(schedule.table) * pitch
    assert free >= 0
    lasting: Any = plan.temporary((cuts.strips * nbytes,), "uint8") if phased or nbytes > free else None
    return Room(lasting, nbytes, pitch, start, kept_pitch, length)


def _add_phases(plan: Plan, schedule: Schedule, nest: Nest) -> None:
    kept, reduced, operands, passes = _record(nest.kept), _record(nest.folded), nest.operands, len(schedule.passes)
    cuts = _cuts(plan, schedule, kept, reduced)
    phased = cuts.parts > 1 and bool(schedule.folds or schedule.row_outputs)
    room = _room(plan, schedule, reduced, cuts, phased)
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
