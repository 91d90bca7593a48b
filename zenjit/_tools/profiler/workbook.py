"""Reports as an Excel workbook with charts."""

from typing import IO, Any

import xlsxwriter

from .compare import match
from .report import Report
from .tables import Cell, Column, Table, comparison_notes, comparison_table, headline, report_tables

_FORMATS = {
    "text": "@",
    "count": "General",
    "ms": "#,##0.0000",
    "rate": "#,##0.0",
    "percent": "0.0",
    "speedup": '0.00"x"',
}
_COLOURS = ["#2F6690", "#E08E2B", "#4C9F70", "#B5485D", "#7D6BB0", "#6B7280"]
_BARS = 12  # rows in a chart; more are not legible
_MAX_ROWS = 100_000  # per sheet: Excel's own limit is ten times this, but such a sheet takes minutes to write
_BAR_COLUMNS = {"By operator": ["Total ms"], "By shape": ["Total ms"], "Replay": ["Total ms", "zenjit ms"]}


class _Workbook:
    def __init__(self, out: IO[bytes]) -> None:
        self.book = xlsxwriter.Workbook(out)
        self._formats, self._heads = {}, {}
        for kind, form in _FORMATS.items():
            # On the right, the indent keeps a title clear of the filter's button, and the figures under it.
            place = {"align": "left", "indent": 1} if kind == "text" else {"align": "right", "indent": 2}
            self._formats[kind] = self.book.add_format({**place, "num_format": form})
            self._heads[kind] = self.book.add_format(
                {**place, "bold": True, "font_color": "white", "bg_color": _COLOURS[0]}
            )

    def sheet(self, name: str, table: Table, notes: list[str]) -> Any:
        """A sheet with the table at its top and the notes below."""
        sheet = self.book.add_worksheet(name)
        rows = table.rows
        if table.hidden:
            notes = [f"... and {table.hidden:,} more", *notes]
        for x, column in enumerate(table.columns):
            sheet.write_string(0, x, column.title, self._heads[column.kind])
            widest = len(column.title) + 2  # and the filter's button
            for y, row in enumerate(rows, 1):
                if isinstance(cell := row[x], str):
                    sheet.write_string(y, x, cell, self._formats["text"])  # never as a formula or a link
                    widest = max(widest, len(cell))
                elif cell is not None:
                    sheet.write_number(y, x, cell, self._formats[column.kind])
            sheet.set_column(x, x, min(max(widest + 4, 14), 64))
        for y, note in enumerate(notes, len(rows) + 2):
            sheet.write_string(y, 0, note)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(rows), len(table.columns) - 1)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)
        return sheet

    def chart(self, sheet: Any, table: Table, title: str, series: list[str], unit: str, rows: int = _BARS) -> Any:
        """Bars for the first rows of the columns titled `series`."""
        titles = [column.title for column in table.columns]
        rows = min(rows, len(table.rows))
        chart = self.book.add_chart({"type": "bar"})
        for i, x in enumerate(map(titles.index, series)):
            chart.add_series(
                {
                    "name": [sheet.name, 0, x],
                    "categories": [sheet.name, 1, 0, rows, 0],
                    "values": [sheet.name, 1, x, rows, x],
                    "fill": {"color": _COLOURS[i % len(_COLOURS)]},
                    "gap": 50,
                }
            )
        chart.set_title({"name": title, "name_font": {"size": 12}})
        chart.set_legend({"position": "bottom"} if len(series) > 1 else {"none": True})
        grid = {"visible": True, "line": {"color": "#E5E7EB"}}
        chart.set_x_axis({"name": unit, "min": 0, "num_format": "General", "major_gridlines": grid})
        chart.set_y_axis({"reverse": True, "crossing": "max"})
        chart.set_size({"width": 900, "height": 140 + rows * (14 + 10 * len(series))})
        return chart


def _labelled(table: Table) -> Table:
    """With operator and shape in one first column too, from which a chart takes its labels."""
    if len(table.columns) < 2 or table.columns[1].title != "Shape":
        return table
    rows = [[f"{row[0]} {row[1]}".strip(), *row] for row in table.rows]
    return Table(table.title, [Column("Call", "text"), *table.columns], rows, table.hidden)


def _summary(reports: list[Report]) -> Table:
    columns = [Column(title, "text") for title in ("Log", "Format")]
    columns += [Column(title, "count") for title in ("Iterations", "Reported", "Skipped lines")]
    columns += [Column("Total ms", "ms"), Column("Creation ms", "ms")]
    return Table(
        "Summary",
        columns,
        [[r.label, r.log.form, r.iterations, r.iteration, r.log.skipped, r.total_ms, r.creation_ms] for r in reports],
    )


def write_xlsx(reports: list[Report], out: IO[bytes]) -> None:
    workbook = _Workbook(out)
    notes = [f"{report.label}: {note}" for report in reports for note in (headline(report), *report.notes)]
    summary = workbook.sheet("Summary", _summary(reports), notes)
    charts = []
    if len(reports) > 1:
        matches = match(reports)
        table = _labelled(comparison_table(reports, matches, _MAX_ROWS))
        sheet = workbook.sheet("Comparison", table, comparison_notes(reports, matches))
        if shared := sum(found.calls.count(None) < len(reports) - 1 for found in matches):
            series = [f"{report.label} ms" for report in reports]
            charts.append(workbook.chart(sheet, table, "Shared shapes", series, "ms per call", min(shared, _BARS)))
    for index, report in enumerate(reports, 1):
        tables = [_labelled(table) for table in report_tables(report, _MAX_ROWS)]
        if report.iteration_ms:
            columns = [Column("Iteration", "count"), Column("Total ms", "ms")]
            times: list[list[Cell]] = [[i, ms] for i, ms in enumerate(report.iteration_ms[:_MAX_ROWS], 1)]
            tables.append(Table("Iterations", columns, times, len(report.iteration_ms) - len(times)))
        for table in tables:
            # Numbered, not named: a label may be too long for a sheet's name, or hold what Excel forbids there.
            name = f"{table.title} {index}" if len(reports) > 1 else table.title
            sheet = workbook.sheet(name, table, [f"Log: {report.label}"])
            if series := _BAR_COLUMNS.get(table.title, []):
                charts.append(workbook.chart(sheet, table, f"{table.title}: {report.label}", series, "ms"))
    row, breaks = len(reports) + len(notes) + 3, []
    for chart in charts:
        summary.insert_chart(row, 0, chart)
        row += chart.height // 20 + 2  # a row is 20 pixels high
        breaks.append(row - 1)
    summary.set_portrait()
    summary.set_h_pagebreaks(breaks[2::3])
    workbook.book.close()
