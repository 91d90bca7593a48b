"""The work between `dequantize` and `quantize` stays in integers only where that means the same."""

import numpy as np
import pytest

import zenjit as zj
from tests.graph.fused import check, normal

CODES = np.random.default_rng(0).integers(-128, 128, (2, 3, 20)).astype(np.int8)


def values(codes, scale=0.03):
    return zj.dequantize(zj.QuantizedArray(codes, scale, 4))


def codes_of(x, scale=0.0317, zero_point=-128, dtype="int8"):
    return zj.quantize(x, dtype, scale=scale, zero_point=zero_point).codes


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda a: codes_of(zj.apply(values(a) + values(a[0]), "relu")), "integer.add"),
        (lambda a: codes_of(values(a).mT + values(a.mT), zero_point=3), "copy integer.add"),
        (lambda a: codes_of(zj.layer_norm(values(a), normal(20)), zero_point=3), "integer.layer_norm"),
        (lambda a: codes_of(zj.softmax(values(a)), 2.0**-8, 0, "uint8"), "integer.softmax"),
        (lambda a: codes_of(values(a)[:, 1:], 0.03, 4), "copy"),
        (lambda a: codes_of(zj.softmax(values(a), log=True), 2.0**-8, 0, "uint8"), "dequantize softmax quantize"),
        (lambda a: codes_of(zj.apply(values(a), "relu"), 0.03, 4), "dequantize formula quantize"),
    ],
)
def test_regions(function, steps):
    check(function, CODES, steps=steps, tolerance=0)


def test_codes_that_are_overwritten_meanwhile():
    def function(a):
        x = values(a)
        a[0] = 7
        return codes_of(x + x)

    check(function, CODES, tolerance=0)
