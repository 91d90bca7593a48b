"""What `tune` returns: the best candidate, a table and a plot. Users' text is never taken for markup."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

_MAX_VALUE, _MAX_PROBLEM = 40, 160  # characters that are shown; the rows keep everything


def _shown(text: str, most: int) -> str:
    """On one line, with no control characters."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))
    return text if len(text) <= most else text[: most - 3] + "..."


def _label(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 4:
        return f"{value.dtype}{list(value.shape)}"
    return _shown(str(getattr(value, "__name__", value)), _MAX_VALUE)


def _unit(seconds: float) -> tuple[str, float]:
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)


class Table(list[dict[str, Any]]):
    """A dict for each candidate, fastest first: `candidate`, and `seconds` or `problem`, of which one is None."""

    def _table(self) -> Any:
        from ..profiler import tables

        best = min((row["seconds"] for row in self if row["seconds"] is not None), default=0.0)
        (unit, factor), problems = _unit(best), any(row["problem"] for row in self)
        columns = [tables.Column(_label(name), "text") for name in (self[0]["candidate"] if self else ())]
        columns += [tables.Column(unit, "ms"), tables.Column("Ratio", "speedup")]
        rows = [
            [
                *map(_label, row["candidate"].values()),
                *([None, None] if row["seconds"] is None else [row["seconds"] * factor, row["seconds"] / (best or 1)]),
                *[_shown(row["problem"] or "", _MAX_PROBLEM)] * problems,
            ]
            for row in self
        ]
        return tables.Table("", columns + [tables.Column("Problem", "text")] * problems, rows)

    def __repr__(self) -> str:
        from ..profiler import text

        return text.plain(text.Fitted(self._table()))

    def _repr_html_(self) -> str:
        from ..profiler import summary

        return summary.as_html(self._table())


@dataclass(frozen=True, repr=False)
class Tuning:
    table: Table

    @property
    def best(self) -> dict[str, Any]:
        """The fastest candidate's value for each name of the space."""
        return dict(self.table[0]["candidate"])

    def plot(self, top: int = 24, *, ax: Any = None) -> Any:
        """A bar chart of the first `top` rows of the table, as a matplotlib figure."""
        from ..profiler.summary import BLUE, bar_axes, check_top

        rows, best = self.table[: check_top(top)], self.table[0]["seconds"]
        (unit, factor), ax = _unit(best), bar_axes(ax, len(rows))
        times = [(row["seconds"] or 0.0) * factor for row in rows]
        bars = ax.barh(range(len(rows)), times, color=["#D9822B"] + [BLUE] * (len(rows) - 1))
        notes = [
            _shown(row["problem"], 60) if row["problem"] else f"{time:.3g} {unit}, {row['seconds'] / (best or 1):.2f}x"
            for row, time in zip(rows, times, strict=True)
        ]
        for row, note in zip(rows, ax.bar_label(bars, notes, padding=4, parse_math=False), strict=True):
            if row["problem"]:
                note.set_color("#B3261E")
        ax.set_yticks(range(len(rows)), [_choice(row["candidate"]) for row in rows], parse_math=False)
        ax.set_xlabel(f"{unit} for a call")
        ax.set_title(f"{len(rows)} of {len(self.table)} candidates, fastest first")
        return ax.figure

    def __repr__(self) -> str:
        return f"best: {_choice(self.best)}\n\n{self.table!r}"

    def _repr_html_(self) -> str:
        return f"<p>Best: <code>{escape(_choice(self.best))}</code></p>{self.table._repr_html_()}"


def _choice(candidate: dict[str, Any]) -> str:
    return ", ".join(f"{_label(name)}={_label(value)}" for name, value in candidate.items()) or "as given"
