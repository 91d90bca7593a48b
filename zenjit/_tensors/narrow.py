"""Quantized arrays that are stored more narrowly than any NumPy type: GGUF's blocks, and codes of five or six bits.

Packing, lookups and `dequantize` read them as they are. All else gets the same values in plain codes and parameters.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from .._call import Operator, call
from ..dispatch.planners import gguf_rows, quantization
from ..dispatch.planners.quantization import Layout, Quantized
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.formats.gguf import KINDS
from ..kernels.quant.codes import NARROW_CODES, storage_type
from .stored import Stored

Q = TypeVar("Q", bound=Stored)
_ONE = np.ones((), np.float32)


def _plain(layout: Layout) -> Layout:
    return layout._replace(code=NARROW_CODES[layout.code])


def _unscaled(layout: Layout, codes: Operand, one: Operand) -> Quantized:
    """The array whose values are its codes."""
    whole = layout._replace(block=tuple(max(n, 1) for n in layout.shape))
    return Quantized(whole, codes, one.view((1,) * len(layout.shape)))


def _plan_parts(plan: Plan, layout: Layout, blocks: Operand) -> None:
    kind, plain = KINDS[layout.code], _plain(layout)
    grid, dtype = (
        (*layout.shape[:-1], layout.shape[-1] // kind.group),
        "float32" if kind.multipliers else kind.scale_type,
    )
    codes, scale = plan.result(plain.stored_shape, storage_type(plain.code)), plan.result(grid, dtype)
    offset = None if kind.offset_at is None else plan.result(grid, dtype)
    gguf_rows.take_apart(plan, layout.code, blocks, codes, scale, offset)


def _plan_widen(plan: Plan, layout: Layout, codes: Operand, one: Operand) -> None:
    quantization.dequantize(plan, _unscaled(layout, codes, one), plan.result(layout.shape, NARROW_CODES[layout.code]))


def _plan_narrow(plan: Plan, layout: Layout, codes: Operand, one: Operand) -> None:
    quantization.quantize(plan, codes, _unscaled(layout, plan.result(layout.stored_shape, "uint8"), one), None)


_PARTS, _WIDEN = Operator("widen", "q", _plan_parts), Operator("widen", "q", _plan_widen)
_NARROW = Operator("narrow", "q", _plan_narrow)


def widened(q: Q) -> Q:
    """The same values in plain codes: a new array, or `q` if it has those."""
    layout, (stored, *parameters) = q._layout, q._arrays
    if layout.code not in NARROW_CODES:
        return q
    if layout.code not in KINDS:
        return q._wrap(_plain(layout), (call(_WIDEN, (layout,), None, stored, _ONE), *parameters))
    axes = list(range(q.ndim))
    axes[layout.axis], axes[-1] = axes[-1], axes[layout.axis]
    parts = call(_PARTS, (layout.transpose(*axes),), None, stored.transpose(axes))
    codes, scale, *offset = (part.transpose(axes) for part in parts)
    return q._wrap(_plain(layout), (codes, scale, None, offset[0] if offset else None, None))


def narrowed(q: Q, code: str) -> Q:
    """The inverse of `widened`, for five or six bits."""
    layout, (codes, *parameters) = q._layout._replace(code=code, axis=q.ndim - 1), q._arrays
    return q._wrap(layout, (call(_NARROW, (layout,), None, codes, _ONE), *parameters))


def gguf_parts(kind: str, shape: tuple[int, ...], blocks: np.ndarray) -> tuple[Layout, tuple[Any, ...]]:
    """The layout and the arrays of a tensor with these bytes, unchecked."""
    layout = Layout(kind, shape, (1,) * (len(shape) - 1) + (KINDS[kind].group,), len(shape) - 1)
    return layout, (blocks.reshape(layout.stored_shape), None, None, None, None)


def check_scales(kind: str, blocks: np.ndarray, name: str) -> None:
    """Refuse blocks whose scales or offsets are not finite. Their last axis is contiguous."""
    form = KINDS[kind]
    blocks = blocks.reshape(-1, form.nbytes)
    if form.scale_type == "bfloat16":
        if blocks[:, form.scale_at].max(initial=0) == 255:
            raise ValueError(f"{name} holds the exponent 255, which stands for NaN; it must be 0 to 254")
        return
    for at in [form.scale_at] if form.offset_at is None else [form.scale_at, form.offset_at]:
        high = blocks[:, at + 1]
        if high.max(initial=0) >= 0xFC or high.view(np.int8).max(initial=0) >= 0x7C:  # all of the exponent's bits
            raise ValueError(f"each scale in {name} must be finite in float16, got an infinity or NaN")
