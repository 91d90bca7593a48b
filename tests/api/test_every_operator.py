"""Every operator on drawn shapes, strides, types, tiers, post-ops and threads: its values, its bits and its memory.

Most examples vary one of the aspects that select kernels, and so share their kernels; a few vary all of them together.
With ZENJIT_TEST_THOROUGH, every example varies any of them.
"""

import inspect
import zlib

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import zenjit as zj
from tests.support import THOROUGH, assert_same_bits
from tests.support.cases import CASES
from tests.support.cases.source import ASPECTS, Source, arrays_in
from tests.support.internals import ALL_TIERS, fenced, tier

TIERS = ["generic", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "avx512_fp16"]
NOT_OPERATORS = {
    *("asarray", "to_torch", "save", "load", "prepack", "explain", "profile", "cpu_info", "jit", "kernel"),
    "tune",
    *("options", "get_options", "set_options", "available_isas", "can_use_f16_fma_kernel"),
    *("from_dosages", "read_bed", "ccc_pairs"),  # their results are not plain arrays; see test_genotypes.py
}


def test_the_table_has_every_public_operator():
    public = [getattr(module, name) for module in (zj, zj.integer, zj.genomics) for name in module.__all__]
    operators = {f for f in public if inspect.isfunction(f) and f.__name__ not in NOT_OPERATORS}
    assert {case(Source.seeded(0)).operator for case in CASES.values()} == operators


def assert_same(actual, expected):
    for a, b in zip(arrays_in(actual), arrays_in(expected), strict=True):
        assert_same_bits(a.astype(a.dtype.name), b)


def assert_fills_out(problem, source, result):
    """An `out` in any layout gets the same bits, and the gaps between its elements keep theirs."""
    out = source.laid_out(np.zeros_like(result))
    assert problem.run(out=out) is out
    assert_same(out, result)
    out[...] = 0
    assert not any((out if out.base is None else out.base).tobytes())


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=25 * max(THOROUGH, 1))
@given(st.data())
def test_operator(name, data):
    varied = data.draw(st.sets(st.sampled_from(ASPECTS), max_size=len(ASPECTS) if THOROUGH else 1), label="varied")
    source = Source(lambda low, high: data.draw(st.integers(low, high)), varied)
    check_case(name, source, ALL_TIERS[source.kind("isa", zj.available_isas()[-1], *ALL_TIERS)], note)


@pytest.mark.parametrize("turn", range(2 * max(THOROUGH, 1)))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_tier_type_and_post_ops_together(name, turn):
    """Drawn evenly, because Hypothesis spends its first examples on the plainest choices. Turns differ in tier."""
    seed = zlib.crc32(name.encode())
    source = Source.seeded([seed, turn], varied=ASPECTS, least=1)
    check_case(name, source, tier(TIERS[(seed + 3 * turn) % len(TIERS)]), print)


def check_case(name, source, isa, note):
    options = {
        "isa": isa,
        "threads": source.choice(2, 3, 7),
        "split_threshold": source.choice(None, None, 0, 10**9),
        "batch_invariant": source.choice(False, False, True),
    }
    with zj.options(**options):
        problem = CASES[name](source)
        inputs = arrays_in([value for key, value in problem.arguments.items() if key != problem.updated])
        note(f"{options}\n{[(a.dtype.name, a.shape, a.strides) for a in inputs]}\n{problem.arguments}")
        before = [array.tobytes() for array in inputs]
        result = problem.run()
        problem.check(result)
        if problem.takes_out and type(result) is np.ndarray:
            assert result.flags.c_contiguous
            assert_fills_out(problem, source, result)
        for at in ("start", "end"):
            with fenced(at):
                assert_same(problem.run(), result)
        assert [array.tobytes() for array in inputs] == before
