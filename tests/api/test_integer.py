import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zenjit as zj
from tests.support import f64, normal
from tests.support.quantization_reference import assert_encodes
from tests.support.quantization_reference import exact_values as values

LIMITS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767), "int4": (-8, 7), "uint4": (0, 15)}


def random(rng, shape, code="int8", scale=0.05, zero_point=3, **more):
    return zj.QuantizedArray(rng.integers(*LIMITS[code], shape, endpoint=True).astype(code), scale, zero_point, **more)


def check_add(a, b, code, scale, zero_point=0):
    result = zj.integer.add(a, b, scale=scale, zero_point=zero_point, dtype=code)
    assert_encodes(result, values(a) + values(b), code, scale, zero_point)


@np.errstate(all="ignore")
def check_layer_norm(x, weight, bias, code, scale, zero_point=0, eps=1e-5):
    result = zj.integer.layer_norm(x, weight, bias, eps=eps, scale=scale, zero_point=zero_point, dtype=code)
    centered = (f64(x.codes) - f64(x.codes).mean(-1, keepdims=True)) * f64(x.scale)
    expected = centered / np.sqrt((centered**2).mean(-1, keepdims=True) + eps)
    expected = expected * (1 if weight is None else f64(weight)) + (0 if bias is None else f64(bias))
    assert_encodes(result, expected, code, scale, zero_point)


def check_softmax(x, code):
    terms = np.exp(values(x) - values(x).max(-1, keepdims=True))
    scale = {"uint8": 1 / 256, "int16": 1 / 32768}[code]
    assert_encodes(zj.integer.softmax(x, dtype=code), terms / terms.sum(-1, keepdims=True), code, scale)


def test_every_tail_on_every_tier(isa, rng):
    for size in [*range(1, 70), 129, 4097]:
        x = random(rng, (3, size))
        check_add(x, random(rng, (3, size), scale=0.02), "int8", 0.06, -5)
        check_layer_norm(x, normal(rng, size), normal(rng, size), "int8", 0.03, 7)
        check_softmax(x, "uint8")


@pytest.mark.parametrize(("source", "code"), [("uint8", "int16"), ("int16", "uint8"), ("int4", "uint4")])
def test_code_types(rng, source, code):
    x = random(rng, (300, 101), source, 6 / LIMITS[source][1], 1.5, offset=0.25)
    scale = 4 / LIMITS[code][1]
    check_add(x, random(rng, (300, 101), scale=0.01), code, scale, 2)
    check_layer_norm(x, normal(rng, 101, "bfloat16"), None, code, scale, 2)
    check_softmax(x, "int16")


@given(st.integers(-30, 30), st.integers(-9, 3), st.sampled_from([1, -1]), st.integers(-300, 300))
def test_any_scales(exponent, ratio, sign, zero_point):
    rng, scale = np.random.default_rng(0), sign * 1.37 * 10.0**exponent
    a = random(rng, (20, 50), scale=scale, zero_point=zero_point)
    opposite = zj.QuantizedArray(a.codes, -scale, zero_point)
    for b in (random(rng, (20, 50), scale=0.3 * scale), opposite):
        check_add(a, b, "int8", abs(scale) * 10.0**ratio, zero_point)
    check_layer_norm(a, normal(rng, 50), normal(rng, 50), "int8", sign * 10.0**ratio, zero_point)
    check_softmax(a, "int16")


def test_layer_norm_where_the_bias_cancels_a_large_term(rng):
    x, weight = random(rng, (1, 50)), normal(rng, 50)
    bias = (-zj.layer_norm(values(x), weight)[0]).astype(np.float32)
    check_layer_norm(x, weight, bias, "int8", 1e-8)


@pytest.mark.parametrize("code", ["uint8", "int16"])
def test_long_rows_at_the_highest_code(code):
    codes = np.full((2, 300_000), LIMITS[code][1], code)
    codes[0, ::1000] -= 1
    x = zj.QuantizedArray(codes, 9.0)
    check_layer_norm(x, np.ones(300_000, zj.bfloat16), None, "int16" if code == "uint8" else "uint8", 0.2, 200, eps=0)
    check_softmax(zj.QuantizedArray(codes, -9.0), "int16")


def test_a_certain_outcome_saturates():
    x = zj.QuantizedArray(np.int8([127, -128]), 1.0)
    assert zj.integer.softmax(x).codes.tolist() == [255, 0]
    assert zj.integer.softmax(x, dtype=np.int16).codes.tolist() == [32767, 0]


def test_broadcasts_views_and_empty_arrays(rng):
    for shapes in [((4, 1, 9), (5, 9)), ((), (3,)), ((3, 1), (1, 40)), ((), ()), ((0, 3), (3,))]:
        check_add(*(random(rng, shape) for shape in shapes), "int8", 0.1)
    turned = random(rng, (30, 20)).T
    check_add(turned, turned, "int8", 0.1)
    check_layer_norm(turned, normal(rng, 60)[::2], normal(rng, 30), "int8", 0.03)
    check_softmax(turned, "uint8")
    empty = random(rng, (3, 0))
    assert zj.integer.softmax(empty).shape == zj.integer.layer_norm(empty, scale=1).shape == (3, 0)


def test_parameters_may_come_from_another_array(rng):
    x = random(rng, (4, 9))
    total = zj.integer.add(x, x, scale=x.scale, zero_point=x.zero_point, dtype=x.dtype)
    assert_encodes(total, 2 * values(x), "int8", 0.05, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zj.integer.add(x, x.codes, scale=1), TypeError, "b must be a per-tensor QuantizedArray"),
        (lambda x: zj.integer.add(x, x.T, scale=1), ValueError, "do not broadcast"),
        (lambda x: zj.integer.add(x, x, scale=0), ValueError, "scale must not be zero"),
        (lambda x: zj.integer.add(x, x, scale=np.nan), ValueError, "scale must be finite"),
        (lambda x: zj.integer.add(x, x, scale=[1, 2]), ValueError, "scale has shape"),
        (lambda x: zj.integer.add(x, x, scale=1, zero_point=0.5), ValueError, "zero_point must be a whole number"),
        (lambda x: zj.integer.add(x, x, scale=1, dtype="float32"), TypeError, "dtype must be one of"),
        (lambda x: zj.integer.layer_norm(x, np.ones(3), scale=1), ValueError, "weight has shape"),
        (lambda x: zj.integer.layer_norm(x, eps=-1, scale=1), ValueError, "eps must be"),
        (lambda x: zj.integer.softmax(x, dtype="int8"), TypeError, "uint8, int16"),
        (lambda x: zj.integer.softmax(x[0][0]), ValueError, "x is a scalar"),
        (lambda x: zj.integer.softmax(zj.QuantizedArray(x.codes, np.ones((3, 1)))), ValueError, "per tensor"),
        (lambda x: zj.integer.softmax(zj.QuantizedArray(x.codes.astype("float8_e5m2"), 1)), TypeError, "float8_e5m2"),
    ],
)
def test_bad_arguments_are_named(rng, call, error, message):
    with pytest.raises(error, match=message):
        call(random(rng, (3, 4)))


def check_surrogate(x, surrogate, code, softmax=zj.integer.softmax):
    bias, slope, limit = (np.asarray(part, np.int64)[..., None] for part in surrogate)
    codes = x.codes.astype(np.int64)
    scores = bias - slope * np.minimum(codes.max(-1, keepdims=True) - codes, limit)
    result = softmax(x, dtype=code, surrogate=surrogate)
    assert_encodes(result, scores / scores.sum(-1, keepdims=True), code, 2**-8 if code == "uint8" else 2**-15)


@pytest.mark.parametrize(("source", "code"), [("int8", "uint8"), ("int16", "int16")])
def test_the_surrogate(rng, vector_width, source, code):
    reach = LIMITS[source][1] - LIMITS[source][0]
    for size in (1, 5, 64, 77, 5000):
        x = random(rng, (2, 3, size), source)
        for surrogate in (120, 3, 40), (7, 0, 0), (reach, 1, 10**9), (2**31 - 1, (2**31 - 1) // reach, reach):
            check_surrogate(x, surrogate, code)
        check_surrogate(x, (np.uint8([[200], [255]]), np.int8([1, 2, 0]), np.arange(95, 101).reshape(2, 3)), code)


def test_the_surrogate_of_one_row_of_none_and_inside_jit(rng):
    check_surrogate(random(rng, 9), (120, 3, 40), "uint8")
    assert zj.integer.softmax(random(rng, (0, 9)), surrogate=(120, 3, 40)).shape == (0, 9)
    traced, x = zj.jit(zj.integer.softmax), random(rng, (3, 40))
    check_surrogate(x, (120, np.arange(3), 40), "uint8", traced)
    with pytest.raises(ValueError, match="is -40; it must not be negative"):
        traced(x, dtype="uint8", surrogate=(120, np.arange(2, 5), 40))


@pytest.mark.parametrize(
    ("surrogate", "error", "message"),
    [
        ((119, 3, 40), ValueError, "is -1; it must not be negative"),
        ((0, 0, 0), ValueError, "bias must be from 1"),
        ((9, -1, 4), ValueError, "slope must be from 0"),
        ((9, 1, np.uint64(2**63)), ValueError, "limit must be from 0"),
        ((9.0, 1, 4), TypeError, "bias has dtype float64"),
        ((9, 1), TypeError, r"must be \(bias, slope, limit\)"),
        (([9, 9], [1, 1, 1], 4), ValueError, "do not broadcast together"),
        (([9, 9], 1, 4), ValueError, "surrogate"),
    ],
)
def test_a_bad_surrogate(rng, surrogate, error, message):
    with pytest.raises(error, match=message):
        zj.integer.softmax(random(rng, (3, 8)), surrogate=surrogate)
