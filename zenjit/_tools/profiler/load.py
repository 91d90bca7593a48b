"""Reads a log in one pass, and finds out on the way which library wrote it."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise

from . import json_events, source
from .colours import uncoloured
from .model import DAMAGE, LineReader, Log, ProfileError
from .read_positional import OldZendnnReader, OnednnReader
from .read_torch import TableReader, read_trace
from .read_zendnn import ZendnnReader
from .read_zenjit import ZenjitReader

HOW_TO_LOG = """To produce a log:
  zenjit    ZENJIT_VERBOSE=1 python model.py 2> run.log
  ZenDNN    ZENDNNL_ENABLE_PROFILER=1 ZENDNNL_PROFILE_LOG_LEVEL=4 python model.py > run.log
            (5.1 and older: ZENDNN_LOG_OPTS=PROF:4 ZENDNN_PRIMITIVE_LOG_ENABLE=1)
  oneDNN    ONEDNN_VERBOSE=1 python model.py > run.log
  PyTorch   with torch.profiler.profile(record_shapes=True) as p: ...
            p.export_chrome_trace("run.json")"""

_READERS: dict[str, Callable[[], LineReader]] = {
    "zenjit_verbose": ZenjitReader,
    "onednn_verbose": OnednnReader,
    "dnnl_verbose": OnednnReader,
    "mkldnn_verbose": OnednnReader,
    "zendnn_primitive_execute": OldZendnnReader,
    "zendnn_primitive_create": OldZendnnReader,
    "LOWOHA ": ZendnnReader,
    "[GRP_MATMUL.CALL]": ZendnnReader,
    " operator execute - ": ZendnnReader,
    " operator create - ": ZendnnReader,
    " context create - ": ZendnnReader,
}
_MARKER = re.compile("|".join(map(re.escape, _READERS)))
_NEAR = 64  # a marker within this many characters has no whole record before it
_HEAD = 2**16  # characters in which a trace shows itself
_AFTER_PREFIX = re.compile(r"\[PROF[^][]*(?:\]\[[^][]*)+\]:?(.*)")
_TIMED = re.compile(r"time[=:] ?[-+.\deE]+ ?[mu]?s\s*$|,ms\s*$")
_GROUPED = "ZenDNN's zendnn_custom_op_execute lines are left out: only primitives are counted."


def text_lines(pieces: Iterable[str]) -> Iterator[str]:
    return uncoloured(source.lines(pieces), _MARKER)


def load(log_file: source.Source, backend: str | None = None, advance: Callable[[int], None] = lambda n: None) -> Log:
    """The log of `backend`, or of the library with the most records in the file."""
    pieces: Iterator[str] = log_file.text(advance)
    head = ""
    while len(head) < _HEAD and (piece := next(pieces, None)) is not None:
        head += piece
    pieces = chain([head], pieces)
    logs = [read_trace(pieces)] if json_events.is_trace(head) else _read_lines(text_lines(pieces))
    logs.sort(key=lambda log: (len(log.ids), log.skipped), reverse=True)
    wanted = [log for log in logs if backend in (None, log.backend)]
    if not wanted or not wanted[0].ids:
        raise ProfileError(_why_nothing(logs, wanted, backend, empty=not head.strip(), damaged=log_file.damaged))
    log = wanted[0]
    for other in logs:
        if other is not log and other.ids:
            advice = f" (read them with --backend {other.backend})" if other.backend != log.backend else ""
            log.notes.append(f"{len(other.ids):,} {other.form} records in the same file are left out{advice}.")
        elif other is not log:  # damaged lines that no other report would show
            log.skipped += other.skipped
            log.skipped_examples += other.skipped_examples
    if log_file.damaged:
        log.notes.append("The gzip data is damaged or cut off; this is what came before.")
    return log


def _why_nothing(logs: list[Log], wanted: list[Log], backend: str | None, *, empty: bool, damaged: bool) -> str:
    if logs and logs[0].ids:
        return f"no {backend} records, but it holds a {logs[0].form} log: drop --backend, or give {logs[0].backend}"
    if damaged:
        return "the gzip data is damaged or cut off before the first record"
    if wanted and wanted[0].skipped:
        log = wanted[0]
        what = f"{log.skipped:,} line(s) look like {log.form} records, but none can be read, such as"
        return f"{what}\n  {log.skipped_examples[0]}\n{HOW_TO_LOG}"
    return f"{'the file is empty' if empty else 'no records of a known format'}. {HOW_TO_LOG}"


def _read_lines(lines: Iterable[str]) -> list[Log]:
    """One log for each format that occurs."""
    made = {make: make() for make in dict.fromkeys(_READERS.values())}
    readers = {marker: made[make] for marker, make in _READERS.items()}
    table: TableReader | None = None
    marker, reader = next(iter(readers.items()))
    for number, line in enumerate(lines, 1):
        at = line.find(marker)  # most lines have the marker of the one before, and this is faster than the pattern
        if not 0 <= at < _NEAR and (found := _MARKER.search(line)):
            at, marker, reader = found.start(), found[0], readers[found[0]]
        if at >= 0:
            if at >= _NEAR or line.find(marker, at + 1) > 0:
                _feed_each(readers, line, number)
                continue
            try:
                reader.feed(line, at, number)
            except DAMAGE:
                reader.log.skip(f"line {number}", line)
        elif TableReader.starts_at(line := line.replace("\xa0", " ")):  # as in a table copied from a web page
            again, table = table is not None, TableReader(line, number)
            table.log.notes += ["The file holds several tables; this is the last."] if again else []
        elif "[PROF" in line:
            _unmarked(made[OldZendnnReader if "[PROF:" in line else ZendnnReader].log, line, number)
        elif table is not None and table.open:
            table.feed(line, number)
        elif "__REPRO:" in line or line.startswith("Output template: perf,"):
            made[OnednnReader].log.unordered = "benchdnn runs its problems one after another"
    return [reader.log for reader in made.values()] + ([table.log] if table else [])


def _unmarked(log: Log, line: str, number: int) -> None:
    """A line of ZenDNN's with no marker is a remark, unless it starts or ends as a record does."""
    text = found[1].strip() if (found := _AFTER_PREFIX.search(line)) else ""
    if text.startswith("zendnn_custom_op_execute"):
        log.notes += [_GROUPED] * (_GROUPED not in log.notes)
    elif any(marker.startswith(text) for marker in _READERS) or (_TIMED.search(text[-64:]) and "[PROF:V]" not in line):
        log.skip(f"line {number}", line)


def _feed_each(readers: dict[str, LineReader], line: str, number: int) -> None:
    """For a line that may hold several records, from threads or processes that wrote at once."""
    markers = list(_MARKER.finditer(line))
    # A ZenDNN record starts at its prefix, which the marker follows.
    cuts = [
        prefix if (prefix := line.rfind("[PROF", before.end(), found.start())) >= 0 else found.start()
        for before, found in pairwise(markers)
    ]
    for found, (start, end) in zip(markers, pairwise([0, *cuts, len(line)]), strict=True):
        reader = readers[found[0]]
        try:
            reader.feed(line[start:end], found.start() - start, number)
        except DAMAGE:
            reader.log.skip(f"line {number}", line[start:end])
