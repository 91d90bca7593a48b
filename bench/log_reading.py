"""Times `zenjit profile` on long logs: `python -m bench.log_reading [--lines N] [KIND ...]`.

The bar is a million lines in 15 s and 500 MiB. Each log repeats a test log's records, with new times.
"""

import argparse
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path

LOGS = Path(__file__).parent.parent / "tests" / "profiler" / "logs"
SECONDS, MIB = 15, 500
_COMMAND = """
import argparse, sys
from zenjit._profiler import command
parser = argparse.ArgumentParser()
command.add_arguments(parser)
sys.exit(command.run(parser.parse_args()))
"""


def _text(name: str) -> str:
    return gzip.decompress((LOGS / name).read_bytes()).decode()


def _retimed(lines: list[str]) -> Iterator[str]:
    for before, unit in cycle(re.split(r"[\d.e-]+(ms|)$", line)[:2] for line in lines):
        yield f"{before}{random.random():.6f}{unit}\n"


def zendnn() -> Iterator[str]:
    return _retimed(_text("zendnn.log.gz").splitlines())


def onednn() -> Iterator[str]:
    return _retimed([line for line in _text("onednn.log.gz").splitlines() if ",exec," in line])


def shapes() -> Iterator[str]:
    """No pattern, and a hundred thousand distinct shapes."""
    line = next(line for line in onednn() if "inner_product" in line)
    return (line.replace("mb12", f"mb{random.randint(1, 100_000)}") for _ in count())


def trace() -> Iterator[str]:
    """A bare list, an event to a line. Like a trace whose process was killed, it has no closing bracket."""
    events = [event for event in json.loads(_text("torch-trace.json.gz"))["traceEvents"] if event["ph"] == "X"]
    yield "[\n"
    for repeat in count():
        yield from (json.dumps({**event, "ts": event["ts"] + repeat * 1e6}) + ",\n" for event in events)


def main() -> int:
    kinds = {kind.__name__: kind for kind in (zendnn, onednn, shapes, trace)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(kinds), help=", ".join(kinds))
    parser.add_argument("--lines", type=int, default=1_000_000)
    args = parser.parse_args()
    random.seed(0)
    met = True
    for kind in args.kinds:
        with tempfile.NamedTemporaryFile("w") as log:
            log.writelines(islice(kinds[kind](), args.lines))
            log.flush()
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-c", _COMMAND, log.name], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, mib = time.perf_counter() - start, usage.ru_maxrss / 1024
        print(
            f"{kind:8}{args.lines:>12,} lines {seconds:6.1f} s {mib:5.0f} MiB", "FAILED" if status else "", flush=True
        )
        scale = max(1, args.lines / 1e6)
        met &= not status and seconds < SECONDS * scale and mib < MIB * scale
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
