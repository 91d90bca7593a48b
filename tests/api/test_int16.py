"""`precision="int16"` and `"fast"`."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, f64, guarded, normal
from tests.support.convolution_reference import convolve
from tests.support.internals import tier
from tests.support.quantization_reference import KINDS, exact_values

SHAPES = [(1, 1000, 70), (2, 257, 33), (7, 40, 5), (23, 2500, 50), (130, 513, 100)]
WEIGHTS = {"plain": guarded, "turned": np.asfortranarray, "packed": zj.prepack}


@pytest.fixture(params=["generic", "avx2", "avx2_vnni", "avx512", "avx512_vnni"])
def dot_steps(request):
    with zj.options(isa=tier(request.param)):
        yield


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def assert_rounded_product(actual, x, weight):
    """A side moves by at most half a code in each of a block's 512 places, and its norm is at least 32767 codes."""
    x, weight = f64(x), f64(weight)
    bound = np.sqrt(512) / 32767 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    assert (abs(f64(actual) - x @ weight.T) <= bound).all()


def check(x, weight, values, **keywords):
    actual = zj.linear(guarded(x), weight, precision="int16", dtype="float32", **keywords)
    assert_rounded_product(actual, x, values)
    assert 1e-6 < relative_error(actual, f64(x) @ f64(values).T) < 3.5e-4  # float32's would be less


def test_packed_weights_on_every_step(dot_steps, rng):
    for m, k, n in SHAPES:
        x, weight = normal(rng, (m, k)), normal(rng, (n, k))
        check(x, zj.prepack(weight), weight)


@pytest.mark.parametrize(("form", "dtype"), [("plain", "float32"), ("turned", "bfloat16"), ("packed", "float16")])
def test_forms_and_types(rng, form, dtype):
    for m, k, n in SHAPES:
        x, weight = normal(rng, (m, k), dtype), normal(rng, (n, k), dtype)
        check(x, WEIGHTS[form](weight), weight)


def check_quantized(rng, kind):
    for m, k, n in SHAPES:
        x, q = normal(rng, (m, k)), zj.quantize(normal(rng, (n, k)), **KINDS[kind])
        check(x, q, exact_values(q))


def test_int4_weights_on_every_step(dot_steps, rng):
    check_quantized(rng, "int4 group 32")


@pytest.mark.parametrize("kind", ["int8 per row", "uint8 group 64", "uint4 group 128", "mxfp4"])
def test_quantized_weights(rng, kind):
    check_quantized(rng, kind)


@pytest.mark.parametrize("form", ["plain", "packed", "int8 per row", "uint8 group 64", "int4 group 32"])
def test_no_sum_overflows(rng, form):
    """Rows that equal the columns give the largest sums that their norms allow."""
    signs = rng.choice([-1, 1], 3000)
    rows = np.float32([np.ones(3000), -np.ones(3000), signs, signs * (np.arange(3000) % 256 < 2), np.eye(3000)[0]])
    weight = WEIGHTS[form](rows) if form in WEIGHTS else zj.quantize(rows, **KINDS[form])
    values = rows if form in WEIGHTS else exact_values(weight)
    assert_rounded_product(zj.linear(rows, weight, precision="int16"), rows, values)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_each_row_and_column_has_its_own_scale(rng, size):
    x, weight = normal(rng, (9, 600)), normal(rng, (20, 600))
    x[3] *= size
    assert_rounded_product(zj.linear(x, weight, precision="int16"), x, weight)
    assert_rounded_product(zj.linear(weight, x, precision="int16"), weight, x)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row_or_column(rng, value):
    x, weight = normal(rng, (9, 600)), normal(rng, (20, 600))
    x[3, 550], weight[17, 2] = value, value
    spoiled = (np.arange(9) == 3)[:, None] | (np.arange(20) == 17)
    for form in weight, zj.prepack(weight):
        assert (np.isnan(zj.linear(x, form, precision="int16")) == spoiled).all()


def test_bits_depend_on_neither_threads_nor_packing_nor_the_batch(rng):
    x, weight = normal(rng, (200, 1500)), normal(rng, (300, 1500))
    first = zj.linear(x, weight, precision="int16")
    for threads in 1, 3:
        with zj.options(threads=threads, precision="int16"):
            assert_same_bits(zj.linear(x, weight), first)
            assert_same_bits(zj.linear(x, zj.prepack(weight)), first)
            assert_same_bits(zj.linear(x[:1], weight), first[:1])
    assert_same_bits(zj.jit(lambda x: x @ weight.T, precision="int16")(x), first)


def test_float64_keeps_its_precision(rng):
    x, weight = normal(rng, (9, 600), "float64"), normal(rng, (70, 600), "float64")
    for precision in "int16", "fast":
        assert relative_error(zj.linear(x, zj.prepack(weight), precision=precision), x @ weight.T) < 1e-14


@pytest.mark.parametrize("precision", ["int16", "fast"])
def test_convolution(rng, precision):
    for taps, channels, stride in (1, 64, 1), (3, 50, 1), (3, 64, 2), (3, 3, 2):
        x, weight = normal(rng, (2, 11, 13, channels)), normal(rng, (taps, taps, channels, 70))
        expected = convolve(f64(x), f64(weight), stride=stride, padding=taps // 2)
        for form in weight, zj.prepack(weight, "conv2d"):
            actual = zj.conv2d(x, form, stride=stride, padding=taps // 2, precision=precision)
            assert relative_error(actual, expected) < 3.5e-4


@pytest.mark.parametrize("precision", ["int16", "fast"])
def test_experts(rng, precision):
    x, ids = normal(rng, (40, 96)), rng.integers(0, 3, (40, 2))
    gate_up, down = normal(rng, (3, 128, 96), scale=0.1), normal(rng, (3, 96, 64))
    gate, up = np.split(np.einsum("tk,tenk->ten", f64(x), f64(gate_up)[ids]), 2, -1)
    expected = np.einsum("teh,tenh->tn", gate / (1 + np.exp(-gate)) * up, f64(down)[ids])
    for form in np.asarray, zj.prepack:
        actual = zj.fused_moe(x, form(gate_up), form(down), ids, np.ones((40, 2), np.float32), precision=precision)
        assert relative_error(actual, expected) < 5e-4


def test_fast_is_as_accurate_as_int16(rng):
    for m, k, n in [*SHAPES, (5, 8, 100), (100, 100, 2)]:
        x, weight = normal(rng, (m, k)), normal(rng, (n, k))
        q = zj.quantize(weight, **KINDS["int4 group 32"])
        for form, values in (weight, weight), (zj.prepack(weight), weight), (q, exact_values(q)):
            assert relative_error(zj.linear(x, form, precision="fast"), f64(x) @ f64(values).T) < 3.5e-4


def test_static_int16_input_meets_codes_exactly(rng):
    x = zj.QuantizedArray(rng.choice([-32768, 32767], (9, 3000)).astype("int16"), 0.5)
    weight = zj.QuantizedArray(np.where(x.codes[:7] > 0, 127, -128).astype("int8"), 0.25)
    assert relative_error(zj.linear(x, weight), exact_values(x) @ exact_values(weight).T) < 2e-7
