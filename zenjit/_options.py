"""Options, and what this machine can run."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from .dispatch.machine import isa, settings


def options(**changes: Any) -> AbstractContextManager[None]:
    """Change options inside a `with` block, for this thread or task only. None stands for an option's default.

    The options are `isa`, `threads`, `split_threshold`, `precision`, `batch_invariant`, `native_f16`,
    `weight_cache_bytes` and `verbose`.
    """
    return settings.scoped(changes)


def set_options(**changes: Any) -> None:
    """Change options for the whole process. If one is refused, none changes."""
    settings.set_for_process(changes)


def get_options() -> dict[str, Any]:
    """The options in force here."""
    now = settings.current()
    return vars(now) | {"isa": now.isa.name}


def available_isas() -> list[str]:
    """The ISA tiers that this CPU can run, least preferred first."""
    return list(isa.available())


def can_use_f16_fma_kernel() -> bool:
    """Whether float16 kernels use FP16 arithmetic: the ISA in force is `avx512_fp16`, and `native_f16` is on."""
    return settings.current().f16_fma
