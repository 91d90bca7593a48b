"""Inputs that are quick to make, and the means to check a result against float64."""

import math
from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "int4")
import numpy as np

BLOCK = 262_139  # a prime, so that no two rows of a tiled matrix are equal
MEMORY_BYTES = 192 << 20  # six times a Zen L3, so next to nothing of a rotation this long is still cached

# Over the largest expected magnitude: sums of 10^4 float32 terms, and two roundings to bfloat16.
TOLERANCE = {"float32": 2e-5, "bfloat16": 8e-3, "int16": 1e-3}
FAST_MODEL_TOLERANCE = 2e-3  # the int16 step's 2e-4, through dozens of layers
INT8_TOLERANCE = 3e-2  # activations rounded to 8 bits: about 1% of their spread each


@cache
def _block() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(BLOCK, np.float32)


def _tiled(block: np.ndarray, shape: tuple[int, ...], seed: int) -> np.ndarray:
    result = np.empty(shape, block.dtype)
    flat, block = result.reshape(-1), np.roll(block, 7919 * seed)
    for start in range(0, flat.size, BLOCK):
        flat[start : start + BLOCK] = block[: flat.size - start]
    return result


def normal(shape: tuple[int, ...], dtype: str = "float32", *, seed: int, scale: float = 1.0) -> np.ndarray:
    return _tiled((_block() * np.float32(scale)).astype(dtype), shape, seed)


def codes(shape: tuple[int, ...], bits: int, dtype: str = "int8", *, seed: int) -> np.ndarray:
    """Signed codes, bell-shaped like a quantized weight's. One seed gives the same values in every `dtype`."""
    top = 2 ** (bits - 1)
    return _tiled(np.clip(np.rint(_block() * top / 3.5), -top, top - 1).astype(np.int8).astype(dtype), shape, seed)


def scales(shape: tuple[int, ...], size: float, *, seed: int) -> np.ndarray:
    """Float32 scales near `size` that bfloat16 holds exactly, so that every contender gets the same weight."""
    return _tiled((size * (1 + np.tanh(_block()) / 2)).astype("bfloat16").astype(np.float32), shape, seed)


def copies_beyond_cache(nbytes: float) -> int:
    return math.ceil(MEMORY_BYTES / nbytes)


def spread(size: int, count: int) -> np.ndarray:
    """At most `count` indices from the first to the last, so that the edge tiles are among them."""
    return np.unique(np.linspace(0, size - 1, count).round().astype(np.intp))


def wide(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64)


def error(result: Any, expected: np.ndarray, sample: Any = ...) -> float:
    """The largest error over the largest expected magnitude; infinite for a NaN or a wrong shape."""
    if hasattr(result, "numpy"):  # a torch tensor
        result = result.float().numpy() if result.is_floating_point() else result.numpy()
    actual = wide(np.asarray(result)[sample])
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
