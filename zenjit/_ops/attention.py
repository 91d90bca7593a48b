"""`attention`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from .._weights.sides import chosen_precision
from ..dispatch import attention as planning
from ..dispatch import pool
from ..dispatch.operands import Operand
from ..dispatch.plans import Plan
from ..dispatch.settings import Settings
from ..kernels.simd import FLOATS

_MAX_KINS = 64  # a model has one or two for each cache
_latest: dict[Any, planning.Attention | None] = {}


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
            batch = np.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except ValueError:
            raise ValueError(f"the leading axes of q {q.shape}, k {k.shape} and v {v.shape} do not broadcast") from None
    return (*batch, heads, q.shape[-2], v.shape[-1])[-max(q.ndim, k.ndim, v.ndim) :]


def _plan(
    plan: Plan,
    causal: Any,
    window: Any,
    scale: Any,
    precision: Any,
    dtype: Any,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
) -> planning.Attention | None:
    q, k, v = _checks.numbers(q, "q"), _checks.numbers(k, "k"), _checks.numbers(v, "v")
    shape = _result_shape(q, k, v)
    if mask:
        if mask.dtype not in ("bool", *FLOATS):
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool (true attends) or a float type (added)")
        mask = _with_heads(mask.broadcast_to((*shape[:-1], k.shape[-2]), "mask"))
    window = None if window is None else _checks.integer(window, "window", 1)
    causal = _checks.flag(causal, "causal") or window is not None
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else _checks.real(scale, "scale")
    how = planning.Options(mask, causal, window, scale, chosen_precision(plan.settings, precision))
    out = plan.result(shape, _checks.result_type(plan, dtype, _checks.implied_type(q.dtype)))
    plan.allow_in_place(q)
    return planning.Attention(plan, [_with_heads(x) for x in (q, k, v)], _with_heads(out), how) if out.size else None


class _Attention(Operator):
    """A decoder's keys grow with each token, and planning afresh would take a tenth of a small model's time."""

    def plan(self, now: Settings, static: Any, arrays: Any, out: np.ndarray | None) -> Plan:
        q, k, v, mask = arrays
        kin: Any = None  # all that keys a plan, but the number of keys
        if mask is None and k is not None and v is not None and k.ndim > 1 and k.shape[-2:-1] == v.shape[-2:-1]:
            layouts = pool.signature(pool.state, out, q, k[..., :0, :], v[..., :0, :])
            try:
                earlier, kin = _latest.get((now, static, layouts)), layouts and (now, static, layouts)
            except TypeError:  # a static argument that cannot be a key
                earlier = None
            if earlier and (plan := earlier.stretched(k.shape[-2])):
                return plan
        plan = Plan(now, arrays, out)
        plan.op = self.name
        made = self.planner(plan, *static, *plan.operands)
        plan.assemble()
        if len(_latest) >= _MAX_KINS:
            _latest.clear()
        if kin:
            _latest[kin] = made
        return plan


_ATTENTION = _Attention("attention", "q k v mask", _plan)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    precision: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`softmax(q @ k.mT * scale + mask) @ v` on `[..., heads, length, dim]`, in memory linear in the lengths.

    `k` and `v` may have fewer heads, each shared by a run of query heads. `mask` is boolean (true attends) or float
    (added). `causal` aligns the last query with the last key; `window` is causal too, and keeps each query's latest
    keys, its own included. Masked keys contribute nothing, whatever they hold, and a fully masked row gives zeros.
    `scale` is by default `1 / sqrt(dim)`.
    """
    return call(_ATTENTION, (causal, window, scale, precision, dtype), out, q, k, v, mask)
