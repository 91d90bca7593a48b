"""x86: its tiers, and the instructions that LLVM would not pick by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .arithmetic import where
from .control import local
from .dtypes import is_signed, itemsize, llvm_type
from .generic import Portable, generic_tier
from .lanewise import join, split
from .targets import builder, instruction
from .values import I32, Value, constant


class _BFloat(ir.Type):
    """llvmlite lacks LLVM's bfloat."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class X86(Portable):
    cpu = "x86-64"
    hints = ("fast-dpwssd",)  # or an unrolled chain of `vpdpwssd` becomes twice as many instructions
    products = r"v?fm|v?pmadd|vp?dp|v?mulp|v?addp"

    def __init__(self, features: frozenset[str], triple: str) -> None:
        super().__init__(features, triple)
        self.avx2, self.avx512 = "avx2" in features, "avx512f" in features
        self.vnni, self.bits = bool(features & {"avxvnni", "avx512vnni"}), 512 if self.avx512 else 256
        self.rounds = self.truncates = self.avx2
        self.converts_float16, self.computes_float16 = "f16c" in features, "avx512fp16" in features
        self.masks_stores = self.avx512  # AVX2's masked store takes some forty micro-ops on AMD
        if "linux" in triple:  # the small model reaches constants without spending a register, and is known to load
            self.code_model = {"reloc": "pic", "codemodel": "small"}

    def masks_loads(self, dtype: str) -> bool:
        return self.avx512 or (self.avx2 and itemsize(dtype) >= 4)

    def _by_register(self, emit: Callable[..., Value], *operands: Value) -> Value:
        """Apply a one-register instruction along vectors that take several."""
        parts = (split(v.view("int32"), self.bits // 32) for v in operands)
        return join([emit(*registers) for registers in zip(*parts, strict=True)])

    def _intrinsic(self, name: str, result: str, kinds: tuple[str, ...], *operands: Value) -> Value:
        def emit(*parts: Value) -> Value:
            shape = parts[0].view(result)
            arguments = [part.view(kind).ir for part, kind in zip(parts, kinds, strict=True)]
            return shape.like(instruction(f"llvm.x86.{name}", llvm_type(result, shape.lanes), *arguments))

        return self._by_register(emit, *operands)

    def _added(self, sums: Value, products: Value) -> Value:
        if not self.avx512:  # Zen spreads two multiplies and then two adds over its pipes 4% better than in turns
            products = self.pinned(products)
        return self._by_register(lambda a, b: self.pinned(a.view(sums.dtype) + b.view(sums.dtype)), sums, products)

    def _shuffled_bytes(self, table: Value, picks: Value) -> Value:
        """Within each 16 bytes; a negative pick gives 0."""
        name = "avx512.pshuf.b.512" if self.avx512 else "avx2.pshuf.b"
        return self._intrinsic(name, "int8", ("int8", "int8"), table, picks)

    def dot_bfloat16(self, sums: Value, a: Value, b: Value) -> Value:
        if "avx512bf16" not in self.features:
            return super().dot_bfloat16(sums, a, b)

        def emit(part: Value, *pairs: Value) -> Value:
            part = part.view("float32")
            pair_vectors = [builder().bitcast(pair.ir, ir.VectorType(_BFloat(), 32)) for pair in pairs]
            return part.like(instruction("llvm.x86.avx512bf16.dpbf16ps.512", part.ir.type, part.ir, *pair_vectors))

        return self._by_register(emit, sums, a, b)

    def dot_words(self, sums: Value, a: Value, b: Value) -> Value:
        if self.vnni:
            name = f"avx512.vpdpwssd.{self.bits}"  # pinned, or LLVM starts many steps' loads at once and spills
            return self.pinned(self._intrinsic(name, "int32", ("int32", "int16", "int16"), sums, a, b))
        if not self.avx2:
            return super().dot_words(sums, a, b)
        name = "avx512.pmaddw.d.512" if self.avx512 else "avx2.pmadd.wd"
        return self._added(sums, self._intrinsic(name, "int32", ("int16", "int16"), a, b))

    def dot_bytes(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        if not self.vnni:
            return super().dot_bytes(sums, unsigned, signed)
        name = f"avx512.vpdpbusd.{self.bits}"
        return self._intrinsic(name, "int32", ("int32", "uint8", "int8"), sums, unsigned, signed)

    def dot_small_bytes(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        if not self.avx2:
            return super().dot_small_bytes(sums, unsigned, signed)
        name = "avx512.pmaddubs.w.512" if self.avx512 else "avx2.pmadd.ub.sw"
        return self._added(sums, self._intrinsic(name, "int16", ("uint8", "int8"), unsigned, signed))

    def pinned(self, value: Value) -> Value:
        def emit(part: Value) -> Value:
            kind = ir.FunctionType(part.ir.type, [part.ir.type])
            return part.like(builder().asm(kind, "", "=v,0", [part.ir], side_effect=True))

        return self._by_register(emit, value).view(value.dtype) if self.avx2 else value

    def byte_of(self, words: Value, place: Any) -> Value:
        plain = super().byte_of(words, place)
        if not self.avx2:
            return plain
        # The outer bytes need only a mask or a shift. The inner ones would need both, so they take a shuffle.
        picks = constant([4 * (lane % 4) - 256 for lane in range(words.lanes)], "int32") + place
        return where((place == 0) | (place == 3), plain, self._shuffled_bytes(words, picks).view("int32"))

    def lookup(self, table: Sequence[float], dtype: str, index: Value) -> Value:
        whole_registers = index.lanes * itemsize(dtype) * 8 % self.bits == 0
        entries = list(table) * (index.lanes // 16)
        if itemsize(dtype) == 1 and self.avx2 and whole_registers:
            return self._shuffled_bytes(constant(entries, dtype), index).view(dtype)
        if dtype == "float32" and self.avx512 and whole_registers:
            return self._intrinsic("avx512.permvar.sf.512", dtype, (dtype, "int32"), constant(entries, dtype), index)
        if dtype == "float32" and self.avx2 and whole_registers:
            halves = (constant(list(table[i : i + 8]) * (index.lanes // 8), dtype) for i in (0, 8))
            low, high = (self._intrinsic("avx2.permps", dtype, (dtype, "int32"), half, index) for half in halves)
            return where(index.view("int32") << 28 < 0, high, low)
        return super().lookup(table, dtype, index)

    def truncated(self, value: Value) -> Value:
        if not self.avx2:
            return super().truncated(value)
        lanes = 16 if self.avx512 and value.lanes >= 16 else 8
        name, extra = "llvm.x86.avx.cvtt.ps2dq.256", []
        if lanes == 16:  # no lane masked, and the current exception mode
            name = "llvm.x86.avx512.mask.cvttps2dq.512"
            extra = [constant(0, "int32", 16).ir, ir.IntType(16)(-1), I32(4)]
        words = (instruction(name, llvm_type("int32", lanes), part.ir, *extra) for part in split(value, lanes))
        return join([Value(word, "int32", lanes) for word in words])

    def saturated_bytes(self, value: Value, dtype: str) -> Value:
        if self.avx512 or not self.avx2 or value.lanes != 32:
            return super().saturated_bytes(value, dtype)
        # AVX2 packs within each half of a register. LLVM would put the lanes in order three times; once is enough.
        a, b, c, d = (part.ir for part in split(value, 8))
        words = [instruction("llvm.x86.avx2.packssdw", llvm_type("int16", 16), *pair) for pair in ((a, b), (c, d))]
        name = "llvm.x86.avx2.packsswb" if is_signed(dtype) else "llvm.x86.avx2.packuswb"
        packed = Value(instruction(name, llvm_type(dtype, 32), *words), dtype, 32)
        return packed.view("int32")[[0, 4, 1, 5, 2, 6, 3, 7]].view(dtype)

    def fence(self) -> None:
        instruction("llvm.x86.sse.sfence", ir.VoidType())

    def pause(self) -> None:
        instruction("llvm.x86.sse2.pause", ir.VoidType())

    def swap_float_mode(self, mode: Any) -> Value:
        word = local("int32", 1)
        instruction("llvm.x86.sse.stmxcsr", ir.VoidType(), word.ir)
        old = word[0]
        word[0] = 0x1F80 if mode is None else mode
        instruction("llvm.x86.sse.ldmxcsr", ir.VoidType(), word.ir)
        return old.to("int64")


BASELINE = generic_tier(X86, "x86_64")
_AVX2 = BASELINE.extended(
    "avx2", "avx avx2 fma f16c", "haswell broadwell skylake znver1 znver2 znver3 x86-64-v3", vector_bytes=32
)
_AVX2_VNNI = _AVX2.extended("avx2_vnni", "avxvnni", "alderlake", byte_dot=True)
_AVX512 = _AVX2.extended(
    "avx512",
    "avx512f avx512bw avx512dq avx512vl",
    "skylake-avx512 x86-64-v4",
    vector_bytes=64,
    registers=32,
    float_lookup=True,
)
_AVX512_VNNI = _AVX512.extended("avx512_vnni", "avx512vnni", "cascadelake icelake-server", byte_dot=True)
_AVX512_BF16 = _AVX512_VNNI.extended("avx512_bf16", "avx512bf16", "cooperlake znver4 znver5", bfloat16_dot=True)
_AVX512_FP16 = _AVX512_BF16.extended("avx512_fp16", "avx512fp16", "sapphirerapids", float16_fma=True)
TIERS = (_AVX2, _AVX2_VNNI, _AVX512, _AVX512_VNNI, _AVX512_BF16, _AVX512_FP16)
