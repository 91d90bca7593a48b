"""`conv1d`, `conv_transpose2d`, `resize` and `group_norm` in float32, at the shapes of U-Nets, Whisper and vocoders.

Shapes are batch x height x width x C, and for convolutions C_out; a signal is one pixel high. `k7s1d3g1` gives the
filter's size, the stride, the dilation and the groups. PyTorch runs in both of its layouts.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from tests.support import convolution_reference as reference

CONV_1D, TRANSPOSED, RESIZE, GROUP_NORM = (Bar(n, 1.0) for n in ("conv-1d", "conv-transposed", "resize", "group-norm"))

SIGNALS = {
    "k3s1d1g1": [(1, 1, 3000, 80, 384), (1, 1, 200, 192, 768)],  # Whisper; Piper's encoder
    "k3s2d1g1": [(1, 1, 3000, 384, 384)],
    "k7s1d3g1": [(1, 1, 12800, 64, 64)],  # HiFi-GAN
    "k11s1d5g1": [(1, 1, 1600, 128, 128)],
    "k3s1d5g1": [(1, 1, 51200, 32, 32)],
    "k7s1d1g1": [(1, 1, 51200, 32, 1)],
    "k10s5d1g1": [(1, 1, 32000, 1, 512)],  # wav2vec 2.0
    "k31s1d1g256": [(1, 1, 1000, 256, 256)],  # Conformer
    "k3s1d9g192": [(1, 1, 200, 192, 192)],
}
UPSAMPLERS = {
    "k2s2d1g1": [(1, 16, 16, 512, 256), (1, 64, 64, 128, 64), (4, 64, 64, 32, 16)],  # U-Net
    "k4s2d1g1": [(8, 8, 8, 256, 128), (1, 64, 64, 64, 3), (1, 1, 12800, 64, 32)],
    "k3s2d1g1": [(1, 32, 32, 128, 64)],
    "k16s8d1g1": [(1, 1, 200, 256, 128), (1, 1, 1600, 128, 64)],  # HiFi-GAN
}
IMAGES = [(1, 32, 32, 256), (1, 64, 64, 320), (4, 64, 64, 32)]


def cases(full: bool) -> Iterator[Case]:
    for bar, layers in [(CONV_1D, SIGNALS), (TRANSPOSED, UPSAMPLERS)]:
        for variant, shapes in layers.items():
            yield from (Case((bar,), "float32", shape, conv, variant) for shape in shapes)
    for mode in ("nearest", "linear", "cubic"):
        yield from (Case((RESIZE,), "float32", shape, resize, mode) for shape in [*IMAGES[::2], (1, 240, 320, 3)])
    yield from (Case((GROUP_NORM,), "float32", shape, group_norm) for shape in [*IMAGES, (2, 8, 8, 1280)])


def in_pytorch(x: np.ndarray, prepare: Callable[[Any, Any], Call]) -> list[Peer]:
    """`prepare(x, memory_format)` gives the call."""

    def laid_out(name: str) -> Call:
        layout = getattr(peers.torch(), name)
        return prepare(peers.tensor(x).permute(0, 3, 1, 2).contiguous(memory_format=layout), layout)

    layouts = {"NHWC": "channels_last", "NCHW": "contiguous_format"}
    return [Peer("PyTorch", partial(laid_out, name), note, read=channels_last) for note, name in layouts.items()]


def channels_last(y: Any) -> Any:
    return y.permute(0, 2, 3, 1)


def conv(case: Case) -> Contest:
    (*shape, c_out), (size, step, spread, groups) = case.shape, map(int, re.findall(r"\d+", case.variant))
    turned, flat = case.bars[0] is TRANSPOSED, shape[1] == 1
    pad = (size - step + 1) // 2 if turned else size // 2 * spread
    taps, stride, dilation, padding = (
        (low if flat else n, n) for n, low in ((size, 1), (step, 1), (spread, 1), (pad, 0))
    )
    depth, window = taps[0] * size * shape[3] // groups, {"stride": stride, "padding": padding, "dilation": dilation}
    x, bias = data.normal(tuple(shape), seed=1), data.normal((c_out,), seed=2)
    w = data.normal((*taps, shape[3] // groups, c_out), seed=3, scale=depth**-0.5)
    order = (2, 3, 0, 1) if turned else (3, 2, 0, 1)

    def ours() -> Call:
        if turned:
            weight = zj.prepack(w, "conv_transpose2d")
            return lambda: zj.conv_transpose2d(x, weight, bias, stride=stride, padding=padding, post_ops="relu")
        weight, signal = zj.prepack(w[0], "conv1d", groups=groups), x[:, 0]
        return lambda: zj.conv1d(
            signal, weight, bias, stride=step, padding=pad, dilation=spread, groups=groups, post_ops="relu"
        )[:, None]

    def pytorch(a: Any, layout: Any) -> Call:
        op = peers.torch().conv_transpose2d if turned else peers.torch().conv2d
        weight, b = peers.tensor(w).permute(order).contiguous(memory_format=layout), peers.tensor(bias)
        return lambda: op(a, weight, b, groups=groups, **window).relu_()

    def onednn() -> Call:
        ops, a, b = peers.torch().ops.mkldnn, peers.tensor(x).permute(0, 3, 1, 2), peers.tensor(bias)
        weight = peers.tensor(w).permute(order).contiguous(memory_format=peers.torch().channels_last)
        geometry = (padding, *[(0, 0)] * turned, stride, dilation, groups)
        name = "convolution_transpose" if turned else "convolution"
        op, packed = (
            getattr(ops, f"_{name}_pointwise").default,
            getattr(ops, f"_reorder_{name}_weight")(weight, *geometry, list(a.shape)),
        )
        return lambda: op(a, packed, b, *geometry, "relu", [], "")

    plain = partial(reference.transposed if turned else reference.convolve, groups=groups, **window)
    expected = np.maximum(plain(x[-1:], w) + bias, 0)
    flops = 2 * depth * (x[..., 0].size * c_out if turned else len(x) * expected.size)
    rivals = [Peer("oneDNN", onednn, read=channels_last), *in_pytorch(x, pytorch)]
    nbytes = x.nbytes + w.nbytes + 4 * len(x) * expected.size
    return Contest(ours, rivals, expected, 1e-4, slice(-1, None), flops=flops, nbytes=nbytes)


def resize(case: Case) -> Contest:
    """To twice the size."""
    x, mode, size = data.normal(case.shape, seed=1), case.variant, (2 * case.shape[1], 2 * case.shape[2])

    def pytorch(a: Any, layout: Any) -> Call:
        return partial(peers.torch().nn.functional.interpolate, a, size, mode="bi" * (mode != "nearest") + mode)

    expected = reference.through(x[-1:, ..., :2], *(reference.resize_matrix(n // 2, n, mode) for n in size))
    ours, sample = partial(zj.resize, x, size, mode=mode), np.s_[-1:, ..., :2]
    return Contest(
        lambda: ours, in_pytorch(x, pytorch), expected, data.TOLERANCE["float32"], sample, nbytes=5 * x.nbytes
    )


def group_norm(case: Case) -> Contest:
    x, (weight, bias) = data.normal(case.shape, seed=1), data.normal((2, case.shape[-1]), seed=2)

    def pytorch(a: Any, layout: Any) -> Call:
        return partial(peers.torch().group_norm, a, 32, peers.tensor(weight), peers.tensor(bias))

    ours, expected = partial(zj.group_norm, x, 32, weight, bias), reference.group_normed(x, 32) * weight + bias
    return Contest(lambda: ours, in_pytorch(x, pytorch), expected, data.TOLERANCE["float32"], nbytes=2 * x.nbytes)
