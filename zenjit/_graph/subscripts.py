"""Each of NumPy's products as the labels of its operands' axes and of its result's."""

from __future__ import annotations

import operator
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..kernels.simd.lazy import lazy

Labels = tuple[str, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's numbers for them
_remembered = lru_cache(maxsize=1024, typed=True)


@dataclass(frozen=True)
class Subscripts:
    inputs: tuple[Labels, ...]
    output: Labels
    broadcasts_sums: bool = False  # whether an axis of size 1 may be summed against a longer one, as in `einsum`

    def fitted(self, shapes: Sequence[Sequence[int]]) -> tuple[list[Labels], dict[str, int]]:
        """The inputs' labels, with a new one for each axis that is broadcast; and each label's size."""
        sizes: dict[str, int] = {}
        for labels, shape in zip(self.inputs, shapes, strict=True):
            own = dict(zip(labels, shape, strict=True))
            for label, size in zip(labels, shape, strict=True):
                known = sizes.setdefault(label, size)
                stretches = 1 in (known, size) and (self.broadcasts_sums or label in self.output)
                if own[label] != size or (known != size and not stretches):
                    listed = " and ".join(str(tuple(shape)) for shape in shapes)
                    other = own[label] if own[label] != size else known
                    raise ValueError(f"shapes {listed} are not aligned: an axis of size {size} meets one of {other}")
                sizes[label] = size if known == 1 else known
        inputs = [
            tuple(label if size == sizes[label] else f"{label}/{n}" for label, size in zip(labels, shape, strict=True))
            for n, (labels, shape) in enumerate(zip(self.inputs, shapes, strict=True))
        ]
        return inputs, {label: sizes.get(label, 1) for labels in inputs for label in labels}

    @lazy
    def summed_axis(self) -> int | None:
        """Of the second operand, if this is `a @ b` (-2, or 0 for a vector) or `a @ b.mT` (-1)."""
        if len(self.inputs) != 2 or not all(0 < len(labels) == len(set(labels)) for labels in self.inputs):
            return None
        (*rows, k), b = self.inputs
        if k in self.output or k not in b[-2:]:
            return None
        columns, batch = [label for label in b[-2:] if label != k], list(b[:-2])
        if batch:
            short, long = sorted((rows[:-1], batch), key=len)
            rows = long + rows[-1:] if long[len(long) - len(short) :] == short else [k]
        if (*rows, *columns) != self.output:
            return None
        return b.index(k) - len(b) if columns else 0


def _numbered(prefix: str, count: int) -> Labels:
    """Counted from the last, so that those of two operands line up as in broadcasting."""
    return tuple(f"{prefix}{n}" for n in range(-count, 0))


@_remembered
def _paired(a: int, b: int, left: tuple[int, ...], right: tuple[int, ...]) -> Subscripts:
    first, second = _numbered("a", a), list(_numbered("b", b))
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    output = (*(label for label in first if label not in second), *(label for label in second if label not in first))
    return Subscripts((first, tuple(second)), output)


def of_dot(a: int, b: int) -> Subscripts:
    """Here and below, `a` and `b` are the operands' numbers of axes."""
    return _paired(a, b, (-1,), (max(b - 2, 0),)) if a and b else _paired(a, b, (), ())


def of_inner(a: int, b: int) -> Subscripts:
    return _paired(a, b, (-1,), (-1,)) if a and b else _paired(a, b, (), ())


def of_tensordot(a: int, b: int, axes: Any) -> Subscripts:
    try:
        sides: Any = axes if hasattr(axes, "__len__") else (range(-operator.index(axes), 0), range(axes))
        left, right = ([*map(operator.index, side if hasattr(side, "__len__") else [side])] for side in sides)
    except (TypeError, ValueError):
        raise TypeError(f"axes must be a count, or a pair of axes or of lists of them, got {axes!r}") from None
    if len(left) != len(right):
        raise ValueError(f"axes must name as many of a as of b, got {axes!r}")
    return _paired(a, b, normalize_axis_tuple(left, a, "axes"), normalize_axis_tuple(right, b, "axes"))


@_remembered
def of_vecdot(a: int, b: int, axis: int) -> Subscripts:
    inputs = []
    for ndim in (a, b):
        place, rest = normalize_axis_index(axis, ndim), _numbered(".", ndim - 1)
        inputs.append((*rest[:place], "k", *rest[place:]))
    return Subscripts(tuple(inputs), _numbered(".", max(a, b) - 1))


@_remembered
def of_matmul(a: int, b: int) -> Subscripts:
    if not a or not b:
        raise ValueError("matmul's operands must have at least one axis")
    rows, columns = ("m",) * (a > 1), ("n",) * (b > 1)
    inputs = (*_numbered(".", a - 2), *rows, "k"), (*_numbered(".", b - 2), "k", *columns)
    return Subscripts(inputs, (*_numbered(".", max(a, b) - 2), *rows, *columns))


def of_chain(ndims: Sequence[int]) -> Subscripts:
    """`multi_dot`: matrices, of which the first and the last may be vectors."""
    if len(ndims) == 2:
        return of_dot(*ndims)
    if len(ndims) < 2 or not {ndims[0], ndims[-1]} <= {1, 2} or set(ndims[1:-1]) != {2}:
        raise ValueError("multi_dot takes two or more matrices, of which the first and the last may be vectors")
    inputs: list[Labels] = [(str(n), str(n + 1)) for n in range(len(ndims))]
    inputs[0], inputs[-1] = inputs[0][-ndims[0] :], inputs[-1][: ndims[-1]]
    return Subscripts(tuple(inputs), inputs[0][:-1] + inputs[-1][1:])


def _is_number(item: Any) -> bool:
    return isinstance(item, Integral) and 0 <= int(item) < len(_LETTERS)


def _spelled(sublist: Any) -> str:
    if not isinstance(sublist, Iterable) or not all(item is ... or _is_number(item) for item in sublist):
        raise ValueError(f"subscripts must be a string, or lists of `...` and numbers below {len(_LETTERS)}")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def separated(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """`einsum`'s arguments, in either form, as a string and the operands."""
    if len(arguments) < 2:
        raise ValueError("einsum takes subscripts and at least one operand")
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    output = f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(_spelled, arguments[1::2])) + output, arguments[:-1:2]


def _term(text: str, extra: int) -> Labels:
    """With `extra` axes in place of its ellipsis."""
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"subscripts must be letters, with at most one '...' in a term, got {text!r}")
    return (*before, *_numbered(".", extra if dots else 0), *after)


@_remembered
def of_einsum(text: str, *ndims: int) -> Subscripts:
    given, arrow, wanted = text.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ndims):
        raise ValueError(f"subscripts {text!r} are for {len(terms)} operands, but there are {len(ndims)}")
    inputs = tuple(_term(term, ndim - len(term) + 3) for term, ndim in zip(terms, ndims, strict=True))
    for n, (labels, ndim) in enumerate(zip(inputs, ndims, strict=True)):
        if len(labels) != ndim:
            raise ValueError(f"operand {n} has {ndim} axes, which its subscripts {terms[n]!r} do not fit")
    extra = max(sum(label not in _LETTERS for label in labels) for labels in inputs)
    output = _term(wanted if arrow else "..." + "".join(c for c in _LETTERS if given.count(c) == 1), extra)
    if arrow and extra and "..." not in wanted:
        raise ValueError(f"the output of subscripts {text!r} needs a '...' for the operands' other axes")
    if len(set(output)) < len(output) or not set(output) <= {label for labels in inputs for label in labels}:
        raise ValueError(f"each output subscript of {text!r} must appear once there, and also in an input")
    return Subscripts(inputs, output, broadcasts_sums=True)
