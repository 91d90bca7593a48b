"""The arrays that a traced function finds outside its arguments."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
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


@dataclass(eq=False)
class _Shared:
    value: Any
    owner: Any = None  # of the memory that its key names, so that no other array takes that address


class Constants:
    """A function's table of them. An entry lives as long as any trace that used it."""

    def __init__(self) -> None:
        self._shared: weakref.WeakValueDictionary[Hashable, _Shared] = weakref.WeakValueDictionary()
        self._by_content: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()
        # Of the trace in hand:
        self.steady: dict[int, np.ndarray] = {}  # owners of memory that cannot change meanwhile, by id
        self.buffers: dict[Constant, Buffer] = {}
        self._used: set[_Shared] = set()

    def end_trace(self) -> object:
        """What the trace must hold on to."""
        used, self.steady, self.buffers, self._used = self._used, {}, {}, set()
        return used

    def derived(self, key: Hashable, make: Callable[[], Any], owner: Any = None) -> Any:
        """Something made once, such as a pack. Keyed by constants' keys, it keeps none of their values alive."""
        shared = self._shared.get(key) or self._shared.setdefault(key, _Shared(make(), owner))
        self._used.add(shared)
        return shared.value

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
            # An owner that knows when its memory changes counts the editions of it.
            edition = getattr(owners[-1].base, "edition", None)
            key: Hashable = array.ctypes.data, array.dtype, array.shape, array.strides, edition
            if View(None, name_of(array.dtype), array.shape, array.strides).is_dense:
                return self.derived(key, lambda: Constant(array, immutable, key), owners[-1])
            return self.derived(key, lambda: Constant(np.array(array, order="K"), True, key), owners[-1])
        # One that the function has made, and may yet change.
        copy = np.array(array, order="K")
        key = copy.dtype, copy.shape, copy.strides, hashlib.sha256(copy.ravel("K").view(np.uint8).data).digest()
        return self._by_content.setdefault(key, Constant(copy, True, key))
