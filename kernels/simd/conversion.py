"""Conversions between element types, giving the bits of NumPy's `astype`."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from .dtypes import MINIFLOATS, half_type, integer_like, is_float, is_signed, itemsize, llvm_type
from .targets import builder, target

Value = Any  # `values.Value`, whose method `to` this is


def converted(value: Value, dtype: str) -> Value:
    source = value.dtype
    if source in ("int4", "uint4"):
        nibble = value.view("int8") & 15
        return ((nibble ^ 8) - 8 if source == "int4" else nibble).to(dtype)
    if is_float(source) and itemsize(source) < 4:
        return _widened(value).to(dtype)
    if is_float(dtype) and itemsize(dtype) < 4:
        return _narrowed(
            _rounded_to_odd(value) if source == "float64" and _rounds_once(dtype) else value.to("float32"), dtype
        )
    if dtype == "bool":
        return value != 0
    if is_float(source) and not is_float(dtype) and itemsize(dtype) < 4:
        return value.to("int32").to(dtype)
    if is_float(dtype) and not is_float(source) and itemsize(source) < 4:
        return value.to("int32").to(dtype)
    grows = source == "bool" or itemsize(dtype) > itemsize(source)
    if is_float(source):
        name = ("fpext" if grows else "fptrunc") if is_float(dtype) else "fptosi" if is_signed(dtype) else "fptoui"
    elif is_float(dtype):
        name = "sitofp" if is_signed(source) else "uitofp"
    else:
        name = ("sext" if is_signed(source) else "zext") if grows else "trunc"
    return value.retyped(getattr(builder(), name)(value.ir, llvm_type(dtype, value.lanes)), dtype)


def _rounds_once(dtype: str) -> bool:
    """Whether `astype` rounds float64 directly. Before 0.7, ml_dtypes took its own types through float32."""
    just_past_a_tie = 1 + float(ml_dtypes.finfo(dtype).eps) / 2 + 2.0**-40
    return bool(np.array(just_past_a_tie).astype(dtype) != 1)


def _rounded_to_odd(value: Value) -> Value:
    """To float32, keeping in the last bit whether anything was lost, so that a second rounding does no harm."""
    near = value.to("float32")
    back = near.to("float64")
    toward_zero = near.view("int32") - (abs(back) > abs(value)).to("int32")
    return (toward_zero | (back != value).to("int32")).view("float32")


def _widened(value: Value) -> Value:
    if value.dtype == "float16" and target().native.converts_float16:
        half = builder().bitcast(value.ir, half_type(value.lanes))
        return value.retyped(builder().fpext(half, llvm_type("float32", value.lanes)), "float32")
    if value.dtype == "float8_e5m2" and target().native.converts_float16:
        return _widened((value.view("uint8").to("uint16") << 8).view("float16"))
    if value.dtype == "float8_e4m3fn" and target().native.converts_float16:
        # Under an empty top bit of float16's exponent, the same bits mean a 256th of the value, subnormals too.
        half = (value.view("int8").to("int16") << 7) & ~0x4000
        return _widened((half & 0x3F80 == 0x3F80).choose(-1, half).view("float16")) * 256
    code = value.view(integer_like(value.dtype, signed=False)).to("int32")
    if value.dtype == "bfloat16":
        return (code << 16).view("float32")
    return decode_minifloat(code, value.dtype)


def decode_minifloat(code: Value, dtype: str) -> Value:
    """The float32 of the code in the low bits of each int32. Higher bits are ignored."""
    form = MINIFLOATS[dtype]
    width = form.exponent + form.mantissa
    magnitude = code & (2**width - 1)
    normal = ((magnitude << (23 - form.mantissa)) + ((127 - form.bias) << 23)).view("float32")
    subnormal = magnitude.to("float32") * 2.0 ** (1 - form.bias - form.mantissa)
    result = (magnitude < 2**form.mantissa).choose(subnormal, normal)
    if form.nan is not None:
        result = (magnitude >= form.overflow).choose(math.nan, result)
    if form.has_infinity:
        result = (magnitude == form.overflow).choose(math.inf, result)
    return (result.view("int32") | ((code >> width) << 31)).view("float32")


def _shifted_to_even(word: Value, shift: int) -> Value:
    return (word + (2 ** (shift - 1) - 1) + ((word >> shift) & 1)) >> shift


def _narrowed(value: Value, dtype: str) -> Value:
    if dtype == "float16" and target().native.converts_float16:
        half = builder().fptrunc(value.ir, half_type(value.lanes))
        return value.retyped(builder().bitcast(half, llvm_type(dtype, value.lanes)), dtype)
    word = value.view("uint32")
    if dtype == "bfloat16":  # not vcvtneps2bf16, which flushes subnormals
        return (value != value).choose(0x7FC0, _shifted_to_even(word, 16)).to("uint16").view(dtype)
    form = MINIFLOATS[dtype]
    magnitude = abs(value)
    normal = _shifted_to_even(magnitude.view("int32") - ((127 - form.bias) << 23), 23 - form.mantissa)
    # Adding a float whose last place is the subnormal step leaves the rounded code in the low bits.
    carrier = 24 - form.bias - form.mantissa
    subnormal = (magnitude + 2.0**carrier).view("int32") - ((127 + carrier) << 23)
    normal = (normal > form.overflow).choose(form.overflow, normal)
    code = (magnitude < 2.0 ** (1 - form.bias)).choose(subnormal, normal)
    code = (value != value).choose(form.nan or 0, code) | ((word >> 31) << (form.exponent + form.mantissa)).view(
        "int32"
    )
    return code.to(integer_like(dtype)).view(dtype)
