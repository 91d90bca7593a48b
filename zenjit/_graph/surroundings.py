"""Finding the arrays around a function: its globals, its closure, its object's attributes, and whatever those hold.

While the function is traced, each is swapped for a read-only `Frozen` view of itself. That is how a write to one is
caught, and how `table[ids]` comes to be traced, which NumPy would not hand to `ids`.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .._tensors.arguments import stored_arguments
from .._tensors.arrays import freeze
from .._tensors.quantized import QuantizedArray
from ..dispatch.runtime import interrupts
from ..kernels.lang.digests import names_in
from .constants import Constants, chain
from .traced import Traced, graph_of, lifted

_MAX_ITEMS = 10_000  # of one container; a longer one is data, such as a vocabulary
_MAX_DEPTH = 12


class Frozen(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Traced) for part in parts):
            return lifted(graph_of(*parts), self)[index]
        return super().__getitem__(index)

    def take(self, indices: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(indices, Traced):
            return np.take(lifted(indices._graph, self), indices, *arguments, **keywords)
        return super().take(indices, *arguments, **keywords)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)  # the method would not hand the call to a traced `other`

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Frozen)


class _Search:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.found: dict[int, tuple[Any, Any]] = {}  # each object met, and what stands for it
        self.undo: list[Callable[[], None]] = []

    def frozen(self, value: Any, depth: int = 0) -> Any:
        """What stands for the value. A mutable one stands for itself, and its contents are swapped in place."""
        if id(value) not in self.found and depth < _MAX_DEPTH:
            self.found[id(value)] = value, value
            self.found[id(value)] = value, self._visit(value, depth + 1)
        return self.found.get(id(value), (value, value))[1]

    def _visit(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray):
            if type(value) not in (np.ndarray, np.memmap):
                return value
            owner = chain(value)[-1]
            self.constants.steady[id(owner)] = owner
            view = value.view(Frozen)
            view.flags.writeable = False
            return view
        if isinstance(value, QuantizedArray):
            freeze(*stored_arguments(value)[1])
        if isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS:
            return value
        if isinstance(value, tuple):
            items = [self.frozen(item, depth) for item in value]
            same = all(map(operator.is_, items, value))
            return (
                value
                if same or not (type(value) is tuple or hasattr(value, "_make"))
                else tuple.__new__(type(value), items)
            )
        if isinstance(value, list | dict):
            self._swap(value, list(value) if isinstance(value, dict) else range(len(value)), depth)
        elif isinstance(value, MethodType):
            self.frozen((value.__func__, value.__self__), depth)
        elif isinstance(value, functools.partial):
            self.frozen((value.func, value.keywords), depth)
        elif not isinstance(value, ModuleType) and _is_users(value):
            self._visit_object(value, depth)
        elif hasattr(type(value), "_function_to_trace"):
            self.frozen(value._function_to_trace(), depth)
        return value

    def _visit_object(self, value: Any, depth: int) -> None:
        if isinstance(value, FunctionType):
            self._swap(value.__globals__, [n for n in names_in(value.__code__) if n in value.__globals__], depth)
            for cell in value.__closure__ or ():
                self._swap(_Contents(cell), [] if _Contents(cell).is_empty else [0], depth)
        elif isinstance(value, type):
            self.frozen((*vars(value).values(), *value.__bases__), depth)
        else:
            self.frozen((getattr(value, "__dict__", None), type(value)), depth)

    def _swap(self, container: Any, keys: Any, depth: int) -> None:
        for key in keys:
            original = container[key]
            if (standing := self.frozen(original, depth)) is not original:
                self.undo.append(functools.partial(_restore, container, key, standing, original))
                container[key] = standing


class _Contents:
    """A closure's cell as a container."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    @property
    def is_empty(self) -> bool:
        return repr(self.cell).endswith(": empty>")

    def __getitem__(self, key: int) -> Any:
        return self.cell.cell_contents

    def __setitem__(self, key: int, value: Any) -> None:
        self.cell.cell_contents = value


def _restore(container: Any, key: Any, standing: Any, original: Any) -> None:
    with suppress(LookupError, ValueError):  # the function has removed it
        if container[key] is standing:
            container[key] = original


def _is_users(value: Any) -> bool:
    module = getattr(value if isinstance(value, FunctionType | type) else type(value), "__module__", None) or ""
    package = module.partition(".")[0]
    return (
        type(value) is SimpleNamespace
        or package == "__main__"
        or package not in (*sys.stdlib_module_names, "zenjit", "numpy", "torch")
    )


@contextmanager
def frozen(constants: Constants, *roots: Any) -> Iterator[None]:
    search = _Search(constants)
    try:
        search.frozen(roots)
        yield
    finally:
        with interrupts.deferred():
            for restore in reversed(search.undo):
                restore()
