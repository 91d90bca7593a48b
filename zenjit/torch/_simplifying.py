"""Taking back what PyTorch and transformers do to an operator's arguments for the sake of their own kernels."""

from __future__ import annotations

import math
from typing import Any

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


def _rewritten(op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    op.arguments, op.keywords = arguments, keywords
    op.__post_init__()


def simplify(model: Model) -> None:
    used = {value for op in model.ops for value in op.reads} | {*filter(lambda v: type(v) is Value, model.outputs)}
    for op in model.ops:
        if op.name == ATTENTION:
            q, k, v, *rest = op.arguments
            shared = _unrepeated(k), _unrepeated(v)
            keywords = op.keywords | {"attn_mask": _boolean(op.keywords.get("attn_mask"))}
            _rewritten(op, (q, *(shared if shared[0] is not k and shared[1] is not v else (k, v)), *rest), keywords)
    # One that nobody read before either is there for its effect.
    model.ops = needed_for(model.outputs, model.ops, lambda op: op.is_random or not used.intersection(op.writes))
