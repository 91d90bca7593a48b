"""The kernels that notebooks/3-kernels.ipynb teaches, read from its cells, against zenjit's own operators."""

import itertools
import json
import secrets
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import zenjit as zj
from bench import data
from bench.case import Bar, Call, Case, Contest, Peer

NORM = Bar("own-norm", 0.9, floor=0.81)
SOFTMAX = Bar("own-softmax", 0.9, floor=0.81)
GEMM = Bar("own-gemm", 0.8, floor=0.8)
NEAREST = Bar("own-nearest", 1.0, floor=1.0)
NF4 = Bar("own-nf4", 3.0, floor=3.0)
EDIT = Bar("own-edited-cell", 1.0, "seconds")
LAUNCH = Bar("own-launch", 3e-6, "seconds")

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "3-kernels.ipynb"
ROWS = [(1, 4096), (128, 768), (77, 1003), (512, 4096)]
EPS = 1e-6


def cases(full: bool) -> Iterator[Case]:
    for shape in ROWS:
        yield Case((NORM,), "bfloat16", shape, norm)
        yield Case((SOFTMAX,), "float32", shape, softmax)
    yield Case((GEMM,), "float32", (1024, 1024, 1024), gemm)
    for shape in (512, 8192, 64), (100, 20000, 128):  # queries, points, depth
        yield Case((NEAREST,), "float32", shape, nearest)
    yield Case((NF4,), "float32", (4096, 4096), nf4)
    yield Case((EDIT,), "float32", (8, 100), edited, "softmax")
    for rows in 1, 4:
        yield Case((LAUNCH,), "bfloat16", (rows, 64), norm)


def kernel_cells() -> list[str]:
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if "kernel" in cell["metadata"].get("tags", ())]


def defined_by(*sources: str) -> Any:
    names = {"np": np, "zj": zj, "simd": zj.simd}
    exec("\n".join(sources), names)
    return SimpleNamespace(**names)


@cache
def notebook() -> Any:
    return defined_by(*kernel_cells())


def built_in(name: str, call: Call, **how: Any) -> list[Peer]:
    return [Peer("zenjit", lambda: call, name, **how)]


def norm(case: Case) -> Contest:
    x, weight = data.normal(case.shape, case.dtype, seed=1), data.normal(case.shape[1:], case.dtype, seed=2)
    out, gain, kernel, rows = np.empty_like(x), 1 + weight, notebook().gemma_norm, len(x)
    expected = data.wide(x) / np.sqrt((data.wide(x) ** 2).mean(1, keepdims=True) + EPS) * (1 + data.wide(weight))
    peers = built_in("rms_norm", lambda: zj.rms_norm(x, gain, eps=EPS, out=out)) if NORM in case.bars else []
    return Contest(
        lambda: lambda: kernel[rows](x, weight, out, EPS) or out, peers, expected, data.TOLERANCE[case.dtype]
    )


def shares(x: np.ndarray) -> np.ndarray:
    return np.exp(data.wide(x)) / np.exp(data.wide(x)).sum(1, keepdims=True)


def softmax(case: Case) -> Contest:
    x = data.normal(case.shape, seed=1)
    out, kernel, rows = np.empty_like(x), notebook().softmax, len(x)
    peers = built_in("softmax", lambda: zj.softmax(x, out=out))
    return Contest(lambda: lambda: kernel[rows](x, out) or out, peers, shares(x), data.TOLERANCE[case.dtype])


def gemm(case: Case) -> Contest:
    m, k, n = case.shape
    a, b, c = data.normal((m, k), seed=1), data.normal((k, n), seed=2), np.zeros((m, n), np.float32)
    launch, rows = notebook().gemm[-(-n // 128)], data.spread(m, 16)

    def ours() -> Call:
        best = zj.tune(launch, a, b, c, space={"MR": [4, 6], "NR": [2 * zj.simd.lanes(), 4 * zj.simd.lanes()]}).best
        return lambda: launch(a, b, c, **best) or c

    peers = built_in("matmul", lambda: zj.matmul(a, b, out=c))
    return Contest(ours, peers, data.wide(a[rows]) @ b, data.TOLERANCE[case.dtype], rows, flops=2 * m * k * n)


def nearest(case: Case) -> Contest:
    count, size, depth = case.shape
    rng = np.random.default_rng(0)  # `data.normal` repeats itself, and equal points tie
    queries, points = (rng.standard_normal((rows, depth), np.float32) for rows in (count, size))
    halved, opposites = (points**2).sum(1) / 2, zj.prepack(-points)
    ours = partial(notebook().nearest, queries, points, halved)
    peers = built_in("linear, argmin", lambda: zj.linear(queries, opposites, halved).argmin(1))
    expected = (halved - data.wide(queries) @ points.T).argmin(1).astype(np.float64)
    return Contest(lambda: ours, peers, expected, 1e-9, flops=2 * count * size * depth)


def nf4(case: Case) -> Contest:
    n, k = case.shape
    codes = np.random.default_rng(0).integers(0, 256, (n, k // 2), np.uint8)
    scales, x, y = data.scales((n, k // 64), 1.0, seed=1), data.normal((k,), seed=2), np.zeros(n, np.float32)
    levels, launch = np.float32(notebook().NF4), notebook().nf4_product[n]

    def dequantized() -> np.ndarray:
        blocks = codes.reshape(n, -1, 32)
        return (levels[np.concatenate([blocks & 15, blocks >> 4], 2)] * scales[..., None]).reshape(n, k)

    peers, expected = [Peer("NumPy", lambda: lambda: dequantized() @ x)], dequantized() @ data.wide(x)
    return Contest(lambda: lambda: launch(x, codes, scales, y) or y, peers, expected, data.TOLERANCE[case.dtype])


def edited(case: Case) -> Contest:
    """Each call runs the cell with a constant that no cache has seen, and launches its kernel."""
    x, (cell,) = data.normal(case.shape, seed=1), [cell for cell in kernel_cells() if f"def {case.variant}(" in cell]
    out, edits = np.empty_like(x), itertools.count(secrets.randbits(48))

    def call() -> np.ndarray:
        defined_by(f"{cell}\n    edit = {next(edits)}").softmax[len(x)](x, out)
        return out

    return Contest(lambda: call, [], shares(x), data.TOLERANCE[case.dtype], before=lambda: None)
