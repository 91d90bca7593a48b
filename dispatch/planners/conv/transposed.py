"""A transposed convolution as a few plain ones, none of which multiplies the zeros between its input's pixels.

Along an axis, tap `k` of input `i` lands on output `i * stride + k * dilation - before`. Taps that are a `period` apart
land on the same outputs, every `stride`-th one, and so make a plain filter. Neighbouring such filters that read the
same inputs are joined, as further output channels.
"""

from __future__ import annotations

import math
from itertools import groupby, product
from typing import NamedTuple

from ....kernels.simd import ceil_div
from ...program.operands import Operand, replace
from .windows import Axis, Convolution


class Comb(NamedTuple):
    """Some filters along an axis. Filter `m` has the taps `first + m + period * j`, from the last `j` to the first."""

    first: int
    filters: int
    period: int
    taps: int


class Run(NamedTuple):
    comb: Comb
    axis: Axis  # of the plain convolution
    start: int  # output `q` of filter `m` is the whole's `start + m * dilation + q * stride`


class Part(NamedTuple):
    conv: Convolution
    down: Run
    across: Run


def _runs(axis: Axis, joined: bool) -> list[Run]:
    shared = math.gcd(axis.stride, axis.dilation)
    period, dilation, runs = axis.stride // shared, axis.dilation // shared, []

    def reach(first: int) -> tuple[int, ...]:
        """A filter's taps, and the range of inputs under its first one."""
        low, high = (ceil_div(end + axis.before - first * axis.dilation, axis.stride) for end in (0, axis.out))
        return ceil_div(axis.taps - first, period), low, high, 0 if joined else first

    for (taps, low, high, _), members in groupby(range(min(period, axis.taps)), reach):
        first, *others = members
        own = Axis(axis.size, high - low, taps, 1, dilation, (taps - 1) * dilation - low, high - axis.size)
        start = low * axis.stride + first * axis.dilation - axis.before
        if own.out:
            runs.append(Run(Comb(first, 1 + len(others), period, taps), own, start))
    return runs


def parts(whole: Convolution) -> list[Part]:
    """`whole` has the transposed convolution's own sizes, stride and padding. Joining would scatter its groups."""
    return [
        Part(whole._replace(down=d.axis, across=a.axis, outputs=whole.outputs * d.comb.filters * a.comb.filters), d, a)
        for d, a in product(*(_runs(axis, whole.groups == 1) for axis in (whole.down, whole.across)))
    ]


def leaves_gaps(whole: Convolution) -> bool:
    """Whether there may be outputs that are in no part, since no tap lands on them."""
    return any(
        axis.taps < axis.stride or math.gcd(axis.stride, axis.dilation) > 1 for axis in (whole.down, whole.across)
    )


def filter_view(
    shape: tuple[int, ...], strides: tuple[int, ...], groups: int, down: Comb, across: Comb
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Offset, shape and strides of a part's [taps, taps, C / groups, groups, filters, filters, C_out / groups]."""
    (line, tap, channel, column), inputs = strides, shape[2] // groups
    offset = sum((c.first + c.period * (c.taps - 1)) * step for c, step in ((down, line), (across, tap)))
    sizes = down.taps, across.taps, inputs, groups, down.filters, across.filters, shape[3]
    return offset, sizes, (-down.period * line, -across.period * tap, channel, inputs * channel, line, tap, column)


def outputs_of(whole: Convolution, part: Part, array: Operand) -> list[Operand]:
    """For each of a part's filters, its pixels in an array of the whole result's shape."""
    image, line, pixel, channel = array.strides
    shape = whole.batch, part.conv.down.out, part.conv.across.out, whole.channels
    strides = image, line * whole.down.stride, pixel * whole.across.stride, channel
    ys, xs = (
        [run.start + m * axis.dilation for m in range(run.comb.filters)]
        for run, axis in ((part.down, whole.down), (part.across, whole.across))
    )
    return [
        replace(array, shape=shape, strides=strides, offset=array.offset + y * line + x * pixel) for y in ys for x in xs
    ]
