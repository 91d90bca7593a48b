import numpy as np
import pytest

import zenjit as zj
from tests.support import FLOATS, assert_same_bits, guarded, layouts, normal
from tests.support.transformer_reference import assert_rope, assert_softmax


def check_softmax(x, axis=-1, log=False, **options):
    result = zj.softmax(x, axis, log=log, **options)
    assert_softmax(result, x, axis, log)
    return result


def check_rope(x, cos, sin, interleaved, **options):
    result = zj.rope(x, cos, sin, interleaved=interleaved, **options)
    assert_rope(result, x, cos, sin, interleaved)
    return result


@pytest.mark.parametrize(("dtype", "log"), [("float32", False), ("bfloat16", True)])
def test_softmax_tails_stay_inside_their_arrays(isa, rng, dtype, log):
    for size in [*range(1, 70), 129, 4097]:
        for axis in (0, 1):
            x = guarded(normal(rng, (3, size), dtype, 3), "end" if size % 2 else "start")
            check_softmax(x, axis, log, out=guarded(np.zeros_like(x)))


@pytest.mark.parametrize(
    ("source", "dtype", "log"),
    [("bfloat16", None, False), ("float16", "float32", False), ("float64", None, False), ("float64", "float16", True)],
)
def test_softmax_types(rng, source, dtype, log):
    for axis in (0, 1):
        assert check_softmax(normal(rng, (37, 45), source, 3), axis, log, dtype=dtype).dtype == (dtype or source)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log_softmax_keeps_the_digits_of_a_result_near_zero(dtype):
    x = np.full((5, 70), -np.inf, dtype)
    x[:, 69], x[:, 3], x[4, 40] = 0, [-1, -17, -40, -80, -17], 0  # the last row has two peaks
    expected = -np.log1p(np.exp(x[:, :69].astype(np.float64)).sum(1))
    for result in (zj.softmax(x, log=True), zj.softmax(x.T.copy(), 0, log=True).T):
        np.testing.assert_allclose(result[:, 69], expected, rtol=4 * np.finfo(dtype).eps, atol=0)


def test_softmax_along_an_axis_longer_than_scratch(rng):
    check_softmax(normal(rng, 600_001))
    check_softmax(normal(rng, (40_000, 3)), 0)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_large_masked_and_nan_rows(rng, log):
    x = normal(rng, (7, 41))
    x[0], x[1], x[2, ::2], x[3], x[4, 40], x[5, 3] = x[0] + 1e4, x[1] - 1e30, -np.inf, -np.inf, np.nan, np.inf
    for result in (check_softmax(x, 1, log), check_softmax(x.T.copy(), 0, log).T):
        assert np.isnan(result).any(1).tolist() == [False] * 3 + [True] * 3 + [False]
        assert (result[2, ::2] == (-np.inf if log else 0)).all()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_in_any_layout_in_place_and_on_any_threads(rng, axis):
    x = normal(rng, (20, 30, 41))
    with zj.options(threads=1):
        expected = zj.softmax(x, axis)
    with zj.options(threads=3):
        for name, view in layouts(x).items():
            assert_same_bits(zj.softmax(view, axis), expected)
            if name != "read-only":
                np.testing.assert_array_equal(zj.softmax(view, axis, out=view), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_tails_stay_inside_their_arrays(isa, rng, interleaved):
    for pairs in [*range(1, 35), 64]:
        x, (cos, sin) = guarded(normal(rng, (2, 3, 2 * pairs))), map(guarded, normal(rng, (2, 3, pairs)))
        check_rope(x, cos, sin, interleaved, out=guarded(np.zeros_like(x)))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_rope_types(rng, dtype, interleaved):
    x = guarded(normal(rng, (5, 42), dtype))
    assert check_rope(x, normal(rng, (5, 21)), normal(rng, (5, 21), dtype), interleaved).dtype == dtype


@pytest.mark.parametrize("shape", [(), (1,), (20,), (5, 1, 20), (2, 1, 3, 1), (2, 5, 3, 20)])
def test_rope_broadcasts_its_angles(rng, shape):
    check_rope(normal(rng, (2, 5, 3, 40)), normal(rng, shape), normal(rng, (3, 20)), False)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_in_any_layout_and_in_place(rng, interleaved):
    x, (cos, sin) = normal(rng, (60, 9, 44)), normal(rng, (2, 60, 1, 22))
    expected = check_rope(x, cos, sin, interleaved)
    for (name, view), angles in zip(layouts(x).items(), layouts(cos).values(), strict=True):
        out = None if name == "read-only" else view
        np.testing.assert_array_equal(zj.rope(view, angles, sin, interleaved=interleaved, out=out), expected)


def test_empty_arrays():
    for shape in [(0, 4), (4, 0)]:
        x = np.zeros(shape, np.float32)
        assert zj.softmax(x).shape == zj.softmax(x, 0).shape == zj.rope(x, 1.0, 0.0).shape == shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: zj.softmax(x, 2), ValueError, "axis is 2"),
        (lambda x: zj.softmax(x, 0.5), TypeError, "axis must be an integer"),
        (lambda x: zj.softmax(x, log="yes"), TypeError, "log must be True or False"),
        (lambda x: zj.softmax(1.0), ValueError, "a scalar has none"),
        (lambda x: zj.rope(x[:, :5], 1, 0), ValueError, "even length"),
        (lambda x: zj.rope(x, x, x), ValueError, r"cos has shape \(3, 8\).*\(3, 4\)"),
        (lambda x: zj.rope(x, x[:, :4], None), TypeError, "sin must be an array"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 8), np.float32))
