"""Each height of tile, and four-bit sums at the ends of their range."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_product, assert_same_bits, guarded, normal
from tests.support.quantization_reference import as_int8, exact_values


@pytest.mark.parametrize("keywords", [{}, {"quantize_input": True}, {"precision": "int16"}], ids=str)
@pytest.mark.parametrize(("dtype", "block_size"), [("int4", 32), ("int8", (1, 1600))])
def test_a_row_has_the_same_bits_in_a_tile_of_any_height(rng, dtype, block_size, keywords):
    x, q = normal(rng, (40, 1600)), zj.quantize(normal(rng, (83, 1600)), dtype, block_size=block_size)
    with zj.options(batch_invariant=True):
        whole = zj.linear(x, q, **keywords)
        np.testing.assert_allclose(whole, x @ exact_values(q).T, atol=2)  # of sums of about 40
        for rows in range(1, 18):
            assert_same_bits(zj.linear(guarded(x[:rows]), q, **keywords), whole[:rows])


@pytest.mark.parametrize(
    ("dtype", "ends", "group"),
    [("int4", (-8, 7), 128), ("int4", (-8, 7), 96), ("uint4", (0, 15), 128), ("float4_e2m1fn", (-6, 6), 32)],
)
def test_no_four_bit_sum_overflows(rng, dtype, ends, group):
    patterns = np.array([[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]])
    codes = np.tile(np.take(ends, patterns), (4, 96)).astype(dtype)
    q = zj.QuantizedArray(codes, abs(normal(rng, (20, 384 // group))), block_size=(1, group))
    for rows in (5, 40):
        x = np.tile(np.float32(2 * patterns - 1), (rows // 5, 96))
        expected = as_int8(x, np.arange(384) // group)
        assert_product(zj.linear(x, q, quantize_input=True), expected, exact_values(q), ulps=4)
