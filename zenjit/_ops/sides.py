"""The checks and result types that all products share."""

from __future__ import annotations

from typing import Any

from .. import _chains, _checks
from ..dispatch.planners.gemm.sides import exact_sums
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOATS


def quantizes_input(quantize_input: Any, x: Tensor, weight: Tensor) -> bool:
    """The argument, checked against the sides."""
    dynamic = _checks.flag(quantize_input, "quantize_input")
    if dynamic and not x.is_float:
        kind = f"quantized {x.dtype}" if x.quantized else x.dtype
        raise TypeError(f"quantize_input needs a float {x.name}, got {kind}")
    if dynamic and not weight.quantized:
        raise TypeError(
            f"quantize_input needs a quantized {weight.name}, got plain {weight.dtype}; see zenjit.quantize"
        )
    return dynamic


def product_result(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    shape: tuple[int, ...],
    biased: bool,
    steps: _chains.Steps,
    dtype: Any,
    default: str,
) -> tuple[Operand, str]:
    """`_chains.result` for a product. `default` is the result's type unless both sides are small integers."""
    exact = x.is_small_integer and weight.is_small_integer
    if not exact or biased or steps:
        return _chains.result(plan, shape, steps, dtype, "float32" if exact else default)
    default = "int64" if "16" in x.dtype + weight.dtype else "int32"
    out = plan.result(shape, _checks.result_type(plan, dtype, default, ("int32", "int64", *FLOATS)))
    if out.dtype == "int32" and exact_sums(x, weight) != "int32":
        raise ValueError(
            f"a sum of {x.shape[-1]} products of {x.dtype} and {weight.dtype} could overflow int32; pass dtype='int64'"
        )
    return out, _checks.compute_type(out.dtype) if out.dtype in FLOATS else out.dtype
