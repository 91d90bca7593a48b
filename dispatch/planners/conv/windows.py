"""The geometry of a sliding window, and the steps that convolutions and pools share."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....kernels.conv import inputs
from ....kernels.conv.images import ImageAxis, Images
from ....kernels.simd import ceil_div
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise, quantization
from ..quantization import Layout, Quantized

_TASK_ELEMENTS = 1 << 14  # about 3 us of copying: long enough to hide the cost of taking a task
_TASKS_PER_THREAD = 8  # lets the others make up for a thread that is late


class Axis(NamedTuple):
    """One spatial axis. Unlike the `ImageAxis` that kernels get, it compares by value, so it can key a plan."""

    size: int
    out: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


class Convolution(NamedTuple):
    batch: int
    down: Axis
    across: Axis
    groups: int
    inputs: int  # channels of one group
    outputs: int

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def pixels(self) -> int:
        """Of the result."""
        return self.batch * self.down.out * self.across.out

    @property
    def channels(self) -> int:
        """Of the result."""
        return self.groups * self.outputs

    @property
    def filter_shape(self) -> tuple[int, int, int, int]:
        return self.down.taps, self.across.taps, self.inputs, self.channels

    @property
    def products(self) -> int:
        return self.pixels * self.channels * self.taps * self.inputs


def images(x: Operand, down: Axis, across: Axis, zeros: Operand | None = None) -> Images:
    """The first axes of `x` are [N, H, W]."""
    axes = ImageAxis(**down._asdict(), spacing=x.strides[1]), ImageAxis(**across._asdict(), spacing=x.strides[2])
    return Images(x, x.shape[0], x.strides[0], zeros, *axes)


def lines_per_task(lines: int, threads: int) -> int:
    return ceil_div(lines, threads * _TASKS_PER_THREAD if threads > 1 else 1)


def _pad(plan: Plan, x: Operand, out: Operand, before: int) -> None:
    """From [N, H, W, C] to the same with longer lines."""
    lines, (width, channels) = x.shape[0] * x.shape[1], x.shape[2:]
    height = ceil_div(_TASK_ELEMENTS, out.shape[2] * channels)
    task = inputs.pad.bind(
        x=x.rows(2),
        pixels=inputs.Pixels(width, x.step(2), channels, x.step(3) if channels > 1 else 1),
        out=out,
        lines=lines,
        height=height,
        before=before * channels,
        after=(out.shape[2] - before - width) * channels,
    )
    plan.phase(task, ceil_div(lines, height), plan.threads_for(out.size / 5))


def zeros(plan: Plan, nbytes: int) -> Operand:
    """This many zero bytes, which read as a pixel of real zeros in every form that an input takes."""
    out = plan.temporary((1, 1, nbytes // 4 + 1, 1), "float32")
    _pad(plan, out.sliced(2, 0, 0), out, 0)
    return out


def padded_lines(plan: Plan, x: Operand, axis: Axis, dtype: str) -> Operand:
    """[N, H, W, C] in this type with contiguous lines, and with the padding of its W axis written out."""
    if x.dtype == dtype and x.is_contiguous(2) and not axis.before and not axis.after:
        return x
    batch, height, width, channels = x.shape
    out = plan.temporary((batch, height, axis.before + width + axis.after, channels), dtype)
    _pad(plan, x, out, axis.before)
    return out


def quantized_by_image(plan: Plan, x: Operand) -> Quantized:
    """Symmetric int8 codes of [N, H, W, C], with one scale to an image."""
    x = elementwise.contiguous(plan, x, 0)
    batch, size = x.shape[0], math.prod(x.shape[1:])
    threads = plan.threads_for(x.size / 10)
    parts = max(1, min(ceil_div(threads * _TASKS_PER_THREAD, batch), size // _TASK_ELEMENTS))
    largest, scale = plan.temporary((batch, parts), "float32"), plan.temporary((batch, 1, 1, 1), "float32")
    measure = inputs.largest_magnitudes.bind
    plan.phase(measure(x=x, out=largest, size=size, parts=parts, as_scale=False), largest.size, threads)
    plan.phase(measure(x=largest, out=scale, size=parts, parts=1, as_scale=True), batch, 1)
    layout = Layout("int8", x.shape, (1, *(max(n, 1) for n in x.shape[1:])), 3)
    q = Quantized(layout, plan.temporary(x.shape, "int8"), scale)
    quantization.quantize(plan, x, q, None)
    return q
