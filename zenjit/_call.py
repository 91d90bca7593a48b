"""The path of every call: look up its plan, or check its arguments and make one; then run it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ._keys import current_value, token
from ._tensors.arrays import as_array, as_destination, note_write
from .dispatch.machine import settings
from .dispatch.program.plans import Plan
from .dispatch.runtime import code_cache, pool, tracing

_MAX_PLANS = 2048  # of a few KiB each: many models' worth of shapes
_MAX_OVERLAP_WORK = 1000  # telling exactly whether two views overlap can take exponential time
_plans: dict[Any, Plan] = {}
_state, _arenas, _listeners, _current, _empty = pool.state, pool.arenas, tracing.listeners, settings.current, np.empty


class Operator:
    """An operator's name, the names of its arrays for errors, and `planner(plan, *static, *operands)`.

    Arrays beyond the named ones take the last name.
    """

    def __init__(self, name: str, arrays: str, planner: Callable[..., Any]) -> None:
        self.name, self.arrays, self.planner = name, arrays.split(), planner

    def inputs(self, arrays: Any) -> Any:
        """The arrays as kernels can read them."""
        names, last = self.arrays, len(self.arrays) - 1
        return (*[a if a is None else as_array(a, names[i if i < last else last]) for i, a in enumerate(arrays)],)

    def plan(self, now: settings.Settings, static: Any, arrays: Any, out: np.ndarray | None) -> Plan:
        plan = Plan(now, arrays, out)
        plan.op = self.name
        self.planner(plan, *static, *plan.operands)
        plan.assemble()
        return plan


def call(operator: Operator, static: tuple[Any, ...], out: Any, *arrays: Any) -> Any:
    """Run an operator. `static` holds its arguments other than arrays; an array may be None, or anything array-like.

    The planner runs once for each set of options, static arguments, types, shapes and strides.
    """
    layouts = pool.signature(*((_state, out) + arrays))  # noqa: RUF005 - unpacking would build a list first
    if not layouts:  # not plain arrays
        if out is not None and type(out) is not np.ndarray:
            call(operator, static, as_destination(out, "out"), *arrays)
            note_write(out)
            return out
        arrays = operator.inputs(arrays)
        layouts = pool.signature(_state, out, *arrays)
    try:
        plan = _plans[operator, _current(), token(*static), layouts]
    except (KeyError, TypeError):  # new, or a static argument that cannot be a key
        plan = None
    if plan is None:  # outside the handler, or every error in an argument would show the key's as its cause
        arrays = operator.inputs(arrays)
        plan = _planned(operator, static, out, arrays)
    if out is None:
        if _listeners or not plan.simple:
            return _run(plan, None, arrays)
        shape, dtype = plan.results[0]
        out = _empty(shape, dtype)
    elif plan.writes_out and pool.meeting(_state, out, *arrays) & ~plan.in_place_bits and _clashes(plan, out, arrays):
        out[...] = call(operator, static, _empty(out.shape, out.dtype), *arrays)
        return out
    elif _listeners or not plan.simple or not plan.writes_out:
        return _run(plan, out, arrays)
    try:  # `pool.run`, without the cost of a call
        arena, workspace = borrowed = _arenas.pop()
    except IndexError:
        arena, workspace = borrowed = pool.new_arena()
    pool.launch(*((_state, plan.program, arena, workspace) + arrays + (out,)))  # noqa: RUF005
    _arenas.append(borrowed)
    return out


def _planned(operator: Operator, static: Any, out: np.ndarray | None, arrays: Any) -> Plan:
    now, static, layouts = _current(), tuple(map(current_value, static)), pool.signature(_state, out, *arrays)
    try:
        key = layouts and (operator, now, token(*static), layouts)
    except TypeError:
        key = None
    plan = _plans.get(key)
    if plan is None:
        plan = code_cache.in_default_float_mode(operator.plan, now, static, arrays, out)
        if key:
            if len(_plans) >= _MAX_PLANS:
                for oldest in list(_plans)[: _MAX_PLANS // 4]:
                    _plans.pop(oldest, None)
            _plans[key] = plan
    return plan


def _clashes(plan: Plan, out: np.ndarray, arrays: Any) -> bool:
    """Whether writing to `out` could change an input before it is read."""
    for i, array in enumerate(arrays):
        if array is not None and overlap(array, out) and not (i in plan.in_place and _same_elements(array, out)):
            return True
    return False


def _same_elements(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.strides, a.dtype, a.ctypes.data) == (b.shape, b.strides, b.dtype, b.ctypes.data)


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    if not pool.meeting(_state, a, b):
        return False
    try:
        return bool(np.shares_memory(a, b, _MAX_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _run(plan: Plan, out: np.ndarray | None, arrays: Any) -> Any:
    watched = (_listeners or plan.settings.verbose) and not tracing.pending.packing
    if watched:
        if tracing.pending.explaining:
            tracing.pending.explaining(plan)
        start, compiled = time.perf_counter(), tracing.pending.compile_seconds
    if out is None or not plan.writes_out:
        results = [plan.empty(*result) for result in plan.results]
    else:
        results = [out]
        for result in plan.results[1:]:
            results.append(_empty(*result))
    pool.run(plan.program, plan.workspace_bytes, *arrays, *results)
    if out is not None and results[0] is not out:
        out[...] = results[0]
        results[0] = out
    if watched:
        _report(plan, arrays, time.perf_counter() - start - (tracing.pending.compile_seconds - compiled))
    if plan.wrap:
        return plan.wrap(results[0], arrays)
    return results[0] if len(results) == 1 else tuple(results)


def _report(plan: Plan, arrays: Any, seconds: float) -> None:
    spent = tracing.pending
    shapes, dtypes = zip(*plan.shown, *((shape, dtype.name) for shape, dtype in plan.results[:1]), strict=True)
    hit = not spent.compile_seconds and not spent.pack_seconds
    record = tracing.Record(
        plan.op,
        shapes,
        dtypes,
        plan.name,
        plan.target.name,
        plan.threads,
        hit,
        seconds,
        spent.compile_seconds,
        spent.pack_seconds,
        plan.count_flops(arrays) if plan.count_flops else plan.flops,
        plan.dims,
    )
    spent.compile_seconds = spent.pack_seconds = 0.0
    for listener in [*_listeners, *([tracing.verbose_listener] if plan.settings.verbose else [])]:
        listener(record)


if hasattr(os, "register_at_fork"):  # planning again is what starts the child's own workers
    os.register_at_fork(after_in_child=_plans.clear)
