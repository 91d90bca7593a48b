"""Which step a grouped product takes."""

import pytest

import zenjit as zj
from tests.api.test_group_matmul import SIZES, operands
from tests.support.expert_reference import WEIGHTS


@pytest.mark.parametrize("code", ["int8", "uint8"])
def test_static_quantization_multiplies_integers(rng, code):
    x, weights, bias = operands(rng)
    x, weights = zj.quantize(x, code), WEIGHTS["int8"](weights.mT).mT
    assert "integers" in zj.explain(zj.group_matmul, x, weights, SIZES, bias=bias).why
