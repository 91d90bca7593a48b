"""Checking the arguments that place a window on an image, and the shapes of an image and its filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _checks
from .._tensors.filters import OIHW_HINT, check_filter, check_filter_1d, check_transposed_filter
from ..dispatch.planners.conv.windows import Axis, Convolution
from ..kernels.simd import ceil_div

_LARGEST = 2**31 - 1  # keeps every position, times a stride in bytes, within 64 bits
_PADDINGS = 'an integer, (h, w), ((top, bottom), (left, right)), "valid" or "same"'


def _two(value: Any, name: str, forms: str) -> Sequence[Any]:
    if _checks.is_sequence(value) and len(value) != 2:
        raise ValueError(f"{name} must be {forms}, got {value!r}")
    return value if _checks.is_sequence(value) else (value, value)


def pair(value: Any, name: str, least: int = 1, forms: str = "an integer or (h, w)") -> list[int]:
    numbers = [_checks.integer(item, name, least) for item in _two(value, name, forms)]
    if max(numbers) > _LARGEST:
        raise ValueError(f"{name} must be at most {_LARGEST}, got {value!r}")
    return numbers


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """[N, H, W, C]"""
    if len(shape) not in (3, 4):
        raise ValueError(f"x has shape {shape}; it must be [N, H, W, C] or [H, W, C]")
    return (1, *shape)[-4:]


def _pads(padding: Any, same: Sequence[int]) -> list[list[int]]:
    """Before and after each axis. `same` is how much of both "same" stands for."""
    if not isinstance(padding, str):
        return [pair(item, "padding", 0, _PADDINGS) for item in _two(padding, "padding", _PADDINGS)]
    if padding not in ("same", "valid"):
        raise ValueError(f"padding must be {_PADDINGS}, got {padding!r}")
    return [[total // 2, total - total // 2] if padding == "same" and total > 0 else [0, 0] for total in same]


def axes(
    shape: Sequence[int],
    taps: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    what: str,
    hint: str = "",
    ceil_mode: bool = False,
) -> list[Axis]:
    """The two axes of a window on [N, H, W, C]. `what` names the window in errors."""
    sizes, strides, dilations = shape[1:3], pair(stride, "stride"), pair(dilation, "dilation")
    reaches = [(n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)]
    pads = _pads(padding, [(ceil_div(n, s) - 1) * s + r - n for n, s, r in zip(sizes, strides, reaches, strict=True)])
    padded, found = [size + sum(pad) for size, pad in zip(sizes, pads, strict=True)], []
    for i, size in enumerate(sizes):
        out = (padded[i] - reaches[i] + (strides[i] - 1) * ceil_mode) // strides[i] + 1
        if ceil_mode and (out - 1) * strides[i] >= size + pads[i][0]:  # a window may not start past the image
            out -= 1
        if out < 1 and size:
            dilated = f", {reaches[0]}x{reaches[1]} with its dilation," if max(dilations) > 1 else ""
            raise ValueError(
                f"{what} of {taps[0]}x{taps[1]}{dilated} is larger than the padded image, "
                f"which is {padded[0]}x{padded[1]}{hint}"
            )
        found.append(Axis(size, max(out, 0), taps[i], strides[i], dilations[i], *pads[i]))
    return found


def _transposes(x: tuple[int, ...], weight: tuple[int, ...], groups: int) -> str:
    """The transposes that would make the channels agree."""
    order = "0, 2, 3, 1" if len(x) == 4 else "1, 2, 0"
    nchw = f"; if x is {'NCHW'[-len(x) :]}, pass x.transpose({order})"
    hwio, oihw = (weight[axis] * groups for axis in (2, 1))
    oihw = oihw if weight[0] % groups == 0 else -1
    x_turned = x[-3] == hwio != x[-1] or x[-3] == oihw != x[-1]
    return nchw * x_turned + OIHW_HINT * (x[-1] == oihw or x[-3] == oihw != hwio)


def convolution(
    x: tuple[int, ...], weight: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: int
) -> Convolution:
    shape = image_shape(x)
    channels, hint = shape[3], _transposes(x, weight, groups) if len(weight) == 4 else ""
    if channels % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {channels} channels of x {x}{hint}")
    if len(weight) == 4 and weight[2] == channels == groups:  # [KH, KW, C, multiplier]
        weight = (*weight[:2], 1, channels * weight[3])
    if len(weight) == 4 and weight[2] * groups != channels:
        raise ValueError(
            f"x has shape {x}, so with groups={groups} weight must be [KH, KW, {channels // groups}, C_out], "
            f"but it has shape {weight}{hint}"
        )
    check_filter(weight, groups, hint)
    if weight[3] % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {weight[3]} output channels of weight{hint}")
    down, across = axes(shape, weight[:2], stride, padding, dilation, "weight's filter", hint)
    return Convolution(shape[0], down, across, groups, weight[2], weight[3] // groups)


def _one(value: Any, name: str) -> int:
    """An integer, which PyTorch keeps in a tuple."""
    return _checks.integer(value[0] if _checks.is_sequence(value) and len(value) == 1 else value, name, 1)


def convolution_1d(
    x: tuple[int, ...], weight: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: int
) -> Convolution:
    """That of images one pixel high."""
    if len(x) not in (2, 3):
        raise ValueError(f"x has shape {x}; it must be [N, L, C] or [L, C]")
    (batch, length, channels), forms = (1, *x)[-3:], 'an integer, (left, right), "valid" or "same"'
    hint = "; from PyTorch's layouts, pass x.swapaxes(-1, -2) and weight.T"
    if channels % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {channels} channels of x {x}{hint}")
    if len(weight) == 3 and weight[1] * groups != channels and not weight[1] == channels == groups:
        raise ValueError(
            f"x has shape {x}, so with groups={groups} weight must be [K, {channels // groups}, C_out], "
            f"but it has shape {weight}{hint}"
        )
    check_filter_1d(weight, groups)
    if not isinstance(padding, str):
        lone = _checks.is_sequence(padding) and len(padding) == 1
        padding = 0, pair(padding[0] if lone else padding, "padding", 0, forms)
    elif padding not in ("same", "valid"):
        raise ValueError(f"padding must be {forms}, got {padding!r}")
    stride, dilation = (1, _one(stride, "stride")), (1, _one(dilation, "dilation"))
    return convolution((batch, 1, length, channels), (1, *weight), stride, padding, dilation, groups)


def transposed(
    x: tuple[int, ...],
    weight: tuple[int, ...],
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
) -> Convolution:
    """Of a transposed convolution, whose padding is cut from the result."""
    batch, *sizes, channels = image_shape(x)
    if len(weight) == 4 and weight[2] != channels:
        raise ValueError(
            f"x has shape {x}, so weight must be [KH, KW, {channels}, C_out / groups], but it has shape {weight}; "
            "from PyTorch's layouts, pass x.transpose(0, 2, 3, 1) and weight.transpose(2, 3, 0, 1)"
        )
    check_transposed_filter(weight, groups)
    strides, dilations, extras = (
        pair(stride, "stride"),
        pair(dilation, "dilation"),
        pair(output_padding, "output_padding", 0),
    )
    reaches, found = [(n - 1) * d + 1 for n, d in zip(weight[:2], dilations, strict=True)], []
    pads, same = (
        _pads(padding, [r - s for r, s in zip(reaches, strides, strict=True)]),
        isinstance(padding, str) and padding == "same",
    )
    for i, size in enumerate(sizes):
        if extras[i] >= max(strides[i], dilations[i]):
            raise ValueError(f"output_padding is {output_padding!r}; it must be less than the stride or the dilation")
        whole = (size - 1) * strides[i] + reaches[i] + extras[i]
        out = size * strides[i] + extras[i] if same else whole - sum(pads[i])
        if out < 1 and size:
            raise ValueError(f"padding is {padding!r}, which leaves none of the {whole} outputs along an axis")
        found.append(Axis(size, out if size else 0, weight[i], strides[i], dilations[i], *pads[i]))
    return Convolution(batch, found[0], found[1], groups, channels // groups, weight[3])
