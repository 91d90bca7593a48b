"""Indexing and joining quantized arrays along their first axis. Every value stays as it is."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from ..dispatch.planners.quantization import Layout
from ..kernels.formats import KINDS
from ..kernels.quant.codes import FOUR_BIT, NARROW_CODES
from .arrays import Abstract
from .narrow import widened
from .nibbles import pack_nibbles, take_nibbles
from .stored import Stored

Q = TypeVar("Q", bound=Stored)


def _first_axis_groups(q: Stored, positions: Any) -> Any:
    """Where the parameters of these indices of the first axis lie."""
    index = q._arrays[-1]
    if index is not None and q._layout.axis == 0:
        return index[positions]
    return positions // max(min(q.block_size[0], len(q)), 1)


def _parameters(q: Stored, key: Any) -> list[Any]:
    return [None if p is None else p[key, ...] for p in q._arrays[1:-1]]


def _checked_key(key: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(key, tuple):
        rest = key[1:]
        if len([k for k in key if k is not ...]) > len(shape) or (key[:1] == (...,) and rest):
            raise IndexError(f"a QuantizedArray of shape {shape} is indexed on its first axis only, got {key!r}")
        if not all(k is ... or (isinstance(k, slice) and k == slice(None)) for k in rest):
            raise IndexError(f"a QuantizedArray is indexed on its first axis only, got {key!r}; dequantize it first")
        key = key[0] if key else ...
    if key is ... or (shape and isinstance(key, slice)):
        return key
    picks: Any = key if isinstance(key, Abstract) else np.asarray(key)
    if not shape or picks.ndim > 1 or (picks.size and picks.dtype.kind not in ("iub" if picks.ndim else "iu")):
        raise IndexError(
            f"a QuantizedArray of shape {shape} takes an integer, a slice, or a list of integers or booleans "
            f"for its first axis, got {key!r}"
        )
    if isinstance(picks, Abstract):
        if key.dtype == bool:
            picks._refuse("a boolean index, since the result's shape depends on its values", "Index with integers.")
        return picks
    return int(picks) if not picks.ndim else picks if picks.size else picks.astype(np.intp)


def take(q: Q, key: Any) -> Q:
    key = _checked_key(key, q.shape)
    if key is ...:
        return q
    if isinstance(key, Abstract):
        ids: Any = key
        q = q._wrap(q._layout, tuple(None if a is None else np.asarray(a, like=ids) for a in q._arrays))
        return _taken(q, ids) if ids.ndim else _taken(_taken(q, ids[None]), 0)
    if isinstance(key, int) and q.ndim > 2:  # a matrix of a stack keeps its packing from one use to the next
        return q._view(_taken, key)
    return _taken(q, key)


def _positions(key: Any, length: int) -> np.ndarray:
    """`np.arange(length)[key]`, at the cost of the result alone."""
    if isinstance(key, slice):
        return np.arange(*key.indices(length))
    if isinstance(key, Abstract):
        return np.asarray(np.arange(length), like=key)[key]  # type: ignore[call-overload]
    np.broadcast_to(0, length)[key]  # NumPy says what is out of range
    picks = np.asarray(key)
    return np.flatnonzero(picks) if picks.dtype == bool else np.asarray(picks.astype(np.intp) % max(length, 1))


def _taken(q: Q, key: Any) -> Q:
    q = widened(q) if q._layout.axis == 0 else q  # a part of a row may start anywhere in a byte or a block
    (code, shape, block, axis), (stored, scale, *_, index) = q._layout, q._arrays
    repacking = code in FOUR_BIT and axis == 0
    codes = take_nibbles(stored, _positions(key, shape[0])) if repacking else stored[key, ...]
    if isinstance(key, int):
        parameters = _parameters(q, _first_axis_groups(q, key % shape[0]))
        shape, block, last = shape[1:], block[1:], axis - 1
    else:
        run = range(shape[0])[key] if isinstance(key, slice) else None
        consecutive = index is None or axis > 0
        if consecutive and scale is not None and len(scale) == 1:
            size, groups = max(len(codes), 1), slice(None)
        elif consecutive and block[0] == 1:
            size, groups = 1, key
        elif consecutive and run and run.step == 1 and run.start % block[0] == 0:
            size, groups = block[0], slice(run.start // block[0], run[-1] // block[0] + 1)
        else:
            size, groups = 1, _first_axis_groups(q, _positions(key, shape[0]))
        parameters = _parameters(q, groups)
        shape, block, last = (len(codes), *shape[1:]), (size, *block[1:]), axis
    if axis == 0:
        codes, last, index = pack_nibbles(codes) if repacking else codes, len(shape) - 1, None
    return q._wrap(Layout(code, shape, block, last), (codes, *parameters, index))


def _with_new_axis(q: Q) -> Q:
    code, shape, block, axis = q._layout
    arrays = (None if array is None else array[None] for array in q._arrays[:-1])
    return q._wrap(Layout(code, (1, *shape), (1, *block), axis + 1), (*arrays, q._arrays[-1]))


def _traits(q: Stored) -> dict[str, Any]:
    """What the parts of one array must share."""
    return {
        "dtype": q._layout.code,
        "shape after the first axis": q.shape[1:],
        "block_size after the first axis": tuple(map(min, q.block_size[1:], q.shape[1:])),
        "scale shape after the first axis": None if q._arrays[1] is None else q._arrays[1].shape[1:],
    }


def _joined_parameter(parts: list[Any], scales: list[np.ndarray]) -> np.ndarray | None:
    types = {part.dtype for part in parts if part is not None}
    if not types:
        return None
    dtype = next(iter(types)) if len(types) == 1 else np.int32 if all(t.kind in "iu" for t in types) else np.float32
    return np.concatenate(
        [np.zeros(s.shape, dtype) if p is None else p.astype(dtype) for p, s in zip(parts, scales, strict=True)]
    )


def _joinable(parts: list[Q]) -> list[Q]:
    """Narrow codes stay so if whole rows are joined. GGUF's kinds that are only plain codes join with such."""
    codes, axes = zip(*((q._layout.code, q._layout.axis) for q in parts), strict=True)
    if len(set(codes)) > 1:
        return [
            widened(q) if code in KINDS and KINDS[code].is_plain else q for q, code in zip(parts, codes, strict=True)
        ]
    return list(map(widened, parts)) if codes[0] in NARROW_CODES and (0 in axes or len(set(axes)) > 1) else parts


def _concatenated(parts: list[Q]) -> Q:
    parts = _joinable(parts)
    # A group index along the first axis becomes a scale for each index.
    parts = [_taken(q, slice(None)) if q._layout.axis == 0 and q._arrays[-1] is not None else q for q in parts]
    first = parts[0]
    (code, shape, block, axis), index = first._layout, first._arrays[-1]
    for position, q in enumerate(parts):
        for (name, have), want in zip(_traits(q).items(), _traits(first).values(), strict=True):
            if have != want:
                raise ValueError(f"array {position} has {name} {have}, but array 0 has {want}; they must agree")
        if not np.array_equal(q._arrays[-1], index) or (index is not None and q._layout.axis != axis):
            raise ValueError(f"array {position} and array 0 differ in group_index, and an array has only one")
    if code in FOUR_BIT and any(q._layout.axis != axis or axis == 0 for q in parts):
        codes, axis = pack_nibbles(np.concatenate([q._nibbles() for q in parts])), len(shape) - 1
    else:
        codes = np.concatenate([q._arrays[0] for q in parts])
    # The largest block that straddles no boundary between parts or between their own blocks.
    edges = [*map(len, parts[:-1]), *(q.block_size[0] for q in parts if q.block_size[0] < len(q))]
    size = math.gcd(*edges) or len(parts[-1]) or 1
    columns = zip(*(_parameters(q, _first_axis_groups(q, np.arange(0, len(q), size))) for q in parts), strict=True)
    scales, *others = map(list, columns)
    layout = Layout(code, (sum(map(len, parts)), *shape[1:]), (size, *block[1:]), axis)
    return first._wrap(layout, (codes, *(_joined_parameter(p, scales) for p in (scales, *others)), index))


def joined(stacking: bool, arrays: Any, axis: Any = 0, out: Any = None, **keywords: Any) -> Any:
    """`np.stack` or `np.concatenate`, or None where the result is not to stay quantized."""
    parts = list(arrays)
    if out is not None or keywords.get("dtype") is not None or not all(isinstance(q, Stored) for q in parts):
        return None
    if not parts or axis not in (0, -parts[0].ndim - stacking):
        return None
    if not stacking and not all(q.ndim for q in parts):
        return None  # NumPy says what is wrong
    return _concatenated([_with_new_axis(q) for q in parts] if stacking else parts)
