"""Quantizing floats to codes, and back."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from .._keys import remembered
from .._tensors import granularity
from .._tensors.arguments import stored_arguments
from .._tensors.arrays import as_array
from .._tensors.quantized import QuantizedArray
from .._tensors.values import refuse
from ..dispatch.planners import quantization
from ..dispatch.planners.quantization import Layout, Quantized
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.quant.codes import NARROW_CODES, limits, storage_type
from ..kernels.quant.ranges import Rule
from ..kernels.simd import ELEMENTS, is_float

_wrap = QuantizedArray._wrap


@dataclass(frozen=True, eq=False)
class _Recipe:
    """The checked arguments of a dynamic quantization. Plans are keyed by its identity, which equal ones share."""

    layout: Layout
    grid: tuple[int, ...]
    rule: Rule


_shared = functools.lru_cache(maxsize=4096)(_Recipe)


def _code(dtype: Any, bits: Any) -> str:
    code = granularity.code_type(dtype)
    if bits is None or _checks.integer(bits, "bits") == ELEMENTS[code].bits:
        return code
    if code not in ("int8", "uint8") or bits not in (5, 6):
        raise ValueError(f"bits is {bits} for {code}; it may be 5 or 6, for int8 or uint8 (for 4, use int4 or uint4)")
    return f"{code[:-1]}{int(bits)}"


@remembered("block_size")
def _recipe(
    shape: tuple[int, ...],
    dtype: Any,
    bits: Any,
    axis: Any,
    block_size: Any,
    symmetric: Any,
    include_zero: Any,
    scale_dtype: Any,
) -> _Recipe:
    code = _code(dtype, bits)
    signed, name = limits(code)[0] < 0, NARROW_CODES.get(code, code)
    symmetric = signed if symmetric is None else _checks.flag(symmetric, "symmetric")
    if symmetric and not signed:
        raise ValueError(f"symmetric is True, but {name} codes have no sign; use {name[1:]}, or leave symmetric out")
    if not symmetric and is_float(code):
        raise ValueError(f"symmetric is False, but {code} codes take no zero point; leave symmetric out")
    scale_type = granularity.type_among(scale_dtype, "scale_dtype", granularity.SCALE_TYPES)
    block, grid = granularity.blocks(shape, axis, block_size)
    rule = Rule(code, symmetric, _checks.flag(include_zero, "include_zero") and not symmetric, scale_type)
    return _shared(Layout(code, shape, block, len(shape) - 1), grid, rule)


def _describe(plan: Plan, main: quantization.Main | None) -> None:
    if main:
        plan.describe(main.kernel, main.why)


def _plan_dynamic(plan: Plan, recipe: _Recipe, encoding: bool, x: Operand) -> None:
    x, layout, rule = _checks.numbers(x, "x"), recipe.layout, recipe.rule
    codes = plan.result(layout.stored_shape, storage_type(layout.code)) if encoding else None
    scale = plan.result(recipe.grid, rule.scale)
    zero_point = None if rule.symmetric else plan.result(recipe.grid, "int32")
    _describe(plan, quantization.quantize(plan, x, Quantized(layout, codes, scale, zero_point), rule))


def _plan_static(plan: Plan, layout: Layout, x: Operand, scale: Operand, zero_point: Operand | None) -> None:
    x, codes = _checks.numbers(x, "x"), plan.result(layout.stored_shape, storage_type(layout.code))
    _describe(plan, quantization.quantize(plan, x, Quantized(layout, codes, scale, zero_point), None))


def _plan_dequantize(plan: Plan, layout: Layout, dtype: Any, *arrays: Any) -> None:
    out = plan.result(layout.shape, _checks.result_type(plan, dtype, "float32"))
    plan.shown = [(layout.shape, layout.code)]
    _describe(plan, quantization.dequantize(plan, Quantized(layout, *arrays), out))


_DYNAMIC = Operator("quantize", "x", _plan_dynamic)
_STATIC = Operator("quantize", "x scale zero_point", _plan_static)
_PARAMS = Operator("quant_params", "x", _plan_dynamic)
_DEQUANTIZE = Operator("dequantize", "q", _plan_dequantize)


def _of_nothing(recipe: _Recipe, scale: np.ndarray, zero_point: np.ndarray | None) -> None:
    """The blocks of an empty array count as blocks of zeros."""
    scale[...] = 1
    if zero_point is not None:
        zero_point[...] = limits(recipe.rule.code)[0]


@remembered("block_size", "scale", "zero_point")
def _given(
    shape: tuple[int, ...],
    dtype: Any,
    bits: Any,
    axis: Any,
    block_size: Any,
    symmetric: Any,
    include_zero: Any,
    scale_dtype: Any,
    scale: Any,
    zero_point: Any,
) -> tuple[Layout, np.ndarray, np.ndarray | None]:
    """The checked arguments of a static quantization."""
    code = _code(dtype, bits)
    if _checks.flag(include_zero, "include_zero"):
        raise ValueError("include_zero applies to a computed scale, but scale is given; leave one of them out")
    scale_type = granularity.type_among(scale_dtype, "scale_dtype", granularity.SCALE_TYPES)
    stored = granularity.floats(scale, "scale", scale_type)
    refuse(stored == 0, as_array(scale, "scale"), f"scale must not be zero in {scale_type}, got {{}}")
    if axis is None and block_size is None:
        block_size = granularity.implied_block_size(shape, stored.shape)
    block, grid = granularity.blocks(shape, axis, block_size)
    stored = granularity.scales(stored, shape, grid)
    zero_point = granularity.zero_points(zero_point, code, stored.shape)
    if symmetric is not None:
        symmetric = _checks.flag(symmetric, "symmetric")
        _recipe(shape, dtype, bits, None, None, symmetric, False, scale_type)  # refuses what the type lacks
        if symmetric and zero_point is not None:
            refuse(zero_point != 0, zero_point, "symmetric is True, but zero_point is not 0; leave one of them out")
        if not symmetric and zero_point is None:
            raise ValueError("symmetric is False and scale is given, so zero_point must be given too")
    return Layout(code, shape, block, len(shape) - 1), stored, zero_point


def quantize(
    x: Any,
    dtype: Any = "int8",
    *,
    axis: int | None = None,
    block_size: Any = None,
    symmetric: bool | None = None,
    include_zero: bool = False,
    scale: Any = None,
    zero_point: Any = None,
    scale_dtype: Any = "float32",
    bits: int | None = None,
) -> QuantizedArray:
    """The `QuantizedArray` whose codes are `clip(rint(x / scale) + zero_point)`.

    - `dtype`: of the codes: int8, uint8, int16, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
    - `block_size`: the shape that shares a scale, with -1 for a whole axis and 1 for missing leading axes.
    - `axis`: instead, each index of this axis has a scale. With neither, there is one scale, or those of the given
      `scale` as it broadcasts.
    - `symmetric`: the default for signed and float codes; it has no zero point. Otherwise the codes spread from a
      block's least finite value to its greatest.
    - `include_zero`: widen that range to hold 0.
    - `scale`, `zero_point`: use these, and measure nothing.
    - `scale_dtype`: float32, float16 or bfloat16, in which the scales are stored.
    - `bits`: with 5 or 6, int8 and uint8 codes have only that many, and are stored that wide.
    """
    if type(x) is not np.ndarray:
        x = as_array(x, "x")
    if scale is not None:
        arguments = x.shape, dtype, bits, axis, block_size, symmetric, include_zero, scale_dtype, scale, zero_point
        layout, scale, zero_point = _given(*arguments)
        return _wrap(layout, (call(_STATIC, (layout,), None, x, scale, zero_point), scale, zero_point, None, None))
    if zero_point is not None:
        raise ValueError("zero_point is given without scale; give both, or neither to have them computed")
    recipe = _recipe(x.shape, dtype, bits, axis, block_size, symmetric, include_zero, scale_dtype)
    arrays = call(_DYNAMIC, (recipe, True), None, x)
    arrays += (None, None, None) if len(arrays) == 2 else (None, None)
    if not x.size:
        _of_nothing(recipe, *arrays[1:3])
    return _wrap(recipe.layout, arrays)


def quant_params(
    x: Any,
    dtype: Any = "int8",
    *,
    axis: int | None = None,
    block_size: Any = None,
    symmetric: bool | None = None,
    include_zero: bool = False,
    scale_dtype: Any = "float32",
    bits: int | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The `(scale, zero_point)` that `quantize` would compute for `x`; the zero point is None if symmetric.

    The other parameters are those of `quantize`.
    """
    if type(x) is not np.ndarray:
        x = as_array(x, "x")
    recipe = _recipe(x.shape, dtype, bits, axis, block_size, symmetric, include_zero, scale_dtype)
    found = call(_PARAMS, (recipe, False), None, x)
    scale, zero_point = (found, None) if recipe.rule.symmetric else found
    if not x.size:
        _of_nothing(recipe, scale, zero_point)
    return scale, zero_point


def dequantize(q: QuantizedArray, dtype: Any = None, *, out: Any = None) -> np.ndarray:
    """The values `(codes - zero_point) * scale + offset` of the `QuantizedArray` `q`, by default as float32.

    For the shared keywords, see `help(zenjit)`.
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, got {type(q).__name__}")
    layout, arrays = stored_arguments(q)
    return call(_DEQUANTIZE, (layout, dtype), out, *arrays)
