"""`assert_close(..., tight=True)` admits right products, and refuses small faults that ZenDNN's bound admits."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import FLOATS, f64, normal
from zenjit.testing import assert_close, tolerance


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [1, 30, 500, 4096])
def test_right_products_pass_at_any_scale(rng, dtype, k):
    for scale in 1e-3, 1, 2:
        x, weight = normal(rng, (40, k), dtype, scale), normal(rng, (50, k), dtype, scale)
        for a, b in (x, weight), (x[:1], weight), (abs(x), abs(weight)):
            assert_close(zj.linear(a, b), f64(a) @ f64(b).T, k=k, tight=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_lost_small_term_fails(rng, dtype):
    x, weight = normal(rng, (8, 4096), dtype), normal(rng, (8, 4096), dtype)
    x[:, -1], weight[:, -1] = tolerance(dtype, 4096)[0] / 2, 1
    actual, expected = (f64(x[:, :-1]) @ f64(weight[:, :-1]).T).astype(dtype), f64(x) @ f64(weight).T
    assert_close(actual, expected, k=4096)
    with pytest.raises(AssertionError):
        assert_close(actual, expected, k=4096, tight=True)


def test_small_results_get_a_small_bound():
    assert_close(np.float32([1e-8, 0]), [1e-8, 1e-9])
    with pytest.raises(AssertionError):
        assert_close(np.float32([1e-8, 0]), [1e-8, 1e-9], tight=True)


def test_an_infinity_does_not_widen_the_bound():
    assert_close(np.float32([np.inf, np.nan, 1]), [np.inf, np.nan, 1], tight=True)
    assert_close(np.zeros((0, 3), np.float32), np.zeros((0, 3)), tight=True)
    with pytest.raises(AssertionError):
        assert_close(np.float32([np.inf, np.nan, 1.00001]), [np.inf, np.nan, 1], tight=True)


def test_the_bound_is_the_documented_one():
    assert tolerance("bfloat16", 4096, tight=True) == (36 * 2**-23, 2**-7)
    assert tolerance("float64", 16, tight=True) == (6 * 2**-52, 2**-52)
    with pytest.raises(ValueError, match="relax and tight"):
        tolerance("float32", 1, relax=True, tight=True)
