"""Python's part of a call from `@njit` code: making its closure, planning a new shape, and raising its errors."""

from __future__ import annotations

import ctypes
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._graph.jitted import Jitted
from .._graph.structures import flatten
from ..dispatch.machine import settings
from ..dispatch.program.operands import is_addressable
from ..dispatch.runtime import code_cache, pool
from ..dispatch.runtime.code_cache import immortal
from ..kernels import njit_calls as native
from ..kernels import runtime
from ..kernels.lang import words_of
from ..kernels.lang.calls import Form
from ..kernels.simd import TIERS
from . import host, table
from .operators import OPERATORS
from .words import Reader, array_at, parts, width, with_steps, words_at

VERSION = 1  # of the words that compiled code passes. Numba's cache does not notice a new zenjit.


@dataclass(frozen=True)
class Site:
    """A call as it is written. Compiled code holds it as a pickle, and calls it once for its closure's address."""

    operator: str
    names: tuple[str, ...]
    forms: tuple[Form, ...]
    written: tuple[int, ...]  # places among the forms, as `out` is
    out: int | None
    result: tuple[str, int]  # its type and number of axes, unless it goes to `out`
    version: int = VERSION

    def __call__(self) -> int:
        if self.version != VERSION:
            raise RuntimeError("this @njit function was cached with another zenjit; delete its .nbi and .nbc files")
        text = repr(self)  # in which 1 is not True
        return (_by_text.get(text) or _by_text.setdefault(text, _Caller(self))).closure.ctypes.data


class _Caller:
    def __init__(self, site: Site) -> None:
        self.site, self.size, extents = site, 0, []
        for place, form in enumerate(site.forms):
            for part in parts(form):
                if part[0] == "array":
                    extents.append(native.Extent(self.size, part[2], np.dtype(part[1]).itemsize, place in site.written))
                self.size += width(part)
        self.count = len(extents)
        self.key_size = native.KEY_HEAD + self.size + self.count * sum(extent.written for extent in extents)
        if self.key_size > native.MAX_WORDS:
            raise ValueError(f"this call of {site.operator} has too many arguments for @njit")
        self._extents = np.array(words_of(native.Extent, extents), np.int64)
        self._function = Jitted(_function_of(site))
        bound = native.call_operator.bind(
            python=host.interpreter(_ASK),
            heap=host.heap(),
            shared=table.SHARED,
            site=id(immortal(self)),
            size=self.size,
            extents=self._extents.ctypes.data,
            count=self.count,
            workspace_bytes=pool.WORKSPACE_BYTES,
        )
        self.closure = np.array([code_cache.address(bound.variant, TIERS["generic"]), *bound.words], np.int64)

    def arguments(self, key: np.ndarray, addresses: int) -> tuple[tuple[Any, ...], list[int]]:
        reader = Reader(key[native.KEY_HEAD :].tolist(), words_at(addresses, self.count).tolist())
        return tuple(map(reader.read, self.site.forms)), reader.places

    def entry(self, key: np.ndarray, addresses: int, is_worker: bool) -> table.Entry:
        process, scope, now = settings.in_force(is_worker)  # they may have changed since the key was made
        key[native.PROCESS], key[native.SCOPE] = id(process), id(scope) if scope else 0
        with settings.using(now):
            return self._planned(key, addresses, (process, scope))

    def _planned(self, key: np.ndarray, addresses: int, options: Any) -> table.Entry:
        site, (values, places), arrays, weights = self.site, self.arguments(key, addresses), list[Any](), list[Any]()
        flatten(values, arrays, weights)
        for array in arrays:
            if not is_addressable(array):
                raise ValueError(f"an array has strides {array.strides}, which are not whole elements; pass a copy")
        compiled, _, packs = self._function._compiled_for(*values)
        made = [(dtype.name, len(shape)) for shape, dtype in compiled.results]
        if made != [site.result] * (site.out is None):
            raise TypeError(f"{site.operator} gives {made[0][0]} with {made[0][1]} axes here, which @njit cannot know")
        sources = [*places, *[native.RESULT] * len(made), *(-pack.ctypes.data for pack in packs)]
        if len(sources) > native.MAX_ARRAYS:
            raise ValueError(f"this call of {site.operator} has too many arrays for @njit")
        return table.Entry(key, compiled, sources, packs, weights, options)

    def run_watched(self, entry: table.Entry, addresses: int, result: int) -> None:
        """For the profiler and `explain`."""
        arrays: list[Any] = []
        flatten(self.arguments(entry.key, addresses)[0], arrays, [])
        made = entry.compiled(arrays, entry.packs)
        if self.site.out is None:
            array_at(result, made.dtype, made.shape)[...] = made


def _function_of(site: Site) -> Any:
    def operator(*values: Any) -> Any:
        given = list(zip(site.names, map(with_steps, values), strict=True))
        arguments = [value for name, value in given if name[0] == "_"]
        result = OPERATORS[site.operator](*arguments, **{name: value for name, value in given if name[0] != "_"})
        return result if site.out is None else None

    return operator


_by_text: dict[str, _Caller] = {}
_errors: dict[int, BaseException] = {}  # by thread; one of Numba's loses its thread-local data between requests


class Raised(Exception):
    """Compiled code can raise only a fixed class. Making this one raises the operator's own error."""

    def __new__(cls) -> Any:
        # There is none if a signal's handler raised as the request began.
        raise _errors.pop(threading.get_ident(), None) or KeyboardInterrupt()


def _serve(request: int, key_address: int, addresses: int, note: np.ndarray) -> None:
    caller: _Caller = ctypes.cast(int(words_at(key_address, 1)[native.SITE]), ctypes.py_object).value
    seat, value = int(note[native.MY_SEAT]), int(note[native.VALUE])
    if request == native.PLAN:
        key = words_at(key_address, caller.key_size).copy()
        note[native.ENTRY] = table.add(caller.entry(key, addresses, bool(note[native.IS_WORKER])), value).address
    elif request == native.FURNISH:
        table.furnish(seat)
    elif request == native.NO_MEMORY:
        raise MemoryError(f"there is not enough memory for the result of {caller.site.operator}")
    elif request == native.WATCH:
        caller.run_watched(table.by_address[int(note[native.ENTRY])], addresses, value)
    else:
        header = array_at(table.arena_of(seat), np.uint8, (8 * runtime.HEADER,))
        raise table.by_address[int(note[native.ENTRY])].compiled.program.error(pool.stop_in(header, value))


def _ask(request: int, key: int, addresses: int, note_address: int) -> None:
    note = words_at(note_address, native.NOTE)
    try:
        _serve(request, key, addresses, note)
        note[native.DONE] = 1
    except BaseException as error:
        # Its frames hold views of the caller's arrays, which may be freed before a debugger looks.
        error.__context__ = error.__cause__ = None
        _errors[threading.get_ident()] = error.with_traceback(None)
        if note[native.IS_WORKER]:
            warnings.warn(f"Numba drops errors under prange; this was one: {error!r}", RuntimeWarning, stacklevel=1)


_ASK = host.address_of(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(_ask))
