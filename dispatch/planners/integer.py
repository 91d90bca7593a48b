"""Planning the integer operators. `numbers` is a contiguous float64 vector, as each kernel describes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...kernels.post_ops import Step
from ...kernels.quant import integer as kernels
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise
from .elementwise import Chain, contiguous
from .rowwise import each_row

# Nanoseconds on data in L2.
_PER_ROW, _PER_NORMALIZED, _PER_LOOKUP = 30, 0.25, 0.6


def sum_type(numbers: tuple[float, float, float], a_itemsize: int, b_itemsize: int) -> str:
    """The `compute` of `add`, for its two factors and its constant."""
    return "float32" if kernels.fits_float32(numbers, (a_itemsize, b_itemsize)) else "float64"


def add(plan: Plan, a: Operand, b: Operand, numbers: Operand, out: Operand, code: str, compute: str | None) -> None:
    """`a` and `b` are broadcast to `out`. Without `compute`, the kernel makes the choice of `sum_type`."""
    factors = (numbers.sliced(0, i, i + 1).view(()).broadcast_to(out.shape, "") for i in range(numbers.size))
    step = kernels.WeightedSum(code, None if compute else (a.itemsize, b.itemsize))
    chain = Chain((Step(step, 1 + numbers.size),), (b, *factors))
    plan.describe(
        elementwise.apply(plan, a, out, compute or "float64", chain), "all three scales fold into two factors"
    )


def layer_norm(
    plan: Plan,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    numbers: Operand,
    out: Operand,
    code: str,
    eps: float,
) -> None:
    if x.size:
        size = x.shape[-1]
        x = contiguous(plan, x)
        vectors: Any = (operand and contiguous(plan, operand) for operand in (weight, bias, numbers))
        norm = kernels.LayerNorm(*vectors, size, eps, code)
        cost = _PER_ROW + size * _PER_NORMALIZED
        task = each_row(plan, kernels.integer_layer_norm, x.size // size, cost, x=x.rows(), out=out.rows(), norm=norm)
        plan.describe(task, "exact integer sums, then one pass to the new codes")


def softmax(plan: Plan, x: Operand, numbers: Operand, out: Operand) -> None:
    if x.size:
        x, size = contiguous(plan, x), x.shape[-1]
        kernel, cost = kernels.integer_softmax, _PER_ROW + size * _PER_LOOKUP
        task = each_row(plan, kernel, x.size // size, cost, x=x.rows(), scale=numbers, out=out.rows(), size=size)
        plan.describe(task, "exponentials come from a table")


def surrogate_softmax(plan: Plan, x: Operand, scores: Sequence[Operand], out: Operand) -> None:
    """`scores` are the fields of a `Surrogate`, in the shape of the leading axes."""
    if x.size:
        x, size = contiguous(plan, x), x.shape[-1]
        each = kernels.Surrogate(*(operand.rows(None) for operand in scores))
        kernel, cost = kernels.surrogate_softmax, _PER_ROW + size * _PER_NORMALIZED
        task = each_row(plan, kernel, x.size // size, cost, x=x.rows(), scores=each, out=out.rows(), size=size)
        plan.describe(task, "a row's maximum, the exact sum of its scores, then one pass to the new codes")
