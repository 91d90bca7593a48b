"""Which calls take the int16 step: weights with int16 codes, and `"fast"` by the rows that share a plain weight."""

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_int16 import relative_error
from tests.support import assert_same_bits, f64, guarded, normal
from tests.support.quantization_reference import exact_values


@pytest.mark.parametrize("how", [{"axis": 0}, {"block_size": 64}, {"block_size": 48}])
def test_int16_codes_take_the_step(rng, how):
    x, q = normal(rng, (13, 1100)), zj.quantize(normal(rng, (40, 1100)), "int16", **how)
    expected = f64(x) @ exact_values(q).T
    assert 1e-6 < relative_error(zj.linear(guarded(x), q, precision="int16"), expected) < 2.5e-4
    assert relative_error(zj.linear(x, q), expected) < 1e-6


@pytest.mark.parametrize("kind", ["float32", "dynamic", "uint8", "int16"])
def test_no_sum_of_int16_codes_overflows(kind):
    q = zj.QuantizedArray(np.full((5, 768), -32768, np.int16), 0.25)
    x = np.full((3, 768), {"uint8": 255, "int16": -32768}.get(kind, 127), kind.replace("dynamic", "float32"))
    given = zj.QuantizedArray(x, 1.0) if "int" in kind else x
    actual = zj.linear(given, q, precision="int16", quantize_input=kind == "dynamic")
    assert relative_error(actual, f64(x) @ exact_values(q).T) < 3e-4


@pytest.mark.parametrize(("tokens", "meant"), [(8, "f32"), (100, "int16")])
def test_fast_counts_the_rows_of_an_expert(rng, tokens, meant):
    arrays = normal(rng, (tokens, 64)), normal(rng, (3, 128, 64)), normal(rng, (3, 64, 64))
    ids = np.tile(np.arange(3, dtype=np.int32), (tokens, 1))
    assert_same_bits(zj.fused_moe(*arrays, ids, precision="fast"), zj.fused_moe(*arrays, ids, precision=meant))


@pytest.mark.parametrize(("size", "meant"), [(3, "f32"), (12, "int16")])
def test_fast_counts_the_pixels_of_a_convolution(rng, size, meant):
    arrays = normal(rng, (1, size, size, 64)), normal(rng, (1, 1, 64, 96))
    assert_same_bits(zj.conv2d(*arrays, precision="fast"), zj.conv2d(*arrays, precision=meant))
