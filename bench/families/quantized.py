"""Products with a quantized weight. Shapes are M x K x N; `g32` is the group size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.shapes import WEIGHTS

TARGETS = {"w4a8": 1.4, "w4only": 1.4, "w8a8": 1.05}  # each M is a class of its own
FAST = {1: Bar("w4fast-m1", 2.5), 512: Bar("w4fast-m512", 1.6)}  # w4only's cases with precision="fast"
W4A8_BANDWIDTH = Bar("w4a8-bandwidth", 0.9, "share")
# 85% of the inner loop's limit. That loop also scales each group's sums, so it has 78% of the step's peak on AVX2.
W4A8_PEAK = Bar("w4a8-peak", 0.66, "share")

ODD = (1152, 1008)  # whole groups and the 16 columns that PyTorch's int4 needs, but no round number of tiles
SPREAD = {
    1: [(4096, 4096), (768, 3072), ODD],
    16: [(4096, 6144), (768, 768), ODD],
    512: [(4096, 4096), (768, 3072), ODD],
}


def cases(full: bool) -> Iterator[Case]:
    for kind, dtype in [("w4a8", "float32"), ("w4only", "float32"), ("w4only", "bfloat16"), ("w8a8", "float32")]:
        for m, spread in SPREAD.items():
            weights = [(shape, False) for shape in ([*WEIGHTS, ODD] if full else spread)]
            weights += [(shape, True) for shape in (WEIGHTS if full else [(14336, 4096), (576, 49152)]) if m == 1]
            for index, ((k, n), from_memory) in enumerate(weights):
                groups = [group for group in (128, 32) if k % group == 0]
                if kind == "w4only" and not full:  # the two types share out the group sizes
                    groups = [groups[(index + (dtype == "bfloat16")) % len(groups)]]
                bars = (Bar(f"{kind}-m{m}", TARGETS[kind]),) + (W4A8_BANDWIDTH,) * (kind == "w4a8" and from_memory)
                bars += (W4A8_PEAK,) * (kind == "w4a8" and m >= 128)
                for variant in [""] if kind == "w8a8" else [f"g{group}" for group in groups]:
                    yield Case(bars, dtype, (m, k, n), product, variant, from_memory)
                    if (kind, dtype) == ("w4only", "float32") and m in FAST:
                        yield Case((FAST[m],), dtype, (m, k, n), product, variant, from_memory)


@dataclass
class Operands:
    x: np.ndarray
    codes: np.ndarray  # [N, K], as int8
    scale: np.ndarray  # [N, groups]
    group: int

    def weight(self, dtype: type, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.codes[rows] * self.scale[rows].astype(dtype).repeat(self.group, axis=1)

    @cached_property
    def nibbles(self) -> np.ndarray:
        unsigned = (self.codes + 8).view(np.uint8)
        return (unsigned[:, ::2] | unsigned[:, 1::2] << 4).reshape(*self.scale.shape, -1)

    def matmul_nbits(self, accuracy_level: int) -> Call:
        (n, k), x = self.codes.shape, self.x.astype(np.float32)
        attributes = {"K": k, "N": n, "bits": 4, "block_size": self.group, "accuracy_level": accuracy_level}
        return peers.onnx_call("MatMulNBits", [x], [self.nibbles, self.scale], ("y",), "com.microsoft", **attributes)

    def pytorch_int4(self) -> Call:
        aten = peers.torch().ops.aten
        op, x, group = aten._weight_int4pack_mm_for_cpu.default, peers.tensor(self.x, "bfloat16"), self.group
        weight = aten._convert_weight_to_int4pack_for_cpu(peers.tensor(self.codes + 8, "int32"), 1)
        scale_and_offset = peers.tensor(np.stack([self.scale.T, np.zeros_like(self.scale.T)], -1), "bfloat16")
        scale_and_offset = scale_and_offset.contiguous()
        return lambda: op(x, weight, group, scale_and_offset)

    def zendnn_int4(self) -> Call:
        op, x = peers.zendnn().zentorch_woq_linear.default, peers.tensor(self.x, "bfloat16")
        weight = peers.zendnn().zentorch_woq_repack_weight(peers.tensor(self.codes)).t()
        scale = peers.tensor(self.scale.T).contiguous()
        return lambda: op(x, weight, scale, None)

    def zendnn_int8(self, prepacked: bool) -> Call:
        dtype = "bfloat16" if peers.cpu_has("avx512bf16") else "float32"  # or an illegal instruction ends the process
        op, x = peers.zendnn().zentorch_dynamic_qlinear.default, peers.tensor(self.x, dtype)
        weight, scale = peers.tensor(self.codes), peers.tensor(self.scale[:, 0])
        if prepacked:
            weight = peers.zendnn().zentorch_weight_prepack_for_dynamic_qlinear(weight)
        return lambda: op(x, weight, scale, is_weight_prepacked=prepacked)

    @cached_property
    def codes_k_by_n(self) -> np.ndarray:
        return np.ascontiguousarray(self.codes.T)

    def onnxruntime_int8(self) -> Call:
        weights = [self.codes_k_by_n, self.scale[:, 0]]
        return peers.onnx_call("DynamicQuantizeMatMul", [self.x], weights, domain="com.microsoft")

    def pytorch_int8(self) -> Call:
        torch, x, scale = peers.torch(), peers.tensor(self.x), peers.tensor(self.scale[:, 0], "float64")
        codes = torch._make_per_channel_quantized_tensor(peers.tensor(self.codes), scale, (scale * 0).long(), 0)
        op, weight = torch.ops.quantized.linear_dynamic.default, torch.ops.quantized.linear_prepack(codes, None)
        seven_bits = not peers.cpu_has("avx512vnni")  # what keeps its sums from saturating there
        return lambda: op(x, weight, seven_bits)

    def numpy(self) -> Call:
        x, weight = self.x.astype(np.float32), self.weight(np.float32).T
        return lambda: x @ weight

    def peers(self, kind: str) -> list[Peer]:
        return {
            "w4a8": [Peer("ORT", lambda: self.matmul_nbits(4), read=peers.first, dtype="int4 x int8")],
            "w4only": [
                Peer("ORT", lambda: self.matmul_nbits(0), "f32", read=peers.first, dtype="int4 x f32"),
                Peer("PyTorch", self.pytorch_int4, "bf16", dtype="int4 x bf16"),  # its float32 path is a scalar loop
                Peer("ZenDNN", self.zendnn_int4, "int4", needs="avx512bf16", dtype="int4 x bf16"),
            ],
            "w8a8": [
                Peer("ORT", self.onnxruntime_int8, read=peers.first, dtype="int8"),
                Peer("PyTorch", self.pytorch_int8, "FBGEMM", dtype="int8"),
                Peer("ZenDNN", lambda: self.zendnn_int8(False), "int8", needs="avx512vnni", dtype="int8"),
                Peer("ZenDNN", lambda: self.zendnn_int8(True), "int8, prepacked", needs="avx512vnni", dtype="int8"),
            ],
        }[kind] + [Peer("NumPy", self.numpy, "f32", fallback=True, dtype="f32")]


def product(case: Case) -> Contest:
    (m, k, n), kind = case.shape, case.bars[0].name.partition("-")[0]
    kind, precision = ("w4only", "fast") if kind == "w4fast" else (kind, None)
    bits, group = (8, k) if kind == "w8a8" else (4, int(case.variant[1:]))
    quantize_input = kind != "w4only"
    x, scale = data.normal((m, k), case.dtype, seed=1), data.scales((n, k // group), 0.01, seed=3)
    operands = Operands(x, data.codes((n, k), bits, seed=2), scale, group)
    codes = data.codes((n, k), bits, f"int{bits}", seed=2)

    def ours() -> Call:
        weight = zj.prepack(zj.QuantizedArray(codes, scale, block_size=(1, group)))
        return lambda: zj.linear(x, weight, precision=precision, quantize_input=quantize_input)

    rows, columns = data.spread(m, 16), data.spread(n, 256)
    weight_bytes = n * k * bits // 8 + scale.nbytes
    return Contest(
        ours,
        operands.peers(kind),
        data.wide(x[rows]) @ operands.weight(np.float64, columns).T,
        data.INT8_TOLERANCE if quantize_input else data.TOLERANCE["int16" if precision else case.dtype],
        np.ix_(rows, columns),
        flops=2 * m * k * n,
        peak=f"int{bits}" if quantize_input else case.dtype,
        nbytes=weight_bytes + x.nbytes + m * n * x.itemsize,
        copies=data.copies_beyond_cache(weight_bytes) if case.from_memory else 1,
    )
