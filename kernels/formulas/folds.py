"""Reductions, as states that take in elements and merge with one another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import simd
from ..simd import Value
from .expression import Term
from .operations import apply

State = list[Value]
_SHORTEST = 16  # bytes of a vector; LLVM takes shorter ones apart, and branches on their lanes


class Fold:
    """A run of elements is folded in registers. Its state is then `settled`, and merged with those of other runs."""

    def __init__(self, op: str, dtype: str, result: str) -> None:
        self.op, self.dtype, self.result = op, dtype, result
        self.parts = [dtype]  # the types of a settled state

    def start(self, lanes: int) -> State:
        return [simd.splat(self._neutral(), self.dtype, lanes)]

    def _neutral(self) -> float:
        if self.op in ("sum", "prod"):
            return int(self.op == "prod")
        if simd.is_float(self.dtype):
            return math.inf if "min" in self.op else -math.inf
        return np.iinfo(self.dtype).max if "min" in self.op else np.iinfo(self.dtype).min

    def take(self, state: State, value: Value, position: Any) -> State:
        value = value if value.dtype == self.result else apply("cast", self.result, value)
        return self.join(state, [value.to(self.dtype)])

    def join(self, a: State, b: State) -> State:
        if self.op in ("sum", "prod"):
            return [a[0] + b[0] if self.op == "sum" else a[0] * b[0]]
        return [(simd.maximum if self.op == "max" else simd.minimum)(a[0], b[0])]

    def narrowed(self, state: State, lanes: int) -> State:
        """With its halves joined until it has this many lanes."""
        (value,) = state
        while value.lanes > max(lanes, _SHORTEST // simd.itemsize(self.dtype)):
            (value,) = self.join(*([half] for half in simd.split(value, value.lanes // 2)))
        for n in reversed(range(lanes.bit_length(), value.lanes.bit_length())):
            (value,) = self.join([value], [value[[lane ^ (1 << (n - 1)) for lane in range(value.lanes)]]])
        return [value[:lanes]]

    def settled(self, state: State, first: Any) -> State:
        """`first` is the place of the run among all the reduced elements."""
        return state

    def merge(self, a: State, b: State) -> State:
        return self.join(a, b)

    def finish(self, state: State) -> Value:
        return state[0].to(self.result)


class FloatSum(Fold):
    """Merging keeps what each addition rounds away, so the error is that of one short run, however many there are."""

    def __init__(self, op: str, dtype: str, result: str) -> None:
        super().__init__(op, dtype, result)
        self.parts = [dtype, dtype]

    def settled(self, state: State, first: Any) -> State:
        return [state[0], simd.zeros(self.dtype, state[0].lanes)]

    def merge(self, a: State, b: State) -> State:
        total = a[0] + b[0]
        taken = total - a[0]
        return [total, a[1] + b[1] + ((a[0] - (total - taken)) + (b[0] - taken))]

    def finish(self, state: State) -> Value:
        total, lost = state
        return simd.where(abs(lost) < math.inf, total + lost, total).to(self.result)


class Search(Fold):
    """argmax and argmin: the best value and its place. NaN beats all numbers, and among equals the first wins."""

    def __init__(self, op: str, dtype: str, result: str) -> None:
        super().__init__(op, dtype, result)
        self.parts = [dtype, "int64"]
        self.place = f"int{8 * simd.itemsize(dtype)}"  # within a run; as wide as the values, to share their masks

    def start(self, lanes: int) -> State:
        return [*super().start(lanes), simd.zeros(self.place, lanes)]

    def _beats(self, new: Value, old: Value) -> Value:
        return ~(new <= old if self.op == "argmax" else new >= old) & (old == old)

    def take(self, state: State, value: Value, position: Any) -> State:
        new = [value.to(self.dtype), position(self.place)]
        return chosen(self._beats(new[0], state[0]), new, state)

    def narrowed(self, state: State, lanes: int) -> State:
        """The best value first, and then its first place, which takes half the steps of comparing pairs."""
        values, places = state
        (best,) = Fold(self.op[3:], self.dtype, self.dtype).narrowed([values], lanes)
        wins = (values == best[[*range(lanes)] * (values.lanes // lanes)]) | (values != values)
        places = simd.where(wins, places, int(np.iinfo(self.place).max))
        return [best, *Fold("min", self.place, self.place).narrowed([places], lanes)]

    def settled(self, state: State, first: Any) -> State:
        return [state[0], state[1].to("int64") + first]

    def merge(self, a: State, b: State) -> State:
        return chosen(self._beats(b[0], a[0]), b, a)  # runs merge in order

    def finish(self, state: State) -> Value:
        return state[1].to(self.result)


def chosen(condition: Value, a: State, b: State) -> State:
    return [simd.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def fold_of(term: Term, operand: str) -> Fold:
    """For a reduction whose operand has this type."""
    op, searches = term.op, term.op.startswith("arg")
    dtype = operand if searches else term.dtype
    if dtype == "bool":
        op, dtype = {"sum": "max", "prod": "min"}.get(op, op), "uint8"
    if simd.itemsize(dtype) < 4 and (searches or simd.is_float(dtype)):
        dtype = "float32" if simd.is_float(dtype) else "int32"
    kind = Search if searches else FloatSum if op == "sum" and simd.is_float(dtype) else Fold
    return kind(op, dtype, term.dtype)
