"""The thread pool, the table of plans, and the kernel cache on disk."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import zenjit as zj
from tests.support import assert_same_bits, normal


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
