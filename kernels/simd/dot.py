"""Dot steps: each 32-bit lane of the accumulator gains the products of the narrow elements that lie in that lane."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from .arithmetic import fma
from .dtypes import llvm_type
from .lanewise import join, split
from .staging import staged
from .values import Value, builder, constant, instruction, target


class _BFloat(ir.Type):
    """llvmlite lacks LLVM's bfloat."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _register_bits() -> int:
    return 512 if target().emits("avx512f") else 256


def _by_register(emit: Callable[..., Value], *operands: Value) -> Value:
    """Apply a one-register instruction along vectors that take several."""
    lanes = _register_bits() // 32
    return join([emit(*parts) for parts in zip(*(split(v.view("int32"), lanes) for v in operands), strict=True)])


def _x86(name: str, result: str, kinds: tuple[str, ...], *operands: Value) -> Value:
    def emit(*parts: Value) -> Value:
        shape = parts[0].view(result)
        arguments = [part.view(kind).ir for part, kind in zip(parts, kinds, strict=True)]
        return shape.like(instruction(f"llvm.x86.{name}", llvm_type(result, shape.lanes), *arguments))

    return _by_register(emit, *operands)


def _has_vnni() -> bool:
    return target().emits("avxvnni") or target().emits("avx512vnni")


def halves(words: Value) -> tuple[Value, Value]:
    """The two bfloat16 numbers in each 32-bit lane, as float32."""
    words = words.view("int32")
    return (words << 16).view("float32"), (words & -0x10000).view("float32")


@staged
def dot_bfloat16(sums: Value, a: Value, b: Value) -> Value:
    """float32 sums of bfloat16 pairs."""
    if not target().emits("avx512bf16"):
        (a_even, a_odd), (b_even, b_odd) = halves(a), halves(b)
        return fma(a_even, b_even, fma(a_odd, b_odd, sums))  # the instruction's order

    def emit(part: Value, *pairs: Value) -> Value:
        part = part.view("float32")
        pair_vectors = [builder().bitcast(pair.ir, ir.VectorType(_BFloat(), 32)) for pair in pairs]
        return part.like(instruction("llvm.x86.avx512bf16.dpbf16ps.512", part.ir.type, part.ir, *pair_vectors))

    return _by_register(emit, sums, a, b)


@staged
def dot_words(sums: Value, a: Value, b: Value) -> Value:
    """int32 sums of int16 pairs."""
    if _has_vnni():
        return _x86(f"avx512.vpdpwssd.{_register_bits()}", "int32", ("int32", "int16", "int16"), sums, a, b)
    if target().emits("avx2"):
        name = "avx512.pmaddw.d.512" if _register_bits() == 512 else "avx2.pmadd.wd"
        return _added(sums, _x86(name, "int32", ("int16", "int16"), a, b))
    products = a.view("int16").to("int32") * b.view("int16").to("int32")
    return sums + (products[0::2] + products[1::2])


@staged
def dot_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """int32 sums of four uint8 by four int8, exact for all values."""
    if _has_vnni():
        return _x86(f"avx512.vpdpbusd.{_register_bits()}", "int32", ("int32", "uint8", "int8"), sums, unsigned, signed)
    u, s = unsigned.view("uint16"), signed.view("int16")
    return dot_words(dot_words(sums, u & 0xFF, (s << 8) >> 8), u >> 8, s >> 8)


@staged
def dot_small_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """int16 sums of two uint8 by two int8. The caller keeps them in range, as four-bit operands allow."""
    if target().emits("avx2"):
        name = "avx512.pmaddubs.w.512" if _register_bits() == 512 else "avx2.pmadd.ub.sw"
        return _added(sums, _x86(name, "int16", ("uint8", "int8"), unsigned, signed))
    u, s = unsigned.view("uint16"), signed.view("int16")
    return sums + (u & 0xFF).view("int16") * ((s << 8) >> 8) + (u >> 8).view("int16") * (s >> 8)


def _added(sums: Value, products: Value) -> Value:
    return _by_register(lambda a, b: pinned(a.view(sums.dtype) + b.view(sums.dtype)), sums, products)


def pinned(value: Value) -> Value:
    """Hide a register's history from LLVM, which would reorder integer sums into trees that spill."""
    if not target().emits("avx2"):
        return value

    def emit(part: Value) -> Value:
        kind = ir.FunctionType(part.ir.type, [part.ir.type])
        return part.like(builder().asm(kind, "", "=v,0", [part.ir], side_effect=True))

    return _by_register(emit, value).view(value.dtype)


def byte_of(words: Value, place: int) -> Value:
    """One unsigned byte of each 32-bit lane, as int32, in a single instruction where there is a byte shuffle."""
    if place in (0, 3) or not target().emits("avx2"):
        return ((words.view("uint32") >> 8 * place) & 0xFF).view("int32")
    size = _register_bits() // 8
    picks = constant([-1 if i % 4 else i % 16 + place for i in range(size)], "int8")
    name = "avx512.pshuf.b.512" if size == 64 else "avx2.pshuf.b"
    return _x86(name, "int8", ("int8", "int8"), words, join([picks] * (4 * words.lanes // size))).view("int32")
