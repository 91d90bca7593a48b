"""`attention`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call, make_ready
from .._checks import chosen_precision
from .._tensors.arguments import arguments
from .._tensors.arrays import dtype_name
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import system
from ..dispatch.machine.settings import Settings
from ..dispatch.planners import checks
from ..dispatch.planners.attention import phases as planning
from ..dispatch.planners.attention.methods import Problem
from ..dispatch.planners.quantization import ARRAYS, Layout, Quantized
from ..dispatch.program.fragments import Length
from ..dispatch.program.operands import Operand, broadcast_shapes, name_of
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import pool
from ..kernels.attention.lengths import capacity
from ..kernels.simd import FLOATS, INTEGERS

_MAX_SHARED = 64  # a model has one or two in use for each cache
_shared: dict[Any, tuple[Plan, Problem | None]] = {}


def _with_heads(x: Operand) -> Operand:
    return x if x.ndim > 2 else x.broadcast_to((1, *x.shape), "")


def _result_shape(q: Operand, k: Operand, v: Operand) -> tuple[int, ...]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {x.shape}; it must be [..., heads, length, dim] or [length, dim]")
        if x.shape[-1] > planning.MAX_DIM:
            raise ValueError(f"{name} has shape {x.shape}; its last axis must be at most {planning.MAX_DIM}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"q has shape {q.shape}, so k must be [..., keys, {q.shape[-1]}], but it has shape {k.shape}")
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"k has shape {k.shape}, so v must be [..., {k.shape[-2]}, dim], but it has shape {v.shape}")
    heads = math.prod(q.shape[-3:-2])
    for name, x in (("k", k), ("v", v)):
        own = math.prod(x.shape[-3:-2])
        if heads % own if own else heads:
            raise ValueError(f"{name} has shape {x.shape}, with {own} heads; that must divide the {heads} heads of q")
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        try:
            batch = broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except ValueError:
            raise ValueError(f"the leading axes of q {q.shape}, k {k.shape} and v {v.shape} do not broadcast") from None
    return (*batch, heads, q.shape[-2], v.shape[-1])[-max(q.ndim, k.ndim, v.ndim) :]


def _checked(
    now: Settings, causal: Any, window: Any, scale: Any, softcap: Any, precision: Any, dtype: Any
) -> tuple[Any, ...]:
    """The static arguments as plain values, which are equal only if they mean the same."""
    window = None if window is None else _checks.integer(window, "window", 1)
    if softcap is not None and not 0 < _checks.real(softcap, "softcap") < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, got {softcap}")
    return (
        _checks.flag(causal, "causal") or window is not None,
        window,
        None if scale is None else _checks.real(scale, "scale"),
        None if softcap is None else float(softcap),
        chosen_precision(now, precision),
        None if dtype is None else dtype_name(dtype),
    )


def _checked_lengths(plan: Plan, lengths: Operand, batch: tuple[int, ...], keys: int) -> Operand:
    def error(length: int) -> ValueError:
        return ValueError(f"key_lengths holds {length}, but k has {keys} keys; each must be from 0 to {keys}")

    if lengths.size and lengths.dtype not in INTEGERS:
        raise TypeError(f"key_lengths has dtype {lengths.dtype}; it must hold integers")
    spread = lengths.broadcast_to(batch, "key_lengths")
    if lengths.size:
        checks.require_range(plan, lengths, 0, keys + 1, error)
    return spread


def _plan(
    plan: Plan,
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    precision: Any,
    dtype: Any,
    layouts: tuple[Layout | None, ...] | None,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    lengths: Operand | None,
    *parameters: Operand | None,
    room: int | None = None,
) -> Problem | None:
    """With `room`, the plan is made for that many keys, and never learns how many this call has.

    If `k` or `v` holds codes, it has a layout, and the rest of its arrays are its half of `parameters`.
    """
    causal, window, scale, softcap, precision, dtype = _checked(
        plan.settings, causal, window, scale, softcap, precision, dtype
    )
    layouts = layouts or (None, None)
    rest = parameters[: ARRAYS - 1], parameters[ARRAYS - 1 :]
    quantized = [layout and Quantized(layout, x, *own) for layout, x, own in zip(layouts, (k, v), rest, strict=True)]
    k, v = (planning.decoded(coded) if coded else x for coded, x in zip(quantized, (k, v), strict=True))
    q, k, v = _checks.numbers(q, "q"), _checks.numbers(k, "k"), _checks.numbers(v, "v")
    shape = _result_shape(q, k, v)
    keys = Length(k.slot, k.ndim - 2) if room else k.shape[-2]
    if room:
        k, v = (replace(x, shape=(*x.shape[:-2], room, x.shape[-1])) for x in (k, v))
    if mask:
        if mask.dtype not in ("bool", *FLOATS):
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool (true attends) or a float type (added)")
        mask = _with_heads(mask.broadcast_to((*shape[:-1], k.shape[-2]), "mask"))
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    lengths = lengths and _checked_lengths(plan, lengths, shape[:-3], k.shape[-2])
    how = planning.Options(mask, causal, window, scale, precision, quantized, softcap, lengths)
    out = plan.result(shape, _checks.result_type(plan, dtype, _checks.implied_type(q.dtype)))
    plan.allow_in_place(q)
    if not out.size:
        return None
    problem = planning.attend(plan, [_with_heads(x) for x in (q, k, v)], keys, _with_heads(out), how)
    plan.flops = problem.flops(k.shape[-2])
    if lengths:
        plan.count_flops = lambda arrays: sum(map(problem.flops, arrays[4].ravel().tolist())) // arrays[4].size
    return problem


def _can_grow(k: np.ndarray | None, v: np.ndarray | None) -> bool:
    """Whether keys and values are equally many, and read where they lie."""
    if k is None or v is None or k.ndim < 2 or k.shape[-2:-1] != v.shape[-2:-1]:
        return False
    return k.strides[-1] == k.itemsize and v.strides[-1] == v.itemsize


class _Attention(Operator):
    """A decoder's keys grow with each token, and planning afresh would take a tenth of a small model's time.

    So calls that differ only in the number of keys, within one capacity, run the same program.
    """

    def plan(self, now: Settings, static: Any, arrays: Any, out: np.ndarray | None) -> Plan:
        q, k, v, mask, lengths = arrays[:5]
        static, layouts, room, key = _checked(now, *static[:-1]), static[-1], None, None
        shares = mask is None and lengths is None and not layouts and _can_grow(k, v)
        if shares and (signature := pool.signature(pool.state, out, q, k[..., :0, :], v[..., :0, :])):
            room = capacity(k.shape[-2])
            key = now, static, signature, room
        if not (found := _shared.get(key)):
            plan = Plan(now, arrays, out)
            plan.op = self.name
            found = plan, self.planner(plan, *static, layouts, *plan.operands, room=room)
            make_ready(plan)
            if key:
                if len(_shared) >= _MAX_SHARED:
                    _shared.clear()
                _shared[key] = found
        # What the profiler shows is this call's own.
        plan = object.__new__(Plan)
        plan.__dict__ = found[0].__dict__.copy()
        plan.shown = [(x.shape, name_of(x.dtype)) for x in (q, k, v, mask) if x is not None]
        for place, layout in enumerate(layouts or (), 1):
            if layout:
                plan.shown[place] = layout.shape, layout.code
        plan.flops = found[1].flops(plan.shown[1][0][-2]) if found[1] else 0
        return plan


_ATTENTION = _Attention("attention", "q k v mask key_lengths", _plan)


def _stored(x: Any) -> tuple[Any, ...]:
    """The layout of keys or values, if they are quantized, and their arrays."""
    layout, arrays = arguments(x)
    return (layout, *arrays) if layout and x.size else (None, x, *[None] * (ARRAYS - 1))


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    key_lengths: Any = None,
    softcap: float | None = None,
    precision: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`softmax(q @ k.mT * scale + mask) @ v`, as [..., heads, queries, value dim], in memory linear in the lengths.

    - `q`: [..., heads, queries, dim].
    - `k`, `v`: [..., key heads, keys, dim] and [..., key heads, keys, value dim], plain or quantized. Each key head
      serves a run of query heads.
    - `mask`: boolean (true attends) or float (added); it broadcasts to [..., heads, queries, keys]. Masked keys
      contribute nothing, whatever they hold, and a fully masked row gives zeros.
    - `causal`: no query sees a later key. The last query stands at the last key.
    - `window`: each query sees only this many latest keys, its own included. It implies `causal`.
    - `scale`: by default `1 / sqrt(dim)`.
    - `key_lengths`: integers that broadcast to the axes before the heads. Each sequence uses only its first that many
      keys, and `causal` and `window` count from its last.
    - `softcap`: turns a score into `softcap * tanh(score / softcap)`, before the mask.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(k) is not QuantizedArray and type(v) is not QuantizedArray:
        return call(
            _ATTENTION, (causal, window, scale, softcap, precision, dtype, None), out, q, k, v, mask, key_lengths
        )
    (k_layout, k, *k_rest), (v_layout, v, *v_rest) = _stored(k), _stored(v)
    static = causal, window, scale, softcap, precision, dtype, (k_layout, v_layout)
    return call(_ATTENTION, static, out, q, k, v, mask, key_lengths, *k_rest, *v_rest)


# Planning again is what starts the child's own workers.
system.at_fork(after_in_child=_shared.clear)
