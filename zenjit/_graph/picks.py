"""Recording gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._call import Operator
from ..dispatch.planners import indexing
from ..dispatch.program.operands import broadcast_shapes
from .formulas import copied
from .traced import Traced, add_node, destination, view_in
from .views import View, fresh

GATHER = Operator("gather", "x indices", indexing.gather, takes_results=True)
SCATTER = Operator("scatter", "x values indices", indexing.scatter, updates=(0,), takes_results=True)


@dataclass(frozen=True)
class Pick:
    """Elements of an array that indices choose. `spread` is its view as `planners/indexing.py` describes."""

    x: Traced
    spread: View
    ids: Sequence[Traced]  # each broadcasts to `shape`
    axes: tuple[int, ...]
    mode: str = "raise"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spread.shape[: -len(self.ids)]

    def read(self, into: View | None = None) -> Traced:
        graph = self.x._graph
        view_in(graph, self.x)
        inputs = [self.spread, *(view_in(graph, each) for each in self.ids)]
        result = into or fresh(self.shape, self.spread.dtype)
        return add_node(graph, GATHER, (self.mode, self.axes), inputs, [result])[0]

    def write(self, value: Traced, op: str = "") -> None:
        graph, into = self.x._graph, destination(self.x)
        source, *ids = (
            copied(each)._view if each._view.overlaps(into) else view_in(graph, each) for each in (value, *self.ids)
        )
        extra = source.ndim - len(self.shape)
        if extra > 0 and set(source.shape[:extra]) == {1}:
            source = replace(source, shape=source.shape[extra:], strides=source.strides[extra:])
        inputs = [self.spread, source.broadcast_to(self.shape, "the value"), *ids]
        add_node(graph, SCATTER, (self.mode, self.axes, op), inputs, [])


def across(x: Traced, ids: dict[int, Traced], place: int, names: Sequence[int] = (), mode: str = "raise") -> Pick:
    """Index these axes together. The indices' shape goes at `place` among the others."""
    try:
        common = broadcast_shapes(*(each.shape for each in ids.values()))
    except ValueError:
        shapes = " ".join(str(each.shape) for each in ids.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    view = x._view.transpose(*(axis for axis in range(x.ndim) if axis not in ids), *ids)
    spread = replace(
        view,
        shape=(*view.shape[:place], *common, *view.shape[place:]),
        strides=(*view.strides[:place], *[0] * len(common), *view.strides[place:]),
    )
    behind = (1,) * (x.ndim - len(ids) - place)
    aligned = [Traced(x._graph, view_in(x._graph, each).view(each.shape + behind)) for each in ids.values()]
    return Pick(x, spread, aligned, tuple(names or ids), mode)


def along(x: Traced, ids: Traced, axis: int) -> Pick:
    """As `take_along_axis` does."""
    view = x._view
    try:
        shape = broadcast_shapes(view.sliced(axis, 0, 1).shape, ids.shape)
    except ValueError:
        raise IndexError(
            f"shape mismatch: indices of shape {ids.shape} do not fit an array of shape {x.shape}"
        ) from None
    rest = view.sliced(axis, 0, 1).broadcast_to(shape, "the array")
    spread = replace(rest, shape=(*shape, view.shape[axis]), strides=(*rest.strides, view.strides[axis]))
    return Pick(x, spread, [ids], (axis,))


class Mirror:
    """Keeps a gathered copy in step with its array while a function is traced, where NumPy would have given a view."""

    def __init__(self, pick: Pick) -> None:
        self.pick, self.copy = pick, pick.read()
        self._writes_seen = len(pick.spread.buffer.writers)
        self._busy = False
        pick.x._graph.mirrors[self.copy._view.buffer] = self

    def before_use(self) -> None:
        if self._busy:
            return
        source = view_in(self.pick.x._graph, self.pick.x)  # which may be a mirror too
        writers = list(source.buffer.writers)
        if any(source.overlaps(view) for node in writers[self._writes_seen :] for view in node.writes):
            self._busy = True
            self.pick.read(self.copy._view)
            self._busy = False
        self._writes_seen = len(writers)

    def after_write(self) -> None:
        if not self._busy:
            self._busy = True
            self.pick.write(self.copy)
            self._busy, self._writes_seen = False, len(self.pick.spread.buffer.writers)
