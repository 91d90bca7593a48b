"""Sizes that PyTorch has left open, the layouts made of them, and tensors that have those layouts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .._tensors.arrays import to_torch
from ..kernels.simd.lazy import lazy

_TYPE_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
TYPES = {getattr(torch, name): name for name in _TYPE_NAMES.split()}
_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COMBINATIONS: dict[str, Any] = {"Add": sum, "Mul": math.prod, "Max": max, "Min": min}
Shape = tuple[int, ...]


def _as_function(formula: Any) -> Callable[[Mapping[Any, Any]], Any]:
    """SymPy's own substitution would take a tenth of a small decoder's time."""
    if formula.is_Symbol:
        return operator.itemgetter(formula)
    if formula.is_Integer:
        number = int(formula)
        return lambda symbols: number
    if not (combine := _COMBINATIONS.get(type(formula).__name__)) or not formula.is_integer:
        return formula.xreplace
    parts = [_as_function(part) for part in formula.args]
    return lambda symbols: combine([part(symbols) for part in parts])


@dataclass(frozen=True)
class Size:
    """A number that follows from a call's sizes."""

    formula: Any  # SymPy's
    kind: type

    @lazy
    def _function(self) -> Callable[[Mapping[Any, Any]], Any]:
        return _as_function(self.formula)

    def at(self, symbols: Mapping[Any, Any]) -> Any:
        return self.kind(self._function(symbols))


def size_of(number: Any) -> Any:
    """A plain number stays as it is."""
    if type(number) not in _KINDS:
        return number
    formula, kind = number.node.expr, _KINDS[type(number)]
    return Size(formula, kind) if formula.free_symbols else kind(formula)


def symbols_in(items: Any) -> frozenset[Any]:
    return frozenset().union(*(item.formula.free_symbols for item in items if type(item) is Size))


@dataclass(frozen=True, eq=False)
class Layout:
    """Of a tensor, as eager PyTorch would have it."""

    dtype: str
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    symbols: frozenset[Any]  # of its shape


_interned = lru_cache(maxsize=4096)(lambda dtype, shape, strides: Layout(dtype, shape, strides, symbols_in(shape)))


def layout_of(example: Any) -> Layout | None:
    """None for what no NumPy array can stand for."""
    if not isinstance(example, torch.Tensor) or example.dtype not in TYPES or example.device.type != "cpu":
        return None
    if example.layout != torch.strided or example.is_nested or example.is_neg():
        return None
    return _interned(TYPES[example.dtype], tuple(map(size_of, example.shape)), tuple(map(size_of, example.stride())))


class Sizes(dict[Any, Any]):
    """For one call: each `Size`'s value, and each `Layout`'s shape and strides."""

    def __init__(self, symbols: Mapping[Any, Any]) -> None:
        self.symbols = symbols

    def __missing__(self, key: Any) -> Any:
        symbols = self.symbols
        if type(key) is Size:
            return key.at(symbols)
        shape = tuple([n.at(symbols) if type(n) is Size else n for n in key.shape])
        self[key] = found = shape, tuple([n.at(symbols) if type(n) is Size else n for n in key.strides])
        return found


def order_of(strides: Shape) -> list[int]:
    """The axes, from the outermost."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def as_tensor(array: np.ndarray, strides: Shape | None) -> torch.Tensor:
    """With these strides, since PyTorch's views and a caller's code count on them. It is copied only for that."""
    if min(array.strides, default=0) < 0:
        array = array.copy()
    elif not array.flags.writeable:  # PyTorch has no such tensors, but the graph's operators write to none
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)
    tensor = to_torch(array)
    if strides is None or tensor.stride() == strides:
        return tensor
    if all(size == 1 or have == want for size, have, want in zip(array.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(array.shape, strides)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    moved = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype, device="cpu")
    return moved.copy_(distinct).as_strided(array.shape, strides)
