"""Choosing how a convolution is computed: pure functions of its geometry, its operands' types and the tier."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ....kernels.conv.taps import TABLE_BYTES
from ....kernels.simd import Target
from ..gemm import packs
from ..gemm.methods import for_rows, rounded, settled
from . import stencil, transposed, winograd
from .transposed import Comb, Part
from .windows import Convolution

POINTWISE, TAPS, LINES, DEPTHWISE, WINOGRAD = "pointwise", "taps", "lines", "depthwise", "winograd"
STENCIL = "stencil"

_MAX_TAPS = TABLE_BYTES // 16  # one output's addresses must fit each kernel's table
_INT16_SPEED = 1.5  # in FMAs, where its step is a multiplication and an addition
_FEW_CHANNELS = 8  # up to here a tap is too short for the tile loop to pay for its addresses
_SHORT_TAP, _SHORT_FILTER = 32, 256  # floats; beyond either, the product's tile loses little between its loops
_FEWEST_ROUNDED = 64 * 64  # weights; for "fast", up to here rounding the input costs more than the int16 step saves


class Problem(NamedTuple):
    conv: Convolution
    x: str  # the type of its elements, or of its codes
    weight: str
    real: str  # of the sums
    precision: str
    x_quantized: bool
    zero_point: bool  # of x
    dynamic: bool  # x is floats, to be quantized on the fly
    weight_quantized: bool
    packed: bool
    # Whether all of an output's codes share their scales: `x` has one, or is quantized by image, and each column of the
    # weight has one. The zero points must then be codes that are known now.
    scaled_once: bool = False
    combs: tuple[Comb, ...] = ()  # for a part of a transposed convolution: its taps along each axis


@dataclass(frozen=True, eq=False)
class Method:
    """It decides the filter's pack. Equal methods share an object, which makes a quick key."""

    problem: Problem
    algorithm: str  # as asked for
    path: str
    tile: int = 0  # Winograd's

    @property
    def on_tile(self) -> bool:
        """Whether the product's tile reads both sides in their own types. Other paths need them as floats."""
        return self.path in (TAPS, POINTWISE)

    @property
    def on_codes(self) -> bool:
        """Whether it is a stencil on integers."""
        return self.path == STENCIL and self.problem.scaled_once


_shared = lru_cache(maxsize=4096)(Method)


def choose(target: Target, problem: Problem, algorithm: str, invariant: bool) -> Method:
    """With `invariant`, the choice does not depend on the batch."""
    conv, fault = problem.conv, _against_winograd(problem)
    if algorithm == "winograd" and fault:
        raise ValueError(
            "algorithm='winograd' needs a 3x3 float filter, float32 sums, and a stride, dilation and groups of 1, "
            f"but {fault}; use 'auto' or 'direct'"
        )
    precision = for_rows(problem.precision, problem.packed or problem.weight_quantized, conv.pixels, invariant)
    precision = settled(target, precision, problem.weight, conv.outputs, conv.inputs)
    if problem.precision == "fast" and precision == "int16" and math.prod(conv.filter_shape) <= _FEWEST_ROUNDED:
        precision = "f32"
    floats = problem._replace(precision="f32" if precision == "int16" else precision)  # for paths with no int16 step
    if not fault and algorithm != "direct":
        judged = conv._replace(batch=1) if invariant else conv
        types = {rounded(dtype, precision) for dtype in (problem.x, problem.weight)}
        speed: float = 2 if target.bfloat16_dot and types == {"bfloat16"} else 1
        if precision == "int16":
            speed = 2 if target.byte_dot else _INT16_SPEED
        allowed = problem.precision != "int16" and winograd.is_faster(judged, problem.packed, speed)
        if algorithm == "winograd" or allowed:
            return _shared(floats, algorithm, WINOGRAD, winograd.best_tile(judged, problem.packed))
    path = _direct_path(target, conv)
    if _takes_stencil(target, problem, precision, path):
        return _shared(floats, algorithm, STENCIL)
    if (conv.down.taps if path == LINES else conv.taps) > _MAX_TAPS:
        raise ValueError(f"weight's filter has {conv.taps} taps; this convolution allows {_MAX_TAPS}")
    return _shared(problem._replace(precision=precision) if path in (TAPS, POINTWISE) else floats, algorithm, path)


@dataclass(frozen=True, eq=False)
class Transposition:
    """The method of each part of a transposed convolution. Equal ones share an object."""

    problem: Problem
    parts: tuple[tuple[Part, Method], ...]


_shared_transposition = lru_cache(maxsize=1024)(Transposition)


def choose_transposed(target: Target, problem: Problem, algorithm: str, invariant: bool) -> Transposition:
    if algorithm == "winograd":  # refused in the terms of the whole
        choose(target, problem, algorithm, invariant)
    parts = transposed.parts(problem.conv)
    problems = (problem._replace(conv=part.conv, combs=(part.down.comb, part.across.comb)) for part in parts)
    chosen = (choose(target, each, algorithm, invariant) for each in problems)
    return _shared_transposition(problem, tuple(zip(parts, chosen, strict=True)))


def _takes_stencil(target: Target, problem: Problem, precision: str, path: str) -> bool:
    """`precision` is settled, and `path` is the one that it would take otherwise."""
    conv = problem.conv
    if not problem.packed or problem.real != "float32" or not stencil.fits(conv, problem.scaled_once):
        return False
    if problem.scaled_once or path == LINES:
        return True
    if problem.x_quantized or problem.weight_quantized:
        return False
    if target.bfloat16_dot and {rounded(dtype, precision) for dtype in (problem.x, problem.weight)} == {"bfloat16"}:
        return False
    short = conv.inputs <= _SHORT_TAP and conv.taps * conv.inputs <= _SHORT_FILTER
    return precision != "int16" and (short or stencil.is_narrower(target, conv.outputs))


def _against_winograd(problem: Problem) -> str:
    """Why Winograd's algorithm does not apply; empty if it does."""
    conv, down, across = problem.conv, problem.conv.down, problem.conv.across
    faults = {
        f"the filter is {down.taps}x{across.taps}": (down.taps, across.taps) != (3, 3),
        f"stride is {down.stride, across.stride}": max(down.stride, across.stride) > 1,
        f"dilation is {down.dilation, across.dilation}": max(down.dilation, across.dilation) > 1,
        f"groups is {conv.groups}": conv.groups > 1,
        "the filter is empty": not conv.inputs * conv.outputs,
        "an operand is quantized": problem.x_quantized or problem.weight_quantized,
        "the result is float64": problem.real != "float32",
    }
    return " and ".join(fault for fault, found in faults.items() if found)


def _filter_path(target: Target, width: int, groups: int, inputs: int, outputs: int) -> str:
    """The direct path that a filter's shape suggests."""
    # Narrower groups would waste the rest.
    half_panel = packs.panel_columns(target, slim=True) // 2
    if groups > 1 and inputs and (inputs == 1 or max(inputs, outputs) <= half_panel):
        return DEPTHWISE
    return LINES if groups == 1 and width > 1 and 0 < inputs <= _FEW_CHANNELS else TAPS


def _direct_path(target: Target, conv: Convolution) -> str:
    down, across = conv.down, conv.across
    path = _filter_path(target, across.taps, conv.groups, conv.inputs, conv.outputs)
    if conv.groups == conv.taps == 1 and not (down.before or down.after or across.before or across.after):
        return POINTWISE
    if conv.groups == 1 and conv.taps > _MAX_TAPS and conv.inputs:
        path = LINES
    cropped = min(across.before, across.after) < 0  # as a part of a transposed convolution may be
    return TAPS if path == LINES and (across.dilation > 1 or cropped) else path


def expects_taps(target: Target, filter_shape: tuple[int, ...], groups: int) -> bool:
    """Whether to pack a filter for the tile over taps before any call shows its input."""
    _, width, inputs, channels = filter_shape
    # With as many inputs as groups, only a call can tell whether the last axis is a depthwise multiplier.
    certain = all(filter_shape) and (groups == 1 or inputs != groups)
    return certain and _filter_path(target, width, groups, inputs, channels // groups) == TAPS


def matrix_shape(path: str, filter_shape: tuple[int, ...], groups: int) -> tuple[int, int, int, int]:
    """[taps, K, matrices, N]: the view of a [KH, KW, C / groups, C_out] filter that the path multiplies by."""
    height, width, inputs, channels = filter_shape
    if path == LINES:
        return height, width * inputs, 1, channels
    matrices = 1 if path == DEPTHWISE else groups
    return height * width, inputs, matrices, channels // matrices


MATRIX_AXES = (2, 3, 0, 1)  # from that view to the [matrices, N, taps, K] of a pack, and back
