"""Noise and spectra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._ops import products
from ._elementwise import widened
from ._values import Array

_STEP = np.uint64(0x9E3779B97F4A7C15)  # these are SplitMix64's
_MIXERS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


def normal(
    key: Array, *, shape: Sequence[int], dtype: int = 1, mean: float = 0, scale: float = 1, seed: float = 0
) -> Array:
    """Each element hashes its place with the run's key, and its two halves go through Box and Muller's transform."""
    bits = key.reshape(()) + np.arange(np.prod(shape, dtype=int), dtype=np.uint64) * _STEP
    for shift, factor in _MIXERS:
        bits = (bits ^ bits >> shift) * factor
    bits ^= bits >> 31
    u, v = ((half.astype(np.int32).astype(np.float32) + 0.5) / 2**31 for half in (bits >> 33, bits & 2**31 - 1))
    return (np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v) * scale + mean).reshape(shape)


def normal_like(x: Array, key: Array, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0) -> Array:
    return normal(key, shape=x.shape, mean=mean, scale=scale)


def stft(signal: Array, step: Array, window: Any = None, length: Any = None, *, onesided: int = 1) -> Array:
    """A product with the transform's matrix, since models use frames of tens or hundreds of samples."""
    size = len(window) if length is None else length.item()
    signal = widened(signal if signal.ndim == 3 else signal[..., None])
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, :: step.item()]  # [batch, frame, part, size]
    frames = frames if window is None else frames * widened(window)
    turns = np.arange(size)[:, None] * np.arange(size // 2 + 1 if onesided else size) % size / size
    cos, sin = (np.where(abs(f) < 1e-15, 0, f) for f in (np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)))
    matrix = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)])[: signal.shape[2]]
    rows = frames.reshape(*frames.shape[:2], -1)
    return products.matmul(rows, matrix.reshape(rows.shape[2], -1).astype(signal.dtype)).reshape(*rows.shape[:2], -1, 2)
