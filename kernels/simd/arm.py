"""64-bit Arm: its tiers, and the instructions that LLVM would not pick by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from llvmlite import ir

from .arithmetic import fma
from .dtypes import is_signed, itemsize, llvm_type
from .generic import Portable, generic_tier
from .lanewise import join, split
from .targets import builder, instruction, suffix
from .values import I32, I64, Value, as_value, constant

# LLVM does not detect these. For each: its entry and bit in Linux's auxiliary vector, and its name for macOS's sysctl.
PROBES = {
    "neon": (16, 1, "hw.optional.neon"),
    "dotprod": (16, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (26, 13, "hw.optional.arm.FEAT_I8MM"),
}


def _by_register(emit: Callable[..., Value], *operands: Value) -> Value:
    """Apply a one-register instruction along vectors that take several."""
    parts = (split(v.view("int32"), 4) for v in operands)
    return join([emit(*registers) for registers in zip(*parts, strict=True)])


def _neon(name: str, result: Value, *operands: Value, overloads: int = 1) -> Value:
    """`result` gives the type. The intrinsic is named after that, and with two `overloads` the last operand's."""
    kinds = (result.ir.type, operands[-1].ir.type)[:overloads]
    full_name = ".".join(["llvm.aarch64.neon", name, *map(suffix, kinds)])
    return result.like(instruction(full_name, result.ir.type, *(operand.ir for operand in operands)))


def _pinned(register: Value) -> Value:
    kind = ir.FunctionType(register.ir.type, [register.ir.type])
    return register.like(builder().asm(kind, "", "=w,0", [register.ir], side_effect=True))


def _on_bytes(name: str, sums: Value, a: Value, b: Value) -> Value:
    def emit(part: Value, x: Value, y: Value) -> Value:
        return _pinned(_neon(name, part, part, x.view("int8"), y.view("int8"), overloads=2))

    return _by_register(emit, sums, a, b)


class Arm(Portable):
    """Every dot step is pinned. Left to itself, LLVM starts the loads of several steps at once, and spills the sums."""

    products = r"fml[as]|fmadd|fmul|u?[su]dot|[su]mmla|smull|mla"
    rounds = converts_float16 = True

    def broadcast(self, scalar: Value, dtype: str, lanes: int) -> Value:
        """The steps read it from a lane for nothing, where a load that broadcasts would take one of their pipes."""
        scalar, width = scalar.to(dtype), 16 // itemsize(dtype)
        first = builder().insert_element(ir.Constant(llvm_type(dtype, width), ir.Undefined), scalar.ir, I32(0))
        return _pinned(Value(first, dtype, width))[[0] * lanes]

    def dot_floats(self, sums: Value, a: Value, b: Value) -> Value:
        parts = zip(*(split(v, 16 // itemsize(v.dtype)) for v in (a, b, sums)), strict=True)
        return join([_pinned(fma(*registers)) for registers in parts])

    def dot_words(self, sums: Value, a: Value, b: Value) -> Value:
        def emit(part: Value, x: Value, y: Value) -> Value:
            halves = zip(split(x.view("int16"), 4), split(y.view("int16"), 4), strict=True)
            return _pinned(part + _neon("addp", part, *(_neon("smull", part, *half) for half in halves)))

        return _by_register(emit, sums, a, b)

    def dot_bytes(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        if "i8mm" in self.features:
            return _on_bytes("usdot", sums, unsigned, signed)
        if "dotprod" not in self.features:
            return super().dot_bytes(sums, unsigned, signed)
        # Taken as signed, a top bit counts -128 where it should count 128.
        codes = unsigned.view("uint8")
        return _on_bytes("sdot", sums, codes & 127, signed) - _on_bytes("sdot", sums * 0, codes & 128, signed)

    def dot_alike_bytes(self, sums: Value, a: Value, b: Value, dtype: str) -> Value:
        if "dotprod" not in self.features:
            return super().dot_alike_bytes(sums, a, b, dtype)
        return _on_bytes("sdot" if is_signed(dtype) else "udot", sums, b, a)  # only the last may be a lane

    def dot_byte_blocks(self, sums: Value, a: Value, b: Value, dtype: str) -> Value:
        if "i8mm" not in self.features:
            return super().dot_byte_blocks(sums, a, b, dtype)
        return _on_bytes("smmla" if is_signed(dtype) else "ummla", sums, a, b)

    def pinned(self, value: Value) -> Value:
        return value if value.lanes * itemsize(value.dtype) % 16 else _by_register(_pinned, value).view(value.dtype)

    def lookup(self, table: Sequence[float], dtype: str, index: Value) -> Value:
        if itemsize(dtype) > 1 or index.lanes % 16:
            return super().lookup(table, dtype, index)
        entries = constant(list(table), dtype)
        return _by_register(lambda picks: _neon("tbl1", entries, entries, picks.view(dtype)), index)

    def pause(self) -> None:
        """`yield` does nothing on most cores. This barrier waits about as long as x86's hint."""
        instruction("llvm.aarch64.isb", ir.VoidType(), I32(15))

    def swap_float_mode(self, mode: Any) -> Value:
        old = Value(instruction("llvm.aarch64.get.fpcr", I64), "int64")
        instruction("llvm.aarch64.set.fpcr", ir.VoidType(), as_value(0 if mode is None else mode, "int64").ir)
        return old


# Neoverse cores multiply int16 on half of their pipes, so that step is slower than float32's.
BASELINE = replace(generic_tier(Arm, "aarch64"), word_dot=False)
_NEON = BASELINE.extended("neon", "neon", "cortex-a53 cortex-a57 cortex-a72", registers=32)
_NEON_DOT = _NEON.extended(
    "neon_dot", "dotprod", "cortex-a55 cortex-a76 neoverse-n1 apple-m1", byte_dot=True, alike_bytes=True
)
_NEON_I8MM = _NEON_DOT.extended(
    "neon_i8mm", "i8mm", "neoverse-v1 neoverse-n2 neoverse-v2 apple-m2 apple-m3 apple-m4", byte_blocks=True
)
TIERS = (_NEON, _NEON_DOT, _NEON_I8MM)
