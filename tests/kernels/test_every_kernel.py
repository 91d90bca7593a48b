"""Every kernel compiles for every real tier, whether or not this CPU can run the result."""

import ast
import platform

import numba
import numpy as np
import pytest

import zenjit as zj
from scripts.paths import PATHS
from tests.support import ROOT, run_python
from tests.support.cases import CASES
from tests.support.cases.source import Source
from tests.support.internals import tier
from zenjit.dispatch.planners import limits
from zenjit.dispatch.planners.experts import moe
from zenjit.dispatch.runtime import code_cache
from zenjit.kernels import runtime
from zenjit.kernels.simd import TIERS

# For the kernels that the plainest cases of the table do not reach.
MORE = [
    "linear float32 by plain float32, 1 rows",
    "linear float32 by turned float32, 1 rows",
    "linear float32 by turned float32, 30 rows",
    "linear float32 by int8 per column, 12 rows",
    "linear float32 by int4 group 32, 30 rows",
    "linear float32 by reordered groups",
    "conv2d taps, int8 input",
    "conv2d 1x1 float16, large",
    "conv2d first layer",
    "attention float32, 5 queries, 700 keys",
]


def kernels():
    for path in (ROOT / "kernels").rglob("*.py"):
        module = ".".join(["zenjit", *path.relative_to(ROOT).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if any(ast.unparse(mark).startswith("kernel(") for mark in getattr(node, "decorator_list", ())):
                yield module, node.name


def run_every_kernel():
    for case in CASES.values():
        for seed in range(3):
            case(Source.seeded(seed, least=1)).run()
    for name in MORE:
        PATHS[name](np.random.default_rng(0))()
    x, ids = np.ones((40, 8), np.float32), np.zeros((40, 1), np.int32)
    for table in zj.prepack(x), zj.quantize(x, block_size=4), zj.quantize(x.T.copy(), block_size=4).T:
        zj.embedding(table, ids)
    zj.jit(lambda x: (x - x.sum(1, keepdims=True)).argmax(1))(x)
    zj.attention(x, x, x, key_lengths=3)
    zj.linear(x, zj.prepack(x[:1]))
    zj.linear(np.ones((9, 2048), np.float32), np.ones((9, 2048), np.float32))
    zj.jit(lambda x, ids: (np.add.at(x, ids, x[ids]), x.cumsum(0), x.cumsum(1)))(x.copy(), ids)
    zj.linear(np.ones((40, 512), np.float32), zj.prepack(np.ones((1, 512), np.float32)))
    zj.linear(x, x, precision="int16")
    zj.attention(x, x, x, precision="int16")
    zj.genomics.ccc_pairs(zj.genomics.from_dosages(x), threshold=0)
    zj.conv_transpose2d(x[None], np.ones((2, 2, 8, 8), np.float32), stride=2)
    numba.njit(lambda x: zj.softmax(x))(x)
    packs = zj.quantize(x), zj.quantize(x)
    zj.jit(lambda x: [zj.linear(y, w, quantize_input=True) for y in [zj.rms_norm(x)] for w in packs])(x)
    zj.conv1d(x, zj.prepack(np.ones((3, 8, 8), np.float32), "conv1d"), padding=1)
    zj.integer.softmax(zj.quantize(x), surrogate=(9, 1, 9))
    blocks = zj.formats.from_gguf(bytes(144), "Q4_K", (1, 256))
    zj.prepack(blocks), zj.dequantize(blocks), blocks.codes
    moe.CHUNK_BYTES = 256
    zj.fused_moe(x, np.ones((2, 8, 8), np.float32), np.ones((2, 8, 4), np.float32), ids, activation="swiglu_oai")


def compile_for_every_tier():
    """The variants are planned once, for AVX2, whose kernels other tests compile anyway."""
    with zj.options(isa=tier("avx2"), threads=2):
        run_every_kernel()
        limits.peak_gflops(), limits.read_bandwidth()
    first = {}
    for variant in [runtime.float_mode.bind().variant, *(variant for variant, _ in code_cache._addresses)]:
        first.setdefault((variant.kernel.function.__module__, variant.kernel.name), variant)
    assert set(first) == set(kernels()), f"no call reaches {set(kernels()) ^ set(first)}"
    for target in TIERS.values():
        if target.triple == TIERS["generic"].triple:  # `make test-arm` compiles and runs the other family's
            assert all(code_cache.address(variant, target) for variant in first.values())  # loaded, never run


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.slow
def test_every_kernel_compiles_for_every_tier():
    """In a process of its own, so that the first variant of each kernel does not depend on other tests."""
    run_python(f"from {__name__} import compile_for_every_tier as run; run()", timeout=900)
