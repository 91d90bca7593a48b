"""The table of lowerings: for each ATen operator, the NumPy or zenjit code that does its work on traced arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._graph.formulas import converted
from .._graph.functions.arguments import typed, working_type
from .._graph.nodes import Graph
from .._graph.traced import Traced
from ._sizes import Shape

Array = Any  # a traced array
Lowering = Callable[..., Any]  # of a `Site` and the operator's own arguments
LOWERINGS: dict[str, Lowering] = {}
NEVER_FOLDED: set[str] = set()  # these cost nothing as they are, and PyTorch would fill memory for them


class Options(NamedTuple):
    precision: str | None = None
    weights: str | None = None
    block_size: int | None = None
    quantize_input: bool = False


class Site(NamedTuple):
    """What a lowering knows beside its arguments. Its result is converted to `dtype` afterwards."""

    graph: Graph
    dtype: str  # of the first result that is used, as is `shape`
    shape: Shape
    options: Options
    common_type: str | None = None  # of a comparison
    in_place: bool = False  # whether the first argument may be overwritten

    def typed(self, x: Any, dtype: str | None = None) -> Array:
        """An array or a number in the result's type."""
        return typed(self.graph, x, dtype or self.dtype)

    def wide(self, x: Any) -> Array:
        """In the type of the result's arithmetic: 16-bit floats are rounded only once, at the end."""
        return typed(self.graph, x, working_type(self.dtype))


class Unsupported(Exception):
    """With these arguments, the operator stays in PyTorch."""


def lowers(*names: str, folded: bool = True) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        NEVER_FOLDED.update(() if folded else names)
        return function

    return register


def widened(x: Traced) -> Array:
    return converted(x, working_type(x.dtype))


def values_of(x: Any) -> Any:
    """Of a constant, else None."""
    constant = x._view.buffer.constant if isinstance(x, Traced) else None
    return constant and constant.read(x._view)
