"""Planning the steps that operators share: an epilogue, a pass of one over an array, a conversion, a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...kernels import epilogue as kernels
from ...kernels.data import copying
from ...kernels.grids import Grid
from ...kernels.lang import Bound
from ...kernels.post_ops import Step
from ...kernels.simd import ceil_div, round_up
from ..program.operands import Operand
from ..program.plans import Plan

_TASK_ELEMENTS = 1 << 14  # about 3 us of copying: long enough to hide the cost of taking a task
_TURNED_SIDE = 256  # of a transposed block: runs long enough to stream on both sides, and the whole still in L2
_NANOSECONDS_PER_ELEMENT = 0.1  # of a copy in L2; each step of a chain is taken to cost as much again


class Chain(NamedTuple):
    """Post-ops, with their operands in order and broadcast to the result."""

    steps: tuple[Step, ...] = ()
    operands: tuple[Operand, ...] = ()

    def then(self, other: Chain) -> Chain:
        return Chain(self.steps + other.steps, self.operands + other.operands)


NO_STEPS = Chain()


def _varies(operand: Operand) -> bool:
    return operand.ndim > 0 and operand.strides[-1] != 0


def _unbroadcast(operand: Operand) -> Operand:
    return replace(
        operand, shape=tuple(n if s else min(n, 1) for n, s in zip(operand.shape, operand.strides, strict=True))
    )


def epilogue(plan: Plan, source: str, compute: str, out: Operand, chain: Chain = NO_STEPS) -> Bound:
    """A `Finish` closure. Its rows count through all but `out`'s last axis."""
    assert out.is_contiguous(-1) and all(operand.shape == out.shape for operand in chain.operands)
    operands = [
        contiguous(plan, _unbroadcast(o)).broadcast_to(o.shape, "") if _varies(o) and not o.is_contiguous(-1) else o
        for o in chain.operands
    ]
    addends = [kernels.Addend(o.rows(), o.runs(-1)[-1][1], _varies(o)) for o in operands]
    run = math.gcd(*(runs[-1][0] for o in (out, *operands) if len(runs := o.runs(-1)) > 1))
    return kernels.epilogue.bind(
        out=out.rows(),
        step=out.runs(-1)[-1][1],
        run=run,
        operands=addends,
        source=source,
        compute=compute,
        steps=chain.steps,
    )


def apply(plan: Plan, x: Operand, out: Operand, compute: str, chain: Chain = NO_STEPS) -> Bound:
    """Add a phase that stores the chain of `x` in `out`. Returns the epilogue."""
    arrays = [contiguous(plan, x), out, *chain.operands]
    for axis in range(max(x.ndim, 1)):  # the longest rows that every array allows
        shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
        merged = [array.reshape(shape) for array in arrays]
        if all(m and (m.is_contiguous(-1) or (i > 1 and not _varies(m))) for i, m in enumerate(merged)):
            arrays = [m for m in merged if m]
            break
    x, out, *operands = arrays
    finish = epilogue(plan, x.dtype, compute, out, Chain(chain.steps, tuple(operands)))
    if x.size:
        rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
        threads = plan.threads_for(x.size * _NANOSECONDS_PER_ELEMENT * (1 + len(chain.steps)))
        share = min(ceil_div(x.size, threads), max(_TASK_ELEMENTS, x.size // (16 * threads)))
        width = min(columns, round_up(share, 64))
        grid = Grid(rows, columns, ceil_div(share, width), width)
        task = kernels.each_block.bind(source=x.rows(), itemsize=x.itemsize, grid=grid, finish=finish)
        plan.phase(task, grid.tasks, threads)
    return finish


def copy_into(plan: Plan, x: Operand, out: Operand, padding: int = 0) -> Bound:
    """Add a phase that copies to a C-ordered array, which is not empty, with `padding` zeros after each row."""
    source = x.view((1,) * (2 - x.ndim) + x.shape)
    *stack, rows, columns = source.shape
    transposing = rows > 1 and source.step(-2) == 1 and source.step(-1) != 1
    width = round_up(min(max(columns, 1), _TURNED_SIDE if transposing else _TASK_ELEMENTS), 64)
    height = round_up(ceil_div(_TASK_ELEMENTS, min(width, columns + padding)), _TURNED_SIDE if transposing else 1)
    grid = Grid(rows, max(columns, 1), height, width)
    task = copying.copy.bind(
        source=source.rows(-2),
        down=source.step(-2),
        across=source.step(-1),
        out=out,
        grid=grid,
        columns=columns,
        padding=padding,
        word=f"int{8 * x.itemsize}",
        transposing=transposing,
    )
    plan.phase(task, math.prod(stack) * grid.tasks, plan.threads_for(3 * out.size * _NANOSECONDS_PER_ELEMENT))
    return task


def copied(plan: Plan, x: Operand, padding: int = 0) -> Operand:
    """A C-ordered copy in the workspace, with `padding` zeros after each row."""
    columns = x.shape[-1] if x.ndim else 1
    out = plan.temporary((*x.shape[:-1], columns + padding), x.dtype)
    if out.size:
        copy_into(plan, x, out, padding)
    return out.sliced(-1, 0, columns)


def contiguous(plan: Plan, x: Operand, first_axis: int = -1) -> Operand:
    """`x` itself if it is contiguous from this axis on, else a copy."""
    return x if x.is_contiguous(first_axis) else copied(plan, x)


def reshaped(plan: Plan, x: Operand, shape: Sequence[int]) -> Operand:
    return x.reshape(shape) or copied(plan, x).view(shape)


def converted(plan: Plan, x: Operand, dtype: str, chain: Chain = NO_STEPS) -> Operand:
    """`x` in this float type with contiguous rows; a C-ordered copy unless it is so already."""
    if x.dtype == dtype and not chain.steps:
        return contiguous(plan, x)
    out = plan.temporary(x.shape, dtype)
    apply(plan, x, out, "float64" if "float64" in (x.dtype, dtype) else "float32", chain)
    return out
