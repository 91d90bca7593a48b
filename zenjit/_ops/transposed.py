"""`conv_transpose2d`."""

from __future__ import annotations

from typing import Any

from .. import _chains, _checks
from .._call import Operator, call
from .._keys import remembered
from .._tensors.arguments import Description, filter_arguments, read
from ..dispatch.machine import settings
from ..dispatch.planners.conv import convolution, methods
from ..dispatch.planners.conv.methods import Transposition
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from . import sliding
from .convolution import checked_algorithm, declare, problem_of, sides


@remembered("stride", "padding", "output_padding", "dilation")
def _method(
    now: settings.Settings,
    x: Any,
    weight: Any,
    result: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
    algorithm: Any,
    precision: Any,
    quantize_input: Any,
) -> Transposition:
    whole = sliding.transposed(x[0], weight[0], stride, padding, output_padding, dilation, groups)
    problem = problem_of(now, whole, x, weight, result, precision, quantize_input)
    return methods.choose_transposed(now.isa, problem, checked_algorithm(algorithm), now.batch_invariant)


def _plan(
    plan: Plan,
    method: Transposition,
    packs: tuple[Description, ...],
    layout: Description,
    steps: _chains.Steps,
    dtype: Any,
    bias: Operand | None,
    *rest: Any,
) -> None:
    """`packs` has a pack for each part, or None for a plain weight."""
    whole, operands = method.problem.conv, iter(rest)
    x, weights = read("x", layout, operands), [read("weight", pack, operands) for pack in packs]
    shape = (*x.shape[:-3], whole.down.out, whole.across.out, whole.channels)
    result = declare(plan, method.problem, x, shape, steps, dtype, bias, list(operands))
    plan.shown.append(((*whole.filter_shape[:2], x.shape[-1], whole.outputs), method.problem.weight))
    plan.flops = 2 * sum(part.conv.products for part, _ in method.parts)
    if result.out.size:
        convolution.transpose(plan, method, x, weights, result)


_CONV_TRANSPOSE2D = Operator("conv_transpose2d", "bias x weight", _plan)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    post_ops: Any = (),
    algorithm: str = "auto",
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The transpose of `conv2d`, as in PyTorch: each pixel of `x` adds a copy of `weight` [KH, KW, C, C_out / groups].

    `padding` is cut from the result's sides, and takes the forms of `conv2d`; "same" gives `stride` times the input's
    size. `output_padding` is added at the bottom and the right. The other parameters are those of `conv2d`.

    For the shared keywords, see `help(zenjit)`.
    """
    now = settings.current()
    if type(groups) is not int or groups < 1:
        groups = _checks.integer(groups, "groups", 1)
    layout, arrays, weight, packed, kinds = sides("conv_transpose2d", x, weight, groups, const_weights, dtype, out)
    geometry = stride, padding, output_padding, dilation, groups
    method = _method(now, *kinds, *geometry, algorithm, precision, quantize_input)
    found: Any = [filter_arguments(packed, m, (now, m)) for _, m in method.parts] if packed else [(None, (weight,))]
    packs, weights = tuple([pack for pack, _ in found]), [array for _, own in found for array in own]
    steps, operands = _chains.resolve(post_ops)
    return call(_CONV_TRANSPOSE2D, (method, packs, layout, steps, dtype), out, bias, *arrays, *weights, *operands)
