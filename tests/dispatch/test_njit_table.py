"""The table of planned calls from `@njit` code, while it is dropped and filled again."""

import threading

import numba
import numpy as np

import zenjit as zj
from tests.support import assert_same_bits, normal, run_python
from zenjit._njit import table


@numba.njit(nogil=True)
def softmax(x):
    return zj.softmax(x)


def test_entries_are_dropped_under_running_calls_and_then_freed(rng, monkeypatch):
    monkeypatch.setattr(table, "MAX_ENTRIES", 3)
    inputs, results = [normal(rng, (rows, 2048)) for rows in range(20, 30)], {}

    def work(start):
        results[start] = [softmax(inputs[(start + turn) % 10])[-1].copy() for turn in range(60)]

    threads = [threading.Thread(target=work, args=(start,)) for start in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wanted = np.array([zj.softmax(x)[-1] for x in inputs] * 7)
    for start in range(3):
        assert_same_bits(np.array(results[start]), wanted[start : start + 60])
    for x in inputs:
        softmax(x)
    assert len(table.by_address) <= 6


def test_importing_loads_none_of_it_and_calls_leak_no_memory():
    script = """
        import sys, numba
        from numba.core.runtime import rtsys
        assert not {"zenjit._njit.typing", "zenjit.kernels.lang.calls", "zenjit.kernels.njit_calls"} & set(sys.modules)
        f = numba.njit(lambda x, w, out: zj.dot(zj.linear(x, w, post_ops=zj.post.add(x), out=out)[0], x[0]))
        x = np.ones((24, 24), np.float32)
        packed, out = zj.prepack(x), x.copy()
        assert f(x, packed, out) == 600
        references = sys.getrefcount(packed), sys.getrefcount(x), sys.getrefcount(out)
        f(x, packed, out)
        counts = rtsys.get_allocation_stats()
        assert counts.mi_alloc == counts.mi_free > 0
        assert references == (sys.getrefcount(packed), sys.getrefcount(x), sys.getrefcount(out))
    """
    run_python(script, NUMBA_NRT_STATS="1")
