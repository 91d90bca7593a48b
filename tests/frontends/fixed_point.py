"""Stand-ins for hls4ml's objects, and what its C++ computes, in exact fractions one number at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np

ROUNDINGS = ["TRN", "TRN_ZERO", "RND", "RND_ZERO", "RND_INF", "RND_MIN_INF", "RND_CONV"]
OVERFLOWS = ["WRAP", "SAT", "SAT_ZERO", "SAT_SYM"]


@dataclass
class FixedPrecisionType:
    width: int
    integer: int
    signed: bool = True
    rounding_mode: str = "TRN"
    saturation_mode: str = "WRAP"
    saturation_bits: int = 0

    @property
    def fractional(self):
        return self.width - self.integer

    def __str__(self):
        modes = f"{self.rounding_mode},{self.saturation_mode},{self.saturation_bits}"
        return f"{'' if self.signed else 'u'}fixed<{self.width},{self.integer},{modes}>"

    def __call__(self, value):
        step, half = Fraction(2) ** -self.fractional, Fraction(1, 2)
        x, sign = Fraction(value) / step, -1 if value < 0 else 1
        code = {
            "TRN": math.floor(x),
            "TRN_ZERO": math.trunc(x),
            "RND": math.floor(x + half),
            "RND_ZERO": sign * math.ceil(abs(x) - half),
            "RND_INF": sign * math.floor(abs(x) + half),
            "RND_MIN_INF": math.ceil(x - half),
            "RND_CONV": round(x),
        }[self.rounding_mode]
        high = 2 ** (self.width - self.signed) - 1
        low = 0 if not self.signed else -high if self.saturation_mode == "SAT_SYM" else -high - 1
        if low <= code <= high:
            return code * step
        if self.saturation_mode != "WRAP":
            return 0 if self.saturation_mode == "SAT_ZERO" else min(max(code, low), high) * step
        top = ("0" + "1" * 64 if code > 0 else "1" + "0" * 64) if self.signed else "1" * 64
        bits = top[: self.saturation_bits] + f"{code % 2**self.width:0{self.width}b}"[self.saturation_bits :]
        return (int(bits, 2) - (2**self.width if self.signed and bits[0] == "1" else 0)) * step


class Weights:
    def __init__(self, data, precision):
        self.data, self.type = data, SimpleNamespace(precision=precision)

    def __iter__(self):
        return (f"{value:.{max(self.type.precision.fractional, 0)}f}" for value in self.data.ravel())

    def values(self):
        return np.array([self.type.precision(float(text)) for text in self]).reshape(self.data.shape)


class Layer:
    def __init__(self, class_name, result, **attributes):
        self.class_name, self.result, self.attributes = class_name, result, attributes
        self.get_attr = self.get_weights = attributes.get

    def get_output_variable(self):
        return SimpleNamespace(type=SimpleNamespace(precision=self.result), shape=self.get_attr("shape"))

    def __call__(self, x):
        if self.class_name == "Dense":
            weight, bias = (self.get_attr(name).values() for name in ("weight", "bias"))
            held, sums = self.get_attr("accum_t").precision, []
            for column, start in zip(weight.T, bias, strict=True):
                sums.append(held(start))
                for a, w in zip(x, column, strict=True):
                    sums[-1] = held(sums[-1] + held(a * w))
            x = sums
        return [self.result(max(value, 0) if self.get_attr("activation") == "relu" else value) for value in x]


def dense(weight, bias, weight_type, accumulator, result):
    weights = {"weight": Weights(weight, weight_type), "bias": Weights(bias, weight_type)}
    return Layer("Dense", result, accum_t=SimpleNamespace(precision=accumulator), **weights)


class Model:
    def __init__(self, *layers, backend="Vitis"):
        self.layers, self.config = layers, SimpleNamespace(backend=SimpleNamespace(name=backend))
        for n, layer in enumerate(layers):
            layer.name, layer.inputs, layer.outputs = f"l{n}", [f"l{n - 1}"], [f"l{n}"]
            layer.get_input_variable = layers[n - 1].get_output_variable
        self.outputs = layers[-1].outputs

    def get_layers(self):
        return self.layers

    def predict(self, x):
        rows = x.tolist()
        for layer in self.layers:
            rows = [layer(row) for row in rows]
        return np.array(rows, np.float64).astype(x.dtype)
