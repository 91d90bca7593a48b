"""Merging formula nodes, so that what one computes stays in registers for the next.

Two formulas *merge* if their loops can be one; what others still read stays an output. Where a formula reads only a
slice or a broadcast of another's result, it may *inline* the terms instead, and compute them again for itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...kernels import simd
from ...kernels.formulas.expression import REDUCTIONS
from ...kernels.formulas.schedule import cost
from ..formulas import FORMULA
from ..nodes import Graph, Node
from ..views import Buffer, View, rebased
from .groups import Group, Ref
from .spaces import common

# Beyond these a kernel is slow to compile and spills its registers, and one more pass over memory is little to add.
_MAX_TERMS, _MAX_COST = 128, 600
_MAX_STREAMS = 32  # inputs and outputs that are not scalars; a 27-point stencil fits
_CHEAP = 3  # instructions that cost no more to repeat than to store and load
_SIBLINGS = 3  # the nearest readers of an array that are tried, which keeps the pass linear

Unit = Group | Node


def _is_fusable(node: Node) -> bool:
    if node.operator is not FORMULA or 0 in node["shape"]:
        return False
    return all(view.dtype in simd.ELEMENTS for view in node.results)  # copies also take other types


def _views(unit: Unit, buffer: Buffer, written: bool) -> Iterator[View]:
    if isinstance(unit, Node):
        return (view for view in (unit.writes if written else unit.reads) if view.buffer is buffer)
    return (ref.view(unit.shape) for ref in (unit.outputs if written else unit.inputs) if ref.buffer is buffer)


def _streams(*groups: Group) -> int:
    return sum(any(ref.strides) for group in groups for refs in (group.inputs, group.outputs) for ref in refs)


class _Fusion:
    def __init__(self) -> None:
        self.units: dict[Unit, None] = {}
        self.readers: dict[Buffer, dict[Unit, None]] = defaultdict(dict)
        self.writers: dict[Buffer, dict[Unit, None]] = defaultdict(dict)
        self.unseen: dict[Buffer, int] = {}  # how many of its readers are yet to be added

    def add(self, node: Node) -> None:
        """Nodes come in order."""
        for buffer in {view.buffer for view in node.reads}:
            self.unseen[buffer] = self.unseen.get(buffer, len(buffer.readers)) - 1
        unit: Unit = Group(node) if _is_fusable(node) else node
        self.units[unit] = None
        for view in node.reads:
            self.readers[view.buffer][unit] = None
        for view in node.writes:
            self.writers[view.buffer][unit] = None
        if isinstance(unit, Group):
            self._take_makers(unit)

    def _take_makers(self, group: Group) -> None:
        # By buffer, as a merge may change the group's axes.
        for buffer in dict.fromkeys(ref.buffer for ref in group.inputs if self.writers.get(ref.buffer)):
            for ref in [ref for ref in group.inputs if ref.buffer is buffer]:
                maker = self._maker(group, ref) if ref in group.inputs else None
                if not isinstance(maker, Group) or maker.node.settings != group.node.settings:
                    continue
                outputs = [out for out in maker.outputs if out.buffer is buffer]
                if any(self._merge(maker, out, group, ref) for out in outputs):
                    group = maker
                else:
                    any(self._inline(maker, out, group, ref) for out in outputs)

    def take_siblings(self) -> None:
        """Merge formulas that read the same elements. It comes last, as it would stand in the way of better merges."""
        seen: dict[Buffer, list[Group]] = defaultdict(list)
        for group in sorted(self.units, key=lambda unit: unit.position):
            if not isinstance(group, Group) or len(group.terms) == 1 or group not in self.units:
                continue
            refs = [ref for ref in group.inputs if all(ref.strides)]
            pairs = (
                (other, theirs, ref)
                for ref in refs
                for other in seen[ref.buffer][-_SIBLINGS:]
                if other in self.units and other.node.settings == group.node.settings
                for theirs in other.inputs
                if theirs.buffer is ref.buffer and all(theirs.strides)
            )
            home = next((other for other, theirs, ref in pairs if self._merge(other, theirs, group, ref)), group)
            for ref in refs:
                if home not in seen[ref.buffer][-_SIBLINGS:]:
                    seen[ref.buffer].append(home)

    def _maker(self, group: Group, ref: Ref) -> Unit | None:
        """The last before it that writes any of these elements."""
        earlier = [unit for unit in self.writers[ref.buffer] if unit.position < group.position]
        if len(earlier) == 1:
            return earlier[0]
        view, latest = ref.view(group.shape), sorted(earlier, key=lambda unit: unit.position, reverse=True)
        return next((unit for unit in latest if any(map(view.overlaps, _views(unit, ref.buffer, True)))), None)

    def _is_touched(self, ref: Ref, shape: Any, after: Group, before: Group, written: bool) -> bool:
        """Whether a unit between these two writes it, or else reads it."""
        for unit in (self.writers if written else self.readers).get(ref.buffer, ()):
            between = after.position < unit.position < before.position
            if between and any(map(ref.view(shape).overlaps, _views(unit, ref.buffer, written))):
                return True
        return False

    def _can_move(self, group: Group, first: Group, second: Group) -> bool:
        """Whether one of these two can go where the other is."""
        for refs, written in ((group.inputs, True), (group.outputs, True), (group.outputs, False)):
            for ref in refs:
                if self._is_touched(ref, group.shape, first, second, written):
                    return False
        return True

    def _fits(self, first: Group, second: Group) -> bool:
        if len(first.terms) + len(second.terms) > _MAX_TERMS or first.cost + second.cost > _MAX_COST:
            return False
        refs = len(first.inputs) + len(first.outputs) + len(second.inputs) + len(second.outputs)
        return refs <= _MAX_STREAMS or _streams(first, second) <= _MAX_STREAMS

    def _merge(self, first: Group, link: Ref, second: Group, other: Ref) -> bool:
        """Make the second a part of the first, in axes where these two views are the same."""
        if link[:3] != other[:3] or not self._fits(first, second) or first.position > second.position:
            return False
        shape, reduced, wanted = first.shape, first.reduced, second.reduced
        inputs, outputs, reads, writes = first.inputs, first.outputs, second.inputs, second.outputs
        if (shape, link) != (second.shape, other):
            if not (both := common(shape, link.strides, second.shape, other.strides)):
                return False
            shape = both.shape
            reduced, wanted = reduced and both.first.parts(reduced), wanted and both.second.parts(wanted)
            if wanted and second.searches and list(wanted) != sorted(wanted):  # it counts in the order of the axes
                return False
            wanted = wanted and tuple(sorted(wanted))
            inputs, outputs = ({r.embedded(both.first): t for r, t in refs.items()} for refs in (inputs, outputs))
            reads, writes = ({r.embedded(both.second): t for r, t in refs.items()} for refs in (reads, writes))
            if any(ref.idle not in ((), reduced or wanted) for ref in (*outputs, *writes)):
                return False
        if None not in (reduced, wanted) and reduced != wanted:
            return False
        if _clash(outputs, reads, shape) or _clash(writes, (*inputs, *outputs), shape):
            return False
        if not self._can_move(second, first, second):
            if not self._can_move(first, first, second):
                return False
            first.position = second.position

        first.shape, first.reduced = shape, wanted if reduced is None else reduced
        first.inputs, first.outputs, first.is_changed = inputs, outputs, True
        self._remove(second)
        known = {t: outputs[ref] if ref in outputs else self._read(first, ref) for ref, t in reads.items()}
        first.copy_terms(second.terms, range(len(second.terms)), known)
        for ref, t in writes.items():
            outputs[ref], self.writers[ref.buffer][first] = known[t], None
        self._drop_unread(first)
        return True

    def _inline(self, maker: Group, out: Ref, group: Group, ref: Ref) -> bool:
        """Have the group compute for itself what it reads of this output."""
        view, dense, root = ref.view(group.shape), out.view(maker.shape), maker.outputs[out]
        is_only = not self.unseen[ref.buffer] and len(self.readers[ref.buffer]) == 1 and ref.buffer.is_temporary
        is_once = is_only and all(ref.strides) and sum(r.buffer is ref.buffer for r in group.inputs) == 1
        terms = maker.ancestors([root], math.inf if is_once and len(maker.outputs) == 1 else _CHEAP)
        if not terms or any(maker.terms[t].op in REDUCTIONS for t in terms):
            return False
        if ref.dtype != out.dtype or out.idle or not dense.is_dense:
            return False
        sources = [source for source, t in maker.inputs.items() if t in terms]
        extra = sum(cost(maker.terms[t]) for t in terms)
        if len(group.terms) + len(terms) > _MAX_TERMS or group.cost + extra > _MAX_COST:
            return False
        if _streams(group) + len(sources) > _MAX_STREAMS or not (is_once or _is_light(sources, out, maker.shape)):
            return False
        moved: dict[int, Ref] = {}
        for source in sources:
            if not (new := rebased(view, dense, whole := source.view(maker.shape))):
                return False
            new_ref = moved[maker.inputs[source]] = Ref(source.buffer, source.dtype, new.offset, new.strides)
            if any(map(whole.overlaps, _views(maker, source.buffer, True))):
                return False
            if self._is_touched(source, maker.shape, maker, group, True) or _clash(
                [new_ref], group.outputs, group.shape
            ):
                return False

        self._remove(group)
        self.units[group] = None
        old, inputs, outputs = group.cleared()
        inlined = group.copy_terms(maker.terms, terms, {t: self._read(group, new) for t, new in moved.items()})
        known = {t: inlined[root] if r == ref else self._read(group, r) for r, t in inputs.items()}
        group.copy_terms(old, range(len(old)), known)
        for written, t in outputs.items():
            group.outputs[written], self.writers[written.buffer][group] = known[t], None
        self._drop_unread(maker)
        return True

    def _read(self, group: Group, ref: Ref) -> int:
        self.readers[ref.buffer][group] = None
        return group.input(ref)

    def _remove(self, group: Group) -> None:
        del self.units[group]
        for ref in group.inputs:
            self.readers[ref.buffer].pop(group, None)
        for ref in group.outputs:
            self.writers[ref.buffer].pop(group, None)

    def _drop_unread(self, group: Group) -> None:
        for ref in list(group.outputs):
            buffer = ref.buffer
            unread = buffer.is_temporary and not self.unseen.get(buffer, len(buffer.readers))
            if unread and all(reader.position <= group.position for reader in self.readers[buffer]):
                del group.outputs[ref]
                self.writers[buffer].pop(group, None)
                group.is_changed = True
        if not group.outputs:
            self._remove(group)

    def tidy(self) -> None:
        """Drop what inlining has left unused."""
        for group in sorted(self.units, key=lambda unit: unit.position, reverse=True):
            if isinstance(group, Group):
                self._drop_unread(group)
                before = {ref.buffer for ref in group.inputs}
                group.prune()
                for buffer in before - {ref.buffer for ref in group.inputs}:
                    self.readers[buffer].pop(group, None)


def _clash(these: Any, those: Any, shape: tuple[int, ...]) -> bool:
    """Whether one of each overlap, other than element for element."""
    pairs = [(a, b) for a in these for b in those if a.buffer is b.buffer and a != b]
    return bool(pairs) and any(a.view(shape).overlaps(b.view(shape)) for a, b in pairs)


def _is_light(sources: list[Ref], out: Ref, shape: tuple[int, ...]) -> bool:
    """Whether reading these again and again costs no more than reading the output would."""
    if not shape:
        return True
    inner = min(range(len(shape)), key=lambda axis: abs(out.strides[axis]))
    large = [ref for ref in sources if all(ref.strides)]
    return len(large) <= 1 and all(ref.strides[inner] in (0, simd.itemsize(ref.dtype)) for ref in sources)


def fuse(graph: Graph) -> None:
    fusion, nodes = _Fusion(), list(graph)
    for node in nodes:
        fusion.add(node)
    fusion.tidy()
    fusion.take_siblings()
    changed = [unit for unit in fusion.units if isinstance(unit, Group) and unit.is_changed]
    same = {unit if isinstance(unit, Node) else unit.node for unit in fusion.units} - {unit.node for unit in changed}
    for node in nodes:
        if node not in same:
            graph.remove(node)
    for group in changed:
        graph.add(group.as_node())
