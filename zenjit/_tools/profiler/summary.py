"""What `with profile() as p` shows: tables and a plot."""

import html
from collections.abc import Sequence
from typing import Any

from rich.console import Group

from ...dispatch.runtime.tracing import Record
from .log_lines import describe
from .peaks import measured_peak
from .read_zenjit import ZenjitReader
from .report import Peak, Report, make_report
from .tables import Table, headline, report_tables
from .text import format_cell, plain, report_parts

BLUE = "#2F6690"
_NOTHING = "No zenjit calls were recorded."


class Summary(str):
    """Text that a prompt shows without quotes, and a notebook as tables."""

    html = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def check_top(top: int) -> int:
    if not isinstance(top, int) or top < 1:
        raise ValueError(f"top is {top!r}; it must be a whole number from 1")
    return top


def _report(records: Sequence[Record], top: int, peak: Peak) -> Report | None:
    check_top(top)
    if not records:
        return None
    reader = ZenjitReader(own_names=True)
    for number, record in enumerate(list(records), 1):
        times = record.compile_seconds, record.pack_seconds, record.seconds
        reader.add(describe(record), *(max(seconds, 0) * 1e3 for seconds in times), number=number)
    reader.log.unordered = "This is a recording"
    report = make_report(reader.log, "zenjit", peak=peak)
    report.notes.clear()
    return report


def as_html(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if column.kind == "text" else "right" for column in table.columns)
        parts = (
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    head = line("th", [column.title for column in table.columns])
    rows = (line("td", list(map(format_cell, row, table.columns))) for row in table.rows)
    more = f"<p>... and {table.hidden:,} more</p>" if table.hidden else ""
    title = f"<h4>{table.title}</h4>" if table.title else ""
    body = f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>"
    return f'{title}<div class="tex2jax_ignore mathjax_ignore">{body}</div>{more}'  # a `$` starts no formula


def summarize(records: Sequence[Record], top: int) -> Summary:
    report = _report(records, top, measured_peak())
    if report is None:
        summary = Summary(_NOTHING)
        summary.html = f"<p>{_NOTHING}</p>"
        return summary
    summary = Summary(plain(Group(*report_parts(report, top))))
    summary.html = f"<p>{headline(report)}</p>" + "".join(map(as_html, report_tables(report, top)))
    return summary


def bar_axes(ax: Any, rows: int) -> Any:
    """Axes for labelled bars that run down the page: the given ones, or a new figure's."""
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("plot() needs matplotlib: pip install 'zenjit[reports]'") from None
    if ax is None:
        figure, ax = plt.subplots(figsize=(8, 1.4 + 0.32 * rows), layout="constrained")
        if "inline" in plt.get_backend():  # a notebook would show it twice: as the cell's figure and as its value
            plt.close(figure)
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.3)  # room for the labels
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot(records: Sequence[Record], top: int, ax: Any) -> Any:
    report = _report(records, top, lambda call: None)
    rows = report.shapes[:top] if report else []
    ax = bar_axes(ax, len(rows))
    bars = ax.barh(range(len(rows)), [row.total_ms for row in rows], color=BLUE)
    rates = (f", {row.gflops:,.0f} GFLOPS" if row.gflops else "" for row in rows)
    ax.bar_label(bars, [f"{row.impact or 0:.0f}%{rate}" for row, rate in zip(rows, rates, strict=True)], padding=4)
    ax.set_yticks(range(len(rows)), [f"{row.op} {row.shape} {row.dtype}" for row in rows])
    ax.set_xlabel("total ms, without compiling and packing")
    ax.set_title(f"{len(records):,} call(s) in {report.total_ms:,.3f} ms" if report else _NOTHING)
    return ax.figure
