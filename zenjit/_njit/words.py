"""A call's arguments again, from the words and addresses that `kernels/lang/calls.py` made of them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..kernels.lang.calls import LIST_ITEMS, TEXT_WORDS, Form
from .operators import STEPS

_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}  # by a string's bytes for each character


class Step(NamedTuple):
    """A post-op to be made in the trace, where its arrays are traced."""

    maker: str
    arguments: dict[str, Any]


def with_steps(value: Any) -> Any:
    if isinstance(value, Step):
        return STEPS[value.maker](**value.arguments)
    return type(value)(map(with_steps, value)) if isinstance(value, tuple | list) else value


def array_at(address: int, dtype: Any, shape: Iterable[int], strides: Any = None, writable: bool = True) -> np.ndarray:
    """A view of memory that the caller owns. It must not outlive the call."""
    layout = {"shape": tuple(shape), "strides": strides, "typestr": np.dtype(dtype).str, "version": 3}
    if not address:
        return np.zeros(layout["shape"], dtype)
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, not writable)}))


def words_at(address: int, count: int) -> np.ndarray:
    return array_at(address, np.int64, (count,))


def parts(form: Form) -> Iterator[Form]:
    """The form itself and all within it, in the order of their words."""
    yield form
    match form:
        case ("tuple", items):
            inner = items
        case ("deferred", _, items):
            inner = [item for _, item in items]
        case ("optional" | "list", item):
            inner = [item] * (LIST_ITEMS if form[0] == "list" else 1)
        case _:
            inner = []
    for item in inner:
        yield from parts(item)


def width(form: Form) -> int:
    """The words of its own, without those of the forms within it."""
    if form[0] == "array":
        return 2 * form[2]
    return {"number": 1, "pack": 1, "optional": 1, "list": 1, "text": 2 + TEXT_WORDS}.get(form[0], 0)


class Reader:
    """`places` has the number of each array that was read: those of an absent argument are passed over."""

    def __init__(self, words: Iterable[int], addresses: Iterable[int]) -> None:
        self._words, self._addresses = iter(words), enumerate(addresses)
        self.places: list[int] = []

    def _read_if(self, present: Any, form: Form) -> Any:
        if present:
            return self.read(form)
        for part in parts(form):
            list(islice(self._words, width(part)))
            list(islice(self._addresses, part[0] == "array"))
        return None

    def read(self, form: Form) -> Any:
        own = list(islice(self._words, width(form)))
        match form:
            case ("array", dtype, ndim, writable):
                place, address = next(self._addresses)
                self.places.append(place)
                return array_at(address, dtype, own[:ndim], tuple(own[ndim:]), writable)
            case ("number", dtype):
                return np.array(own, np.int64).view(dtype)[0].item()
            case ("pack",):
                return ctypes.cast(own[0], ctypes.py_object).value
            case ("text",):
                return np.array(own[2:], np.int64).tobytes()[: own[1]].decode(_ENCODINGS[own[0]], "replace")
            case ("tuple", items):
                return tuple(map(self.read, items))
            case ("deferred", maker, items):
                return Step(maker, {name: self.read(item) for name, item in items})
            case ("optional", item):
                return self._read_if(own[0], item)
            case ("list", item):
                if own[0] > LIST_ITEMS:
                    raise ValueError(
                        f"a list has {own[0]} items; inside @njit it may have {LIST_ITEMS}, so use a tuple"
                    )
                return [self._read_if(i < own[0], item) for i in range(LIST_ITEMS)][: own[0]]
        return form[1]
