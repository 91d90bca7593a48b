"""Cuts a log into iterations: the passes of a model that repeat in it."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from .model import Call, Log, ProfileError
from .problems import Experts, Product
from .repeats import SMALLEST_SHARE, Run, as_text, longest_runs

_CLEARLY_MORE = 1.5  # a looser likeness must explain this much more of the log to be preferred
_ALIKE = 0.7  # share of calls that two uneven iterations have in common
_LANDMARKS_TRIED = 64


class Iterations(NamedTuple):
    """Iteration i (from 1) is the records `bounds[i - 1]:bounds[i]`. No bounds: no iterations are known."""

    bounds: list[int]
    description: str

    @property
    def count(self) -> int:  # type: ignore[override]
        return max(len(self.bounds) - 1, 0)


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Equal keys get equal numbers, counted from 0 in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


def find_iterations(log: Log, given: int | None = None) -> Iterations:
    """The iterations that the log shows, or `given` of them."""
    ids = np.asarray(log.ids)
    executed = np.flatnonzero(np.array([call.phase == "execute" for call in log.calls])[ids])
    total = len(executed)
    cuts = [] if log.unordered else _detect(log, executed)
    how = "found"
    if given is not None and given != len(cuts) - 1:
        cuts, how = _impose(cuts, total, given), "as given"
    if not cuts:
        return Iterations([], f"{log.unordered or 'No repeating pattern was found'}, so this is the whole log.")
    lengths = np.diff(cuts)
    low, high = lengths.min(), lengths.max()
    text = f"{len(lengths):,} iteration(s) of {f'{low:,} to ' if low != high else ''}{high:,} call(s) {how}"
    text += f", after a warm-up of {cuts[0]:,}" if cuts[0] else ""
    text += f", with {total - cuts[-1]:,} left over at the end" if cuts[-1] < total else ""
    # Creation belongs to the call that follows it.
    return Iterations(np.append(0, executed + 1)[cuts].tolist(), text + ".")


def _outline(call: Call) -> Hashable:
    """What stays of a call when the batch, the context length or the routing changes."""
    if isinstance(call.problem, Experts) or (isinstance(call.problem, Product) and call.problem.batch == 1):
        return call.op, call.problem.k, call.problem.n
    return call.op


def _detect(log: Log, executed: np.ndarray) -> list[int]:
    """Bounds among the executed calls. Tries ever looser meanings of "the same call"."""
    if len(log.steps) > 1:
        return [*log.steps, len(executed)]
    ids = np.asarray(log.ids)[executed]
    exact = numbered((call.op, call.shape, call.types, call.post_ops) for call in log.calls)[ids]
    loose = numbered(map(_outline, log.calls))[ids]
    best: list[int] = []
    if any(log.weights):  # layers of equal shape differ in their weights
        _, weights = np.unique(np.asarray(log.weights)[executed], return_inverse=True)
        best = _periodic(np.unique(weights << 32 | exact, return_inverse=True)[1], loose)
    for attempt in (lambda: _periodic(exact, loose), lambda: _periodic(loose, loose, 2)):
        if _span(best) * _CLEARLY_MORE < len(ids) and _span(cuts := attempt()) > _span(best) * _CLEARLY_MORE:
            best = cuts
    return best if 2 * _span(best) >= len(ids) else _uneven(loose) or best


def _span(cuts: list[int]) -> int:
    return cuts[-1] - cuts[0] if cuts else 0


def _main_run(tokens: np.ndarray) -> Run | None:
    runs = longest_runs(tokens)
    if not runs:
        return None
    # The passes on both sides of one odd pass look like two long iterations. The true loop gives itself away by
    # overlapping them while being longer than any loop inside one of them could be.
    longest = runs[0]
    for run in runs[1:] if longest.length < 3 * longest.period else ():
        overlap = min(run.stop, longest.stop) - max(run.start, longest.start)
        if run.period < longest.period <= run.length - run.period and 2 * overlap >= longest.period:
            return run
    return longest


def _periodic(tokens: np.ndarray, loose: np.ndarray, shortest: int = 1) -> list[int]:
    run = _main_run(tokens)
    if run is None or run.period < shortest:
        return []
    n, period = len(tokens), run.period
    start = run.start + _phase(loose, run.start, period)
    cuts = _occurrences(as_text(tokens), start, period)
    if len(cuts) < 3:
        cuts = list(range(run.start, run.stop + 1, period))
    # A repeat is the program's loop if it is most of the log, or if the log ends in it after a long warm-up.
    # One call that repeats by itself has to be both: it may be one case of a benchmark.
    most, last = 2 * _span(cuts) >= n, run.stop == n
    if period == 1:
        return cuts if most and (last or _span(cuts) >= 0.9 * n) else []
    return cuts if most or (last and len(cuts) > 3 and _span(cuts) * SMALLEST_SHARE >= n) else []


def _phase(loose: np.ndarray, start: int, period: int) -> int:
    """How far into a run its first iteration starts.

    A warm-up that is a pass with extra calls ends as an iteration does, so the run reaches back into it. Without
    those extra calls, the log begins the way an iteration begins.
    """
    cycle = loose[start : start + period]
    head = loose[: start + period]
    return max(as_text(np.tile(cycle, 2)).find(as_text(head[np.isin(head, cycle)][:period])), 0)


def _occurrences(text: str, start: int, period: int) -> list[int]:
    """Bounds at every copy of the iteration at `start`, bridging iterations with a stray or a missing call."""
    pattern, calls = text[start : start + period], set(text[start : start + period])
    cuts: list[int] = []
    kept: list[int] = []
    at = text.find(pattern)
    while at >= 0:
        gap = text[cuts[-1] : at] if cuts else ""
        if not cuts or len(gap) > 3 * period:
            cuts = [at]
        elif gap:
            passes = round(sum(call in calls for call in gap) / period)
            if passes:
                cuts += [cuts[-1] + len(gap) * (i + 1) // passes for i in range(passes)]
            elif period > 1:
                cuts[-1] = at
            else:
                cuts = [at]
        cuts.append(at + period)
        kept = cuts if len(cuts) > len(kept) else kept
        at = text.find(pattern, at + period)
    return kept


def _uneven(tokens: np.ndarray) -> list[int]:
    """For iterations of varying length, as in a loop over the experts that fired: cuts at a call made once in each."""
    n, counts = len(tokens), np.bincount(tokens)
    rarest = [token for token in np.argsort(counts, kind="stable") if counts[token] >= 3][:_LANDMARKS_TRIED]
    for token in rarest:
        at = np.flatnonzero(tokens == token)
        gaps = np.diff(at)
        typical = np.median(gaps)
        if typical < 8 or gaps.min() < typical / 2 or gaps.max() > typical * 1.5 or at[-1] - at[0] < n / 2:
            continue
        if all(_alike(tokens[a:b], tokens[b:c]) for a, b, c in zip(at, at[1:], at[2:10], strict=False)):
            before, after = int(at[0]), n - int(at[-1])
            if after < min(before, typical / 2):  # the call stands near the end of an iteration
                return [0] * (before <= int(typical * 1.5)) + (at + after).tolist()
            cuts = (at - (before if before < gaps.min() else 0)).tolist()
            return [*cuts, n] if n - cuts[-1] >= gaps.min() * _ALIKE else cuts
    return []


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two stretches have most of their triples of consecutive calls in common."""
    first, second = ({text[i : i + 3] for i in range(len(text) - 2)} for text in (as_text(a), as_text(b)))
    return len(first & second) >= _ALIKE * max(len(first), len(second)) and len(set(a.tolist())) > 2


def _impose(cuts: list[int], total: int, given: int) -> list[int]:
    """`given` iterations, keeping to the pattern where it allows that."""
    found = len(cuts) - 1
    if given > total:
        raise ProfileError(f"--iterations is {given}, but the log has only {total} call(s)")
    if given > 1 and found > 0:
        if found % given == 0:  # the pattern found was a layer
            return cuts[:: found // given]
        if found == given - 1 and cuts[0]:  # the warm-up counts as one
            return [0, *cuts]
    return [total * i // given for i in range(given + 1)]
