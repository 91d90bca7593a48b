"""Checking each candidate against the first, and timing them in turns."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import prod
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from ..._options import get_options, options
from ..notebook import progress
from .outcomes import Saved, difference, leaves, same_bits, writable
from .result import Table, Tuning

_ROUNDS = 7  # a machine's speed drifts, so each candidate gets several turns, and their median
_TURN_SECONDS = 0.005  # long enough for the threads and caches to settle
_HOPELESS = 3.0  # after two rounds, a candidate this many times slower than the best gets no more turns
_MAX_CANDIDATES = 10_000  # hours of compiling: more is a mistake


class _Candidate:
    def __init__(self, choice: dict[str, Any], call: Callable[..., Any], option_names: set[str]) -> None:
        self.choice = choice
        self.options = {name: value for name, value in choice.items() if name in option_names}
        self.call = partial(call, **{name: value for name, value in choice.items() if name not in option_names})
        self.written: list[Saved] = []
        self.makes_results = False  # it returns more than its arguments
        self.accumulates = False  # a call changes what the next one would read
        self.turns: list[float] = []
        self.problem = ""
        self.error: Exception | None = None

    def run(self, saved: list[Saved]) -> list[Any]:
        """Copies of the results and then of the arrays, which are restored."""
        try:
            with options(**self.options):
                results = list(leaves(self.call()))
            self.makes_results = not all(r is None or any(one.holds(r) for one in saved) for r in results)
            results = [result.copy() if isinstance(result, np.ndarray) else result for result in results]
        finally:
            self.written = [one for one in saved if one.changed()]
            arrays = [one.array.copy(order="K") if one in self.written else one.start for one in saved]
            _restore(self.written)
        return results + arrays

    def probe(self) -> None:
        """Find whether calls can follow one another. Restoring between them would change what is in the caches."""
        if not self.written:
            return
        try:
            with options(**self.options):
                self.call()
                once = [one.array.copy(order="K") for one in self.written]
                self.call()
            self.accumulates = not all(same_bits(one.array, old) for one, old in zip(self.written, once, strict=True))
        except Exception:
            self.accumulates = True
        _restore(self.written)

    def take_turn(self) -> None:
        times, call, end = list[float](), self.call, perf_counter() + _TURN_SECONDS
        try:
            with options(**self.options):
                while not times or perf_counter() < end:
                    if self.accumulates:
                        _restore(self.written)
                    start = perf_counter()
                    call()
                    times.append(perf_counter() - start)
        finally:
            _restore(self.written)
        self.turns.append(median(times))

    def fail(self, error: Exception) -> None:
        self.problem, self.error, self.turns = f"{type(error).__name__}: {error}".removesuffix(": "), error, []


def _restore(saved: list[Saved]) -> None:
    for one in saved:
        one.restore()


def _clear_outputs(first: _Candidate, saved: list[Saved]) -> None:
    """Start from zeros in each array that the call fills.

    It already holds the result, so a candidate that leaves out a part would pass for right.
    """
    for one in saved:
        one.start = np.zeros_like(one.original)
        one.restore()
        try:
            with np.errstate(all="ignore"):
                filled = same_bits(first.run(saved)[saved.index(one) - len(saved)], one.original)
        except Exception:  # it is an input, and zeros are not valid there
            filled = False
        if not filled:
            one.start = one.original
            one.restore()


def _reference(first: _Candidate, saved: list[Saved]) -> list[Any]:
    outcome = first.run(saved)
    if first.written or first.makes_results:
        return outcome
    _clear_outputs(first, saved)
    return first.run(saved)


def _check(candidates: list[_Candidate], saved: list[Saved], advance: Callable[[str], None]) -> None:
    reference, first = None, candidates[0]
    for number, candidate in enumerate(candidates, 1):
        advance(f"checking {number} of {len(candidates)}")
        try:
            if reference is None:
                reference, first = _reference(candidate, saved), candidate
            else:
                precisions = {str(one.choice.get("precision")) for one in (first, candidate)}
                candidate.problem = _compare(candidate.run(saved), reference, precisions)
            candidate.probe()
        except Exception as error:
            candidate.fail(error)


def _compare(outcome: list[Any], reference: list[Any], precisions: set[str]) -> str:
    if len(outcome) != len(reference):
        return "differs from the first in the number of results"
    found = (difference(a, b, precisions) for a, b in zip(outcome, reference, strict=True) if a is not b)
    return next((f"differs from the first {how}" for how in found if how), "")


def _time(candidates: list[_Candidate], advance: Callable[[str], None]) -> None:
    for number in range(_ROUNDS):
        best = min((min(one.turns) for one in candidates if one.turns), default=0.0)
        for candidate in candidates:
            advance(f"timing, round {number + 1} of {_ROUNDS}")
            if not candidate.problem and (number < 2 or min(candidate.turns) <= _HOPELESS * best):
                try:
                    candidate.take_turn()
                except Exception as error:
                    candidate.fail(error)


def _grid(space: Any, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise TypeError(f"space must be a dict from names to lists of values, got {space!r}")
    axes = []
    for name, values in space.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"space[{name!r}] must be a list of values, got {values!r}")
        if name in kwargs:
            raise TypeError(f"{name} is both in space and a keyword; give it in one place")
        axes.append(list(itertools.islice(values, _MAX_CANDIDATES + 1)))
        if not axes[-1]:
            raise ValueError(f"space[{name!r}] is empty; it needs at least one value")
    if prod(map(len, axes)) > _MAX_CANDIDATES:
        raise ValueError(f"space has more than {_MAX_CANDIDATES:,} candidates; tune fewer names or values at a time")
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]


def _parameters(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # some built-in functions have no signature
        return set()


def tune(function: Callable[..., Any], /, *args: Any, space: Mapping[str, Iterable[Any]], **kwargs: Any) -> Tuning:
    """Time `function(*args, **kwargs)` for every combination of values in `space`, a dict from names to lists.

    A name is an option if `options` takes it and the function has no such parameter, and else a keyword. Arrays among
    the arguments are restored. A candidate that fails, or differs from the first beyond rounding, is never best. The
    result has:

    - `best`: a dict with the fastest candidate's value for each name.
    - `table`: a dict for each candidate, fastest first: `candidate`, and `seconds` or a `problem`.
    - `plot(top=24, *, ax=None)`: its first `top` rows as a matplotlib figure, drawn on the axes `ax` if given.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    grid, option_names = _grid(space, kwargs), get_options().keys() - _parameters(function)
    candidates = [_Candidate(choice, partial(function, *args, **kwargs), option_names) for choice in grid]
    saved = writable(function, args, kwargs, grid)
    try:
        with progress.bar("tune", len(grid) * (1 + _ROUNDS)) as advance:
            _check(candidates, saved, advance)
            _time(candidates, advance)
    finally:
        for one in saved:
            one.start = one.original
        _restore([one for one in saved if one.changed()])
    if all(candidate.problem for candidate in candidates):
        failed = next(candidate for candidate in candidates if candidate.error)
        assert failed.error
        failed.error.add_note(f"No candidate of tune ran. This is the error of {failed.choice}.")
        raise failed.error
    rows = [
        {"candidate": one.choice, "seconds": median(one.turns) if one.turns else None, "problem": one.problem or None}
        for one in candidates
    ]
    return Tuning(Table(sorted(rows, key=lambda row: (row["seconds"] is None, row["seconds"]))))
