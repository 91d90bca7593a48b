"""Four-bit codes, two to a byte."""

from __future__ import annotations

import numpy as np

from ..kernels.simd import ceil_div


def pack_nibbles(codes: np.ndarray, axis: int = -1) -> np.ndarray:
    """The low four bits of each byte, two to a byte along the axis, low nibble first."""
    if not codes.ndim:
        return np.array(codes.view(np.uint8) & 15)
    codes = codes.view(np.uint8).swapaxes(axis, -1)
    pairs = np.bitwise_and(codes[..., ::2], 15, order="C")
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs.swapaxes(axis, -1)


def unpack_nibbles(pairs: np.ndarray, count: int, axis: int = -1) -> np.ndarray:
    """The first `count` nibbles along the axis, one to a uint8."""
    pairs = pairs.swapaxes(axis, -1)
    codes = np.empty((*pairs.shape[:-1], count), np.uint8)
    codes[..., ::2] = pairs[..., : ceil_div(count, 2)] & 15
    codes[..., 1::2] = pairs[..., : count // 2] >> 4
    return codes.swapaxes(axis, -1)


def take_nibbles(pairs: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The nibbles at these positions, one to a uint8, of an array whose pairs run along its first axis."""
    shifts = np.reshape(positions % 2 * 4, positions.shape + (1,) * (pairs.ndim - 1)).astype(np.uint8)
    return np.asarray(pairs[positions // 2] >> shifts & 15)
