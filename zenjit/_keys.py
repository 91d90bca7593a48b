"""Arguments as keys. A key must hold its value, and keep apart what is equal but is treated differently: 2 and 2.0."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import numpy as np

_MAX_KEYS = 4096  # twice the plans that are kept, so that a plan seldom outlives its key
_IMMUTABLE = (type(None), int, float, str, type, np.number, np.bool_, np.dtype)

_Result = TypeVar("_Result")


def _holds_its_value(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_holds_its_value, value))
    return (
        isinstance(value, (*_IMMUTABLE, getattr(sys.modules.get("torch"), "dtype", ())))
        or type(value).__module__.partition(".")[0] == __package__
    )


def _memo(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Keyed by each argument's value and type. Raises TypeError for an argument that might change."""

    @lru_cache(maxsize=_MAX_KEYS, typed=True)
    def cached(*arguments: Any) -> _Result:
        if not _holds_its_value(arguments):
            raise TypeError("an argument cannot be a key")
        return function(*arguments)

    return cached


token = _memo(lambda *_: object())  # stands for its arguments in a larger key


def current_value(value: Any) -> Any:
    """The number that an array or tensor with no axes holds now. Anything else is returned as it is."""
    has_one = not isinstance(value, np.generic | type) and getattr(value, "shape", None) == ()
    return value.item() if has_one and hasattr(value, "item") else value


def _only_integers(items: tuple[Any, ...]) -> bool:
    for item in items:
        if type(item) is not int and not (
            _only_integers(item) if type(item) is tuple else isinstance(item, np.integer)
        ):
            return False
    return True


def remembered(*sizes: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Cache a check of positional arguments, and go round the cache where it cannot serve.

    `sizes` names the parameters that may be a caller's tuple, since a key has no types for the items of one.
    """

    def decorate(check: Callable[..., _Result]) -> Callable[..., _Result]:
        places = [list(inspect.signature(check).parameters).index(name) for name in sizes]

        @_memo
        def cached(*arguments: Any) -> tuple[_Result, list[int]]:
            """Also which of the sizes are tuples, so that a repeated call looks into no others."""
            tuples = [place for place in places if isinstance(arguments[place], tuple)]
            if not all(_only_integers(arguments[place]) for place in tuples):
                raise TypeError("an argument cannot be a key")
            return check(*arguments), tuples

        @wraps(check)
        def ask(*arguments: Any) -> _Result:
            try:
                result, tuples = cached(*arguments)
                for place in tuples:
                    if not _only_integers(arguments[place]):
                        break
                else:
                    return result
            except TypeError:  # perhaps only an argument that cannot be a key, such as a list
                pass
            return check(*arguments)

        return ask

    return decorate
