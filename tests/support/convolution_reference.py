"""Plain float64 loops that convolutions and pools are checked against."""

import itertools

import numpy as np

import zenjit as zj
from tests.support import assert_near, f64

ULPS = 4.0  # roundings of the sum of the terms' sizes


def two(value):
    return tuple(value) if np.iterable(value) else (value, value)


def pads_of(padding, sizes, reaches, strides):
    if padding == "same":
        totals = [max((-(-n // s) - 1) * s + r - n, 0) for n, r, s in zip(sizes, reaches, strides, strict=True)]
        return [(total // 2, total - total // 2) for total in totals]
    return [two(side) for side in two(0 if padding == "valid" else padding)]


def convolve(x, weight, stride=1, padding=0, dilation=1, groups=1):
    x, weight, (sh, sw), (dh, dw) = f64(x), f64(weight), two(stride), two(dilation)
    if x.ndim == 3:
        return convolve(x[None], weight, stride, padding, dilation, groups)[0]
    kh, kw, inputs = *weight.shape[:2], x.shape[3] // groups
    outputs = weight.shape[3] if weight.shape[2] != inputs else weight.shape[3] // groups
    weight = weight.reshape(kh, kw, inputs, groups, outputs)
    reaches = (kh - 1) * dh + 1, (kw - 1) * dw + 1
    x = np.pad(x, [(0, 0), *pads_of(padding, x.shape[1:3], reaches, (sh, sw)), (0, 0)])
    oh, ow = (x.shape[1] - reaches[0]) // sh + 1, (x.shape[2] - reaches[1]) // sw + 1
    y = np.zeros((len(x), oh, ow, groups, outputs))
    for i, j in itertools.product(range(kh), range(kw)):
        pixels = x[:, i * dh :: sh, j * dw :: sw][:, :oh, :ow].reshape(len(x), oh, ow, groups, inputs)
        y += (pixels[..., None, :] @ weight[i, j].swapaxes(0, 1))[..., 0, :]
    return y.reshape(len(x), oh, ow, groups * outputs)


def check(x, weight, bias=None, *, values=None, after=lambda y: y, ulps=ULPS, **keywords):
    """Run `conv2d` and check it. `values` are the operands that it stands for, where they are not the given ones."""
    actual = zj.conv2d(x, weight, bias, **keywords)
    x, weight = map(f64, values or (x, weight.unpack() if isinstance(weight, zj.PackedWeight) else weight))
    geometry = {name: keywords[name] for name in ("stride", "padding", "dilation", "groups") if name in keywords}
    bias = 0 if bias is None else f64(bias)
    with np.errstate(invalid="ignore"):
        expected, size = convolve(x, weight, **geometry) + bias, convolve(abs(x), abs(weight), **geometry) + abs(bias)
    if keywords.get("algorithm") == "winograd":  # a tile's outputs share their errors, even those in the padding
        ulps, size = 2 * ulps, size.max((-3, -2), keepdims=True)
    assert_near(actual, after(expected), ulps=ulps, scale=size)
    return actual


def by_image(x):
    """`x` after `quantize_input`."""
    x = np.float32(x)
    scale = abs(x).max((-3, -2, -1), keepdims=True) / np.float32(127)
    return f64(np.rint(x / scale)) * scale


def pooled(reduce, x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=False):
    def windows(size, taps, step, pads):
        before, after = two(pads)
        starts = range(-before, size + after - taps + (step if ceil_mode else 1), step)
        return [(max(s, 0), s + taps, min(s + taps, size + after) - s) for s in starts if s < size]

    x = f64(x)
    down, across = map(windows, x.shape[-3:-1], two(kernel_size), two(stride or kernel_size), two(padding))
    y = np.empty((*x.shape[:-3], len(down), len(across), x.shape[-1]))
    for (i, (top, bottom, tall)), (j, (left, right, wide)) in itertools.product(enumerate(down), enumerate(across)):
        window = x[..., top:bottom, left:right, :]
        y[..., i, j, :] = window.sum((-3, -2)) / (tall * wide) if count_include_pad else reduce(window, (-3, -2))
    return y
