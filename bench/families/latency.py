"""Time outside the kernels: compiling, starting from the disk cache, and Python's part of a call."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import zenjit as zj
from bench import data
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

COMPILE = Bar("start-compile", 2.0, "seconds")  # a process's first call, with an empty disk cache
CACHED = Bar("start-cached", 1.5, "seconds")  # the imports and the first call, with a filled one
OVERHEAD = Bar("call-overhead", 3e-6, "seconds")

# It says when it is ready, waits for the word, and answers with its result; only that exchange is timed.
CHILD = """
import pickle, pkgutil, sys
function, imports_first = sys.argv[1:]
if imports_first == "True":
    pkgutil.resolve_name(function)
print(flush=True)
arguments = pickle.load(sys.stdin.buffer)
pickle.dump(pkgutil.resolve_name(function)(*arguments), sys.stdout.buffer)
sys.stdout.flush()
"""


def cases(full: bool) -> Iterator[Case]:
    for dtype in FLOATS if full else ["float32"]:
        for bar in (COMPILE, CACHED):
            yield Case((bar,), dtype, (64, 512), start, "rms_norm")
            yield Case((bar,), dtype, (64, 512, 512), start, "linear")
    for dtype in FLOATS:
        for variant in ("packed", "plain"):
            yield Case((OVERHEAD,), dtype, (1, 16, 16), overhead, variant)


class FreshProcess:
    """Runs the first call of a "module:function" in a new interpreter, on a disk cache of its own."""

    def __init__(self, function: str, arguments: tuple[Any, ...], cached: bool) -> None:
        self.function, self.arguments, self.cached = function, pickle.dumps(arguments), cached
        self.folder = tempfile.TemporaryDirectory()
        self.child: Any = None

    def spawn(self) -> None:
        self.wait()
        cache = self.folder.name if self.cached else tempfile.mkdtemp(dir=self.folder.name)
        self.child = subprocess.Popen(
            [sys.executable, "-c", CHILD, self.function, str(not self.cached)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(zj.__file__).parents[1],  # so that it imports the zenjit under test
            env={**os.environ, "ZENJIT_CACHE_DIR": cache},
        )
        self.child.stdout.readline()

    def call(self) -> np.ndarray:
        self.child.stdin.write(self.arguments)
        self.child.stdin.flush()
        return pickle.load(self.child.stdout)

    def wait(self) -> None:
        if self.child:
            self.child.communicate()

    def close(self) -> None:
        self.wait()
        self.folder.cleanup()


def start(case: Case) -> Contest:
    x = data.normal(case.shape[:2], case.dtype, seed=1)
    if case.variant == "linear":
        weight = data.normal((case.shape[2], case.shape[1]), case.dtype, seed=2)
        expected = data.wide(x) @ data.wide(weight).T
    else:
        weight = data.normal(case.shape[1:], case.dtype, seed=2)
        expected = data.wide(x) / np.sqrt((data.wide(x) ** 2).mean(-1, keepdims=True) + 1e-5) * data.wide(weight)
    # The checked call fills the cache.
    process = FreshProcess(f"zenjit:{case.variant}", (x, weight), cached=CACHED in case.bars)
    tolerance = data.TOLERANCE[case.dtype]
    return Contest(lambda: process.call, [], expected, tolerance, before=process.spawn, close=process.close)


def overhead(case: Case) -> Contest:
    """A product so small that its whole time counts as overhead."""
    m, k, n = case.shape
    x, w, bias = (data.normal(shape, case.dtype, seed=seed) for seed, shape in enumerate([(m, k), (n, k), (n,)]))

    def ours() -> Call:
        weight = zj.prepack(w) if case.variant == "packed" else w
        return lambda: zj.linear(x, weight, bias, post_ops="relu")

    def formula(dtype: type) -> Call:
        a, b, c = x.astype(dtype), w.astype(dtype).T, bias.astype(dtype)
        return lambda: np.maximum(a @ b + c, 0)

    numpy = Peer("NumPy", lambda: formula(np.float32), "" if case.dtype == "float32" else "f32")
    return Contest(ours, [numpy], formula(np.float64)(), data.TOLERANCE[case.dtype])
