"""The operands of any product: from what the caller gave, through `call`, to a `Product` and its prepared rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _chains, _checks
from .._tensors.arrays import view_of
from .._tensors.cache import weight_cache
from .._tensors.packed import MAX_AXES, PACKABLE, Form, PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.planners import quantization
from ..dispatch.planners.gemm.inputs import prepare
from ..dispatch.planners.gemm.methods import Input
from ..dispatch.planners.gemm.packs import Weight
from ..dispatch.planners.gemm.products import Product
from ..dispatch.planners.quantization import Layout, Quantized
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.quant.codes import SMALL_INTEGERS
from ..kernels.simd import FLOATS

_PACKABLE = frozenset(map(np.dtype, PACKABLE))
_MAX_READY = 64  # kinds of call, for each weight
_current = settings.current


def as_packed(weight: Any, name: str, op: str, const_weights: Any, groups: int = 1) -> PackedWeight | None:
    """The weight's pack, if it is or has one, or may have one in the cache. None for a plain array."""
    if const_weights is not False and const_weights is not True:
        const_weights = _checks.flag(const_weights, "const_weights")
    if isinstance(weight, PackedWeight):
        if weight._op != op or weight._groups != groups:
            wanted = f"op={op!r}" + (f", groups={groups}" if op == "conv2d" else "")
            have = f"op={weight._op!r}" + (f", groups={weight._groups}" if weight._op == "conv2d" else "")
            raise ValueError(f"{name} was packed with {have}, but this call needs {wanted}")
        return weight
    if isinstance(weight, QuantizedArray):
        if (op, groups) not in weight._packs:
            if not weight.ndim:
                raise ValueError(f"{name} is a scalar; it must have at least one axis")
            weight._packs.setdefault((op, groups), PackedWeight(weight, op, groups))
        return weight._packs[op, groups]
    if const_weights:
        array = view_of(weight, name)
        if 1 < array.ndim <= MAX_AXES and array.size and array.dtype in _PACKABLE:
            return weight_cache._packed(weight, array, op, groups)
    return None


def keep_ready(packed: PackedWeight, key: Hashable, found: Any, cached: bool) -> Any:
    """Remember what a kind of call needs of the weight, so that the next one is a single look-up."""
    if len(packed._ready) > _MAX_READY:
        packed._ready.clear()
    packed._ready[key] = found
    if cached:  # a derived form counts against the limit
        weight_cache._recount(packed)
    return found


def weight_arguments(
    weight: Any, name: str, op: str, x: Any, precision: Any, const_weights: Any
) -> tuple[Form | None, tuple[Any, ...]]:
    """A static argument and arrays for `call`; `Side.of_weight` reads them. `x` is the product's left side."""
    if type(weight) is not PackedWeight or weight._op != op or const_weights is not False:
        packed = as_packed(weight, name, op, const_weights)
        if packed is None:
            return None, (weight,)
        weight = packed
    kind = None  # or whether the input is unsigned, and whether it has a zero point
    if type(x) is QuantizedArray:
        kind = x._layout.code == "uint8", x._arrays[2] is not None
    elif weight._holds_integers:
        kind = view_of(x, "x").dtype == np.uint8, False
    now = _current()
    try:
        return weight._ready[now, precision, kind]
    except (KeyError, TypeError):
        pass
    found = weight._operands(chosen_precision(now, precision), *(kind or ()))
    return keep_ready(weight, (now, precision, kind), found, const_weights)


def chosen_precision(now: settings.Settings, precision: Any) -> str:
    return now.precision if precision is None else settings.precision(precision, "precision")


class Side:
    """One side of a product as a plan sees it: its shape and type as the caller knows them, and its operands."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: str, quantized: bool = False) -> None:
        self.name, self.shape, self.dtype, self.quantized = name, shape, dtype, quantized
        self.plain: Operand | None = None
        self.codes: Quantized | None = None  # a QuantizedArray as it is stored
        self.pack: Weight | None = None

    @classmethod
    def of_input(cls, name: str, layout: Layout | None, operands: Iterator[Any]) -> Side:
        """Takes the five arrays of a QuantizedArray with this layout, or with None one plain array."""
        if layout:
            side = cls(name, layout.shape, layout.code, True)
            side.codes = Quantized(layout, *(next(operands) for _ in range(quantization.ARRAYS)))
            return side
        plain = _checks.required(next(operands), name)
        if plain.dtype not in PACKABLE:
            plain = _checks.numbers(plain, name)
        side = cls(name, plain.shape, plain.dtype)
        side.plain = plain
        return side

    @classmethod
    def of_weight(cls, name: str, form: Form | None, operands: Iterator[Any]) -> Side:
        """Takes the arrays that `weight_arguments` gave."""
        if form and form.geometry:
            side = cls(name, form.shape, form.dtype, form.quantized)
            side.pack = Weight(next(operands), form.geometry, next(operands))
            return side
        side = cls.of_input(name, form.layout if form else None, operands)
        side.shape = form.shape if form else side.shape
        return side

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS and not self.quantized

    @property
    def is_small_integer(self) -> bool:
        return self.dtype in SMALL_INTEGERS and not self.quantized

    @property
    def float_type(self) -> str:
        """The result type that it implies as a first operand."""
        return "float32" if self.quantized else _checks.implied_type(self.dtype)

    def weight(self, op: str) -> Weight:
        """As the right side, whose axes are those of this op."""
        if self.pack:
            return self.pack
        if self.codes:
            return Weight(self.codes.codes, quantized=self.codes)
        assert self.plain
        plain = (
            self.plain.view((1, *self.shape))
            if len(self.shape) == 1
            else self.plain.mT
            if op == "matmul"
            else self.plain
        )
        return Weight(plain.view((*plain.shape[:-1], 1, plain.shape[-1])))


def has_static_codes(x: Quantized, weight: Side) -> bool:
    """Whether a quantized input's codes can go to the integer step as they are: it needs one scale to a row."""
    packed = weight.pack.packed if weight.pack else None
    if not (packed and weight.quantized and packed.format.partner and x.layout.code in ("int8", "uint8")):
        return False
    per_row = x.scale.shape[-1] == 1 and all(
        b == 1 or b >= n for b, n in zip(x.layout.block, x.layout.shape, strict=True)
    )
    return per_row and not x.offset and not x.group_index and (x.zero_point is None or bool(packed.format.sums))


def quantizes_input(quantize_input: Any, x: Side, weight: Side) -> bool:
    """The argument, checked against the sides."""
    dynamic = _checks.flag(quantize_input, "quantize_input")
    if dynamic and not x.is_float:
        raise TypeError(f"quantize_input needs a float {x.name}, got {'quantized ' * x.quantized}{x.dtype}")
    if dynamic and not weight.quantized:
        raise TypeError(
            f"quantize_input needs a quantized {weight.name}, got plain {weight.dtype}; see zenjit.quantize"
        )
    return dynamic


def float_product(
    plan: Plan, x: Side, weight: Side, op: str, compute: str, precision: Any, quantize_input: Any
) -> tuple[Product, Operand]:
    """The product of these sides with sums of type `compute`, and the rows of `x` prepared for it."""
    precision = chosen_precision(plan.settings, precision)
    dynamic = quantizes_input(quantize_input, x, weight)
    if x.codes and compute == "float32" and has_static_codes(x.codes, weight):
        product = Product(plan, Input(x.dtype, "static"), weight.weight(op), compute)
        scale, zero = (
            p and replace(p, shape=p.shape[:-1], strides=p.strides[:-1]).broadcast_to(x.shape[:-1], x.name)
            for p in x.codes[2:4]
        )
        return product, prepare(product, x.codes.codes, scale, zero)
    rows = quantization.dequantized(plan, x.codes, compute) if x.codes else x.plain
    assert rows
    product = Product(plan, Input(rows.dtype, "dynamic" if dynamic else "float", precision), weight.weight(op), compute)
    return product, prepare(product, rows)


def _exact_sums(a: Side, b: Side, result: str) -> str:
    """The integer type that holds the exact sums for a result of this type."""
    fits = a.shape[-1] * SMALL_INTEGERS[a.dtype] * SMALL_INTEGERS[b.dtype] < 2**31
    if result == "int32" and not fits:
        raise ValueError(
            f"a sum of {a.shape[-1]} products of {a.dtype} and {b.dtype} could overflow int32; pass dtype='int64'"
        )
    return "int32" if fits else "int64"


def product_result(
    plan: Plan,
    x: Side,
    weight: Side,
    shape: tuple[int, ...],
    biased: bool,
    steps: _chains.Steps,
    dtype: Any,
    default: str,
) -> tuple[Operand, str]:
    """`_chains.result` for a product. `default` is the result's type unless both sides are small integers."""
    exact = x.is_small_integer and weight.is_small_integer
    if not exact or biased or steps:
        return _chains.result(plan, shape, steps, dtype, "float32" if exact else default)
    default = "int64" if "16" in x.dtype + weight.dtype else "int32"
    out = plan.result(shape, _checks.result_type(plan, dtype, default, ("int32", "int64", *FLOATS)))
    return out, _checks.compute_type(out.dtype) if out.dtype in FLOATS else out.dtype


def any_product(
    plan: Plan, x: Side, weight: Side, op: str, out: Operand, compute: str, precision: Any, quantize_input: Any
) -> tuple[Product, Operand]:
    """`float_product`, or the exact one if both sides are small integers."""
    if not (x.plain and x.is_small_integer and weight.is_small_integer) or quantizes_input(quantize_input, x, weight):
        return float_product(plan, x, weight, op, compute, precision, quantize_input)
    left = Input(x.dtype, "exact", chosen_precision(plan.settings, precision))
    product = Product(plan, left, weight.weight(op), _exact_sums(x, weight, out.dtype))
    return product, prepare(product, x.plain)
