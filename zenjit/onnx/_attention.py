"""The standard Attention and RotaryEmbedding, and what ONNX Runtime's forms share with them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._ops import products, transformer
from .._ops.attention import attention
from ._elementwise import widened
from ._indexing import gather
from ._values import Array, converted, is_constant


def split_heads(x: Array, heads: int) -> Array:
    """[batch, heads, length, dim], from [batch, length, heads * dim] or from itself."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"a tensor of shape {x.shape} does not split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def join_heads(x: Array) -> Array:
    batch, heads, length, dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * dim)


def after(past: Any, x: Array) -> Array:
    return x if past is None else np.concatenate([past, x], 2)


def band(queries: int, keys: int, offset: Any, left: int, right: int) -> Array:
    """Where a key lies within so many places of a query, which lies at `offset` and on. A bound of -1 is none."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] - offset
    return (ahead >= -left if left >= 0 else np.ones((), bool)) & (ahead <= right if right >= 0 else np.ones((), bool))


def restricted(mask: Any, allowed: Array) -> Array:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == bool else np.where(allowed, mask, np.array(-np.inf, mask.dtype))


def _covering(mask: Any, keys: int, dtype: Any) -> Any:
    """A mask that is too short hides the last keys."""
    if mask is None:
        return None
    mask = mask if mask.dtype == bool else converted(mask, dtype)
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    hidden = np.full((*mask.shape[:-1], keys - mask.shape[-1]), False if mask.dtype == bool else -np.inf, mask.dtype)
    return np.concatenate([mask, hidden], -1)


def _scores(q: Array, k: Array, mask: Any, scale: float, softcap: float, stage: int) -> Array:
    """The fourth output: the scores as they are multiplied, capped, masked, or made weights."""
    k = np.repeat(k, q.shape[1] // k.shape[1], 1)
    scores = products.matmul(widened(q), widened(k).mT) * scale
    if stage > 0 and softcap:
        scores = np.tanh(scores / softcap) * softcap
    if stage > 1 and mask is not None:
        scores = restricted(scores, mask) if mask.dtype == bool else scores + widened(mask)
    if stage > 2:
        scores = np.where(scores.max(-1, keepdims=True) == -np.inf, 0, transformer.softmax(scores))
    return scores


def standard(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    outputs: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Array, ...]:
    q = split_heads(query, q_num_heads)
    k, v = after(past_key, split_heads(key, kv_num_heads)), after(past_value, split_heads(value, kv_num_heads))
    queries, keys, past = q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2]
    left, right = left_window_size, 0 if is_causal else right_window_size
    mask, scale = _covering(mask, keys, q.dtype), q.shape[3] ** -0.5 if scale is None else scale
    ends = None if lengths is None else lengths.reshape(-1, 1, 1, 1)
    # The kernel's own rule aligns the last query with the last key, and skips what it hides.
    causal = right == 0 and outputs < 4 and (lengths is not None or past + queries == keys)
    if not causal and max(left, right) >= 0:
        mask = restricted(mask, band(queries, keys, past if ends is None else ends - queries, left, right))
    window = left + 1 if causal and left >= 0 else None
    y = attention(
        q, k, v, mask=mask, scale=scale, key_lengths=lengths, causal=causal, window=window, softcap=softcap or None
    )
    results = join_heads(y) if query.ndim == 3 else y, k, v
    if outputs < 4:
        return results
    mask = mask if ends is None else restricted(mask, np.arange(keys) < ends)
    return *results, _scores(q, k, mask, scale, softcap, qk_matmul_output_mode)


def rotated(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Of [batch, heads, length, dim], by angles [batch, length, pairs]. The elements past the pairs stay."""
    width = 2 * cos.shape[-1]
    turned = transformer.rope(x[..., :width], cos[:, None], sin[:, None], interleaved=bool(interleaved))
    return turned if width == x.shape[-1] else np.concatenate([turned, x[..., width:]], -1)


def angles_at(positions: Array, *tables: Array) -> list[Array]:
    """A negative position is out of range, where an index would count from the end."""
    if not is_constant(positions) or (positions < 0).any():
        positions = np.where(positions < 0, len(tables[0]), positions)
    return [gather(table, positions) for table in tables]


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[-1] != pairs:
        raise ValueError(f"cos_cache has shape {cos.shape}; its last axis must be {pairs}")
    if positions is not None:
        cos, sin = angles_at(positions, cos, sin)
    y = rotated(heads, cos, sin, interleaved)
    return join_heads(y) if x.ndim == 3 else y
