"""Attention against PyTorch. Shapes are batch x heads x key heads x queries x keys x dim."""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

DECODE = Bar("attention-decode", 1.2)
PREFILL = Bar("attention-prefill", 1.2)

SMOLLM2, GRANITE, LLAMA_8B = (9, 3, 64), (16, 8, 64), (32, 8, 128)  # heads, key heads, dim


def cases(full: bool) -> Iterator[Case]:
    every = [(model, keys) for model in (SMOLLM2, GRANITE, LLAMA_8B) for keys in (64, 256, 1001, 2048)]
    for dtype in FLOATS:
        for (heads, key_heads, dim), keys in every if full else [(SMOLLM2, 320), (GRANITE, 1001), (LLAMA_8B, 2048)]:
            yield Case((DECODE,), dtype, (1, heads, key_heads, 1, keys, dim), attention)
        for (heads, key_heads, dim), keys in every if full else [(SMOLLM2, 256), (GRANITE, 1001), (LLAMA_8B, 512)]:
            yield Case((PREFILL,), dtype, (1, heads, key_heads, keys, keys, dim), attention, "causal")
        yield Case((PREFILL,), dtype, (8, 12, 12, 128, 128, 32), attention)  # MiniLM


def formula(q: np.ndarray, k: np.ndarray, v: np.ndarray, last_key: np.ndarray | None) -> np.ndarray:
    grouped = q.reshape(*k.shape[:2], -1, *q.shape[2:])
    scores = grouped @ k[:, :, None].mT * q.shape[-1] ** -0.5
    if last_key is not None:
        scores = np.where(np.arange(k.shape[2]) <= last_key[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v[:, :, None] / weights.sum(-1, keepdims=True)).reshape(q.shape)


def attention(case: Case) -> Contest:
    (batch, heads, key_heads, queries, keys, dim), causal = case.shape, case.variant == "causal"
    q = data.normal((batch, heads, queries, dim), case.dtype, seed=1)
    k, v = (data.normal((batch, key_heads, keys, dim), case.dtype, seed=seed) for seed in (2, 3))

    def in_torch(dtype: str) -> list[Peer]:
        def pytorch(fold: bool) -> Call:
            op = peers.torch().nn.functional.scaled_dot_product_attention
            a, b, c = (peers.tensor(array, dtype) for array in (q, k, v))
            if fold:  # a group's heads as the queries of one, so that its keys are read once
                a = a.view(batch, key_heads, -1, dim)
            grouped = a.shape[1] != key_heads
            return lambda: op(a, b, c, is_causal=causal, enable_gqa=grouped)

        folded = Peer("PyTorch", lambda: pytorch(True), "folded", read=lambda y: y.reshape(q.shape))
        return [Peer("PyTorch", lambda: pytorch(False))] + [folded] * (queries == 1)

    def numpy() -> Call:
        a, b, c = (array.astype(np.float32) for array in (q, k, v))
        return lambda: formula(a, b, c, np.arange(queries) if causal else None)

    rows = data.spread(queries, 8)
    return Contest(
        lambda: lambda: zj.attention(q, k, v, causal=causal),
        peers.for_dtype(case.dtype, in_torch, [Peer("NumPy", numpy, fallback=True)]),
        formula(data.wide(q[:, :, rows]), data.wide(k), data.wide(v), rows if causal else None),
        2 * data.TOLERANCE[case.dtype],  # two products in a row
        np.s_[:, :, rows],
        flops=4 * q.size * ((keys + 1) / 2 if causal else keys),
        peak=case.dtype,
        nbytes=2 * (q.nbytes + k.nbytes),
    )
