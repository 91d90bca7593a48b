"""`fused_moe`, `gated_mlp` and `route`, and the two halves of a layer that is split among machines."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from .. import _chains, _checks
from .._call import Operator, call
from .._checks import chosen_precision
from .._tensors.arguments import Description, RemoteWeight, arguments, read, weight_arguments
from .._tensors.arrays import Abstract, as_integers
from ..dispatch.planners import checks
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.experts import layers, moe
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from .grouped import SCHEDULES, checked_bias
from .sides import quantizes_input

_HIDDEN = np.empty(0, np.float32)  # stands for the input of `down` when its pack is chosen


def _check_shapes(x: Tensor, gate_up: Tensor, down: Tensor, stacked: bool) -> None:
    if not x.shape:
        raise ValueError("x is a scalar; it must be [..., H]")
    stack, hidden = "E, " * stacked, x.shape[-1]
    if len(gate_up.shape) != 2 + stacked or gate_up.shape[-1] != hidden or gate_up.shape[-2] % 2:
        raise ValueError(
            f"x has shape {x.shape}, so gate_up must be [{stack}2I, {hidden}], but it has shape {gate_up.shape}"
        )
    wanted = (*gate_up.shape[:-2], hidden, gate_up.shape[-2] // 2)
    if down.shape != wanted:
        raise ValueError(f"gate_up has shape {gate_up.shape}, so down must have shape {wanted}, got {down.shape}")


def _checked_mix(weights: Operand | None, ids: Operand) -> Operand | None:
    if not weights:
        return None
    if weights.shape != ids.shape:
        raise ValueError(f"expert_weights has shape {weights.shape}; it must have that of expert_ids, {ids.shape}")
    return _checks.numbers(weights, "expert_weights")


def _wrong_id(experts: int, found: int) -> ValueError:
    return ValueError(
        f"expert_ids holds {found}, but there are {experts} experts; "
        f"an id must be from 0 to {experts - 1}, or -1 to skip the slot"
    )


def _plan_layer(
    plan: Plan,
    forms: tuple[Description, Description, Description],
    steps: _chains.Steps | None,
    activation: Any,
    schedule: Any,
    precision: Any,
    quantize_input: Any,
    dtype: Any,
    ids: Operand | None,
    mix: Operand | None,
    gate_up_bias: Operand | None,
    down_bias: Operand | None,
    *rest: Any,
) -> None:
    """Without `steps`, the result is each slot's output."""
    operands = iter(rest)
    x = read("x", forms[0], operands)
    gate_up, down = read("gate_up", forms[1], operands), read("down", forms[2], operands)
    _checks.one_of(activation, "activation", moe.ACTIVATIONS)
    _checks.one_of(schedule, "schedule", SCHEDULES)
    _check_shapes(x, gate_up, down, bool(ids))
    if ids and (ids.shape[:-1] != x.shape[:-1] or not ids.ndim):
        wanted = ", ".join([*map(str, x.shape[:-1]), "top_k"])
        raise ValueError(f"x has shape {x.shape}, so expert_ids must be [{wanted}], but it has shape {ids.shape}")
    quantizes_input(quantize_input, x, down)
    precision, dynamic = chosen_precision(plan.settings, precision), quantizes_input(quantize_input, x, gate_up)
    gate_up_bias = checked_bias(gate_up_bias, "gate_up_bias", gate_up.shape[:-1])
    down_bias = checked_bias(down_bias, "down_bias", down.shape[:-1])
    experts, (width, inner) = math.prod(down.shape[:-2]), down.shape[-2:]
    tokens, top_k = math.prod(x.shape[:-1]), ids.shape[-1] if ids else 1
    if steps is None:
        compute = _checks.compute_type(_checks.result_type(plan, dtype, x.float_type))
        out, chain = plan.result((*x.shape[:-1], top_k, width), compute), Chain()
    else:
        out, compute = _chains.result(plan, x.shape, steps, dtype, x.float_type)
        chain = _chains.chain(x.shape, steps, list(operands))
    plan.allow_in_place(*chain.operands)
    plan.shown = [(side.shape, side.dtype) for side in (x, gate_up, down)]
    plan.dims = {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": width, "inner": inner}
    plan.flops = 6 * tokens * top_k * width * inner
    if ids:  # an id of -1 skips its slot
        plan.count_flops = lambda arrays: 6 * int((arrays[0] >= 0).sum()) * width * inner
        mix = _checked_mix(mix, ids)
        checks.require_range(plan, ids, -1, experts, partial(_wrong_id, experts))
    if out.size:
        weights = layers.Experts(gate_up, down, gate_up_bias, down_bias, activation, schedule, precision, dynamic)
        layers.layer(plan, x, weights, ids, mix, out, chain, compute)


_ARRAYS = "expert_ids expert_weights gate_up_bias down_bias x gate_up down"
_MOE, _MLP = Operator("fused_moe", _ARRAYS, _plan_layer), Operator("gated_mlp", _ARRAYS, _plan_layer)
_SLOTS = Operator("expert_slots", _ARRAYS, _plan_layer)


def checked_ids(expert_ids: Any, experts: int) -> np.ndarray:
    """For a layer whose ids are sent elsewhere before any kernel sees them."""
    ids = as_integers(expert_ids, "expert_ids")
    for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
        if not -1 <= extreme < experts:
            raise _wrong_id(experts, extreme)
    return ids


def _layer(
    operator: Operator,
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    mix_and_biases: tuple[Any, ...],
    post_ops: Any,
    static: tuple[Any, ...],
    const_weights: Any,
    out: Any,
) -> Any:
    """`static` is (activation, schedule, precision, quantize_input, dtype)."""
    layout, inputs = arguments(x)
    first, gate_ups = weight_arguments(gate_up, "gate_up", "linear", x, static[2], const_weights)
    hidden = np.empty_like(inputs[0], np.float32, shape=0) if isinstance(inputs[0], Abstract) else _HIDDEN
    second, downs = weight_arguments(down, "down", "linear", hidden, static[2], const_weights)
    if operator is not _MLP:
        ids = as_integers(ids, "expert_ids")
    steps, operands = (None, ()) if operator is _SLOTS else _chains.resolve(post_ops)
    arrays = mix_and_biases + inputs + gate_ups + downs + operands
    return call(operator, ((layout, first, second), steps, *static), out, ids, *arrays)


def fused_moe(
    x: Any,
    gate_up: Any,
    down: Any,
    expert_ids: Any,
    expert_weights: Any = None,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    post_ops: Any = (),
    schedule: str = "auto",
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """A mixture-of-experts layer: the weighted sum of `gated_mlp` over each token's experts, then `post_ops`.

    - `x`: [..., H], as is the result.
    - `gate_up`, `down`: [E, 2I, H] and [E, H, I], plain, quantized or from `prepack`.
    - `expert_ids`, `expert_weights`: [..., top_k], as from `route`. Id -1 skips a slot, and no weights means 1.
    - `activation`: as in `gated_mlp`.
    - `gate_up_bias`, `down_bias`: [E, 2I] and [E, H].
    - `schedule`: how threads share the work, which never changes the result: "auto", "sequential", "m_tile", "n_tile",
      "multilevel" or "per_expert".

    For the shared keywords, see `help(zenjit)`.
    """
    if isinstance(remote := gate_up, RemoteWeight) or isinstance(remote := down, RemoteWeight):
        keywords = {
            "activation": activation,
            "gate_up_bias": gate_up_bias,
            "down_bias": down_bias,
            "schedule": schedule,
        }
        keywords |= {"precision": precision, "quantize_input": quantize_input, "const_weights": const_weights}
        return remote._fused_moe(
            x, gate_up, down, expert_ids, expert_weights, post_ops=post_ops, dtype=dtype, out=out, **keywords
        )
    arrays = expert_weights, gate_up_bias, down_bias
    static = activation, schedule, precision, quantize_input, dtype
    return _layer(_MOE, x, gate_up, down, expert_ids, arrays, post_ops, static, const_weights, out)


def gated_mlp(
    x: Any,
    gate_up: Any,
    down: Any,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    post_ops: Any = (),
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`post_ops(down(activation(gate) * up) + down_bias)`, where gate and up are halves of `gate_up(x) + gate_up_bias`.

    - `x`: [..., H], as is the result.
    - `gate_up`, `down`: [2I, H] and [H, I], plain, quantized or from `prepack`. The biases are [2I] and [H].
    - `activation`: "silu", "gelu" or "gelu_tanh", with the gate's rows first in `gate_up`; or gpt-oss's "swiglu_oai",
      with gate and up alternating.

    For the shared keywords, see `help(zenjit)`.
    """
    static = activation, "auto", precision, quantize_input, dtype
    return _layer(_MLP, x, gate_up, down, None, (None, gate_up_bias, down_bias), post_ops, static, const_weights, out)


def expert_slots(
    x: Any,
    gate_up: Any,
    down: Any,
    expert_ids: Any,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    schedule: str = "auto",
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
) -> np.ndarray:
    """The first half of `fused_moe`: each slot's unweighted output, [..., top_k, H], and zeros where it is skipped.

    It is float32, or float64 if that is the layer's result type, which `dtype` names as in `fused_moe`. A slot's bits
    are the same when the other experts are taken away and their slots skipped.
    """
    static = activation, schedule, precision, quantize_input, dtype
    return _layer(
        _SLOTS, x, gate_up, down, expert_ids, (None, gate_up_bias, down_bias), (), static, const_weights, None
    )


def _plan_reduce(
    plan: Plan, steps: _chains.Steps, dtype: Any, default: str, slots: Operand, places: Operand, mix: Any, *rest: Any
) -> None:
    if slots.shape[:-1] != places.shape or not places.ndim:
        raise ValueError(f"slots has shape {slots.shape}; it must be [..., top_k, H] for expert_ids {places.shape}")
    shape = (*slots.shape[:-2], slots.shape[-1])
    out, compute = _chains.result(plan, shape, steps, dtype, default)
    chain, mix = _chains.chain(shape, steps, rest), _checked_mix(mix, places)
    plan.allow_in_place(*chain.operands)
    layers.sum_slots(plan, _checks.numbers(slots, "slots"), places, mix, out, chain, compute)


_REDUCE = Operator("reduce_slots", "slots expert_ids expert_weights post_ops", _plan_reduce)


def reduce_slots(
    slots: Any,
    expert_ids: Any,
    expert_weights: Any = None,
    *,
    post_ops: Any = (),
    default: str = "float32",
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The second half of `fused_moe`, with its bits. `default` is the result type that the layer's `x` implies."""
    ids, (steps, operands) = as_integers(expert_ids, "expert_ids"), _chains.resolve(post_ops)
    places = np.ascontiguousarray(np.where(ids < 0, -1, np.arange(ids.size, dtype=np.int64).reshape(ids.shape)))
    return call(_REDUCE, (steps, dtype, default), out, slots, places, expert_weights, *operands)


def _plan_route(plan: Plan, top_k: Any, renormalize: Any, logits: Operand | None) -> None:
    logits = _checks.numbers(logits, "logits")
    if not logits.ndim:
        raise ValueError("logits is a scalar; it must be [..., experts]")
    if _checks.integer(top_k, "top_k", 1) > logits.shape[-1]:
        raise ValueError(
            f"top_k is {top_k}, but logits has shape {logits.shape}; it must be at most {logits.shape[-1]}"
        )
    if logits.shape[-1] >= 2**31:
        raise ValueError(f"logits has shape {logits.shape}, but ids are int32; the most experts is {2**31 - 1}")
    ids, weights = (plan.result((*logits.shape[:-1], int(top_k)), name) for name in ("int32", "float32"))
    moe.route(plan, logits, _checks.implied_type(logits.dtype), ids, weights, _checks.flag(renormalize, "renormalize"))


_ROUTE = Operator("route", "logits", _plan_route)


def route(logits: Any, top_k: int, *, renormalize: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The int32 ids of the `top_k` largest of `logits` [..., E], best first, and their float32 softmax weights.

    Ties go to the lower index. With `renormalize` the softmax is over the chosen logits, and else over all.
    """
    return call(_ROUTE, (top_k, renormalize), None, logits)
