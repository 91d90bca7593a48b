"""Products whose shapes or layouts suit no tile. Shapes are M x K x N, led by the batch if there is one.

A variant names the operands that are transposed views: `nt` is `a @ b.T`.
"""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer
from bench.families.linear import linear

PACKED = Bar("awkward-packed", 1.0)
PLAIN = Bar("awkward-plain", 1.0)
BATCHED = Bar("awkward-batched", 1.0)

ODD = [(3, 333, 777), (13, 1531, 2053), (97, 769, 511), (1021, 509, 1031)]
ALIGNED = [(8, 8192, 1024), (96, 2048, 2048), (256, 3072, 1024)]  # rows of A share the same sets of L1
TALL = [(20000, 64, 64), (8192, 512, 10), (4096, 1024, 1), (50000, 16, 200)]
WIDE = [(24, 64, 30000), (300, 32, 8192), (32, 30000, 32)]
BATCHES = [(10000, 4, 4, 4), (4096, 8, 8, 8), (1024, 16, 16, 16), (256, 33, 17, 45), (96, 128, 64, 128)]


def cases(full: bool) -> Iterator[Case]:
    for index, shape in enumerate(ODD + ALIGNED + TALL + WIDE):
        for dtype in FLOATS if full or index % 3 == 0 else FLOATS[:1]:
            yield Case((PACKED,), dtype, shape, linear)
        for variant in ("nn", "nt", "tn", "tt") if full else ("nn", ("nt", "tn", "tt")[index % 3]):
            yield Case((PLAIN,), "float32", shape, matmul, variant)
    for shape in [*BATCHES, (512, 1, 128, 300)]:
        for variant in ("nn", "nt"):
            yield Case((BATCHED,), "float32", shape, matmul, variant)


def matmul(case: Case) -> Contest:
    *batch, m, k, n = case.shape
    a, b = (
        data.normal((*batch, *shape), seed=seed) if kind == "n" else data.normal((*batch, *shape[::-1]), seed=seed).mT
        for seed, (kind, shape) in enumerate(zip(case.variant, [(m, k), (k, n)], strict=True))
    )

    def pytorch() -> Call:
        op, left, right = peers.torch().matmul, peers.tensor(a), peers.tensor(b)
        return lambda: op(left, right)

    sample = data.spread(len(a), 16)
    return Contest(
        lambda: lambda: zj.matmul(a, b),
        [Peer("NumPy", lambda: lambda: a @ b), Peer("PyTorch", pytorch)],
        data.wide(a[sample]) @ data.wide(b[sample] if batch else b),
        data.TOLERANCE["float32"],
        sample,
        flops=2 * np.prod(case.shape, dtype=float),
        nbytes=a.nbytes + b.nbytes + a.nbytes // k * n,
    )
