"""Fused mixture-of-experts layers. Shapes are tokens x experts x top-k x H x I."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

FEW = Bar("moe-few", 1.2)  # 1 and 16 tokens
MANY = Bar("moe-many", 1.5)  # 256 tokens
BANDWIDTH = Bar("moe-bandwidth", 0.85, "share")  # one token, over the active experts' bytes
AUTO = Bar("moe-auto", 1 / 1.1, floor=1 / 1.1)  # within 10% of the best named schedule

GRANITE, QWEN3, MIXTRAL = (32, 8, 1024, 512), (128, 8, 2048, 768), (8, 2, 4096, 14336)
LOADS = [(1, "even"), (16, "even"), (16, "skewed"), (256, "even"), (256, "skewed")]
SCHEDULES = ("sequential", "m_tile", "n_tile", "multilevel", "per_expert")
GROUP = 32  # of the int4 weights


def cases(full: bool) -> Iterator[Case]:
    large = [(1, "even"), (256, "skewed")]  # its weights take a while to make and pack for every peer
    models = {GRANITE: LOADS, QWEN3: LOADS if full else large, (12, 3, 1000, 360): [(37, "skewed")]}
    for model, loads in {**models, MIXTRAL: LOADS * full}.items():
        for tokens, routing in loads:
            shape = (tokens, *model)
            bars = (MANY,) if tokens >= 256 else (FEW,) if tokens > 1 else (FEW, BANDWIDTH)
            for dtype in FLOATS:
                yield Case(bars, dtype, shape, layer, routing, from_memory=tokens == 1)
            if tokens == 1:
                yield Case((BANDWIDTH,), "int4", shape, layer, routing, from_memory=True)
            if model == GRANITE or full:
                yield Case((AUTO,), "bfloat16", shape, layer, routing)


def routings(case: Case) -> list[np.ndarray]:
    """The expert ids of successive calls. From memory, they go round all the experts."""
    tokens, experts, top_k = case.shape[:3]
    rng = np.random.default_rng(0)
    if case.from_memory:
        return list(rng.permutation(experts).astype(np.int32).reshape(-1, 1, top_k))
    logits = rng.gumbel(size=(tokens, experts))
    if case.variant == "skewed":  # Zipf's law
        logits -= 1.2 * np.log(1 + rng.permutation(experts))
    return [np.argsort(-logits)[:, :top_k].astype(np.int32)]


def expert_loop(x: np.ndarray, ids: np.ndarray, mix: np.ndarray, weights: Callable[[int], Any]) -> np.ndarray:
    y = np.zeros_like(x)
    for expert in np.unique(ids):
        (gate_up, down), (rows, slots) = weights(expert), np.nonzero(ids == expert)
        gate, up = np.split(x[rows] @ gate_up.T, 2, axis=1)
        y[rows] += (gate / (1 + np.exp(-gate)) * up) @ down.T * mix[rows, slots, None]
    return y


def torch_loop(x: Any, mix: Any, ids: Any, experts: list[Any], product: Callable[[Any, Any], Any]) -> Any:
    """Tokens sorted by expert once, then two products for each expert that has any."""
    torch = peers.torch()
    order = ids.flatten().argsort()
    rows, counts = order // ids.shape[1], ids.flatten().bincount().tolist()
    outputs = []
    for (gate_up, down), part in zip(experts, x[rows].split(counts), strict=False):
        if len(part):
            gate, up = product(part, gate_up).chunk(2, dim=1)
            outputs.append(product(torch.nn.functional.silu(gate).mul_(up), down))
    return torch.zeros_like(x).index_add_(0, rows, torch.cat(outputs).mul_(mix.flatten()[order, None]))


def rivals(x: np.ndarray, weights: list[np.ndarray], ids: list[np.ndarray], mix: np.ndarray, dtype: str) -> list[Peer]:
    def zendnn() -> Call:
        op, turns = peers.zendnn().zentorch_fused_moe.default, itertools.cycle(map(peers.tensor, ids))
        a, gate_up, down = (peers.tensor(array, dtype) for array in (x, *weights))
        shares = peers.tensor(mix)

        def call() -> Any:
            out = a.new_zeros(a.shape)
            op(out, a, gate_up, down, None, None, shares, next(turns), False, "silu")
            return out

        return call

    def loop(pack: Callable[[Any], Any], product: Callable[[Any, Any], Any]) -> Call:
        a, shares, turns = peers.tensor(x, dtype), peers.tensor(mix, dtype), itertools.cycle(map(peers.tensor, ids))
        experts = [[pack(peers.tensor(weight, dtype)) for weight in pair] for pair in zip(*weights, strict=True)]
        return lambda: torch_loop(a, shares, next(turns), experts, product)

    def onednn() -> Call:
        ops, rows = peers.torch().ops.mkldnn, max(1, ids[0].size // len(weights[0]))
        op = ops._linear_pointwise.default
        return loop(lambda w: ops._reorder_linear_weight(w, rows), lambda a, w: op(a, w, None, "none", [], ""))

    def pytorch() -> Call:
        return loop(lambda weight: weight, peers.torch().nn.functional.linear)

    needs = "avx512f" if dtype == "float32" else "avx512bf16"  # or it returns garbage at once, or dies
    return [Peer("ZenDNN", zendnn, needs=needs), Peer("oneDNN", onednn), Peer("PyTorch", pytorch)]


def layer(case: Case) -> Contest:
    tokens, experts, top_k, hidden, inner = case.shape
    shapes, int4 = [(experts, 2 * inner, hidden), (experts, hidden, inner)], case.dtype == "int4"
    x, ids = data.normal((tokens, hidden), "float32" if int4 else case.dtype, seed=1), routings(case)
    mix = data.scales((tokens, top_k), 1 / top_k, seed=2)
    if int4:
        weights = [data.codes(shape, 4, "int4", seed=3 + index) for index, shape in enumerate(shapes)]
        scales = [data.scales((e, n, k // GROUP), 0.4 * k**-0.5, seed=5) for e, n, k in shapes]
    else:
        weights = [data.normal(shape, case.dtype, seed=3 + i, scale=shape[2] ** -0.5) for i, shape in enumerate(shapes)]

    def values(expert: int, dtype: type) -> list[np.ndarray]:
        plain = [weight[expert].astype(np.float32).astype(dtype, copy=False) for weight in weights]
        return [w * s[expert].repeat(GROUP, axis=1) for w, s in zip(plain, scales, strict=True)] if int4 else plain

    def pack() -> list[Any]:
        if int4:
            return [zj.prepack(zj.QuantizedArray(w, s, block_size=GROUP)) for w, s in zip(weights, scales, strict=True)]
        return [zj.prepack(weight) for weight in weights]

    packs = pack if case.from_memory else cache(pack)  # the schedules share one pack

    def ours(schedule: str = "auto") -> Call:
        (gate_up, down), turns = packs(), itertools.cycle(ids)
        return lambda: zj.fused_moe(x, gate_up, down, next(turns), mix, schedule=schedule, quantize_input=int4)

    def numpy() -> Call:
        a, widened, turns = x.astype(np.float32), cache(partial(values, dtype=np.float32)), itertools.cycle(ids)
        return lambda: expert_loop(a, next(turns), mix, widened)

    if AUTO in case.bars:
        others = [Peer("zenjit", partial(ours, schedule), schedule) for schedule in SCHEDULES]
    elif int4:
        others = []  # its bar is a share of the bandwidth
    else:
        others = peers.for_dtype(
            case.dtype, partial(rivals, x, weights, ids, mix), [Peer("NumPy", numpy, fallback=True)]
        )
    rows = data.spread(tokens, 3)
    expert_bytes = 3 * hidden * inner * (0.5 + 4 / GROUP if int4 else x.itemsize)
    return Contest(
        ours,
        others,
        expert_loop(data.wide(x[rows]), ids[0][rows], mix[rows], partial(values, dtype=np.float64)),
        2 * (data.INT8_TOLERANCE if int4 else data.TOLERANCE[case.dtype]),  # two products in a row
        rows,
        flops=6 * tokens * top_k * hidden * inner,
        peak=case.dtype,
        nbytes=len(np.unique(ids[0])) * expert_bytes,
        copies=data.copies_beyond_cache(experts * expert_bytes) if case.from_memory else 1,
        period=len(ids),
    )
