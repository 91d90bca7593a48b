"""Sums of products of traced arrays, as matrix products and formulas."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._checks import chosen_precision, compute_type
from .._ops.products import matmul
from ..dispatch.machine import settings
from ..kernels.quant.codes import SMALL_INTEGERS
from ..kernels.simd import FLOATS, is_float
from .formulas import converted, elementwise, reduction
from .subscripts import Labels, Subscripts, of_matmul
from .traced import Traced, view_in

_MOST_FOR_BEST_ORDER = 5  # operands; the search for the best order grows factorially


class Factor(NamedTuple):
    """An array whose axes have distinct labels."""

    x: Traced
    labels: Labels

    @property
    def by_stride(self) -> list[str]:
        return [self.labels[axis] for axis in self.x._view.order]

    def size_of(self, labels: Sequence[str]) -> int:
        return math.prod(self.x.shape[self.labels.index(label)] for label in labels if label in self.labels)

    def arranged(self, labels: Sequence[str]) -> Traced:
        """A view with these axes. Those that it lacks have size 1."""
        view = self.x._view
        own = dict(zip(self.labels, zip(view.shape, view.strides, strict=True), strict=True))
        shape, strides = (tuple(own.get(label, (1, 0))[n] for label in labels) for n in range(2))
        return Traced(self.x._graph, replace(view, shape=shape, strides=strides))

    def can_merge(self, labels: Sequence[str]) -> bool:
        return len(self.arranged(labels)._view.runs()) == 1


def _factor(x: Traced, labels: Labels) -> Factor:
    """A repeated label takes the diagonal, and axes of size 1 go."""
    view = view_in(x._graph, x)
    sizes = {label: size for label, size in zip(labels, view.shape, strict=True) if size != 1}
    strides = tuple(sum(s for own, s in zip(labels, view.strides, strict=True) if own == label) for label in sizes)
    return Factor(Traced(x._graph, replace(view, shape=tuple(sizes.values()), strides=strides)), tuple(sizes))


def _summed(factor: Factor, kept: Collection[str], dtype: str) -> Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in kept)
    if not axes:
        return factor
    x = converted(factor.x, dtype)
    total = x.any(axes, keepdims=True) if dtype == "bool" else reduction("sum", dtype, x, axes)
    labels = tuple(label for label in factor.labels if label in kept)
    return Factor(Factor(total, factor.labels).arranged(labels), labels)


def _by_formula(a: Factor, b: Factor, kept: Sequence[str], dtype: str) -> Factor:
    labels = tuple(dict.fromkeys((*(label for label in kept if label in a.labels + b.labels), *a.by_stride, *b.labels)))
    sides = (Factor(converted(side.x, dtype), side.labels).arranged(labels) for side in (a, b))
    terms = elementwise(a.x._graph, "logical_and" if dtype == "bool" else "multiply", dtype, *sides)
    return _summed(Factor(terms, labels), kept, dtype)


def _suits_gemm(a: Traced, b: Traced, dtype: str) -> bool:
    return is_float(dtype) or all(x._view.dtype in (*SMALL_INTEGERS, "bool") for x in (a, b))


def _by_gemm(a: Traced, b: Traced, dtype: str, precision: Any) -> Traced:
    a, b = (converted(x, "uint8") if x.dtype == bool else x for x in (a, b))
    if not is_float(dtype):
        largest = a.shape[-1] * SMALL_INTEGERS[a._view.dtype] * SMALL_INTEGERS[b._view.dtype]
        return converted(matmul(a, b, dtype="int32" if largest < 2**31 else "int64"), dtype)
    a, b = (x if x._view.dtype in (*FLOATS, *SMALL_INTEGERS) else converted(x, compute_type(dtype)) for x in (a, b))
    if a._view.dtype == b._view.dtype == dtype in FLOATS:
        return matmul(a, b, precision=precision)
    return converted(matmul(a, b, precision=precision, dtype=dtype if dtype in FLOATS else "float32"), dtype)


def _multiplied(a: Factor, b: Factor, kept: Sequence[str], dtype: str, final: str, precision: Any) -> Factor:
    """`kept` has the labels that are not summed, best in that order. A matrix product rounds to `final`."""
    a, b = _summed(a, (*kept, *b.labels), dtype), _summed(b, (*kept, *a.labels), dtype)
    rows, columns = ([k for k in kept if k in own.labels and k not in other.labels] for own, other in ((a, b), (b, a)))
    inner = [label for label in a.labels if label not in kept]
    rounds = dtype == "float32" and chosen_precision(settings.current(), precision) != "f32"
    if not inner or not (rows or columns or rounds) or not _suits_gemm(a.x, b.x, dtype):
        return _by_formula(a, b, kept, dtype)
    # The right side is the one that can be packed ahead, or else the one with the result's last axis.
    left, right = (bool(side.x._view.buffer.constant) and bool(own) for side, own in ((a, rows), (b, columns)))
    if left if left != right else rows and (not columns or kept.index(rows[-1]) > kept.index(columns[-1])):
        a, b, rows, columns = b, a, columns, rows
    batch = [label for label in kept if label in a.labels and label in b.labels]
    inner = [label for label in max(a, b, key=lambda side: side.x.size).by_stride if label in inner]
    if not b.can_merge(columns) and b.can_merge(stored := [label for label in b.by_stride if label in columns]):
        columns = stored
    # Rows need no merging: `matmul` takes any strides between them.
    leading, k = (*batch, *(rows or ["rows"])), a.size_of(inner)
    x = a.arranged((*leading, *inner))
    w = b.arranged((*(leading[:-1] if batch else ()), *inner, *columns))
    x = x.reshape(*x.shape[: len(leading)], k)
    w = w.reshape(*w.shape[: w.ndim - len(inner + columns)], k, b.size_of(columns))
    y = _by_gemm(x, w, final, precision)
    shape = (*y.shape[: len(batch + rows)], *b.arranged(columns).shape)
    return Factor(y.reshape(shape), (*batch, *rows, *columns))


def _order(factors: Sequence[Factor], output: Labels) -> list[tuple[int, ...]]:
    """Which factors to take from the list at each step. Their product goes to its end."""
    if len(factors) < 3:
        return [tuple(range(len(factors)))]
    numbers = {label: n for n, label in enumerate(dict.fromkeys(label for f in factors for label in f.labels))}
    arguments: list[Any] = []
    for factor in factors:
        arguments += [np.broadcast_to(0, factor.x.shape), [numbers[label] for label in factor.labels]]
    search = "optimal" if len(factors) <= _MOST_FOR_BEST_ORDER else "greedy"
    wanted = [numbers[label] for label in output if label in numbers]
    return np.einsum_path(*arguments, wanted, optimize=(search, sys.maxsize))[0][1:]


def sum_type(dtype: str, operands: Sequence[Any]) -> str:
    """The type of partial results."""
    if not is_float(dtype):
        return dtype
    exact = all(isinstance(x, Traced) and x._view.dtype in SMALL_INTEGERS for x in operands)
    return "int64" if exact else compute_type(dtype)


def contracted(subscripts: Subscripts, operands: Sequence[Traced], dtype: str, precision: Any = None) -> Traced:
    """Integers wrap. With nothing to compute, it is a view."""
    inputs, _ = subscripts.fitted([x.shape for x in operands])
    working, output = sum_type(dtype, operands), subscripts.output
    if len(operands) == 2 and all(x.ndim for x in operands) and _suits_gemm(operands[0], operands[1], dtype):
        a, b = operands
        summed = subscripts.summed_axis
        if subscripts == of_matmul(a.ndim, b.ndim) or (summed == -2 and a.shape[-1] == b.shape[-2]):
            return _by_gemm(a, b, dtype, precision)
    factors = [_factor(x, labels) for x, labels in zip(operands, inputs, strict=True)]
    for step in _order(factors, output):
        result, *taken = (factors[n] for n in step)
        factors = [factor for n, factor in enumerate(factors) if n not in step]
        while taken:
            other = taken.pop()
            later = [label for factor in (*factors, *taken) for label in factor.labels]
            kept = list(dict.fromkeys((*output, *later)))
            result = _multiplied(result, other, kept, working, working if factors or taken else dtype, precision)
        factors.append(result)
    result = _summed(factors[0], output, working)
    return Factor(converted(result.x, dtype), result.labels).arranged(output)
