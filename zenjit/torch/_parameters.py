"""A module's parameters as constants of its programs, and noticing when they change."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ._sizes import TYPES

# A write through `.data`, or to a tensor made in inference mode, is not counted in the tensor's version. So each call
# also compares this many words of each parameter, which shows any change of the whole.
_SAMPLES = 16
_WORD = 4
_numbers = itertools.count()
_editions: weakref.WeakValueDictionary[Any, Edition] = weakref.WeakValueDictionary()
address_of = torch.Tensor.data_ptr


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _interface(address: int, shape: Any, strides: Any, itemsize: int) -> dict[str, Any]:
    return {"data": (address, True), "shape": shape, "strides": strides, "typestr": f"u{itemsize}", "version": 3}


class Samples:
    """Reads some words of several arrays in one go, as elements of one that spans all memory."""

    def __init__(self, places: Sequence[np.ndarray]) -> None:
        addresses = np.concatenate([np.zeros(0, np.intp), *places])
        low, high = (int(addresses.min()), int(addresses.max())) if addresses.size else (_WORD, _WORD)
        self._places = (addresses - low) // _WORD
        self._memory = np.asarray(
            SimpleNamespace(__array_interface__=_interface(low, ((high - low) // _WORD + 1,), None, _WORD))
        )

    def read(self) -> bytes:
        return self._memory[self._places].tobytes()


class Edition:
    """A parameter while it has the same values. All graphs share it, and so its packs.

    It does not keep the memory alive: a program reads there only during a call that was given the parameter.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.edition, self.dtype = next(_numbers), np.dtype(TYPES[tensor.dtype])
        self.storage, self.version = weakref.ref(tensor.untyped_storage()), _versions([tensor])
        size = self.dtype.itemsize
        strides = tuple(stride * size for stride in tensor.stride())
        self.__array_interface__ = _interface(address_of(tensor), tuple(tensor.shape), strides, size)
        # Steps of the golden ratio fall on no row's or column's period.
        elements = np.append(np.arange(_SAMPLES - 1) * 0.6180339887 % 1 * tensor.numel(), tensor.numel() - 1)
        index = np.unravel_index(elements.astype(np.intp), tensor.shape or (1,))
        ends = address_of(tensor) + size - 1 + sum(i * stride for i, stride in zip(index, strides or (0,), strict=True))
        self.places = ends // _WORD * _WORD  # an aligned word never crosses into another page
        self.sample = Samples([self.places]).read()

    def array(self) -> np.ndarray:
        return np.asarray(self).view(self.dtype)


def _edition(tensor: torch.Tensor) -> Edition:
    key, new = (address_of(tensor), tensor.dtype, tensor.shape, tensor.stride()), Edition(tensor)
    old = _editions.get(key)
    if old and old.storage() is new.storage() and (old.version, old.sample) == (new.version, new.sample):
        return old
    _editions[key] = new
    return new


class Parameters:
    """Those of one module, as they were when this was made. `forget` is called once any of them has died."""

    def __init__(self, tensors: Sequence[torch.Tensor], forget: Callable[[Any], Any]) -> None:
        self.editions = [_edition(tensor) for tensor in tensors]
        self._watches = [weakref.ref(tensor.untyped_storage(), forget) for tensor in tensors]
        self._samples = Samples([edition.places for edition in self.editions])
        self._seen = _versions(tensors), self._samples.read()

    def are_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """For tensors at the same addresses."""
        return (_versions(tensors), self._samples.read()) == self._seen
