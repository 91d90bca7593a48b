"""`explain` and `cpu_info`: what a call would run, and on what."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

from ..dispatch.machine import isa, settings
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import code_cache, tracing
from ..kernels import lang
from ..kernels.simd import TIERS
from .notebook import cards


class Explanation:
    """What a call would run. `asm` and `llvm_ir` hold all its kernels, the one with the inner loop first."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.op: str = plan.op
        self.isa: str = plan.target.name
        self.name: str = plan.name
        self.tile: tuple[int, ...] = plan.tile
        self.tasks: int = plan.tasks
        self.threads: int = plan.threads
        self.why: str = plan.why
        self.workspace_bytes: int = plan.workspace_bytes

    @cached_property
    def _listings(self) -> list[str]:
        return [
            code_cache.compiling(partial(lang.assembly, kernel, self._plan.target)) for kernel in self._plan.kernels()
        ]

    @property
    def asm(self) -> str:
        return "\n".join(self._listings)

    @cached_property
    def llvm_ir(self) -> str:
        return "\n".join(
            code_cache.compiling(partial(lang.llvm_ir, kernel, self._plan.target)) for kernel in self._plan.kernels()
        )

    @property
    def inner_loop(self) -> str:
        """The assembly of the main kernel's innermost loop that does the most vector work."""
        lines = self._listings[0].splitlines() if self._listings else []
        labels = {line.rstrip(":"): i for i, line in enumerate(lines) if line.endswith(":")}
        jumps = ((labels.get(line.split()[-1], i), i) for i, line in enumerate(lines) if line.strip())
        loops = [(start, end) for start, end in jumps if start < end]
        innermost = [(s, e) for s, e in loops if not any(s <= a and b <= e and (a, b) != (s, e) for a, b in loops)]
        bodies = ("\n".join(lines[start : end + 1]) for start, end in innermost)
        return max(
            bodies, key=lambda body: len(re.findall(rf"\b({self._plan.target.native.products})", body)), default=""
        )

    def _fields(self) -> dict[str, Any]:
        tile = {"tile": " x ".join(map(str, self.tile))} if self.tile else {}
        return {
            "isa": self.isa,
            "kernel": self.name,
            **tile,
            "tasks": self.tasks,
            "threads": self.threads,
            "why": self.why,
        }

    def __repr__(self) -> str:
        return "\n".join([self.op, *(f"  {name:8}{value}" for name, value in self._fields().items())])

    def _repr_html_(self) -> str:
        return cards.card(self.op, self._fields(), {"inner loop": self.inner_loop.expandtabs()}, "inner loop")


class _Planned(BaseException):
    """Stops the operator between planning and running."""


def _stop(plan: Plan) -> None:
    raise _Planned(plan)


def explain(op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Explanation:
    """What `op(*arguments, **keywords)` would run. The call is checked and compiled, but writes nothing."""
    if not callable(op):
        raise TypeError(f"op must be a zenjit operator, such as zenjit.linear; got {op!r}")
    tracing.pending.explaining = _stop
    try:
        with tracing.listening(lambda record: None):
            op(*arguments, **keywords)
    except _Planned as planned:
        return Explanation(planned.args[0])
    finally:
        tracing.pending.explaining = None
    raise ValueError(f"op is {getattr(op, '__name__', op)!r}, which runs no zenjit kernel for these arguments")


@dataclass(frozen=True, repr=False)
class CpuInfo(Mapping[str, Any]):
    """This CPU, and what the options in force make of it. Fields read as attributes or as keys."""

    name: str
    microarchitecture: str
    cores: int
    caches: dict[str, int]
    features: list[str]
    available_isas: list[str]
    isa: str
    threads: int
    f16_fma: bool

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(fields(self))

    def _fields(self) -> dict[str, Any]:
        return {
            "CPU": f"{self.name} ({self.microarchitecture})",
            "usable cores": self.cores,
            "caches": ", ".join(f"{level} {size >> 10} KiB" for level, size in self.caches.items()),
            "features": " ".join(self.features) or "none that zenjit uses",
            "available ISAs": ", ".join(self.available_isas),
            "ISA in use": self.isa,
            "threads": self.threads,
            "FP16 arithmetic": "yes" if self.f16_fma else "no",
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name:17}{value}" for name, value in self._fields().items())

    def _repr_html_(self) -> str:
        return cards.card("cpu_info", self._fields())


def cpu_info() -> CpuInfo:
    """The CPU's name, cores, caches and features, with the ISA tiers and threads that zenjit uses on it."""
    now, known = settings.current(), frozenset().union(*(tier.features for tier in TIERS.values()))
    return CpuInfo(
        isa.cpu_name(),
        isa.microarchitecture(),
        isa.usable_cores(),
        {f"L{level}": size for level, size in sorted(isa.cache_bytes().items())},
        sorted(isa.cpu_features() & known),
        list(isa.available()),
        now.isa.name,
        now.threads,
        now.f16_fma,
    )
