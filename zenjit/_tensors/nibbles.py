"""Four-bit codes, two to a byte."""

from __future__ import annotations

import numpy as np

from ..kernels.simd import ceil_div


def pack_nibbles(codes: np.ndarray, axis: int = -1) -> np.ndarray:
    """The low four bits of each byte, two to a byte along the axis, low nibble first."""
    if not codes.ndim:
        return (codes.view(np.uint8)[None] & 15).reshape(())
    codes = codes.view(np.uint8).swapaxes(axis, -1)
    pairs = np.bitwise_and(codes[..., ::2], 15, order="C")
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs.swapaxes(axis, -1)


def unpack_nibbles(pairs: np.ndarray, count: int, axis: int = -1) -> np.ndarray:
    """The first `count` nibbles along the axis, one to a uint8."""
    pairs = pairs.swapaxes(axis, -1)
    codes = np.empty_like(pairs, np.uint8, "C", shape=(*pairs.shape[:-1], count))
    codes[..., ::2] = pairs[..., : ceil_div(count, 2)] & 15
    codes[..., 1::2] = pairs[..., : count // 2] >> 4
    return codes.swapaxes(axis, -1)


def take_nibbles(pairs: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The nibbles at these positions, one to a uint8, of an array whose pairs run along its first axis."""
    flat = positions.reshape(-1)  # NumPy would make scalars of arrays with no axes
    shifts = (flat % 2 * 4).astype(np.uint8).reshape(flat.shape + (1,) * (pairs.ndim - 1))
    return (pairs[flat // 2] >> shifts & 15).reshape(positions.shape + pairs.shape[1:])
