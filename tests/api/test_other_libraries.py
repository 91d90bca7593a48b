"""Calls and data in other libraries' forms are read rightly, or draw a warning."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, normal
from tests.support.genomics_reference import packed
from zenjit import formats

X = normal(np.random.default_rng(0), (8, 64))
NORMS = {
    "layer_norm": lambda weight: zj.layer_norm(X, weight),
    "rms_norm": lambda weight: zj.rms_norm(X, weight),
    "fused_add_rms_norm": lambda weight: zj.fused_add_rms_norm(X, X.copy(), weight),
    "fused_layer_norm_add": lambda weight: zj.fused_layer_norm_add(X, X, weight),
    "integer.layer_norm": lambda weight: zj.integer.layer_norm(zj.quantize(X), weight, scale=1).codes,
}


@pytest.fixture(autouse=True)
def no_other_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("weight", "meant"), [((64,), "axis"), ([64], "axis"), (64, "axis"), (1e-6, "eps")])
def test_a_shape_or_eps_in_the_place_of_a_weight(name, weight, meant):
    expected = NORMS[name](np.array(weight))
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{meant}=") as caught:
            assert_same_bits(NORMS[name](weight), expected)
        assert [warning.filename for warning in caught] == [__file__]


def test_a_shape_of_two_axes_names_axis_and_plain_weights_draw_no_warning():
    with pytest.warns(UserWarning, match="axis=-2"), pytest.raises(ValueError, match="does not broadcast"):
        zj.layer_norm(X, (8, 64))
    for weight in (2, 0.5, [3] * 64, [64.0]):
        assert_same_bits(zj.rms_norm(X, weight), zj.rms_norm(X, np.array(weight)))


def test_tensors_that_look_channels_first():
    torch = pytest.importorskip("torch")
    for pool in (zj.max_pool2d, zj.avg_pool2d):
        with pytest.warns(UserWarning, match="NCHW"):
            pool(torch.ones(1, 4, 8, 8), 2)
        assert pool(torch.ones(1, 8, 8, 4), 2).shape == (1, 4, 4, 4)
    x, statistic = torch.ones(2, 8, 8, 8), np.ones(8, np.float32)
    with pytest.warns(UserWarning, match="axis=1 or axis=3"):
        zj.batch_norm(x, statistic, statistic)
    assert not zj.batch_norm(x, statistic, statistic, axis=3).any()


@pytest.mark.parametrize("operator", [zj.genomics.ccc, zj.genomics.ccc_tally])
def test_dosages(rng, operator):
    dosages = rng.binomial(2, 0.3, (20, 500)).astype(np.uint8)
    codes = np.where(dosages == 2, 3, dosages)
    for arguments, fields in (((dosages,), None), ((codes, dosages), None), ((packed(dosages),), 500)):
        with pytest.warns(UserWarning, match=r"dosage.*np\.where"):
            operator(*arguments, fields=fields)
    assert_same_bits(operator(packed(codes), fields=500), operator(codes))
    operator(codes & 1)
    operator(dosages[:2, :9])


def test_scales_in_float8_e8m0fnu(rng):
    torch = pytest.importorskip("torch")
    blocks, exponents = rng.integers(0, 256, (4, 2, 16), np.uint8), rng.integers(120, 130, (4, 2), np.uint8)
    scales = torch.from_numpy(exponents).view(torch.float8_e8m0fnu)
    assert_same_bits(np.asarray(formats.from_mxfp4(blocks, scales)), np.asarray(formats.from_mxfp4(blocks, exponents)))
    assert zj.asarray(scales).dtype == ml_dtypes.float8_e8m0fnu
    assert zj.to_torch(zj.asarray(scales)).dtype == scales.dtype
    assert (np.asarray(zj.QuantizedArray(np.ones((4, 2), np.int8), scales)) == 2.0 ** (exponents - 127.0)).all()


@pytest.mark.parametrize("shape", [(), (1,), (8, 1), (8, 2)])
def test_compressed_tensors_zero_points_that_are_not_packed(rng, shape):
    codes = rng.integers(-8, 8, (8, 32))
    words = ((codes + 8).reshape(8, 4, 8) << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)
    zero_point = np.asarray(rng.integers(-8, 0, shape), np.int8)
    q = formats.from_compressed_tensors(words, np.full(shape, 0.5, np.float32), (8, 32), zero_point)
    spread = np.repeat(zero_point, 16, -1) if shape == (8, 2) else zero_point
    assert (np.asarray(q) == (codes - spread) * 0.5).all()


W = X[:, ::-1].copy()
DEEP = {
    "matmul": lambda deep: zj.matmul(deep(X), deep(W.T)),
    "const_weights": lambda deep: zj.matmul(X, deep(W.T), const_weights=True),
    "a quantized weight": lambda deep: zj.linear(X, zj.quantize(deep(W), axis=-2)),
    "wide integers": lambda deep: zj.matmul(deep(X.astype(np.int64)), W.T.astype(np.int64)).astype(np.float32),
    "post.quantize": lambda deep: zj.apply(deep(X), zj.post.quantize(deep(abs(W[0])))),
    "integer.add": lambda deep: zj.integer.add(zj.quantize(deep(X)), zj.quantize(W), scale=0.1),
    "attention": lambda deep: zj.attention(deep(X), W, W),
    "layer_norm": lambda deep: zj.layer_norm(deep(X)),
    "softmax": lambda deep: zj.softmax(deep(X)),
}


@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("axes", [35, 56, 64])
def test_as_many_axes_as_numpy_allows(name, axes):
    result = np.asarray(DEEP[name](lambda a: a.reshape((1,) * (axes - a.ndim) + a.shape)))
    assert result.ndim == axes
    assert_near(result.squeeze(), np.asarray(DEEP[name](lambda a: a)), ulps=4, scale=64 * ("weight" in name))


def test_a_pack_of_the_most_axes():
    for weight in (W.reshape((1,) * 54 + W.shape), zj.quantize(W.reshape((1,) * 54 + W.shape), "int4", block_size=32)):
        assert (np.asarray(zj.prepack(weight).unpack()) == np.asarray(weight)).all()
    with pytest.raises(ValueError, match="at most 56"):
        zj.prepack(W.reshape((1,) * 55 + W.shape))
