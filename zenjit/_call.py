"""The path of every call: look up its plan, or check its arguments and make one; then run it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ._keys import current_value, token
from ._tensors.arrays import Abstract, abstract_among, as_array, as_destination, note_write
from .dispatch.machine import settings, system
from .dispatch.program.plans import Plan
from .dispatch.program.programs import Program
from .dispatch.runtime import code_cache, pool, results, tracing

_MAX_PLANS = 2048  # of a few KiB each: many models' worth of shapes
_MAX_OVERLAP_WORK = 1000  # telling exactly whether two views overlap can take exponential time
_plans: dict[Any, Plan] = {}
_state, _arenas, _listeners, _current, _empty = pool.state, pool.arenas, tracing.listeners, settings.current, np.empty


class Operator:
    """An operator's name, the names of its arrays for errors, and `planner(plan, *static, *operands)`.

    Arrays beyond the named ones take the last name. `updates` has the places of those that it also writes. With
    `takes_results`, which is for graphs, the planner gets its results as its last operands and declares none.
    """

    def __init__(
        self,
        name: str,
        arrays: str,
        planner: Callable[..., Any],
        updates: tuple[int, ...] = (),
        takes_results: bool = False,
    ) -> None:
        self.name, self.arrays, self.planner = name, arrays.split(), planner
        self.updates, self.takes_results = updates, takes_results

    def inputs(self, arrays: Any) -> Any:
        """The arrays as kernels can read them."""
        names, last = self.arrays, len(self.arrays) - 1
        return (*[a if a is None else as_array(a, names[i if i < last else last]) for i, a in enumerate(arrays)],)

    def fill(self, now: settings.Settings, static: Any, arrays: Any, out: Any) -> Plan:
        """The plan for these arrays or operands. Nothing is compiled."""
        plan = Plan(now, arrays, out)
        plan.op = self.name
        self.planner(plan, *static, *plan.operands)
        return plan

    def plan(self, now: settings.Settings, static: Any, arrays: Any, out: np.ndarray | None) -> Plan:
        return make_ready(self.fill(now, static, arrays, out))


def make_ready(plan: Plan) -> Plan:
    """Make it a program of its own, and note what an eager call of it needs."""
    plan.program = Program.of_one(plan)
    large = any(results.is_large(*result) for result in plan.results)
    plan.table, plan.empty = plan.program.table, results.empty if large else np.empty
    plan.in_place_bits = sum(1 << i for i in plan.in_place)
    unusual = large or plan.wrap or plan.program.workspace_bytes > pool.WORKSPACE_BYTES or plan.settings.verbose
    plan.simple = len(plan.results) == 1 and not unusual
    return plan


def call(operator: Operator, static: tuple[Any, ...], out: Any, *arrays: Any) -> Any:
    """Run an operator. `static` holds its arguments other than arrays; an array may be None, or anything array-like.

    The planner runs once for each set of options, static arguments, types, shapes and strides.
    """
    layouts = pool.signature(*((_state, out) + arrays))  # noqa: RUF005 - unpacking would build a list first
    if not layouts:  # not plain arrays
        for array in (out, *arrays):
            if isinstance(array, Abstract):
                return array._record(operator, static, out, arrays)
        if out is not None and type(out) is not np.ndarray:
            call(operator, static, as_destination(out, "out"), *arrays)
            note_write(out)
            return out
        arrays = operator.inputs(arrays)
        layouts = pool.signature(_state, out, *arrays)
        if not layouts and (traced := abstract_among(arrays)):  # the values of a traced QuantizedArray
            return traced[0]._record(operator, static, out, arrays)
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
    if stopped := pool.launch(*((_state, plan.table, arena, workspace) + arrays + (out,))):  # noqa: RUF005
        raise plan.program.error(pool.stop_in(arena, stopped))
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
    if traced := abstract_among((a, b)):
        return len(traced) == 2 and traced[0]._overlaps(b)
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
        made = [plan.empty(*result) for result in plan.results]
    else:
        made = [out]
        for result in plan.results[1:]:
            made.append(_empty(*result))
    plan.program.run(*arrays, *made)
    if out is not None and made[0] is not out:
        out[...] = made[0]
        made[0] = out
    if watched:
        report(plan, arrays, time.perf_counter() - start - (tracing.pending.compile_seconds - compiled))
    if plan.wrap:
        return plan.wrap(made[0], arrays)
    return made[0] if len(made) == 1 else tuple(made)


def report(plan: Plan, arrays: Any, seconds: float) -> None:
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
        plan.count_flops(arrays) if plan.count_flops and arrays else plan.flops,
        plan.dims,
    )
    spent.compile_seconds = spent.pack_seconds = 0.0
    for listener in [*_listeners, *([tracing.verbose_listener] if plan.settings.verbose else [])]:
        listener(record)


# Planning again is what starts the child's own workers.
system.at_fork(after_in_child=_plans.clear)
