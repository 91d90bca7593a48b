"""`attention` with `precision="int16"` and `"fast"`."""

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_int16 import relative_error
from tests.support import assert_same_bits, guarded, normal
from tests.support.internals import tier
from tests.support.transformer_reference import attended


def inputs(rng, queries, keys, dim=64, value_dim=64):
    return [normal(rng, shape) for shape in [(4, queries, dim), (2, keys, dim), (2, keys, value_dim)]]


def rounded(*arrays, **keywords):
    return zj.attention(*map(guarded, arrays), precision="int16", **keywords)


def check(*arrays, **keywords):
    error = relative_error(rounded(*arrays, **keywords), attended(*arrays, **keywords)[0])
    assert 5e-6 < error < 4e-4  # float32's would be less


@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512_vnni"])
def test_each_width_and_step(rng, isa):
    with zj.options(isa=tier(isa)):
        check(*inputs(rng, 70, 601, 33, 70), window=300)


@pytest.mark.parametrize("shape", [(1, 700), (3, 1, 1, 5), (130, 130), (20, 300, 768, 130), (50, 257, 7, 3)])
def test_shapes(rng, shape):
    check(*inputs(rng, *shape), causal=True)


def test_every_short_dim_with_heads_cut_from_a_projection(rng):
    for dim in range(2, 67):
        q, k, v = normal(rng, (45, 3, 2, dim)).transpose(1, 2, 0, 3)
        assert relative_error(zj.attention(q, k, v, precision="int16"), attended(q, k, v)[0]) < 4e-4


def test_no_keys_and_no_dim(rng):
    assert not rounded(*inputs(rng, 3, 0)).any()
    check(*inputs(rng, 3, 9, 0))


@pytest.mark.parametrize("keys", [1, 8, 9, 255, 256, 1000])
def test_no_sum_overflows(keys):
    """Every code is as large as it can be, and every product has one sign."""
    q, k = np.ones((100, 768), np.float32), np.full((keys, 768), 0.01, np.float32)
    assert np.allclose(rounded(q, k, -3 * q[:1, :9].repeat(keys, 0)), -3, rtol=5e-4)
    k[-1] *= 1.1
    v = np.eye(keys, 1, 1 - keys, np.float32)
    assert np.allclose(rounded(q, k, v), attended(q, k, v)[0], rtol=2e-3)


@pytest.mark.parametrize("size", [1e-25, 1e37])
def test_values_of_any_size(rng, size):
    q, k, v = inputs(rng, 20, 30)
    check(q, k, v * np.float32(size / 30))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_masked_keys_change_no_bit(rng, value):
    (q, k, v), mask = inputs(rng, 40, 300), rng.random(300) < 0.7
    check(q, k, v, mask=mask)
    expected = rounded(q, k, v, mask=mask)
    k[:, ~mask] = v[:, ~mask] = value
    assert_same_bits(rounded(q, k, v, mask=mask), expected)
    assert not rounded(q, k, v, mask=mask & False).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_the_rows_that_see_it(rng, value):
    q, k, v = inputs(rng, 40, 40)
    expected = rounded(q, k, v, causal=True)
    v[:, 25, 3] = value
    actual = rounded(q, k, v, causal=True)
    assert_same_bits(actual[:, :25], expected[:, :25])
    assert np.isnan(actual[:, 25:]).all()


@pytest.mark.parametrize("precision", ["int16", "fast"])
def test_bits_depend_on_neither_threads_nor_the_batch(rng, precision):
    q, k, v = inputs(rng, 300, 300)
    with zj.options(threads=1, precision=precision):
        expected = zj.attention(q, k, v, causal=True)
    with zj.options(threads=3, precision=precision):
        assert_same_bits(zj.attention(q, k, v, causal=True), expected)
    with zj.options(batch_invariant=True, precision=precision):
        token = zj.attention(q[:, 270:271], k[:, :271], v[:, :271], causal=True)
        assert_same_bits(token, zj.attention(q, k, v, causal=True)[:, 270:271])


def test_narrow_and_quantized_caches(rng):
    q, k, v = inputs(rng, 20, 300)
    check(q, k.astype("float16"), v.astype("float16"))
    k, v = zj.quantize(k, block_size=32), zj.quantize(v, block_size=32)
    assert_same_bits(zj.attention(q, k, v, precision="int16"), rounded(q, zj.dequantize(k), zj.dequantize(v)))


def test_fast_rounds_only_where_many_rows_share_the_keys(rng):
    q, k, v = inputs(rng, 256, 256)
    assert_same_bits(zj.attention(q, k, v, precision="fast"), rounded(q, k, v))
    assert_same_bits(zj.attention(q[:, :2], k, v, precision="fast"), zj.attention(q[:, :2], k, v))


def test_float64_keeps_its_precision(rng):
    q, k, v = (x.astype("float64") for x in inputs(rng, 20, 30))
    assert_same_bits(rounded(q, k, v), zj.attention(q, k, v))
