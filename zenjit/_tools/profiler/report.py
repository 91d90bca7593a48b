"""The sums for one iteration of a log."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .iterations import Iterations, find_iterations, numbered
from .model import Call, Log, ProfileError
from .read_torch import TRACE
from .stalls import Stall, describe, find_stalls

Peak = Callable[[Call], float | None]  # the GFLOPS that the machine could reach on a call


@dataclass(slots=True)
class Row:
    """The calls of one operator, or of one operator at one shape and type. What is unknown is None."""

    op: str
    shape: str
    dtype: str
    calls: float
    total_ms: float
    members: list[tuple[Call, float]]  # each distinct call, and how often it was made
    median_ms: float | None = None
    std_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    gflops: float | None = None
    efficiency: float | None = None
    impact: float | None = None
    replay_ms: float | None = None  # the same calls on zenjit

    @property
    def mean_ms(self) -> float | None:
        return self.total_ms / self.calls if self.calls else None

    @property
    def replay_speedup(self) -> float | None:
        return ratio(self.total_ms, self.replay_ms)

    @property
    def kernel(self) -> str:
        return " ".join(dict.fromkeys(call.kernel for call, _ in self.members if call.kernel))

    @property
    def isa(self) -> str:
        return " ".join(dict.fromkeys(call.isa for call, _ in self.members if call.isa))

    @property
    def post_ops(self) -> str:
        return " ".join(dict.fromkeys("+".join(call.post_ops) for call, _ in self.members if call.post_ops))

    @property
    def phase(self) -> str:
        return self.members[0][0].phase

    @property
    def cache_hits(self) -> float | None:
        known = [count * call.cache_hit for call, count in self.members if call.cache_hit is not None]
        return sum(known) if known else None


@dataclass
class Report:
    label: str
    log: Log
    iterations: int | None
    iteration: int | None  # from 1; None if the report is not of one iteration
    records: slice
    total_ms: float  # execution only
    creation_ms: float  # within `records`
    shapes: list[Row]
    operators: list[Row]
    creation: list[Row]  # of the whole log, since most of it happens in the first pass
    iteration_ms: list[float]
    notes: list[str] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)


def ratio(a: float | None, b: float | None, scale: float = 1.0) -> float | None:
    if a is None or not b:
        return None
    value = scale * a / b
    return value if value < float("inf") else None


def make_report(
    log: Log,
    label: str,
    *,
    iterations: int | None = None,
    iteration: int | Literal["all"] | None = None,
    seconds: float | None = None,
    peak: Peak = lambda call: None,
) -> Report:
    """`iteration` counts from 1, or back from -1. `seconds` is the program's own time for what is reported."""
    ids, ms, counts = np.asarray(log.ids), np.asarray(log.ms), None
    if log.counts:
        share = 1 if iteration == "all" else iterations or 1
        ms, counts = ms / share, np.asarray(log.counts) / share
        found = Iterations(
            [], f"{log.unordered}: " + (f"divided by {share}." if share > 1 else "give --iterations to divide them.")
        )
        if isinstance(iteration, int):
            raise ProfileError(f"{log.unordered}, so --iteration cannot pick one; --iterations gives their mean")
    else:
        found = find_iterations(log, iterations)
    chosen = _choose(found, iteration)
    records = slice(found.bounds[chosen - 1], found.bounds[chosen]) if chosen else slice(0, len(ids))
    executes = np.array([call.phase == "execute" for call in log.calls])[ids]
    within = records.start + np.flatnonzero(executes[records])

    def rows(picked: np.ndarray, key: Callable[[Call], Hashable]) -> list[Row]:
        made = _rows(log.calls, ids[picked], ms[picked], None if counts is None else counts[picked], key, peak)
        return sorted(made, key=lambda row: -row.total_ms)

    elapsed = np.append(0, np.cumsum(ms * executes))
    report = Report(
        label,
        log,
        found.count or iterations,
        chosen,
        records,
        total_ms=float(ms[within].sum()),
        creation_ms=float(ms[records][~executes[records]].sum()),
        shapes=rows(within, lambda call: (call.op, call.shape, call.dtype)),
        operators=rows(within, lambda call: call.op),
        creation=rows(np.flatnonzero(~executes), lambda call: (call.op, call.shape, call.dtype, call.phase)),
        iteration_ms=np.diff(elapsed[found.bounds]).tolist(),
        notes=[found.description, *log.notes],
    )
    if chosen:
        report.stalls = find_stalls(log, found.bounds, chosen)
        report.notes += describe(report.stalls, report.iteration_ms, chosen, "event" if log.form == TRACE else "line")
    whole = report.total_ms if seconds is None else seconds * 1e3
    for row in report.shapes + report.operators:
        row.impact = ratio(row.total_ms, whole, 100)
    if seconds is not None:
        report.notes.append(
            f"Impact is a share of --time, {whole:,.6g} ms, of which these calls take {report.total_ms / whole:.1%}."
        )
    if log.skipped:
        report.notes.append(f"Skipped {log.skipped:,} line(s) that look like records but cannot be read, such as")
        report.notes += [f"  {example}" for example in log.skipped_examples]
    return report


def _choose(found: Iterations, iteration: int | Literal["all"] | None) -> int | None:
    if iteration == "all" or (not found.count and iteration in (None, 1, -1)):
        return None
    if iteration is None:
        return max(found.count - 1, 1)  # the last may be cut off, and the first is cold
    if not found.count:
        raise ProfileError(f"--iteration is {iteration}, but no iterations were found: give --iterations too")
    if not 1 <= abs(iteration) <= found.count:
        raise ProfileError(f"--iteration is {iteration}, but the log has iterations 1 to {found.count}")
    return iteration if iteration > 0 else found.count + 1 + iteration


def _rows(
    calls: list[Call],
    ids: np.ndarray,
    ms: np.ndarray,
    counts: np.ndarray | None,
    key: Callable[[Call], Hashable],
    peak: Peak,
) -> Iterator[Row]:
    """One row for each key. `counts` is given where a record stands for several calls, whose spread is then unknown."""
    if not len(ids):
        return
    distinct, which = np.unique(ids, return_inverse=True)
    used = [calls[i] for i in distinct.tolist()]
    group_of = numbered(map(key, used))
    members: list[list[tuple[Call, float, float]]] = [[] for _ in range(group_of.max() + 1)]
    made, spent = np.bincount(which, counts).tolist(), np.bincount(which, ms).tolist()
    for group, *member in zip(group_of.tolist(), used, made, spent, strict=True):
        members[group].append(tuple(member))
    for parts, spread in zip(members, _spreads(group_of[which], ms), strict=True):
        first, count = parts[0][0], sum(n for _, n, _ in parts)
        total = sum(time for _, _, time in parts)
        whole = int(count) if count == int(count) else count
        row = Row(first.op, first.shape, first.dtype, whole, total, [(call, n) for call, n, _ in parts])
        if counts is None:
            row.median_ms, row.std_ms, row.min_ms, row.max_ms = spread
        if counted := [part for part in parts if part[0].flops and part[0].phase == "execute"]:
            busy = sum(time for _, _, time in counted)
            row.gflops = ratio(sum(call.flops * n for call, n, _ in counted), busy, 1e-6)
            # The time at peak over the time taken, which also holds for an operator that ran in several types.
            ideal = [ratio(call.flops * n, peak(call), 1e-6) for call, n, _ in counted]
            row.efficiency = None if None in ideal else ratio(sum(filter(None, ideal)), busy, 100)
        yield row


def _spreads(groups: np.ndarray, ms: np.ndarray) -> Iterator[tuple[float, float, float, float]]:
    """Each group's median, standard deviation, least and greatest."""
    ordered, n = ms[np.lexsort((ms, groups))], np.bincount(groups)
    first = np.cumsum(n) - n
    median = (ordered[first + (n - 1) // 2] + ordered[first + n // 2]) / 2
    std = np.sqrt(np.bincount(groups, (ms - (np.bincount(groups, ms) / n)[groups]) ** 2) / n)
    return zip(median.tolist(), std.tolist(), ordered[first].tolist(), ordered[first + n - 1].tolist(), strict=True)
