"""Planning softmax and rotary embedding."""

from __future__ import annotations

import math

from ...kernels.addresses import Rows
from ...kernels.formulas.expression import Formula, Term
from ...kernels.rows import rope as rope_kernels
from ...kernels.rows import softmax as softmax_kernels
from ...kernels.simd import ceil_div
from ..program.operands import Operand
from ..program.plans import Plan
from . import formulas
from .elementwise import contiguous, reshaped
from .rowwise import each_row

# Nanoseconds on data in L2.
_PER_ROW, _PER_EXPONENTIAL, _PER_ROTATED = 20, 0.5, 0.15


def contiguous_from(shape: tuple[int, ...], axis: int) -> int:
    """The first of the axes in which `softmax` needs `out` to be contiguous."""
    return axis if math.prod(shape[axis + 1 :]) == 1 else axis + 1


def softmax(plan: Plan, x: Operand, out: Operand, axis: int, log: bool, compute: str) -> None:
    if not x.size:
        return
    size, columns = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if columns == 1:
        task = each_row(
            plan,
            softmax_kernels.row_softmax,
            x.size // size,
            _PER_ROW + size * _PER_EXPONENTIAL,
            x=contiguous(plan, x, axis).rows(axis),
            out=out.rows(axis),
            size=size,
            compute=compute,
            log=log,
        )
        plan.describe(task, "a row's maximum, its exponentials, then their scaling")
        return
    x = contiguous(plan, reshaped(plan, x, (*x.shape[: axis + 1], columns)))
    width = softmax_kernels.strip_width(compute)
    task = each_row(
        plan,
        softmax_kernels.column_softmax,
        math.prod(x.shape[:axis]) * ceil_div(columns, width),
        _PER_ROW + size * width * _PER_EXPONENTIAL,
        x=softmax_kernels.Matrices(x.rows(axis), x.step(axis)),
        out=softmax_kernels.Matrices(out.rows(axis), out.step(axis)),
        size=size,
        columns=columns,
        compute=compute,
        log=log,
    )
    plan.describe(task, "the axis is not the last, so vectors run across it, in strips", (width,))


def joint_softmax(plan: Plan, x: Operand, out: Operand, axes: list[int], log: bool, compute: str) -> None:
    """Over these axes together, which are in order. `out` is contiguous."""
    first = axes[0] if axes else x.ndim
    if axes == list(range(first, first + len(axes))):
        stop = first + len(axes)
        shape = (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])
        softmax(plan, reshaped(plan, x, shape), out.view(shape), first, log, compute)
        return
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    x, out = x.transpose(*order), out.transpose(*order)
    moved = plan.temporary(out.shape, out.dtype)
    joint_softmax(plan, x, moved, list(range(x.ndim - len(axes), x.ndim)), log, compute)
    formulas.evaluate(plan, Formula((Term("input", out.dtype),), (0,)), out.shape, (), moved, out)


def rope(
    plan: Plan,
    x: Operand,
    cos: Operand,
    sin: Operand,
    out: Operand,
    interleaved: bool,
    compute: str,
    offsets: Operand | None = None,
    together: int = 1,
) -> None:
    """`cos` and `sin` are known to broadcast to the pairs of `x`.

    `offsets` moves each row of `out` by that many elements. Runs of `together` rows may then meet, and go in order.
    """
    if not x.size:
        return
    pairs = x.shape[-1] // 2

    def angle_rows(angles: Operand) -> Rows:
        whole_rows = contiguous(plan, angles.broadcast_to((*angles.shape[:-1], pairs), ""))
        return whole_rows.broadcast_to((*x.shape[:-1], pairs), "").rows()

    task = each_row(
        plan,
        rope_kernels.rope,
        math.prod(x.shape[:-1]),
        _PER_ROW + x.shape[-1] * _PER_ROTATED,
        together,
        x=contiguous(plan, x).rows(),
        cos=angle_rows(cos),
        sin=angle_rows(sin),
        out=out.rows(),
        offsets=offsets and offsets.rows(),
        pairs=pairs,
        compute=compute,
        interleaved=interleaved,
    )
    plan.describe(task, "one pass, straight to the places that the indices pick" if offsets else "one pass")
