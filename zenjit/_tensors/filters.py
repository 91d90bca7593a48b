"""A convolution's filter inside a `PackedWeight`, and the pack that each path reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from .._call import Operator, call
from ..dispatch.machine import settings
from ..dispatch.planners.conv import transposed, winograd
from ..dispatch.planners.conv.methods import MATRIX_AXES, STENCIL, TAPS, WINOGRAD, Method, expects_taps, matrix_shape
from ..dispatch.planners.gemm.methods import packed_type, rounded
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import Target
from . import hooks, stencils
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


def check_filter_1d(shape: tuple[int, ...], groups: int) -> None:
    if len(shape) != 3 or not shape[0]:
        raise ValueError(f"weight has shape {shape}; it must be [K, C / groups, C_out], with K above 0")
    if shape[2] % groups and shape[1] != groups:
        raise ValueError(f"groups is {groups}, which does not divide the {shape[2]} output channels of weight {shape}")


def check_transposed_filter(shape: tuple[int, ...], groups: int) -> None:
    if len(shape) != 4 or not shape[0] or not shape[1]:
        raise ValueError(f"weight has shape {shape}; it must be [KH, KW, C, C_out / groups], with KH and KW above 0")
    if shape[2] % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {shape[2]} input channels of weight {shape}")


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
        self.by_column = stencils.is_by_column(weight)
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
        return self._weight()

    def _weight(self) -> Any:
        if not self.pack:
            return copy.copy(self._kept)
        codes = np.ascontiguousarray(self.pack.codes().transpose(MATRIX_AXES)).reshape(self.shape)
        return QuantizedArray(codes, *self._kept[:3], offset=self._kept[3]) if self._kept else codes

    def _floats(self, method: Method, target: Target) -> Pack:
        """The filter's values in the type of the sums, arranged for the path."""
        weight, problem = self._weight(), method.problem
        if isinstance(weight, QuantizedArray):
            weight = hooks.dequantize(weight, problem.real)
        elif rounded(self.dtype, problem.precision) != self.dtype:
            weight = hooks.cast(weight, rounded(self.dtype, problem.precision))
        weight = weight.astype(problem.real, copy=False).reshape(problem.conv.filter_shape)
        if method.path == STENCIL:
            return stencils.of_floats(weight, target)
        if method.path == WINOGRAD:
            return Pack(call(_TRANSFORM, (method.tile,), None, weight).mT, target, problem.real)
        return Pack(weight, target, problem.real, arrange=partial(_arranged, path=method.path, groups=self.groups))

    def pack_for(self, method: Method, held: dict[Hashable, Any]) -> Pack:
        """The pack that a call reads, under the options in force. Any but the first is kept in `held`."""
        problem = method.problem
        target, dtype = settings.current().isa, rounded(self.dtype, problem.precision)
        if method.on_codes:
            return derived(
                held, (STENCIL, target.vector_bytes, target.byte_dot), lambda: stencils.of_codes(self._weight(), target)
            )
        if not method.on_tile or not self.suits_panels:
            key = method.path, method.tile, problem.conv.filter_shape, problem.real, dtype, target.vector_bytes
            return derived(held, key, lambda: self._floats(method, target))
        sums = problem.zero_point and dtype in ("int8", "uint8") and self.one_scale_per_tap
        how = target, packed_type(self.dtype, problem.precision), problem.x_quantized and problem.x == "uint8", sums
        if self.pack and pack_key(*how) == pack_key(self.target, self.dtype):
            return self.pack
        return derived(held, pack_key(*how), lambda: self._over_taps(self._weight(), *how))


class Filter1d(Filter):
    """That of images one pixel high."""

    def __init__(self, weight: Any, groups: int) -> None:
        check_filter_1d(weight.shape, groups)
        super().__init__(np.stack([weight]), groups)

    def unpack(self) -> Any:
        return self._weight()[0]


def _spread(q: QuantizedArray, parameter: np.ndarray, block: tuple[int, ...]) -> np.ndarray:
    """A parameter for each of these smaller blocks."""
    for axis, (size, step) in enumerate(zip(q.shape, block, strict=True)):
        places: Any = np.arange(0, size, step) // q.block_size[axis]
        if q.group_index is not None and axis == q._layout.axis:
            places = q.group_index
        parameter = parameter.take(places, axis)
    return parameter


class TransposedFilter:
    """A copy of the weight. The stride and the padding of a call decide which plain filters it falls into."""

    by_column = False

    def __init__(self, weight: np.ndarray | QuantizedArray, groups: int) -> None:
        check_transposed_filter(weight.shape, groups)
        self._kept, self.groups, self.nbytes = copy.copy(weight), groups, weight.nbytes

    def unpack(self) -> Any:
        return copy.copy(self._kept)

    def _part(self, combs: tuple[transposed.Comb, ...]) -> np.ndarray | QuantizedArray:
        def arranged(array: np.ndarray) -> np.ndarray:
            array = np.ascontiguousarray(array)
            offset, sizes, strides = transposed.filter_view(array.shape, array.strides, self.groups, *combs)
            shape = *sizes[:3], math.prod(sizes[3:])
            if not array.size:
                return np.empty(shape, array.dtype)
            return np.ndarray(sizes, array.dtype, array.view(np.uint8), offset, strides).reshape(shape)

        q = self._kept
        if not isinstance(q, QuantizedArray):
            return arranged(q)
        inputs, depth = max(q.shape[2] // self.groups, 1), q.block_size[2]
        if self.groups > 1:  # a block may not cross from one group to the next
            depth = inputs if depth >= q.shape[2] else math.gcd(depth, inputs)
        block = 1, 1, 1 if q.group_index is not None else depth, 1
        scale, zero, offset = (
            p if p is None else arranged(_spread(q, p, block)) for p in (q.scale, q.zero_point, q.offset)
        )
        return QuantizedArray(arranged(q.codes), scale, zero, block, offset=offset)

    def pack_for(self, method: Method, held: dict[Hashable, Any]) -> Pack:
        """Only the pack is kept, and not the part that it is made from."""
        problem = method.problem
        key = method.path, method.tile, problem._replace(conv=None), settings.current().isa  # type: ignore[arg-type]
        return derived(held, key, lambda: Filter(self._part(problem.combs), self.groups).pack_for(method, {}))


FILTERS: dict[str, Any] = {"conv1d": Filter1d, "conv2d": Filter, "conv_transpose2d": TransposedFilter}


def _plan_transform(plan: Plan, m: int, weight: Operand) -> None:
    out = plan.result(winograd.filter_shape(plan.target, m, *weight.shape[2:]), "float32")
    winograd.transform_filter(plan, m, weight, out)


_TRANSFORM = Operator("prepack", "weight", _plan_transform)
