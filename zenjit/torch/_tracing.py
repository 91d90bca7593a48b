"""Recording one operator in zenjit's graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._graph.formulas import converted, copied
from .._graph.nodes import Graph
from .._graph.traced import Traced, lifted
from .._tensors.arrays import asarray, freeze
from . import _elementwise, _layers  # noqa: F401 - they fill the table
from ._model import Op, Value
from ._moves import strided
from ._sizes import TYPES, Sizes, as_tensor, order_of
from ._table import LOWERINGS, NEVER_FOLDED, Options, Site, Unsupported, values_of

REFUSALS = (Unsupported, TypeError, ValueError, IndexError, OverflowError)  # of arguments, by a lowering or an operator


def is_lowered(op: Op) -> bool:
    return op.name in LOWERINGS or op.name == "as_strided"


def can_fold(op: Op) -> bool:
    """Whether it gives the same for the same arguments. Nobody knows that of a user's own operator."""
    is_pure = getattr(op.target, "namespace", "") in ("aten", "prims", "zenjit") and not op.is_random
    return is_pure and op.name not in NEVER_FOLDED


class Tracer:
    def __init__(self, graph: Graph, sizes: Sizes, options: Options) -> None:
        self.graph, self.sizes, self.options = graph, sizes, options
        self.values: dict[Value, Traced] = {}

    def __getitem__(self, value: Value) -> Traced:
        if value not in self.values:
            self.values[value] = lifted(self.graph, asarray(value.constant))
        return self.values[value]

    def record(self, op: Op, in_place: bool) -> None:
        """Raises one of `REFUSALS` if zenjit cannot do it."""
        self.graph.origin = op
        is_free = op.is_view and op.name in LOWERINGS
        if not is_free and can_fold(op) and all(self[value]._view.buffer.constant for value in op.reads):
            made = self._folded(op)
        else:
            made = self._strided(op) if op.name == "as_strided" else self._lowered(op, in_place)
        for value, x in op.paired(made):
            if x is None:
                raise Unsupported("zenjit gives only its first result")
            assert value.layout
            x = converted(lifted(self.graph, x), value.layout.dtype)
            if x.shape != self.sizes[value.layout][0]:
                raise Unsupported(f"zenjit's result would have shape {x.shape}")
            # A copy costs nothing, unless its source is an input, which may be written before the copy is read.
            if x._view.buffer.argument is not None and not (op.is_view or in_place or op.name == "copy_"):
                x = copied(x, x._view.order)
            self.values[value] = Traced(self.graph, x._view)

    def _lowered(self, op: Op, in_place: bool) -> Any:
        layout: Any = op.writes[0].layout
        site = Site(self.graph, layout.dtype, self.sizes[layout][0], self.options, TYPES.get(op.common_type), in_place)
        arguments, keywords = op.given(self.__getitem__, self.sizes.__getitem__)
        return LOWERINGS[op.name](site, *arguments, **keywords)

    def _strided(self, op: Op) -> Traced:
        """Only this operator sees how PyTorch would have laid out a tensor."""
        (source,) = op.reads
        (x, shape, strides, *offset), _ = op.given(self.__getitem__, self.sizes.__getitem__)
        if not source.maker:
            raise Unsupported("it may reach beyond its argument")
        own = self.sizes[source.layout][1]
        memory = copied(x.transpose(order_of(own)))
        laid_out = memory.transpose(np.argsort(order_of(own)))
        if any(n > 1 and a != b * x.itemsize for n, a, b in zip(x.shape, laid_out.strides, own, strict=True)):
            raise Unsupported("its argument has gaps")
        return strided(memory, shape, strides, sum(filter(None, offset)))

    def _folded(self, op: Op) -> Any:
        """Work on constants is PyTorch's, once for all traces."""

        def tensor(value: Value) -> torch.Tensor:
            return as_tensor(values_of(self[value]), self.sizes[value.layout][1])

        def make() -> Any:
            arguments, keywords = op.given(tensor, self.sizes.__getitem__)
            made = op.target(*arguments, **keywords)
            arrays = [asarray(part.clone() if op.is_view else part) for part in (made if op.has_several else [made])]
            freeze(*arrays)
            return arrays if op.has_several else arrays[0]

        views = [self[value]._view for value in op.reads]
        places = tuple((view.buffer.constant.key, view.offset, view.layout) for view in views)
        others = repr(op.given(lambda value: "tensor", self.sizes.__getitem__))
        return self.graph.constants.derived((op.target, places, others, torch.get_default_dtype()), make)
