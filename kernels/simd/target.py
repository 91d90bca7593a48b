"""The ISA tiers: what each offers a kernel, and what LLVM may use to compile it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import llvmlite.binding as llvm

from .dtypes import itemsize


@dataclass(frozen=True)
class Target:
    """A set of CPU features. Generators shape their tiles by it, and the vocabulary picks instructions by it."""

    name: str
    features: frozenset[str] = field(repr=False)
    vector_bytes: int = field(repr=False)
    registers: int = field(repr=False)
    # The CPUs, by LLVM's names, whose best tier it is. NUMBA_CPU_NAME may give one with no list of features.
    cpus: tuple[str, ...] = field(default=(), repr=False, compare=False)
    host: Target | None = None  # set when emulated: the tier whose instructions stand in
    triple: str = field(default=llvm.get_process_triple(), repr=False)

    def lanes(self, dtype: str = "float32") -> int:
        return self.vector_bytes // itemsize(dtype)

    def has(self, feature: str) -> bool:
        """Whether kernels are built around this feature, be it real or emulated."""
        return feature in self.features

    def emits(self, feature: str) -> bool:
        """Whether the feature's own instructions may appear in the code."""
        return feature in self.features and feature in self.machine.features

    @property
    def machine(self) -> Target:
        """The tier that the CPU must have."""
        return self.host or self

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vnni(self) -> bool:
        """Whether a dot step multiplies four pairs of bytes."""
        return self.has("avxvnni") or self.has("avx512vnni")

    @property
    def bfloat16_dot(self) -> bool:
        """Whether a dot step multiplies two pairs of bfloat16."""
        return self.has("avx512bf16")

    @property
    def float16_fma(self) -> bool:
        return self.has("avx512fp16")

    @property
    def float_lookup(self) -> bool:
        """Whether one instruction turns four-bit codes into floats."""
        return self.has("avx512f")

    def emulated_on(self, host: Target) -> Target:
        """This tier's tiles and algorithms in the host's instructions, to test them on a CPU that lacks the tier."""
        return replace(self, host=host)


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

# Least preferred first. The names of features are LLVM's.
TIERS = {
    tier.name: tier
    for tier in (
        Target("generic", frozenset(), 16, 16),
        Target("avx2", _AVX2, 32, 16, ("haswell", "broadwell", "skylake", "znver1", "znver2", "znver3", "x86-64-v3")),
        Target("avx2_vnni", _AVX2 | {"avxvnni"}, 32, 16, ("alderlake",)),
        Target("avx512", _AVX512, 64, 32, ("skylake-avx512", "x86-64-v4")),
        Target("avx512_vnni", _AVX512 | {"avx512vnni"}, 64, 32, ("cascadelake", "icelake-server")),
        Target("avx512_bf16", _AVX512 | {"avx512vnni", "avx512bf16"}, 64, 32, ("cooperlake", "znver4", "znver5")),
        Target("avx512_fp16", _AVX512 | {"avx512vnni", "avx512bf16", "avx512fp16"}, 64, 32, ("sapphirerapids",)),
    )
}
