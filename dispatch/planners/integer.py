"""Planning the integer operators. `numbers` is a contiguous float64 vector, as each kernel describes it."""

from __future__ import annotations

from ...kernels.post_ops import Step
from ...kernels.quant import integer as kernels
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise
from .elementwise import Chain, contiguous
from .rowwise import each_row

# Nanoseconds on data in L2.
_PER_ROW, _PER_NORMALIZED, _PER_LOOKUP = 30, 0.25, 0.6


def add(plan: Plan, a: Operand, b: Operand, numbers: Operand, out: Operand, code: str, compute: str) -> None:
    """`a` and `b` are broadcast to `out`."""
    factors = (numbers.sliced(0, i, i + 1).view(()).broadcast_to(out.shape, "") for i in range(numbers.size))
    chain = Chain((Step(kernels.WeightedSum(code), 1 + numbers.size),), (b, *factors))
    plan.describe(elementwise.apply(plan, a, out, compute, chain), "all three scales fold into two factors")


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
        spec = kernels.LayerNormSpec(
            x.dtype, weight.dtype if weight else None, bias.dtype if bias else None, out.dtype, code
        )
        task = each_row(
            plan,
            kernels.integer_layer_norm(plan.target, spec),
            x.size // size,
            _PER_ROW + size * _PER_NORMALIZED,
            x=contiguous(plan, x).rows(),
            weight=weight and contiguous(plan, weight),
            bias=bias and contiguous(plan, bias),
            numbers=numbers,
            out=out.rows(),
            size=size,
            eps=eps,
        )
        plan.describe(task, "exact integer sums, then one pass to the new codes")


def softmax(plan: Plan, x: Operand, numbers: Operand, out: Operand) -> None:
    if x.size:
        size, kernel = x.shape[-1], kernels.integer_softmax(plan.target, x.dtype, out.dtype)
        arrays = {"x": contiguous(plan, x).rows(), "numbers": numbers, "out": out.rows()}
        task = each_row(plan, kernel, x.size // size, _PER_ROW + size * _PER_LOOKUP, size=size, **arrays)
        plan.describe(task, "exponentials come from a table")
