"""A run as rows of text, for the terminal and for Markdown."""

from collections import Counter

from bench.case import SHORT_NAMES, Bar
from bench.results import Result, Run, Verdict, verdicts

Rows = list[list[str]]  # the first is the header


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}" if seconds * scale >= 999 else f"{seconds * scale:.3g} {unit}"


def figure(value: float | None, metric: str) -> str:
    if value is None:
        return "-"
    return {"ratio": f"{value:.2f}x", "share": f"{value:.0%}", "seconds": duration(value)}[metric]


def goal(bar: Bar) -> str:
    if bar.target is None:
        return "none"
    return {"ratio": "{}", "share": "{} of limit", "seconds": "under {}"}[bar.metric].format(
        figure(bar.target, bar.metric)
    )


def class_name(verdict: Verdict) -> str:
    return verdict.bar.of(verdict.dtype)


def caveats(verdict: Verdict) -> list[str]:
    """Whatever keeps a class's figure from being the whole truth."""
    partial = ["some cases"] * (len(verdict.values) < verdict.size) + ["some peers"] * verdict.lacks_peers
    return partial + [f"no win: {why}" for why in verdict.handicaps]


def rivals(found: list[Verdict]) -> str:
    """The peers that were fastest in these classes, the most often first."""
    return ", ".join(name for name, _ in Counter(name for verdict in found for name in verdict.rivals).most_common())


def outcome(verdict: Verdict) -> str:
    doubts = ", ".join(caveats(verdict))
    return {None: "-", True: "met", False: "NOT MET"}[verdict.met] + (f" ({doubts})" if doubts else "")


def case_rows(results: list[Result]) -> Rows:
    rows = [["Case", "zenjit", "Fastest peer", "Its time", "Ratio", "Rate", "Share of limit"]]
    for result in results:
        peer = result.fastest_peer
        rate = f"{result.rate:.1f} {'GB/s' if result.limit == 'memory' else 'GOPS'}" if result.rate else "-"
        share = f"{result.share:.0%} {SHORT_NAMES.get(result.limit, result.limit)}" if result.share else "-"
        rival = [result.rival, duration(result.peers[peer])] if peer else ["-", "-"]
        rows.append([result.id, duration(result.seconds), *rival, figure(result.ratio, "ratio"), rate, share])
    return rows


def class_rows(results: list[Result]) -> Rows:
    rows = [["Class", "Cases", "Geomean", "Worst", "Worst case", "Bar", "Verdict"]]
    for verdict in verdicts(results):
        metric, count = verdict.bar.metric, f"{len(verdict.values)}/{verdict.size}"
        mean, worst = figure(verdict.mean, metric), figure(verdict.values[verdict.worst], metric)
        rows.append([class_name(verdict), count, mean, worst, verdict.worst, goal(verdict.bar), outcome(verdict)])
    if any(result.peer_types for result in results):  # older runs did not save them
        for row, names in zip(rows, ["Fastest peers", *(rivals([v]) or "-" for v in verdicts(results))], strict=True):
            row.insert(1, names)
    return rows


def hardware(run: Run) -> str:
    return "{cpu}, {isa}, {threads} threads".format(**run.setting) + ", quick run" * run.setting["quick"]


def notes(run: Run) -> list[str]:
    """What a reader needs beside the tables: the machine, its limits, and every peer that did not run."""
    lines = [hardware(run) + ". " + ", ".join(f"{name} {version}" for name, version in run.setting["versions"].items())]
    limits = {result.limit: result.rate / result.share for result in run.results if result.rate and result.share}
    if limits:
        units = (f"{name} {rate:.0f} {'GB/s' if name == 'memory' else 'GOPS'}" for name, rate in limits.items())
        lines.append("Limits measured in this run: " + ", ".join(units))
    if not run.setting["versions"].keys() & {"torch", "onnxruntime"}:
        lines.append("No peers are installed, so ratios are against NumPy alone. The `peers` extra has the others.")
    absences = Counter(absence for result in run.results for absence in result.absent.items())
    lines += [f"Did not run in {count} of the cases: {peer}: {why}" for (peer, why), count in sorted(absences.items())]
    return lines


def aligned(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def markdown(rows: Rows) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]]
