"""Dynamic quantization against the peers; casts and dequantization against a copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

QUANTIZE = Bar("dynamic-quantize", 1.5)
CAST = Bar("cast", 0.9, floor=0.75)  # "near the speed of a copy"


def cases(full: bool) -> Iterator[Case]:
    for dtype in FLOATS:
        for shape in [(16, 4096), (131, 1003), (2048, 4096)] + [(1, 4096), (128, 768), (512, 4096)] * full:
            yield Case((QUANTIZE,), dtype, shape, quantize, "tensor")
            yield Case((QUANTIZE,), dtype, shape, quantize, "row")
    for shape in [(1001, 1024)] + [(128, 768), (4096, 4096)] * full:
        for variant in ("to_bfloat16", "to_float16", "from_bfloat16", "from_int8", "from_int4"):
            yield Case((CAST,), "float32", shape, cast, variant)


def quantize(case: Case) -> Contest:
    """Per tensor to uint8 by ONNX's rule, or per row to symmetric int8. Each returns codes, scale and zero point."""
    x, per_row = data.normal(case.shape, case.dtype, seed=1), case.variant == "row"

    def ours() -> Call:
        if per_row:
            return lambda: zj.quantize(x, "int8", block_size=-1)
        return lambda: zj.quantize(x, "uint8", include_zero=True)

    def values(result: Any) -> np.ndarray:
        codes, scale, zero = (part.float().numpy() if hasattr(part, "numpy") else part for part in result)
        return (data.wide(codes) - zero) * scale

    def in_torch(dtype: str) -> list[Peer]:
        def pytorch() -> Call:
            torch, a = peers.torch(), peers.tensor(x, dtype)

            def by_row() -> tuple[Any, ...]:
                scale = a.abs().amax(-1, keepdim=True) / 127
                return (a / scale).round_().clamp_(-128, 127).to(torch.int8), scale, 0

            def by_tensor() -> tuple[Any, ...]:
                low, high = (bound.item() for bound in a.aminmax())
                scale = (max(high, 0) - min(low, 0)) / 255
                zero = round(-min(low, 0) / scale)
                return (a / scale).round_().add_(zero).clamp_(0, 255).to(torch.uint8), scale, zero

            return by_row if per_row else by_tensor

        return [Peer("PyTorch", pytorch, read=values)]

    def fbgemm() -> Call:
        torch, a = peers.torch(), peers.tensor(x, "float32")
        return lambda: torch.quantize_per_tensor_dynamic(a, torch.quint8, False)

    def onnxruntime() -> Call:
        return peers.onnx_call("DynamicQuantizeLinear", [x.astype(np.float32)], [], ("codes", "scale", "zero"))

    def numpy() -> Call:
        a = x.astype(np.float32)

        def by_row() -> tuple[Any, ...]:
            scale = np.abs(a).max(-1, keepdims=True) / 127
            return np.rint(a / scale).astype(np.int8), scale, 0

        def by_tensor() -> tuple[Any, ...]:
            low = min(a.min(), 0)
            scale = (max(a.max(), 0) - low) / 255
            zero = np.rint(-low / scale)
            return (np.rint(a / scale) + zero).clip(0, 255).astype(np.uint8), scale, zero

        return by_row if per_row else by_tensor

    fused = [Peer("ORT", onnxruntime, read=values), Peer("PyTorch", fbgemm, "FBGEMM", read=lambda q: q.dequantize())]
    rivals = peers.for_dtype(case.dtype, in_torch, fused * (not per_row) + [Peer("NumPy", numpy, read=values)])
    half_a_step = 1.01 / 254
    return Contest(ours, rivals, data.wide(x), half_a_step, nbytes=x.nbytes + x.size)


def cast(case: Case) -> Contest:
    """Between float32 and a narrower type. The yardstick is a copy of the float32 side."""
    direction, narrow = case.variant.split("_")
    floats = data.normal(case.shape, seed=1)
    if narrow.startswith("int"):
        bits, group = (8, case.shape[1]) if narrow == "int8" else (4, 32)
        codes = data.codes(case.shape, bits, narrow, seed=2)
        scale = data.scales((case.shape[0], case.shape[1] // group), 1, seed=3)
        expected = data.wide(codes) * scale.repeat(group, axis=1)

        def ours() -> Call:
            quantized = zj.QuantizedArray(codes, scale, block_size=(1, group))
            return lambda: zj.dequantize(quantized)
    else:
        bits, expected = 16, data.wide(floats.astype(narrow))

        def ours() -> Call:
            source, dtype = (floats, narrow) if direction == "to" else (floats.astype(narrow), "float32")
            return lambda: zj.cast(source, dtype)

    copy = Peer("NumPy", lambda: floats.copy, "copy", checked=False)
    return Contest(ours, [copy], expected, 0, nbytes=floats.size * (4 + bits / 8))
