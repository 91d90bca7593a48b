"""The memory and the instructions of the kernels that quantize."""

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_quantize import check, equal
from tests.support import guarded, normal
from tests.support import quantization_reference as reference
from zenjit.kernels.quant.quantization import RowSpec, convert_row
from zenjit.kernels.quant.ranges import measure
from zenjit.kernels.simd import TIERS


@pytest.mark.parametrize("at", ["start", "end"])
def test_no_byte_outside_an_array_is_touched(isa, rng, at):
    for columns in (1, 9, 33, 47):
        for code, block_size in [("uint8", -1), ("uint4", -1), ("uint4", (-1, 1)), ("uint4", 3)]:
            q = check(guarded(normal(rng, (2, columns)), at), code, block_size=block_size)
            fenced = q._wrap(q._layout, tuple(None if a is None else guarded(a, at) for a in q._arrays))
            equal(zj.dequantize(fenced, out=guarded(np.zeros(q.shape, "f4"), at)), reference.values(q))


@pytest.mark.skipif(not TIERS["avx512"].x86, reason="compiles for x86")
def test_assembly_of_tiers_that_this_cpu_may_lack():
    def assembly(name, *spec):
        return convert_row(TIERS[name], RowSpec(*spec)).assembly()

    types = ("float32", "int32", None)
    encoding, decoding = (assembly("avx512_fp16", way, "float16", "uint8", types, "run", True) for way in (True, False))
    assert any(f"vfmadd{order}ph" in encoding for order in (132, 213, 231)) and "vmulph" in decoding
    assert "zmm" in assembly("avx512", True, "float32", "int4", types, "run")
    assert "zmm" in measure(TIERS["avx512"], "float32", False).assembly()
