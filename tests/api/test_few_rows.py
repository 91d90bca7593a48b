"""A row or two read a pack in another order than many do, and must get the same bits."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, guarded, normal


@pytest.mark.parametrize("kind", ["float32", "int4"])
@pytest.mark.parametrize(("columns", "depth"), [(17, 64), (81, 3300), (4500, 32)])
def test_a_row_has_the_bits_that_it_has_among_many(rng, kind, columns, depth):
    x, weight, bias = normal(rng, (40, depth)), normal(rng, (columns, depth)), normal(rng, (columns,))
    packed = zj.prepack(zj.quantize(weight, kind, block_size=32) if kind == "int4" else weight)
    with zj.options(threads=1):
        expected = zj.linear(x, packed, bias, quantize_input=kind == "int4")
        for rows in 1, 2:
            actual = zj.linear(guarded(x[:rows]), packed, bias, quantize_input=kind == "int4")
            assert_same_bits(actual, expected[:rows])


def test_a_token_may_name_one_expert_in_every_slot(rng):
    x, ids = normal(rng, (20, 64)), np.ones((20, 7), np.int32)
    weights = zj.prepack(normal(rng, (2, 2 * 90, 64))), zj.prepack(normal(rng, (2, 64, 90)))
    expected = zj.fused_moe(x, *weights, ids)
    for rows in 1, 2:
        assert_same_bits(zj.fused_moe(x[:rows], *weights, ids[:rows]), expected[:rows])
