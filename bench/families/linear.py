"""Float products. Shapes are M x K x N."""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer
from bench.shapes import WEIGHTS

PREFILL = Bar("linear-prefill", 1.0)  # M >= 128
PEAK = Bar("linear-peak", 0.88, "share")  # the large ones among those
INT16 = Bar("linear-int16", 1.35)  # the same shapes with precision="int16", against the peers' float32
SMALL = Bar("linear-small", 1.25)  # M = 2 to 64
DECODE = Bar("linear-decode", 1.0)  # M = 1
UNPACKED = Bar("linear-unpacked", None)
MATMUL = Bar("matmul", 1.0)  # plain arrays, against NumPy

SPREAD = [
    *[(128, 768, 768), (512, 768, 3072), (512, 576, 1536), (131, 1000, 1003)],
    *[(128, 14336, 4096), (512, 4096, 4096), (512, 4096, 6144)],
    *[(4, 768, 3072), (16, 768, 768), (64, 576, 1536), (7, 1000, 1003)],
    *[(4, 4096, 6144), (16, 4096, 4096), (64, 4096, 6144), (33, 576, 49152)],
    *[(1, 768, 768), (1, 576, 1536), (1, 1000, 1003), (1, 576, 49152)],
]


def cases(full: bool) -> Iterator[Case]:
    weights = [*WEIGHTS, (1000, 1003)]
    shapes = [(m, k, n) for m in (512, 131, 128, 64, 16, 7, 4, 1) for k, n in weights] if full else SPREAD
    for dtype in FLOATS:
        for m, k, n in shapes:
            bar = PREFILL if m >= 128 else SMALL if m > 1 else DECODE
            large = m >= 512 and min(k, n) >= 4096
            yield Case((bar, PEAK) if large else (bar,), dtype, (m, k, n), linear)
        for k, n in weights if full else [(768, 3072), (4096, 14336)]:
            yield Case((DECODE,), dtype, (1, k, n), linear, from_memory=True)
        for shape in [(1, 4096, 4096), (16, 768, 3072), (256, 768, 3072)]:
            yield Case((UNPACKED,), dtype, shape, linear)
    yield from (Case((INT16,), "float32", shape, linear) for shape in shapes if shape[0] >= 128)
    for size in (64, 128, 256, 512, 1024, 2048) + (96, 200, 384, 767, 1500) * full:
        yield Case((MATMUL,), "float32", (size, size, size), matmul)
    yield Case((MATMUL,), "float32", (333, 517, 259), matmul)


def linear(case: Case) -> Contest:
    m, k, n = case.shape
    packed, precision = UNPACKED not in case.bars, "int16" if INT16 in case.bars else None
    x, w = data.normal((m, k), case.dtype, seed=1), data.normal((n, k), case.dtype, seed=2, scale=k**-0.5)

    def ours() -> Call:
        weight = zj.prepack(w) if packed else w
        return lambda: zj.linear(x, weight, precision=precision)

    def in_torch(dtype: str) -> list[Peer]:
        def zendnn() -> Call:
            op = peers.zendnn().zentorch_linear_unary.default
            a, b = peers.tensor(x, dtype), peers.zendnn().zentorch_weight_prepack_for_linear(peers.tensor(w, dtype))
            return lambda: op(a, b, is_weight_prepacked=True)

        def onednn() -> Call:
            ops = peers.torch().ops.mkldnn
            op = ops._linear_pointwise.default
            a, b = peers.tensor(x, dtype), ops._reorder_linear_weight(peers.tensor(w, dtype), m)
            return lambda: op(a, b, None, "none", [], "")

        def pytorch() -> Call:
            op, a, b = peers.torch().nn.functional.linear, peers.tensor(x, dtype), peers.tensor(w, dtype)
            return lambda: op(a, b)

        prepacking = [Peer("ZenDNN", zendnn), Peer("oneDNN", onednn)]
        return prepacking * packed + [Peer("PyTorch", pytorch)]

    def onnxruntime() -> Call:
        return peers.onnx_call("Gemm", [x.astype(np.float32)], [w.astype(np.float32, copy=False)], transB=1)

    def numpy() -> Call:
        a, b = x.astype(np.float32), w.astype(np.float32).T
        return lambda: a @ b

    rows, columns = data.spread(m, 16), data.spread(n, 256)
    return Contest(
        ours,
        peers.for_dtype(
            case.dtype, in_torch, [Peer("ORT", onnxruntime, read=peers.first)] * packed + [Peer("NumPy", numpy)]
        ),
        data.wide(x[rows]) @ data.wide(w[columns]).T,
        data.TOLERANCE[precision or case.dtype],
        np.ix_(rows, columns),
        flops=2 * m * k * n,
        peak=case.dtype,
        nbytes=x.nbytes + w.nbytes + m * n * x.itemsize,
        copies=data.copies_beyond_cache(w.nbytes) if case.from_memory else 1,
    )


def matmul(case: Case) -> Contest:
    m, k, n = case.shape
    a, b = data.normal((m, k), seed=1), data.normal((k, n), seed=2)
    rows = data.spread(m, 16)
    return Contest(
        lambda: lambda: zj.matmul(a, b),
        [Peer("NumPy", lambda: lambda: a @ b)],
        data.wide(a[rows]) @ data.wide(b),
        data.TOLERANCE["float32"],
        rows,
        flops=2 * m * k * n,
    )
