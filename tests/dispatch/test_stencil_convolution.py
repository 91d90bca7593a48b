"""Packed filters that are short, or whose codes are scaled once: the stencil path."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, normal
from tests.support.convolution_reference import by_image, check, convolve


def path(*arguments, **keywords):
    return zj.explain(zj.conv2d, *arguments, **keywords).name


@pytest.mark.parametrize(
    ("shape", "filters", "window"),
    [
        ((2, 37, 41, 3), (3, 3, 3, 32), {"stride": 2, "padding": 1}),
        ((1, 300, 700, 3), (3, 3, 3, 29), {"stride": (3, 1), "padding": ((9, 0), (0, 14))}),
        ((1, 1, 9000, 12), (1, 3, 12, 24), {"dilation": 50, "padding": (0, 50)}),
        ((3, 11, 9, 16), (1, 1, 16, 300), {}),
        ((3, 11, 9, 16), (1, 1, 16, 32), {"stride": 2}),
        ((2, 9, 8, 40), (3, 3, 40, 1), {}),
    ],
)
def test_floats_in_any_layout_and_on_any_threads(rng, shape, filters, window):
    x, packed = normal(rng, shape), zj.prepack(normal(rng, filters), "conv2d")
    assert path(x, packed, **window).startswith("stencil")
    result = check(guarded(x), packed, **window)
    planes, flipped = (
        guarded(x.transpose(0, 3, 1, 2), "start").transpose(0, 2, 3, 1),
        x[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
    )
    for threads, same in (1, planes), (7, flipped):
        with zj.options(threads=threads):
            assert_same_bits(zj.conv2d(same, packed, **window), result)


@pytest.mark.parametrize("largest", [64, 127])
def test_codes_sum_exactly_on_every_tier(rng, isa, largest):
    """With scales of 1, the result is the integer itself. The first image and column are as large as can be."""
    for inputs, side, window in (
        (3, 5, {"stride": 2, "padding": 2}),
        (16, 3, {"padding": 2, "dilation": 2}),
        (32, 1, {}),
    ):
        codes = rng.integers(-largest, largest + 1, (side, side, inputs, 32)).astype(np.int8)
        x = rng.integers(0, 256, (2, 9, 10, inputs)).astype(np.uint8)
        x[0], codes[..., 0], codes[..., 1] = 255, largest, -largest
        weight = zj.QuantizedArray(codes, np.ones(32, np.float32))
        for q in zj.QuantizedArray(x, 1.0, 37), zj.QuantizedArray((x ^ 128).view(np.int8), 1.0, -128):
            assert path(q, weight, **window).startswith("stencil")
            assert np.array_equal(zj.conv2d(q, weight, **window), convolve(q, codes, **window))


def test_one_pair_of_large_codes_is_enough_to_widen(rng):
    x = zj.QuantizedArray(np.full((5, 5, 32), 255, np.uint8), 1.0, 0)
    for pair in (64, 65), (-128, -1), (127, -128):
        codes = np.ones((1, 1, 32, 32), np.int8)
        codes[0, 0, 30:, 31] = pair
        assert zj.conv2d(x, zj.QuantizedArray(codes, 1.0))[0, 0, 31] == 255 * (30 + sum(pair))


def test_zero_points_and_a_scale_for_each_image(rng):
    x = normal(rng, (3, 7, 7, 32)) * np.float32([1, 50, 1e-3])[:, None, None, None]
    weight = zj.QuantizedArray(rng.integers(0, 200, (3, 3, 32, 32)).astype(np.uint8), 0.01, 100)
    assert path(x, weight, quantize_input=True).startswith("stencil")
    check(x, weight, values=(by_image(x), weight), padding=1, quantize_input=True)
    far = zj.quantize(abs(x[0]) + 5, "uint8")  # no code stands for the padding's 0
    assert far.zero_point.item() < 0
    check(far, weight, padding=1, ulps=16)


def test_a_trace_serves_filters_whose_scales_lie_otherwise(rng):
    x, weight = zj.quantize(normal(rng, (7, 7, 32))), normal(rng, (3, 3, 32, 32))
    traced = zj.jit(lambda codes, w: zj.conv2d(zj.QuantizedArray(codes, x.scale), w))
    for axis in 3, 0:
        q = zj.quantize(weight, axis=axis)
        assert_near(traced(x.codes, zj.prepack(q, "conv2d")), convolve(f64(x), q), scale=288)
