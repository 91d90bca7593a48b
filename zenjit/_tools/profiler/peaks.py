"""The GFLOPS against which a call's efficiency is given."""

import os
from functools import cache

from ...dispatch.machine import isa, settings
from ...dispatch.planners import limits
from .model import Call, short_type
from .report import Peak


def given_peak(peaks: dict[str, float]) -> Peak:
    """From `--peak-gflops`: by the type of a call's input, else the entry under ""."""
    by_type = {short_type(name).replace("u8", "s8"): value for name, value in peaks.items()}

    def peak(call: Call) -> float | None:
        return by_type.get(call.types[0].replace("u8", "s8") if call.types else "", by_type.get(""))

    return peak


def measured_peak() -> Peak:
    """For zenjit's calls: this machine's, with a call's ISA and threads. None where it lacks those."""

    @cache
    def measure(dtype: str, tier: str, threads: int) -> float | None:
        if tier not in isa.available() or not 0 < threads <= (os.cpu_count() or 1):
            return None
        with settings.scoped({"isa": tier, "threads": threads}):
            return limits.peak_gflops(dtype)

    return lambda call: measure(call.arithmetic, call.isa, call.threads)
