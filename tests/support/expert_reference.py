"""Float64 references for experts, and small layers to try them on."""

import numpy as np

import zenjit as zj
from tests.support import ACTIVATIONS, assert_near, f64, normal

SCHEDULES = ["sequential", "m_tile", "n_tile", "multilevel", "per_expert"]

# name: what makes that kind of weight from floats [..., N, K]
WEIGHTS = {
    "float32": lambda w: w,
    "bfloat16": lambda w: w.astype("bfloat16"),
    "float16": lambda w: w.astype("float16"),
    "int8": lambda w: zj.quantize(w, "int8", block_size=-1),
    "int4": lambda w: zj.quantize(w, "int4", block_size=32),
    "uint4": lambda w: zj.quantize(w, "uint4", block_size=32),
    "mxfp4": lambda w: zj.quantize(
        w, "float4_e2m1fn", block_size=32, scale=np.full((*w.shape[:-1], -(-w.shape[-1] // 32)), 2.0**-4, np.float32)
    ),
}


def layer(rng, tokens=9, experts=5, top_k=2, hidden=40, inner=21, dtype="float32"):
    """x, gate_up, down, ids, weights"""
    return (
        normal(rng, (tokens, hidden), dtype),
        normal(rng, (experts, 2 * inner, hidden), dtype, max(hidden, 1) ** -0.5),
        normal(rng, (experts, hidden, inner), dtype, max(inner, 1) ** -0.5),
        rng.integers(0, experts, (tokens, top_k)).astype(np.int32),
        rng.random((tokens, top_k), np.float32),
    )


def skewed(rng, tokens, experts, top_k, slope=1.2):
    """Distinct ids for each token, by Zipf's law."""
    logits = rng.gumbel(size=(tokens, experts)) - slope * np.log(1 + rng.permutation(experts))
    return np.argsort(-logits)[:, :top_k].astype(np.int32)


def gate(both, activation):
    if activation == "swiglu_oai":
        g, u = np.minimum(both[..., 0::2], 7), np.clip(both[..., 1::2], -7, 7)
        return (u + 1) * g * ACTIVATIONS["sigmoid"](1.702 * g)
    g, u = np.split(both, 2, -1)
    return ACTIVATIONS[activation](g) * u


def moe(x, gate_up, down, ids, mix=None, activation="silu", gate_up_bias=None, down_bias=None, each_input=f64):
    """The layer, and the size of the terms of its sums. `each_input` is what becomes of a product's left side."""
    x, gate_up, down, ids = each_input(x), f64(gate_up), f64(down), np.asarray(ids)
    mix = np.ones(ids.shape) if mix is None else f64(mix)
    y, scale = np.zeros(x.shape), np.zeros(x.shape)
    for e in range(len(down)):
        both = x @ gate_up[e].T + (0 if gate_up_bias is None else f64(gate_up_bias)[e])
        hidden, share = each_input(gate(both, activation)), np.where(ids == e, mix, 0).sum(-1, keepdims=True)
        y += share * (hidden @ down[e].T + (0 if down_bias is None else f64(down_bias)[e]))
        scale += abs(share) * ((abs(hidden) + 1) @ abs(down[e]).T + 1)
    return y, scale


def assert_moe(actual, *arguments, then=lambda y: y, ulps=4.0, **keywords):
    expected, scale = moe(*arguments, **keywords)
    assert_near(actual, then(expected), ulps=ulps, scale=scale)


def grouped(x, weights, sizes, bias=None):
    """The products, and the size of their terms."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    x, weights, bias = f64(x), f64(weights)[owners], 0 if bias is None else f64(bias)[owners]
    return np.einsum("tk,tkn->tn", x, weights) + bias, np.einsum("tk,tkn->tn", abs(x), abs(weights)) + abs(bias)


def assert_route(actual, logits, top_k, renormalize):
    (ids, weights), wide = actual, f64(logits)
    order = np.argsort(-wide, -1, kind="stable")[..., :top_k]
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    chosen = np.take_along_axis(powers, order, -1)
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(ids, order)
    assert_near(weights, chosen / (chosen if renormalize else powers).sum(-1, keepdims=True), ulps=8)
