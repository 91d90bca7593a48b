"""The exact int4 product (M x K x N) and the CCC tally on it (left vectors x fields x right vectors)."""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer

GEMM = Bar("exact-gemm", 0.85, "share")
CCC = Bar("exact-ccc", 0.85, "share")
PAIRS = Bar("ccc-pairs", 0.8, floor=0.8)


def cases(full: bool) -> Iterator[Case]:
    for shape in [(512, 4096, 4096), (2048, 2048, 2048), (1001, 5003, 999)] + [(4096, 4096, 4096)] * full:
        yield Case((GEMM,), "int4", shape, gemm)
    yield Case((CCC,), "int4", (768, 40000, 1000), ccc, "two")
    yield Case((CCC,), "int4", (1280, 40000, 1280), ccc, "self")
    yield Case((PAIRS,), "int4", (10000, 2000, 10000), pairs)
    if full:
        yield Case((CCC,), "int4", (2000, 200000, 2000), ccc, "self")


def gemm(case: Case) -> Contest:
    m, k, n = case.shape
    a, b = data.codes((m, k), 4, seed=1), data.codes((k, n), 4, seed=2)

    def ours() -> Call:
        left, right = a.astype("int4"), zj.prepack(b.astype("int4"), "matmul")
        return lambda: zj.matmul(left, right)

    def onnxruntime() -> Call:  # its fast kernel takes an unsigned left side
        return peers.onnx_call("MatMulInteger", [(a + 8).view(np.uint8)], [b, np.array([8], np.uint8)])

    def numpy() -> Call:  # float32 holds these sums exactly
        left, right = a.astype(np.float32), b.astype(np.float32)
        return lambda: left @ right

    rows, columns = data.spread(m, 16), data.spread(n, 256)
    return Contest(
        ours,
        [Peer("ORT", onnxruntime, "int8", read=peers.first), Peer("NumPy", numpy, "f32", fallback=True)],
        data.wide(a[rows]) @ data.wide(b[:, columns]),
        0,
        np.ix_(rows, columns),
        flops=2 * m * k * n,
        peak="int4",
    )


def ones(packed: np.ndarray, dtype: type) -> np.ndarray:
    """The number of set bits in each 2-bit field."""
    by_byte = np.bitwise_count(np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype(dtype)
    return by_byte.take(packed, axis=0).reshape(len(packed), -1)


def ccc(case: Case) -> Contest:
    m, fields, n = case.shape
    left = data.codes((m, fields // 4), 8, "uint8", seed=1)
    right = None if case.variant == "self" else data.codes((n, fields // 4), 8, "uint8", seed=2)

    def numpy() -> np.ndarray:
        a = ones(left, np.float32)
        b = a if right is None else ones(right, np.float32)
        both, in_a, in_b = a @ b.T, 2 * a.sum(1)[:, None], 2 * b.sum(1)
        return np.stack([4 * fields - in_a - in_b + both, in_b - both, in_a - both, both], -1).reshape(m, n, 2, 2)

    rows, columns = data.spread(m, 8), data.spread(n, 16)
    a, b = ones(left[rows], np.float64), ones((left if right is None else right)[columns], np.float64)
    return Contest(
        lambda: lambda: zj.genomics.ccc_tally(left, right, fields=fields),
        [Peer("NumPy", lambda: numpy, "f32")],
        np.einsum("aif,bjf->ijab", np.stack([2 - a, a]), np.stack([2 - b, b])),
        0,
        np.ix_(rows, columns),
        flops=m * fields * (n + 1 if right is None else 2 * n),  # one product; against itself, one triangle of it
        peak="int4",
    )


def pairs(case: Case) -> Contest:
    """Against `ccc_tally` on the same markers, so the ratio is the share of its rate."""
    markers, people, _ = case.shape
    dosages = np.random.default_rng(1).integers(0, 3, (markers, people), np.int8)
    dosages[[5, -5]] = 2 * (np.arange(people) % 2)  # the only pair whose CCC is near 1
    genotypes = zj.genomics.from_dosages(dosages)
    return Contest(
        lambda: lambda: zj.genomics.ccc_pairs(genotypes, threshold=0.9)["ccc"],
        [Peer("zenjit", lambda: lambda: zj.genomics.ccc_tally(genotypes), "ccc_tally", checked=False)],
        np.ones(2),
        1e-15,
        flops=markers * people * (markers + 1),
        peak="int4",
    )
