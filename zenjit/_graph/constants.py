"""The arrays that a traced function finds outside its arguments."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..dispatch.program.operands import name_of
from .views import Buffer, View


def chain(array: Any) -> list[np.ndarray]:
    """The array, and those that it is a view of."""
    return [array, *chain(array.base)] if isinstance(array, np.ndarray) else []


class Constant:
    """A dense array that all of a function's traces share. It is copied only if a program reads it as it is."""

    def __init__(self, array: np.ndarray, settled: bool, key: Hashable) -> None:
        self.array, self._settled, self.key = array, settled, key

    def frozen(self) -> np.ndarray:
        """Its values for good, with the same strides."""
        if not self._settled:
            self.array, self._settled = np.array(self.array, order="K"), True
        return self.array

    def read(self, view: View) -> np.ndarray:
        """The values of a view of it, for a pass to use at once."""
        flat = self.array.ravel("K").view(np.uint8)
        return np.ndarray(view.shape, view.dtype, flat, view.offset, view.strides)


class Constants:
    """A function's table of them."""

    def __init__(self) -> None:
        self.steady: dict[int, np.ndarray] = {}  # owners of memory that cannot change during a trace, by id
        self._by_place: dict[Hashable, Constant] = {}
        self._by_content: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()
        self.buffers: dict[Constant, Buffer] = {}  # of the trace in hand
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Something made once, such as a pack. Keyed by constants' keys, it keeps none of their values alive."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def view(self, array: np.ndarray) -> View:
        distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        constant = self._constant(distinct)
        values = constant.array
        buffer = self.buffers.setdefault(constant, Buffer(values.nbytes, constant=constant))
        whole = View(buffer, name_of(values.dtype), values.shape, values.strides, writeable=False)
        return whole if distinct.shape == array.shape else whole.broadcast_to(array.shape, "")

    def _constant(self, array: np.ndarray) -> Constant:
        owners = chain(array)
        immutable = not any(owner.flags.writeable for owner in owners)
        if immutable or id(owners[-1]) in self.steady:
            key: Hashable = array.ctypes.data, array.dtype, array.shape, array.strides
            if key not in self._by_place:
                self.steady[id(owners[-1])] = owners[-1]  # so that no other array takes its address
                dense = View(None, name_of(array.dtype), array.shape, array.strides).is_dense
                self._by_place[key] = (
                    Constant(array, immutable, key) if dense else Constant(np.array(array, order="K"), True, key)
                )
            return self._by_place[key]
        # One that the function has made, and may yet change.
        copy = np.array(array, order="K")
        key = copy.dtype, copy.shape, copy.strides, hashlib.sha256(copy.ravel("K").view(np.uint8).data).digest()
        return self._by_content.setdefault(key, Constant(copy, True, key))
