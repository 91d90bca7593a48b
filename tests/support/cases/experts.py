"""Cases for grouped products, expert layers and the router."""

from functools import partial

import numpy as np

import zenjit as zj
from tests.support import assert_product, f64, has_bfloat16_step
from tests.support.cases.products import BFLOAT16_ULPS, maybe_packed
from tests.support.cases.source import Problem
from tests.support.expert_reference import SCHEDULES, WEIGHTS, assert_route, grouped, moe
from tests.support.quantization_reference import exact_values


def _weight(s, shape, kind):
    """A weight of this kind, and its values."""
    scale = max(shape[-1], 1) ** -0.5
    weight = WEIGHTS[kind](s.floats(shape, scale, "float32")) if kind and all(shape) else s.floats(shape, scale)
    return weight, exact_values(weight) if isinstance(weight, zj.QuantizedArray) else f64(weight)


def _ulps(x):
    return 4 + BFLOAT16_ULPS * (x.dtype.name == "bfloat16" and has_bfloat16_step())


def group_matmul(s):
    sizes, k, n = [s.choice(s.size(40), 0, 1) for _ in range(s.pick(1, 6))], s.size(100), s.size(100)
    x, (weights, values) = (
        s.floats((sum(sizes), k)),
        _weight(s, (len(sizes), n, k), s.kind("variant", None, "int8", "int4")),
    )
    bias, (keywords, finish) = s.floats((len(sizes), n)) if s.flag() else None, s.post_ops((sum(sizes), n))
    arguments = {
        "x": x,
        "weights": maybe_packed(s, weights.mT, "matmul"),
        "group_sizes": s.laid_out(np.array(sizes)),
        "bias": bias,
        "schedule": s.choice("auto", *SCHEDULES),
    }
    ulps = _ulps(x) if isinstance(weights, zj.QuantizedArray) else 4
    return Problem(
        zj.group_matmul, arguments | keywords, lambda y: finish(y, *grouped(x, values.mT, sizes, bias), ulps)
    )


def listed_group_matmul(s):
    shapes = [(s.size(30), s.size(70), s.size(70)) for _ in range(s.choice(2, 1, 3, 18))]
    xs, weights = [s.floats((m, k)) for m, k, _ in shapes], [s.floats((k, n)) for _, k, n in shapes]

    def check(actual):
        for y, x, weight in zip(actual, xs, weights, strict=True):
            assert_product(y, x, weight.T, ulps=4)

    given = [maybe_packed(s, weight, "matmul") for weight in weights]
    return Problem(zj.group_matmul, {"x": xs, "weights": given, "schedule": s.choice("auto", *SCHEDULES)}, check)


def _layer(operator, s):
    routed = operator is zj.fused_moe
    leading, hidden, inner, experts = s.leading(), s.size(70), s.size(70), s.pick(1, 6) if routed else 1
    x, stack, (keywords, finish) = s.floats((*leading, hidden)), (experts,) * routed, s.post_ops((*leading, hidden))
    activation, kind = s.kind(
        "variant",
        ("silu", None),
        *[(a, None) for a in ("gelu", "gelu_tanh", "swiglu_oai")],
        ("silu", "int8"),
        ("silu", "int4"),
    )
    arguments, values, biased = {"x": x, "activation": activation}, {}, s.flag()
    for name, shape in ("gate_up", (2 * inner, hidden)), ("down", (hidden, inner)):
        weight, found = _weight(s, (*stack, *shape), kind)
        arguments[name], values[name] = maybe_packed(s, weight, "linear"), found.reshape(experts, *shape)
        if biased:
            arguments[f"{name}_bias"] = bias = s.floats((*stack, shape[0]))
            values[f"{name}_bias"] = bias.reshape(experts, shape[0])
    ids, mix = np.zeros((*leading, 1), int), None
    if routed:
        ids = s.laid_out(s.rng.integers(-1, experts, (*leading, s.pick(1, 3)), np.int32))
        mix = s.choice(s.floats(ids.shape), None)
        arguments |= {"expert_ids": ids, "expert_weights": mix, "schedule": s.choice("auto", *SCHEDULES)}

    def check(actual):
        finish(actual, *moe(x, ids=ids, mix=mix, activation=activation, **values), _ulps(x))

    return Problem(operator, arguments | keywords, check)


def route(s):
    logits, renormalize = s.floats((*s.leading(), s.size(300, 1))), s.flag()
    top_k = s.pick(1, min(logits.shape[-1], 20))
    arguments = {"logits": logits, "top_k": top_k, "renormalize": renormalize}
    return Problem(zj.route, arguments, lambda actual: assert_route(actual, logits, top_k, renormalize))


CASES = {
    "group_matmul": group_matmul,
    "group_matmul, lists": listed_group_matmul,
    "fused_moe": partial(_layer, zj.fused_moe),
    "gated_mlp": partial(_layer, zj.gated_mlp),
    "route": route,
}
