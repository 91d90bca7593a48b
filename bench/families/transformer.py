"""Softmax, rotary embedding, lookups and the integer operators. Only lookups have a bar."""

from collections.abc import Iterator

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

SOFTMAX, ROPE, INTEGER = (Bar(name, None) for name in ("softmax", "rope", "integer"))
LOOKUP = Bar("lookup", 1.0)

TABLE_ROWS = 49152  # SmolLM2's vocabulary


def cases(full: bool) -> Iterator[Case]:
    for dtype in FLOATS if full else FLOATS[:1]:
        for shape in [(1, TABLE_ROWS), (1536, 128)]:
            yield Case((SOFTMAX,), dtype, shape, softmax)
        yield Case((SOFTMAX,), dtype, (8, 21, 1024), softmax)  # along the middle axis
        for heads_tokens_dim in [(9, 1, 64), (32, 256, 128)]:
            yield Case((ROPE,), dtype, heads_tokens_dim, rope)
        for ids_dim in [(1, 576), (256, 576), (4096, 64), (2048, 1024)]:
            yield Case((LOOKUP,), dtype, ids_dim, lookup)
        yield Case((LOOKUP,), dtype, (256, 32, 128), lookup, "bag")  # bags, their length, dim
    for kind in ("add", "layer_norm", "softmax"):
        yield Case((INTEGER,), "int8", (128, 768), integer, kind)


def softmax_formula(x: np.ndarray) -> np.ndarray:
    terms = np.exp(x - x.max(1, keepdims=True))
    return terms / terms.sum(1, keepdims=True)


def softmax(case: Case) -> Contest:
    x = data.normal(case.shape, case.dtype, seed=1)
    single = x.astype(np.float32)

    def in_torch(dtype: str) -> list[Peer]:
        def pytorch() -> Call:
            op, tensor = peers.torch().softmax, peers.tensor(x, dtype)
            return lambda: op(tensor, 1)

        return [Peer("PyTorch", pytorch)]

    float32_only = [
        Peer("ORT", lambda: peers.onnx_call("Softmax", [single], [], axis=1), read=peers.first),
        Peer("NumPy", lambda: lambda: softmax_formula(single)),
    ]
    return Contest(
        lambda: lambda: zj.softmax(x, 1),
        peers.for_dtype(case.dtype, in_torch, float32_only),
        softmax_formula(data.wide(x)),
        data.TOLERANCE[case.dtype],
        nbytes=2 * x.nbytes,
    )


def rope_formula(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rope(case: Case) -> Contest:
    _, tokens, dim = case.shape
    x, angles = data.normal(case.shape, case.dtype, seed=1), data.normal((tokens, dim // 2), "float32", seed=2)
    single, cos, sin = x.astype(np.float32), np.cos(angles), np.sin(angles)

    def onnxruntime() -> Call:
        inputs = [single[None], np.arange(tokens)[None]]
        return peers.onnx_call("RotaryEmbedding", inputs, [cos, sin], ("y",), "com.microsoft")

    float32_only = [
        Peer("ORT", onnxruntime, read=lambda outputs: outputs[0][0]),
        Peer("NumPy", lambda: lambda: rope_formula(single, cos, sin)),
    ]
    return Contest(
        lambda: lambda: zj.rope(x, cos, sin),
        peers.for_dtype(case.dtype, lambda dtype: [], float32_only),
        rope_formula(*map(data.wide, (x, cos, sin))),
        data.TOLERANCE[case.dtype],
        nbytes=2 * x.nbytes,
    )


def lookup(case: Case) -> Contest:
    bags = case.variant == "bag"
    table = data.normal((TABLE_ROWS, case.shape[-1]), case.dtype, seed=1)
    ids = np.random.default_rng(2).integers(0, TABLE_ROWS, case.shape[:-1])

    def pytorch() -> Call:
        torch = peers.torch()
        weight, indices, offsets = peers.tensor(table, case.dtype), torch.tensor(ids.ravel()), torch.arange(len(ids))
        offsets *= ids.size // len(ids)
        return (
            (lambda: torch.embedding_bag(weight, indices, offsets)[0])
            if bags
            else lambda: torch.embedding(weight, indices)
        )

    def numpy() -> Call:
        return (lambda: table.take(ids, 0).sum(1, np.float32)) if bags else lambda: table.take(ids, 0)

    rows = data.wide(table[ids])
    return Contest(
        lambda: (lambda: zj.embedding_bag(table, ids)) if bags else lambda: zj.embedding(table, ids),
        [Peer("PyTorch", pytorch), Peer("NumPy", numpy)],
        rows.sum(1) if bags else rows,
        data.TOLERANCE[case.dtype],
        nbytes=(ids.size + len(ids)) * table[0].nbytes,
    )


def integer(case: Case) -> Contest:
    kind, step = case.variant, np.float32(1 / 16)
    a, b = (zj.quantize(data.normal(case.shape, "float32", seed=seed), scale=step) for seed in (1, 2))
    a_codes, b_codes, zero = np.array(a.codes), np.array(b.codes), np.array(0, np.int8)

    def formula(dtype: type) -> np.ndarray:
        """The result's codes, before rounding."""
        x = a_codes.astype(dtype) * step
        if kind == "add":
            return (x + b_codes.astype(dtype) * step) / (2 * step)
        if kind == "softmax":
            return softmax_formula(x) * 256
        return (x - x.mean(1, keepdims=True)) / (step * np.sqrt(x.var(1, keepdims=True) + 1e-5))

    def onnxruntime() -> Call:
        given, result = [np.array(step), zero], [np.array(2 * step), zero]
        return peers.onnx_call("QLinearAdd", [a_codes, *given, b_codes, *given, *result], [], ("y",), "com.microsoft")

    ours = {
        "add": lambda: zj.integer.add(a, b, scale=2 * float(step)).codes,
        "layer_norm": lambda: zj.integer.layer_norm(a, scale=step).codes,
        "softmax": lambda: zj.integer.softmax(a).codes,
    }[kind]
    expected = formula(np.float64)
    return Contest(
        lambda: ours,
        [Peer("NumPy", lambda: lambda: formula(np.float32))]
        + [Peer("ORT", onnxruntime, read=peers.first)] * (kind == "add"),
        expected,
        0.6 / abs(expected).max(),
        nbytes=a_codes.nbytes * (2 + (kind == "add")),
    )
