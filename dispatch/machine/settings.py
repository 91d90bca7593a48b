"""Options: their values for the process and for a `with` block, their environment variables, and their checks."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from ...kernels.simd import TIERS, Target
from . import isa, system

MAX_THREADS = 1024  # the seats of the pool


@dataclass(frozen=True, eq=False)
class Settings:
    """One value for each option. Equal values share an object, so plans are keyed by its identity."""

    isa: Target
    threads: int
    split_threshold: int | None
    precision: str
    batch_invariant: bool
    native_f16: bool
    weight_cache_bytes: int
    verbose: bool

    @property
    def f16_fma(self) -> bool:
        return self.native_f16 and self.isa.float16_fma


def _tier(value: Any, name: str) -> Target:
    if isinstance(value, Target):  # how tests ask for an emulated tier
        value, emulated = value.machine.name, value
        _tier(value, name)
        return emulated
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}; available: {', '.join(isa.available())}")
    if value not in isa.available():
        problem = "which this CPU or Numba's target lacks" if value in TIERS else "which is no ISA tier"
        raise ValueError(f"{name} is {value!r}, {problem}; available: {', '.join(isa.available())}")
    return isa.available()[value]


def integer(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


_amount = partial(integer, least=0, most=2**62)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


_PRECISIONS = {"f32": "f32", "bf16": "bf16", "f16": "f16", "float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_PRECISIONS |= {"int16": "int16", "fast": "fast"}


def precision(value: Any, name: str) -> str:
    spelling = value if isinstance(value, str) else getattr(value, "__name__", None) or str(value)
    if spelling not in _PRECISIONS:
        raise ValueError(f"{name} must be 'f32', 'bf16', 'f16', 'int16' or 'fast', got {value!r}")
    return _PRECISIONS[spelling]


def _parse_flag(text: str) -> bool:
    return bool(["0", "1", "false", "true", "no", "yes", "off", "on"].index(text) % 2)


def _default_threads() -> int:
    # OpenMP's variable may list one count for each level of nesting. It is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(text) if text.isdecimal() and int(text) else system.usable_cores(), MAX_THREADS)


# name: environment variable, parser of its text, check, default
_OPTIONS: dict[str, tuple[str, Callable[[str], Any], Callable[[Any, str], Any], Callable[[], Any]]] = {
    "isa": ("ZENJIT_ISA", str, _tier, isa.best),
    "threads": ("ZENJIT_NUM_THREADS", int, partial(integer, least=1, most=MAX_THREADS), _default_threads),
    "split_threshold": ("ZENJIT_SPLIT_THRESHOLD", int, _amount, lambda: None),
    "precision": ("ZENJIT_PRECISION", str, precision, lambda: "f32"),
    "batch_invariant": ("ZENJIT_BATCH_INVARIANT", _parse_flag, flag, lambda: False),
    "native_f16": ("ZENJIT_NATIVE_F16", _parse_flag, flag, lambda: True),
    "weight_cache_bytes": ("ZENJIT_WEIGHT_CACHE_BYTES", int, _amount, lambda: system.memory_bytes() // 4),
    "verbose": ("ZENJIT_VERBOSE", _parse_flag, flag, lambda: False),
}


def _default(name: str) -> Any:
    variable, parse, check, fallback = _OPTIONS[name]
    text = os.environ.get(variable, "").strip()
    if not text:
        return fallback()
    try:
        value = parse(text.lower())
    except ValueError:
        raise ValueError(f"{variable} must be {'an integer' if parse is int else '0 or 1'}, got {text!r}") from None
    return check(value, variable)


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    for name in changes.keys() - _OPTIONS.keys():
        raise TypeError(f"{name!r} is not an option; the options are {', '.join(_OPTIONS)}")
    return {
        name: _default(name) if value is None else _OPTIONS[name][2](value, name) for name, value in changes.items()
    }


@lru_cache(maxsize=256)
def _shared(*values: Any) -> Settings:
    return Settings(*values)


def _changed(base: Settings | None, changes: dict[str, Any]) -> Settings:
    return _shared(*(changes[n] if n in changes else getattr(base, n) if base else _default(n) for n in _OPTIONS))


# Calls from @njit code tell options apart by ids: of the process's settings, and of a scope's `identity`.
_PROCESS_ID, _LIVE_SCOPES, _LATEST_SCOPE = range(3)  # as in kernels/njit_calls.py, which importing must not load
published = array("q", [0, 0, 0])
scope_id: ContextVar[int] = ContextVar("zenjit scope")
_identity = lru_cache(maxsize=256)(lambda changes: object())


class _Scope:
    """The changes of the `with` blocks in force, laid over whatever the process's settings are now."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._published = published  # at exit the module's names go first
        published[_LIVE_SCOPES] += 1
        self.changes, self.identity = changes, _identity(frozenset(changes.items()))
        self.known = _process, _changed(_process, changes)

    def __del__(self, live: int = _LIVE_SCOPES) -> None:
        self._published[live] -= 1

    def settings(self) -> Settings:
        if self.known[0] is not _process:
            self.known = _process, _changed(_process, self.changes)
        return self.known[1]


_process: Settings | None = None  # read from the environment on first use, so that a bad value cannot break import
_scope: ContextVar[_Scope | None] = ContextVar("zenjit options", default=None)
_open: list[_Scope] = []  # the users' blocks, of all threads


def current() -> Settings:
    scope = _scope.get()
    return (_process or set_for_process({})) if scope is None else scope.settings()


def in_force(latest: bool) -> tuple[Settings, object, Settings]:
    """The process's settings, the scope's identity or None, and the two together.

    With `latest`, the scope is the one last entered by any thread. Numba's threads cannot tell whom they work for.
    """
    process, scope = _process or set_for_process({}), next(iter(_open[-1:]), None) if latest else _scope.get()
    return (process, scope.identity, _changed(process, scope.changes)) if scope else (process, None, process)


def set_for_process(changes: dict[str, Any]) -> Settings:
    global _process
    _process = _changed(_process, _checked(changes))
    published[_PROCESS_ID] = id(_process)
    return _process


def scoped(changes: dict[str, Any]) -> AbstractContextManager[None]:
    """A bad option raises here, before any block is entered."""
    return _in_scope(_checked(changes), _open)


def using(settings: Settings) -> AbstractContextManager[None]:
    return _in_scope(vars(settings), [])


@contextmanager
def _in_scope(changes: dict[str, Any], listed: list[_Scope]) -> Iterator[None]:
    outer = _scope.get()
    scope = _Scope((outer.changes if outer else {}) | changes)
    token, id_token = _scope.set(scope), scope_id.set(id(scope.identity))
    listed.append(scope)
    try:
        _publish_latest()
        yield
    finally:
        listed.remove(scope)
        _publish_latest()
        _scope.reset(token)
        scope_id.reset(id_token)


def _publish_latest() -> None:
    latest = None
    while latest != _open[-1:]:  # another thread may enter or leave a block meanwhile
        latest = _open[-1:]
        published[_LATEST_SCOPE] = id(latest[0].identity) if latest else 0
