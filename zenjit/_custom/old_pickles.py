"""Custom steps as earlier versions pickled them: a list of calls, each on numbers and on the results before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .vectors import OPERATORS, Vector, maximum, minimum, record

# Release 0.1.0's pickles name these.
choose, _power = "where", "power"


class Formula:
    name: str
    entries: tuple[Entry, ...]


class Entry(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]


class Result(NamedTuple):
    position: int


_FUNCTIONS: dict[str, Any] = {"minimum": minimum, "maximum": maximum, "power": Vector.__pow__}


def replayed(entries: Sequence[tuple[Any, Sequence[Any]]], x: Vector) -> Vector:
    """A call names its function, or holds it."""
    results = [x]
    for function, arguments in entries:
        name = getattr(function, "__name__", function)
        operands = [results[a[0]] if isinstance(a, tuple) else a for a in arguments]
        results.append(
            _FUNCTIONS[name](*operands) if name in _FUNCTIONS else record(OPERATORS.get(name, name), *operands)
        )
    return results[-1]
