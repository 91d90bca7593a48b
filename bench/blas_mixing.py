"""What it costs to take turns with NumPy's BLAS, whose threads spin after a product: `python -m bench.blas_mixing`."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import zenjit as zj
from bench.timing import pause

SIZE, TURNS, ROUNDS = 512, 50, 5
ENVIRONMENTS = [{}, {"OPENBLAS_NUM_THREADS": "1"}, {"OPENBLAS_THREAD_TIMEOUT": "4"}]  # read as NumPy loads


def milliseconds(*products: Callable[..., Any]) -> list[float]:
    """The time of each, when they take turns."""
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    rounds = np.zeros((1 + ROUNDS, len(products)))  # the first warms up
    for times in rounds:
        pause()
        for _ in range(TURNS):
            for n, product in enumerate(products):
                start = time.perf_counter()
                product(a, b)
                times[n] += time.perf_counter() - start
    return [1e3 * statistics.median(times) / TURNS for times in rounds[1:].T]


def main() -> None:
    if sys.argv[1:] == ["row"]:
        times = [*milliseconds(zj.matmul), *milliseconds(np.matmul), *milliseconds(zj.matmul, np.matmul)]
        print(" | ".join(f"{t:.2f}" for t in times))
        return
    print(f"Milliseconds for a float32 product of size {SIZE}, on {zj.get_options()['threads']} threads\n")
    print("| Setting | zenjit alone | NumPy alone | zenjit in turns | NumPy in turns |\n|---|---|---|---|---|")
    usual = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    for setting in ENVIRONMENTS:
        command = [sys.executable, "-m", "bench.blas_mixing", "row"]
        row = subprocess.check_output(command, env=usual | setting, text=True).strip()
        print("|", " ".join(f"`{name}={value}`" for name, value in setting.items()) or "None", "|", row, "|")


if __name__ == "__main__":
    main()
