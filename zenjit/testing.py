"""Helpers for users' own tests and benchmarks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from . import _checks
from ._tensors.arrays import as_array, dtype_name
from .kernels.simd import FLOATS

__all__ = ["assert_close", "benchmark", "tolerance"]
__dir__ = __all__.copy  # leaves out what is only imported


def tolerance(dtype: Any, k: int, *, relax: bool = False, tight: bool = False) -> tuple[float, float]:
    """ZenDNN's `(atol, rtol)` for a result of type `dtype` whose elements are sums of `k` terms.

    For float64, float32's is scaled to its epsilon. `relax` adds 9e-4 to float32's `atol`. `tight` gives a bound near
    the real rounding error instead, for results whose largest magnitude is 1.
    """
    name = _checks.one_of(dtype_name(dtype), "dtype", FLOATS)
    k = max(_checks.integer(k, "k", 0), 1)
    if tight:
        if relax:
            raise ValueError("relax and tight are both set; give one of them")
        # A sum's roundings add up like a random walk, in float32 or float64. Storing it rounds once more.
        summed = np.finfo(np.float64 if name == "float64" else np.float32)
        return (4 + math.sqrt(k) / 2) * float(summed.eps), float(ml_dtypes.finfo(name).eps)
    if name in ("bfloat16", "float16"):
        return k * 9.76e-4, 1e-2
    finer = 1.0 if name == "float32" else 2.0**-29
    return (((20 + math.log2(k) / 4) * k + 15) * 1.19e-7 + (9e-4 if relax else 0)) * finer, 1e-5 * finer


def assert_close(actual: Any, expected: Any, *, k: int = 1, relax: bool = False, tight: bool = False) -> None:
    """Fail unless shapes match and `abs(actual - expected) <= atol + rtol * abs(expected)`.

    The bounds are `tolerance(actual.dtype, k, relax=relax, tight=tight)`. With `tight`, `atol` is scaled by the largest
    finite magnitude in `expected`, which should be computed in float64. NaN and infinities must stand in the same
    places. Integer results must be equal.
    """
    actual, expected = as_array(actual, "actual"), as_array(expected, "expected")
    if actual.shape != expected.shape:
        raise AssertionError(f"actual has shape {actual.shape}, expected has shape {expected.shape}")
    if "float" not in actual.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    atol, rtol = tolerance(actual.dtype, k, relax=relax, tight=tight)
    expected = expected.astype(np.float64)
    if tight:
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        atol = atol * largest + float(ml_dtypes.finfo(actual.dtype.name).smallest_subnormal)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol, equal_nan=True)


def benchmark(benchmark: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Time `op(*args, **kwargs)` with pytest-benchmark's fixture `benchmark`, after a call that compiles and packs.

    `op` is an operator, a kernel's launch, a `jit` function or any other callable. `extra_info` gets `kernel`, `cpu`,
    `isa`, `threads` and `versions`; the work as `flops` and `bytes`, unless you have set them; and from the median
    time `gflops`, `gb_per_s`, and the `share` of the `limit` that binds. What is not known is left out.
    """
    from ._tools import tracking

    return tracking.run(benchmark, op, args, kwargs)
