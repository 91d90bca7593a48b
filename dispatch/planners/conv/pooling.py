"""Planning a pool."""

from __future__ import annotations

from ....kernels.conv import pooling as kernels
from ....kernels.simd import ceil_div, is_float
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from . import windows
from .windows import Axis

_NANOSECONDS_PER_TAP = 0.05  # for each channel
_FLOAT32_TAPS = 128  # along a side of a window; a longer float32 sum drifts by more than a millionth


def compute_type(kind: str, dtype: str, down: Axis, across: Axis) -> str:
    """For a result of this type."""
    wide_sum = kind == "mean" and (not is_float(dtype) or max(down.taps, across.taps) > _FLOAT32_TAPS)
    return "float64" if wide_sum or dtype == "float64" else "float32"


def pool(
    plan: Plan, kind: str, down: Axis, across: Axis, counting: bool, x: Operand, zero: Operand | None, out: Operand
) -> None:
    """Add the phase for [N, H, W, C]. With `zero`, `x` and `out` hold codes. `counting` includes padding in a mean."""
    x, compute = elementwise.contiguous(plan, x), compute_type(kind, out.dtype, down, across)
    images = windows.images(x, down, across)
    threads = plan.threads_for(out.size * images.taps * _NANOSECONDS_PER_TAP)
    height = windows.lines_per_task(images.lines, threads)
    task = kernels.pool.bind(
        images=images,
        out=out,
        zero=None if is_float(out.dtype) and kind == "mean" else zero,
        height=height,
        channels=x.shape[-1],
        counting_padding=counting,
        kind=kind,
        source=x.dtype,
        compute=compute,
    )
    plan.phase(task, ceil_div(images.lines, height), threads)
    plan.describe(task, "vectors run over the channels", (1, kernels.REGISTERS * plan.target.lanes(compute)))
