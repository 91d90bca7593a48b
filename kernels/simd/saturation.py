"""Conversions to integers that are defined for every input."""

from __future__ import annotations

from llvmlite import ir

from .arithmetic import clamp
from .dtypes import is_signed, llvm_type
from .lanewise import join, split
from .values import I32, Value, constant, instruction, target


def truncated(value: Value) -> Value:
    """Float32 to int32, toward zero. NaN, and whatever is out of range, gives the least int32. Needs AVX2."""
    lanes = 16 if target().emits("avx512f") and value.lanes >= 16 else 8
    name, extra = "llvm.x86.avx.cvtt.ps2dq.256", []
    if lanes == 16:  # no lane masked, and the current exception mode
        name, extra = "llvm.x86.avx512.mask.cvttps2dq.512", [constant(0, "int32", 16).ir, ir.IntType(16)(-1), I32(4)]
    words = (instruction(name, llvm_type("int32", lanes), part.ir, *extra) for part in split(value, lanes))
    return join([Value(word, "int32", lanes) for word in words])


def saturated_bytes(value: Value, dtype: str) -> Value:
    """Int32 to int8 or uint8, stopping at the type's limits."""
    if target().emits("avx512f") or not target().emits("avx2") or value.lanes != 32:
        return clamp(value, *((-128, 127) if is_signed(dtype) else (0, 255))).to(dtype)
    # AVX2 packs within each half of a register. LLVM would put the lanes in order three times; once is enough.
    a, b, c, d = (part.ir for part in split(value, 8))
    words = [instruction("llvm.x86.avx2.packssdw", llvm_type("int16", 16), *pair) for pair in ((a, b), (c, d))]
    name = "llvm.x86.avx2.packsswb" if is_signed(dtype) else "llvm.x86.avx2.packuswb"
    packed = Value(instruction(name, llvm_type(dtype, 32), *words), dtype, 32)
    return packed.view("int32")[[0, 4, 1, 5, 2, 6, 3, 7]].view(dtype)
