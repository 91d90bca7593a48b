"""Options, and what this machine can run."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from .dispatch.machine import isa, settings


def options(**changes: Any) -> AbstractContextManager[None]:
    """Apply `changes` inside a `with` block, for this thread or task only. None stands for an option's default.

    - `isa`: one of `available_isas()`. By default the last.
    - `threads`: the most that a call uses. By default the usable cores.
    - `split_threshold`: threads part the columns of products with at least this many, and the rows of others. By
      default they go by cost.
    - `precision`: the default of that keyword.
    - `batch_invariant`: a row's bits do not depend on the other rows or their number. Off by default.
    - `native_f16`: allow FP16 arithmetic where the CPU has it. On by default.
    - `weight_cache_bytes`: the limit of `weight_cache`. By default a quarter of memory.
    - `verbose`: print a line for each call on stderr.
    """
    return settings.scoped(changes)


def set_options(**changes: Any) -> None:
    """Apply `changes`, as in `options`, to the whole process. If one is refused, none changes."""
    settings.set_for_process(changes)


def get_options() -> dict[str, Any]:
    """A dict of the options in force here."""
    now = settings.current()
    return vars(now) | {"isa": now.isa.name}


def available_isas() -> list[str]:
    """The ISA tiers that this CPU can run, least preferred first."""
    return list(isa.available())


def can_use_f16_fma_kernel() -> bool:
    """Whether float16 kernels use FP16 arithmetic: the ISA in force is `avx512_fp16`, and `native_f16` is on."""
    return settings.current().f16_fma
