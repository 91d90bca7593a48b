"""`explain` and `cpu_info`: what a call would run, and on what."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from .._graph.compiled import Compiled
from .._graph.nodes import Node
from ..dispatch.machine import isa, settings, system
from ..dispatch.program.plans import Plan
from ..dispatch.runtime import code_cache, tracing
from ..kernels import lang
from ..kernels.formulas.expression import Formula
from ..kernels.lang import Variant
from ..kernels.post_ops import Step
from ..kernels.simd import TIERS, Target
from ..kernels.simd.lazy import lazy
from .notebook import cards


def _leads_to(lines: list[str], labels: dict[str, int], start: int, end: int) -> bool:
    """Without leaving these lines. A jump back from a rare case, which lies after the rest, closes no loop."""
    reached = {start}
    for i in range(start, end):
        if i in reached:
            words = lines[i].split() or [""]
            reached |= {labels.get(words[-1], i), i if words[0] in ("jmp", "b", "ret", "retq") else i + 1}
    return end in reached


def inner_loop(listing: str, products: str) -> str:
    """The innermost loop with the most mnemonics that match this pattern."""
    lines = listing.splitlines()
    labels = {line.rstrip(":"): i for i, line in enumerate(lines) if line.endswith(":")}
    jumps = ((labels.get(line.split()[-1], i), i) for i, line in enumerate(lines) if line.strip())
    loops = [(start, end) for start, end in jumps if start < end and _leads_to(lines, labels, start, end)]
    innermost = [(s, e) for s, e in loops if not any(s <= a and b <= e and (a, b) != (s, e) for a, b in loops)]
    bodies = ("\n".join(lines[start : end + 1]) for start, end in innermost)
    return max(bodies, key=lambda body: len(re.findall(rf"\b({products})", body)), default="")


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

    def _kernels(self) -> list[tuple[Variant, Target]]:
        return [(kernel, self._plan.target) for kernel in self._plan.kernels()]

    @lazy
    def _listings(self) -> list[str]:
        return [code_cache.compiling(partial(lang.assembly, *kernel)) for kernel in self._kernels()]

    @property
    def asm(self) -> str:
        return "\n".join(self._listings)

    @lazy
    def llvm_ir(self) -> str:
        return "\n".join(code_cache.compiling(partial(lang.llvm_ir, *kernel)) for kernel in self._kernels())

    @property
    def inner_loop(self) -> str:
        """The assembly of the main kernel's innermost loop that does the most vector work."""
        return inner_loop(self._listings[0] if self._listings else "", self._plan.target.native.products)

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


class ProgramExplanation(Explanation):
    """What a `jit` function would run: `steps` explains each, in order. The other fields are the costliest step's."""

    def __init__(self, compiled: Compiled) -> None:
        program = compiled.program
        self.steps = [Explanation(step.plan) for step in program.steps]
        plans = [step.plan for step in program.steps] or [Plan(settings.current(), (), None)]
        super().__init__(max(plans, key=lambda plan: plan.flops))
        self.op, self.threads, self.workspace_bytes = "jit", program.threads, program.workspace_bytes
        self._compiled = compiled

    def _kernels(self) -> list[tuple[Variant, Target]]:
        return list(dict.fromkeys([*super()._kernels(), *(pair for step in self.steps for pair in step._kernels())]))

    def _fields(self) -> dict[str, Any]:
        compiled, amount = self._compiled, cards.amount
        constants = {view.buffer: None for node in compiled.nodes for view in node.reads if view.buffer.constant}
        return {
            **{str(n): _step(node) for n, node in enumerate(compiled.nodes, 1)},
            "isa": self.isa,
            "threads": self.threads,
            "memory": f"{amount(self.workspace_bytes)} of workspace for {amount(compiled.program.unshared_bytes)} of"
            f" temporaries; {amount(sum(buffer.nbytes for buffer in constants))} of constants",
        }

    def _repr_html_(self) -> str:
        return cards.card(self.op, self._fields(), {"inner loop": self.inner_loop.expandtabs()})


def _step(node: Node) -> str:
    """Such as `matmul + add + relu -> float32[8, 64]`."""
    parts = (item for part in node.static for item in (part if type(part) is tuple else [part]))
    fused = [str(part) for part in parts if isinstance(part, Formula | Step)]
    results = ", ".join(f"{view.dtype}{list(view.shape)}" for view in node.writes)
    return f"{' + '.join([node.operator.name, *fused])} -> {results}"


class _Planned(BaseException):
    """Stops the operator between planning and running."""


def _stop(plan: Plan | Compiled) -> None:
    raise _Planned(plan)


def explain(op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Explanation:
    """What `op(*arguments, **keywords)` would run, for an operator, a kernel's launch or a `jit` function.

    The call is checked and compiled, but writes nothing. The result has `op`, `isa`, the kernel's `name`, `tile`,
    `tasks`, `threads`, `why` and `workspace_bytes`, and the code as `asm`, `inner_loop` and `llvm_ir`. For a `jit`
    function, `steps` has the same for each step.
    """
    if not callable(op):
        raise TypeError(f"op must be a zenjit operator, such as zenjit.linear; got {op!r}")
    tracing.pending.explaining = _stop
    try:
        with tracing.listening(lambda record: None):
            op(*arguments, **keywords)
    except _Planned as planned:
        (found,) = planned.args
        return ProgramExplanation(found) if isinstance(found, Compiled) else Explanation(found)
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
    """This CPU, and what the options in force make of it.

    The result has `name`, `microarchitecture`, `cores`, `caches`, `features`, `available_isas`, `isa`, `threads` and
    `f16_fma`, as attributes or as keys.
    """
    now, known = settings.current(), frozenset().union(*(tier.features for tier in TIERS.values()))
    return CpuInfo(
        system.cpu_name(),
        isa.microarchitecture(),
        system.usable_cores(),
        {f"L{level}": size for level, size in sorted(system.cache_bytes().items())},
        sorted(isa.cpu_features() & known),
        list(isa.available()),
        now.isa.name,
        now.threads,
        now.f16_fma,
    )
