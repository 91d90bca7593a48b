"""Cases for each path of `conv2d`, and for the other operators on images."""

from functools import partial

import numpy as np

import zenjit as zj
from tests.support import assert_near, f64, has_bfloat16_step
from tests.support.cases.products import BFLOAT16_ULPS
from tests.support.cases.source import Problem, or_one, or_zero
from tests.support.convolution_reference import (
    ULPS,
    by_image,
    convolve,
    convolve_1d,
    group_normed,
    pooled,
    resize_matrix,
    through,
    transposed,
)
from tests.support.quantization_reference import exact_values


def _channels(s, path):
    """The groups, and the inputs and outputs of each."""
    if path == "depthwise":
        return s.kind(
            "variant", (s.size(40, 2), 1, 1), (s.pick(2, 6), 1, 3), (s.pick(2, 6), 1, 8), (s.pick(2, 6), 4, 4)
        )
    if path == "first layer":
        return 1, s.pick(1, 8), s.size(40, 1)
    return 1 if path == "winograd" else s.choice(1, 1, 2, 3), 8 + s.size(50, 1), s.size(70, 1)


def _window(s, path):
    """The filter's height and width, and the keywords that place it."""
    pads = [[s.pick(0, 3), s.pick(0, 3)] for _ in range(2)]
    padding = s.choice(0, "same", "valid", pads, tuple(pads[0]), pads[0][0])
    if path == "winograd":
        return (3, 3), {"stride": (1, 1), "dilation": (1, 1), "padding": padding}
    taps = s.choice((3, 3), (1, 1), (s.pick(1, 5), s.pick(1, 5)))
    return taps, {
        "stride": (s.pick(1, 3), s.choice(1, 1, 2, 3)),
        "dilation": (s.choice(1, 1, 2), s.choice(1, 1, 1, 3)),
        "padding": padding,
    }


def _conv2d(path, s):
    (groups, inputs, outputs), (taps, window) = _channels(s, path), _window(s, path)
    sizes = [(n - 1) * d + s.size(14, 1) for n, d in zip(taps, window["dilation"], strict=True)]
    x = s.floats((*s.leading(3, 1), *sizes, groups * inputs))
    weight = s.floats((*taps, inputs, groups * outputs), dtype="float32" if path == "quantized" else None)
    dynamic = path == "quantized" and s.flag()
    if path == "quantized":
        weight = zj.quantize(weight, s.kind("variant", "int8", "uint8", "int4"), axis=-1)
    window["groups"] = groups
    shape = (
        *convolve(np.zeros((*x.shape[:-1], 1)), np.zeros((*taps, 1, 1)), **window | {"groups": 1}).shape[:-1],
        groups * outputs,
    )
    bias, (keywords, finish) = s.floats(shape[-1]) if s.flag() else None, s.post_ops(shape)
    if path == "winograd" and (keywords["dtype"] or x.dtype.name) == "float64":  # which Winograd refuses
        path = "taps"
    rounds = path == "quantized" and not dynamic and x.dtype.name == "bfloat16" and has_bfloat16_step()

    def check(actual):
        a, b = by_image(x) if dynamic else f64(x), exact_values(weight) if path == "quantized" else f64(weight)
        value, terms = convolve(a, b, **window) + or_zero(bias), convolve(abs(a), abs(b), **window) + abs(or_zero(bias))
        if path == "winograd":  # a tile's outputs share their errors
            alike = x.strides[-1] == 0  # equal channels round alike, so their errors add up
            terms = (16 if alike else 2) * terms.max((-3, -2), keepdims=True)
        finish(actual, value, terms, ULPS + BFLOAT16_ULPS * rounds)

    arguments = {
        "x": x,
        "weight": zj.prepack(weight, "conv2d", groups=groups) if s.flag() else weight,
        "bias": bias,
        "algorithm": "winograd" if path == "winograd" else "direct",
        "quantize_input": dynamic,
    }
    return Problem(zj.conv2d, arguments | window | keywords, check)


def _linear_in_both(operator, reference, s, x, weight, window):
    shape = reference(x, weight, **window).shape
    bias, (keywords, finish) = s.floats(shape[-1]) if s.flag() else None, s.post_ops(shape)

    def check(actual):
        terms = reference(abs(f64(x)), abs(f64(weight)), **window) + abs(or_zero(bias))
        finish(actual, reference(x, weight, **window) + or_zero(bias), terms, ULPS)

    given = zj.prepack(weight, operator.__name__, groups=window["groups"]) if s.flag() else weight
    return Problem(operator, {"x": x, "weight": given, "bias": bias, "algorithm": "direct"} | window | keywords, check)


def _conv1d(s):
    groups, inputs, outputs = _channels(s, s.choice("taps", "depthwise", "first layer"))
    taps, dilation = s.choice(3, 1, s.pick(1, 11)), s.choice(1, 1, 5)
    x = s.floats((*s.leading(3, 1), (taps - 1) * dilation + s.size(300, 1), groups * inputs))
    padding = s.choice(0, "same", s.pick(0, 4), (s.pick(0, 9), s.pick(0, 3)))
    window = {"stride": s.choice(1, 1, 2, 5), "padding": padding, "dilation": dilation, "groups": groups}
    return _linear_in_both(zj.conv1d, convolve_1d, s, x, s.floats((taps, inputs, groups * outputs)), window)


def _conv_transpose2d(s):
    path = s.choice("taps", "taps", "depthwise", "first layer")
    (groups, inputs, outputs), (taps, window) = _channels(s, path), _window(s, path)
    x = s.floats((*s.leading(3, 1), s.size(9, 1), s.size(14, 1), groups * inputs))
    window |= {"groups": groups, "output_padding": tuple(s.pick(0, n - 1) for n in window["stride"])}
    if min(x.shape[-3:-1]) < 7 and window["padding"] != "same":  # it might leave nothing
        window["padding"] = tuple((s.pick(0, n - 1), 0) for n in taps)
    return _linear_in_both(zj.conv_transpose2d, transposed, s, x, s.floats((*taps, groups * inputs, outputs)), window)


def _resize(s):
    channels = s.kind("variant", s.size(70, 9), 1, 3)
    x, size = s.floats((*s.leading(3, 1), s.size(12, 1), s.size(12, 1), channels)), (s.size(30, 1), s.size(30, 1))
    mode = s.choice("linear", "nearest", "cubic")
    how = {"mode": mode, "align_corners": mode != "nearest" and s.flag()}

    def check(actual):
        down, across = (resize_matrix(n, m, **how) for n, m in zip(x.shape[-3:-1], size, strict=True))
        # In float64 a place's own rounding, which grows with the image, shows in the weights.
        ulps = 0 if mode == "nearest" else 32 if actual.dtype == np.float64 else 3
        assert_near(actual, through(x, down, across), ulps=ulps, scale=abs(f64(x)).max(initial=0))

    return Problem(zj.resize, {"x": x, "size": size, "dtype": s.result_type()} | how, check)


def _group_norm(s):
    groups = s.choice(s.pick(1, 8), 32)
    x = s.floats((s.size(3), *s.leading(300, 2), groups * s.size(20, 1)))
    weight, bias, (keywords, finish) = s.optional(x.shape[-1:]), s.optional(x.shape[-1:]), s.post_ops(x.shape)

    def check(actual):
        standard = group_normed(x, groups, 0.01)
        terms = (abs(standard) + 4) * abs(or_one(weight)) + abs(or_zero(bias))
        finish(actual, standard * or_one(weight) + or_zero(bias), terms, 32 if actual.dtype == np.float64 else 2)

    return Problem(
        zj.group_norm, {"x": x, "groups": groups, "weight": weight, "bias": bias, "eps": 0.01} | keywords, check
    )


def _pool(operator, reduce, s):
    taps = s.pick(1, 4), s.pick(1, 4)
    x = s.floats((*s.leading(3, 1), *(n + s.size(12) for n in taps), s.size(80)))
    window = {
        "kernel_size": taps,
        "stride": s.choice(None, (s.pick(1, 3), s.pick(1, 3))),
        "padding": tuple(s.pick(0, n // 2) for n in taps),
        "ceil_mode": s.flag(),
    }
    if reduce is np.mean:
        window["count_include_pad"] = s.flag()

    def check(actual):
        assert_near(actual, pooled(reduce, x, **window), ulps=2 * (reduce is np.mean), scale=2)

    return Problem(operator, {"x": x, **window}, check)


CASES = {
    **{
        f"conv2d, {path}": partial(_conv2d, path)
        for path in ("taps", "first layer", "depthwise", "winograd", "quantized")
    },
    "conv1d": _conv1d,
    "conv_transpose2d": _conv_transpose2d,
    "resize": _resize,
    "group_norm": _group_norm,
    "max_pool2d": partial(_pool, zj.max_pool2d, np.max),
    "avg_pool2d": partial(_pool, zj.avg_pool2d, np.mean),
}
