"""A plain, quantized or packed argument as a plan sees it."""

from __future__ import annotations

from dataclasses import dataclass

from ...kernels import simd
from ...kernels.quant.codes import SMALL_INTEGERS
from ..program.operands import Operand
from .gemm.packs import Weight
from .quantization import Quantized


def implied_type(dtype: str) -> str:
    """The result type that a first operand of this type implies."""
    return dtype if dtype in simd.FLOATS else "float32" if simd.is_float(dtype) else "float64"


@dataclass
class Tensor:
    """Its shape and type are those that the caller knows. Its data are in one of the last three fields."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    quantized: bool = False
    plain: Operand | None = None
    codes: Quantized | None = None  # a QuantizedArray as it is stored
    pack: Weight | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype in simd.FLOATS and not self.quantized

    @property
    def is_small_integer(self) -> bool:
        return self.dtype in SMALL_INTEGERS and not self.quantized

    @property
    def float_type(self) -> str:
        """The result type that it implies as a first operand."""
        return "float32" if self.quantized else implied_type(self.dtype)

    def weight(self, op: str) -> Weight:
        """As the right side of a product: [..., K, N] for "matmul", else [..., N, K]."""
        if self.pack:
            return self.pack
        axes = list(range(len(self.shape)))
        if op == "matmul":
            axes[-2:] = reversed(axes[-2:])
        if self.codes:
            codes = self.codes.transpose(*axes)
            return Weight(codes.codes, quantized=codes)
        assert self.plain
        plain = self.plain.transpose(*axes)
        return Weight(plain.view((*(plain.shape[:-1] or (1,)), 1, plain.shape[-1])))
