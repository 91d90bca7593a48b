"""64-bit Arm, which has only the generic tier."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .generic import Portable
from .targets import instruction
from .values import I64, Value, as_value


class Arm(Portable):
    def swap_float_mode(self, mode: Any) -> Value:
        old = Value(instruction("llvm.aarch64.get.fpcr", I64), "int64")
        instruction("llvm.aarch64.set.fpcr", ir.VoidType(), as_value(0 if mode is None else mode, "int64").ir)
        return old
