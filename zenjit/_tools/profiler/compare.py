"""Several logs side by side."""

from typing import NamedTuple

from .report import Report, ratio


class Match(NamedTuple):
    """One operator and shape, with an entry for each log; None where a log lacks it."""

    op: str
    shape: str
    calls: list[float | None]
    mean_ms: list[float | None]

    @property
    def speedups(self) -> list[float | None]:
        """The first log's time for a call over each log's."""
        return [ratio(self.mean_ms[0], mean) for mean in self.mean_ms]


def match(reports: list[Report]) -> list[Match]:
    """Matched by operator and shape but not type, so that float32 can be held against bfloat16. Shared ones first."""
    sums: dict[tuple[str, str], list[list[float]]] = {}
    for i, report in enumerate(reports):
        for row in report.shapes:
            entry = sums.setdefault((row.op, row.shape), [[0, 0] for _ in reports])[i]
            entry[0] += row.calls
            entry[1] += row.total_ms
    matches = [
        Match(op, shape, [calls or None for calls, _ in entries], [ratio(ms, calls) for calls, ms in entries])
        for (op, shape), entries in sums.items()
    ]
    return sorted(matches, key=lambda found: found.calls.count(None))


def overall_speedup(matches: list[Match], index: int) -> float | None:
    """Over the shapes that log `index` shares with the first, each as often as the first calls it."""
    first = other = 0.0
    for found in matches:
        if (calls := found.calls[0]) and (base := found.mean_ms[0]) and (mean := found.mean_ms[index]):
            first += calls * base
            other += calls * mean
    return ratio(first, other)
