"""The loops that run a formula.

They take a *strip* of neighbouring rows at a time, and go along it in *runs*. Within a run, vectors lie either along
each row or across the rows. What a run adds to a reduction is merged into a state in memory, one for each row, so
the terms between two passes always have their vectors across the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import simd
from ..lang import Bytes, Record, Table, Task, kernel
from ..lang.staging import is_rehearsing
from ..simd import Value
from .expression import Formula
from .folds import State, chosen
from .operations import apply
from .places import Axes, read, write
from .schedule import Access, Pass, Schedule, needed, schedule_of


class Cuts(Record):
    """A task takes `batch` strips, and one of the `parts` of their rows."""

    width: int  # rows of a strip
    strips: int
    batch: int
    run: int  # elements
    runs: int  # of a whole row
    share: int  # runs of a part
    parts: int


class Room(Record):
    """A strip's memory: in scratch, or where its passes are phases of their own, its share of `lasting`."""

    lasting: Bytes
    nbytes: int
    pitch: int  # bytes of a value for each row
    kept_start: int
    kept_pitch: int  # bytes of a kept term
    kept_length: int  # elements along which its vectors lie, padded to whole vectors


class _Strip:
    """Emits the code for one strip. Addresses are integers."""

    def __init__(
        self, schedule: Schedule, operands: Table, kept: Axes, reduced: Axes, cuts: Cuts, room: Room, scratch: Bytes
    ) -> None:
        self.schedule, self.terms, self.accesses = schedule, schedule.formula.terms, schedule.accesses
        self.kept, self.reduced, self.cuts, self.room, self.scratch = kept, reduced, cuts, room, simd.address(scratch)
        count = len(self.accesses)
        self.origins = [operands[n] for n in range(count)]
        self.down, self.along = kept.strides(count), reduced.strides(count)

    def enter(self, number: Value, outer: Value, start: Value, part: Value) -> None:
        self.part, self.width = part, simd.at_most(self.cuts.width, self.kept.length - start)
        self.starts = _advanced(self.kept.moved(self.origins, outer), self.down, start)
        lasting = simd.address(self.room.lasting)
        own = self.scratch + len(self.schedule.table) * self.room.pitch
        self.memory = simd.where(lasting != 0, lasting + number * self.room.nbytes, own)

    def _tabled(self, t: int, row: Value) -> Value:
        return self.scratch + self.schedule.table.index(t) * self.room.pitch + row * simd.itemsize(self.terms[t].dtype)

    def _state(self, t: int, part: Any, row: Value) -> list[tuple[Value, str]]:
        states = self.schedule.states
        first = self.memory + (part * len(states) + states.index((t, 0))) * self.room.pitch
        dtypes = self.schedule.folds[t].parts
        return [(first + n * self.room.pitch + row * simd.itemsize(dtype), dtype) for n, dtype in enumerate(dtypes)]

    def _computed(self, terms: list[int], values: dict[int, Value]) -> dict[int, Value]:
        for t in terms:
            if t not in values:
                op, dtype, operands = self.terms[t]
                values[t] = apply(op, dtype, *(values[i] for i in operands))
        return values

    def _input(self, t: int, address: Value, lanes: int, count: Any, strides: list[Value]) -> Value:
        n = self.schedule.inputs[t]
        return read(address, self.terms[t].dtype, lanes, count, self.accesses[n].step, strides[n])

    def _result(self, t: int, row: Value, lanes: int) -> Value:
        fold = self.schedule.folds[t]

        def state(part: Any) -> State:
            return [read(address, dtype, lanes) for address, dtype in self._state(t, part, row)]

        return fold.finish(simd.fold(1, self.cuts.parts, 1, lambda p, *sofar: fold.merge([*sofar], state(p)), state(0)))

    def between(self, prepared: list[int], outputs: dict[int, int], passes: int) -> None:
        """Compute terms that are not full, for the table or for outputs, after this many passes."""
        known = [t for step in self.schedule.passes[:passes] for t in step.prepared]
        terms = needed(self.schedule.formula, [*prepared, *outputs.values()], known)
        if not terms:
            return
        lanes = min(self.schedule.lanes(simd.target(), terms), 16)
        for row in simd.loop(0, self.width, lanes):
            starts, count, values = _advanced(self.starts, self.down, row), self.width - row, {}
            for t in terms:
                if t in known:
                    values[t] = read(self._tabled(t, row), self.terms[t].dtype, lanes)
                elif t in self.schedule.folds:
                    values[t] = self._result(t, row, lanes)
                elif t in self.schedule.inputs:
                    values[t] = self._input(t, starts[self.schedule.inputs[t]], lanes, count, self.down)
            self._computed(terms, values)
            for t in prepared:
                write(self._tabled(t, row), values[t])
            for n, t in outputs.items():
                write(starts[n], values[t], count, self.accesses[n].step, self.down[n])

    def sweep(self, step: Pass) -> None:
        """One pass over this part of the strip."""
        cuts, length = self.cuts, self.reduced.length
        first = self.part * cuts.share
        lanes = self.schedule.lanes(simd.target(), step.terms)

        def turn(number: Value, outer: Value, start: Value) -> list[Value]:
            starts = _advanced(self.reduced.moved(self.starts, outer), self.along, start)
            run = _Run(starts, simd.at_most(cuts.run, length - start), outer, start, number == first)
            order = self._across if self.schedule.across else self._along
            order(step, run, lanes, lanes * self.schedule.registers(step))
            return _next(outer, start, cuts.run, length)

        simd.fold(first, simd.at_most(first + cuts.share, cuts.runs), 1, turn, _nth(first, cuts.run, length))

    def _along(self, step: Pass, run: _Run, narrow: int, wide: int) -> None:
        for row in simd.loop(0, self.width):
            self._along_row(step, run, narrow, wide, row)

    def _along_row(self, step: Pass, run: _Run, narrow: int, wide: int, row: Value) -> None:
        starts, folds = _advanced(run.starts, self.down, row), [self.schedule.folds[t] for t in step.reductions]
        fixed = self._fixed(step, starts, row, wide, None)
        cell = (row * self.reduced.outer + run.outer) * self.room.kept_length + run.start
        # Where the step is known, so is the stride, and the operands can share one index.
        strides = [
            stride if access.step is None else access.step * simd.itemsize(dtype)
            for stride, access, dtype in zip(self.along, self.accesses, self.schedule.dtypes, strict=True)
        ]

        def vectors(states: list[State], start: Any, stop: Any, lanes: int, whole: bool) -> list[State]:
            def take(j: Value, states: list[State]) -> list[State]:
                count = None if whole else stop - j
                known = {t: value[:lanes] for t, value in fixed.items()}
                values = self._elements(step, known, _advanced(starts, strides, j), lanes, count, cell + j)
                taken = self._taken(step, states, values, lambda d: simd.constant(range(lanes), d) + j.to(d))
                if whole:
                    return taken
                return [chosen(simd.first_lanes(count, lanes), *pair) for pair in zip(taken, states, strict=True)]

            return _folded(start, stop, lanes, take, states)

        def main() -> list[State]:
            states = vectors([fold.start(wide) for fold in folds], 0, end, wide, True)
            return [fold.narrowed(state, narrow) for fold, state in zip(folds, states, strict=True)]

        end = run.size & -wide
        states = simd.branch(end > 0, main, lambda: [fold.start(narrow) for fold in folds], likely=None)
        states = vectors(states, end, run.size, narrow, False)
        self._settle(step, run, row, [fold.narrowed(state, 1) for fold, state in zip(folds, states, strict=True)])

    def _across(self, step: Pass, run: _Run, narrow: int, wide: int) -> None:
        def columns(row: Value, lanes: int, count: Any) -> None:
            starts = _advanced(run.starts, self.down, row)
            fixed = self._fixed(step, starts, row, lanes, count)

            def take(j: Value, states: list[State]) -> list[State]:
                cell = (run.outer * self.reduced.length + run.start + j) * self.room.kept_length + row
                values = self._elements(step, dict(fixed), _advanced(starts, self.along, j), lanes, count, cell)
                return self._taken(step, states, values, lambda dtype: simd.splat(j, dtype, lanes))

            states = [self.schedule.folds[t].start(lanes) for t in step.reductions]
            self._settle(step, run, row, _folded(0, run.size, 1, take, states))

        end = self.width & -wide
        for row in simd.loop(0, end, wide):
            columns(row, wide, None)
        for row in simd.loop(end, self.width, narrow):
            columns(row, narrow, self.width - row)

    def _fixed(self, step: Pass, starts: list[Value], row: Value, lanes: int, count: Any) -> dict[int, Value]:
        """The pass's terms that stay the same all along a row."""
        values, across = {}, self.schedule.across
        for t in step.terms:
            if t in self.schedule.table:
                values[t] = read(self._tabled(t, row), self.terms[t].dtype, lanes, step=int(across))
            elif not self.schedule.full[t] and across:
                values[t] = self._input(t, starts[self.schedule.inputs[t]], lanes, count, self.down)
            elif not self.schedule.full[t]:
                values[t] = read(starts[self.schedule.inputs[t]], self.terms[t].dtype, lanes, step=0)
        return values

    def _elements(
        self, step: Pass, values: dict[int, Value], places: list[Value], lanes: int, count: Any, cell: Any
    ) -> dict[int, Value]:
        """Compute one vector of each of the pass's terms, and store those that are to be stored."""
        schedule, strides = self.schedule, self.down if self.schedule.across else self.along

        def kept(t: int) -> Value:
            first = self.memory + self.room.kept_start + schedule.kept.index(t) * self.room.kept_pitch
            return first + cell * simd.itemsize(self.terms[t].dtype)

        for t in step.terms:
            if t in step.recalled:
                values[t] = read(kept(t), self.terms[t].dtype, lanes)
            elif t in schedule.inputs and t not in values:
                values[t] = self._input(t, places[schedule.inputs[t]], lanes, count, strides)
        self._computed(step.terms, values)
        for t in schedule.kept:
            if t in step.terms and t not in step.recalled:
                write(kept(t), values[t])
        for n, t in schedule.full_outputs.items() if step.stores else ():
            write(places[n], values[t], count, self.accesses[n].step, strides[n])
        return values

    def _taken(self, step: Pass, states: list[State], values: dict[int, Value], position: Any) -> list[State]:
        pairs = zip(step.reductions, states, strict=True)
        return [self.schedule.folds[t].take(state, values[self.terms[t].operands[0]], position) for t, state in pairs]

    def _settle(self, step: Pass, run: _Run, row: Value, states: list[State]) -> None:
        def put(merging: bool) -> None:
            for t, state in zip(step.reductions, states, strict=True):
                fold, places = self.schedule.folds[t], self._state(t, self.part, row)
                state = fold.settled(state, run.outer * self.reduced.length + run.start)
                if merging:
                    state = fold.merge([read(address, dtype, state[0].lanes) for address, dtype in places], state)
                for (address, _), value in zip(places, state, strict=True):
                    write(address, value)

        if states:
            simd.branch(run.is_first, lambda: put(False), lambda: put(True), likely=None)


class _Run(Record):
    starts: list[Value]  # of the operands, in the strip's first row
    size: int
    outer: int
    start: int
    is_first: bool  # of its part


def _advanced(addresses: list[Value], strides: list[Any], steps: Value) -> list[Value]:
    return [address + steps * stride for address, stride in zip(addresses, strides, strict=True)]


def _nth(number: Value, size: Any, length: Any) -> list[Value]:
    """Where a piece lies, if axes of this length are cut in pieces of this size: the outer index, and its start."""

    def divided() -> list[Value]:
        outer, inner = divmod(number, simd.ceil_div(length, size))
        return [outer, inner * size]

    return simd.branch(number == 0, lambda: [number, number], divided, likely=None)


def _next(outer: Value, start: Value, size: Any, length: Any) -> list[Value]:
    return chosen(start + size < length, [outer, start + size], [outer + 1, simd.zeros("int64", 0)])


def _folded(start: Any, stop: Any, step: int, body: Callable[..., list[State]], states: list[State]) -> list[State]:
    def grouped(flat: Any) -> list[State]:
        values = iter(flat)
        return [[next(values) for _ in state] for state in states]

    def flattened(states: list[State]) -> list[Value]:
        return [value for state in states for value in state]

    return grouped(simd.fold(start, stop, step, lambda j, *flat: flattened(body(j, grouped(flat))), flattened(states)))


def _emit(
    index: Any,
    scratch: Bytes,
    operands: Table,
    kept: Axes,
    reduced: Axes,
    cuts: Cuts,
    room: Room,
    first: Any,
    last: Any,
    formula: Formula,
    accesses: tuple[Access, ...],
    across: bool,
) -> None:
    if is_rehearsing():  # it returns nothing, and emitting it is much of the time to compile
        simd.fence()
        return
    schedule = schedule_of(formula, tuple(accesses), across)
    strip = _Strip(schedule, operands, kept, reduced, cuts, room, scratch)
    passes = len(schedule.passes)
    batch, part = _nth(index, 1, simd.where(first < passes, cuts.parts, 1))

    def turn(number: Value, outer: Value, start: Value) -> list[Value]:
        strip.enter(number, outer, start, part)
        for n, step in enumerate(schedule.passes):
            simd.branch(n <= last, partial(strip.between, step.prepared, {}, n))
            simd.branch((first <= n) & (n <= last), partial(strip.sweep, step))
        simd.branch(last == passes, partial(strip.between, [], schedule.row_outputs, passes))
        return _next(outer, start, cuts.width, kept.length)

    begin = batch * cuts.batch
    simd.fold(begin, simd.at_most(begin + cuts.batch, cuts.strips), 1, turn, _nth(begin, cuts.width, kept.length))


@kernel(Task)
def formula_loops(
    index: int,
    scratch: Bytes,
    /,
    operands: Table,
    kept: Axes,
    reduced: Axes,
    cuts: Cuts,
    room: Room,
    first: int,
    last: int,
    *,
    formula: Formula,
    accesses: tuple[Access, ...],
    across: bool,
) -> None:
    """Run the passes from `first` to `last`. The one after the real ones stores the outputs of whole rows."""
    _emit(index, scratch, operands, kept, reduced, cuts, room, first, last, formula, accesses, across)
