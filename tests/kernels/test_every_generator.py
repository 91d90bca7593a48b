"""Every generator compiles for every real tier, whether or not this CPU can run the result."""

import ast
import platform

import numpy as np
import pytest

import zenjit as zj
from scripts.paths import PATHS
from tests.support import ROOT, run_python
from tests.support.cases import CASES
from tests.support.cases.source import Source
from tests.support.internals import tier
from zenjit.dispatch.planners import moe
from zenjit.dispatch.runtime import code_cache
from zenjit.kernels import limits, runtime
from zenjit.kernels.simd import TIERS

# For the generators that the plainest cases of the table do not reach.
MORE = [
    "linear float32 by turned float32, 1 rows",
    "linear float32 by int8 per column, 12 rows",
    "linear float32 by int4 group 32, 30 rows",
    "linear float32 by reordered groups",
    "conv2d taps, int8 input",
    "conv2d 1x1 float16, large",
    "conv2d first layer",
    "attention float32, 5 queries, 700 keys",
]


def generators():
    for path in (ROOT / "kernels").rglob("*.py"):
        module = ".".join(["zenjit", *path.relative_to(ROOT).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if any(ast.unparse(mark).endswith("generator") for mark in getattr(node, "decorator_list", ())):
                yield module, node.name


def run_every_generator():
    for case in CASES.values():
        for seed in range(3):
            case(Source.seeded(seed, least=1)).run()
    for name in MORE:
        PATHS[name](np.random.default_rng(0))()
    x, ids = np.ones((40, 8), np.float32), np.zeros((40, 1), np.int32)
    for table in zj.prepack(x), zj.quantize(x, block_size=4), zj.quantize(x.T.copy(), block_size=4).T:
        zj.embedding(table, ids)
    moe.CHUNK_BYTES = 256
    zj.fused_moe(x, np.ones((2, 8, 8), np.float32), np.ones((2, 8, 4), np.float32), ids, activation="swiglu_oai")


def compile_for_every_tier():
    """The specs are planned once, for AVX2, whose kernels other tests compile anyway."""
    with zj.options(isa=tier("avx2"), threads=2):
        run_every_generator()
    first, avx2 = {}, TIERS["avx2"]
    unplanned = limits.register_loop(avx2, "float32"), limits.read_loop(avx2), runtime.float_mode(avx2)
    for kernel in [*code_cache._addresses, *unplanned]:
        first.setdefault((kernel.origin, kernel.name.partition("(")[0]), kernel)
    assert set(first) == set(generators()), f"no spec reaches {set(generators()) ^ set(first)}"
    for target in TIERS.values():
        assert all(code_cache.address(kernel.for_target(target)) for kernel in first.values())  # loaded, never run


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_every_generator_compiles_for_every_tier():
    """In a process of its own, so that the first spec of each generator does not depend on other tests."""
    run_python(f"from {__name__} import compile_for_every_tier as run; run()", timeout=900)
