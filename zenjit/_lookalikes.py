"""Warnings for calls that are valid here, but look written for another library, where they mean something else."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

import numpy as np

from ._tensors.arrays import is_tensor

_PACKAGE = os.path.dirname(__file__) + os.sep
_WRITTEN_OUT = (int, float, tuple, list)
_LARGEST_EPS = 1e-3  # Keras's, the largest in common use
_LEAST_CODES = 256  # fewer may lack a 3 by chance
_CODES_AT_ONCE = 1 << 16  # true codes show a 3 in the first block, so the rest are not read


def _warn(message: str) -> None:
    """At the caller's line."""
    frame: Any = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def norm_parameters(x: Any, weight: Any, bias: Any = None) -> None:
    """PyTorch's norms take a shape where these take `weight`, and others take `axis` or `eps` by position."""
    if not isinstance(weight, _WRITTEN_OUT) and not isinstance(bias, float):
        return
    for name, value in (("weight", weight), ("bias", bias)):
        if isinstance(value, float) and 0 < value <= _LARGEST_EPS:
            _warn(f"{name} is {value}, which looks like eps; pass eps={value}. If it is the {name}, pass an array")
    sizes = tuple(weight) if isinstance(weight, tuple | list) else (weight,)
    if sizes and all(isinstance(size, int | np.integer) for size in sizes):
        shape = tuple(x.shape if hasattr(x, "shape") else np.shape(x))
        if sizes in (shape[-len(sizes) :], (-1,)):
            _warn(
                f"weight is {weight!r}, which looks like PyTorch's normalized_shape or an axis, but it scales the "
                f"result; leave it out, and pass axis={-len(sizes)}. If it is the weight, pass an array"
            )


def pooled_image(x: Any) -> None:
    if is_tensor(x) and x.ndim in (3, 4) and x.shape[-3] != x.shape[-2] == x.shape[-1] > 1:
        order = "0, 2, 3, 1" if x.ndim == 4 else "1, 2, 0"
        _warn(
            f"x is a tensor of shape {tuple(x.shape)}, which looks like NCHW, but channels are read from the last "
            f"axis; pass x.permute({order}). If they are last already, pass zenjit.asarray(x)"
        )


def channel_axis(x: Any, axis: Any) -> None:
    if is_tensor(x) and x.ndim > 2 and x.shape[1] == x.shape[-1] > 1 and type(axis) is int and axis == -1:
        _warn(
            f"x is a tensor of shape {tuple(x.shape)}, and its channels are read from the last axis, where PyTorch "
            f"reads axis 1; pass axis=1 or axis={x.ndim - 1}"
        )


def genetic_codes(codes: np.ndarray, name: str, packed: bool) -> None:
    """Dosages count alleles as 0, 1 and 2. Codes have a bit for each allele, so that two alleles are 3."""
    if codes.size * (4 if packed else 1) < _LEAST_CODES:
        return
    low_bits, rows, has_two = 0x55 if packed else 1, max(_CODES_AT_ONCE // codes.shape[1], 1), False
    for start in range(0, len(codes), rows):
        block = codes[start : start + rows].astype(np.uint8)
        high = block >> 1 & low_bits
        if (high & block).any():
            return
        has_two = has_two or bool(high.any())
    if has_two:
        _warn(
            f"{name} holds 2 but never 3, so it looks like dosages, but each bit of a code is read as one allele; "
            f"convert with np.where(dosages == 2, 3, dosages){' before packing' * packed}"
        )
