"""`group_matmul` and `matmul_chain`."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, layouts, normal
from tests.support.expert_reference import SCHEDULES, WEIGHTS, grouped

SIZES = [3, 0, 1, 70, 0, 9]


def operands(rng, sizes=SIZES, k=64, n=37):
    return normal(rng, (sum(sizes), k)), normal(rng, (len(sizes), k, n), scale=0.15), normal(rng, (len(sizes), n))


def assert_grouped(actual, *arguments):
    expected, scale = grouped(*arguments)
    assert_near(actual, expected, ulps=4, scale=scale)


@pytest.mark.parametrize("sizes", [[2, 0, 1], [0, 0], [], [1200], SIZES, [0] * 300 + [2] + [1] * 200], ids=len)
def test_group_matmul_writes_every_row(rng, sizes):
    x, weights, bias = operands(rng, sizes, 19)
    out = guarded(np.full((len(x), 37), np.nan, np.float32))
    assert zj.group_matmul(guarded(x), guarded(weights), sizes, bias=guarded(bias), out=out) is out
    assert_grouped(out, x, weights, sizes or np.zeros(0, int), bias)


def test_group_matmul_with_nothing_to_sum_gives_the_bias(rng):
    x, weights, bias = operands(rng, k=0)
    assert_same_bits(zj.group_matmul(x, weights, SIZES, bias=bias), np.repeat(bias, SIZES, 0))
    assert zj.group_matmul(*operands(rng, n=0)[:2], SIZES).shape == (83, 0)


def test_group_matmul_layouts_and_post_ops(rng):
    x, weights, bias = operands(rng, n=64)
    expected, scale = grouped(x, weights, SIZES, bias)
    each = [layouts(a) for a in (x, weights, bias, np.array(SIZES))]
    for name in each[0]:
        a, w, b, sizes = (found[name] for found in each)
        y = zj.group_matmul(a, w, sizes, bias=b, post_ops=["relu", zj.post.add(a)])
        assert_near(y, np.maximum(expected, 0) + x, ulps=4, scale=scale)
    assert_near(zj.group_matmul(x, weights, SIZES, bias=bias, out=x), expected, ulps=4, scale=scale)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_group_matmul_weight_only_quantization_and_prepack(rng, kind):
    x, weights, bias = operands(rng)
    weights = WEIGHTS[kind](weights.mT).mT
    assert_grouped(zj.group_matmul(x, zj.prepack(weights, "matmul"), SIZES, bias=bias), x, weights, SIZES, bias)


@pytest.mark.parametrize(("kind", "group"), [("int8", -1), ("int4", 32)])
def test_group_matmul_input_quantization(rng, kind, group):
    x, weights, _ = operands(rng)
    weights = WEIGHTS[kind](weights.mT).mT
    y = zj.group_matmul(x, weights, SIZES, quantize_input=True)
    assert_grouped(y, zj.quantize(x, block_size=group), weights, SIZES)


@pytest.mark.parametrize("code", ["int8", "uint8"])
def test_group_matmul_static_quantization(rng, code):
    x, weights, bias = operands(rng)
    x, weights = zj.quantize(x, code), WEIGHTS["int8"](weights.mT).mT
    assert_grouped(zj.group_matmul(x, weights, SIZES, bias=bias), x, weights, SIZES, bias)


def test_group_matmul_of_integers_is_exact(rng):
    x, weights = (rng.integers(-128, 128, shape, np.int8) for shape in ((83, 64), (6, 64, 37)))
    assert_same_bits(zj.group_matmul(x, weights, SIZES), grouped(x, weights, SIZES)[0].astype(np.int32))


def test_group_matmul_cache_follows_the_values(rng):
    x, weights, _ = operands(rng)
    zj.weight_cache.clear()
    y = zj.group_matmul(x, weights, SIZES, const_weights=True)
    assert_same_bits(zj.group_matmul(x, weights, SIZES, const_weights=True, schedule="n_tile"), y)
    assert zj.weight_cache.info()[:3] == (1, 1, 1)
    weights *= 2
    assert_same_bits(zj.group_matmul(x, weights, SIZES, const_weights=True), 2 * y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_sizes": [3, 0, 1, 70, 0, 8]}, ValueError, "group_sizes sum to 82, but x has 83 rows"),
        ({"group_sizes": [4, -1, 1, 70, 0, 9]}, ValueError, "group_sizes holds -1"),
        ({"group_sizes": np.array([2**63, 2**63, 83, 0, 0, 0], np.uint64)}, ValueError, "group_sizes sum to"),
        ({"group_sizes": [80, 3]}, ValueError, "one size for each of 6 weights"),
        ({"group_sizes": [3.0, 0, 1, 70, 0, 9]}, TypeError, "group_sizes has dtype float64"),
        ({"group_sizes": None}, ValueError, "group_sizes must be given"),
        ({"weights": np.zeros((6, 37, 64))}, ValueError, r"weights must be \[E, 64, N\]"),
        ({"weights": [zj.QuantizedArray(np.zeros((64, 37), np.int8), 1.0)] * 6}, TypeError, "np.stack it"),
        ({"x": np.zeros((1, 83, 64))}, ValueError, "it must be a matrix"),
        ({"bias": np.zeros((83, 37))}, ValueError, "bias has shape"),
        ({"schedule": None}, ValueError, "schedule must be one of"),
    ],
)
def test_group_matmul_refuses_bad_arguments_before_writing(rng, change, error, message):
    x, weights, _ = operands(rng)
    out = np.full((83, 37), 3, np.float32)
    with pytest.raises(error, match=message):
        zj.group_matmul(**{"x": x, "weights": weights, "group_sizes": SIZES} | change, out=out)
    assert (out == 3).all()


def listed(rng, count):
    shapes = [(70, 64, 200), (1, 19, 5), (0, 8, 8), (9, 0, 3), (30, 32, 0), (2, 64, 300)]
    shapes = [shapes[i % len(shapes)] for i in range(count)]
    return [normal(rng, (m, k)) for m, k, _ in shapes], [normal(rng, (k, n)) for _, k, n in shapes]


@pytest.mark.parametrize("schedule", ["auto", *SCHEDULES])
def test_group_matmul_of_lists_under_each_schedule_has_the_bits_of_matmul(rng, schedule):
    xs, weights = listed(rng, 17)
    biases = [normal(rng, w.shape[1]) if i % 2 else None for i, w in enumerate(weights)]
    weights[0], weights[6] = zj.prepack(weights[0], "matmul"), WEIGHTS["int8"](weights[6].T).T
    ys = zj.group_matmul(xs, weights, bias=biases, post_ops="relu", schedule=schedule)
    assert type(ys) is list
    for y, x, weight, bias in zip(ys, xs, weights, biases, strict=True):
        assert_same_bits(y, zj.matmul(x, weight, bias=bias, post_ops="relu"))


def test_group_matmul_of_lists_with_out_and_post_quantization(rng):
    xs, weights = listed(rng, 2)
    ys = zj.group_matmul(xs, weights)
    for q, y in zip(zj.group_matmul(xs, weights, post_ops=zj.post.quantize(0.5)), ys, strict=True):
        np.testing.assert_array_equal(q.codes, zj.quantize(y, scale=0.5).codes)
    outs = [np.zeros_like(y) for y in ys]
    with pytest.raises(ValueError, match=r"out\[1\] must be writable and have shape \(1, 5\)"):
        zj.group_matmul(xs, weights, out=[outs[0], outs[0]])
    with pytest.raises(ValueError, match=r"weights\[1\] must be \[19, N\]"):
        zj.group_matmul(xs, [weights[0]] * 2, out=outs)
    with pytest.raises(ValueError, match="weights has 1 entries"):
        zj.group_matmul(xs, weights[:1], out=outs)
    assert not outs[0].any()
    assert zj.group_matmul(xs, weights, out=outs) is outs and zj.group_matmul([], []) == []
    for out, y in zip(outs, ys, strict=True):
        assert_same_bits(out, y)


def test_matmul_chain(rng):
    x, weights, bias = normal(rng, (2, 5, 19)), [normal(rng, (19, 30)), normal(rng, (30, 7))], normal(rng, 30)
    out = np.zeros((2, 5, 7), np.float32)
    assert zj.matmul_chain(x, weights, biases=[bias, None], post_ops=["relu", None], out=out) is out
    assert_same_bits(out, zj.matmul(zj.matmul(x, weights[0], bias=bias, post_ops="relu"), weights[1]))
    hidden = np.maximum(f64(x) @ weights[0] + bias, 0)
    assert_near(out, hidden @ weights[1], ulps=4, scale=(abs(x) @ abs(weights[0])) @ abs(weights[1]))
    for keywords, error, message in [
        ({"weights": weights[:1] * 2}, ValueError, r"weights\[1\]"),
        ({"weights": []}, ValueError, "weights is empty"),
        ({"weights": weights[0]}, TypeError, "weights must be a list"),
        ({"weights": weights, "biases": [bias]}, ValueError, "biases has 1 entries"),
        ({"weights": weights, "post_ops": "relu"}, TypeError, "post_ops must be a list"),
    ]:
        with pytest.raises(error, match=message):
            zj.matmul_chain(x, **keywords)
