"""Long runs, many shapes, impossible allocations and bad arguments all leave the library whole."""

import os
import shutil
import traceback

import numpy as np
import pytest

import zenjit as zj
from tests.support import THOROUGH, run_python
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in
from zenjit.dispatch.runtime import code_cache


@pytest.mark.slow
def test_soak(tmp_path):
    for case in CASES.values():
        case(Source.seeded(0, least=1)).run()
    for path in code_cache.entries():  # the soak clears its cache, which other tests must not share
        shutil.copy(path, tmp_path)
    seconds = 4 + 60 * THOROUGH
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["{seconds}"]
        runpy.run_module("tests.dispatch.soak", None, "__main__", True)
    """
    done = run_python(script, timeout=seconds + 400, ZENJIT_CACHE_DIR=os.fspath(tmp_path), PYTHONWARNINGS="ignore")
    assert "interrupts" in done.stdout


@pytest.mark.slow
def test_ten_thousand_shapes_leave_every_table_bounded():
    script = """
        import functools, gc, itertools
        from tests.dispatch.soak import resident_bytes
        from zenjit import _call
        from zenjit.dispatch.runtime import code_cache

        def ones(*shape):
            return np.ones(shape, np.float32)

        calls = [
            lambda m, n: zj.linear(ones(m, n), ones(n, n), const_weights=True),
            lambda m, n: zj.linear(ones(m, n), zj.quantize(ones(m, n), "int4", block_size=32), quantize_input=True),
            lambda m, n: zj.matmul(ones(m, n), ones(n, 9), post_ops=zj.post.mul(m / n)),
            lambda m, n: zj.layer_norm(ones(m, n), eps=m / n),
            lambda m, n: zj.softmax(ones(m, n)),
            lambda m, n: zj.attention(ones(2, m, 8), ones(1, n, 8), ones(1, n, 8), scale=m / n),
            lambda m, n: zj.conv2d(ones(m, n, 3), ones(3, 3, 3, 4), padding=1),
            lambda m, n: zj.max_pool2d(ones(m, n, 2), 1),
            lambda m, n: zj.fused_moe(ones(m, n), ones(2, 8, n), ones(2, n, 4), np.zeros((m, 1), int)),
            lambda m, n: zj.embedding(ones(m, n), [0] * m),
        ]
        shapes = np.random.default_rng(0).permutation(list(itertools.product(range(1, 101), repeat=2))).tolist()
        for start, stop in (0, 4000), (4000, 10000):
            for call, shape in zip(itertools.cycle(calls), shapes[start:stop]):
                call(*shape)
            tables = [t.cache_info() for t in gc.get_objects() if isinstance(t, type(functools.cache(int)))]
            unbounded = sum(table.currsize for table in tables if table.maxsize is None)
            print(resident_bytes() >> 20, len(code_cache._addresses), unbounded)
            assert len(_call._plans) <= _call._MAX_PLANS and zj.weight_cache.info().entries == 0
    """
    settled, end = (np.array(line.split(), int) for line in run_python(script, timeout=300).stdout.splitlines())
    assert (end - settled <= [16, 0, 0]).all(), (settled, end)


def vast(*shape, dtype="float32"):
    return np.broadcast_to(np.ones((), dtype), shape)


SIDE = 1 << 24  # its square passes any address space
IMPOSSIBLE = {
    "apply": lambda: zj.apply(vast(SIDE, SIDE), "relu"),
    "prepack": lambda: zj.prepack(vast(SIDE, SIDE)),
    "a product's result": lambda: zj.matmul(vast(SIDE, 1), vast(1, SIDE)),
    "a product's temporary": lambda: zj.matmul(vast(1, SIDE), vast(SIDE, SIDE)),
    "a cached weight": lambda: zj.linear(vast(1, SIDE), vast(SIDE, SIDE), const_weights=True),
    "exact product": lambda: zj.matmul(vast(SIDE, 1, dtype="int8"), vast(1, SIDE, dtype="int8")),
    "norm": lambda: zj.rms_norm(vast(SIDE, SIDE)),
    "quantize": lambda: zj.quantize(vast(SIDE, SIDE), "int4", block_size=32),
    "softmax": lambda: zj.softmax(vast(SIDE, SIDE)),
    "attention": lambda: zj.attention(vast(SIDE, SIDE, 4), vast(1, 1, 4), vast(1, 1, 4)),
    "conv2d": lambda: zj.conv2d(vast(1, 1, 16), vast(3, 3, 16, 16), padding=SIDE),
    "pool": lambda: zj.max_pool2d(vast(SIDE, SIDE, 4), 2),
    "experts": lambda: zj.gated_mlp(vast(SIDE, SIDE, 4), vast(8, 4), vast(4, 4)),
    "embedding": lambda: zj.embedding(vast(1, SIDE), np.zeros(SIDE, np.int8)),
    "ccc": lambda: zj.genomics.ccc(vast(SIDE, 4, dtype="uint8")),
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_allocation_leaves_the_library_usable(name):
    for _ in range(2):  # the second finds the plan
        with pytest.raises(MemoryError):
            IMPOSSIBLE[name]()
    assert zj.apply(np.float32([-1, 2]), "relu").tolist() == [0, 2]


def spoiled(value):
    yield from ("text", object(), {"a": 1}, [[1] * n for n in range(7)], np.zeros(getattr(value, "shape", 3), "M8[s]"))
    if isinstance(value, np.ndarray):
        yield np.ma.masked_array(value)


@pytest.mark.parametrize("name", CASES)
def test_a_bad_argument_is_named_and_nothing_is_written(name):
    problem = CASES[name](Source.seeded(0, least=1))
    result = problem.run()
    out = {"out": np.zeros_like(result)} if problem.takes_out and type(result) is np.ndarray else {}
    for argument, value in problem.arguments.items():
        for bad in spoiled(value):
            with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b") as raised:
                problem.run(**out, **{argument: bad})
            assert "KeyError" not in "".join(traceback.format_exception(raised.value)), "a missed table is no cause"
    assert not any(array.any() for array in arrays_in([*out.values()]))
