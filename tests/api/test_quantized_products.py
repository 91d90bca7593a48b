"""Products with quantized weights, quantized inputs and integers."""

import ml_dtypes
import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_product, assert_same_bits, f64, guarded, has_bfloat16_step, normal
from tests.support.internals import tier
from tests.support.quantization_reference import KINDS, ODD_KINDS, as_int8, integers
from tests.support.quantization_reference import exact_values as values

SHAPES = [(1, 1000, 70), (2, 256, 33), (4, 40, 5), (7, 128, 64), (23, 2500, 50)]


@pytest.fixture(params=["generic", "avx2", "avx2_vnni", "avx512", "avx512_bf16"])
def dot_steps(request):
    """Every pairing of vector width and integer dot step, emulated where this CPU lacks it."""
    with zj.options(isa=tier(request.param)):
        yield


def check_both_ways(x, q, **keywords):
    groups = np.arange(q.shape[-1]) // q.block_size[-1] if q.group_index is None else q.group_index
    assert_product(zj.linear(x, q, **keywords), x, values(q))
    assert_product(zj.linear(x, q, quantize_input=True, **keywords), as_int8(x, groups), values(q), ulps=4)


@pytest.mark.parametrize("kind", KINDS)
def test_weight_only(vector_width, rng, kind):
    for m, k, n in SHAPES:
        x, q = normal(rng, (m, k)), zj.quantize(normal(rng, (n, k)), **KINDS[kind])
        assert_product(zj.linear(guarded(x), q), x, values(q))


@pytest.mark.parametrize("kind", ["int8 per row", "int4 group 32", "mxfp4"])
def test_quantized_input(dot_steps, rng, kind):
    check_quantized_input(rng, kind)


@pytest.mark.parametrize("name", ["avx2", "avx2_vnni"])
@pytest.mark.parametrize("kind", ["uint8 group 64", "uint4 group 128"])
def test_quantized_input_against_zero_points(rng, name, kind):
    with zj.options(isa=tier(name)):
        check_quantized_input(rng, kind)


@pytest.mark.parametrize("kind", ["int4 group 32", "int16", "int8 per column"])
def test_quantized_input_keeps_float64s_digits(rng, kind):
    x, q = normal(rng, (7, 490), "float64"), zj.quantize(normal(rng, (33, 490)), **(KINDS | ODD_KINDS)[kind])
    expected = as_int8(x, np.arange(490) // q.block_size[-1]) @ values(q).T
    np.testing.assert_allclose(zj.linear(x, q, quantize_input=True), expected, rtol=0, atol=1e-12)


def check_quantized_input(rng, kind):
    for m, k, n in SHAPES:
        x, q = normal(rng, (m, k)), zj.quantize(normal(rng, (n, k)), **KINDS[kind])
        expected = as_int8(x, np.arange(k) // q.block_size[-1])
        assert_product(zj.linear(guarded(x), q, quantize_input=True), expected, values(q), ulps=4)


@pytest.mark.parametrize("kind", ODD_KINDS)
def test_any_group_size(rng, kind):
    for m, k, n in [(1, 1500, 37), (11, 1500, 300)]:
        x, weight = normal(rng, (m, k)), normal(rng, (n, k))
        q = zj.quantize(weight, **ODD_KINDS[kind])
        check_both_ways(x, q)
        assert_product(zj.matmul(x, q.T), x, values(q))


@pytest.mark.parametrize("block_size", [32, (32, 1), None])
def test_matmul_of_stacked_weights_stored_as_k_by_n(rng, block_size):
    x, q = normal(rng, (3, 5, 100)), zj.quantize(normal(rng, (3, 100, 300)), "int4", block_size=block_size)
    assert_product(x @ q, x, values(q).mT)
    assert_product(zj.matmul(x, zj.prepack(q, "matmul")), x, values(q).mT)


def test_activation_order_offsets_and_far_zero_points(rng):
    codes, scale = rng.integers(0, 16, (40, 200)).astype("uint4"), normal(rng, (40, 7))
    zero_point, index = rng.integers(0, 16, (40, 7)), rng.permutation(200) // 32
    for q in (
        zj.QuantizedArray(codes, scale, zero_point, 32, group_index=index),
        zj.QuantizedArray(codes, scale, None, 32, offset=normal(rng, (40, 7))),
        zj.QuantizedArray(codes, scale, zero_point + 5000, 32),
    ):
        for m in (1, 13):
            check_both_ways(normal(rng, (m, 200)), q)


@pytest.mark.parametrize("kind", ["int8 per row", "int4 group 32"])
def test_bfloat16_input(isa, rng, kind):
    q = zj.quantize(normal(rng, (40, 300)), **KINDS[kind])
    for m in (1, 30):
        x = normal(rng, (m, 300), "bfloat16")
        rounded = has_bfloat16_step() and m > 8
        assert zj.linear(x, q).dtype == zj.bfloat16
        assert_product(
            zj.linear(x, q, dtype="f32"), x, np.float32(values(q)).astype("bfloat16") if rounded else values(q)
        )


def test_float64_input(rng):
    x, q = normal(rng, (5, 300), "float64"), zj.quantize(normal(rng, (40, 300)), "uint4", block_size=64)
    assert_product(zj.linear(x, q), x, values(q))


@pytest.mark.parametrize(("a", "w"), [("uint8", "int8"), ("int8", "uint8")])
def test_static_input_with_zero_points(dot_steps, rng, a, w):
    for m, k, n in [(1, 70, 20), (9, 1300, 37)]:
        x = zj.quantize(normal(rng, (m, k)) + 1, a, symmetric=False, block_size=-1 if m > 1 else None)
        q = zj.quantize(normal(rng, (n, k)), w, block_size=-1)
        assert_product(zj.linear(x, q), values(x), values(q), ulps=4)


@pytest.mark.parametrize(
    "form",
    [
        {"dtype": "int16", "symmetric": False},
        {"dtype": "int8"},
        {"dtype": "uint8"},
        {"dtype": "int8", "block_size": 16},
    ],
)
def test_other_static_inputs(rng, form):
    x, weight = zj.quantize(normal(rng, (5, 96)), **form), normal(rng, (20, 96))
    q = zj.quantize(weight, "int4", block_size=32)
    assert_product(zj.linear(x, q), values(x), values(q), ulps=4)
    assert_product(x @ weight.T, values(x), weight)
    assert_product((x @ weight[0])[:, None], values(x), weight[:1])


def test_a_row_with_a_non_finite_value_becomes_nan(dot_steps, rng):
    x, q = normal(rng, (4, 100)), zj.quantize(normal(rng, (9, 100)), **KINDS["int4 group 32"])
    x[0, 99], x[1, 0], x[2] = np.nan, -np.inf, 0
    result = zj.linear(x, q, quantize_input=True)
    assert np.isnan(result[:2]).all() and not result[2].any() and np.isfinite(result[3]).all()


@pytest.mark.parametrize("quantize_input", [False, True])
def test_bits_depend_on_neither_batch_nor_threads(vector_width, rng, quantize_input):
    x, q = normal(rng, (50, 2500)), zj.quantize(normal(rng, (200, 2500)), **KINDS["int4 group 32"])
    with zj.options(batch_invariant=True, threads=1):
        whole = zj.linear(x, q, quantize_input=quantize_input)
        for m, threads in [(1, 2), (3, 1), (9, 5), (50, 3)]:
            with zj.options(threads=threads):
                assert_same_bits(zj.linear(x[:m], q, quantize_input=quantize_input), whole[:m])


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [("int8", 0), ("uint8", 100), ("int4", -1), ("int16", 3), ("float8_e4m3fn", 0)]
)
def test_post_quantize(rng, dtype, zero_point):
    x, weight = normal(rng, (7, 40)), normal(rng, (21, 40))
    for scale in (0.1, np.linspace(0.1, 1, 21, dtype="f4")):
        result = zj.linear(x, weight, post_ops=["relu", zj.post.quantize(scale, zero_point, dtype)])
        expected = zj.quantize(zj.linear(x, weight, post_ops="relu"), dtype, scale=scale, zero_point=zero_point or None)
        assert result.dtype == dtype
        np.testing.assert_array_equal(values(result), values(expected))
    normalized = zj.batch_norm(x, x[0], abs(x[1]), post_ops=zj.post.quantize(0.1, zero_point, dtype))
    expected = zj.quantize(zj.batch_norm(x, x[0], abs(x[1])), dtype, scale=0.1, zero_point=zero_point or None)
    np.testing.assert_array_equal(values(normalized), values(expected))
    with pytest.raises(ValueError, match="last step"):
        zj.linear(x, weight, post_ops=[zj.post.quantize(1.0), "relu"])


@pytest.mark.parametrize(
    "form", [{"dtype": "uint8"}, {"dtype": "int8", "block_size": -1}, {"dtype": "int4", "block_size": 8}]
)
def test_quantized_operands_of_post_ops(rng, form):
    x, q = normal(rng, (7, 24)), zj.quantize(normal(rng, (7, 24)), **form)
    assert_near(zj.apply(x, [zj.post.add(q), zj.post.mul(q)]), (x + values(q)) * values(q), scale=8)


@pytest.mark.parametrize(("a", "b"), [("int4", "int4"), ("uint8", "int8"), ("int8", "int8")])
def test_exact_products_on_every_dot_step(dot_steps, rng, a, b):
    check_exact(rng, a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("uint4", "uint4"),
        ("uint8", "uint8"),
        ("int8", "uint8"),
        ("uint8", "int4"),
        ("int4", "int8"),
        ("int16", "int16"),
        ("uint16", "int8"),
    ],
)
def test_other_exact_products(rng, a, b):
    check_exact(rng, a, b)


def check_exact(rng, a, b):
    for m, k, n in [(1, 9, 3), (3, 64, 70), (14, 4300, 20)]:
        x, w = integers(rng, (m, k), a), integers(rng, (n, k), b)
        for array in (x, w):  # the extremes, where a saturating or narrow sum would show
            array[0], array[-1] = ml_dtypes.iinfo(array.dtype).min, ml_dtypes.iinfo(array.dtype).max
        expected = (x.astype(np.int64) @ w.astype(np.int64).T).astype("int64" if "16" in a + b else "int32")
        assert_same_bits(zj.linear(guarded(x), guarded(w)), expected)
        assert_same_bits(zj.matmul(x, zj.prepack(w.T.copy(), "matmul")), expected)


def test_large_exact_products_run_one_task_to_a_tile_with_the_same_bits(isa, rng):
    x, w = integers(rng, (300, 200), "int4"), integers(rng, (600, 200), "int4")
    for threads in (1, 2, 5):
        with zj.options(threads=threads):
            assert_same_bits(zj.linear(x, w), np.int32(f64(x) @ f64(w).T))


def test_exact_sums_never_wrap():
    assert zj.matmul(np.uint8([255, 255]), np.int8([127, 127])) == 64770
    assert zj.matmul(np.int8([-128]), np.int8([-128])) == 16384
    x = np.full(1 << 17, -128, np.int8)
    with pytest.raises(ValueError, match="could overflow int32"):
        zj.matmul(x, x)
    assert zj.matmul(x, x, dtype="int64") == 2**31
    assert_same_bits(zj.matmul(x, x, bias=np.float32(2**31)), np.array(2**32, np.float32))
    big = np.full(3 << 20, 65535, np.uint16)
    assert int(zj.matmul(big, big)) == 65535**2 * big.size
