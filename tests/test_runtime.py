"""The thread pool, the table of plans, and the kernel cache on disk."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import zenjit as zj
from tests.support import assert_same_bits, normal, run_python
from zenjit import _call
from zenjit.dispatch import code_cache


def test_many_python_threads_at_once(rng):
    x, weight = normal(rng, (8, 33, 200)), normal(rng, (300, 200))
    expected = [zj.linear(rows, weight, const_weights=True) for rows in x]

    def work(i):
        with zj.options(threads=1 + i % 4):
            for _ in range(60):
                assert_same_bits(zj.linear(x[i], weight, const_weights=True), expected[i])

    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(work, range(8)))) == 8


def test_workers_wake_from_sleep_and_sleep_again(rng):
    x = normal(rng, (200, 1000))
    with zj.options(threads=3):
        for pause in np.linspace(0, 0.004, 200):  # around the time at which they stop spinning
            assert_same_bits(zj.apply(x, "relu"), np.maximum(x, 0))
            time.sleep(pause)
    time.sleep(0.3)
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.15


def test_a_forked_child_computes_with_workers_of_its_own():
    script = """
        import os, threading
        from zenjit.dispatch import pool
        from zenjit.kernels import runtime
        x = np.arange(1 << 20, dtype=np.float32)
        expected, stop = zj.apply(x, "tanh"), []
        busy = threading.Thread(target=lambda: [zj.apply(x, "tanh") for _ in iter(lambda: len(stop), 1)])
        busy.start()
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(int(not (zj.apply(x, "tanh") == expected).all() or pool.state[runtime.WORKERS] != 2))
            assert os.waitpid(child, 0)[1] == 0
        stop.append(1)
    """
    run_python(script, ZENJIT_NUM_THREADS="3")


def test_new_sizes_compile_nothing_and_the_plans_stay_bounded(monkeypatch):
    monkeypatch.setattr(_call, "_MAX_PLANS", 40)
    monkeypatch.setattr(_call, "_plans", {})
    weight = zj.prepack(np.ones((64, 64), "bfloat16"))
    zj.linear(np.ones((500, 64), "bfloat16"), weight)
    loaded = len(code_cache._addresses)
    for m in range(1, 130):
        assert (zj.linear(np.ones((m, 64), "bfloat16"), weight) == 64).all()
    assert len(code_cache._addresses) == loaded and len(_call._plans) <= 40


COUNT_COMPILES = """
    from zenjit.dispatch import code_cache
    names = []
    code_cache.compile_listeners.append(names.append)
    assert zj.apply(np.float32([-1, 2]), "relu").tolist() == [0, 2]
    print(len(names))
"""


def compiles(folder):
    return int(run_python(COUNT_COMPILES, ZENJIT_CACHE_DIR=str(folder)).stdout)


def test_the_disk_cache_survives_races_and_damage(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(compiles, [tmp_path] * 2)) > 0
    files = sorted(tmp_path.iterdir())
    assert len(files) == 4 and compiles(tmp_path) == 0
    code = [path.read_bytes() for path in files]
    files[0].write_bytes(code[0][:-9])
    files[1].write_bytes(code[1][:200] + b"\xcc" + code[1][201:])
    files[2].write_bytes(code[3])
    files[3].write_bytes(b"")
    assert compiles(tmp_path) == 4
    assert [path.read_bytes()[:32] == code_cache._checksum(path.stem, path.read_bytes()[32:]) for path in files] == [
        True
    ] * 4


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "kernels") == 4
