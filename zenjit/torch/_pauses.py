"""The work that Python does in a program's pauses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._graph.pauses import Pause, pause
from .._tensors.arrays import asarray
from ._layers import attend
from ._model import Op, Value
from ._simplifying import ATTENTION
from ._sizes import Sizes, as_tensor
from ._tracing import REFUSALS, Tracer


class Call:
    """The sizes of one call, and the values that Python has: each an array or a tensor, whichever it was made as."""

    def __init__(self, sizes: Sizes, values: dict[Value, Any]) -> None:
        self.sizes, self.values = sizes, values

    def array(self, value: Value) -> np.ndarray:
        found = self.values.get(value, value.constant)
        return found if type(found) is np.ndarray else asarray(found)

    def tensor(self, value: Value) -> Any:
        found = self.values.get(value, value.constant)
        if type(found) is np.ndarray and value.layout:
            found = self.values[value] = as_tensor(found, self.sizes[value.layout][1])
        return found

    def in_pytorch(self, op: Op) -> None:
        arguments, keywords = op.given(self.tensor, self.sizes.__getitem__)
        self.values.update(op.paired(op.target(*arguments, **keywords)))

    def on_arrays(self, op: Op) -> None:
        """For what a decoder does in every layer. PyTorch would wake its own threads, which then spin."""
        arguments, keywords = op.given(self.array, self.sizes.__getitem__)
        if op.name == ATTENTION:
            try:
                self.values.update(op.paired(attend(None, *arguments, **keywords)))
            except REFUSALS:
                self.in_pytorch(op)
            return
        (result,) = op.writes
        out = self.values[result] = np.empty(self.sizes[result.layout][0], result.layout.dtype)  # type: ignore[union-attr]
        if parts := [part for part in arguments[0] if part.size]:
            np.concatenate(parts, *arguments[1:], out=out, casting="unsafe")


class Stage:
    """Operators that run in one pause."""

    def __init__(self, ops: Sequence[Op], takes: list[Value], gives: list[Value], keeps: set[Value]) -> None:
        """It `takes` values from the program, `gives` it others, and `keeps` some for later pauses or as outputs."""
        self.ops, self.takes, self.gives, self.keeps = ops, takes, gives, keeps
        self.steps: list[tuple[Callable[[Call, Any], None], Any]] = [(Call.in_pytorch, op) for op in ops]
        viewed = set(keeps)
        for op in reversed(ops):
            viewed.update(op.reads if op.is_view and viewed.intersection(op.writes) else ())
        self._copied = viewed.intersection(takes)  # the program will use their memory again
        self._dropped = [value for value in (*takes, *(v for op in ops for v in op.writes)) if value not in keeps]

    def __call__(self, call: Call, *arrays: np.ndarray) -> list[np.ndarray]:
        call.values.update(zip(self.takes, arrays, strict=True))
        for value in self._copied:
            call.values[value] = call.values[value].copy("K")
        for run, what in self.steps:
            run(call, what)
        given = [call.array(value) for value in self.gives]
        for value in self._dropped:
            call.values.pop(value, None)
        return given

    def record(self, tracer: Tracer, why: str) -> None:
        name = ", ".join(dict.fromkeys(map(str, self.ops)))
        results = [(tracer.sizes[value.layout][0], value.layout.dtype) for value in self.gives if value.layout]
        made = pause(tracer.graph, Pause(self, name, why), [tracer[value] for value in self.takes], results)
        tracer.values.update(zip(self.gives, made, strict=True))
