"""Taking back what PyTorch and transformers do to an operator's arguments for the sake of their own kernels."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F

from ._model import Model, Op, Value, needed_for

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def _made_by(value: Any, *names: str) -> Any:
    """The first argument of the operator that made it, if that is one of these."""
    maker = value.maker if type(value) is Value else None
    return maker.arguments[0] if maker and maker.name in names else None


def _boolean(mask: Any) -> Any:
    """PyTorch turns a boolean mask into one to add, afresh in each layer."""
    if (condition := _made_by(mask, "where")) is None:
        return mask
    numbers = [_made_by(choice, "scalar_tensor") for choice in mask.maker.arguments[1:]]
    return condition if numbers == [0, -math.inf] else mask


def _unrepeated(x: Value) -> Value:
    """Keys or values before each head was copied for the queries that share it."""
    spread = _made_by(_made_by(x, "view", "_unsafe_view"), "clone") or _made_by(x, "view", "_unsafe_view")
    source: Any = _made_by(spread, "expand")
    while source and (whole := _made_by(source, "slice", "alias")) and whole.layout.shape == source.layout.shape:
        source = whole
    heads: Any = _made_by(source, "unsqueeze")
    if not heads or not heads.layout or not x.layout or len(heads.layout.shape) != 4:
        return x
    batch, count, *rest = heads.layout.shape
    fits = source.layout.shape == (batch, count, 1, *rest) and spread.layout.shape[1] == count
    return heads if fits and (x.layout.shape[0], *x.layout.shape[2:]) == (batch, *rest) else x


def _in_pytorch(q: Any, k: Any, v: Any, dropout_p: float = 0.0, is_causal: bool = False, **more: Any) -> Any:
    """Unlike the operator, this takes the simpler arguments."""
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=True, **more
    ), None


def _simplify_attention(op: Op) -> None:
    q, k, v, *rest = op.arguments
    shared = _unrepeated(k), _unrepeated(v)
    op.arguments = q, *(shared if shared[0] is not k and shared[1] is not v else (k, v)), *rest
    op.keywords["attn_mask"] = _boolean(op.keywords.get("attn_mask"))
    op.__post_init__()
    op.target = _in_pytorch


def simplify(model: Model) -> None:
    used = {value for op in model.ops for value in op.reads} | {*filter(lambda v: type(v) is Value, model.outputs)}
    for op in model.ops:
        if op.name == ATTENTION and not op.results[1]:
            _simplify_attention(op)
    # One that nobody read before either is there for its effect.
    model.ops = needed_for(model.outputs, model.ops, lambda op: op.is_random or not used.intersection(op.writes))
