"""The five norms. Shapes are rows x width."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

ROW = Bar("norm-row", 1.7)
CACHE = Bar("norm-cache", 1.4)
MEMORY = Bar("norm-memory", 1.0)

EPS = 1e-5
BIG = (12288, 4096)  # 96 MiB in bfloat16, and as much again for the result
SPREAD = {
    "rms": [(1, 4096), (1, 576), (128, 768), (77, 1003), BIG],
    "layer": [(1, 768), (1, 1003), (128, 768), (64, 4096), BIG],
    "add_rms": [(1, 4096), (256, 576), BIG],
    "layer_add": [(1, 768), (128, 768)],
    "batch": [(3136, 64)],
}


def cases(full: bool) -> Iterator[Case]:
    every = sorted({shape for shapes in SPREAD.values() for shape in shapes})
    for dtype in FLOATS:
        for kind, shapes in SPREAD.items():
            for shape in every if full else shapes:
                yield Case((ROW if shape[0] == 1 else MEMORY if shape == BIG else CACHE,), dtype, shape, norm, kind)


def formula(kind: str, x: Any, residual: Any, weight: Any, bias: Any, mean: Any, var: Any) -> np.ndarray:
    if kind == "batch":
        return (x - mean) * (weight / np.sqrt(var + EPS)) + bias
    if kind == "add_rms":
        x = np.add(x, residual, out=residual)
    if kind.startswith("layer"):
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt(np.vecdot(x, x)[:, None] / x.shape[-1] + EPS) * weight
    return y + bias + residual if kind == "layer_add" else y + bias if kind == "layer" else y


def norm(case: Case) -> Contest:
    kind, (height, width) = case.variant, case.shape
    has_residual = "add" in kind
    arrays = [
        data.normal(case.shape, case.dtype, seed=1),
        data.normal((height if has_residual else 1, width), case.dtype, seed=2),
        *(data.normal((width,), case.dtype, seed=seed) for seed in (3, 4, 5)),
        data.scales((width,), 1.0, seed=6).astype(case.dtype),
    ]

    def ours() -> Call:
        x, r, w, b, mean, var = (array.copy() for array in arrays)
        out = x if height > 1 else None  # ZenDNN overwrites x; for one row, a new array costs us less than the checks
        return {
            "rms": lambda: zj.rms_norm(x, w),
            "layer": lambda: zj.layer_norm(x, w, b),
            "add_rms": lambda: zj.fused_add_rms_norm(x, r, w, out=out),
            "layer_add": lambda: zj.fused_layer_norm_add(x, r, w, b),
            "batch": lambda: zj.batch_norm(x, mean, var, w, b),
        }[kind]

    def in_torch(dtype: str) -> list[Peer]:
        def zendnn() -> Call:
            x, r, w = (peers.tensor(array, dtype) for array in arrays[:3])
            rms, add_rms = peers.zendnn().zentorch_rms_norm.default, peers.zendnn().zentorch_add_rms_norm_.default
            return (lambda: rms(x, w, EPS)) if kind == "rms" else lambda: add_rms(x, w, r, EPS) or x

        def pytorch() -> Call:
            torch, shape = peers.torch(), (width,)
            x, r, w, b, mean, var = (peers.tensor(array, dtype) for array in arrays)
            return {
                "rms": lambda: torch.rms_norm(x, shape, w, EPS),
                "layer": lambda: torch.layer_norm(x, shape, w, b, EPS),
                "add_rms": lambda: torch.rms_norm(r.add_(x), shape, w, EPS),
                "layer_add": lambda: torch.layer_norm(x, shape, w, b, EPS).add_(r),
                "batch": lambda: torch.batch_norm(x, w, b, mean, var, False, 0.0, EPS, False),
            }[kind]

        # Its AVX-512 kernel assumes bfloat16 instructions, and an illegal one ends the process.
        needs = "avx512bf16" if dtype == "bfloat16" and peers.cpu_has("avx512f") else ""
        return [Peer("ZenDNN", zendnn, needs=needs)] * kind.endswith("rms") + [Peer("PyTorch", pytorch)]

    def onnxruntime() -> Call:
        x, r, w, b, mean, var = (array.astype(np.float32, copy=False) for array in arrays)
        if kind == "add_rms":
            outputs = ("y", "", "", "sum")
            return peers.onnx_call(
                "SkipSimplifiedLayerNormalization", [x, r], [w], outputs, "com.microsoft", epsilon=EPS
            )
        op, weights = {
            "rms": ("SimplifiedLayerNormalization", [w]),
            "batch": ("BatchNormalization", [w, b, mean, var]),
        }.get(kind, ("LayerNormalization", [w, b]))
        call: Callable[[], list[np.ndarray]] = peers.onnx_call(op, [x], weights, epsilon=EPS)
        return (lambda: [np.add(y := call()[0], r, out=y)]) if kind == "layer_add" else call

    def numpy() -> Call:
        widened = [array.astype(np.float32) for array in arrays]
        return lambda: formula(kind, *widened)

    rows = data.spread(height, 16)
    sampled = [array[rows] if array.shape == case.shape else array for array in arrays]
    float32_only = [Peer("ORT", onnxruntime, read=peers.first), Peer("NumPy", numpy, fallback=case.shape == BIG)]
    return Contest(
        ours,
        peers.for_dtype(case.dtype, in_torch, float32_only),
        formula(kind, *map(data.wide, sampled)),
        data.TOLERANCE[case.dtype],
        rows,
        nbytes=arrays[0].nbytes * (2 + has_residual + (kind == "add_rms")),
    )
