"""Record each tier's result bits and inner loops, and compare two commits.

    python -m scripts.fingerprint record FILE [--of COMMIT] [--tiers TIER ...] [-k TEXT] [--no-loops]
    python -m scripts.fingerprint compare A B [--tiers TIER ...] [-k TEXT] [--no-loops]

A and B are each a recorded file, a commit, or "." for this checkout. This checkout's cases run against that commit's
zenjit, so they use public names only. Bits that differ give exit status 1; loops that differ are only listed.
Tiers that this CPU lacks are emulated, and have bits but no loops. Compare only records made on one kind of CPU.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import zenjit as zj
from scripts.paths import PATHS
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in
from zenjit.kernels.simd import TIERS  # the one private name, for emulation; every commit must keep it

ROOT = Path(__file__).parents[1]
# What each draw from the table varies. Plain draws share their kernels, so they are nearly free.
DRAWS = [(), (), (), (), ("type",), ("variant",), ("type", "post_ops", "variant")]
INVARIANT = ("linear", "attention")  # paths that `batch_invariant` changes run both ways

Record = dict[str, dict[str, dict[str, Any]]]  # tier: case: its "inputs", its "bits" or "error", and its "loops"


def drawn(name: str, seed: int, varied: tuple[str, ...]) -> partial:
    problem = CASES[name](Source.seeded(seed, varied=varied, least=1))
    return partial(problem.operator, **problem.arguments)


def cases() -> Iterator[tuple[str, partial, dict[str, Any]]]:
    """A name, what makes the call, and its options. Seeds come from names, so a new case changes no other."""
    for name in CASES:
        for number, varied in enumerate(DRAWS):
            label = f"{name} #{number}"
            yield label, partial(drawn, name, zlib.crc32(label.encode()), varied), {}
    for name, path in PATHS.items():
        seed = zlib.crc32(name.encode())
        yield name, partial(path, np.random.default_rng(seed)), {}
        if name.startswith(INVARIANT):
            yield f"{name}, invariant", partial(path, np.random.default_rng(seed)), {"batch_invariant": True}


def digest(items: Any) -> str:
    found = hashlib.sha256()
    for array in arrays_in(items):
        found.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return found.hexdigest()[:16]


def inner_loops(assembly: str) -> list[str]:
    """The innermost loops of the first function, each as its counts of mnemonics, in no particular order."""
    lines = [line.split() for line in assembly.partition(".Lfunc_end")[0].splitlines() if line.strip()]
    labels = {words[0][:-1]: i for i, words in enumerate(lines) if words[0].endswith(":")}
    loops = {(labels[words[-1]], i) for i, words in enumerate(lines) if labels.get(words[-1], i) < i}
    found = []
    for start, end in loops:
        if not any(start <= a and b <= end for a, b in loops - {(start, end)}):
            names = (words[words[0] == "{vex}"] for words in lines[start : end + 1])
            counts = Counter(name for name in names if re.fullmatch(r"[a-z][\w.]*", name))
            found.append(f"{counts.total()}: " + " ".join(f"{n}*{name}" for name, n in sorted(counts.items())))
    return sorted(found)


def fingerprint(make: partial, listings: dict[str, list[str]] | None) -> dict[str, Any]:
    """`listings` keeps the loops of each kernel seen, since a listing costs a compile; None asks for no loops."""
    try:
        call = make()
        given = [*call.args, *call.keywords.values()]
        found: dict[str, Any] = {"inputs": digest(given)}
        result = call()
    except Exception as error:  # an older commit may lack an operator or refuse an argument
        return {"error": f"{type(error).__name__}: {error}"}
    if not arrays_in(result):
        raise TypeError(f"{call.func.__name__} returned no array, but a {type(result).__name__}")
    found["bits"] = digest([result, given])  # an operator may update an argument
    if listings is not None:
        try:
            plan = zj.explain(call.func, *call.args, **call.keywords)
        except ValueError:  # these arguments need no kernel
            return found
        if plan.name not in listings:
            listings[plan.name] = inner_loops(plan.asm)
        found["loops"] = listings[plan.name]
    return found


def record(tiers: list[str], text: str, loops: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    real = zj.available_isas()
    for tier in tiers:
        isa = tier if tier in real else TIERS[tier].emulated_on(TIERS[real[-1]])
        listings: dict[str, list[str]] | None = {} if loops and tier in real else None
        found = {}
        for name, make, options in cases():
            if text in name:
                with zj.options(isa=isa, threads=2, **options):
                    found[name] = fingerprint(make, listings)
        errors = sum("error" in case for case in found.values())
        print(f"{tier}: {len(found)} cases, of which {errors} raised", file=sys.stderr)
        yield tier, found


def record_commit(commit: str, tiers: list[str], text: str, loops: bool) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        archive = ["git", "archive", commit, "zenjit", "kernels", "dispatch"]
        files = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x"], cwd=folder, input=files, check=True)
        # Python looks in the working folder first, so zenjit comes from there and the cases from here.
        command = [sys.executable, "-m", "scripts.fingerprint", "record", "found.json", "-k", text, "--tiers", *tiers]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
        subprocess.run(command if loops else [*command, "--no-loops"], cwd=folder, env=environment, check=True)
        return json.loads(Path(folder, "found.json").read_text())


def compare(a: Record, b: Record) -> int:
    """Print what differs, and count the results of `a` that `b` does not have bit for bit."""
    same = wrong = 0
    loops: dict[tuple[str, ...], list[str]] = {}
    for tier, old_cases in a.items():
        for name, old in old_cases.items():
            new = b.get(tier, {}).get(name, {"error": "not recorded"})
            if "error" in old:
                print(f"not compared  {tier}: {name}: {old['error']}")
            elif old["bits"] == new.get("bits"):
                same += 1
            else:
                wrong += 1
                why = new.get("error") or ("bits differ" if old["inputs"] == new["inputs"] else "inputs differ")
                print(f"DIFFERENT     {tier}: {name}: {why}")
            if "loops" in old and "loops" in new and old["loops"] != new["loops"]:
                before, after = Counter(old["loops"]), Counter(new["loops"])
                change = *(f"  - {loop}" for loop in before - after), *(f"  + {loop}" for loop in after - before)
                loops.setdefault(change, []).append(f"{tier}: {name}")
    for change, names in loops.items():
        print(f"loops differ  {names[0]}" + (f" (and {len(names) - 1} more)" if names[1:] else ""), *change, sep="\n")
    print(f"{same} results are the same and {wrong} differ; loops differ in {sum(map(len, loops.values()))} cases")
    if not same + wrong:
        raise SystemExit("nothing was compared")
    return wrong


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("file", type=Path)
    recording.add_argument("--of", default=".", metavar="COMMIT")
    comparing.add_argument("sides", nargs=2, metavar="FILE_OR_COMMIT")
    for command in recording, comparing:
        command.add_argument("--tiers", nargs="+", choices=list(TIERS), help="by default those of A, or else all")
        command.add_argument("-k", default="", metavar="TEXT", help="only the cases whose names contain this")
        command.add_argument("--no-loops", dest="loops", action="store_false", help="record only the bits")
    given = parser.parse_args(argv)

    def obtain(side: str, tiers: list[str] | None) -> Record:
        if not Path(side).is_file():
            how = tiers or list(TIERS), given.k, given.loops
            return dict(record(*how)) if side == "." else record_commit(side, *how)
        stored = json.loads(Path(side).read_text())
        if missing := set(tiers or ()) - set(stored):
            parser.error(f"{side} has no record of {', '.join(sorted(missing))}")
        return {t: {name: case for name, case in stored[t].items() if given.k in name} for t in tiers or stored}

    if given.command == "record":
        given.file.write_text(json.dumps(obtain(given.of, given.tiers), indent=1))
        return 0
    first = obtain(given.sides[0], given.tiers)
    return 1 if compare(first, obtain(given.sides[1], list(first))) else 0


if __name__ == "__main__":
    sys.exit(main())
