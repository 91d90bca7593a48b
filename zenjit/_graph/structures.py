"""Taking arguments and results apart into their arrays and their structure, and putting them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._tensors.arguments import stored_arguments
from .._tensors.arrays import Abstract
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from .errors import Untraceable
from .packs import description_of

LEAF = "array"


@dataclasses.dataclass(frozen=True)
class _Plain:
    """A value that counts by its type and its key."""

    kind: type
    key: Any
    value: Any = dataclasses.field(compare=False)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Abstract) or (hasattr(type(value), "__dlpack__"))


def flatten(value: Any, leaves: list[Any], tensors: list[Any]) -> Any:
    """A hashable structure: LEAF, a plain value, or a type and its contents.

    The arrays go to `leaves`, a QuantizedArray's too. QuantizedArrays and PackedWeights go to `tensors`.
    """
    kind = type(value)
    if is_array(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, tuple | list):
        return kind, tuple([flatten(item, leaves, tensors) for item in value])
    if isinstance(value, dict):
        return kind, tuple([(flatten(key, [], []), flatten(item, leaves, tensors)) for key, item in value.items()])
    if kind is QuantizedArray:
        tensors.append(value)
        layout, arrays = stored_arguments(value)
        return kind, (layout, flatten(arrays, leaves, tensors))
    if isinstance(value, PackedWeight):
        tensors.append(value)
        return PackedWeight, description_of(value)
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return kind, flatten({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, leaves, tensors)
    if isinstance(value, slice):
        return kind, flatten((value.start, value.stop, value.step), leaves, tensors)
    if isinstance(value, float | complex):
        return _Plain(kind, repr(value), value)  # -0.0 is not 0.0, and NaN is NaN
    if isinstance(value, set):
        return _Plain(kind, frozenset(value), set(value))
    if kind.__hash__ is None:
        raise Untraceable(f"an argument of type {kind.__name__}, which has no hash", "Pass arrays, tuples or numbers.")
    return _Plain(kind, value, value)


def unflatten(structure: Any, leaves: Iterator[Any], tensor: Callable[[Any], Any]) -> Any:
    """`tensor` gives what stands for each of `tensors` in turn, from the rebuilt QuantizedArray, or None for a pack."""
    if structure is LEAF:
        return next(leaves)
    if isinstance(structure, _Plain):
        return structure.value
    kind, contents = structure
    if issubclass(kind, tuple | list):
        items = [unflatten(item, leaves, tensor) for item in contents]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if issubclass(kind, dict):
        made = kind.__new__(kind)
        made.update({unflatten(key, leaves, tensor): unflatten(item, leaves, tensor) for key, item in contents})
        return made
    if kind is QuantizedArray:
        return tensor(QuantizedArray._wrap(contents[0], unflatten(contents[1], leaves, tensor)))
    if kind is PackedWeight:
        return tensor(None)
    if kind is slice:
        return slice(*unflatten(contents, leaves, tensor))
    made = object.__new__(kind)
    for name, item in unflatten(contents, leaves, tensor).items():
        object.__setattr__(made, name, item)
    return made
