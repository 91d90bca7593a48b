"""Print a saved run as Markdown tables, and draw its ratios."""

import argparse
import sys
from pathlib import Path

from bench import headlines, tables
from bench.results import Run, find_run, keep, load


def render(run: Run, *, cases: bool = True) -> str:
    blocks = [tables.markdown(tables.class_rows(run.results)), [f"- {note}" for note in tables.notes(run)]]
    if cases:
        blocks.append(tables.markdown(tables.case_rows(run.results)))
    return "\n\n".join("\n".join(block) for block in blocks)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("runs", nargs="*", help="paths or numbers (default: the latest); a later run's cases win")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the headlines into this .svg or .png")
    parser.add_argument("--classes", action="store_true", help="leave out the table of single cases")
    parser.add_argument("--headlines", action="store_true", help="print only the manual's headlines")
    parser.add_argument("--keep", action="store_true", help="also write the run to bench/baselines, as its CPU's")
    args = parser.parse_args(argv)
    try:
        runs = [load(find_run(name)) for name in args.runs or [None]]
        if len(settings := {tables.hardware(run) for run in runs}) > 1:
            raise ValueError(f"the runs differ: {' and '.join(sorted(settings))}")
        run = Run(list({result.id: result for run in runs for result in run.results}.values()), runs[-1].setting)
        if args.chart:
            headlines.draw(run, args.chart)
        if args.keep:
            print(f"Kept as {keep(run)}", file=sys.stderr)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(headlines.render(run) if args.headlines else render(run, cases=not args.classes))


if __name__ == "__main__":
    main()
