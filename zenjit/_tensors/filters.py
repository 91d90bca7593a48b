"""A convolution's filter inside a `PackedWeight`, and the pack that each path reads."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

from .._call import Operator, call
from .._ops.elementwise import cast
from .._ops.quantization import dequantize
from .._ops.sliding import check_filter
from ..dispatch.machine import settings
from ..dispatch.planners import winograd
from ..dispatch.planners.convolution import MATRIX_AXES, POINTWISE, TAPS, WINOGRAD, filter_path, matrix_shape
from ..dispatch.planners.gemm.methods import rounded
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from .packed import PackedWeight
from .packs import LEAST_GROUP, Matrices, Needs, Pack
from .quantized import QuantizedArray


class Wanted(NamedTuple):
    """What a call asks of a filter."""

    path: str
    tile: int  # Winograd's
    shape: tuple[int, ...]  # [KH, KW, C / groups, C_out]
    real: str
    precision: str
    unsigned_input: bool
    zero_point: bool


def _arranged(array: np.ndarray, path: str, groups: int) -> np.ndarray:
    return array.reshape(matrix_shape(path, array.shape, groups)).transpose(MATRIX_AXES)


def _matrices(weight: np.ndarray | QuantizedArray, groups: int) -> Matrices:
    """For the tile over taps, in the filter's own type."""
    if not isinstance(weight, QuantizedArray):
        return Matrices(_arranged(weight, TAPS, groups))

    def spread(parameter: np.ndarray | None) -> np.ndarray | None:
        if parameter is None:
            return None
        for axis in (0, 1, 3):
            parameter = parameter.take(np.arange(weight.shape[axis]) // weight.block_size[axis], axis)
        return _arranged(parameter, TAPS, groups)

    parameters = map(spread, (weight.scale, weight.zero_point, weight.offset))
    return Matrices(_arranged(weight.codes, TAPS, groups), weight.block_size[2], *parameters)


def _suits_panels(weight: np.ndarray | QuantizedArray) -> bool:
    if not isinstance(weight, QuantizedArray):
        return True
    return (
        bool(weight.size) and weight.group_index is None and weight.block_size[2] >= min(LEAST_GROUP, weight.shape[2])
    )


class Filter:
    """The form that `unpack` reads: the pack for the tile over taps, or a copy where another path is likely."""

    def __init__(self, weight: np.ndarray | QuantizedArray, groups: int) -> None:
        check_filter(weight.shape, groups)
        self.shape, self.suits_panels = weight.shape, _suits_panels(weight)
        self.one_scale_per_tap = isinstance(weight, QuantizedArray) and weight.block_size[2] >= weight.shape[2]
        self.pack: Pack | None = None
        self.target = settings.current().isa
        self._kept: Any = None
        _, width, inputs, channels = weight.shape
        # With as many inputs as groups, only a call can tell whether the last axis is a depthwise multiplier.
        certain = weight.size and (groups == 1 or inputs != groups)
        if (
            certain
            and self.suits_panels
            and filter_path(self.target, width, groups, inputs, channels // groups) == TAPS
        ):
            self.pack = Pack(_matrices(weight, groups), self.target)
            if isinstance(weight, QuantizedArray):
                self._kept = weight.scale, weight.zero_point, weight.block_size, weight.offset
        else:
            self._kept = copy.copy(weight)

    @property
    def nbytes(self) -> int:
        return (self.pack or self._kept).nbytes

    def unpack(self) -> Any:
        if not self.pack:
            return copy.copy(self._kept)
        codes = np.ascontiguousarray(self.pack.codes().transpose(MATRIX_AXES)).reshape(self.shape)
        return QuantizedArray(codes, *self._kept[:3], offset=self._kept[3]) if self._kept else codes


def _plan_transform(plan: Plan, m: int, weight: Operand) -> None:
    out = plan.result(winograd.filter_shape(plan.target, m, *weight.shape[2:]), "float32")
    winograd.transform_filter(plan, m, weight, out)


_TRANSFORM = Operator("prepack", "weight", _plan_transform)


def _floats(packed: PackedWeight, wanted: Wanted) -> Matrices:
    """The filter's values in the type of the sums, arranged for the path."""
    weight = packed.unpack()
    if isinstance(weight, QuantizedArray):
        weight = dequantize(weight, wanted.real)
    elif rounded(weight.dtype.name, wanted.precision) != weight.dtype.name:
        weight = cast(weight, rounded("float32", wanted.precision))
    weight = weight.astype(wanted.real, copy=False).reshape(wanted.shape)
    if wanted.path == WINOGRAD:
        return Matrices(call(_TRANSFORM, (wanted.tile,), None, weight).mT[..., None, :])
    return Matrices(_arranged(weight, wanted.path, packed._groups))


def pack_for(packed: PackedWeight, wanted: Wanted) -> Pack:
    """The pack that a call reads, under the options in force."""
    whole, target, name = packed._whole, settings.current().isa, packed.dtype.name
    narrower = rounded(name, wanted.precision)
    if wanted.path not in (TAPS, POINTWISE) or not whole.suits_panels:
        key = wanted.path, wanted.tile, wanted.shape, wanted.real, narrower, target.vector_bytes
        return packed._derived(key, lambda: Pack(_floats(packed, wanted), target))
    sums = wanted.zero_point and name in ("int8", "uint8") and whole.one_scale_per_tap
    needs = Needs(narrower if narrower != name else "", wanted.unsigned_input, sums)
    if whole.pack and packed._key(target, needs) == packed._key(whole.target, Needs()):
        return whole.pack
    build = lambda: Pack(_matrices(packed.unpack(), packed._groups), target, needs)  # noqa: E731
    return packed._derived(packed._key(target, needs), build)
