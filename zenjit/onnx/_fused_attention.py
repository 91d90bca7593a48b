"""ONNX Runtime's attention operators and its RotaryEmbedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._ops import products
from .._ops.attention import attention
from ._attention import after, angles_at, band, join_heads, restricted, rotated, split_heads
from ._indexing import scattered
from ._values import Array


def _padding(mask: Array, batch: int, keys: int, fill: float) -> Array:
    """What to add to the scores, from lengths, from ends and then starts, or from ones and zeros."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        seen = np.arange(keys) < mask[:batch, None]
        seen = seen if len(mask) == batch else seen & (np.arange(keys) >= mask[batch:, None])
    elif mask.ndim in (2, 3):
        seen = mask > 0
    else:
        raise ValueError(f"the mask has shape {mask.shape}; it must have 2 or 3 axes, or {batch} or {2 * batch} bounds")
    return np.where(seen[:, None, None] if seen.ndim == 2 else seen[:, None], np.float32(0), np.float32(fill))


def _attend(q: Array, k: Array, v: Array, mask: Any, bias: Any, past: int, causal: int, fill: float, scale: Any) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        mask = _padding(mask, len(q), keys, fill)
    if bias is not None:
        mask = bias if mask is None else mask + bias
    if causal and past + queries != keys:
        mask, causal = restricted(mask, band(queries, keys, past, -1, 0)) if queries > 1 else mask, False
    return join_heads(attention(q, k, v, mask=mask, causal=bool(causal), scale=scale or None))


def projected(
    x: Array,
    weight: Any,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    attention_bias: Any = None,
    *,
    outputs: int,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> Any:
    ends = np.cumsum(qkv_hidden_sizes[:2]).tolist() if qkv_hidden_sizes else 3
    q, k, v = (split_heads(part, num_heads) for part in np.split(products.matmul(x, weight, bias=bias), ends, -1))
    if past is not None:
        k, v = after(past[0], k), after(past[1], v)
    y = _attend(q, k, v, mask, attention_bias, k.shape[2] - q.shape[2], unidirectional, mask_filter_value, scale)
    return y if outputs == 1 else (y, np.stack([k, v]))


def multi_head(
    query: Array,
    key: Any = None,
    value: Any = None,
    bias: Any = None,
    mask: Any = None,
    attention_bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> tuple[Array, ...]:
    parts = [query, key, value]
    if value is None:  # they come packed, as [batch, length, heads, 2 or 3, dim]
        packed = query if key is None else key
        parts[-packed.shape[3] :] = [part.reshape(*packed.shape[:2], -1) for part in np.moveaxis(packed, 3, 0)]
    if bias is not None:  # keys and values that are in heads already have had theirs
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        parts = [part + own if part.ndim == 3 else part for part, own in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(part, num_heads) for part in parts)
    past, k, v = 0 if past_key is None else past_key.shape[2], after(past_key, k), after(past_value, v)
    return _attend(q, k, v, mask, attention_bias, past, unidirectional, mask_filter_value, scale), k, v


def _present(past: Any, x: Array, places: Array, total: int) -> Array:
    """The past, with room for `total` tokens, and with each sequence's new ones at its own places."""
    batch, heads, _, dim = x.shape
    room = total - (0 if past is None else past.shape[2])
    cache = after(past, np.broadcast_to(np.zeros((), x.dtype), (batch, heads, room, dim))) if room > 0 else past
    index = np.arange(batch)[:, None, None], np.arange(heads)[:, None], places[:, None]
    return scattered(cache, index, x)


def grouped_query(
    query: Array,
    key: Any,
    value: Any,
    past_key: Any,
    past_value: Any,
    last_places: Array,
    total_length: Array,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    attention_bias: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Array, ...]:
    if key is None:
        q, k, v = np.split(split_heads(query, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, length, total = len(q), q.shape[2], total_length.item()
    # A first prompt starts at 0, and any padding follows it.
    lengths = np.full(batch, length) if length == total else last_places.reshape(batch) + 1
    places = lengths[:, None] + np.arange(-length, 0)
    if do_rotary:
        if positions is not None and length == total:
            positions = positions.reshape(-1)[:1, None] + np.arange(length)
        cos, sin = angles_at(places if positions is None else positions, cos, sin)
        q, k = rotated(q, cos, sin, rotary_interleaved), rotated(k, cos, sin, rotary_interleaved)
    k, v = _present(past_key, k, places, total), _present(past_value, v, places, total)
    how = {"scale": scale or None, "softcap": softcap or None, "key_lengths": lengths, "mask": attention_bias}
    window = local_window_size if local_window_size > 0 else None
    return join_heads(attention(q, k[:, :, :total], v[:, :, :total], causal=True, window=window, **how)), k, v


def rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Array:
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.size == 1:  # only the first token's
        positions = positions.reshape(1, 1) + np.arange(heads.shape[2])
    pairs = rotary_embedding_dim // 2 or None
    cos, sin = angles_at(positions, cos[:, :pairs], sin[:, :pairs])
    y = rotated(heads, cos, sin, interleaved)
    return join_heads(y) if x.ndim == 3 else y
