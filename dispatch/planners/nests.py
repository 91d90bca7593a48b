"""Choosing the order of a formula's loops, and the axis of its vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...kernels.formulas.expression import REDUCTIONS, Formula
from ...kernels.formulas.schedule import STEPS
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import copied

_SHORT_ROW, _MANY_ROWS = 8, 2048  # such rows cost less to gather than to fold one by one
_LONG_ROW = 256  # elements that hide the cost of starting a row


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, in bytes


class Nest(NamedTuple):
    """Both lists end with their innermost axis. Where nothing is reduced, rows are the axis that suits vectors best."""

    operands: Sequence[Operand]
    kept: list[Axis]
    folded: list[Axis]
    across: bool = False  # whether vectors lie across the rows

    @property
    def vector(self) -> Axis:
        return (self.kept if self.across else self.folded)[-1]

    @property
    def is_short(self) -> bool:
        """Whether it has many rows, and too short to fill a vector."""
        return self.folded[-1].size < _SHORT_ROW and math.prod(axis.size for axis in self.kept) >= _MANY_ROWS


def axes_of(shape: Sequence[int], which: Iterable[int], operands: Sequence[Operand]) -> list[Axis]:
    return [
        Axis(shape[axis], tuple(0 if x.shape[axis] == 1 else x.strides[axis] for x in operands))
        for axis in which
        if shape[axis] != 1
    ]


def merged(axes: list[Axis], in_order: bool = False) -> list[Axis]:
    """With any two that are evenly spaced in all the operands made one."""
    for i, j in itertools.permutations(range(len(axes)), 2):
        outer, inner = axes[i], axes[j]
        if (j == i + 1 or not in_order) and outer.strides == tuple(inner.size * s for s in inner.strides):
            both = Axis(outer.size * inner.size, inner.strides)
            return merged([both if n == j else axis for n, axis in enumerate(axes) if n != i], in_order)
    return axes


def arranged(
    plan: Plan, formula: Formula, shape: Sequence[int], reduced: Sequence[int], operands: Sequence[Operand]
) -> Nest:
    """It may add phases that copy inputs into a better layout."""
    ops, inputs, everyone = {term.op for term in formula.terms}, formula.inputs, range(len(operands))
    in_order = bool(ops & {"argmax", "argmin"})  # they count in C's order
    kept = merged(axes_of(shape, (axis for axis in range(len(shape)) if axis not in reduced), operands))
    folded = merged(axes_of(shape, sorted(reduced), operands), in_order)
    none, itemsizes = Axis(1, (0,) * len(operands)), [x.itemsize for x in operands]

    def gathers(axis: Axis, among: Sequence[int] = everyone) -> int:
        return sum(1 + (n >= inputs) for n in among if axis.strides[n] not in (0, itemsizes[n]))

    def ordered(axes: list[Axis], among: Sequence[int] = everyone) -> list[Axis]:
        return sorted(axes, key=lambda axis: (-gathers(axis, among), -sum(map(abs, axis.strides)))) or [none]

    if not reduced and ops.isdisjoint(REDUCTIONS):
        *kept, row = ordered(kept)
        nest = Nest(operands, ordered(kept, [n for n in everyone if gathers(row, [n])]), [row])
        nest = _lengthened(plan, nest) if nest.is_short else nest
    elif any(axis.size == 0 for axis in folded):
        return Nest(operands, ordered(kept), [none._replace(size=0)])
    else:
        full = [n for n in everyone if any(axis.strides[n] for axis in folded)]
        nest = Nest(operands, ordered(kept, full), folded if in_order and folded else ordered(folded))
        nest = nest._replace(across=bool(kept) and gathers(nest.kept[-1], full) < gathers(nest.folded[-1], full))
    if nest.is_short and not nest.across:
        kept = sorted(nest.kept, key=lambda axis: (min(axis.size, _LONG_ROW), -gathers(axis)))
        nest = nest._replace(kept=kept, across=True)
    for n in range(0 if formula.is_copy else inputs):
        nest = _turned(plan, nest, n)
    return nest


def _with_copy(plan: Plan, nest: Nest, n: int, order: list[int]) -> Nest:
    """With one input replaced by a dense copy, which has these of the kept and then the folded axes."""
    axes, x = [*nest.kept, *nest.folded], nest.operands[n]
    shape, strides = tuple(axes[a].size for a in order), tuple(axes[a].strides[n] for a in order)
    x = copied(plan, replace(x, shape=shape, strides=strides))
    for a, stride in zip(order, x.strides, strict=True):
        axes[a] = Axis(axes[a].size, (*axes[a].strides[:n], stride, *axes[a].strides[n + 1 :]))
    operands = [*nest.operands[:n], x, *nest.operands[n + 1 :]]
    return Nest(operands, axes[: len(nest.kept)], axes[len(nest.kept) :], nest.across)


def _turned(plan: Plan, nest: Nest, n: int) -> Nest:
    """Turning an input by tiles beats gathering it, if it is transposed or is read more than once."""
    axes, itemsize = [*nest.kept, *nest.folded], nest.operands[n].itemsize
    vector = len(nest.kept) - 1 if nest.across else len(axes) - 1
    if axes[vector].strides[n] / itemsize in ((0, 1) if nest.is_short else STEPS):
        return nest
    others = [a for a, axis in enumerate(axes) if axis.strides[n] and a != vector]
    others.sort(key=lambda a: -abs(axes[a].strides[n]))
    is_transposed = others and axes[others[-1]].strides[n] == itemsize and not nest.is_short
    is_repeated = any(axis.size > 1 and not axis.strides[n] for axis in nest.kept)
    return _with_copy(plan, nest, n, [*others, vector]) if is_transposed or is_repeated else nest


def _lengthened(plan: Plan, nest: Nest) -> Nest:
    """Several short rows as one, by repeating the inputs that are the same in each, such as a pixel's three gains."""
    (*outer, down), (row,) = nest.kept, nest.folded
    repeated = [n for n, (a, b) in enumerate(zip(down.strides, row.strides, strict=True)) if a != b * row.size]
    count = max(n for n in range(1, _LONG_ROW) if down.size % n == 0)
    if count < _SHORT_ROW or down.size < _LONG_ROW or any(down.strides[n] for n in repeated):
        return nest
    kept = [*outer, Axis(down.size // count, tuple(count * stride for stride in down.strides))]
    nest = Nest(nest.operands, kept, [Axis(count, down.strides), row])
    for n in repeated:
        own = [a for a, axis in enumerate(kept) if axis.strides[n]]
        nest = _with_copy(plan, nest, n, [*own, len(kept), len(kept) + 1])
    return nest._replace(folded=merged(nest.folded))
