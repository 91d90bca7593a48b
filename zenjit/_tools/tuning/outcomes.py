"""What a call leaves behind: the arrays that it may write, and whether two calls agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..._chains import PostOp
from ..._tensors.arrays import view_of
from ..._tensors.quantized import QuantizedArray

_ROUNDED_TO = {"bf16": "bfloat16", "fast": "bfloat16", "f16": "float16", "int16": "float16"}  # by `precision`


def leaves(value: Any) -> Iterator[Any]:
    """What containers hold, with tensors as arrays."""
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, partial):
        value = [value.args, value.keywords]
    elif dataclasses.is_dataclass(type(value)) and not isinstance(value, PostOp):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, np.ndarray):
        yield np.asarray(value)
    else:
        yield view_of(value, "an argument") if hasattr(type(value), "__dlpack__") else value


class Saved:
    """An array, and the contents that each call starts from."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.original = self.start = array.copy(order="K")

    def holds(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and np.may_share_memory(value, self.array)

    def changed(self) -> bool:
        return not same_bits(self.array, self.start)

    def restore(self) -> None:
        np.copyto(self.array, self.start)


def writable(*values: Any) -> list[Saved]:
    found = (leaf for leaf in leaves(values) if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject)
    return [Saved(array) for array in {id(array): array for array in found}.values() if array.flags.writeable]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"{'u' if a.itemsize in (1, 2, 4, 8) else 'V'}{a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))


def difference(actual: Any, expected: Any, precisions: set[Any]) -> str:
    """How two leaves differ beyond the rounding of their types and of these precisions. Empty if they do not."""
    if isinstance(actual, QuantizedArray) and isinstance(expected, QuantizedArray):
        if found := difference(actual.scale, expected.scale, precisions):
            return found
        actual, expected = actual.codes, expected.codes
        if actual.shape == expected.shape and "int" in expected.dtype.name:  # rounding can move a code by one
            return "in its codes" if (abs(actual.astype(np.int64) - expected.astype(np.int64)) > 1).any() else ""
    numbers = np.ndarray | np.generic | int | float | complex
    if not isinstance(actual, numbers) or not isinstance(expected, numbers):
        if hasattr(actual, "__array__") and hasattr(expected, "__array__"):
            return difference(np.asarray(actual), np.asarray(expected), precisions)
        comparable = type(expected).__eq__ is not object.__eq__
        return "in value" if type(actual) is not type(expected) or (comparable and actual != expected) else ""
    a, b = np.asarray(actual), np.asarray(expected)
    if a.shape != b.shape:
        return f"in shape: {a.shape}, not {b.shape}"
    inexact = [array.dtype.name for array in (a, b) if array.dtype.kind == "c" or "float" in array.dtype.name]
    if not inexact:
        return f"in {count:,} of {b.size:,} elements" if (count := np.count_nonzero(a != b)) else ""
    if a.dtype == b.dtype and same_bits(a, b):
        return ""
    if isinstance(expected, float) and not isinstance(expected, np.generic):
        inexact.append("float32")  # a Python float does not say what it was computed in
    return _float_difference(a, b, max(map(_allowed, [*inexact, *filter(None, map(_ROUNDED_TO.get, precisions))])))


def _allowed(dtype: str) -> float:
    """Sums taken in another order keep half their digits. A narrow type is summed in float32 and rounded once."""
    eps = float(ml_dtypes.finfo(dtype).eps)
    return 4 * eps if np.dtype(dtype).itemsize < 4 else eps**0.5


@np.errstate(all="ignore")
def _float_difference(a: np.ndarray, b: np.ndarray, allowed: float) -> str:
    a, b = (array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel() for array in (a, b))
    sizes = abs(b[np.isfinite(b) & (b != 0)])
    # A sum near zero has the error of a typical one. The median is not swayed by a mask's huge values.
    wrong = ~np.isclose(a, b, allowed, allowed * (np.median(sizes) if sizes.size else 0), equal_nan=True)
    if not wrong.any():
        return ""
    return f"in {wrong.sum():,} of {b.size:,} elements, by up to {abs(a - b)[wrong].max():.2g}"
