"""`jit`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import MethodType
from typing import Any

import numpy as np

from .._call import overlap
from .._tensors.arrays import Abstract, as_array, as_destination, note_write
from ..dispatch.machine import settings, system
from ..dispatch.runtime import code_cache, pool, tracing
from . import surroundings
from .compiled import Alias, Compiled
from .constants import Constants
from .packs import GivenPack, answers
from .structures import flatten

_MAX_TRACES = 128  # of one function; a server's lengths and batch sizes, at some tens of KiB each
_tracing = threading.RLock()  # a trace swaps the arrays around its function, so only one runs at a time
_every: weakref.WeakSet[Jitted] = weakref.WeakSet()
_SIMPLE = (int, bool, str, type(None))  # values of these types that are equal mean the same
_current, _state = settings.current, pool.state


def _layouts(arrays: Sequence[np.ndarray]) -> Any:
    """In halves where there are too many for one native key."""
    half = len(arrays) // 2
    return pool.signature(_state, *arrays) or (half and (_layouts(arrays[:half]), _layouts(arrays[half:])))


def _quick_key(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[np.ndarray]] | None:
    """A key and the arrays, if each argument is a plain array or `_SIMPLE`."""
    arrays = []
    others: list[tuple[Any, ...]] = []
    for value in (*arguments, *keywords.values()):
        if type(value) is np.ndarray:
            arrays.append(value)
            others.append(())
        elif type(value) in _SIMPLE:
            others.append((type(value), value))
        else:
            return None
    layouts = pool.signature(_state, *arrays)
    return ((layouts, _current(), *others, *keywords), arrays) if layouts else None


def _aliases(arrays: Sequence[np.ndarray], written: Sequence[int]) -> tuple[Alias | None, ...]:
    """For each array that overlaps a written one, directly or through others, the first of those."""
    first = list(range(len(arrays)))
    for i in written:
        if not pool.meeting(_state, arrays[i], *arrays[:i], *arrays[i + 1 :]):
            continue
        group = {first[j] for j, other in enumerate(arrays) if j == i or overlap(arrays[i], other)}
        first = [min(group) if lead in group else lead for lead in first]
    if len(set(first)) == len(arrays):
        return ()
    return tuple(
        None if lead == i else Alias(lead, arrays[i].ctypes.data - arrays[lead].ctypes.data)
        for i, lead in enumerate(first)
    )


class Jitted:
    """A function that `jit` has wrapped."""

    def __init__(
        self, function: Callable[..., Any], precision: str | None = None, constants: Constants | None = None
    ) -> None:
        """Functions that are given one table of `constants` share their packs."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._precision = function, precision
        self._of_instances: dict[int, Jitted] = {}
        self.clear()
        self._constants: Constants = constants or Constants()
        _every.add(self)

    def clear(self) -> None:
        """Forget every trace, so that the next call takes the constants' present values."""
        self._traces: dict[Any, Compiled] = {}
        self._quick: dict[Any, Compiled] = {}  # those of them that take only arrays and `_SIMPLE` values
        self._constants = Constants()
        for method in list(self._of_instances.values()):
            method.clear()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        arrays: Sequence[Any] = arguments
        compiled = None if keywords else self._quick.get((pool.signature(_state, *arguments), _current()))
        if not compiled and (found := _quick_key(arguments, keywords)):
            compiled, arrays = self._quick.get(found[0]), found[1]
        if compiled:
            for i in compiled.written:
                if pool.meeting(_state, arrays[i], *arrays[:i], *arrays[i + 1 :]):
                    break
            else:
                return compiled(arrays)
        return self._call(arguments, keywords)

    def _function_to_trace(self) -> Callable[..., Any]:
        return self._function

    def _run_function(self, /, *arguments: Any, **keywords: Any) -> Any:
        with settings.scoped({"precision": self._precision}) if self._precision else nullcontext():
            return self._function_to_trace()(*arguments, **keywords)

    def _call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given: list[Any] = []
        tensors: list[Any] = []
        structure = flatten((arguments, keywords), given, tensors)
        if any(isinstance(value, Abstract | GivenPack) for value in given + tensors):  # another trace takes it in
            return self._run_function(*arguments, **keywords)
        arrays = [as_array(value, "an argument") for value in given]
        compiled, packs, key = self._find(structure, given, arrays, tensors)
        for i in compiled.written:
            if as_destination(given[i], "an argument that is written").ctypes.data != arrays[i].ctypes.data:
                raise ValueError("an argument that is written must have native bytes, and strides of whole elements")
        quick = _quick_key(arguments, keywords) if compiled is self._traces.get(key) else None
        if quick and all(a is b for a, b in zip(quick[1], arrays, strict=True)):
            self._quick[quick[0] if keywords or len(arrays) < len(arguments) else (key[2], _current())] = compiled
        try:
            return compiled(arrays, packs)
        finally:
            for i in compiled.written:
                note_write(given[i])

    def _compiled_for(self, /, *arguments: Any, **keywords: Any) -> tuple[Compiled, list[np.ndarray], list[np.ndarray]]:
        """What a call would run, and the arrays and packs that it would pass."""
        given: list[Any] = []
        tensors: list[Any] = []
        structure = flatten((arguments, keywords), given, tensors)
        arrays = [as_array(value, "an argument") for value in given]
        compiled, packs, _ = self._find(structure, given, arrays, tensors)
        return compiled, arrays, packs

    def _find(self, structure: Any, given: Any, arrays: Any, tensors: Any) -> tuple[Compiled, list[np.ndarray], Any]:
        scalars = tuple(isinstance(value, np.generic) for value in given)
        key: Any = structure, scalars, _layouts(arrays), _current()
        compiled = self._traces.get(key) or self._trace(key, structure, arrays, scalars, (), tensors)
        packs: list[np.ndarray] = []
        if compiled.finders:
            forms, packs = answers(compiled.finders, tensors)
            if forms != compiled.forms:
                key = *key, forms
                compiled = self._traces.get(key) or self._trace(key, structure, arrays, scalars, (), tensors)
        seen = compiled
        while aliases := _aliases(arrays, compiled.written):
            compiled = self._traces.get((key, aliases)) or self._trace(
                (key, aliases), structure, arrays, scalars, aliases, tensors
            )
            if compiled.written == seen.written:
                break
            seen = compiled
        return compiled, packs, key

    def _trace(self, key: Any, structure: Any, arrays: Any, scalars: Any, aliases: Any, tensors: Any) -> Compiled:
        with _tracing:
            if key not in self._traces:
                examples = [array[()] if scalar else array for array, scalar in zip(arrays, scalars, strict=True)]
                given = structure, examples, aliases or [None] * len(arrays), self._constants, tensors
                # What runs on constants meanwhile is no call of the user's, and its results are kept.
                with tracing.packing(), surroundings.frozen(self._constants, self._function_to_trace()):
                    compiled = code_cache.in_default_float_mode(Compiled, self._run_function, *given)
                if len(self._traces) >= _MAX_TRACES:
                    del self._traces[next(iter(self._traces))]
                    self._quick.clear()
                self._traces[key] = compiled
            return self._traces[key]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Each object has traces of its own, which die with it."""
        if instance is None:
            return self
        if id(instance) not in self._of_instances:
            try:
                weakref.finalize(instance, self._of_instances.pop, id(instance), None)
            except TypeError:  # such as a named tuple, which is then an argument like any other
                return MethodType(self, instance)
            self._of_instances.setdefault(id(instance), _OfInstance(self, instance))
        return _Method(self._of_instances[id(instance)], instance)

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__qualname__', self._function)})"


class _OfInstance(Jitted):
    def __init__(self, method: Jitted, instance: Any) -> None:
        super().__init__(method._function, method._precision)
        self._instance = weakref.ref(instance)

    def _function_to_trace(self) -> Callable[..., Any]:
        return MethodType(self._function, self._instance())


class _Method(functools.partial):
    """It keeps its object alive, as a bound method does."""

    def __new__(cls, jitted: Jitted, instance: Any) -> _Method:
        method = super().__new__(cls, jitted)
        method.__self__ = instance  # type: ignore[attr-defined]
        return method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


def jit(function: Callable[..., Any] | None = None, *, precision: Any = None) -> Any:
    """Trace `function`, a function of arrays, fuse it, and from then on run it as one native program, without the GIL.

    Arrays among its arguments are run-time values. A new type, shape or other argument traces it again. Arrays that it
    finds elsewhere are constants, until the returned function's `clear()`. `precision` is the default of the products
    inside. Without `function`, it returns a decorator.
    """
    precision = None if precision is None else settings.precision(precision, "precision")
    if function is None:
        return functools.partial(jit, precision=precision)
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    return Jitted(function, precision)


def _after_fork() -> None:
    """Tracing again is what starts the child's own workers."""
    global _tracing
    _tracing = threading.RLock()
    for function in _every:
        function._traces.clear()
        function._quick.clear()


system.at_fork(after_in_child=_after_fork)
