"""`prepack` and the weight cache."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import zenjit as zj
from tests.support import FLOATS, assert_product, assert_same_bits, normal
from tests.support.internals import ALL_TIERS, tier


@pytest.fixture(autouse=True)
def empty_cache():
    zj.weight_cache.clear()


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e4m3fn", "int4", "uint8", "int16"])
@pytest.mark.parametrize("op", ["linear", "matmul"])
def test_prepack_round_trips(vector_width, rng, dtype, op):
    weight = abs(normal(rng, (2, 37, 1101), scale=3)).astype(dtype)
    packed = zj.prepack(weight, op)
    assert (packed.shape, packed.dtype) == (weight.shape, weight.dtype)
    assert_same_bits(pickle.loads(pickle.dumps(packed)).unpack(), weight)


@pytest.mark.parametrize(
    "form",
    [
        {"dtype": "int8"},
        {"dtype": "uint8", "axis": 1},
        {"dtype": "uint4", "block_size": 21, "scale_dtype": "bfloat16"},
        {"dtype": "int4", "block_size": (2, 16, 700), "symmetric": False},
        {"dtype": "int8", "block_size": (8, 1)},
        {"dtype": "float4_e2m1fn", "block_size": 32},
    ],
)
@pytest.mark.parametrize("op", ["linear", "matmul"])
def test_prepack_keeps_a_quantized_weight_whole(rng, form, op):
    q = zj.quantize(normal(rng, (3, 37, 1500)), **form)
    back = zj.prepack(q, op).unpack()
    assert back.block_size == q.block_size and (back.zero_point is None) == (q.zero_point is None)
    for name in ["codes", "scale"] + ["zero_point"] * (q.zero_point is not None):
        assert_same_bits(getattr(back, name), getattr(q, name))


@pytest.mark.parametrize(
    "form", [{"block_size": 32, "scale_dtype": "f16"}, {"block_size": 128, "symmetric": False}, {"axis": 0}]
)
def test_a_prepacked_int4_weight_is_hardly_larger_than_its_codes_and_scales(isa, rng, form):
    q = zj.quantize(normal(rng, (256, 1152)), "int4", **form)
    assert zj.prepack(q).nbytes <= 1.1 * (q.size // 2 + q.scale.nbytes)


def test_prepack_lets_go_of_the_original_and_serves_any_isa_and_precision(rng):
    x, weight = normal(rng, (20, 50)), normal(rng, (30, 50))
    kept, original, packed = weight.copy(), weakref.ref(weight), zj.prepack(weight)
    weight[:] = 0
    del weight
    assert original() is None
    before = packed.nbytes
    for target in ALL_TIERS.values():
        with zj.options(isa=target):
            assert_product(zj.linear(x, packed), x, kept)
    zj.linear(x, packed, precision="bf16")
    assert packed.nbytes > 2 * before
    assert_same_bits(packed.unpack(), kept)


def test_prepacked_quantized_bits_with_bfloat16_pairs_do_not_depend_on_threads(rng):
    x, q = normal(rng, (14, 4096), "bfloat16"), zj.quantize(normal(rng, (64, 4096)), "int4", block_size=32)
    with zj.options(isa=tier("avx512_bf16"), threads=1):
        expected = zj.linear(x, q, dtype="f32")
        with zj.options(threads=3):
            assert_same_bits(zj.linear(x, q, dtype="f32"), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"op": "dense"}, ValueError, "op must be one of"),
        ({"groups": 2}, ValueError, "only op='conv2d' has groups"),
        ({"weight": np.ones(3)}, ValueError, r"weight has shape \(3,\)"),
        ({"weight": np.ones((2, 2), complex)}, TypeError, "complex128"),
    ],
)
def test_prepack_refuses(arguments, error, words):
    with pytest.raises(error, match=words):
        zj.prepack(**{"weight": np.ones((2, 2))} | arguments)


def cached(weight):
    """The weight as the cached pack has it."""
    return zj.matmul(np.eye(len(weight), dtype="f4"), weight, const_weights=True)


def test_cache_hits_for_views_in_the_same_layout_only(rng):
    weight = normal(rng, (8, 8))
    for view in (weight, weight[:], weight.T, weight.T, weight.view(np.int8)[:, :8], weight.view(np.uint8)[:, :8]):
        np.testing.assert_array_equal(cached(view), view)
    assert zj.weight_cache.info()[:3] == (2, 4, 4)
    zj.matmul(weight, weight)
    assert zj.weight_cache.info()[:3] == (2, 4, 4)


def test_a_cache_entry_dies_with_its_memory():
    for value in (1, 2, 3):  # the allocator hands out the same address again
        weight = np.full((16, 16), value, np.float32)
        assert (cached(weight[:8]) == value).all() and zj.weight_cache.info().entries == 1
        del weight
        assert zj.weight_cache.info().entries == 0


def test_the_cache_notices_scaling_even_of_a_sparse_weight_and_invalidate_covers_the_rest():
    weight = np.zeros((64, 300), np.float32)
    weight[17, 123] = 1
    cached(weight), cached(weight[1:])
    weight *= 2
    np.testing.assert_array_equal(cached(weight), weight)
    weight[5, 7] = 9
    zj.weight_cache.invalidate(weight[5])
    assert zj.weight_cache.info().entries == 0
    np.testing.assert_array_equal(cached(weight), weight)


def test_the_cache_drops_the_least_recently_used(rng):
    a, b, c = (normal(rng, (64, 64)) for _ in range(3))
    with zj.options(weight_cache_bytes=2 * a.nbytes):
        for weight in (a, b, a, c, a):
            cached(weight)
        assert zj.weight_cache.info() == (2, 3, 2, 2 * a.nbytes, 2 * a.nbytes)
    with zj.options(weight_cache_bytes=0):
        np.testing.assert_array_equal(cached(a), a)
        assert zj.weight_cache.info().entries == 0


def test_a_cache_entry_follows_a_torch_parameter():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16))
    for view in (weight, weight.data, zj.asarray(weight)):
        assert (cached(view) == 1).all()
    assert zj.weight_cache.info()[:3] == (2, 1, 1)
    del weight, view
    gc.collect()
    assert zj.weight_cache.info().entries == 0
