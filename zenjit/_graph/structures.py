"""Taking arguments and results apart into their arrays and their structure, and putting them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._tensors.arrays import Abstract
from .errors import Untraceable

LEAF = "array"


@dataclasses.dataclass(frozen=True)
class _Plain:
    """A value that counts by its type and its key."""

    kind: type
    key: Any
    value: Any = dataclasses.field(compare=False)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Abstract) or (hasattr(type(value), "__dlpack__"))


def flatten(value: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] = is_array) -> Any:
    """A hashable structure: LEAF, a plain value, or a type and its contents. The arrays go to `leaves`."""
    kind = type(value)
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, tuple | list):
        return kind, tuple([flatten(item, leaves, is_leaf) for item in value])
    if isinstance(value, dict):
        return kind, tuple([(flatten(key, []), flatten(item, leaves, is_leaf)) for key, item in value.items()])
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return kind, flatten({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, leaves, is_leaf)
    if isinstance(value, slice):
        return kind, flatten((value.start, value.stop, value.step), leaves, is_leaf)
    if isinstance(value, float | complex):
        return _Plain(kind, repr(value), value)  # -0.0 is not 0.0, and NaN is NaN
    if isinstance(value, set):
        return _Plain(kind, frozenset(value), set(value))
    if kind.__hash__ is None:
        raise Untraceable(f"an argument of type {kind.__name__}, which has no hash", "Pass arrays, tuples or numbers.")
    return _Plain(kind, value, value)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if isinstance(structure, _Plain):
        return structure.value
    kind, contents = structure
    if issubclass(kind, tuple | list):
        items = [unflatten(item, leaves) for item in contents]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if issubclass(kind, dict):
        made = kind.__new__(kind)
        made.update({unflatten(key, leaves): unflatten(item, leaves) for key, item in contents})
        return made
    if kind is slice:
        return slice(*unflatten(contents, leaves))
    made = object.__new__(kind)
    for name, item in unflatten(contents, leaves).items():
        object.__setattr__(made, name, item)
    return made
