"""Print a saved run as Markdown tables, and draw its ratios."""

import argparse
import sys
from pathlib import Path

from bench import headlines, tables
from bench.results import Run, find_run, keep, load, verdicts


def render(run: Run, *, cases: bool = True) -> str:
    blocks = [tables.markdown(tables.class_rows(run.results)), [f"- {note}" for note in tables.notes(run)]]
    if cases:
        blocks.append(tables.markdown(tables.case_rows(run.results)))
    return "\n\n".join("\n".join(block) for block in blocks)


def draw(run: Run, path: Path) -> None:
    """A row per class that has a ratio bar: every case as a dot, their geometric mean, and the bar."""
    from matplotlib.figure import Figure

    rows = [verdict for verdict in verdicts(run.results) if verdict.bar.metric == "ratio"]
    if not rows:
        raise ValueError("the run has no ratios to draw")
    dots = [(ratio, y) for y, row in enumerate(rows) for ratio in row.values.values()]
    marks = [
        ("case", [dot for dot in dots if dot[0] >= 1], {"color": "tab:blue", "alpha": 0.5, "s": 20}),
        ("slower case", [dot for dot in dots if dot[0] < 1], {"color": "tab:orange", "alpha": 0.8, "s": 20}),
        ("geometric mean", [(row.mean, y) for y, row in enumerate(rows)], {"color": "k", "marker": "D", "s": 22}),
        (
            "bar",
            [(row.bar.target, y) for y, row in enumerate(rows) if row.bar.target],
            {"color": "tab:red", "marker": "|", "s": 160},
        ),
    ]
    figure = Figure(figsize=(9, 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, points, style in marks:
        axes.scatter([x for x, _ in points], [y for _, y in points], label=label, zorder=3, **style)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    ticks = [2.0**power for power in range(-10, 11)] + [0.7, 1.5, 3] * bool(high / low < 40)
    axes.set_xticks(sorted(ticks), [f"{tick:.2g}x" if tick < 10 else f"{tick:.0f}x" for tick in sorted(ticks)])
    axes.set_yticks(range(len(rows)), [tables.class_name(row) + " (no win)" * bool(row.handicaps) for row in rows])
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.4, -0.6), title=tables.hardware(run))
    axes.set_xlabel("Fastest peer's time over zenjit's (right of 1x, zenjit is faster)")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("runs", nargs="*", help="paths or numbers (default: the latest); a later run's cases win")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios into this .svg or .png")
    parser.add_argument("--classes", action="store_true", help="leave out the table of single cases")
    parser.add_argument("--headlines", action="store_true", help="print the README's table instead")
    parser.add_argument("--keep", action="store_true", help="also write the run to bench/baselines, as its CPU's")
    args = parser.parse_args(argv)
    try:
        runs = [load(find_run(name)) for name in args.runs or [None]]
        if len(settings := {tables.hardware(run) for run in runs}) > 1:
            raise ValueError(f"the runs differ: {' and '.join(sorted(settings))}")
        run = Run(list({result.id: result for run in runs for result in run.results}.values()), runs[-1].setting)
        if args.chart:
            draw(run, args.chart)
        if args.keep:
            print(f"Kept as {keep(run)}", file=sys.stderr)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(headlines.render(run) if args.headlines else render(run, cases=not args.classes))


if __name__ == "__main__":
    main()
