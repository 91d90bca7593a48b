"""What in the reported iteration is unlike the other iterations."""

from typing import NamedTuple

import numpy as np

from .iterations import numbered
from .model import Call, Log

_NEIGHBOURS = 32  # iterations on each side that say what is usual
_CALL_TIMES = 3  # a busy machine slows a call by less
_ITERATION_TIMES = 1.5
_LEAST_SHARE = 0.05  # of the iteration: a stall that costs less changes no conclusion
_SHOWN = 3


class Stall(NamedTuple):
    call: Call
    line: int
    ms: float
    usual_ms: float


def _usual(values: np.ndarray) -> float:
    """The lower median, so that of two other iterations a cold one does not count."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def find_stalls(log: Log, bounds: list[int], chosen: int) -> list[Stall]:
    """The calls of iteration `chosen` that took far longer than the slowest such call of another does. Worst first."""
    ids, ms = np.asarray(log.ids), np.asarray(log.ms)
    kinds = numbered((call.op, call.shape, call.dtype, call.phase) for call in log.calls)
    records = np.arange(bounds[chosen - 1], bounds[chosen])
    records = records[np.array([call.phase == "execute" for call in log.calls])[ids[records]]]
    nearby = range(max(chosen - _NEIGHBOURS, 1), min(chosen + _NEIGHBOURS + 1, len(bounds)))
    others = [slice(bounds[i - 1], bounds[i]) for i in nearby if i != chosen]
    least, stalls = _LEAST_SHARE * ms[records].sum(), []
    for record in records[ms[records] > least].tolist():
        alike = [ms[other][kinds[ids[other]] == kinds[ids[record]]] for other in others]
        if alike := [times for times in alike if len(times)]:
            slowest = _usual(np.array([times.max() for times in alike]))
            if ms[record] > max(_CALL_TIMES * slowest, slowest + least):
                usual = _usual(np.concatenate(alike))
                stalls.append(Stall(log.calls[ids[record]], log.lines[record], float(ms[record]), usual))
    return sorted(stalls, key=lambda stall: stall.usual_ms - stall.ms)


def describe(stalls: list[Stall], iteration_ms: list[float], chosen: int, place: str) -> list[str]:
    """Notes for a report. `place` is what the log numbers: "line" or "event"."""
    others = np.delete(iteration_ms, chosen - 1)
    if not len(others):
        return []
    own, usual = iteration_ms[chosen - 1], _usual(others)
    if not stalls and own <= _ITERATION_TIMES * usual:
        return []
    typical = max(i for i, ms in enumerate(iteration_ms, 1) if ms == usual and i != chosen)
    notes = [
        f"Iteration {chosen:,} is unlike the other iterations: it took {own:,.3f} ms, and their median is "
        f"{usual:,.3f} ms (see --iteration {typical})."
    ]
    notes += [
        f"  Stalled: {call.op} {call.shape} at {place} {line:,} took {ms:,.3f} ms, and usually takes {usual:,.3f} ms."
        for call, line, ms, usual in stalls[:_SHOWN]
    ]
    return notes + [f"  ... and {len(stalls) - _SHOWN} more"] * (len(stalls) > _SHOWN)
