"""`conv1d`, `conv_transpose2d`, `resize` and `group_norm`, beyond what the table of cases draws."""

import pickle

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, normal
from tests.support.convolution_reference import ULPS, by_image, convolve_1d, group_normed, transposed


@pytest.mark.parametrize(
    ("taps", "window"),
    [
        ((2, 2), {"stride": 2}),
        ((3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((1, 16), {"stride": (1, 8), "padding": (0, 4)}),
        ((3, 3), {"padding": 3}),
        ((1, 2), {"stride": 3, "padding": "same"}),
        ((3, 4), {"stride": (2, 4), "dilation": (2, 6), "padding": ((0, 3), (7, 1))}),
    ],
)
def test_a_transposed_convolution_adds_in_place_and_multiplies_no_inserted_zero(rng, taps, window):
    x, weight = normal(rng, (2, 6, 7, 20)), normal(rng, (*taps, 20, 24))
    expected, terms = transposed(x, weight, **window), transposed(abs(x), abs(weight), **window)
    for given in weight, pickle.loads(pickle.dumps(zj.prepack(weight, "conv_transpose2d"))):
        out = np.ones(expected.shape, np.float32)
        zj.conv_transpose2d(x, given, post_ops=zj.post.add(out), algorithm="direct", out=out, **window)
        assert_near(out, expected + 1, ulps=ULPS, scale=terms)
    weight[0, 0] = np.inf  # it would make NaN of a zero between two pixels
    lone = zj.conv_transpose2d(np.ones_like(x), weight, stride=taps)
    assert np.isinf(lone[:, :: taps[0], :: taps[1]]).all() and np.isinf(lone).sum() == 2 * 6 * 7 * 24


def test_a_transposed_convolution_of_stride_one_may_take_winograd(rng):
    x, weight = normal(rng, (9, 10, 16)), normal(rng, (3, 3, 16, 16))
    for padding in 0, 3:
        actual = zj.conv_transpose2d(x, weight, padding=padding, algorithm="winograd")
        assert_near(actual, transposed(x, weight, padding=padding), ulps=2 * ULPS, scale=144)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("blocks", [{"axis": -1}, {}, {"axis": -2}])
def test_quantized_filters(rng, groups, blocks):
    x = normal(rng, (2, 1, 9, 32))
    codes = zj.quantize(normal(rng, (1, 4, 32, 16)), **blocks)
    actual = zj.conv_transpose2d(x, codes, stride=(1, 2), padding=(0, 1), groups=groups, quantize_input=True)
    assert_near(actual, transposed(by_image(x), codes, (1, 2), (0, 1), groups=groups), ulps=ULPS, scale=64)
    codes = zj.quantize(normal(rng, (3, 32 // groups, 32)), **blocks)
    packed = zj.prepack(codes, "conv1d", groups=groups)
    assert np.array_equal(packed.unpack(), codes)
    static = zj.quantize(x[:, 0], axis=0)
    assert_near(
        zj.conv1d(static, packed, groups=groups), convolve_1d(static, codes, groups=groups), ulps=ULPS, scale=96
    )


def test_jit_fuses_what_follows_and_packs_constants_once(rng):
    x, up, line, gain = (
        normal(rng, (2, 5, 6, 16)),
        normal(rng, (4, 4, 16, 32)),
        normal(rng, (3, 32, 16)),
        normal(rng, 32),
    )

    def layers(x, up):
        y = np.maximum(zj.conv_transpose2d(x, up, stride=2, padding=1) + gain, 0)
        y = zj.resize(np.maximum(zj.group_norm(y, 4, gain, gain), 0), (7, 9), mode="linear")
        return np.maximum(zj.conv1d(np.pad(y.reshape(2, -1, 32), ((0, 0), (2, 0), (0, 0))), line), 0)

    packed = zj.prepack(up, "conv_transpose2d")
    for function, arguments in (zj.jit(lambda x: layers(x, up)), [x]), (zj.jit(layers), [x, packed]):
        assert_near(function(*arguments), layers(x, packed), ulps=ULPS, scale=100)
        with zj.profile() as profile:
            function(*arguments)
        assert [record.op for record in profile.records] == ["conv_transpose2d", "group_norm", "resize", "conv1d"]


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 1), (0, 1e30), (3, 0), (0, 1e-30)])
def test_group_norm_keeps_its_digits(rng, mean, spread):
    x, eps = mean + normal(rng, (2, 70, 33, 12), scale=spread), 1e-5 * (not spread)
    assert_near(zj.group_norm(x, 3, eps=eps), group_normed(x, 3, eps), scale=1)


def test_group_norm_keeps_nan_in_its_group_and_works_in_place(rng):
    x = normal(rng, (2, 40, 12))
    x[1, 7, 5] = np.inf
    with np.errstate(invalid="ignore"):
        expected = group_normed(x, 3)
    alone = zj.group_norm(x[:1], 3)
    assert_near(zj.group_norm(x, 3, out=x), expected, scale=1)
    assert_same_bits(x[:1], alone)


def test_nearest_copies_and_linear_keeps_corners(rng):
    x = normal(rng, (3, 4, 16))
    x[0, 0] = np.inf
    assert_same_bits(zj.resize(x, (6, 12)), x.repeat(2, 0).repeat(3, 1))
    ramp = np.broadcast_to(np.float32([0, 4, 8])[:, None], (1, 3, 16))
    assert f64(zj.resize(ramp, (1, 5), mode="linear", align_corners=True))[0, :, 0].tolist() == [0, 2, 4, 6, 8]
    assert f64(zj.resize(ramp, (1, 6), mode="linear"))[0, :, 0].tolist() == [0, 1, 3, 5, 7, 8]


X, LINE, UP = np.ones((1, 4, 4, 6), np.float32), np.ones((3, 6, 4), np.float32), np.ones((2, 2, 6, 4), np.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"\[N, L, C\]", lambda: zj.conv1d(X, LINE)),
        (r"\[K, 6, C_out\]", lambda: zj.conv1d(X[0], LINE.T[:, :5])),
        (r"\[K, C / groups, C_out\]", lambda: zj.conv1d(X[0], UP)),
        ("left, right", lambda: zj.conv1d(X[0], LINE, padding=(1, 2, 3))),
        ("needs op='conv1d'", lambda: zj.conv1d(X[0], zj.prepack(UP, "conv2d"))),
        ("needs op='conv_transpose2d'", lambda: zj.conv_transpose2d(X, zj.prepack(UP, "conv2d"))),
        (r"\[KH, KW, 6, C_out / groups\]", lambda: zj.conv_transpose2d(X, UP.mT)),
        ("groups is 4", lambda: zj.conv_transpose2d(X, UP, groups=4)),
        ("output_padding is 2", lambda: zj.conv_transpose2d(X, UP, stride=2, output_padding=2)),
        ("leaves none", lambda: zj.conv_transpose2d(X, UP, padding=3)),
        ("the filter is 2x2", lambda: zj.conv_transpose2d(X, UP, algorithm="winograd")),
        ("mode must be", lambda: zj.resize(X, 2, mode="area")),
        ("align_corners needs", lambda: zj.resize(X, 2, align_corners=True)),
        ("size must be", lambda: zj.resize(X, (0, 2))),
        ("at least one pixel", lambda: zj.resize(X[:, :0], 2)),
        ("groups is 4", lambda: zj.group_norm(X, 4)),
        (r"\[N, \.\.\., C\]", lambda: zj.group_norm(X[0, 0, 0], 2)),
        ("weight has shape", lambda: zj.group_norm(X, 2, np.ones(2))),
    ],
)
def test_errors(message, call):
    with pytest.raises(ValueError, match=message):
        call()
