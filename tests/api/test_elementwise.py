import numpy as np
import pytest

import zenjit as zj
from tests.support import (
    ACTIVATIONS,
    FLOATS,
    assert_near,
    assert_same_bits,
    f64,
    guarded,
    layouts,
    normal,
    post_op_cases,
)

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
SPECIALS = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, -1e-30, 30, -30, 100, -100, 1e10, -1e10]


def assert_cast(x, dtype):
    with np.errstate(all="ignore"):
        got, expected = zj.cast(x, dtype), x.astype(dtype)
        nan = np.isnan(f64(expected))
        np.testing.assert_array_equal(np.isnan(f64(got)), nan)
    assert_same_bits(got[~nan], expected[~nan])


@pytest.mark.parametrize("dtype", NARROW)
@np.errstate(all="ignore")
def test_cast_of_every_code_and_every_tie(vector_width, dtype):
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size).astype(f"u{size}").view(dtype)
    assert_cast(codes, "float32")
    values = np.unique(f64(codes))
    ties = np.float32((values[1:] + values[:-1]) / 2)
    spread = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    assert_cast(np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), spread]), dtype)


@pytest.mark.parametrize("dtype", NARROW)
@np.errstate(all="ignore")
def test_cast_from_float64_just_off_a_tie(dtype):
    values = np.unique(f64(np.arange(2**16).astype("u2").view(dtype)))
    ties = (values[1:] + values[:-1]) / 2
    assert_cast(np.concatenate([ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [1e300, -1e300, 1e-300]]), dtype)


def test_cast_to_bfloat16_keeps_nan_and_subnormals(vector_width):
    x = np.array([0x7F800001, 0x7FFFFFFF, 0x3F808000, 0x3F818000, 0x00400000], np.uint32).view(np.float32)
    got = zj.cast(x, "bf16")
    assert np.isnan(f64(got[:2])).all()
    assert got[2:].view(np.uint16).tolist() == [0x3F80, 0x3F82, 0x0040]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(vector_width, name):
    x = np.float32([*np.linspace(-12, 12, 4001), *SPECIALS])
    assert_near(zj.apply(x, name), ACTIVATIONS[name](f64(x)), ulps=3, scale=0.1)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "tanh", "mish", "silu"])
def test_activations_in_float64(name):
    x = np.array([*np.linspace(-12, 12, 4001), *SPECIALS])
    assert_near(zj.apply(x, name), ACTIVATIONS[name](x), ulps=12, scale=0.5)


@pytest.mark.parametrize("name", ["add", "mul", "clip", "leaky_relu", "elu", "chain"])
def test_post_ops_with_arguments(vector_width, rng, name):
    x = normal(rng, (3, 5, 37))
    post_ops, formula = post_op_cases(rng, x.shape)[name]
    assert_near(zj.apply(x, post_ops), formula(f64(x)), ulps=3, scale=1)


def test_relu_keeps_nan(vector_width):
    np.testing.assert_array_equal(zj.apply(np.float32([np.nan, -1, 0, 1, np.inf]), "relu"), [np.nan, 0, 0, 1, np.inf])


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_layout_of_input_operand_and_out(vector_width, rng, dtype):
    x = normal(rng, (3, 37, 21), dtype)
    expected = zj.apply(x, zj.post.mul(x))
    assert_near(expected, f64(x) ** 2)
    for name, view in {**layouts(x), "columns": x.mT.copy().mT}.items():
        assert_same_bits(zj.apply(view, zj.post.mul(view)), expected)
        if name != "read-only":
            assert zj.apply(x, zj.post.mul(x), out=view) is view
            np.testing.assert_array_equal(f64(view), f64(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("at", ["start", "end"])
def test_tails_stay_inside_their_arrays(vector_width, rng, dtype, at):
    for shape in [(1, 1), (1, 9), (9, 3), (17, 33)]:
        x, out = guarded(normal(rng, shape, dtype), at), guarded(np.zeros(shape, dtype), at)
        assert_near(zj.apply(x, zj.post.mul(x), out=out), f64(x) ** 2)
        assert_near(zj.apply(x.T, zj.post.mul(x[::-1, ::-1].T)), f64(x.T) * f64(x[::-1, ::-1].T))


def test_out_that_overlaps_an_input_gives_the_result_of_a_copy():
    x = np.arange(100_000, dtype=np.float32)
    zj.apply(x[:-1], zj.post.add(x[:0:-1]), out=x[1:])
    assert x[0] == 0 and (x[1:] == 99_999).all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1, 1), (300, 700)])
def test_shapes(rng, shape):
    x = normal(rng, shape)
    assert_near(zj.apply(x, "relu"), np.maximum(x, 0))


def test_integers_count_as_float64():
    for x in ([-1, 2**40 + 1], np.uint8([0, 255]), np.array([True, False])):
        assert_same_bits(zj.apply(x, "relu"), np.maximum(f64(x), 0))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"post_ops": "swish"}, ValueError, "post_ops.*'silu'.*'swish'"),
        ({"post_ops": [np.tanh]}, TypeError, "post_ops"),
        ({"post_ops": zj.post.add(np.ones(4))}, ValueError, r"post.add.*\(4,\).*\(2, 3\)"),
        ({"x": np.ones(3, complex)}, TypeError, "x has dtype complex128"),
        ({"x": "text"}, TypeError, "x must be an array of numbers"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"x": [[1], [1, 2]]}, ValueError, "x is not a regular array"),
        ({"x": np.ma.ones((2, 3))}, TypeError, "x is a masked array"),
        ({"dtype": "int8", "out": None}, TypeError, "dtype is int8"),
        ({"dtype": []}, TypeError, "dtype"),
        ({"dtype": "float16"}, TypeError, "must agree"),
        ({"out": np.zeros((3, 2), np.float32)}, ValueError, r"out has shape \(3, 2\)"),
        ({"out": np.broadcast_to(np.float32(0), (2, 3))}, ValueError, "out is read-only"),
        ({"out": [[0.0] * 3] * 2}, TypeError, "out must be a writable array"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, error, words):
    out = np.zeros((2, 3), np.float32)
    with pytest.raises(error, match=words):
        zj.apply(**{"x": np.ones((2, 3), np.float32), "post_ops": "relu", "out": out} | arguments)
    assert not out.any()
