"""From hls4ml's layers to steps on codes. hls4ml itself is never imported: its objects say all that is needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._graph import jit
from .._ops.products import linear
from .._tensors.arrays import as_array
from ._fixed import MAX_BITS, MAX_INPUT_BITS, OVERFLOWS, ROUNDINGS, Bounds, Fixed

Step = Callable[[Any], Any]

_BACKENDS = ("Vivado", "Vitis")  # the others compute in types with other rules
_STRATEGIES = ("latency", "resource", "resource_unrolled")
_MAX_FRACTION = 64  # either way, so that scaling a float by it is exact


class _Refusal(Exception):
    """Of one layer."""


def _fixed(precision: Any, role: str, most_bits: int = MAX_BITS) -> Fixed:
    kinds = {kind.__name__ for kind in type(precision).__mro__}
    if "FixedPrecisionType" in kinds:
        modes = str(precision.rounding_mode), str(precision.saturation_mode), int(precision.saturation_bits)
    elif "IntegerPrecisionType" in kinds and precision.width > 1:  # one bit makes a binary network
        modes = "TRN_ZERO", "WRAP", 0  # as C converts
    else:
        raise _Refusal(f"its {role} is {precision} ({type(precision).__name__}), not a fixed-point type")
    fixed = Fixed(int(precision.width), int(precision.fractional), bool(precision.signed), *modes)
    if fixed.width > most_bits:
        raise _Refusal(f"its {role} is {precision}, which has more than {most_bits} bits")
    known = fixed.rounding in ROUNDINGS and fixed.overflow in OVERFLOWS and fixed.saturated_bits <= fixed.width
    if not known or abs(fixed.fraction) > _MAX_FRACTION:
        raise _Refusal(f"its {role} is {precision}, whose modes or scale are not supported")
    return fixed


def _is_integer(precision: Any) -> bool:
    return any(kind.__name__ == "IntegerPrecisionType" for kind in type(precision).__mro__)


def _target(precision: Any, role: str, source: Bounds) -> Fixed:
    """The type to which these codes are converted."""
    fixed = _fixed(precision, role)
    if max(source.bits, fixed.after_rounding(source).bits) >= MAX_BITS:
        raise _Refusal(f"its {role} is {precision}, on the way to which values need more than {MAX_BITS} bits")
    if _is_integer(precision) and source.low < 0 and source.bits < source.fraction:
        raise _Refusal(f"its {role} is {precision}, an integer type for values that are all fractions")
    return fixed


def _stored(variable: Any, role: str, most_bits: int) -> tuple[np.ndarray, Bounds]:
    """The codes of weights. hls4ml's code reads them from decimal text, which iterating gives, and which rounds."""
    fixed = _fixed(variable.type.precision, role, most_bits)
    codes = fixed.of_floats(np.array([float(text) for text in variable]))
    return codes, Bounds(fixed.fraction, int(codes.min()), int(codes.max()))


def _dense(layer: Any, x: Bounds) -> tuple[Step, Bounds]:
    """Up to the accumulator."""
    if (strategy := str(layer.get_attr("strategy", "latency")).lower()) not in _STRATEGIES:
        raise _Refusal(f"its strategy is {strategy}, not one of {', '.join(_STRATEGIES)}")
    if not x.narrowest:
        raise _Refusal(f"its input is {layer.get_input_variable().type.precision}, which has more than 16 bits")
    variable, precision = layer.get_weights("weight"), layer.get_attr("accum_t").precision
    weight, w = _stored(variable, "weight", 16)
    bias, b = _stored(layer.get_weights("bias"), "bias", MAX_INPUT_BITS)
    is_turned = layer.get_attr("_weights_transposed", False)  # the C++ goes by this, whatever the array's shape
    weight = weight.reshape(len(bias), -1) if is_turned else weight.reshape(-1, len(bias)).T
    if _is_integer(variable.type.precision) and variable.type.precision.width == 2:
        weight, w = np.where(weight == -2, 1, weight), Bounds(0, -1, 1)  # hls4ml's ternary product has no -2
    ends = [a * c for a in x[1:] for c in w[1:]]
    product = Bounds(x.fraction + w.fraction, min(ends), max(ends))
    accumulator = _target(precision, "accumulator", product)
    bias = _target(precision, "accumulator", b).cast(bias, b)
    # Every product, and every partial sum in any order, lies within these.
    terms = [accumulator.rounded(weight * end, product.fraction).astype(object) for end in x[1:]]
    low = np.minimum(np.minimum(*terms), 0).sum(1) + np.minimum(bias, 0)
    high = np.maximum(np.maximum(*terms), 0).sum(1) + np.maximum(bias, 0)
    sums = Bounds(accumulator.fraction, int(low.min()), int(high.max()))
    _target(precision, "accumulator", sums)
    if not accumulator.only_wraps and not accumulator.holds(sums):
        raise _Refusal(f"its accumulator is {precision}, which can saturate, so that the order of a sum would matter")
    dropped = product.fraction - accumulator.fraction
    is_exact = dropped <= 0 or not (weight & (1 << min(dropped, MAX_BITS)) - 1).any()
    narrow = np.ascontiguousarray(weight, w.narrowest)

    def step(codes: Any) -> Any:
        if is_exact:
            total = accumulator.rounded(linear(codes.astype(x.narrowest), narrow, dtype="int64"), product.fraction)
        else:  # each product rounds on its own, which no dot step can do
            kind = np.int32 if max(product.bits, dropped) < 31 else np.int64
            products = codes.astype(kind)[:, None, :] * narrow.astype(kind)
            total = accumulator.rounded(products, product.fraction).sum(-1, np.int32 if sums.bits < 31 else np.int64)
        return accumulator.cast(total + bias, sums)

    return step, accumulator.after_cast(sums)


def _operation(layer: Any, x: Bounds) -> tuple[Step, Bounds]:
    """What a layer does before it converts to its result's type."""
    activation = str(layer.get_attr("activation", "")).lower() if layer.class_name == "Activation" else None
    if layer.class_name == "Dense":
        return _dense(layer, x)
    if activation == "relu":
        return lambda codes: np.maximum(codes, 0), Bounds(x.fraction, max(x.low, 0), max(x.high, 0))
    if activation == "linear" or layer.class_name in ("Reshape", "Repack"):
        return lambda codes: codes, x
    raise _Refusal(f"{activation or layer.class_name} is not supported; only Dense, ReLU, linear and Reshape are")


def _step(layer: Any, x: Bounds | None) -> tuple[Step, Bounds]:
    precision = layer.get_output_variable().type.precision
    if x is None:
        fixed = _fixed(precision, "type", MAX_INPUT_BITS)
        return fixed.of_floats, fixed.bounds
    operation, inner = _operation(layer, x)
    result = _target(precision, "result", inner)
    return lambda codes: result.cast(operation(codes), inner), result.after_cast(inner)


def _steps(model: Any) -> tuple[list[Step], Bounds]:
    """Raises one error for all that is refused."""
    layers, steps, problems = list(model.get_layers()), [], []
    if (backend := model.config.backend.name) not in _BACKENDS:
        problems.append(f"the backend is {backend}, not {' or '.join(_BACKENDS)}")
    if list(model.outputs) != list(layers[-1].outputs):
        problems.append(f"the outputs are {', '.join(model.outputs)}; the only one must be the last layer's")
    bounds: Any = None
    for before, layer in zip([None, *layers], layers, strict=False):
        try:
            step, bounds = _step(layer, bounds)
            steps.append(step)
            if before and list(layer.inputs) != list(before.outputs):
                raise _Refusal("its input is not the previous layer's result; only one chain of layers is supported")
        except _Refusal as refusal:
            problems.append(f"layer {layer.name} ({layer.class_name}): {refusal}")
            bounds = Bounds(0, 0, 1)  # harmless, so that later layers report only their own problems
    if problems:
        raise NotImplementedError("zenjit cannot run this model:\n  " + "\n  ".join(problems))
    return steps, bounds


def convert(hls_model: Any) -> Callable[[Any], np.ndarray]:
    """A function of arrays that gives the bits of `hls_model.predict`, for fixed-point Dense and ReLU pipelines.

    The model need not be compiled. Any other layer or precision raises NotImplementedError, which names them all.
    """
    if not hasattr(hls_model, "get_layers"):
        raise TypeError(f"hls_model must be hls4ml's ModelGraph, from one of its converters; got {type(hls_model)}")
    steps, result = _steps(hls_model)
    shape = tuple(map(int, next(iter(hls_model.get_layers())).get_output_variable().shape))
    size = math.prod(shape)

    @jit
    def run(x: Any) -> Any:
        codes = x
        for step in steps:
            codes = step(codes)
        return codes.astype(x.dtype) * x.dtype.type(2.0**-result.fraction)

    def predict(x: Any) -> np.ndarray:
        """For float32 or float64 samples, a row of that type for each; for one sample, that row alone."""
        x = as_array(x, "x")
        if x.dtype not in (np.float32, np.float64):
            raise TypeError(f"x has dtype {x.dtype}; it must be float32 or float64")
        if x.size != size and (x.ndim < 2 or math.prod(x.shape[1:]) != size):
            raise ValueError(f"x has shape {x.shape}; it must be {shape}, or have an axis of samples before that")
        y = run(x.reshape(-1, size))
        return y[0] if len(y) == 1 else y

    return predict
