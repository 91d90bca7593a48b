"""Products, attention, convolutions, pools and norms: ATen's arguments, passed to zenjit's operators.

Images keep PyTorch's shape, as views of channels-last memory, so nothing is copied between layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.traced import Traced
from .._ops import convolution, norms, pooling, products, transformer
from .._ops.attention import attention
from .._ops.group_norm import group_norm
from .._ops.quantization import quantize
from .._ops.resizing import resize
from .._ops.transposed import conv_transpose2d
from .._tensors.packed import PackedWeight, prepack
from ._simplifying import ATTENTION
from ._table import Array, Options, Site, Unsupported, lowers, values_of

Ints = Sequence[int]


def _quantized(weight: Traced, options: Options) -> PackedWeight | None:
    """None unless it is a constant."""
    kind = options.weights or ""
    block = options.block_size
    return weight._derived(weight, (kind, block), lambda values: prepack(quantize(values, kind, block_size=block)))


def _product(site: Site, a: Array, b: Array, bias: Any = None, dtype: Any = None) -> Array:
    if "float" not in site.dtype:
        return a @ b if bias is None else a @ b + bias
    if b.ndim == 3 and b.size and (len(b) == 1 or not b.strides[0]) and b._view.buffer.constant:
        b = b[0]  # how PyTorch applies a linear layer to an input that it cannot flatten
    if b.ndim == 2 and b.size and site.options.weights and (packed := _quantized(b.T, site.options)):
        return products.linear(a, packed, bias, quantize_input=site.options.quantize_input, dtype=dtype)
    if b.ndim == 2 and b.strides[0] < b.strides[1]:
        return products.linear(a, b.T, bias, dtype=dtype)
    return products.matmul(a, b, bias=bias, dtype=dtype)


lowers("mm", "bmm")(lambda site, a, b: _product(site, a, b))


@lowers("addmm", "baddbmm")
def addmm(site: Site, bias: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    if alpha == 1 and beta in (0, 1):
        return _product(site, a, b, bias if beta else None)
    y = site.wide(_product(site, a, b)) * alpha
    return y + site.wide(bias) * beta if beta else y


def _masking(mask: Any, is_causal: bool, queries: int, keys: int) -> dict[str, Any]:
    """PyTorch's causal mask starts at the first key, and zenjit's ends at the last."""
    if is_causal and mask is not None:
        raise Unsupported("it has both a mask and is_causal")
    known = np.tri(queries, keys, dtype=bool) if is_causal and queries != keys else mask
    values = known if isinstance(known, np.ndarray) else values_of(known)
    if values is not None and values.dtype == bool:
        if values.all():
            return {}
        if queries > 1 and (values == np.tri(queries, keys, keys - queries, bool)).all():
            return {"causal": True}
    return {"mask": known, "causal": is_causal and known is None}


@lowers(ATTENTION)
def attend(
    site: Site | None,
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """It takes plain arrays too."""
    if dropout_p:
        raise Unsupported("it has dropout")
    return attention(q, k, v, scale=scale, **_masking(attn_mask, is_causal, q.shape[-2], k.shape[-2])), None


def _channels_last(x: Array) -> Array:
    return np.moveaxis(x, 1, -1)


def _channels_first(x: Array) -> Array:
    return np.moveaxis(x, -1, 1)


def _pair(sizes: Ints | int) -> Any:
    return sizes if isinstance(sizes, int) else sizes[0] if len(sizes) == 1 else tuple(sizes)


@lowers("convolution")
def convolve(
    site: Site,
    x: Array,
    weight: Array,
    bias: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    if x.ndim > 4 or "float" not in site.dtype:
        raise Unsupported("zenjit has convolutions of floats in one and two dimensions")
    if transposed and x.ndim == 3:
        as_image = (1, *stride), (0, *padding), (1, *dilation), True, (0, *output_padding)
        return convolve(site, x[:, :, None], weight[:, :, None], bias, *as_image, groups)[:, :, 0]
    window = {"stride": _pair(stride), "padding": _pair(padding), "dilation": _pair(dilation), "groups": groups}
    if transposed:
        window["output_padding"] = _pair(output_padding)
        return _channels_first(conv_transpose2d(_channels_last(x), weight.transpose(2, 3, 0, 1), bias, **window))
    operator = convolution.conv2d if x.ndim == 4 else convolution.conv1d
    return _channels_first(operator(_channels_last(x), np.moveaxis(weight, (1, 0), (-2, -1)), bias, **window))


@lowers("zenjit.resize")
def interpolate(site: Site, x: Array, size: Ints, mode: str, align_corners: bool | None) -> Array:
    y = resize(_channels_last(x), tuple(size), mode=mode.removeprefix("bi"), align_corners=bool(align_corners))
    return _channels_first(y)


def _pool(pool: Any, x: Array, taps: Ints, stride: Ints, padding: Any, **more: Any) -> Array:
    if "float" not in x.dtype.name:
        raise Unsupported("zenjit's pools take floats")
    y = pool(np.moveaxis(x, -3, -1), _pair(taps), stride=_pair(stride or taps), padding=_pair(padding), **more)
    return np.moveaxis(y, -1, -3)


@lowers("max_pool2d_with_indices")
def max_pool(
    site: Site, x: Array, taps: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    return _pool(pooling.max_pool2d, x, taps, stride, padding, dilation=_pair(dilation), ceil_mode=ceil_mode), None


@lowers("avg_pool2d")
def average_pool(
    site: Site,
    x: Array,
    taps: Ints,
    stride: Ints = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    if divisor_override:
        raise Unsupported("it has a divisor_override")
    return _pool(pooling.avg_pool2d, x, taps, stride, padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


@lowers("native_layer_norm")
def layer_norm(site: Site, x: Array, shape: Ints, weight: Any, bias: Any, eps: float) -> Any:
    return norms.layer_norm(x, weight, bias, eps=eps, axis=x.ndim - len(shape)), None, None


@lowers("native_group_norm")
def by_groups(site: Site, x: Array, weight: Any, bias: Any, n: int, c: int, area: int, groups: int, eps: float) -> Any:
    return _channels_first(group_norm(_channels_last(x), groups, weight, bias, eps=eps)), None, None


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(site: Site, x: Array, weight: Any, bias: Any, mean: Array, var: Array, _: float, eps: float) -> Any:
    if x.strides[1] > x.strides[-1] and x.shape[-1] > 1:
        return norms.batch_norm(x, mean, var, weight, bias, eps=eps, axis=1), None, None
    return _channels_first(norms.batch_norm(_channels_last(x), mean, var, weight, bias, eps=eps)), None, None


@lowers("_native_batch_norm_legit")
def own_statistics(site: Site, x: Array, weight: Any, bias: Any, training: bool, _: float, eps: float) -> Any:
    """A batch norm that keeps no statistics. An instance norm arrives as one, on a batch of one."""
    y = group_norm(_channels_last(x)[None], x.shape[1], weight, bias, eps=eps)
    return _channels_first(y[0]), None, None


lowers("_softmax")(lambda site, x, dim, half_to_float: transformer.softmax(x, dim, dtype=site.dtype))
lowers("_log_softmax")(lambda site, x, dim, half_to_float: transformer.softmax(x, dim, log=True, dtype=site.dtype))
