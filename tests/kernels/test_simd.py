"""The vector vocabulary, through small kernels of its own."""

from __future__ import annotations

import math
import platform
import re
from functools import partial

import numpy as np
import pytest

import zenjit as zj
from scripts import arm_estimates
from tests.kernels.native import run
from tests.support import assert_near, f64, normal
from tests.support.internals import tier
from zenjit._tools.inspection import inner_loop
from zenjit.kernels import lang, simd
from zenjit.kernels.lang import Bytes, Task, kernel
from zenjit.kernels.simd import Pointer, arm

FUNCTIONS = {
    "exp": (simd.exp, np.exp),
    "expm1": (lambda x: simd.expm1(simd.at_most(x, 80)), lambda x: np.expm1(np.minimum(x, 80))),
    "log": (simd.log, np.log),
    "tanh": (simd.tanh, np.tanh),
    "erf": (simd.erf, np.vectorize(math.erf)),
    "rint": (simd.rint, np.rint),
}


def _transposed(x):
    return simd.join(simd.transpose(simd.split(x, math.isqrt(x.lanes))))


def _dot(step, sums_type):
    def formula(x):
        sums, a, b, _ = simd.split(x, x.lanes // 4)
        return simd.join([step(sums.view(sums_type), a, b).view("int32")] * 4)

    return formula


FORMULAS = {name: ours for name, (ours, _) in FUNCTIONS.items()} | {
    "transpose": _transposed,
    "signed bytes": _dot(partial(simd.dot_alike_bytes, dtype="int8"), "int32"),
    "unsigned bytes": _dot(partial(simd.dot_alike_bytes, dtype="uint8"), "int32"),
    "blocks": _dot(partial(simd.dot_byte_blocks, dtype="int8"), "int32"),
    "words": _dot(simd.dot_words, "int32"),
    "bytes": _dot(simd.dot_bytes, "int32"),
    "small bytes": _dot(simd.dot_small_bytes, "int16"),
    "bfloat16": _dot(simd.dot_bfloat16, "float32"),
}


@kernel(Task)
def mapping(index: int, scratch: Bytes, /, x: Pointer, out: Pointer, size: int, *, formula, lanes):
    for i in range(0, size, lanes):
        simd.store(out + i, formula(simd.load(x + i, lanes, size - i)), size - i)


def mapped(name, x, lanes):
    out = np.empty_like(x)
    run(mapping, x=x, out=out, size=x.size, formula=FORMULAS[name], lanes=lanes)
    return out


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_elementary_functions_over_their_whole_range(vector_width, name, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(limits.smallest_subnormal, limits.max / 2, 3001)
    ends = np.log([limits.max, limits.smallest_subnormal], dtype=np.float64)
    x = np.array(
        [*sizes, *-sizes, *np.linspace(*(ends * 1.01), 2001), *np.arange(-6, 6, 1 / 256), 0, np.inf, -np.inf, np.nan],
        dtype,
    )
    assert_near(
        mapped(name, x, vector_width.lanes(dtype)), FUNCTIONS[name][1](f64(x)), ulps=3 if dtype == "float32" else 8
    )


def test_transpose(vector_width):
    side = vector_width.lanes()
    x = np.arange(side * side, dtype=np.int32).reshape(side, side)
    np.testing.assert_array_equal(mapped("transpose", x, x.size), x.T)


@pytest.mark.parametrize("name", [name for name in simd.TIERS if not name.startswith("neon")])
def test_dot_steps(rng, name):
    lanes = simd.TIERS[name].lanes()
    words = rng.integers(-(2**31), 2**31, (4, lanes)).astype(np.int32)
    words[0] >>= 12
    small = words & np.array([[0x00FF00FF], [0x0F0F0F0F], [-1], [0]], np.int32)
    floats = np.concatenate(
        [normal(rng, (1, lanes)).view(np.int32), normal(rng, (3, 2 * lanes), "bfloat16").view(np.int32)]
    )
    cases = [
        ("words", words, "i4", "i2", "i2"),
        ("bytes", words, "i4", "u1", "i1"),
        ("small bytes", small, "i2", "u1", "i1"),
    ]
    with zj.options(isa=tier(name)):
        for step, x, sums, a, b in [*cases, ("bfloat16", floats, "f4", "bfloat16", "bfloat16")]:
            start = x[0].view(sums)
            expected = start + (f64(x[1].view(a)) * f64(x[2].view(b))).reshape(start.size, -1).sum(1)
            np.testing.assert_allclose(mapped(step, x, x.size)[0].view(sums), expected, rtol=0, atol=1e-6)


def test_arms_dot_steps(rng):
    words = rng.integers(-(2**31), 2**31, (4, 4)).astype(np.int32)
    words[0] >>= 12
    with zj.options(isa=tier("neon_i8mm")):
        for step, kind in ("signed bytes", "i1"), ("unsigned bytes", "u1"):
            products = (f64(words[1].view(kind)) * words[2].view(kind)).reshape(4, 4).sum(1)
            np.testing.assert_array_equal(mapped(step, words, words.size)[0], words[0] + products)
        rows, columns = (f64(side.view("i1")).reshape(2, 8) for side in words[1:3])
        np.testing.assert_array_equal(mapped("blocks", words, words.size)[0], words[0] + (rows @ columns.T).ravel())


def kernels_on(target, *calls):
    """The assembly of calls planned for an emulated tier, generated again for the real one."""
    found = []
    for op, *arguments, keywords in calls:
        with zj.options(isa=tier(target.name)):
            kernels = zj.explain(op, *arguments, **keywords)._plan.kernels()
        found += [variant for variant in kernels if variant.name.startswith(("strip", "epilogue", "code_rows"))]
    return "\n".join(lang.assembly(variant, target) for variant in dict.fromkeys(found))


def products():
    x, weight = np.ones((140, 64), np.float32), np.ones((16, 64), np.float32)
    return [
        (zj.linear, x.astype("bfloat16"), weight.astype("bfloat16"), {"post_ops": "gelu", "dtype": "f16"}),
        (zj.linear, x, zj.quantize(weight, "int8"), {"quantize_input": True}),
        (zj.linear, x, zj.quantize(weight, "float4_e2m1fn", block_size=32), {"quantize_input": True}),
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("generic", ["mulps"], ["ymm", "vfmadd", "roundps"]),
        ("avx2", ["vfmadd.*ymm", "vpmaddwd", "vpmaddubsw", "vcvtps2ph"], ["zmm", r"%k\d", "vpdp"]),
        ("avx2_vnni", [r"\{vex\}\s+vpdpbusd.*ymm"], ["zmm", r"%k\d"]),
        ("avx512", ["vfmadd.*zmm", "vpmaddubsw.*zmm", r"\{%k\d\}"], ["vpdp", "vdpbf16ps"]),
        ("avx512_vnni", ["vpdpbusd.*zmm"], ["vdpbf16ps"]),
        ("avx512_bf16", ["vpdpbusd.*zmm", "vdpbf16ps.*zmm"], [r"vcvtps2phx"]),
    ],
)
@pytest.mark.slow
def test_each_real_tier_compiles_to_its_own_instructions_and_no_others(name, present, absent):
    assembly = kernels_on(simd.TIERS[name], *products())
    assert [pattern for pattern in present if not re.search(pattern, assembly)] == []
    assert [pattern for pattern in [*absent, r"callq?\s+[a-zA-Z_]"] if re.search(pattern, assembly)] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("name", ["avx2_vnni", "avx512_vnni"])
@pytest.mark.slow
def test_an_unrolled_int16_step_is_one_instruction_on_registers(name):
    x = np.ones((140, 64), np.float32)
    with zj.options(isa=tier(name)):
        plan = zj.explain(zj.linear, x, zj.quantize(x, "int4", block_size=32), precision="int16")._plan
    loop = inner_loop(lang.assembly(plan.main.variant, simd.TIERS[name]), "vpdpwssd")
    assert loop.count("vpdpwssd") >= 192 and "vpmaddwd" not in loop
    assert len(re.findall(r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+", loop)) < 16  # none among the steps


@pytest.mark.parametrize(
    ("target", "present", "absent"),
    [
        (arm.BASELINE, ["fmla", "fcvtn"], ["sdot"]),
        (simd.TIERS["neon"], ["smull", "tbl"], ["sdot", "smmla"]),
        (simd.TIERS["neon_dot"], [r"sdot.*\.4b\["], ["smmla", "usdot"]),
        (simd.TIERS["neon_i8mm"], ["smmla"], []),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@pytest.mark.slow
def test_each_arm_tier_compiles_to_its_own_instructions(target, present, absent):
    assembly = kernels_on(target, *products())
    assert [pattern for pattern in present if not re.search(pattern, assembly)] == []
    assert [pattern for pattern in [*absent, r"\bbl\s"] if re.search(pattern, assembly)] == []


@pytest.mark.parametrize(("name", "job"), [("neon_dot", "float32"), ("neon_dot", "int8"), ("neon_i8mm", "int8")])
@pytest.mark.slow
def test_arms_sums_stay_in_registers(name, job):
    loop = arm_estimates.loop_of(name, job)
    assert len(loop.products) >= 64 and not loop.spills
    assert not re.search(r"\b(dup|ld1r)\b", loop.text)  # A is read from a lane


@pytest.mark.parametrize("name", ["neon_dot", "neon_i8mm"])
@pytest.mark.slow
def test_arms_sums_stay_in_registers_while_they_are_scaled(name):
    loop = arm_estimates.loop_of(name, "int4 in groups of 32")
    assert len(loop.products) >= 64 and "scvtf" in loop.text and not loop.spills
