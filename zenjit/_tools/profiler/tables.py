"""Reports as tables, the same for the terminal and the workbook."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .compare import Match, overall_speedup
from .report import Report, Row

Cell = str | float | None


class Column(NamedTuple):
    title: str
    kind: Literal["text", "count", "ms", "rate", "percent", "speedup"]
    detail: int = 0  # a narrow terminal drops the highest first


class Table(NamedTuple):
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    hidden: int = 0  # rows past the limit asked for


_COLUMNS = {  # by the attribute of Row
    "op": Column("Operator", "text"),
    "shape": Column("Shape", "text"),
    "dtype": Column("Type", "text", 2),
    "phase": Column("Step", "text"),
    "calls": Column("Calls", "count"),
    "cache_hits": Column("Cache hits", "count", 7),
    "total_ms": Column("Total ms", "ms"),
    "mean_ms": Column("Mean ms", "ms", 3),
    "median_ms": Column("Median ms", "ms", 4),
    "std_ms": Column("Std ms", "ms", 5),
    "min_ms": Column("Min ms", "ms", 10),
    "max_ms": Column("Max ms", "ms", 10),
    "gflops": Column("GFLOPS", "rate"),
    "efficiency": Column("Peak %", "percent", 1),
    "impact": Column("Impact %", "percent"),
    "kernel": Column("Kernel", "text", 6),
    "isa": Column("ISA", "text", 8),
    "post_ops": Column("Post-ops", "text", 9),
    "replay_ms": Column("zenjit ms", "ms"),
    "replay_speedup": Column("Speed-up", "speedup"),
}
_FIGURES = "calls total_ms mean_ms median_ms std_ms min_ms max_ms gflops efficiency impact"
SHAPE_FIELDS = f"op shape dtype {_FIGURES} kernel isa cache_hits post_ops".split()
OPERATOR_FIELDS = f"op {_FIGURES}".split()
CREATION_FIELDS = ["op", "shape", "dtype", "phase", "calls", "cache_hits", "total_ms", "mean_ms", "max_ms"]
REPLAY_FIELDS = ["replay_ms", "replay_speedup"]


def _table(title: str, rows: Sequence[Row], fields: list[str], limit: int) -> Table:
    """Without the columns that no row fills."""
    cells = {name: [getattr(row, name) for row in rows[:limit]] for name in fields}
    filled = [name for name in fields if any(cell not in (None, "") for cell in cells[name])]
    lines = [list(line) for line in zip(*(cells[name] for name in filled), strict=True)]
    return Table(title, [_COLUMNS[name] for name in filled], lines, len(rows) - len(lines))


def report_tables(report: Report, limit: int) -> list[Table]:
    replayed = [row for row in report.shapes if row.replay_ms is not None]
    tables = [
        _table("By operator", report.operators, OPERATOR_FIELDS, limit),
        _table("By shape", report.shapes, SHAPE_FIELDS, limit),
        _table("Creation", report.creation, CREATION_FIELDS, limit),
        _table("Replay", replayed, ["op", "shape", "dtype", "calls", "total_ms", *REPLAY_FIELDS], limit),
    ]
    return [table for table in tables if table.rows]


def comparison_table(reports: list[Report], matches: list[Match], limit: int) -> Table:
    columns = [_COLUMNS["op"], _COLUMNS["shape"]]
    columns += [Column(f"{report.label} ms", "ms") for report in reports]
    columns += [Column(f"{report.label} speed-up", "speedup") for report in reports[1:]]
    columns += [Column(f"{report.label} calls", "count", 1) for report in reports]
    rows: list[list[Cell]] = [[m.op, m.shape, *m.mean_ms, *m.speedups[1:], *m.calls] for m in matches[:limit]]
    return Table("Comparison", columns, rows, len(matches) - len(rows))


def comparison_notes(reports: list[Report], matches: list[Match]) -> list[str]:
    notes = [f"Mean time of a call. A speed-up above 1 is faster than {reports[0].label}."]
    for index, report in enumerate(reports[1:], 1):
        speedup = overall_speedup(matches, index)
        verdict = "shares no shape with it" if speedup is None else f"runs the shapes they share at {speedup:.2f}x"
        notes.append(f"{report.label} {verdict}.")
    return notes


def headline(report: Report) -> str:
    calls = sum(row.calls for row in report.operators)
    text = f"Iteration {report.iteration:,}: " if report.iteration else ""
    text += f"{calls:,.10g} call(s) in {report.total_ms:,.3f} ms."
    if report.creation:
        names = " and ".join(sorted({_CREATION[row.phase] for row in report.creation}))
        text += f" Apart from that, {names} took {report.creation_ms:,.3f} ms"
        whole = sum(row.total_ms for row in report.creation)
        text += f" here and {whole:,.3f} ms in the whole log." if report.iteration else "."
    return text


_CREATION = {"create": "creation", "compile": "compiling", "pack": "packing"}
