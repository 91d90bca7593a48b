"""Which operators PyTorch takes apart before zenjit sees them."""

from __future__ import annotations

import inspect
import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import core_aten_decompositions, get_decompositions

from ._model import name_of
from ._table import LOWERINGS

# Beside those that lead to PyTorch's core operators. A release may lack some.
_MORE = """_adaptive_avg_pool2d adaptive_max_pool2d _addmm_activation addmv _batch_norm_no_update native_batch_norm
    _native_batch_norm_legit_functional _batch_norm_with_update_functional dist logsumexp narrow_copy permute_copy
    unbind_copy view_copy"""
_MODES = ("nearest", "bilinear", "bicubic")


def _interpolate(x: Any, size: list[int], mode: str, align_corners: bool | None) -> Any:
    return F.interpolate(x, size, mode=mode, align_corners=align_corners)


_resize = torch.library.custom_op(
    "zenjit::resize",
    _interpolate,
    mutates_args=(),
    schema="(Tensor x, SymInt[] size, str mode, bool? align_corners) -> Tensor",
)
_resize.register_fake(_interpolate)


def _whole_resize(*arguments: Any, **keywords: Any) -> Any:
    given = inspect.signature(F.interpolate).bind(*arguments, **keywords).arguments
    x, size, factors, mode = given["input"], given.get("size"), given.get("scale_factor"), given.get("mode", "nearest")
    if x.ndim == 4 and x.is_floating_point() and mode in _MODES and not given.get("antialias"):
        factors = factors if isinstance(factors, list | tuple) else [factors] * 2
        # With any other factor, the places that are sampled do not follow from the two sizes.
        if size is None and all(type(factor) in (int, float) and factor % 1 == 0 for factor in factors):
            size = [n * int(factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
        sizes = list(size) if isinstance(size, list | tuple) else [size] * 2
        if all(isinstance(n, int | torch.SymInt) for n in sizes):
            return _resize(x, sizes, mode, given.get("align_corners"))
    return F.interpolate(*arguments, **keywords)


def keep_resizes_whole(module: torch.fx.GraphModule) -> None:
    """Whatever the table says, PyTorch would turn them into gathers."""
    for node in module.graph.nodes:
        if node.target is F.interpolate:
            node.target = _whole_resize
            module.recompile()


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fast path of `nn.MultiheadAttention`. A mask of type 1 is for padding."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    y = F.linear(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, y.new_empty(0)
    scores = q @ k.mT / math.sqrt(width // heads)
    weights = (scores if seen is None else torch.where(seen, scores, -math.inf)).softmax(-1)
    return y, weights.mean(1) if average else weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, eps), norms, mlp = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(h: Any) -> Any:
        return _multi_head_attention(h, h, h, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(h: Any) -> Any:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(h, *mlp[:2])), *mlp[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], *norm, eps))
        else:
            x = F.layer_norm(x + block(x), [width], *norm, eps)
    return x


@cache
def table() -> dict[Any, Any]:
    aten = torch.ops.aten
    more = get_decompositions([getattr(aten, name) for name in _MORE.split() if hasattr(aten, name)])
    own = {"_native_multi_head_attention": _multi_head_attention, "_transformer_encoder_layer_fwd": _encoder_layer}
    more |= {getattr(aten, name).default: function for name, function in own.items() if hasattr(aten, name)}
    both = (*core_aten_decompositions().items(), *more.items())
    return {op: function for op, function in both if name_of(op) not in LOWERINGS}
