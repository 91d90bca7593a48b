"""The norms in float64 or better."""

import numpy as np

from tests.support import f64


@np.errstate(all="ignore")
def standardized(x, centered, eps=1e-5, axis=-1):
    x = f64(x).astype(np.longdouble)
    axes = tuple(range(axis % x.ndim, x.ndim))
    for _ in range(2 * centered):
        x = x - x.mean(axes, keepdims=True)
    return f64(x / np.sqrt((x * x).mean(axes, keepdims=True) + eps))


def expect(kind, x, residual, weight, bias, eps=1e-5, axis=-1):
    """The float64 result, and the size of its terms."""
    if kind == "add_rms":
        x = (f64(x) + f64(residual)).astype(residual.dtype)
    centered, weight = kind.startswith("layer"), 1.0 if weight is None else f64(weight)
    terms = [standardized(x, centered, eps, axis) * weight]
    terms += [f64(bias)] if centered and bias is not None else []
    terms += [f64(residual)] if kind == "layer_add" else []
    return sum(terms), sum(map(abs, terms)) + centered * abs(weight)  # the mean's error does not shrink with a value
