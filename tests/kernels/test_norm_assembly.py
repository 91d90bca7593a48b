"""The norms' instructions on tiers that this CPU may lack."""

import platform
import re

import numpy as np
import pytest

import zenjit as zj
from tests.support.internals import tier
from zenjit.kernels import lang
from zenjit.kernels.simd import TIERS


@pytest.mark.parametrize("centered", [False, True])
def test_the_real_float16_tier_computes_in_float16(centered):
    if platform.machine() != "x86_64":
        pytest.skip("needs LLVM's x86 target")
    x = np.ones((2, 64), np.float16)
    with zj.options(isa=tier("avx512_fp16")):
        plan = (zj.explain(zj.layer_norm, x, x[0], x[0]) if centered else zj.explain(zj.rms_norm, x, x[0]))._plan
    assert re.search(r"vfmadd\d+ph\s.*zmm", lang.assembly(plan.main.variant, TIERS["avx512_fp16"]))
