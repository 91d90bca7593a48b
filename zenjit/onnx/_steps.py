"""Elementwise operators as post-ops. Each takes a node's inputs after the first, and its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import post, simd
from .._chains import PostOp
from .._ops.elementwise import apply
from ..kernels.post_ops import Step
from ._graph import FLOATS

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


softplus = PostOp(Step("softplus"), ())


@post.custom
def softsign(x: Any) -> Any:
    return x / (1 + abs(x))


erf = post.custom(simd.erf)


def add(other: np.ndarray) -> list[Any]:
    return [post.add(other)]


def mul(other: np.ndarray) -> list[Any]:
    return [post.mul(other)]


def sub(other: np.ndarray) -> list[Any]:
    return [PostOp(Step("subtract", 1), (other,))]


def div(other: np.ndarray) -> list[Any]:
    return [PostOp(Step("divide", 1), (other,))]


def prelu(slope: np.ndarray) -> list[Any]:
    return [PostOp(Step("leaky_relu", 1), (slope,))]


def gelu(*, approximate: str = "none") -> list[Any]:
    return ["gelu_tanh" if approximate == "tanh" else "gelu"]


def swish(*, alpha: float = 1.0) -> list[Any]:
    return ["silu" if alpha == 1 else PostOp(Step("swish", 1), (np.array(alpha),))]


def leaky_relu(*, alpha: float = 0.01) -> list[Any]:
    return [post.leaky_relu(alpha)]


def elu(*, alpha: float = 1.0) -> list[Any]:
    return [post.elu(alpha)]


def selu(*, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> list[Any]:
    return [post.elu(alpha), post.mul(gamma)]


def celu(*, alpha: float = 1.0) -> list[Any]:
    return [PostOp(Step("celu", 1), (np.array(alpha),))]


def hard_sigmoid(*, alpha: float = 0.2, beta: float = 0.5) -> list[Any]:
    return [post.mul(alpha), post.add(beta), post.clip(0, 1)]


def clip(min: Any = None, max: Any = None) -> list[Any]:
    low, high = (None if bound is None else float(np.asarray(bound).item()) for bound in (min, max))
    if any(bound != bound for bound in (low, high)):  # Min and Max, which define it, pass a NaN on
        return add(np.array(np.nan))
    return [post.clip(high if low is not None and high is not None and low > high else low, high)]


def is_channels_last(x: np.ndarray) -> bool:
    """Whether an NCHW tensor is a view of NHWC memory, as a convolution leaves it."""
    return x.ndim == 4 and x.strides[1] == x.itemsize and x.shape[1] > 1


def channels_last(x: Any) -> Any:
    """An operand that broadcasts against NCHW, for NHWC."""
    if x is None or not x.ndim:
        return x
    return x.reshape((1,) * (4 - x.ndim) + x.shape).transpose(TO_NHWC)


def in_memory_order(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """An elementwise function, made to keep NHWC memory."""

    def run(x: np.ndarray, *others: Any, **attrs: Any) -> np.ndarray:
        if is_channels_last(x) and all(other is None or other.ndim <= 4 for other in others):
            return function(x.transpose(TO_NHWC), *map(channels_last, others), **attrs).transpose(TO_NCHW)
        return function(x, *others, **attrs)

    return run


def elementwise(step: Callable[..., list[Any]], otherwise: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The step as an operator of its own. NumPy's `otherwise` takes integers, and operands larger than the first."""
    kernel = in_memory_order(lambda x, *others, **attrs: apply(x, step(*others, **attrs)))

    def run(x: np.ndarray, *others: Any, **attrs: Any) -> Any:
        if otherwise and (x.dtype not in FLOATS or not all(broadcasts(other, x.shape) for other in others)):
            return otherwise(x, *others, **attrs)
        return kernel(x, *others, **attrs)

    return run


def broadcasts(other: np.ndarray | None, shape: tuple[int, ...]) -> bool:
    """Whether an operand broadcasts to this shape without enlarging it."""
    if other is None or not other.ndim or other.shape == shape:
        return True
    return other.ndim <= len(shape) and all(n in (1, m) for n, m in zip(other.shape[::-1], shape[::-1], strict=False))


def commutative(step: Callable[..., list[Any]], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    run = elementwise(step, otherwise)
    return lambda a, b: run(a, b) if broadcasts(b, a.shape) else run(b, a)
