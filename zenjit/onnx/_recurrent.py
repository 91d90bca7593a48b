"""RNN, GRU and LSTM. Tracing every step would take seconds, so a pause runs one program of a few steps repeatedly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._graph.jitted import Jitted
from .._graph.pauses import Pause, pause
from .._graph.traced import graph_of
from .._ops.products import linear
from .._tensors.packed import prepack
from ._codes import Dequantized
from ._elementwise import widened
from ._fused import ACTIVATIONS
from ._values import Array, is_constant

_STEPS = 16  # to a launch: enough to hide Python's share, and quick to trace
State = tuple[Array, ...]


class Weights(NamedTuple):
    """Of one direction. A GRU's recurrent weight is in two parts, since a gate comes between them."""

    input: Any
    recurrent: tuple[Any, ...]


class Cell(NamedTuple):
    step: Callable[..., State]
    activations: tuple[str, ...]
    clip: float | None
    variant: int  # a GRU's `linear_before_reset`, or an LSTM's `input_forget`

    def activate(self, which: int, x: Array) -> Array:
        return ACTIVATIONS[self.activations[which]](x if self.clip is None else np.clip(x, -self.clip, self.clip))


def _rnn_step(cell: Cell, x: Array, state: State, weights: Any, bias: Array, peepholes: None) -> State:
    return (cell.activate(0, linear(state[0], weights[0], bias) + x),)


def _gru_step(cell: Cell, x: Array, state: State, weights: Any, bias: Array, peepholes: None) -> State:
    (h,), gates = state, 2 * state[0].shape[1]
    update, reset = np.split(cell.activate(0, linear(h, weights[0], bias[:gates]) + x[:, :gates]), 2, 1)
    kept = reset * linear(h, weights[1], bias[gates:]) if cell.variant else linear(reset * h, weights[1], bias[gates:])
    return ((1 - update) * cell.activate(1, kept + x[:, gates:]) + update * h,)


def _lstm_step(cell: Cell, x: Array, state: State, weights: Any, bias: Array, peepholes: Any) -> State:
    h, c = state
    enter, leave, forget, new = np.split(linear(h, weights[0], bias) + x, 4, 1)

    def gate(sums: Array, which: int, seen: Array) -> Array:
        return cell.activate(0, sums if peepholes is None else sums + np.split(peepholes, 3)[which] * seen)

    enter = gate(enter, 0, c)
    c = (1 - enter if cell.variant else gate(forget, 2, c)) * c + enter * cell.activate(1, new)
    return gate(leave, 1, c) * ACTIVATIONS[cell.activations[2]](c), c


@Jitted
def _advance(cell: Cell, x: Array, y: Array, held: State, times: Array, lengths: Any, *parameters: Any) -> None:
    """Past its length, a sequence keeps its state and gives zeros."""
    state = held
    for t in range(len(x)):
        new = cell.step(cell, x[t], state, *parameters)
        if lengths is None:
            y[t], state = new[0], new
        else:
            live = times[t : t + 1] < lengths[:, None]
            y[t], state = (
                np.where(live, new[0], 0),
                tuple(np.where(live, *pair) for pair in zip(new, state, strict=True)),
            )
    for place, value in zip(held, state, strict=True):
        place[...] = value


def pack(w: Array, r: Array, **_: Any) -> list[Weights]:
    if w.ndim != 3 or r.ndim != 3 or w.shape[:2] != r.shape[:2]:
        raise ValueError(f"W and R have shapes {w.shape} and {r.shape}; both must be [directions, gates * hidden, ...]")
    ends = [2 * r.shape[2]] if r.shape[1] == 3 * r.shape[2] else []
    ready: Any = prepack if is_constant(w, r) else np.copy
    return [Weights(ready(a), tuple(map(ready, np.split(b, ends)))) for a, b in zip(w, r, strict=True)]


def pack_codes(w: Array, r: Array, *encodings: Array, **_: Any) -> list[Weights]:
    """DynamicQuantizeLSTM's: [directions, inputs, gates * hidden], and then each one's scale and zero point."""

    def values(codes: Array, scale: Array, zero: Array) -> Array:
        parts = zip(codes, scale.reshape(len(codes), -1), zero.reshape(len(codes), -1), strict=True)
        return np.stack([Dequantized(*part, 1, 0, np.float32).value().T for part in parts])

    return pack(values(w, *encodings[:2]), values(r, *encodings[2:]))


def _loop(cell: Cell, packs: Any, state: Any, x: Array, first: Array, bias: Array, *more: Array) -> State:
    """Over one direction. An empty array in `more` is an input that is left out."""
    times, held = more[0], np.array(first)
    lengths, peepholes, *weights = (a if a.size else None for a in more[1:])
    y, t = np.empty((len(x), *first.shape[1:]), first.dtype), 0
    while t < len(x):
        span = slice(t, t := t + (_STEPS if t + _STEPS <= len(x) else 1))
        _advance(cell, x[span], y[span], tuple(held), times[span], lengths, packs or tuple(weights), bias, peepholes)
    return y, held


def _direction(cell: Cell, weights: Weights, x: Array, first: Array, bias: Array, order: slice, *more: Any) -> State:
    biases, packs = np.split(bias, 2), weights.recurrent if is_constant(*weights.recurrent) else ()
    inputs = [linear(x, weights.input, biases[0], dtype=first.dtype)[order], first, biases[1], np.arange(len(x))[order]]
    inputs += [np.zeros(0) if a is None else a for a in (*more, *weights.recurrent[len(packs) :])]
    if is_constant(*inputs):
        y, last = _loop(cell, packs, None, *inputs)
    else:
        step = Pause(partial(_loop, cell, packs), "Recurrence", "each step needs the one before")
        forms = ((len(x), *first.shape[1:]), first.dtype), (first.shape, first.dtype)
        y, last = pause(graph_of(*inputs), step, inputs, forms)
    return y[order], last


def _given(name: str, x: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, but the other inputs call for {shape}")
    return np.zeros(shape, dtype) if x is None else widened(x)


def _layer(step: Callable[..., State], gates: int, usual: tuple[str, ...]) -> Callable[..., State]:
    def run(
        x: Array,
        w: Any,
        r: Any,
        bias: Any = None,
        lengths: Any = None,
        first_h: Any = None,
        first_c: Any = None,
        peepholes: Any = None,
        *encodings: Array,
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> State:
        weights = w if isinstance(w, list) else pack_codes(w, r, *encodings) if encodings else pack(w, r)
        firsts = [first_h, first_c] if step is _lstm_step else [first_h]
        x, *firsts = (a.swapaxes(0, 1) if layout and a is not None else a for a in (x, *firsts))
        count, hidden = 1 + (direction == "bidirectional"), hidden_size or weights[0].recurrent[0].shape[1]
        if x.ndim != 3 or (len(weights), weights[0].input.shape[0]) != (count, gates * hidden):
            raise ValueError(f"X and W do not suit direction {direction!r} and a hidden size of {hidden}")
        real = np.float64 if x.dtype == np.float64 else np.float32
        first = np.stack([_given("an initial state", a, (count, x.shape[1], hidden), real) for a in firsts], 1)
        bias, results = _given("B", bias, (count, 2 * gates * hidden), real), []
        for d, own in enumerate(weights):
            names = tuple(activations[d * len(usual) :][: len(usual)]) or usual
            cell = Cell(step, names, clip, linear_before_reset or input_forget)
            order = slice(None, None, -1 if d or direction == "reverse" else 1)
            more = lengths, None if peepholes is None else peepholes[d]
            results.append(_direction(cell, own, x, first[d], bias[d], order, *more))
        y, last = (np.stack(parts, 1) for parts in zip(*results, strict=True))
        return (y.transpose(2, 0, 1, 3), *last.swapaxes(1, 2)) if layout else (y, *last)

    return run


rnn = _layer(_rnn_step, 1, ("Tanh",))
gru = _layer(_gru_step, 3, ("Sigmoid", "Tanh"))
lstm = _layer(_lstm_step, 4, ("Sigmoid", "Tanh", "Tanh"))
