"""From a model to programs. There is one, unless a shape or a branch depends on data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._decoding import Decoder, pasts_of
from ._model import FAULTS, Model, Node
from ._parts import Part, pass_on, static_reads
from ._table import CONSTANT, LOWERINGS


def cuts_of(model: Model, outputs: Sequence[str]) -> tuple[list[list[str]], set[str]]:
    """The shapes, axes and conditions that depend on data, in lists that each need those before them to be known.

    Also the tensors that are data: those that have no values while they are traced.
    """
    data, cuts = {*model.inputs, *model.generators}, defaultdict[int, dict[str, None]](dict)
    depth = defaultdict[str, int](int)  # how many cuts lie before a tensor
    for node in model.needed_for(outputs):
        awaited = [name for name in static_reads(node) if name in data]
        for name in awaited:
            cuts[depth[name]][name] = None
        level = max((depth[name] + (name in awaited) for name in node.reads), default=0)
        depth.update(dict.fromkeys(filter(None, node.outputs), level))
        if LOWERINGS[node.op].engine != CONSTANT and data.intersection(node.inputs):
            data.update(filter(None, node.outputs))
    return [list(cuts[level]) for level in sorted(cuts)], data


class Runner:
    """Gives some of a model's outputs. A value that decides a shape is computed first, and then picks the trace."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        cuts, data = cuts_of(model, outputs)
        self._generators, self._first, ready = model.generators, list[Part](), {*model.inputs, *model.generators}
        for tensors in cuts:
            if wanted := [name for name in tensors if name not in ready]:
                self._first.append(part := Part(model, model.needed_for(wanted, ready), ready, wanted))
                ready |= data.intersection(name for node in part.nodes for name in node.outputs)
        last = Part(model, model.needed_for(outputs, ready), ready, outputs)
        pass_on(self._first, data, list(last.reads))
        self._last = Decoder(last, pasts) if (pasts := pasts_of(last)) else last

    def __call__(self, values: dict[str, Any]) -> list[np.ndarray]:
        """`values` holds the model's inputs, and takes what passes between the parts."""
        for name, generator in self._generators.items():
            values[name] = generator.integers(2**64, size=1, dtype=np.uint64)
        try:
            for part in self._first:
                values.update(zip(part.outputs, part(values), strict=True))
            return self._last(values)
        except FAULTS as error:
            if isinstance(origin := getattr(error, "origin", None), Node):
                raise origin.failure(error) from error
            raise
