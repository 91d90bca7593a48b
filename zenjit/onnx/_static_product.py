"""A product whose input is codes with an encoding known at load.

At a batch of one, wrapping and unwrapping each `QuantizedArray` takes as long as the kernel. So this passes plain codes
to the planner of `matmul`, and takes plain codes back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._call import Operator, call
from .._chains import Steps, resolve
from .._ops.products import plan_product
from .._tensors.arguments import Description, arguments, read, weight_arguments
from ..dispatch.planners.quantization import Layout
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ._codes import Encoding


def _plan(
    plan: Plan, form: Description, steps: Steps, x: Operand, scale: Operand, zero: Operand | None, *rest: Any
) -> None:
    layout, ones = Layout(x.dtype, x.shape, tuple(max(n, 1) for n in x.shape), x.ndim - 1), (1,) * x.ndim
    operands: Iterator[Any] = iter((x, scale.view(ones), zero and zero.view(ones), None, None, *rest))
    a, b = read("a", layout, operands), read("b", form, operands)
    plan_product(plan, a, b, steps, list(operands))
    plan.wrap = None


_OPERATORS = {False: Operator("matmul", "a", _plan), True: Operator("linear", "x", _plan)}


def static_product(source: Encoding) -> Callable[..., np.ndarray]:
    """What runs the MatMul. With `linear`, its weight is [N, K]."""
    like = source.reader()(np.zeros((), source.dtype))
    _, scale, zero_point, _, _ = arguments(like)[1]

    def run(codes: np.ndarray, weight: Any, *, linear: bool = False, post_ops: Any = ()) -> np.ndarray:
        operator = _OPERATORS[linear]
        form, weights = weight_arguments(weight, "b", operator.name, like, None, False)
        steps, operands = resolve(post_ops)
        return call(operator, (form, steps), None, codes, scale, zero_point, *weights, *operands)

    return run
