"""The PyTorch profiler's Chrome trace and its printed table."""

import json
import marshal
import re
from array import array
from collections.abc import Iterable

import numpy as np

from . import json_events
from .model import DAMAGE, Call, Log, milliseconds, size
from .torch_ops import COMPOSITES, STEP, torch_call

TRACE = "PyTorch trace"
_OPERATOR_CATEGORIES = {"cpu_op", "user_annotation", "operator", ""}  # not Python frames, device work or the profiler
_ROUNDING_NS = 2  # of a start and a duration, each written to the nanosecond


def read_trace(pieces: Iterable[str]) -> Log:
    log = Log("pytorch", TRACE)
    seen: dict[int, int] = {}
    threads: dict[tuple[object, object], int] = {}
    thread_of, starts = array("i"), array("d")
    for number, event in enumerate(json_events.events(pieces), 1):
        try:
            if event["ph"] != "X" or str(event.get("cat", "")).lower() not in _OPERATOR_CATEGORIES:
                continue
            name, args = event["name"], event.get("args") or {}
            inputs = (
                args.get("Input Dims") or args.get("Input dims"),
                args.get("Input type"),
                args.get("Concrete Inputs"),
            )
            key = hash(marshal.dumps((name, inputs), 2))  # lists have no hash, and this is the fastest way to one
            if (index := seen.get(key)) is None:
                index = seen[key] = log.intern(torch_call(name, *inputs, composites=True))
            start, ms = float(event["ts"]), milliseconds(float(event["dur"]) / 1e3)
            if not abs(start) < 1e17:
                raise ValueError("impossible start")
            thread = threads.setdefault((event.get("pid"), event.get("tid")), len(threads))
        except (*DAMAGE, AttributeError):
            log.skip(f"event {number}", str(event))
            continue
        log.add(index, ms, number)
        thread_of.append(thread)
        starts.append(start)
    if log.ids:
        _to_self_times(log, np.asarray(thread_of), np.asarray(starts))
    return log


def _to_self_times(log: Log, threads: np.ndarray, starts: np.ndarray) -> None:
    """Puts the records in order of their starts, and takes each one's children off its time."""
    ids, lines = np.asarray(log.ids), np.asarray(log.lines)
    begin, length = np.rint((starts - starts.min()) * 1e3), np.rint(np.asarray(log.ms) * 1e6)
    own, kept = array("d", length.tobytes()), np.ones(len(ids), bool)
    begins, ends, thread_of = begin.data, (begin + length).data, threads.data  # faster to index than arrays
    parents: list[int] = []
    for i in np.lexsort((-length, begin, threads)).data:
        while parents and (thread_of[parents[-1]] != thread_of[i] or ends[parents[-1]] < begins[i] + _ROUNDING_NS):
            parents.pop()
        if parents:
            outer, inner = log.calls[log.ids[parents[-1]]], log.calls[log.ids[i]]
            # An operator may call its own kind, as bmm does for each matrix: the work must not count twice.
            if outer.kernel in COMPOSITES or (outer.kernel and outer.op == inner.op):
                kept[i] = False
                log.enclosed.extend((log.lines[i], log.lines[parents[-1]]))
                continue
            own[parents[-1]] -= min(ends[i], ends[parents[-1]]) - begins[i]
        parents.append(i)
    order = np.lexsort((-length, begin))
    order = order[kept[order]]
    log.ids, log.lines = array("i", ids[order].tobytes()), array("q", lines[order].tobytes())
    log.ms = array("d", (np.maximum(np.asarray(own)[order], 0) / 1e6).tobytes())
    log.steps = np.flatnonzero(np.array([call.op == STEP for call in log.calls])[ids[order]]).tolist()


_GAP = re.compile(r"\s{2,}|\t")
_DURATION = re.compile(r"(\d+(?:\.\d*)?(?:e[-+]?\d+)?)(ns|us|ms|s)")
_MS_PER = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_TOTAL = "Self CPU time total:"


def _duration(cell: str) -> float:
    found = _DURATION.fullmatch(cell)
    if found is None:
        raise ValueError(f"{cell} is not a time")
    return milliseconds(float(found[1]) * _MS_PER[found[2]])


class TableReader:
    """Reads the rows under one header."""

    def __init__(self, header: str, number: int) -> None:
        self.log = Log("pytorch", "PyTorch table")
        self.log.unordered = "A table holds only totals"
        self.log.header.append(number)
        self.open = True
        before, _, after = header.partition("Name")
        self._prefix_words = len(before.split())  # a logger's, on every line
        self._columns = _GAP.split(after.strip())

    @staticmethod
    def starts_at(line: str) -> bool:
        return "# of Calls" in line and "Self CPU" in line and "Name" in line

    def feed(self, line: str, number: int) -> None:
        try:
            if _TOTAL in line:
                self.open = False
                self._add_hidden_rows(_duration(line.partition(_TOTAL)[2].strip()), number)
            elif "%" in line or "::" in line:
                self._add_row(line, number)
        except DAMAGE:
            if not self.open or "::" in line or _DURATION.search(line):
                self.log.skip(f"line {number}", line)

    def _add_row(self, line: str, number: int) -> None:
        name, *cells = _GAP.split(line.split(None, self._prefix_words)[-1].strip())
        row = dict(zip(self._columns, cells, strict=False))
        ms, count = _duration(row.get("Self CPU") or row["Self CPU total"]), size(row["# of Calls"])
        shapes = row.get("Input Shapes", "")
        # PyTorch cuts this column off at its width, so take the lists that are whole.
        dims = [json.loads(shape) for shape in re.findall(r"\[[\d, ]*\]", shapes[1:])]
        self.log.add(self.log.intern(torch_call(name, dims, composites=False)), ms, number)
        self.log.counts.append(count)

    def _add_hidden_rows(self, total: float, number: int) -> None:
        """`row_limit` hides the smallest rows, but the total has them."""
        hidden = total - sum(self.log.ms)
        if self.log.ids and hidden > 0.002 * total:  # more than the rounding of the printed times
            self.log.add(self.log.intern(Call("(rows not printed)")), hidden, number)
            self.log.counts.append(0)
