"""The GFLOPS against which a call's efficiency is given."""

from .model import Call, short_type
from .report import Peak


def given_peak(peaks: dict[str, float]) -> Peak:
    """From `--peak-gflops`: by the type of a call's input, else the entry under ""."""
    by_type = {short_type(name).replace("u8", "s8"): value for name, value in peaks.items()}

    def peak(call: Call) -> float | None:
        return by_type.get(call.types[0].replace("u8", "s8") if call.types else "", by_type.get(""))

    return peak


def measured_peak(call: Call) -> float | None:
    return None
