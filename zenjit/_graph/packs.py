"""Packs that come with a function's arguments: of a `PackedWeight`, or of a `QuantizedArray` that serves as a weight.

Which of its forms a pack gives depends on the operator that asks. So a trace notes each request, and each call puts
the same ones to its own arguments. The answers are further arguments of the program.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._tensors.arguments import Arguments, remembered_form
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.program.operands import name_of
from ..dispatch.runtime import pool
from .errors import Untraceable
from .nodes import Graph
from .traced import Traced
from .views import Buffer, View

Finder = Callable[[Sequence[Any]], Any]  # from a call's QuantizedArrays and PackedWeights


def description_of(packed: PackedWeight) -> Hashable:
    """All that operators look at before they ask for a form."""
    return packed._op, packed._groups, packed._shape, packed._dtype, packed._quantization is not None, packed._by_column


class Requests:
    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        self.graph, self.examples = graph, examples
        self.finders: list[Finder] = []
        self.buffers: list[Buffer] = []

    def stand_in(self, place: int, traced: QuantizedArray | None) -> Any:
        """What the function gets for one of the examples."""
        origin = Origin(self, lambda tensors: tensors[place])
        if traced is None:
            return origin.pack()
        traced._origin = origin
        return traced

    def add(self, find: Finder) -> Arguments:
        self.finders.append(find)
        description, arrays = find(self.examples)
        return description, tuple(None if array is None else self._argument(array) for array in arrays)

    def _argument(self, array: np.ndarray) -> Traced:
        self.buffers.append(Buffer(argument=-1))  # numbered once the results are
        return Traced(self.graph, View(self.buffers[-1], name_of(array.dtype), array.shape, array.strides, 0, False))


def answers(finders: Sequence[Finder], tensors: Sequence[Any]) -> tuple[Hashable, list[np.ndarray]]:
    """The arrays, and a key of their forms. Values can decide those, as a constant zero point does."""
    found = [find(tensors) for find in finders]
    key = tuple([(description, pool.signature(pool.state, *arrays)) for description, arrays in found])
    return key, [array for _, arrays in found for array in arrays if array is not None]


class Origin(NamedTuple):
    """The way to an argument, or to a view or a pack of it."""

    requests: Requests
    find: Finder

    def then(self, step: Callable[..., Any], *more: Any) -> Origin:
        find = self.find
        return Origin(self.requests, lambda tensors: step(find(tensors), *more))

    def pack(self) -> PackedWeight:
        return GivenPack(self)


class GivenPack(PackedWeight):
    __slots__ = ("_origin",)

    def __init__(self, origin: Origin) -> None:
        self._describe_as(origin.find(origin.requests.examples))
        self._origin = origin

    def _ask(self, method: str, *more: Any) -> Any:
        return self._origin.requests.add(self._origin.then(remembered_form, settings.current(), method, *more).find)

    def _for_product(self, *how: Any) -> Any:
        return self._ask("_for_product", *how)

    def _for_convolution(self, method: Any) -> Any:
        return self._ask("_for_convolution", method)

    def _for_lookup(self) -> Any:
        return self._ask("_for_lookup")

    def unpack(self) -> NoReturn:
        raise Untraceable("unpack() of an argument", "Unpack it outside the function.")
