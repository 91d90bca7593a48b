"""Counting the writes through `parameter.data`, which PyTorch leaves out of the parameter's version.

Each `.data` is a new tensor with a version of its own. So `nn.Parameter` gets a `data` property that gives what
PyTorch's does, and follows that version for as long as the tensor lives.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

_DATA: Any = torch.Tensor.data
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")
_stamps = itertools.count(1)
_last_writes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of the storages that are watched
_living: set[_Alias] = set()
_last_write = 0


class _Alias:
    def __init__(self, data: torch.Tensor) -> None:
        self._storage, self._version = weakref.ref(data.untyped_storage()), data._version
        self._witness = data.detach()  # it shares the version,
        self._witness.data = _NOTHING  # and now keeps no memory alive
        self._watch = weakref.ref(data, self._end)

    def look(self) -> None:
        global _last_write
        version = self._witness._version
        if version != self._version and (storage := self._storage()) is not None:
            _last_writes[storage] = _last_write = next(_stamps)
            self._version = version

    @torch.compiler.disable
    def _end(self, _: Any) -> None:
        self.look()
        _living.discard(self)


@torch.compiler.disable
def _data(parameter: torch.nn.Parameter) -> torch.Tensor:
    data = _DATA.__get__(parameter)
    is_plain = type(data) is torch.Tensor and data.layout == torch.strided and not data.is_inference()
    if is_plain and data.untyped_storage() in _last_writes:
        _living.add(_Alias(data))
    return data


def last_write() -> int:
    """A number that changes with each write through the `.data` of any parameter that is watched."""
    for alias in tuple(_living):
        alias.look()
    return _last_write


def last_write_to(tensor: torch.Tensor) -> int:
    """The same for one parameter, as of the latest `last_write()`. It is watched from now on."""
    if "data" not in vars(torch.nn.Parameter):
        torch.nn.Parameter.data = property(_data, _DATA.__set__, _DATA.__delete__)
    return _last_writes.setdefault(tensor.untyped_storage(), 0)
