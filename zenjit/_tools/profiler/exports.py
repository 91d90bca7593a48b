"""Reports as JSON, as CSV and as a benchdnn batch file, and one iteration of a log as a log."""

import csv
import json
from typing import IO, Any

from . import json_events, source
from .compare import match, overall_speedup
from .load import text_lines
from .problems import Product
from .read_torch import TRACE
from .report import Report, Row
from .tables import CREATION_FIELDS, OPERATOR_FIELDS, REPLAY_FIELDS, SHAPE_FIELDS, Cell

_BENCHDNN_TYPES = {"f64", "f32", "bf16", "f16", "s32", "s8", "u8", "s4", "u4", "f8_e4m3", "f8_e5m2", "f4_e2m1"}


def _entries(rows: list[Row], fields: list[str]) -> list[dict[str, Cell]]:
    return [
        {name: None if (value := getattr(row, name)) == "" and name != "shape" else value for name in fields}
        for row in rows
    ]


def write_json(reports: list[Report], out: IO[str]) -> None:
    document: dict[str, Any] = {
        "logs": [
            {
                "label": report.label,
                "backend": report.log.backend,
                "format": report.log.form,
                "iterations": report.iterations,
                "iteration": report.iteration,
                "skipped_lines": report.log.skipped,
                "total_ms": report.total_ms,
                "creation_ms": report.creation_ms,
                "notes": report.notes,
                "ops": _entries(report.shapes, SHAPE_FIELDS + REPLAY_FIELDS),
                "operators": _entries(report.operators, OPERATOR_FIELDS),
                "creation": _entries(report.creation, CREATION_FIELDS),
            }
            for report in reports
        ]
    }
    if len(reports) > 1:
        matches = match(reports)
        document["comparison"] = {
            "speedup": [overall_speedup(matches, index) for index in range(len(reports))],
            "ops": [{**found._asdict(), "speedup": found.speedups} for found in matches],
        }
    json.dump(document, out, indent=1, allow_nan=False)
    out.write("\n")


def _inert(cell: Cell) -> Cell:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(reports: list[Report], out: IO[str]) -> None:
    """One row for each log, operator, shape and type."""
    fields = SHAPE_FIELDS + REPLAY_FIELDS
    speedups = {(found.op, found.shape): found.speedups for found in match(reports)} if len(reports) > 1 else {}
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["label", "backend", *fields, "creation_ms", "speedup"])
    for index, report in enumerate(reports):
        created: dict[tuple[str, str, str], float] = {}
        for row in report.creation:
            created[row.op, row.shape, row.dtype] = created.get((row.op, row.shape, row.dtype), 0) + row.total_ms
        for row in report.shapes:
            cells = [report.label, report.log.backend, *(getattr(row, name) for name in fields)]
            cells += [
                created.get((row.op, row.shape, row.dtype)),
                speedups[row.op, row.shape][index] if speedups else None,
            ]
            writer.writerow(map(_inert, cells))


def write_benchdnn(reports: list[Report], out: IO[str]) -> None:
    """Every distinct product in the logs, for `benchdnn --matmul --batch=FILE`."""
    problems: dict[str, None] = {}
    for call in (report.log.calls[i] for report in reports for i in dict.fromkeys(report.log.ids)):
        if isinstance(call.problem, Product) and call.phase == "execute":
            known = len(call.types) == 3 and _BENCHDNN_TYPES.issuperset(call.types)
            problems[f"--dt={':'.join(call.types) if known else 'f32:f32:f32'} {call.shape}\n"] = None
    out.writelines(problems)


def write_slice(report: Report, log_file: source.Source, out: IO[str]) -> None:
    """The records behind a report, as the log has them."""
    log = report.log
    wanted = {*log.header, *log.lines[report.records]}
    wanted.update(
        [inner for inner, outer in zip(log.enclosed[::2], log.enclosed[1::2], strict=True) if outer in wanted]
    )
    if log.form == TRACE:
        events = (json.dumps(event) for n, event in enumerate(json_events.events(log_file.text()), 1) if n in wanted)
        out.write('{"traceEvents": [\n' + ",\n".join(events) + "\n]}\n")
    else:
        out.writelines(f"{line}\n" for n, line in enumerate(text_lines(log_file.text()), 1) if n in wanted)
