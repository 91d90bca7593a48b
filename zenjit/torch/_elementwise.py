"""Elementwise operators and reductions. PyTorch's result type decides the arithmetic, not NumPy's promotion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.formulas import elementwise
from .._graph.functions.arguments import working_type
from .._graph.traced import Traced
from .._ops.transformer import topk
from ._table import Array, Lowering, Site, Unsupported, lowers, widened

# ATen's names, and those of the terms of a formula.
_ALIKE = """exp exp2 expm1 log log2 log10 log1p sqrt reciprocal sin cos tan sinh cosh tanh erf floor ceil trunc
    maximum minimum fmax fmin fmod remainder copysign hypot logaddexp logaddexp2 gcd lcm floor_divide bitwise_and
    bitwise_or bitwise_xor sigmoid silu mish hardswish"""
_TERMS = {name: name for name in _ALIKE.split()} | {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"mul": "multiply", "true_divide": "divide", "neg": "negative", "abs": "absolute", "bitwise_not": "invert"},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "left_shift"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "right_shift"),
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS |= {"ge": "greater_equal"}
Axes = Sequence[int] | int | None


def term(site: Site, name: str, *operands: Any) -> Array:
    """A number keeps float32's digits beside a 16-bit array, as in PyTorch."""
    alike = all(isinstance(x, Traced) and x._view.dtype == site.dtype for x in operands)
    dtype = site.dtype if alike else working_type(site.dtype)
    return elementwise(site.graph, name, dtype, *(site.typed(x, dtype) for x in operands))


def _of_term(name: str) -> Lowering:
    return lambda site, *operands: term(site, name, *operands)


def _of_test(name: str, dtype: str | None = None) -> Lowering:
    def test(site: Site, *operands: Any) -> Array:
        common = dtype or site.common_type or operands[0].dtype.name
        return elementwise(site.graph, name, "bool", *(site.typed(x, common) for x in operands))

    return test


for _name, _term in _TERMS.items():
    lowers(_name)(_of_term(_term))
for _name, _term in (_COMPARISONS | {"isnan": "isnan", "isinf": "isinf"}).items():
    lowers(_name)(_of_test(_term))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    lowers(_name)(_of_test(_name, "bool"))


def _scaled(site: Site, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else site.wide(x) * site.wide(alpha)


lowers("add")(lambda site, a, b, alpha=1: term(site, "add", a, _scaled(site, b, alpha)))
lowers("sub")(lambda site, a, b, alpha=1: term(site, "subtract", a, _scaled(site, b, alpha)))
lowers("rsqrt")(lambda site, x: np.reciprocal(np.sqrt(site.wide(x))))
lowers("sign")(lambda site, x: x if site.dtype == "bool" else site.typed(x > 0) - site.typed(x < 0))
lowers("where")(lambda site, mask, a, b: np.where(mask, site.typed(a), site.typed(b)))
lowers("relu")(lambda site, x: term(site, "relu", x) if "float" in site.dtype else np.maximum(x, 0))
lowers("gelu")(lambda site, x, approximate="none": term(site, "gelu_tanh" if approximate == "tanh" else "gelu", x))
lowers("leaky_relu")(lambda site, x, slope=0.01: term(site, "leaky_relu", x, slope))
lowers("round")(lambda site, x, decimals=0: np.round(site.wide(x), decimals))


@lowers("div")
def divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode != "trunc":
        return term(site, "floor_divide" if rounding_mode else "divide", a, b)
    a, b = site.wide(a), site.wide(b)
    return np.trunc(site.typed(a / b)) if "float" in site.dtype else (a - np.fmod(a, b)) // b


@lowers("pow")
def power(site: Site, x: Any, exponent: Any) -> Array:
    if isinstance(exponent, Traced):
        if "float" not in site.dtype:
            raise Unsupported("an integer's power may be negative")
        return term(site, "power", x, exponent)
    if "float" in site.dtype and exponent in (-0.5, -2):
        return np.reciprocal(np.power(site.wide(x), -exponent))
    return np.power(site.wide(x), exponent)


@lowers("clamp")
def clamp(site: Site, x: Array, min: Any = None, max: Any = None) -> Array:
    for name, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else term(site, name, x, site.typed(bound))
    return x


@lowers("hardtanh")
def hardtanh(site: Site, x: Array, low: float = -1, high: float = 1) -> Array:
    return term(site, "relu6", x) if (low, high) == (0, 6) and "float" in site.dtype else clamp(site, x, low, high)


@lowers("elu")
def elu(site: Site, x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    x = site.wide(x)
    return _scaled(site, np.where(x > 0, x, np.expm1(_scaled(site, x, input_scale)) * alpha), scale)


def _axes(x: Array, dim: Axes) -> tuple[int, ...] | None:
    """An empty list means all of them, and a scalar has an axis 0 or -1."""
    return None if not x.ndim or dim is None or dim == [] else (dim,) if isinstance(dim, int) else tuple(dim)


def _summing(function: Any) -> Lowering:
    def reduce(site: Site, x: Array, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
        x = site.wide(site.typed(x))
        return function(x, _axes(x, dim), dtype=x.dtype, keepdims=keepdim)

    return reduce


def _picking(function: Any) -> Lowering:
    return lambda site, x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _placing(function: Any) -> Lowering:
    return lambda site, x, dim=None, keepdim=False: function(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(values: Lowering, places: Lowering) -> Lowering:
    """With an axis, `max` and `min` give both. The one that nobody uses is dropped later."""
    return lambda site, x, *how: (values(site, x, *how), places(site, x, *how)) if how else values(site, x)


def _running(function: Any) -> Lowering:
    return lambda site, x, dim, dtype=None: function(site.wide(site.typed(x)), dim, working_type(site.dtype))


for _name, _function in {"sum": np.sum, "mean": np.mean, "prod": np.prod}.items():
    lowers(_name)(_summing(_function))
lowers("amax")(_picking(np.max))
lowers("amin")(_picking(np.min))
lowers("argmax")(_placing(np.argmax))
lowers("argmin")(_placing(np.argmin))
lowers("max")(_extreme(_picking(np.max), _placing(np.argmax)))
lowers("min")(_extreme(_picking(np.min), _placing(np.argmin)))
lowers("cumsum")(_running(np.cumsum))
lowers("cumprod")(_running(np.cumprod))


@lowers("any")
def any_(site: Site, x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return np.any(x, () if dim == [] else _axes(x, dim), keepdims=keepdim)


@lowers("var")
def variance(site: Site, x: Array, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    return np.var(widened(x), _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@lowers("var_mean")
def variance_and_mean(site: Site, x: Array, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = np.mean(widened(x), _axes(x, dim), keepdims=keepdim)
    return variance(site, x, dim, correction=correction, keepdim=keepdim), mean


@lowers("linalg_vector_norm")
def norm(site: Site, x: Array, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    x, how = site.wide(x), dict[str, Any](axis=_axes(x, dim), keepdims=keepdim)
    if order == 2:
        return np.sqrt(np.sum(x * x, **how))
    if math.isinf(order):
        return (np.max if order > 0 else np.min)(abs(x), **how)
    return np.sum(abs(x) ** order, **how) ** (1 / order) if order else np.sum(x != 0, **how)


@lowers("topk")
def best(site: Site, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if "float" not in x.dtype.name:
        raise Unsupported("zenjit's topk takes floats")
    return topk(x, k, dim, largest=largest)
