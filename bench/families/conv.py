"""NHWC convolutions with a bias and ReLU. Shapes are batch x image side x C x C_out.

`k3s2g32` is a 3x3 filter, stride 2, 32 groups. The padding is half the filter.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import FLOATS, Bar, Call, Case, Contest, Peer

RESNET = Bar("conv-resnet", 1.2)
GROUPED = Bar("conv-grouped", 1.2)  # depthwise too

FIRST = Bar("conv-first", 1.0)  # of colour images
UNET = Bar("conv-unet", 1.0)

# Layers are (side, C, C_out, filter, stride, groups).
RESNET_50 = [(224, 3, 64, 7, 2, 1), (56, 64, 64, 1, 1, 1)]
for side, c in [(56, 64), (28, 128), (14, 256), (7, 512)]:
    if c > 64:  # a stage's first block halves the image
        RESNET_50 += [(2 * side, 2 * c, c, 1, 1, 1), (2 * side, c, c, 3, 2, 1), (2 * side, 2 * c, 4 * c, 1, 2, 1)]
    RESNET_50 += [(side, 4 * c, c, 1, 1, 1), (side, c, c, 3, 1, 1), (side, c, 4 * c, 1, 1, 1)]
MOBILENET_V2 = [
    (side, c, c, 3, stride, c)
    for side, c, stride in [
        *[(112, 32, 1), (112, 96, 2), (56, 144, 1), (56, 144, 2), (28, 192, 1)],
        *[(28, 192, 2), (14, 384, 1), (14, 576, 1), (14, 576, 2), (7, 960, 1)],
    ]
]
RESNEXT_50 = [
    (side, c, c, 3, stride, 32)
    for side, c, stride in [
        (56, 128, 1),
        (56, 256, 2),
        (28, 256, 1),
        (28, 512, 2),
        (14, 512, 1),
        (14, 1024, 2),
        (7, 1024, 1),
    ]
]
FIRST_LAYERS = [(320, 3, 32, 3, 2, 1), (224, 3, 32, 3, 2, 1), (640, 3, 16, 3, 2, 1), (224, 3, 64, 3, 1, 1)]
FIRST_LAYERS += [(224, 3, 64, 7, 2, 1), (299, 3, 24, 3, 2, 1), (256, 3, 48, 5, 2, 1)]
U_NET = [
    (128, 32, 32, 3, 1, 1),
    (128, 64, 32, 3, 1, 1),
    (64, 128, 64, 3, 1, 1),
    (32, 320, 320, 3, 1, 1),
    (128, 32, 2, 1, 1, 1),
]
ODD = [(37, 100, 100, 5, 1, 100)]


def cases(full: bool) -> Iterator[Case]:
    grouped = MOBILENET_V2 + RESNEXT_50 if full else MOBILENET_V2[::3] + MOBILENET_V2[1:2] + RESNEXT_50[::3]
    for bar, layers in [(FIRST, FIRST_LAYERS), (UNET, U_NET)]:
        for (side, c, c_out, size, stride, _), batch in itertools.product(layers, (1, 8) if full else (1,)):
            yield Case((bar,), "float32", (batch, side, c, c_out), conv, f"k{size}s{stride}g1")
    for turn, dtype in enumerate(FLOATS):
        for bar, layers in [(RESNET, RESNET_50), (GROUPED, grouped + ODD)]:
            for index, (side, c, c_out, size, stride, groups) in enumerate(layers):
                variant = f"k{size}s{stride}g{groups}"
                # Each layer runs at both batches: one in each type, unless the run is full.
                for batch in (1, 8) if full else [(1, 8)[(index + index // 6 + turn) % 2]]:
                    yield Case((bar,), dtype, (batch, side, c, c_out), conv, variant)


def by_taps(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, stride: int, relu: bool = True) -> np.ndarray:
    size, _, per_group, c_out = weight.shape
    groups, pad, side = x.shape[-1] // per_group, size // 2, (x.shape[1] - 1) // stride + 1
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    y = np.tile(bias, (len(x) * side * side, 1))
    for i, j in itertools.product(range(size), repeat=2):
        pixels = x[:, i::stride, j::stride][:, :side, :side].reshape(len(y), groups, per_group)
        if groups == c_out and per_group == 1:
            y += pixels[..., 0] * weight[i, j]
        else:
            tap = weight[i, j].reshape(per_group, groups, -1)
            y += (pixels.swapaxes(0, 1) @ tap.swapaxes(0, 1)).swapaxes(0, 1).reshape(y.shape)
    return (np.maximum(y, 0) if relu else y).reshape(len(x), side, side, c_out)


def conv(case: Case) -> Contest:
    (batch, side, c, c_out), (size, stride, groups) = case.shape, map(int, re.findall(r"\d+", case.variant))
    pad, depth = size // 2, size * size * c // groups
    x, bias = data.normal((batch, side, side, c), case.dtype, seed=1), data.normal((c_out,), case.dtype, seed=2)
    w = data.normal((size, size, c // groups, c_out), case.dtype, seed=3, scale=depth**-0.5)

    def ours() -> Call:
        weight = zj.prepack(w, "conv2d", groups=groups)
        return lambda: zj.conv2d(x, weight, bias, stride=stride, padding=pad, groups=groups, post_ops="relu")

    def in_torch(dtype: str) -> list[Peer]:
        def operands() -> tuple[Any, Any, Any]:
            weight = peers.tensor(w, dtype).permute(3, 2, 0, 1).contiguous(memory_format=peers.torch().channels_last)
            return peers.tensor(x, dtype).permute(0, 3, 1, 2), weight, peers.tensor(bias, dtype)

        def onednn() -> Call:
            ops, (a, weight, b) = peers.torch().ops.mkldnn, operands()
            op, geometry = ops._convolution_pointwise.default, ([pad] * 2, [stride] * 2, [1, 1], groups)
            packed = ops._reorder_convolution_weight(weight, *geometry, list(a.shape))
            return lambda: op(a, packed, b, *geometry, "relu", [], "")

        def pytorch() -> Call:
            op, (a, weight, b) = peers.torch().conv2d, operands()
            return lambda: op(a, weight, b, stride, pad, 1, groups).relu_()

        sides = [("oneDNN", onednn)] + [("PyTorch", pytorch)] * (dtype == case.dtype)
        return [Peer(name, prepare, read=lambda y: y.permute(0, 2, 3, 1)) for name, prepare in sides]

    def numpy() -> Call:
        a, weight, b = (array.astype(np.float32) for array in (x, w, bias))
        return lambda: by_taps(a, weight, b, stride)

    expected = by_taps(data.wide(x[-1:]), data.wide(w), data.wide(bias), stride)
    return Contest(
        ours,
        peers.for_dtype(case.dtype, in_torch, [Peer("NumPy", numpy, fallback=True)]),
        expected,
        max(data.TOLERANCE[case.dtype], 1e-4),  # Winograd's transforms cost a digit
        slice(-1, None),
        flops=2 * batch * expected.size * depth,
        peak=case.dtype,
        nbytes=x.nbytes / (stride**2 if size == 1 else 1) + w.nbytes + batch * expected.size * x.itemsize,
    )
