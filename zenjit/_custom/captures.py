"""All that a kernel finds outside its arguments: helpers, globals, closure variables, and their attributes and items.

These are compiled in as constants. So each launch looks whether any has changed, as after a notebook's cell is edited.
"""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..kernels.lang.digests import contents, names_in
from .guard import is_helper, is_library

_DEEPEST = 8  # chains of attributes; a property may make a new object for ever
_PLAIN = (int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, type(None))


def _globals_in(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _attribute(owner: Any, name: str) -> Any:
    try:
        found = getattr(owner, name)
    except Exception:  # the name may be meant for another object
        return None
    return found.__func__ if isinstance(found, MethodType) else found


def _same_items(container: Any, items: list[Any]) -> bool:
    now = [*container, *container.values()] if isinstance(container, dict) else container
    return len(now) == len(items) and all(map(operator.is_, now, items))


class Captures:
    def __init__(self, *roots: Any) -> None:
        self.functions: list[FunctionType] = []
        self.values: list[Any] = []  # for the digest
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._globals: dict[
            Any, tuple[dict[str, Any], str, Any]
        ] = {}  # most are, and these are the quickest to look at
        self._names: set[str] = set()
        known = -1
        while known < len(self._names):  # a helper that is met late may name an attribute of an earlier object
            known, self._seen = len(self._names), dict[int, Any]()
            self.functions, self.values, self._watched = [], [], []
            self._add(roots, 0)
        self._bindings = list(self._globals.values())
        # IPython's autoreload edits a function in place.
        self._definitions = [(f, f.__code__, f.__defaults__, f.__kwdefaults__) for f in self.functions]

    def have_changed(self) -> bool:
        for names, name, value in self._bindings:
            if names.get(name) is not value:
                return True
        for function, code, defaults, keywords in self._definitions:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return True
            if function.__kwdefaults__ is not keywords:
                return True
        for read, value in self._watched:
            if (now := read()) is not value and not (type(now) is type(value) and _are_equal(now, value)):
                return True
        return False

    def _watch(self, read: Callable[[], Any], depth: int = 0) -> None:
        value = read()
        if read() is value or isinstance(value, _PLAIN):  # else it is made anew each time, from what is watched
            self._watched.append((read, value))
        self._add(value, depth)

    def _add_function(self, function: FunctionType) -> None:
        self._seen[id(function)] = function
        self.functions.append(function)
        self._names |= names_in(function.__code__)
        names = function.__globals__
        for name in sorted(_globals_in(function.__code__)):  # a built-in's too, which a later cell may define
            self._globals[id(names), name] = names, name, names.get(name)
            self._add(names.get(name), 0)
        for name in sorted(self._names & vars(function).keys()):
            self._watch(partial(_attribute, function, name))
        for cell in function.__closure__ or ():
            self._watch(partial(contents, cell))
        self._add([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], 0, watched=False)

    def _add(self, value: Any, depth: int, watched: bool = True) -> None:
        if isinstance(value, _PLAIN):
            self.values.append(repr(value))
        elif id(value) in self._seen or depth > _DEEPEST:
            return
        elif is_helper(function := _attribute(value, "py_func") or value):
            self._add_function(function)
        else:
            self._seen[id(value)] = value
            self._add_object(value, depth + 1, watched)

    def _add_object(self, value: Any, depth: int, watched: bool) -> None:
        if isinstance(value, np.ndarray):
            self.values.append(value)
            self._watched.append((value.tobytes, value.tobytes()))
        elif isinstance(value, tuple | list | dict | set):
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            if watched and not isinstance(value, tuple):
                self._watched.append((partial(_same_items, value, items), True))
            for item in items:
                self._add(item, depth)
        elif isinstance(value, partial):
            self._add((value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._add((value.__func__, value.__self__), depth)
        elif callable(value) and is_helper(wrapped := _attribute(value, "__wrapped__")):  # as under functools.cache
            self._add(wrapped, depth)
        elif callable(value) and is_library(getattr(value, "__module__", None) or "builtins"):
            self.values.append(value)
        elif not (isinstance(value, ModuleType) and is_library(value.__name__)):
            if not isinstance(value, ModuleType) and type(value).__repr__ is not object.__repr__:
                self.values.append(repr(value))  # its state may have no name, as a Fraction's
            for owner in (value if isinstance(value, type) else type(value)).__mro__:
                for name, member in vars(owner).items():  # no code names `__call__`, `__init__` or `__getitem__`
                    if name.startswith("__") and is_helper(member):
                        self._watch(partial(_attribute, owner, name), depth)
            for name in sorted(self._names):
                if isinstance(member := getattr(type(value), name, None), property):
                    self._add(member.fget, depth)
                if _attribute(value, name) is not None or name in getattr(value, "__dict__", ()):
                    self._watch(partial(_attribute, value, name), depth)


def _are_equal(a: Any, b: Any) -> bool:
    return a == b if type(a) is bytes else isinstance(a, _PLAIN) and repr(a) == repr(b)
