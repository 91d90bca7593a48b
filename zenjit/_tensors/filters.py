"""A convolution's filter inside a `PackedWeight`, and the pack that each path reads."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from .._call import Operator, call
from ..dispatch.machine import settings
from ..dispatch.planners.conv import winograd
from ..dispatch.planners.conv.methods import MATRIX_AXES, TAPS, WINOGRAD, Method, expects_taps, matrix_shape
from ..dispatch.planners.gemm.methods import packed_type, rounded
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import Target
from . import hooks
from .packs import LEAST_GROUP, Pack, derived, pack_key
from .quantized import QuantizedArray


def _arranged(array: np.ndarray, path: str, groups: int) -> np.ndarray:
    return array.reshape(matrix_shape(path, array.shape, groups)).transpose(MATRIX_AXES)


def check_filter(shape: tuple[int, ...], groups: int, hint: str = "") -> None:
    """What can be said of a filter without its input."""
    if len(shape) != 4 or not shape[0] or not shape[1]:
        raise ValueError(f"weight has shape {shape}; it must be [KH, KW, C / groups, C_out], with KH and KW above 0")
    if shape[3] % groups and shape[2] != groups:
        hint = hint or (OIHW_HINT if shape[0] % groups == 0 else "")
        raise ValueError(
            f"groups is {groups}, which does not divide the {shape[3]} output channels of weight {shape}{hint}"
        )


OIHW_HINT = "; if weight is OIHW, pass weight.transpose(2, 3, 1, 0)"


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
        self.groups, self.dtype = groups, weight.dtype.name
        self.pack: Pack | None = None
        self.target = settings.current().isa
        self._kept: Any = None
        if self.suits_panels and expects_taps(self.target, weight.shape, groups):
            self.pack = self._over_taps(weight, self.target, self.dtype)
            if isinstance(weight, QuantizedArray):
                self._kept = weight.scale, weight.zero_point, weight.block_size, weight.offset
        else:
            self._kept = copy.copy(weight)

    def _over_taps(self, weight: np.ndarray | QuantizedArray, *how: Any) -> Pack:
        return Pack(weight, *how, arrange=partial(_arranged, path=TAPS, groups=self.groups), depth_axis=2)  # type: ignore[misc]

    @property
    def nbytes(self) -> int:
        return (self.pack or self._kept).nbytes

    def unpack(self) -> Any:
        if not self.pack:
            return copy.copy(self._kept)
        codes = np.ascontiguousarray(self.pack.codes().transpose(MATRIX_AXES)).reshape(self.shape)
        return QuantizedArray(codes, *self._kept[:3], offset=self._kept[3]) if self._kept else codes

    def _floats(self, method: Method, target: Target) -> Pack:
        """The filter's values in the type of the sums, arranged for the path."""
        weight, problem = self.unpack(), method.problem
        if isinstance(weight, QuantizedArray):
            weight = hooks.dequantize(weight, problem.real)
        elif rounded(self.dtype, problem.precision) != self.dtype:
            weight = hooks.cast(weight, rounded(self.dtype, problem.precision))
        weight = weight.astype(problem.real, copy=False).reshape(problem.conv.filter_shape)
        if method.path == WINOGRAD:
            return Pack(call(_TRANSFORM, (method.tile,), None, weight).mT, target, problem.real)
        return Pack(weight, target, problem.real, arrange=partial(_arranged, path=method.path, groups=self.groups))

    def pack_for(self, method: Method, held: dict[Hashable, Any]) -> Pack:
        """The pack that a call reads, under the options in force. Any but the first is kept in `held`."""
        problem = method.problem
        target, dtype = settings.current().isa, rounded(self.dtype, problem.precision)
        if not method.on_tile or not self.suits_panels:
            key = method.path, method.tile, problem.conv.filter_shape, problem.real, dtype, target.vector_bytes
            return derived(held, key, lambda: self._floats(method, target))
        sums = problem.zero_point and dtype in ("int8", "uint8") and self.one_scale_per_tap
        how = target, packed_type(self.dtype, problem.precision), problem.x_quantized and problem.x == "uint8", sums
        if self.pack and pack_key(*how) == pack_key(self.target, self.dtype):
            return self.pack
        return derived(held, pack_key(*how), lambda: self._over_taps(self.unpack(), *how))


def _plan_transform(plan: Plan, m: int, weight: Operand) -> None:
    out = plan.result(winograd.filter_shape(plan.target, m, *weight.shape[2:]), "float32")
    winograd.transform_filter(plan, m, weight, out)


_TRANSFORM = Operator("prepack", "weight", _plan_transform)
