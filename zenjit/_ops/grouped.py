"""`group_matmul` and `matmul_chain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _chains, _checks
from .._call import Operator, call
from .._checks import chosen_precision
from .._tensors.arguments import Description, arguments, read, weight_arguments
from .._tensors.arrays import as_array, as_destination, as_integers, dtype_name, is_writable, note_write
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.planners import checks
from ..dispatch.planners.experts import groups
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from .products import matmul
from .sides import product_result, quantizes_input

SCHEDULES = ("auto", *groups.SCHEDULES)
_LISTED_AT_ONCE = 16  # products in one launch; their closures, with long chains of post-ops, must fit its program


def checked_bias(bias: Operand | None, name: str, shape: tuple[int, ...]) -> Operand | None:
    """A bias that broadcasts to [E, N], or for one expert to [N], as [E, N]."""
    bias = bias and _checks.numbers(bias, name).broadcast_to(shape, name)
    return bias and bias.view((1, *shape)[-2:])


def _result(
    plan: Plan, x: Tensor, weight: Tensor, biased: bool, steps: _chains.Steps, dtype: Any
) -> tuple[Operand, str]:
    """The result and the type of its epilogue's arithmetic, as in `linear`."""
    plan.flops += 2 * x.shape[0] * x.shape[1] * weight.shape[-1]
    return product_result(plan, x, weight, (x.shape[0], weight.shape[-1]), biased, steps, dtype, x.float_type)


def _check_shapes(x: Tensor, weight: Tensor, stacked: bool) -> None:
    if len(x.shape) != 2:
        raise ValueError(f"{x.name} has shape {x.shape}; it must be a matrix, [rows, K]")
    if len(weight.shape) != 2 + stacked or weight.shape[-2] != x.shape[1]:
        wanted = f"[{'E, ' * stacked}{x.shape[1]}, N]"
        raise ValueError(
            f"{x.name} has shape {x.shape}, so {weight.name} must be {wanted}, but it has shape {weight.shape}"
        )


def _check_sizes(plan: Plan, sizes: Operand, rows: int) -> None:
    def wrong_sum(total: Any) -> ValueError:
        return ValueError(f"group_sizes sum to {total}, but x has {rows} rows; they must be equal")

    def wrong_size(size: int) -> ValueError:
        if size < 0:
            return ValueError(f"group_sizes holds {size}; a size must not be negative")
        return wrong_sum(f"at least {size}")

    checks.require_range(plan, sizes, 0, 2**63 // max(sizes.size, 1), wrong_size)  # so that the sum cannot wrap
    checks.require_sum(plan, sizes, rows, wrong_sum)


def _plan_stacked(
    plan: Plan,
    layout: Description,
    form: Description,
    steps: _chains.Steps,
    schedule: Any,
    precision: Any,
    quantize_input: Any,
    dtype: Any,
    sizes: Operand,
    bias: Operand | None,
    *rest: Any,
) -> None:
    operands = iter(rest)
    x, weights = read("x", layout, operands), read("weights", form, operands)
    _checks.one_of(schedule, "schedule", SCHEDULES)
    _check_shapes(x, weights, True)
    (experts, k, n), m = weights.shape, x.shape[0]
    if sizes.shape != (experts,):
        raise ValueError(f"group_sizes has shape {sizes.shape}; it must hold one size for each of {experts} weights")
    _check_sizes(plan, sizes, m)
    bias = checked_bias(bias, "bias", (experts, n))
    out, compute = _result(plan, x, weights, bool(bias), steps, dtype)
    precision, dynamic = chosen_precision(plan.settings, precision), quantizes_input(quantize_input, x, weights)
    chain = _chains.chain(out.shape, steps, list(operands))
    plan.shown = [(x.shape, x.dtype), (weights.shape, weights.dtype)]
    plan.dims = {"experts": experts, "m": m, "n": n, "k": k}
    if out.size:
        plan.allow_in_place(*chain.operands)
        groups.stacked(plan, groups.Matmul(x, weights, out, chain, compute, precision, dynamic), sizes, bias, schedule)


def _plan_listed(
    plan: Plan,
    first: int,
    entries: tuple[tuple[Description, Description, Any], ...],
    steps: _chains.Steps,
    schedule: Any,
    precision: Any,
    quantize_input: Any,
    *rest: Any,
) -> None:
    operands, matmuls, precision = iter(rest), [], chosen_precision(plan.settings, precision)
    chain_operands = rest[len(rest) - sum(step.operands for step in steps) :]
    plan.shown = []
    for i, (layout, form, dtype) in enumerate(entries, first):
        bias, x = next(operands), read(f"x[{i}]", layout, operands)
        weight = read(f"weights[{i}]", form, operands)
        _check_shapes(x, weight, False)
        out, compute = _result(plan, x, weight, bool(bias), steps, dtype)
        dynamic = quantizes_input(quantize_input, x, weight)
        chain = _chains.chain(out.shape, steps, chain_operands, bias)
        plan.shown += [(x.shape, x.dtype), (weight.shape, weight.dtype)]
        if out.size:
            matmuls.append(groups.Matmul(x, weight, out, chain, compute, precision, dynamic))
    plan.wrap = None  # it would wrap only the first result
    if matmuls:
        groups.listed(plan, matmuls, schedule)


_STACKED = Operator("group_matmul", "group_sizes bias x weights", _plan_stacked)
_LISTED = Operator("group_matmul_list", "bias", _plan_listed)


def _one_each(items: Any, name: str, count: int, of: str) -> Sequence[Any]:
    if items is None:
        return [None] * count
    if not isinstance(items, list | tuple) and not getattr(items, "ndim", 0):
        raise TypeError(f"{name} must be a list with one entry for each of {of}, got {type(items).__name__}")
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} entries; it must have one for each of {of}, which has {count}")
    return items


def _matrices(weights: Any) -> Sequence[Any]:
    if isinstance(weights, list | tuple):
        return weights
    if not hasattr(weights, "__getitem__") or getattr(weights, "ndim", 0) != 3:
        shape = f" of shape {tuple(weights.shape)}" if hasattr(weights, "shape") else ""
        raise TypeError(f"weights must be a list of matrices, got {type(weights).__name__}{shape}")
    return [weights[i] for i in range(weights.shape[0])]


def _listed(
    xs: Sequence[Any], weights: Any, bias: Any, post_ops: Any, static: tuple[Any, ...], const: Any, dtype: Any, out: Any
) -> Any:
    """`static` is (schedule, precision, quantize_input)."""
    _checks.one_of(static[0], "schedule", SCHEDULES)
    weights = _one_each(_matrices(weights), "weights", len(xs), "x")
    biases, (steps, operands) = _one_each(bias, "bias", len(xs), "x"), _chains.resolve(post_ops)
    quantizing = steps[-1].formula if steps and isinstance(steps[-1].formula, _chains.Quantizing) else None
    if quantizing and out is not None:
        raise ValueError("out cannot be given with post.quantize, whose result is a new QuantizedArray")
    outs = [] if out is None else [as_destination(o, "out") for o in _one_each(out, "out", len(xs), "x")]
    asked = None if dtype is None else dtype_name(dtype)
    for o in outs:
        if asked not in (None, o.dtype.name):
            raise TypeError(f"dtype is {asked} but out has dtype {o.dtype}; they must agree")
    results: list[Any] = []
    for first in range(0, len(xs), _LISTED_AT_ONCE):
        entries, arrays = [], []
        for i, x in enumerate(xs[first : first + _LISTED_AT_ONCE], first):
            layout, inputs = arguments(x if type(x) is QuantizedArray else as_array(x, f"x[{i}]"))
            form, parts = weight_arguments(weights[i], f"weights[{i}]", "matmul", x, static[1], const)
            entries.append((layout, form, outs[i].dtype.name if outs else asked))
            arrays += [biases[i], *inputs, *(parts if form else [as_array(weights[i], f"weights[{i}]")])]
        made = call(_LISTED, (first, tuple(entries), steps, *static), None, *arrays, *operands)
        results += made if len(entries) > 1 else [made]
    if out is None:
        return [quantizing.wrap(codes, operands) for codes in results] if quantizing else results
    for i, (o, result) in enumerate(zip(outs, results, strict=True)):
        if o.shape != result.shape or not is_writable(o):
            raise ValueError(f"out[{i}] must be writable and have shape {result.shape}, got shape {o.shape}")
    for given, o, result in zip(out, outs, results, strict=True):
        o[...] = result
        note_write(given)
    return out


def group_matmul(
    x: Any,
    weights: Any,
    group_sizes: Any = None,
    *,
    bias: Any = None,
    post_ops: Any = (),
    schedule: str = "auto",
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`post_ops(rows @ weights[e] + bias[e])` for each run `e` of rows of `x`, as [T, N].

    - `x`, `weights`, `bias`: [T, K], [E, K, N] and [E, N].
    - `group_sizes`: the E runs' lengths, which sum to T. Without it, `x` and `weights` are lists of matrices of any
      shapes, as are `bias`, `out` and the result.
    - `schedule`: as in `fused_moe`.

    For the shared keywords, see `help(zenjit)`.
    """
    if group_sizes is None:
        if not isinstance(x, list | tuple):
            raise ValueError(f"group_sizes must be given unless x is a list of matrices; x is {type(x).__name__}")
        return _listed(x, weights, bias, post_ops, (schedule, precision, quantize_input), const_weights, dtype, out)
    if isinstance(weights, list | tuple) and any(isinstance(w, QuantizedArray | PackedWeight) for w in weights):
        raise TypeError("with group_sizes, weights must be one [E, K, N] stack, got a list; np.stack it before packing")
    x = x if type(x) is QuantizedArray else as_array(x, "x")
    layout, inputs = arguments(x)
    sizes = as_integers(group_sizes, "group_sizes")
    form, parts = weight_arguments(weights, "weights", "matmul", x, precision, const_weights)
    steps, operands = _chains.resolve(post_ops)
    static = layout, form, steps, schedule, precision, quantize_input, dtype
    return call(_STACKED, static, out, sizes, bias, *inputs, *parts, *operands)


def matmul_chain(
    x: Any,
    weights: Any,
    *,
    biases: Any = None,
    post_ops: Any = None,
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`x` through `matmul` with each of `weights` in turn. `biases` and `post_ops` hold an entry, or None, for each.

    `dtype` and `out` are those of the last product.

    For the shared keywords, see `help(zenjit)`.
    """
    weights = _matrices(weights)
    if not weights:
        raise ValueError("weights is empty; it must hold at least one matrix")
    biases = _one_each(biases, "biases", len(weights), "weights")
    post_ops = _one_each(post_ops, "post_ops", len(weights), "weights")
    for i, (weight, bias, steps) in enumerate(zip(weights, biases, post_ops, strict=True)):
        last = i == len(weights) - 1
        try:
            x = matmul(
                x,
                weight,
                bias=bias,
                post_ops=steps,
                precision=precision,
                # The step before may have ended in post.quantize.
                quantize_input=False if i and type(x) is QuantizedArray else quantize_input,
                const_weights=const_weights,
                dtype=dtype if last else None,
                out=out if last else None,
            )
        except (ValueError, TypeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"in the product {'' if i else 'of x '}with weights[{i}]: {error}") from None
    return x
