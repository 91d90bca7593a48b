"""A module's parameters as constants of its programs, and noticing when they change."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ._aliases import last_write, last_write_to
from ._sizes import TYPES

# Nothing counts a write through NumPy, or to a tensor made in inference mode. So each call also compares this many
# words of each parameter, which shows any change of the whole.
_SAMPLES = 16
_WHOLE_BYTES = 1 << 16  # vectors up to this size are compared whole: biases and norms are a tiny part of a model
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
    """Reads small vectors whole, and some words of the others in one go, as elements of an array over all memory."""

    def __init__(self, editions: Sequence[Edition]) -> None:
        self._vectors = [np.asarray(edition).data for edition in editions if edition.is_small]
        addresses = np.concatenate([np.zeros(0, np.intp), *(each.places for each in editions if not each.is_small)])
        low, high = (int(addresses.min()), int(addresses.max())) if addresses.size else (_WORD, _WORD)
        self._places = (addresses - low) // _WORD
        self._memory = np.asarray(
            SimpleNamespace(__array_interface__=_interface(low, ((high - low) // _WORD + 1,), None, _WORD))
        )

    def read(self) -> bytes:
        return b"".join([self._memory[self._places].data, *self._vectors])


class Edition:
    """A parameter while it has the same values. All graphs share it, and so its packs.

    It does not keep the memory alive: a program reads there only during a call that was given the parameter.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.edition, self.dtype = next(_numbers), np.dtype(TYPES[tensor.dtype])
        self.storage, self.last_write = weakref.ref(tensor.untyped_storage()), last_write_to(tensor)
        self.is_small = tensor.ndim <= 1 and tensor.is_contiguous() and tensor.nbytes <= _WHOLE_BYTES
        size = self.dtype.itemsize
        strides = tuple(stride * size for stride in tensor.stride())
        self.__array_interface__ = _interface(address_of(tensor), tuple(tensor.shape), strides, size)
        # Steps of the golden ratio fall on no row's or column's period.
        elements = np.append(np.arange(_SAMPLES - 1) * 0.6180339887 % 1 * tensor.numel(), tensor.numel() - 1)
        index = np.unravel_index(elements.astype(np.intp), tensor.shape or (1,))
        ends = address_of(tensor) + size - 1 + sum(i * stride for i, stride in zip(index, strides or (0,), strict=True))
        self.places = ends // _WORD * _WORD  # an aligned word never crosses into another page
        self.state = _versions([tensor]), self.last_write, Samples([self]).read()

    def array(self) -> np.ndarray:
        return np.asarray(self).view(self.dtype)


def _edition(tensor: torch.Tensor) -> Edition:
    key, new = (address_of(tensor), tensor.dtype, tensor.shape, tensor.stride()), Edition(tensor)
    old = _editions.get(key)
    if old and old.storage() is new.storage() and old.state == new.state:
        return old
    _editions[key] = new
    return new


class Parameters:
    """Those of one module, as they were when this was made. `forget` is called once any of them has died."""

    def __init__(self, tensors: Sequence[torch.Tensor], forget: Callable[[Any], Any]) -> None:
        self._last_write = last_write()
        self.editions = [_edition(tensor) for tensor in tensors]
        self._watches = [weakref.ref(tensor.untyped_storage(), forget) for tensor in tensors]
        self._samples = Samples(self.editions)
        self._seen = _versions(tensors), self._samples.read()

    def are_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """For tensors at the same addresses."""
        if (latest := last_write()) != self._last_write:
            if any(last_write_to(x) != each.last_write for x, each in zip(tensors, self.editions, strict=True)):
                return False
            self._last_write = latest
        return (_versions(tensors), self._samples.read()) == self._seen
