"""The memory and the instructions of the kernels that quantize."""

import platform

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_quantize import check, equal
from tests.support import guarded, normal
from tests.support import quantization_reference as reference
from tests.support.internals import tier
from zenjit.kernels import lang
from zenjit.kernels.simd import TIERS


@pytest.mark.parametrize("at", ["start", "end"])
def test_no_byte_outside_an_array_is_touched(isa, rng, at):
    for columns in (1, 9, 33, 47):
        for code, block_size in [("uint8", -1), ("uint4", -1), ("uint4", (-1, 1)), ("uint4", 3)]:
            q = check(guarded(normal(rng, (2, columns)), at), code, block_size=block_size)
            fenced = q._wrap(q._layout, tuple(None if a is None else guarded(a, at) for a in q._arrays))
            equal(zj.dequantize(fenced, out=guarded(np.zeros(q.shape, "f4"), at)), reference.values(q))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_assembly_of_tiers_that_this_cpu_may_lack():
    def assembly(name, op, *arguments, **keywords):
        with zj.options(isa=tier(name)):
            return lang.assembly(zj.explain(op, *arguments, **keywords)._plan.main.variant, TIERS[name])

    x, halves = np.ones((2, 64), np.float32), np.ones((2, 64), np.float16)
    encoding = assembly("avx512_fp16", zj.quantize, halves, "uint8")
    decoding = assembly("avx512_fp16", zj.dequantize, zj.quantize(x, "uint8"), dtype="float16")
    assert any(f"vfmadd{order}ph" in encoding for order in (132, 213, 231)) and "vmulph" in decoding
    assert "zmm" in assembly("avx512", zj.quantize, x, "int4", symmetric=False)
    assert "zmm" in assembly("avx512", zj.quant_params, x, "int8")
