"""One run of `zenjit profile`: check the arguments, read, report, export."""

import argparse
import gc
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from . import exports
from .load import load
from .model import ProfileError, printable
from .peaks import given_peak, measured_peak
from .report import Report, make_report
from .source import Source, open_source
from .text import print_reports

_EXPORTS = ("json", "csv", "xlsx", "benchdnn", "slice")


def run_session(args: argparse.Namespace) -> None:
    targets = {kind: path for kind in _EXPORTS if (path := getattr(args, kind)) is not None}
    _check(args, targets)
    settings = zip(
        args.logs,
        _labels(args.logs, args.label or []),
        *(_for_each(args, name) for name in ("backend", "iterations", "iteration", "time", "peak_gflops")),
        strict=True,
    )
    reports = []
    with ExitStack() as stack:
        if gc.isenabled() and not args.replay:  # nothing here makes cycles, and passes over many calls are slow
            gc.disable()
            stack.callback(gc.enable)
        for path, label, backend, iterations, iteration, seconds, peaks in settings:
            with _blaming("standard input" if path == "-" else path):
                log_file = stack.enter_context(open_source(path, twice="slice" in targets))
                with _progress(f"Reading {label}", log_file.nbytes) as advance:
                    log = load(log_file, backend, advance)
                peak = measured_peak() if log.backend == "zenjit" and not peaks else given_peak(peaks or {})
                reports.append(
                    make_report(log, label, iterations=iterations, iteration=iteration, seconds=seconds, peak=peak)
                )
        if args.replay:
            _replay(reports)
        for kind, path in targets.items():
            with _blaming(path):
                _save(_export(kind, reports, log_file), path)
    if "-" in targets.values():
        print("\n".join(f"{report.label}: {note}" for report in reports for note in report.notes), file=sys.stderr)
    else:
        print_reports(reports, args.top or sys.maxsize)


def _check(args: argparse.Namespace, targets: dict[str, str]) -> None:
    """Refuses now what would fail, or destroy a log, after a long read."""
    if args.logs.count("-") > 1:
        raise ProfileError("standard input can be read only once")
    if "slice" in targets and len(args.logs) > 1:
        raise ProfileError(f"--slice takes one log, but {len(args.logs)} were given")
    if "xlsx" in targets and importlib.util.find_spec("xlsxwriter") is None:
        raise ProfileError("--xlsx needs XlsxWriter: pip install 'zenjit[reports]'")
    taken = {_identity(path): f"the log {path}" for path in args.logs if path != "-"}
    for kind, path in targets.items():
        if (identity := _identity(path)) in taken:
            raise ProfileError(f"--{kind} {path} would overwrite {taken[identity]}")
        taken[identity] = f"the output of --{kind}"
        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise ProfileError(f"--{kind} {path} is not a file in an existing folder")


def _identity(path: str) -> object:
    """Equal for two names of one file."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _for_each(args: argparse.Namespace, name: str) -> list[Any]:
    values, count = getattr(args, name) or [None], len(args.logs)
    if len(values) not in (1, count):
        option = "--" + name.replace("_", "-")
        raise ProfileError(f"{option} came {len(values)} times for {count} log(s): give it once, or once for each")
    return values * (count // len(values))


def _labels(paths: list[str], given: list[str]) -> list[str]:
    if len(given) > len(paths):
        raise ProfileError(f"--label came {len(given)} times for {len(paths)} log(s)")
    names = ["stdin" if path == "-" else Path(path).name for path in paths]
    defaults = [name if names.count(name) == 1 else path for name, path in zip(names, paths, strict=True)]
    labels = [printable(label) for label in given + defaults[len(given) :]]
    return [label if labels.count(label) == 1 else f"{label} ({i})" for i, label in enumerate(labels, 1)]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ProfileError as error:
        raise ProfileError(f"{name}: {error}") from None
    except OSError as error:
        raise ProfileError(f"{name}: {error.strerror or error}") from None


@contextmanager
def _progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal's standard error, which leaves nothing behind."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda amount: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda amount: bar.advance(task, amount)


def _replay(reports: list[Report]) -> None:
    from .replay import replay, replayable

    for report in reports:
        if report.log.backend == "zenjit":
            report.notes.append("Not replayed: these calls already ran on zenjit.")
            continue
        with _progress(f"Replaying {report.label}", replayable(report)) as advance:
            replay(report, advance)


def _export(kind: str, reports: list[Report], log_file: Source) -> bytes:
    """Made whole in memory, so that a failure leaves an older file as it was."""
    data = io.BytesIO()
    if kind == "xlsx":
        from .workbook import write_xlsx

        write_xlsx(reports, data)
        return data.getvalue()
    writers: dict[str, Callable[[list[Report], IO[str]], None]] = {
        "json": exports.write_json,
        "csv": exports.write_csv,
        "benchdnn": exports.write_benchdnn,
        "slice": lambda reports, out: exports.write_slice(reports[0], log_file, out),
    }
    with io.TextIOWrapper(data, "utf-8", "replace", newline="") as out:
        writers[kind](reports, out)
        out.flush()
        return data.getvalue()


def _save(data: bytes, path: str) -> None:
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        Path(path).write_bytes(data)
