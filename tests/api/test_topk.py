"""`topk`, and `softmax` over several axes."""

import os

import numpy as np
import pytest

import zenjit as zj

TYPES = ["float32", "int64", "uint32"]
if os.environ.get("ZENJIT_TEST_THOROUGH"):
    TYPES += ["float64", "float16", "bfloat16", "float8_e5m2", "bool", "int8", "uint8", "int16", "int32", "uint64"]


def ranked(x, axis, largest):
    """Every index, best first. `unique` puts NaN last, and takes the two zeros for one."""
    ranks = np.unique(x.astype("float64") if "float" in x.dtype.name else x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


@pytest.mark.parametrize("dtype", TYPES)
def test_ties_and_extremes(dtype):
    if "float" in dtype:
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5]).astype(dtype)
    else:
        pool = np.array([0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7], dtype)
    x = np.random.default_rng(0).choice(pool, (3, 5, 1301))
    for axis, k in [(-1, 1), (-1, 3), (2, 700), (2, 1301), (1, 5), (0, 2), (1, 0)]:
        for largest in (True, False):
            values, indices = zj.topk(x, k, axis, largest=largest)
            want = np.take(ranked(x, axis, largest), np.arange(k), axis)
            np.testing.assert_array_equal(indices, want.astype("int64"), strict=True)
            assert values.dtype == x.dtype
            assert values.tobytes() == np.take_along_axis(x, want, axis).tobytes()


def test_a_whole_long_row_and_jit():
    x = np.random.default_rng(1).standard_normal(200_000, "float32")
    np.testing.assert_array_equal(zj.topk(x, len(x))[1], np.argsort(-x, kind="stable"))
    np.testing.assert_array_equal(zj.jit(lambda x: x[zj.topk(x[::2], 4)[1] * 2])(x), -np.sort(-x[::2])[:4])


@pytest.mark.parametrize(
    ("k", "axis", "error"), [(4, 1, ValueError), (-1, 1, ValueError), (1, 2, ValueError), (1.0, 1, TypeError)]
)
def test_bad_arguments(k, axis, error):
    with pytest.raises(error, match=r"k|axis"):
        zj.topk(np.zeros((2, 3), "float32"), k, axis)


@pytest.mark.parametrize("axis", [None, (), (1,), (0, 1), (-1, 1), (2, 0)])
def test_softmax_over_several_axes(axis):
    x = np.random.default_rng(2).standard_normal((3, 4, 21), "float32")
    powers = np.exp(x.astype("float64"))
    want = powers / powers.sum(axis, keepdims=True)
    np.testing.assert_allclose(zj.softmax(x, axis), want, rtol=1e-6)
    np.testing.assert_allclose(zj.softmax(x, axis, out=x), want, rtol=1e-6)
    with pytest.raises(ValueError, match="twice"):
        zj.softmax(x, (0, -3))
