"""What each post-op computes, on one vector and its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from . import simd
from .simd import Value


def sigmoid(x: Value) -> Value:
    return 1 / (1 + simd.exp_normal(-x))


def silu(x: Value) -> Value:
    return x / (1 + simd.exp_normal(-x))


def gelu(x: Value) -> Value:
    tail = simd.erfc_of_magnitude(x * math.sqrt(0.5)) * 0.5
    return x * simd.where(x < 0, tail, 1 - tail)


def gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x / (1 + simd.exp_normal(x * simd.fma(x * x, slope * 0.044715, slope)))


def mish(x: Value) -> Value:
    e = simd.exp_normal(simd.at_most(x, 20.0))  # from there on the factor is 1
    n = e * (e + 2)
    return x * (n / (n + 2))  # tanh(log(1 + e))


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": lambda x: simd.at_least(x, 0),
    "relu6": lambda x: simd.clamp(x, 0, 6),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
    "sigmoid": sigmoid,
    "tanh": simd.tanh,
    "mish": mish,
    "hardswish": lambda x: x * (simd.clamp(x + 3, 0, 6) * (1 / 6)),
}

FORMULAS: dict[str, Callable[..., Value]] = {
    **ACTIVATIONS,
    "add": lambda x, other: x + other,
    "subtract": lambda x, other: x - other,
    "mul": lambda x, other: x * other,
    "divide": lambda x, other: x / other,
    "add_quantized": lambda x, code, zero, scale: x + (code - zero) * scale,
    "mul_quantized": lambda x, code, zero, scale: x * ((code - zero) * scale),
    "round_to_bfloat16": lambda x: x.to("bfloat16").to(x.dtype),
    "round_to_float16": lambda x: x.to("float16").to(x.dtype),
    "clip": simd.clamp,
    "leaky_relu": lambda x, slope: simd.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: simd.where(x < 0, alpha * simd.expm1_normal(x), x),
    "celu": lambda x, alpha: simd.where(x < 0, alpha * simd.expm1_normal(x / alpha), x),
    "swish": lambda x, alpha: x / (1 + simd.exp_normal(-alpha * x)),
    "softplus": lambda x: simd.where(x < 0, 0.0, x) + simd.log1p(simd.exp(-abs(x))),
}


class Step(NamedTuple):
    """One link of a chain. `formula` names a built-in one, or is a function of vectors with a stable repr."""

    formula: str | Callable[..., Value]
    operands: int = 0

    def __call__(self, x: Value, *operands: Value) -> Value:
        return (FORMULAS[self.formula] if isinstance(self.formula, str) else self.formula)(x, *operands)

    def __repr__(self) -> str:
        return str(self.formula)
