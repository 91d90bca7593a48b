"""Reports on a terminal."""

import io
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from .compare import match
from .report import Report
from .tables import Cell, Column, Table, comparison_notes, comparison_table, headline, report_tables

_UNLIMITED_WIDTH = 10_000  # for output to a file, where no column has to go
_PATTERNS = {"count": "{:,.10g}", "rate": "{:,.1f}", "percent": "{:.1f}", "speedup": "{:,.2f}x"}
_GAP = 2  # between columns


def output_width() -> int:
    console = Console(force_jupyter=False)
    return console.width if console.is_terminal else _UNLIMITED_WIDTH


def plain(renderable: RenderableType) -> str:
    out = io.StringIO()
    Console(file=out, width=output_width(), color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def format_cell(cell: Cell, column: Column) -> str:
    kind = column.kind
    if cell is None or isinstance(cell, str):
        return cell or "-"
    if kind == "ms":
        return f"{cell:,.{4 if cell < 1 else 3 if cell < 100 else 1}f}"
    return _PATTERNS[kind].format(round(cell, 2) if kind == "count" else cell)


class Fitted:
    """A table that drops its least important columns until it fits, so that no figure is cut."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        title, columns, rows, hidden = self._table
        cells = [[format_cell(row[i], column) for row in rows] for i, column in enumerate(columns)]
        # A title wraps at its spaces.
        widths = [max(map(cell_len, column.title.split() + cells[i])) for i, column in enumerate(columns)]
        shown = list(range(len(columns)))
        while sum(widths[i] + _GAP for i in shown) - _GAP > options.max_width:
            least = max(shown, key=lambda i: columns[i].detail)
            if not columns[least].detail:
                break
            shown.remove(least)
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1))
        for i in shown:
            if columns[i].kind == "text":
                grid.add_column(Text(columns[i].title), overflow="fold")
            else:
                grid.add_column(Text(columns[i].title), justify="right", width=widths[i], overflow="fold")
        for row in zip(*(cells[i] for i in shown), strict=True):
            grid.add_row(*map(Text, row))  # as Text, since a name from a log is not markup
        if title:
            yield Text(f"\n{title}", style="bold")
        yield grid
        if hidden:
            yield Text(f"... and {hidden:,} more", style="dim")


def report_parts(report: Report, top: int) -> Iterator[RenderableType]:
    yield from map(Text, [headline(report), *report.notes])
    yield from map(Fitted, report_tables(report, top))


def print_reports(reports: list[Report], top: int) -> None:
    console = Console(width=output_width())
    for index, report in enumerate(reports):
        console.print(Text("\n" * bool(index) + f"{report.label} ({report.log.form})", style="bold cyan"))
        for part in report_parts(report, top):
            console.print(part)
    if len(reports) > 1:
        matches = match(reports)
        console.print(Fitted(comparison_table(reports, matches, top)))
        console.print(Text("\n".join(comparison_notes(reports, matches))))
