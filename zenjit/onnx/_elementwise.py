"""Elementwise operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .. import post, simd
from .._chains import PostOp
from .._graph.formulas import elementwise
from .._ops.elementwise import apply
from ..kernels.post_ops import Step
from ..kernels.quant.codes import LIMITS
from ..kernels.simd import FLOAT8
from ._model import FLOATS, numpy_type
from ._values import Array, converted, in_memory_order, is_constant

_FLOAT8_LIMITS = {np.dtype(name): LIMITS[name][1] for name in FLOAT8}


def widened(x: Array) -> Array:
    """In the type that its arithmetic takes."""
    return x if x.dtype == np.float64 else converted(x, np.float32)


def _activated(x: Array, *steps: Any) -> Array:
    return in_memory_order(lambda x: apply(x, steps), x)


def activation(step: Any) -> Callable[[Array], Array]:
    return lambda x: _activated(x, step)


softplus = activation(PostOp(Step("softplus"), ()))


def erf(x: Array) -> Array:
    """NumPy has none. As a term of a formula, it lets a written-out GELU be recognized."""
    return apply(x, post.custom(simd.erf)) if is_constant(x) else elementwise(x._graph, "erf", x.dtype.name, x)


def relu(x: Array) -> Array:
    return _activated(x, "relu") if x.dtype in FLOATS else np.maximum(x, 0)


def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


def softsign(x: Array) -> Array:
    x = widened(x)
    return x / (1 + abs(x))


def gelu(x: Array, *, approximate: str = "none") -> Array:
    return _activated(x, "gelu_tanh" if approximate == "tanh" else "gelu")


def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return _activated(x, "silu" if alpha == 1 else PostOp(Step("swish", 1), (np.array(alpha),)))


def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return _activated(x, post.leaky_relu(alpha))


def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return _activated(x, post.elu(alpha))


def selu(x: Array, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Array:
    return _activated(x, post.elu(alpha), post.mul(gamma))


def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return _activated(x, PostOp(Step("celu", 1), (np.array(alpha),)))


def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return _activated(x, post.mul(alpha), post.add(beta), post.clip(0, 1))


def clip(x: Array, min: Any = None, max: Any = None, *, opset: int) -> Array:
    """A float bound that is left out is the type's largest finite number, so infinities do not pass."""
    if x.dtype in FLOATS:
        narrow = opset < 11 and x.dtype == np.float64  # the bounds are float32 attributes
        largest = float(ml_dtypes.finfo(np.float32 if narrow else x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    for bound, limit in ((min, np.maximum), (max, np.minimum)):
        if bound is not None:
            x = limit(x, (np.asarray(bound, x.dtype) if is_constant(bound) else bound).reshape(()))
    return x


def divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b  # integers round towards zero


def power(x: Array, exponent: Array) -> Array:
    if x.dtype in FLOATS and is_constant(exponent) and not exponent.ndim and exponent == 2:
        return x * x
    if x.dtype in FLOATS and exponent.dtype == x.dtype:
        return np.power(x, exponent)
    real = np.power(x.astype(np.float64), exponent.astype(np.float64)).astype(x.dtype)
    if x.dtype in FLOATS or exponent.dtype in FLOATS:
        return real
    whole = np.power(x, np.maximum(converted(exponent, x.dtype), 0))  # NumPy refuses an integer's negative powers
    return np.where(exponent < 0, real, whole)


def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def of(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator without attributes."""
    return lambda *inputs: function(*inputs)


def folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(function, inputs)


def sum_(first: Array, *rest: Array) -> Array:
    """It rounds once."""
    return functools.reduce(np.add, rest, first.astype(np.float64) if len(rest) > 1 else first)


def mean(*terms: Array) -> Array:
    return widened(sum_(*terms)) / len(terms)


def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widened(x)
    return (x == np.inf) & bool(detect_positive) | (x == -np.inf) & bool(detect_negative)


def shift(x: Array, places: Array, *, direction: str) -> Array:
    return x << places if direction == "LEFT" else x >> places


def shrink(x: Array, *, bias: float = 0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def thresholded_relu(x: Array, *, alpha: float = 1) -> Array:
    return np.where(x > alpha, x, np.zeros((), x.dtype))


def geglu(gate: Array, x: Array, *, approximate: str = "none") -> Array:
    return gelu(widened(gate), approximate=approximate) * widened(x)


def swiglu(gate: Array, x: Array, *, alpha: float = 1) -> Array:
    return swish(widened(gate), alpha=alpha) * widened(x)


def bit_cast(x: Array, *, to: int) -> Array:
    if numpy_type(to).itemsize != x.itemsize:
        raise ValueError(f"{x.dtype} and {numpy_type(to)} differ in width")
    return x.view(numpy_type(to))


def cast_like(x: Array, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Array:
    dtype = like.dtype
    if x.dtype == dtype:
        return x
    if saturate and dtype in _FLOAT8_LIMITS:
        x = np.clip(widened(x), -_FLOAT8_LIMITS[dtype], _FLOAT8_LIMITS[dtype])
    return x.astype(dtype) if np.can_cast(x.dtype, dtype, "unsafe") else x.astype(np.float32).astype(dtype)


def cast_to(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast_like(x, np.empty(0, numpy_type(to)), saturate=saturate)
