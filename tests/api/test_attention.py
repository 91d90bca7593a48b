import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, layouts, normal
from tests.support.transformer_reference import attended

# Queries that make few rows for a key head, read in place, and many, which are packed.
both_paths = pytest.mark.parametrize("queries", [2, 45])


def check(q, k, v, ulps=12, **keywords):
    result = zj.attention(q, k, v, **keywords)
    expected, size = attended(q, k, v, **keywords)
    assert_near(result, expected, ulps=ulps, scale=size)
    return result


def inputs(rng, queries, keys, dim=24, value_dim=None, heads=4, key_heads=2, dtype="float32", batch=()):
    shapes = (heads, queries, dim), (key_heads, keys, dim), (key_heads, keys, dim if value_dim is None else value_dim)
    return [normal(rng, (*batch, *shape), dtype) for shape in shapes]


@both_paths
def test_every_vector_width(vector_width, rng, queries):
    q, k, v = map(guarded, inputs(rng, queries, 301, 37, 75))
    check(q, k, v)
    check(q, k, v, causal=True)
    check(q, k, v, window=70, scale=-0.1)


@both_paths
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_types(rng, queries, dtype):
    q, k, v = map(guarded, inputs(rng, queries, 150, 19, dtype=dtype))
    result = zj.attention(q, k, v)
    expected, size = attended(q, k, v)
    assert result.dtype == dtype
    assert_near(result, expected, ulps=12, scale=size)


def test_mixed_types(rng):
    q, k, v = inputs(rng, 1, 40)
    k, v = k.astype("float8_e4m3fn"), v.astype("bfloat16")
    assert check(q, k, v).dtype == np.float32
    assert_same_bits(zj.attention(q, k, v, dtype="f16"), zj.attention(q, k, v).astype(np.float16))
    assert check(np.arange(6).reshape(2, 3), f64(q[0, :, :3]), f64(q[1])).dtype == np.float64


def test_bfloat16_on_every_tier(isa, rng):
    q, k, v = map(guarded, inputs(rng, 45, 301, 19, dtype="bfloat16"))
    clean = zj.attention(q, k, v, window=40)
    expected, size = attended(q, k, v, window=40)
    assert_near(clean, expected, ulps=12, scale=size)
    v[:, -2] = np.nan
    assert_same_bits(zj.attention(q, k, v, window=40)[:, :-2], clean[:, :-2])


@pytest.mark.parametrize(("queries", "precision", "dtype"), [(2, "bf16", "bfloat16"), (45, "f16", "float16")])
def test_precision_rounds_the_operands(rng, queries, precision, dtype):
    arrays = inputs(rng, queries, 50)
    expected, size = attended(*(x.astype(dtype) for x in arrays))
    result = zj.attention(*arrays, precision=precision)
    assert result.dtype == np.float32
    assert_near(result, expected, ulps=12, scale=size)
    with zj.options(precision=precision):
        assert_same_bits(zj.attention(*arrays), result)
        assert_near(zj.attention(*arrays, precision="f32"), attended(*arrays)[0], ulps=12, scale=size)


@both_paths
def test_masks(rng, queries):
    q, k, v = inputs(rng, queries, 277, batch=(2,))
    for shape in [(277,), (2, 1, 1, 277), (4, queries, 277), (queries, 1), ()]:
        check(q, k, v, mask=guarded(np.asarray(rng.random(shape) < 0.7)))
    bias = np.where(rng.random((queries, 277)) < 0.3, -np.inf, normal(rng, (queries, 277))).astype(np.float32)
    bias[0], bias[1, :260] = -np.inf, -np.inf
    result = check(q, k, v, mask=guarded(bias), causal=True)
    assert not result[:, :, 0].any()
    assert_same_bits(zj.attention(q, k, v, mask=np.asfortranarray(bias), causal=True), result)
    check(q, k, v, mask=bias.astype("bfloat16"))


@both_paths
@pytest.mark.parametrize("poison", [np.nan, np.inf, -3e38])
def test_masked_keys_change_no_bit(rng, queries, poison):
    q, k, v = inputs(rng, queries, 300)
    keep = rng.random(300) < 0.7
    for keywords, hidden, rows in [
        ({"mask": keep}, ~keep, np.s_[:]),
        ({"mask": np.where(keep, 0, -np.inf).astype(np.float32)}, ~keep, np.s_[:]),
        ({"mask": np.zeros(300, bool)}, np.s_[:], np.s_[:]),
        ({"causal": True}, np.s_[-1:], np.s_[:-1]),
        ({"window": 21}, np.s_[:-21], np.s_[-1:]),
    ]:
        bad_k, bad_v = k.copy(), v.copy()
        bad_k[:, hidden] = bad_v[:, hidden] = poison
        assert_same_bits(zj.attention(q, bad_k, bad_v, **keywords)[:, rows], check(q, k, v, **keywords)[:, rows])


@both_paths
@pytest.mark.parametrize("causal", [False, True])
def test_nan_and_infinity_that_are_seen_propagate(rng, queries, causal):
    q, k, v = inputs(rng, queries, 300, heads=3, key_heads=3)
    q[0, 1, 3], k[1, -1, 0], v[2, -1, 5], v[2, 7, 6] = np.nan, np.nan, np.inf, np.nan
    result = check(q, k, v, causal=causal)
    assert np.isnan(result[0, 1]).all() and np.isfinite(result[0, 0]).all() and result[2, -1, 5] == np.inf


@both_paths
def test_huge_scores(rng, queries):
    q, k, v = inputs(rng, queries, 600, 1, 5, heads=1, key_heads=1)
    q[:], k[0, :, 0] = 1e15, np.linspace(-1e15, 1e15, 600)
    assert (zj.attention(q, k, v) == v[:, -1]).all()
    assert (zj.attention(-q, k, v) == v[:, 0]).all()


@both_paths
def test_layouts(rng, queries):
    arrays = inputs(rng, queries, 33, batch=(2,))
    expected = check(*arrays, causal=True)
    for name in layouts(expected):
        assert_same_bits(zj.attention(*(layouts(x)[name] for x in arrays), causal=True), expected)
    for name, out in layouts(np.zeros_like(expected)).items():
        if name != "read-only":
            assert zj.attention(*arrays, causal=True, out=out) is out
            assert (out == expected).all()


@both_paths
def test_out_may_be_an_input(rng, queries):
    q, k, v = inputs(rng, queries, 300)
    expected = zj.attention(q, k, v, causal=True)
    assert_same_bits(zj.attention(q, k, v, causal=True, out=q), expected)
    x = normal(rng, (2, queries, 8))
    expected = zj.attention(x, x, x)
    assert_same_bits(zj.attention(x, x, x, out=x), expected)


def test_broadcasting_and_plain_matrices(rng):
    q, k, v = normal(rng, (3, 1, 6, 5, 8)), normal(rng, (2, 2, 9, 8)), normal(rng, (3, 9, 4))
    assert check(q, k, v).shape == (3, 2, 6, 5, 4)
    assert check(q[0, 0, 0], k[0, 0], v[0], mask=rng.random((5, 9)) < 0.5).shape == (5, 4)
    check(q, k[0, 0], np.broadcast_to(v[0, :, :1], (9, 4)))


@pytest.mark.parametrize(
    "shape", [(0, 5, 8, 8), (3, 0, 8, 8), (30, 0, 8, 8), (3, 5, 0, 8), (30, 5, 0, 8), (3, 5, 8, 0)]
)
def test_empty_axes(rng, shape):
    check(*inputs(rng, *shape), causal=True)


@pytest.mark.parametrize("dim", [1024, 8192])
def test_wide_heads(rng, dim):
    check(*inputs(rng, 70, 70, dim, heads=1, key_heads=1, dtype="float64"), ulps=100)


@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (20, 3000), (500, 500)])
def test_threads_share_the_work_and_change_no_bit(rng, queries, keys):
    arrays = inputs(rng, queries, keys, 64, heads=3, key_heads=1)
    with zj.options(threads=1):
        expected = check(*arrays, causal=True)
    for threads in (2, 5):
        with zj.options(threads=threads), zj.profile() as profile:
            assert_same_bits(zj.attention(*arrays, causal=True), expected)
        assert profile.records[0].threads == threads


@pytest.mark.parametrize("window", [None, 100])
def test_batch_invariant_decoding_equals_prefill(rng, window):
    q, k, v = inputs(rng, 600, 600)
    with zj.options(batch_invariant=True):
        whole = zj.attention(q, k, v, causal=True, window=window)
        for n in (1, 17, 256, 257, 600):
            step = zj.attention(q[:, n - 1 : n], k[:, :n], v[:, :n], causal=True, window=window)
            assert_same_bits(step, whole[:, n - 1 : n])


def test_out_may_lie_in_the_part_of_a_cache_that_is_new(rng):
    q, k, v = inputs(rng, 1, 100, heads=2)
    for n in range(90, 100):
        expected = check(q, k[:, :n], v[:, :n])
        out = v[::-1, 95:96]
        assert_same_bits(zj.attention(q, k[:, :n], v[:, :n], out=out), expected)


@pytest.mark.parametrize("queries", [1, 3000])
def test_views_are_not_copied_and_scores_are_not_kept(rng, queries):
    cache, q = normal(rng, (2, 40000, 2, 32)), normal(rng, (queries, 4, 32)).swapaxes(0, 1)
    k, v = cache[:, : 3000 if queries > 1 else 39000].swapaxes(1, 2)
    mask, out = np.ones(k.shape[1], bool), np.empty_like(q)
    zj.attention(q, k, v, mask=mask, causal=True, out=out)
    tracemalloc.start()
    zj.attention(q, k, v, mask=mask, causal=True, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
    expected, size = attended(q[:, -1:], k, v)
    assert_near(out[:, -1:], expected, ulps=12, scale=size)


def test_agrees_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    arrays = [torch.from_numpy(x) for x in inputs(rng, 40, 40, batch=(2,))]
    expected = torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(zj.attention(*arrays, causal=True), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones(8)}, ValueError, "q has shape"),
        ({"q": None}, TypeError, "q must be an array"),
        ({"k": np.ones((2, 5, 7))}, ValueError, r"k must be \[..., keys, 8\]"),
        ({"v": np.ones((2, 6, 8))}, ValueError, r"v must be \[..., 5, dim\]"),
        ({"k": np.ones((3, 5, 8))}, ValueError, "divide the 4 heads"),
        ({"v": np.ones((0, 5, 8))}, ValueError, "divide the 4 heads"),
        ({"v": np.ones((2, 5, 8193))}, ValueError, "at most 8192"),
        ({"k": np.ones((2, 2, 5, 8)), "v": np.ones((3, 2, 5, 8))}, ValueError, "do not broadcast"),
        ({"v": np.ones((2, 5, 8), complex)}, TypeError, "v has dtype"),
        ({"mask": np.ones((3, 5), int)}, TypeError, "mask has dtype int64"),
        ({"mask": np.ones((5, 3), bool)}, ValueError, "mask has shape"),
        ({"window": 0}, ValueError, "window"),
        ({"window": 2.5}, TypeError, "window"),
        ({"causal": "yes"}, TypeError, "causal"),
        ({"scale": np.nan}, ValueError, "scale"),
        ({"precision": "int8"}, ValueError, "precision"),
        ({"dtype": "float16"}, TypeError, "must agree"),
        ({"v": np.ones((2, 5, 9))}, ValueError, "out has shape"),
    ],
)
def test_refusals_write_nothing(rng, change, error, message):
    out = np.full((4, 3, 8), 7, np.float32)
    with pytest.raises(error, match=message):
        zj.attention(**dict(zip("qkv", inputs(rng, 3, 5, 8), strict=True)) | change, out=out)
    assert (out == 7).all()


def test_bfloat16_scores_with_float32_values_on_every_tier(isa, rng):
    q, k, v = inputs(rng, 45, 301, 19)
    q, k, v = map(guarded, (q.astype("bfloat16"), k.astype("bfloat16"), v))
    expected, size = attended(q, k, v, causal=True)
    assert_near(zj.attention(q, k, v, causal=True, dtype="float32"), expected, ulps=12, scale=size)


@both_paths
@pytest.mark.parametrize("keywords", [{}, {"causal": True}, {"window": 150}])
def test_key_lengths_give_the_bits_of_that_many_keys(rng, queries, keywords):
    lengths = np.array([0, 1, 70, 129, 900])
    q, k, v = inputs(rng, queries, 2000, heads=2, key_heads=1, batch=(5,))
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = np.nan
    result = zj.attention(q, k, v, key_lengths=lengths, **keywords)
    for row, length in enumerate(lengths):  # in a batch of the same size, which decides how keys are split
        assert_same_bits(result[row], zj.attention(q, k[..., :length, :], v[..., :length, :], **keywords)[row])
        expected, size = attended(q[row], k[row, :, :length], v[row, :, :length], **keywords)
        assert_near(result[row], expected, ulps=12, scale=size)
    with zj.options(threads=1):
        assert_same_bits(zj.attention(q, k[..., :900, :], v[..., :900, :], key_lengths=lengths, **keywords), result)


def test_key_lengths_broadcast_and_combine_with_a_mask(rng):
    (q, k, v), mask = inputs(rng, 2, 40, batch=(2, 3)), rng.random((2, 40)) < 0.7
    lengths = np.array([[5], [33]])
    expected, size = attended(q, k, v, mask=mask & (np.arange(40) < lengths[..., None, None, None]))
    assert_near(zj.attention(q, k, v, mask=mask, key_lengths=lengths), expected, ulps=12, scale=size)


def test_key_lengths_are_run_time_values_in_jit(rng):
    q, k, v = inputs(rng, 2, 300)
    step = zj.jit(lambda q, k, v, position: zj.attention(q, k, v, key_lengths=position + 1))
    for position in 0, 200, 299:
        assert_same_bits(step(q, k, v, np.int64(position)), zj.attention(q, k[:, : position + 1], v[:, : position + 1]))
    with pytest.raises(ValueError, match="key_lengths holds 301, but k has 300 keys"):
        step(q, k, v, np.int64(300))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"key_lengths": [3, -1]}, ValueError, "key_lengths holds -1"),
        ({"key_lengths": 10}, ValueError, "each must be from 0 to 9"),
        ({"key_lengths": [1, 2, 3]}, ValueError, "key_lengths has shape"),
        ({"key_lengths": 2.0}, TypeError, "key_lengths has dtype float64"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_lengths_and_caps_write_nothing(rng, keywords, error, message):
    q, k, v = inputs(rng, 2, 9, batch=(2,))
    out = np.zeros_like(q)
    with pytest.raises(error, match=message):
        zj.attention(q, k, v, out=out, **keywords)
    assert not out.any()


@both_paths
def test_softcap_comes_before_the_mask(rng, queries):
    q, k, v = inputs(rng, queries, 150)
    mask = np.where(rng.random((queries, 150)) < 0.8, 3 * normal(rng, (queries, 150)), np.float32(-np.inf))
    check(q, k, v, mask=mask, causal=True, scale=1.0, softcap=2.5)
