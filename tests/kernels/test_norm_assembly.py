"""The norms' instructions on tiers that this CPU may lack."""

import re

import pytest

from zenjit.kernels.rows import norms
from zenjit.kernels.simd import TIERS


@pytest.mark.parametrize("centered", [False, True])
def test_the_real_float16_tier_computes_in_float16(centered):
    spec = norms.NormSpec(centered, "float16", None, "float16", "float16" if centered else None, "float16", "float32")
    if not TIERS["avx512_fp16"].x86:
        pytest.skip("needs LLVM's x86 target")
    assert re.search(r"vfmadd\d+ph\s.*zmm", norms.row_norm(TIERS["avx512_fp16"], spec._replace(half=True)).assembly())
