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
        return self.has("avxvnni") or self.has("avx512vnni")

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
        Target("avx2", _AVX2, 32, 16),
        Target("avx2_vnni", _AVX2 | {"avxvnni"}, 32, 16),
        Target("avx512", _AVX512, 64, 32),
        Target("avx512_vnni", _AVX512 | {"avx512vnni"}, 64, 32),
        Target("avx512_bf16", _AVX512 | {"avx512vnni", "avx512bf16"}, 64, 32),
        Target("avx512_fp16", _AVX512 | {"avx512vnni", "avx512bf16", "avx512fp16"}, 64, 32),
    )
}
