"""The instruction set that every CPU has. A family of CPUs subclasses it, and replaces what it does better."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .arithmetic import clamp, fma, splat, where
from .dtypes import is_float, is_signed
from .targets import ARCHITECTURE, PROCESS_TRIPLE, Target, builder
from .values import Value, constant


def halves(words: Value) -> tuple[Value, Value]:
    """The two bfloat16 numbers in each 32-bit lane, as float32."""
    words = words.view("int32")
    return (words << 16).view("float32"), (words & -0x10000).view("float32")


class Portable:
    """`special.py` describes the operations."""

    cpu = "generic"  # LLVM's name
    hints: tuple[str, ...] = ()  # LLVM features that only steer its choice of instructions
    products = r"fml[as]|fmadd|fmul|[su]dot"  # a pattern for the mnemonics that do a kernel's arithmetic
    # Whether each takes one instruction.
    rounds = truncates = converts_float16 = computes_float16 = masks_stores = False

    def __init__(self, features: frozenset[str], triple: str) -> None:
        self.features = features
        self.code_model: dict[str, Any] = {"jit": True}

    def masks_loads(self, dtype: str) -> bool:
        return False

    def broadcast(self, scalar: Value, dtype: str, lanes: int) -> Value:
        return splat(scalar, dtype, lanes)

    def dot_floats(self, sums: Value, a: Value, b: Value) -> Value:
        return fma(a, b, sums)

    def dot_bfloat16(self, sums: Value, a: Value, b: Value) -> Value:
        (a_even, a_odd), (b_even, b_odd) = halves(a), halves(b)
        return fma(a_even, b_even, fma(a_odd, b_odd, sums))  # in the order of x86's instruction

    def dot_words(self, sums: Value, a: Value, b: Value) -> Value:
        products = a.view("int16").to("int32") * b.view("int16").to("int32")
        return sums + (products[0::2] + products[1::2])

    def dot_bytes(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        u, s = unsigned.view("uint16"), signed.view("int16")
        return self.dot_words(self.dot_words(sums, u & 0xFF, (s << 8) >> 8), u >> 8, s >> 8)

    def dot_alike_bytes(self, sums: Value, a: Value, b: Value, dtype: str) -> Value:
        x, y = (side.view("int16" if is_signed(dtype) else "uint16") for side in (a, b))
        return self.dot_words(self.dot_words(sums, (x << 8) >> 8, (y << 8) >> 8), x >> 8, y >> 8)

    def dot_byte_blocks(self, sums: Value, a: Value, b: Value, dtype: str) -> Value:
        for half in (0, 1):
            rows = a.view("int32")[[lane & -2 | half for lane in range(sums.lanes)]]
            columns = b.view("int32")[[lane & -4 | (lane & 1) << 1 | half for lane in range(sums.lanes)]]
            sums = self.dot_alike_bytes(sums, rows, columns, dtype)
        return sums

    def dot_small_bytes(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        u, s = unsigned.view("uint16"), signed.view("int16")
        return sums + (u & 0xFF).view("int16") * ((s << 8) >> 8) + (u >> 8).view("int16") * (s >> 8)

    def pinned(self, value: Value) -> Value:
        return value

    def byte_of(self, words: Value, place: Any) -> Value:
        return ((words.view("uint32") >> 8 * place) & 0xFF).view("int32")

    def lookup(self, table: Sequence[float], dtype: str, index: Value) -> Value:
        choices = [constant(entry if is_float(dtype) else int(entry), dtype, index.lanes) for entry in table]
        for bit in (1, 2, 4, 8):
            choices = [where(index & bit != 0, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def truncated(self, value: Value) -> Value:
        return where(abs(value) < 2.0**31, value, -(2.0**31)).to("int32")

    def saturated_bytes(self, value: Value, dtype: str) -> Value:
        return clamp(value, *((-128, 127) if is_signed(dtype) else (0, 255))).to(dtype)

    def fence(self) -> None:
        builder().fence("seq_cst")

    def pause(self) -> None:
        """Nothing portable says that a loop only waits."""

    def swap_float_mode(self, mode: Any) -> Value:
        return constant(0, "int64")


def generic_tier(instruction_set: type[Portable], architecture: str = ARCHITECTURE) -> Target:
    """What every CPU of a family has. Another family's code can be generated and read here, as for Linux."""
    triple = PROCESS_TRIPLE if architecture == ARCHITECTURE else f"{architecture}-unknown-linux-gnu"
    return Target("generic", instruction_set, frozenset(), vector_bytes=16, registers=16, triple=triple)
