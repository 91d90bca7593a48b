"""The pools against plain loops, and against PyTorch where it is installed."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, layouts, normal
from tests.support.convolution_reference import pooled


def random_problems(rng, count):
    for _ in range(count):
        taps = rng.integers(1, 5, 2)
        x = normal(rng, (rng.integers(1, 3), *(taps + rng.integers(0, 9, 2)), rng.integers(1, 80)))
        stride, padding = rng.integers(1, 4, 2).tolist(), rng.integers(0, taps // 2 + 1).tolist()
        yield x, taps.tolist(), {"stride": stride, "padding": padding, "ceil_mode": bool(rng.integers(2))}


def test_random_geometries(rng, vector_width):
    for x, taps, keywords in random_problems(rng, 40):
        np.testing.assert_array_equal(zj.max_pool2d(guarded(x), taps, **keywords), pooled(np.max, x, taps, **keywords))
        for keywords["count_include_pad"] in (True, False):
            assert_near(zj.avg_pool2d(x, taps, **keywords), pooled(np.mean, x, taps, **keywords), scale=1)


def test_pytorch_agrees(rng):
    torch = pytest.importorskip("torch")
    for x, taps, keywords in random_problems(rng, 60):
        dilated = {"dilation": (2, 1)} if x.shape[1] >= 2 * taps[0] else {}
        for name, more in (("max_pool2d", dilated), ("avg_pool2d", {}), ("avg_pool2d", {"count_include_pad": False})):
            theirs = getattr(torch.nn.functional, name)(torch.tensor(x).permute(0, 3, 1, 2), taps, **keywords, **more)
            assert_near(getattr(zj, name)(x, taps, **keywords, **more), theirs.permute(0, 2, 3, 1).numpy(), scale=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "uint8"])
def test_types(rng, dtype):
    x = abs(normal(rng, (7, 6, 35), scale=9)).astype(dtype)
    assert_same_bits(zj.max_pool2d(x, 2), pooled(np.max, x, 2).astype("float64" if dtype == "uint8" else dtype))
    assert_near(zj.avg_pool2d(x, 3), pooled(np.mean, x, 3))


def test_padding_on_four_sides_layouts_and_nan(rng):
    x, padding = -abs(normal(rng, (2, 7, 6, 5))), ((2, 0), (1, 2))
    x[0, 3, 3, 1], x[1, :3, :3] = np.nan, -np.inf
    expected = pooled(np.max, x, 3, 2, padding).astype("f4")
    for view in layouts(x).values():
        np.testing.assert_array_equal(zj.max_pool2d(view, 3, stride=2, padding=padding), expected)
    out = np.zeros_like(expected, order="F")
    assert zj.max_pool2d(x, 3, stride=2, padding=padding, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert zj.avg_pool2d(x, 2, padding="same").shape == (2, 4, 3, 5)
    assert zj.avg_pool2d(x[:0], 2).shape == (0, 3, 3, 5)


@pytest.mark.parametrize("code", ["int8", "uint8", "int4", "float8_e4m3fn"])
def test_one_scale_stays_quantized(rng, code):
    q = zj.quantize(normal(rng, (2, 7, 6, 9)) + 1, code)  # the scale of int4 is negative here
    largest, mean = zj.max_pool2d(q, 3, padding=1), zj.avg_pool2d(q, 3, padding=1)
    np.testing.assert_array_equal(np.asarray(largest), pooled(np.max, q, 3, padding=1))
    exact = pooled(np.mean, q, 3, padding=1, count_include_pad=True)
    assert largest.dtype == mean.dtype == q.dtype and mean.scale == q.scale
    half_step = abs(exact) / 16 + 1e-4 if "float" in code else abs(q.scale) * 0.5001
    assert (abs(f64(mean) - exact) <= half_step).all()


def test_other_quantized_inputs_give_floats(rng):
    q = zj.quantize(normal(rng, (4, 4, 9)), axis=2)
    assert_same_bits(zj.max_pool2d(q, 2), pooled(np.max, q, 2).astype("f4"))


@pytest.mark.parametrize(
    ("shape", "kernel_size", "keywords", "message"),
    [
        ((4, 4), 2, {}, "x has shape"),
        ((4, 4, 1), 0, {}, "kernel_size must be at least 1"),
        ((4, 4, 1), 5, {}, "kernel_size of 5x5 is larger than the padded image"),
        ((4, 4, 1), 3, {"padding": 2}, "at most half of kernel_size"),
        ((4, 4, 1), 3, {"padding": ((3, 0), (0, 0))}, "less than kernel_size"),
        ((0, 4, 1), 2, {"padding": 1}, "at least one pixel"),
    ],
)
def test_errors(shape, kernel_size, keywords, message):
    for pool in (zj.max_pool2d, zj.avg_pool2d):
        with pytest.raises(ValueError, match=message):
            pool(np.ones(shape, "f4"), kernel_size, **keywords)
