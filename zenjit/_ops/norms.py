"""LayerNorm, RMSNorm, their fused forms, and BatchNorm."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .. import _chains, _checks, _lookalikes
from .._call import Operator, call, overlap
from .._keys import current_value
from .._tensors.arrays import abstract_among, as_array, as_destination, is_writable, note_write
from ..dispatch.planners import norms
from ..dispatch.program.operands import Operand, is_addressable
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOATS

_ndarray = np.ndarray


def _plan_rows(
    centered: bool,
    plan: Plan,
    eps: Any,
    axis: Any,
    dtype: Any,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None = None,
    residual: Operand | None = None,
) -> None:
    x = source = _checks.numbers(x, "x")
    axis, eps = _checks.axis_index(axis, x.ndim), _checks.real(eps, "eps", 0)
    weight, bias = (
        o and _checks.parameter(o, name, x.shape[axis:]) for o, name in ((weight, "weight"), (bias, "bias"))
    )
    if residual and centered:
        residual = _checks.numbers(residual, "residual").broadcast_to(x.shape, "residual")
    elif residual:
        source = _checked_accumulator(residual, x)
    out = plan.result(x.shape, _checks.result_type(plan, dtype, _checks.implied_type(x.dtype)), axis)
    plan.allow_in_place(x, residual)
    plan.dims = {"width": math.prod(x.shape[axis:])}
    compute = _checks.wider_compute_type(source, out)
    norms.row_norm(plan, x, residual, weight, bias, out, centered=centered, axis=axis, eps=eps, compute=compute)


def _checked_accumulator(residual: Operand, x: Operand) -> Operand:
    if residual.dtype not in FLOATS:
        raise TypeError(f"residual has dtype {residual.dtype}; to hold the sum it must be one of {', '.join(FLOATS)}")
    if residual.shape != x.shape:
        raise ValueError(f"residual has shape {residual.shape}; it must have the shape of x, {x.shape}")
    if not residual.writeable:
        raise ValueError("residual is read-only; it must be writable, since the sum is stored in it")
    return residual


def _plan_batch_norm(
    plan: Plan,
    eps: Any,
    axis: Any,
    steps: _chains.Steps,
    dtype: Any,
    x: Operand,
    mean: Operand,
    var: Operand,
    weight: Operand | None,
    bias: Operand | None,
    *operands: Operand,
) -> None:
    x = _checks.numbers(x, "x")
    axis, eps = _checks.axis_index(axis, x.ndim), _checks.real(eps, "eps", 0)
    channels = (x.shape[axis],)
    mean, var = _checks.parameter(mean, "mean", channels), _checks.parameter(var, "var", channels)
    weight, bias = (o and _checks.parameter(o, name, channels) for o, name in ((weight, "weight"), (bias, "bias")))
    out, _ = _chains.result(plan, x.shape, steps, dtype, _checks.implied_type(x.dtype))
    chain = _chains.chain(x.shape, steps, operands)
    plan.allow_in_place(x, *operands)
    norms.batch_norm(
        plan,
        x,
        mean,
        var,
        weight,
        bias,
        out,
        axis=axis,
        eps=eps,
        compute=_checks.wider_compute_type(x, out),
        chain=chain,
    )


_ROW_ARRAYS = "x weight bias residual"
_LAYER_NORM = Operator("layer_norm", _ROW_ARRAYS, partial(_plan_rows, True))
_RMS_NORM = Operator("rms_norm", _ROW_ARRAYS, partial(_plan_rows, False))
_ADD_RMS_NORM = Operator("fused_add_rms_norm", _ROW_ARRAYS, partial(_plan_rows, False), updates=(3,))
_LAYER_NORM_ADD = Operator("fused_layer_norm_add", _ROW_ARRAYS, partial(_plan_rows, True))
_BATCH_NORM = Operator("batch_norm", "x mean var weight bias post_ops", _plan_batch_norm)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    axis: int = -1,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with the mean and variance of the axes from `axis` on.

    `weight` and `bias` broadcast to those axes, and None leaves one out.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(weight) is not _ndarray or type(bias) is float:
        _lookalikes.norm_parameters(x, weight, bias)
    return call(_LAYER_NORM, (eps, axis, dtype), out, x, weight, bias)


def rms_norm(
    x: Any, weight: Any = None, *, eps: float = 1e-5, axis: int = -1, dtype: Any = None, out: Any = None
) -> np.ndarray:
    """`x / sqrt(mean(x * x) + eps) * weight`, with the mean of the axes from `axis` on.

    `weight` broadcasts to those axes, and None leaves it out.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(weight) is not _ndarray:
        _lookalikes.norm_parameters(x, weight)
    return call(_RMS_NORM, (eps, axis, dtype), out, x, weight)


def fused_layer_norm_add(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    axis: int = -1,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`layer_norm(x, weight, bias, eps=eps, axis=axis) + residual`, rounded once. `residual` broadcasts to `x`.

    For the shared keywords, see `help(zenjit)`.
    """
    if residual is None:
        raise TypeError("residual must be an array, got None")
    if type(weight) is not _ndarray or type(bias) is float:
        _lookalikes.norm_parameters(x, weight, bias)
    return call(_LAYER_NORM_ADD, (eps, axis, dtype), out, x, weight, bias, residual)


def fused_add_rms_norm(
    x: Any, residual: Any, weight: Any = None, *, eps: float = 1e-5, axis: int = -1, dtype: Any = None, out: Any = None
) -> np.ndarray:
    """Store `x + residual` in `residual`, and return the bits of `rms_norm(residual, weight, eps=eps, axis=axis)`.

    `residual` is a writable float array or tensor of the shape of `x`. `out` may not overlap it.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(residual) is not _ndarray and not abstract_among([residual]):
        result = fused_add_rms_norm(
            x, as_destination(residual, "residual"), weight, eps=eps, axis=axis, dtype=dtype, out=out
        )
        note_write(residual)
        return result
    if type(weight) is not _ndarray:
        _lookalikes.norm_parameters(x, weight)
    if out is not None and overlap(as_destination(out, "out"), residual):
        raise ValueError("out overlaps residual; they must be separate, since each gets its own result")
    x = _apart(x, "x", residual)
    if weight is not None:
        weight = _apart(weight, "weight", residual)
    if (type(residual) is _ndarray and residual.flags.c_contiguous and residual.dtype.isnative) or _is_updatable(
        residual, axis
    ):
        return call(_ADD_RMS_NORM, (eps, axis, dtype), out, x, weight, None, residual)
    stand_in = residual.astype(residual.dtype.newbyteorder("="), order="C")
    if not is_writable(residual):
        stand_in.flags.writeable = False
    result = call(_ADD_RMS_NORM, (eps, axis, dtype), out, x, weight, None, stand_in)
    residual[...] = stand_in
    return result


def _apart(value: Any, name: str, written: np.ndarray) -> np.ndarray:
    """The input, copied if it shares memory with an array that the kernel writes."""
    if type(value) is not _ndarray:
        value = as_array(value, name)
    if type(value) is type(written) is _ndarray and value.base is written.base is None and value is not written:
        return value  # each owns its memory
    return value.copy() if overlap(value, written) else value


def _is_updatable(residual: np.ndarray, axis: Any) -> bool:
    """Whether the kernel can store into it where it lies."""
    axis = _checks.axis_index(current_value(axis), residual.ndim)
    return (
        is_addressable(residual)
        and residual.dtype.itemsize in (2, 4, 8)
        and _has_separate_rows(residual.shape, residual.strides, residual.itemsize, axis, is_writable(residual))
    )


@lru_cache(maxsize=256)
def _has_separate_rows(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, axis: int, writable: bool
) -> bool:
    if writable and any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise ValueError(f"residual has strides {strides}, so its elements share memory; each must hold its own sum")
    layout = Operand(0, f"int{8 * itemsize}", shape, strides)
    return layout.is_contiguous(axis) and layout.has_distinct_elements()


def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    axis: int = -1,
    post_ops: Any = (),
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`post_ops((x - mean) / sqrt(var + eps) * weight + bias)`.

    `mean`, `var`, `weight` and `bias` have a value for each channel. `axis` is the channels': -1 for NHWC, 1 for NCHW.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(x) is not _ndarray:
        _lookalikes.channel_axis(x, axis)
    steps, arrays = _chains.resolve(post_ops)
    return call(_BATCH_NORM, (eps, axis, steps, dtype), out, x, mean, var, weight, bias, *arrays)
