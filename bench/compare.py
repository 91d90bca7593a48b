"""Fail if a run is slower than a saved one. Ratios to the peers are compared, since times drift with the machine."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from bench.results import Result, Run, baseline_of, find_run, load, saved_runs
from bench.tables import aligned, hardware

# The least share of its saved ratio that each must keep. One case is noisier than a class's geometric mean.
CLASS_KEEPS = 0.9
CASE_KEEPS = 0.75
TIME_KEEPS = 0.6  # a case that has no peer, such as a compile, is judged on its time, which drifts by 30%
SMALLEST_CLASS = 3  # fewer cases average out too little noise for CLASS_KEEPS


def changes(old: Run, new: Run) -> list[tuple[str, float, float]]:
    """For each case and class in both runs: its name, new speed over old, and the least that may be."""
    saved = {result.id: result for result in old.results}
    cases, classes = [], defaultdict(list)
    for result in new.results:
        if before := saved.get(result.id):
            if common := before.peers.keys() & result.peers.keys():
                change = _ratio(result, common) / _ratio(before, common)
                cases.append((result.id, change, CASE_KEEPS))
                classes[f"class {result.bars[0][0].name} {result.dtype}"].append(change)
            elif not before.peers and not result.peers:
                cases.append((result.id, before.seconds / result.seconds, TIME_KEEPS))
    large = {name: members for name, members in classes.items() if len(members) >= SMALLEST_CLASS}
    return cases + [(name, statistics.geometric_mean(members), CLASS_KEEPS) for name, members in large.items()]


def _ratio(result: Result, peers: set[str]) -> float:
    return min(result.peers[name] for name in peers) / result.seconds


def _alike(old: Run, new: Run) -> bool:
    return all(old.setting[key] == new.setting[key] for key in ("cpu", "isa", "threads"))


def _baseline(path: Path, new: Run) -> Path:
    """The earlier run on like hardware that shares the most cases; among equals a careful one, then the latest.

    Without one, the run kept in bench/baselines.
    """
    ranked = []
    for earlier in saved_runs():
        if earlier.samefile(path):
            break
        try:
            old = load(earlier)
        except ValueError:
            continue  # other benchmarks save into this folder too
        if _alike(old, new):
            ranked.append((len(changes(old, new)), not old.setting["quick"], earlier))
    if not ranked and baseline_of(new).exists():
        return baseline_of(new)
    if not ranked:
        raise ValueError(f"no run on {hardware(new)} was saved before {path}: `pytest bench` saves one")
    return max(ranked)[-1]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("saved", nargs="?", help="path or number of the baseline (default: the fullest earlier run)")
    parser.add_argument("new", nargs="?", help="path or number of the run to judge (default: the latest)")
    args = parser.parse_args(argv)
    try:
        new_path = find_run(args.new)
        new = load(new_path)
        old_path = find_run(args.saved) if args.saved else _baseline(new_path, new)
        old = load(old_path)
        if old_path.samefile(new_path):
            raise ValueError(f"{old_path} is the run to judge: run `pytest bench` again first")
        if not _alike(old, new):
            raise ValueError(f"{old_path} ran on {hardware(old)} and {new_path} on {hardware(new)}")
        if not (found := changes(old, new)):
            raise ValueError(f"{old_path} and {new_path} have no case with a peer in common")
    except ValueError as error:
        parser.error(str(error))
    rows = [[name, f"{change - 1:+.0%}", "REGRESSED" * (change < least)] for name, change, least in found]
    print(f"{new_path} against {old_path}", *aligned([["Case", "Change", ""], *rows]), sep="\n")
    if unjudged := {result.id for result in old.results} - {name for name, _, _ in found}:
        print(f"{len(unjudged)} saved cases were not run again with the same peers, such as {min(unjudged)}")
    regressions = sum(change < least for _, change, least in found)
    print(f"Regressions: {regressions}")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(main())
