"""A digest of all that a kernel's machine code follows from, which names it in the cache on disk."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import ml_dtypes
import numba
import numpy as np

from ..simd import Target
from .closures import Kernel, Variant

_PACKAGE = __package__.rpartition(".")[0]
_LOADED_LATE = {f"{__package__}.calls"}  # it shapes no kernel, and a digest must not depend on whether it is loaded
_PLAIN = (int, float, complex, str, bytes, np.generic, np.dtype, range, type(None))


def digest(variant: Variant, tier: Target) -> str:
    """Of the toolchain, the tier, the kernel's code and constants, and whatever that code calls or captures."""
    versions = [module.__version__ for module in (numba, llvmlite, ml_dtypes, np)]
    walk = _Walk()
    walk.add([versions, sys.version, sys.platform, tier, variant.kernel, variant.key, sys.modules[__package__]])
    return hashlib.sha256(repr((walk.parts, sorted(map(_source_digest, walk.modules)))).encode()).hexdigest()[:32]


def _is_ours(module: str | None, package: str = "zenjit") -> bool:
    return f"{module}.".startswith(f"{package}.")


@functools.cache
def _source_digest(module: str) -> str:
    """Of its text, and of the plain values among its names, which it may have imported."""
    names = vars(sys.modules[module])
    walk = _Walk()
    if _is_ours(module, _PACKAGE):
        walk.add([value for name, value in names.items() if name.isupper()])
    text = Path(names["__file__"]).read_bytes() if names.get("__file__") else b""
    return hashlib.sha256(text + repr(walk.parts).encode()).hexdigest()


@functools.cache
def _imports(module: str) -> frozenset[str]:
    """The modules of kernels whose functions or classes it names."""
    values = (getattr(value, "function", value) for value in vars(sys.modules[module]).values())
    owners = (v.__name__ if isinstance(v, ModuleType) else getattr(v, "__module__", None) for v in values)
    return frozenset(owner for owner in owners if owner and _is_ours(owner, _PACKAGE)) - _LOADED_LATE


class _Walk:
    """Our own code counts by its modules' sources. Other code, such as a notebook's, counts by its bytecode."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.modules: set[str] = set()
        self._seen: dict[int, Any] = {}  # it keeps each alive, so that no id comes twice

    def add(self, value: Any) -> None:
        self.parts.append(type(value).__name__)
        if isinstance(value, _PLAIN):
            self.parts.append(repr(value))
        elif isinstance(value, np.ndarray):
            self.parts += [value.dtype, value.shape, value.tobytes()]
        elif isinstance(value, set | frozenset):
            self.add(sorted(value, key=repr))
        elif isinstance(value, dict):
            self.add(list(value.items()))
        elif isinstance(value, list | tuple):
            self.parts.append(len(value))
            for item in (*value, *([type(value)] if hasattr(value, "_fields") else [])):
                self.add(item)
        elif isinstance(value, CodeType):
            lines = [line and line - value.co_firstlineno for _, _, line in value.co_lines()]  # a fault reports one
            parameters = value.co_varnames, value.co_freevars, value.co_argcount, value.co_kwonlyargcount
            self.add([value.co_code, value.co_names, value.co_consts, parameters, repr(lines)])
        else:
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, Kernel):
            self.add([value.function, value.signature])
        elif isinstance(value, ModuleType):
            self._add_module(value.__name__)
        elif isinstance(value, type):
            self._add_definition(value)
        elif isinstance(value, FunctionType):
            ours = _is_ours(value.__globals__.get("__name__"))  # someone else's wrapper may change the meaning
            self._add_definition(getattr(value, "__wrapped__", value) if ours else value)
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords])
        elif isinstance(getattr(value, "py_func", None), FunctionType):  # under @njit
            self.add(value.py_func)
        elif isinstance(value, property | staticmethod | classmethod):
            self.add(getattr(value, "fget", None) or value.__func__)  # type: ignore[union-attr]
        elif dataclasses.is_dataclass(value):
            self.add([type(value), *(getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)])
        elif hasattr(value, "__qualname__"):  # a built-in function, or a method
            self.add([value.__qualname__, getattr(value, "__self__", None), getattr(value, "__func__", None)])
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self.add([type(value), getattr(value, "__dict__", None)])

    def _add_module(self, name: str) -> None:
        self.parts.append(name)
        waiting = [name] if _is_ours(name) else []
        while waiting:
            self.modules.add(module := waiting.pop())
            waiting += _imports(module) - self.modules

    def _add_definition(self, value: Any) -> None:
        self.parts.append(value.__qualname__)
        self._add_module(value.__module__)
        if id(value) in self._seen:
            self.parts.append(list(self._seen).index(id(value)))  # names alone do not tell two lambdas apart
            return
        if str(value.__module__).partition(".")[0] in sys.stdlib_module_names:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self.add([[*map(contents, value.__closure__ or ())], value.__defaults__, value.__kwdefaults__])
        if _is_ours(value.__module__):
            return
        if isinstance(value, type):
            self.add([value.__bases__, {name: v for name, v in vars(value).items() if name[0] != "_" or callable(v)}])
            return
        names = sorted(names_in(value.__code__))
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        theirs = [module for module in used if isinstance(module, ModuleType) and not _is_ours(module.__name__)]
        attributes = [vars(module)[name] for module in theirs for name in names if name in vars(module)]
        self.add([value.__code__, value.__annotations__, used, attributes])


def contents(cell: Any) -> Any:
    """Of a closure's cell; None while it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
