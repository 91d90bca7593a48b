"""Measured cases, as a run saves them, and the verdict on each bar."""

import json
import re
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from bench.case import Bar

STORAGE = Path(".benchmarks")
BASELINES = Path(__file__).with_name("baselines")


@dataclass(frozen=True)
class Result:
    id: str
    dtype: str
    bars: list[tuple[Bar, int]]  # each with the number of cases its class has in the table
    seconds: float
    peers: dict[str, float]  # seconds per call
    absent: dict[str, str] = field(default_factory=dict)  # peers that could not run, and why
    rate: float | None = None  # GOPS, or GB/s where the limit is "memory"
    limit: str = ""  # a dtype, for its peak, or "memory"
    share: float | None = None
    peer_types: dict[str, str] = field(default_factory=dict)  # what each peer computed on
    handicap: str = ""  # why the ratio is no win

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def rival(self) -> str:
        """The fastest peer's library and type."""
        name = self.fastest_peer or ""
        return f"{name.partition(' (')[0]} {self.peer_types.get(name, '')}".strip()

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.seconds if self.peers else None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "fastest_peer": self.fastest_peer, "ratio": self.ratio}

    @classmethod
    def from_json(cls, info: dict[str, Any]) -> "Result":
        values = {entry.name: info[entry.name] for entry in fields(cls) if entry.name in info}
        return cls(**{**values, "bars": [(Bar(**bar), size) for bar, size in info["bars"]]})


@dataclass(frozen=True)
class Run:
    results: list[Result]
    setting: dict[str, Any]  # cpu, isa, threads, quick, versions


@dataclass(frozen=True)
class Verdict:
    """How one class did in one dtype, in its bar's metric."""

    bar: Bar
    dtype: str
    values: dict[str, float]  # by case
    size: int  # cases in the table; more than were measured after -k or a failure
    lacks_peers: bool  # a peer that might have been the fastest was not installed or was left out
    rivals: list[str]  # each case's fastest peer, with its type
    handicaps: list[str]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.values.values())

    @property
    def worst(self) -> str:
        return (max if self.bar.metric == "seconds" else min)(self.values, key=self.values.__getitem__)

    @property
    def met(self) -> bool | None:
        bar, worst = self.bar, self.values[self.worst]
        if bar.target is None:
            return None
        if bar.metric == "seconds":
            return worst < bar.target
        return self.mean >= bar.target and (bar.metric == "share" or worst >= bar.floor)


def verdicts(results: list[Result]) -> list[Verdict]:
    classes: dict[tuple[Bar, str, int], list[Result]] = defaultdict(list)
    for result in results:
        for bar, size in result.bars:
            if getattr(result, bar.metric) is not None:
                classes[bar, result.dtype, size].append(result)
    found = []
    for (bar, dtype, size), members in classes.items():
        reasons = {reason for member in members for reason in member.absent.values()}
        lacks_peers = bar.metric == "ratio" and bool(reasons & {"not installed", "left out by --peers"})
        values = {member.id: getattr(member, bar.metric) for member in members}
        compared = members if bar.metric == "ratio" else []
        rivals = [member.rival for member in compared]
        handicaps = sorted({member.handicap for member in compared} - {""})
        found.append(Verdict(bar, dtype, values, size, lacks_peers, rivals, handicaps))
    return found


def saved_runs() -> list[Path]:
    """Oldest first: pytest-benchmark numbers its files."""
    return sorted(STORAGE.glob("*/[0-9]*.json"), key=lambda path: path.name)


def find_run(name: str | None) -> Path:
    """A run by its path or its number, or the latest."""
    if name and Path(name).is_file():
        return Path(name)
    matches = [path for path in saved_runs() if not name or path.name.startswith(f"{name.zfill(4)}_")]
    if not matches:
        raise ValueError(f"no saved run {f'{name!r} ' if name else ''}in {STORAGE}/: `pytest bench` saves one")
    return matches[-1]


def baseline_of(run: Run) -> Path:
    """Where the latest run on this CPU, tier and thread count is kept."""
    name = "{cpu} {isa} {threads}".format(**run.setting).lower()
    return BASELINES / ("-".join(re.findall(r"\w+", re.sub(r"\((r|tm)\)|processor|cpu", "", name))) + ".json")


def keep(run: Run) -> Path:
    """Write a run as its CPU's baseline: a line for each case, with four digits and without the single rounds."""
    if run.setting["quick"]:
        raise ValueError("a --quick run is too noisy to keep")

    def line(result: Result) -> str:
        given = {name: value for name, value in asdict(result).items() if value or name == "peers"}
        short = json.loads(json.dumps(given), parse_float=lambda text: float(f"{float(text):.4g}"))
        return json.dumps({**short, "bars": given["bars"]}, separators=(",", ":"))

    path, cases = baseline_of(run), ",\n".join(map(line, run.results))
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"machine_info": {json.dumps(run.setting)}, "cases": [\n{cases}\n]}}\n')
    return path


def load(path: Path) -> Run:
    try:
        saved = json.loads(path.read_text())
        cases = saved["cases"] if "cases" in saved else [entry["extra_info"] for entry in saved["benchmarks"]]
        if len(cases) > 1 and not cases[-1]:  # the run was interrupted in this case
            cases.pop()
        return Run([Result.from_json(case) for case in cases], saved["machine_info"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a run saved by `pytest bench`: {error!r}") from error
