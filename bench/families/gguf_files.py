"""GGUF's kinds with int8 activations: single products, as M x K x N, and SmolLM2's Q4_K_M file against llama.cpp."""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.models import PROMPT, STEPS, decoder

PREFILL, DECODE = Bar("gguf-prefill", 2.0), Bar("gguf-decode", 1.6)
BANDWIDTH = Bar("kquant-bandwidth", 0.85, "share")
MANY_ROWS = Bar("kquant-m512", 0.8, floor=0.8)  # of our own int4's speed
OTHERS = {1: Bar("gguf-kinds-m1", None, "share"), 512: Bar("gguf-kinds-m512", None)}

K, N = 4096, 14336
HALVES = {"Q4_K": (0, 2), "Q6_K": (208,), "Q5_K": (0, 2), "Q5_0": (0,), "IQ4_NL": (0,)}  # where a block has a float16
DISTINCT = 251  # rows, which repeat


def cases(full: bool) -> Iterator[Case]:
    yield Case((PREFILL,), "Q4_K_M", (PROMPT,), decoder, "smollm2")
    yield Case((DECODE,), "Q4_K_M", (PROMPT, STEPS), decoder, "smollm2")
    for kind in HALVES:
        for m, bar in ({1: BANDWIDTH, 512: MANY_ROWS} if kind in ("Q4_K", "Q6_K") else OTHERS).items():
            yield Case((bar,), kind, (m, K, N), product, from_memory=m == 1)


def product(case: Case) -> Contest:
    import pytest

    gguf, (m, k, n) = pytest.importorskip("gguf"), case.shape
    member = gguf.GGMLQuantizationType[case.dtype]
    size, nbytes = gguf.GGML_QUANT_SIZES[member]
    blocks = np.random.default_rng(0).integers(0, 256, (DISTINCT, k // size, nbytes), np.uint8)
    for at in HALVES[case.dtype]:
        blocks[..., at : at + 2] = data.scales((DISTINCT, k // size, 1), 1e-3, seed=at).astype("<f2").view(np.uint8)
    x, stored = data.normal((m, k), seed=1), blocks.reshape(DISTINCT, -1)[np.arange(n) % DISTINCT]

    def call_with(weight: zj.QuantizedArray) -> Call:
        packed = zj.prepack(weight)
        return lambda: zj.linear(x, packed, quantize_input=True)

    def w4a8() -> Call:
        return call_with(zj.quantize(data.normal((n, k), seed=2), "int4", block_size=32, scale_dtype="float16"))

    rows, columns = data.spread(m, 16), data.spread(n, 256)
    return Contest(
        lambda: call_with(zj.formats.from_gguf(stored, member, (n, k))),
        [Peer("zenjit", w4a8, "W4A8, groups of 32", checked=False, dtype="int4 x int8")] if m > 1 else [],
        data.wide(x[rows]) @ data.wide(gguf.dequantize(stored[columns], member)).T,
        data.INT8_TOLERANCE,
        np.ix_(rows, columns),
        flops=2 * m * k * n,
        peak="int4",
        nbytes=stored.nbytes + x.nbytes + 4 * m * n,
        copies=data.copies_beyond_cache(stored.nbytes) if case.from_memory else 1,
    )
