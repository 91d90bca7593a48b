"""What a sharded call costs on a cluster of two local worker processes, and what CCC takes at full length.

python -m bench.cluster
"""

import resource
import statistics
import time
from functools import partial

import numpy as np
from distributed import Client

import zenjit as zj
from bench import data
from zenjit.distributed import shard

SHAPES = [(1, 64, 128), (1, 4096, 4096), (64, 4096, 4096), (512, 4096, 4096)]  # M, K, N


def milliseconds(call, repeats=15):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def ccc(vectors=2000, fields=800_000):
    codes = np.random.default_rng(0).integers(0, 256, (vectors, fields // 4), np.uint8)
    zj.genomics.ccc_tally(codes[:300, :2048], fields=8192)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    tally = zj.genomics.ccc_tally(codes, fields=fields)
    seconds, grown = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert (tally.sum((2, 3)) == 4 * fields).all()
    beyond = grown / 1024 - tally.nbytes / 2**20
    print(f"ccc_tally of {vectors} x {fields}: {seconds:.1f} s, {beyond:.0f} MiB beyond input and result")


def main():
    ccc()
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        for m, k, n in SHAPES:
            x, weight = data.normal((m, k), "float32", seed=1), data.normal((n, k), "float32", seed=2)
            local, sharded = (
                milliseconds(partial(zj.linear, x, w)) for w in (zj.prepack(weight), shard(weight, client))
            )
            print(f"linear {m}x{k}x{n}: local {local:.2f} ms, sharded {sharded:.1f} ms")


if __name__ == "__main__":
    main()
