"""`fused_moe`, `gated_mlp` and `route` against float64."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, layouts, normal
from tests.support.expert_reference import WEIGHTS, assert_moe, assert_route, layer, moe, skewed


def biases(rng, gate_up, down, scale=1.0):
    return {
        "gate_up_bias": normal(rng, gate_up.shape[:-1], "bfloat16", scale),
        "down_bias": normal(rng, down.shape[:-1]),
    }


def test_fused_moe_on_every_tier(isa, rng):
    x, gate_up, down, ids, mix = layer(rng, 40)
    assert_moe(zj.fused_moe(x, zj.prepack(gate_up), zj.prepack(down), ids, mix), x, gate_up, down, ids, mix)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu_oai"])
@pytest.mark.parametrize("biased", [False, True])
def test_fused_moe_activations_and_biases(rng, activation, biased):
    for tokens, inner in (1, 64), (70, 21), (5, 300):
        arrays = layer(rng, tokens, inner=inner)
        keywords = {"activation": activation, **(biases(rng, *arrays[1:3], 5.0) if biased else {})}  # some pass 7
        assert_moe(zj.fused_moe(*arrays, **keywords), *arrays, **keywords)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_fused_moe_input_types(rng, dtype):
    for tokens in 1, 60:
        arrays = layer(rng, tokens, dtype=dtype)
        y = zj.fused_moe(*arrays)
        assert y.dtype == dtype
        pairs = dtype == "bfloat16" and "bf16" in "".join(zj.available_isas())  # hidden values then round
        assert_moe(y, *arrays, ulps=2**13 if pairs else 4)


def test_fused_moe_precision_rounds_the_inputs_of_both_products(rng):
    x, gate_up, down, ids, mix = layer(rng)
    y = zj.fused_moe(x, gate_up, down, ids, mix, precision="bf16")
    narrow = [w.astype("bfloat16") for w in (gate_up, down)]
    assert_moe(y, x, *narrow, ids, mix, each_input=lambda a: f64(a.astype("bfloat16")))


@pytest.mark.parametrize(
    "shape",
    [
        *[(0, 3, 2, 8, 4), (3, 2, 0, 8, 4), (3, 2, 2, 8, 0), (3, 2, 2, 0, 4)],  # tokens, experts, top-k, H, I
        *[(4, 1, 1, 8, 4), (3, 400, 6, 8, 4), (1, 2, 5, 1, 1), (1500, 2, 2, 9, 3), (2, 2, 2, 2100, 5)],
    ],
    ids=str,
)
def test_fused_moe_edge_shapes(rng, shape):
    arrays = layer(rng, *shape)
    keywords = biases(rng, *arrays[1:3])
    assert_moe(zj.fused_moe(*arrays, **keywords), *arrays, **keywords)


def test_fused_moe_repeated_and_skipped_ids(rng):
    x, gate_up, down, _, _ = layer(rng, 1)
    alone = zj.gated_mlp(x, gate_up[1], down[1])
    assert_near(zj.fused_moe(x, gate_up, down, [[1, 1]], [[0.25, 0.75]]), alone, scale=1)
    assert_same_bits(zj.fused_moe(x, gate_up, down, [[-1, 1]], [[np.nan, 1]]), alone)
    assert_same_bits(zj.fused_moe(x, gate_up, down, np.array([[1]], np.uint8)), alone)
    assert not zj.fused_moe(x, gate_up, down, [[-1, -1]], down_bias=np.ones((5, 40), np.float32)).any()
    assert not zj.fused_moe(x, gate_up[:0], down[:0], [[-1]]).any()


def test_fused_moe_never_reads_an_expert_with_no_tokens_and_keeps_nan_in_its_row(rng):
    x, gate_up, down, ids, mix = layer(rng, 30)
    ids[ids == 2] = 3
    clean = zj.fused_moe(x, gate_up, down, ids, mix)
    gate_up[2] = down[2] = x[4, 7] = np.nan
    y = zj.fused_moe(x, gate_up, down, ids, mix)
    assert np.isnan(y[4]).all()
    assert_same_bits(np.delete(y, 4, 0), np.delete(clean, 4, 0))


def test_fused_moe_leading_axes_post_ops_and_out(rng):
    x, gate_up, down, ids, mix = layer(rng, 6)
    flat, residual = zj.fused_moe(x, gate_up, down, ids, mix), normal(rng, (2, 3, 40))
    assert_moe(zj.fused_moe(x[0], gate_up, down, ids[0], mix[0]), x[0], gate_up, down, ids[0], mix[0])
    x, ids, mix = (a.reshape(2, 3, -1) for a in (x, ids, mix))
    expected = flat.reshape(x.shape) + residual
    assert zj.fused_moe(x, gate_up, down, ids, mix, post_ops=zj.post.add(residual), out=residual) is residual
    assert_same_bits(residual, expected)
    zj.fused_moe(x, gate_up, down, ids, mix, out=x)
    assert_same_bits(x, flat.reshape(x.shape))


def test_fused_moe_takes_any_layout_and_stays_inside_its_arrays(rng):
    arrays = layer(rng, 7, hidden=9, inner=5)
    arrays += tuple(biases(rng, *arrays[1:3]).values())
    each = [layouts(a) for a in arrays]
    cases = [[found[name] for found in each] for name in each[5]]
    for *given, first, second in cases + [[guarded(a, at) for a in arrays] for at in ("start", "end")]:
        for activation in "silu", "swiglu_oai":
            keywords = {"gate_up_bias": first, "down_bias": second, "activation": activation}
            y = zj.fused_moe(*given, **keywords, out=guarded(arrays[0]))
            assert_moe(y, *arrays[:5], **keywords)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": np.full((9, 2), 5)}, ValueError, "expert_ids holds 5, but there are 5 experts"),
        ({"expert_ids": np.full((9, 20), -2), "expert_weights": None}, ValueError, "expert_ids holds -2"),
        ({"expert_ids": np.full((9, 2), 2**32)}, ValueError, "expert_ids holds 4294967296"),
        ({"expert_ids": np.zeros((9, 2))}, TypeError, "expert_ids has dtype float64"),
        ({"expert_ids": None}, TypeError, "expert_ids must be an array"),
        ({"expert_ids": np.zeros((8, 2), int)}, ValueError, r"expert_ids must be \[9, top_k\]"),
        ({"expert_weights": np.zeros((9, 3))}, ValueError, "expert_weights has shape"),
        ({"gate_up": np.zeros((5, 41, 40))}, ValueError, r"gate_up must be \[E, 2I, 40\]"),
        ({"gate_up": np.zeros((42, 40))}, ValueError, r"gate_up must be \[E, 2I, 40\]"),
        ({"down": np.zeros((5, 21, 40))}, ValueError, r"down must have shape \(5, 40, 21\)"),
        ({"down": "weights"}, TypeError, "down must be an array"),
        ({"down_bias": np.zeros((4, 40))}, ValueError, "down_bias has shape"),
        ({"activation": "relu"}, ValueError, "activation must be one of"),
        ({"schedule": "fast"}, ValueError, "schedule must be one of 'auto'"),
        ({"quantize_input": True}, TypeError, "quantize_input needs a quantized"),
    ],
)
def test_fused_moe_refuses_bad_arguments_before_writing(rng, change, error, message):
    arguments = dict(zip(["x", "gate_up", "down", "expert_ids", "expert_weights"], layer(rng), strict=True))
    out = np.full((9, 40), 3, np.float32)
    with pytest.raises(error, match=message):
        zj.fused_moe(**arguments | change, out=out)
    assert (out == 3).all()


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_gated_mlp_is_one_expert_of_fused_moe(rng, activation):
    for tokens in 1, 50:
        x, gate_up, down, ids, _ = layer(rng, tokens, 1, 1)
        stacked, common = biases(rng, gate_up, down), {"activation": activation, "post_ops": zj.post.add(x)}
        y = zj.gated_mlp(x, gate_up[0], down[0], **{name: b[0] for name, b in stacked.items()}, **common)
        assert_moe(y, x, gate_up, down, ids, activation=activation, **stacked, then=lambda y, x=x: y + x)
        assert_same_bits(y, zj.fused_moe(x, gate_up, down, ids, **stacked, **common))


@pytest.mark.parametrize("kind", ["float32", "int4"])
def test_fused_moe_batch_invariant(rng, kind):
    x, gate_up, down, ids, mix = layer(rng, 90, hidden=64, inner=32)
    weights = WEIGHTS[kind](gate_up), WEIGHTS[kind](down)
    with zj.options(batch_invariant=True):
        y = zj.fused_moe(x, *weights, ids, mix)
        for rows in slice(3, 4), slice(10, 17):
            assert_same_bits(zj.fused_moe(x[rows], *weights, ids[rows], mix[rows]), y[rows])


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "int8", "int4", "uint4", "mxfp4"])
def test_fused_moe_weight_only_quantization(rng, kind):
    x, gate_up, down, _, mix = layer(rng, 90, hidden=64, inner=40)
    weights, ids = (WEIGHTS[kind](gate_up), WEIGHTS[kind](down)), skewed(rng, 90, 5, 2, 3)
    packs = [zj.prepack(w) for w in weights]
    for rows in slice(1), slice(None):
        assert_moe(zj.fused_moe(x[rows], *packs, ids[rows], mix[rows]), x[rows], *weights, ids[rows], mix[rows])


@pytest.mark.parametrize(("kind", "group"), [("int8", -1), ("int4", 32), ("uint4", 32), ("mxfp4", 32)])
def test_fused_moe_input_quantization(rng, kind, group):
    x, gate_up, down, ids, mix = layer(rng, 30, hidden=64, inner=96)
    weights = WEIGHTS[kind](gate_up), WEIGHTS[kind](down)
    y = zj.fused_moe(x, *weights, ids, mix, quantize_input=True)
    expected, scale = moe(x, *weights, ids, mix, each_input=lambda a: f64(zj.quantize(a, block_size=group)))
    error = abs(y - expected) / scale
    # A hidden value on the edge between two codes may fall either way.
    assert (error.max(1) < 1e-6).mean() >= 0.9 and error.max() < 2e-3


def test_fused_moe_ends_in_post_quantization(rng):
    arrays = layer(rng)
    q = zj.fused_moe(*arrays, post_ops=zj.post.quantize(0.02))
    np.testing.assert_array_equal(q.codes, zj.quantize(zj.fused_moe(*arrays), scale=0.02).codes)


def test_fused_moe_cache_and_prepack_serve_decoding_and_prefill(rng):
    x, gate_up, down, ids, mix = layer(rng, 80)
    packs = zj.prepack(gate_up), zj.prepack(down)
    nbytes = [pack.nbytes for pack in packs]
    zj.weight_cache.clear()
    for rows in slice(1), slice(None):
        cached = zj.fused_moe(x[rows], gate_up, down, ids[rows], mix[rows], const_weights=True)
        assert_same_bits(cached, zj.fused_moe(x[rows], *packs, ids[rows], mix[rows], schedule="m_tile"))
    assert zj.weight_cache.info()[:3] == (2, 2, 2) and [pack.nbytes for pack in packs] == nbytes
    down *= 2
    assert_same_bits(zj.fused_moe(x, gate_up, down, ids, mix, const_weights=True), 2 * cached)
    with pytest.raises(ValueError, match="down was packed with op='matmul'"):
        zj.fused_moe(x, gate_up, zj.prepack(down, "matmul"), ids)


def check_route(logits, top_k):
    for renormalize in True, False:
        assert_route(zj.route(logits, top_k, renormalize=renormalize), logits, top_k, renormalize)


def test_route_on_every_width(vector_width, rng):
    for experts, top_k in (1, 1), (7, 7), (32, 8), (33, 20), (300, 3):
        check_route(guarded(normal(rng, (2, 50, experts))), top_k)
        check_route(normal(rng, (9, experts)).round(), top_k)  # ties, and both zeros


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int32"])
def test_route_types_and_layouts(rng, dtype):
    check_route(normal(rng, (19, 6), dtype, 2).T, 4)
    check_route(normal(rng, 19, dtype), 4)
    check_route(normal(rng, (0, 19), dtype), 4)


def test_route_extremes():
    logits = np.array([[-np.inf, 1e30, -np.inf, 1e30], [0, 5, np.nan, 1], [-np.inf] * 4], np.float32)
    ids, weights = zj.route(logits, 3)
    assert ids.tolist() == [[1, 3, 0], [2, 1, 3], [0, 1, 2]]
    assert weights[0].tolist() == [0.5, 0.5, 0] and np.isnan(weights[1:]).all()
    for top_k, error in (0, ValueError), (5, ValueError), (3.0, TypeError):
        with pytest.raises(error, match="top_k"):
            zj.route(logits, top_k)
