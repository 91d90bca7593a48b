"""The bytes that an operator's call has to read and write: of each argument only what the result depends on."""

import inspect
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..._chains import PostOp
from ..._checks import chosen_precision
from ..._custom.kernel import Launch
from ..._tensors.arguments import stored_arguments
from ..._tensors.arrays import as_array
from ..._tensors.packed import PackedWeight
from ..._tensors.quantized import QuantizedArray
from ...dispatch.machine import settings

Arguments = dict[str, Any]
Shares = dict[str, float]  # by argument, the part of it that is moved; 1 for the others

_OPERATOR_MODULES = ("zenjit._ops.", "zenjit._graph.products", "zenjit.integer", "zenjit.genomics")
# Sequences, but not input.
_SETTINGS = {"out", "axis", "block_size", "kernel_size", "stride", "padding", "dilation", "axes", "size"}


def _shape(item: Any) -> tuple[int, ...]:
    return item.shape if isinstance(item, QuantizedArray | PackedWeight) else as_array(item, "an argument").shape


def _nbytes(item: Any, precision: Any = None) -> int:
    if item is None or isinstance(item, str | int | float | type | np.dtype | np.generic):
        return 0
    if isinstance(item, PostOp):
        return _nbytes(item.arrays)
    if isinstance(item, QuantizedArray):
        return _nbytes(stored_arguments(item)[1])
    if isinstance(item, PackedWeight):
        return item._bytes_read(precision)
    if isinstance(item, list | tuple) and not (item and isinstance(item[0], int | float | np.generic)):
        return sum(_nbytes(part, precision) for part in item)
    if callable(item):
        return 0
    return distinct_bytes(as_array(item, "an argument"))


def distinct_bytes(array: np.ndarray) -> int:
    low, high = np.lib.array_utils.byte_bounds(array)  # windows overlap, and a broadcast axis repeats
    distinct = prod(size for size, stride in zip(array.shape, array.strides, strict=True) if stride or not size)
    return min(distinct * array.itemsize, high - low)


def named(ids: Any, count: int) -> float:
    """The share of this many that the ids name. -1 names nothing."""
    return int((np.unique(as_array(ids, "ids")) >= 0).sum()) / max(count, 1)


def _named(ids: Any, of: Any) -> float:
    return named(ids, _shape(of)[0])


def keys_used(queries: int, keys: int, lengths: Any, window: int | None) -> float:
    """The share of them that attention reads."""
    used = np.asarray(keys if lengths is None else as_array(lengths, "key_lengths"), np.int64)
    return float(np.minimum(used, queries + (window or keys) - 1).sum()) / max(keys * used.size, 1)


def _experts(given: Arguments, result: Any) -> Shares:
    share = _named(given["expert_ids"], given["gate_up"])
    return dict.fromkeys(("gate_up", "down", "gate_up_bias", "down_bias"), share)


def _groups(given: Arguments, result: Any) -> Shares:
    if given["group_sizes"] is not None:
        sizes = as_array(given["group_sizes"], "group_sizes")
        return dict.fromkeys(("weights", "bias"), np.count_nonzero(sizes) / max(sizes.size, 1))
    for name in ("weights", "bias"):  # lists, whose members differ in size
        if given[name] is not None:
            given[name] = [item for item, rows in zip(given[name], result, strict=True) if prod(_shape(rows))]
    return {}


def _window(given: Arguments, result: Any) -> Shares:
    queries, keys = _shape(given["q"])[-2], _shape(given["k"])[-2]
    return dict.fromkeys("kv", keys_used(queries, keys, given["key_lengths"], given["window"]))


def _sliding(given: Arguments, result: Any) -> Shares:
    """A stride longer than the filter passes over pixels."""
    taps = _shape(given["weight"])[:2] if "weight" in given else np.broadcast_to(given["kernel_size"], 2).tolist()
    axes = zip(_shape(given["x"])[-3:-1], _shape(result)[-3:-1], taps, strict=True)
    return {"x": prod(min(1, out * kernel / max(size, 1)) for size, out, kernel in axes)}


_SHARES: dict[str, Callable[[Arguments, Any], Shares]] = {
    "embedding": lambda given, result: {"table": _named(given["ids"], given["table"])},
    "embedding_bag": lambda given, result: {"table": _named(given["indices"], given["table"])},
    "fused_add_rms_norm": lambda given, result: {"residual": 2},  # it is written too
    "fused_moe": _experts,
    "group_matmul": _groups,
    "attention": _window,
    **dict.fromkeys(("conv2d", "max_pool2d", "avg_pool2d"), _sliding),
}


def bytes_moved(op: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments, result: Any) -> float | None:
    """None unless `op` is one of zenjit's operators or a launch: what another function reads is unknown."""
    if isinstance(op, Launch):
        arrays = [as_array(x, "an argument") for x in (*args, *kwargs.values()) if getattr(x, "ndim", 0)]
        return sum(map(distinct_bytes, arrays))
    if not inspect.isfunction(op) or not (op.__module__ or "").startswith(_OPERATOR_MODULES):
        return None
    if not (written := _nbytes(result)):
        return 0
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    given |= given.pop("keywords", {})
    shares = _SHARES[op.__name__](given, result) if op.__name__ in _SHARES else {}
    precision = chosen_precision(settings.current(), given["precision"]) if "precision" in given else None
    read = (shares.get(name, 1) * _nbytes(item, precision) for name, item in given.items() if name not in _SETTINGS)
    return written + sum(read)
