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


def convolve_1d(x, weight, stride=1, padding=0, dilation=1, groups=1):
    padding = padding if isinstance(padding, str) else (0, padding)
    return convolve(f64(x)[..., None, :, :], f64(weight)[None], (1, stride), padding, (1, dilation), groups)[
        ..., 0, :, :
    ]


def transposed(x, weight, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    """Each pixel adds its copy of the filter to a canvas, which is then cropped."""
    x, weight, (sh, sw), (dh, dw) = f64(x), f64(weight), two(stride), two(dilation)
    (*batch, h, w, channels), (kh, kw, _, outputs) = x.shape, weight.shape
    whole = [(h - 1) * sh + (kh - 1) * dh + 1, (w - 1) * sw + (kw - 1) * dw + 1]
    if padding == "same":
        wanted = h * sh, w * sw
        pads = [(max(n - m, 0) // 2, n - m - max(n - m, 0) // 2) for n, m in zip(whole, wanted, strict=True)]
    else:
        pads = pads_of(padding, (), (), ())
    (top, bottom), (left, right) = (
        (a, n - b + e) for (a, b), n, e in zip(pads, whole, two(output_padding), strict=True)
    )
    y = np.zeros((*batch, max(whole[0], bottom), max(whole[1], right), groups, outputs))
    pixels = x.reshape(*batch, h, w, groups, 1, channels // groups)
    for i, j in itertools.product(range(kh), range(kw)):
        added = (pixels @ weight[i, j].reshape(groups, channels // groups, outputs))[..., 0, :]
        y[..., i * dh :: sh, j * dw :: sw, :, :][..., :h, :w, :, :] += added
    return y.reshape(*y.shape[:-2], groups * outputs)[..., top:bottom, left:right, :]


def resize_matrix(size, outputs, mode, align_corners=False):
    """[outputs, size], by PyTorch's rules."""
    matrix = np.zeros((outputs, size))
    for i in range(outputs):
        place = i * (size - 1) / max(outputs - 1, 1) if align_corners else (i + 0.5) * size / outputs - 0.5
        if mode == "nearest":
            matrix[i, min(int(np.float32(i) * np.float32(size / outputs)), size - 1)] = 1
            continue
        for j in range(int(place) - 3, int(place) + 4):
            d = abs(place - j)
            cubic = 1.25 * d**3 - 2.25 * d**2 + 1 if d < 1 else -0.75 * (d - 1) * (d - 2) ** 2 * (d < 2)
            matrix[i, min(max(j, 0), size - 1)] += cubic if mode == "cubic" else max(1 - d, 0)
    return matrix


def through(x, down, across):
    """An image by a matrix along each axis."""
    return np.einsum("ih,...hjc->...ijc", down, across @ f64(x))


def group_normed(x, groups, eps=1e-5):
    if not x.size:
        return f64(x)
    grouped = f64(x).reshape(len(x), -1, groups, x.shape[-1] // groups)
    centered = grouped - grouped.mean((1, 3), keepdims=True)
    return (centered / np.sqrt((centered**2).mean((1, 3), keepdims=True) + eps)).reshape(x.shape)
