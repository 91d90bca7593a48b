"""What code is being generated for: an ISA tier, and the place in the LLVM IR where instructions go."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from .dtypes import itemsize
from .lazy import lazy

PROCESS_TRIPLE: str = llvm.get_process_triple()
ARCHITECTURE = PROCESS_TRIPLE.partition("-")[0].replace("arm64", "aarch64")


@dataclass(frozen=True, repr=False)
class Target:
    """An ISA tier. Kernels and planners go by its capabilities; only its instruction set reads its features."""

    name: str
    instruction_set: type  # a subclass of `generic.Portable`
    features: frozenset[str]  # by LLVM's names
    vector_bytes: int
    registers: int
    # The CPUs, by LLVM's names, whose best tier it is. NUMBA_CPU_NAME may give one with no list of features.
    cpus: tuple[str, ...] = field(default=(), compare=False)
    byte_dot: bool = False  # a dot step multiplies four pairs of bytes
    alike_bytes: bool = False  # that step wants both signed or both unsigned, and not one of each
    byte_blocks: bool = False  # a step multiplies two rows by two columns, of eight bytes each
    word_dot: bool = True  # the step on int16 is faster than an FMA
    bfloat16_dot: bool = False  # a dot step multiplies two pairs of bfloat16
    float16_fma: bool = False
    float_lookup: bool = False  # one instruction turns four-bit codes into floats
    host: Target | None = None  # set when emulated: the tier whose instructions stand in
    triple: str = PROCESS_TRIPLE

    def __repr__(self) -> str:
        return f"Target({self.name!r}, host={self.host})"

    def lanes(self, dtype: str = "float32") -> int:
        return self.vector_bytes // itemsize(dtype)

    @property
    def machine(self) -> Target:
        """The tier that the CPU must have."""
        return self.host or self

    @lazy
    def native(self) -> Any:
        """The instructions that may appear in the code."""
        return self.machine.instruction_set(self.features & self.machine.features, self.triple)

    def extended(self, name: str, features: str, cpus: str, **more: Any) -> Target:
        """The tier that has these features too."""
        return replace(
            self, name=name, features=self.features | set(features.split()), cpus=tuple(cpus.split()), **more
        )

    def emulated_on(self, host: Target) -> Target:
        """This tier's tiles and algorithms in the host's instructions, to test them on a CPU that lacks the tier."""
        return replace(self, host=host, triple=host.triple)


class _Emitting(threading.local):
    builder: Any = None
    target: Any = None


_now = _Emitting()
default: Any = None  # the tier of users' own @njit functions


def builder() -> Any:
    if _now.builder is None:
        raise TypeError(
            "simd functions work only in compiled code: inside @numba.njit or @post.custom, or a @zj.kernel"
        )
    return _now.builder


def target() -> Target:
    """The tier that code is being generated for."""
    return _now.target or default


def in_users_code() -> bool:
    return _now.target is None


def lanes(dtype: str = "float32") -> int:
    """The elements in one of its registers."""
    return target().lanes(dtype)


@contextmanager
def emitting(into: Any, tier: Target | None = None) -> Iterator[None]:
    before = _now.builder, _now.target
    _now.builder, _now.target = into, tier or _now.target
    try:
        yield
    finally:
        _now.builder, _now.target = before


def instruction(name: str, result: ir.Type, *arguments: Any) -> Any:
    """Call an LLVM intrinsic."""
    module = builder().module
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return builder().call(function, arguments)


def suffix(kind: ir.Type) -> str:
    """How an overloaded intrinsic's name spells a type."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
