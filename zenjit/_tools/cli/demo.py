"""`zenjit demo`: each operator family on layer-sized data, checked against float64 and timed against NumPy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

import zenjit as zj

from ...dispatch.runtime import code_cache

_SECONDS = 0.15  # of timing, for each side of each case
_PAUSE = 0.06  # lets the other side's threads stop spinning


class Case(NamedTuple):
    name: str
    ours: Callable[[], Any]
    formula: Callable[..., np.ndarray]  # NumPy's way: timed in float32, and the reference in float64
    arrays: tuple[Any, ...]
    tolerance: float = 1e-5  # of the largest error, as a share of the largest value


def _softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def _conv(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
    return np.maximum(np.tensordot(windows, w, ((3, 4, 2), (0, 1, 2))), 0)


def _moe(x: np.ndarray, gate_up: np.ndarray, down: np.ndarray, mix: np.ndarray, ids: np.ndarray) -> np.ndarray:
    out = np.zeros_like(x)
    for expert in np.unique(ids).astype(int):
        tokens, slots = np.nonzero(ids == expert)
        gate, up = np.split(x[tokens] @ gate_up[expert].T, 2, -1)
        out[tokens] += mix[tokens, slots, None] * ((_silu(gate) * up) @ down[expert].T)
    return out


def _tally(codes: np.ndarray) -> np.ndarray:
    ones = np.ceil(codes / 2)
    counts = np.stack([2 - ones, ones], 1).reshape(-1, codes.shape[1])
    return (counts @ counts.T).reshape(len(codes), 2, -1, 2).transpose(0, 2, 1, 3)


def cases(small: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    m, d, wide, side = (9, 64, 96, 7) if small else (128, 768, 3072, 28)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x @ w.T

    x, gain, w, bias = normal(m, d), normal(d), normal(wide, d, scale=d**-0.5), normal(wide)
    yield Case(
        f"rms_norm {m}x{d}",
        lambda: zj.rms_norm(x, gain),
        lambda x, g: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * g,
        (x, gain),
    )
    yield Case(
        f"layer_norm {m}x{d}",
        lambda: zj.layer_norm(x, gain),
        lambda x, g: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g,
        (x, gain),
    )
    yield Case(f"softmax {m}x{d}", lambda: zj.softmax(x), _softmax, (x,))
    square = normal(d, d)
    yield Case(f"matmul {m}x{d}x{d}", lambda: zj.matmul(x, square), np.matmul, (x, square))
    packed = zj.prepack(w)
    yield Case(
        f"linear+silu {m}x{d}x{wide}",
        lambda: zj.linear(x, packed, bias, post_ops="silu"),
        lambda x, w, b: _silu(x @ w.T + b),
        (x, w, bias),
    )
    x16, w16 = zj.cast(x[: m // 8], "bf16"), zj.prepack(zj.cast(w, "bf16"))
    yield Case(f"linear bf16 {m // 8}x{d}x{wide}", lambda: zj.linear(x16, w16), product, (x16, w16.unpack()), 2**-8)
    scale = np.float32(1 / 32)
    yield Case(
        f"quantize int8 {m}x{d}",
        lambda: zj.quantize(x, scale=scale).codes,
        lambda x: np.rint(x * 32).clip(-128, 127),
        (x,),
        0,
    )
    w4, w8 = zj.quantize(w, "int4", block_size=32), zj.quantize(w, "int8", block_size=-1)
    yield Case(f"linear int4 1x{d}x{wide}", lambda: zj.linear(x[:1], w4), product, (x[:1], w4))
    yield Case(f"linear W4A8 {m}x{d}x{wide}", lambda: zj.linear(x, w4, quantize_input=True), product, (x, w4), 0.02)
    yield Case(f"linear W8A8 {m}x{d}x{wide}", lambda: zj.linear(x, w8, quantize_input=True), product, (x, w8), 0.02)
    gate_up, down = normal(8, d, d, scale=d**-0.5), normal(8, d, d // 2, scale=d**-0.5)
    (ids, mix), experts = zj.route(normal(m, 8), 2), (zj.prepack(gate_up), zj.prepack(down))
    yield Case(
        f"fused_moe {m}x{d}, 2 of 8", lambda: zj.fused_moe(x, *experts, ids, mix), _moe, (x, gate_up, down, mix, ids)
    )
    image, taps = normal(side, side, m), normal(3, 3, m, m)
    filters = zj.prepack(taps, "conv2d")
    yield Case(
        f"conv2d 3x3 {side}x{side}x{m}",
        lambda: zj.conv2d(image, filters, padding=1, post_ops="relu"),
        _conv,
        (image, taps),
        1e-4,
    )
    q, k, v = normal(3, 12, 2 * m, 64)
    yield Case(
        f"attention 12x{2 * m}x64", lambda: zj.attention(q, k, v), lambda q, k, v: _softmax(q @ k.mT / 8) @ v, (q, k, v)
    )
    codes = rng.integers(0, 4, (2 * m, 4 * wide), np.uint8)
    yield Case(f"ccc_tally {2 * m}x{4 * wide}", lambda: zj.genomics.ccc_tally(codes), _tally, (codes,), 0)


def _seconds(function: Callable[[], Any], budget: float) -> float:
    time.sleep(min(_PAUSE, budget))
    times: list[float] = []
    while not times or sum(times) < budget:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _kernel(case: Case) -> str:
    """The kernel's family and tile; `explain` has the whole name."""
    plan = zj.explain(case.ours)
    return f"{plan.name.partition('(')[0]} {'x'.join(map(str, plan.tile))}"


def run(small: bool) -> int:
    console, progress, info = Console(highlight=False), Console(stderr=True, highlight=False), zj.cpu_info()
    console.print(f"zenjit {zj.__version__} on {info.name}: {info.isa}, {info.threads} threads", markup=False)
    table = Table("operator", "kernel", "time", "vs NumPy", "error", box=None, pad_edge=False)
    for column in table.columns[2:]:
        column.justify = "right"
    failed, budget = [], 0 if small else _SECONDS
    with progress.status("starting") as status:

        def compiling(name: str) -> None:
            message = f"compiling {name.partition('(')[0]}"
            status.update(message) if progress.is_terminal else progress.print(message)

        code_cache.compile_listeners.append(compiling)
        try:
            for case in cases(small):
                result = case.ours()
                status.update(f"timing {case.name}")
                expected = case.formula(*(np.asarray(array).astype(np.float64) for array in case.arrays))
                error = abs(result.astype(np.float64) - expected).max() / abs(expected).max()
                failed += [] if error <= case.tolerance else [case.name]
                arrays = [np.asarray(array).astype(np.float32) for array in case.arrays]
                ours, theirs = _seconds(case.ours, budget), _seconds(partial(case.formula, *arrays), budget)
                table.add_row(
                    case.name, _kernel(case), f"{ours * 1e6:,.0f} us", f"{theirs / ours:.1f}x", f"{error:.0e}"
                )
        finally:
            code_cache.compile_listeners.remove(compiling)
    console.print(table)
    console.print("NumPy runs in float32. The error is the largest against float64, over the largest value.")
    console.print(f"WRONG: {', '.join(failed)}" if failed else "All results are within their bounds.")
    return int(bool(failed))
