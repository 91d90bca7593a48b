"""The project of docs/tracking.md, run as its CI job does. Its clock counts calls, so no timing decides anything."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import ROOT

PAGE = (ROOT / "docs" / "tracking.md").read_text()
CLOCK = """
import zenjit as zj

seconds = 0.0

def now():
    global seconds
    seconds += 2**-30
    return seconds

def tick(function):
    def counted(*args, **kwargs):
        global seconds
        seconds += 2**-10
        return function(*args, **kwargs)
    return counted

from zenjit.dispatch.runtime import pool
zj.linear(*[zj.asarray([[1.0]]).astype("float32")] * 2)
pool.launch = tick(pool.launch)
"""


def test_the_pages_job_fails_on_a_regression_and_warns_across_settings(tmp_path):
    pytest.importorskip("pytest_benchmark")
    for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    (tmp_path / "clock.py").write_text(CLOCK)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p benchmark -p no:cacheprovider --benchmark-timer=clock.now --benchmark-max-time=0.001",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "ZENJIT_NUM_THREADS": "1",
    }
    for name in [name for name in environment if name.startswith("PYTEST_XDIST")]:
        del environment[name]

    def run(script, **more):
        return subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment | more, capture_output=True, text=True, timeout=300
        )

    commit = "git add '*.py' && git -c user.name=test -c user.email=test@example.com commit -qm . && git rev-parse HEAD"
    base = run(f"git init -q && {commit}").stdout.strip()
    with (tmp_path / "model.py").open("a") as model:  # twice the launches
        model.write("\nonce = block\ndef block(*arguments):\n    once(*arguments)\n    return once(*arguments)\n")
    change = run(commit).stdout.strip()

    script = textwrap.dedent(re.search(r"run: \|\n(.*?)```", PAGE, re.DOTALL)[1])
    assert all(line in PAGE.partition("## In CI")[0] for line in script.splitlines() if line.startswith("pytest"))
    job = run(script, BASE=base, GITHUB_SHA=change)
    assert job.returncode and "2 passed" in job.stdout, job.stdout
    assert re.findall(r"(test_\w+) \S+ - Field 'min' has failed", job.stderr) == ["test_block"]
    assert "not comparable" not in job.stdout and "1 thread(s); zenjit 0." in job.stdout
    assert re.search(r"^test_linear +\w+ +393,216 +8\.6 +0\.4 +[\d.]+ +float32$", job.stdout, re.MULTILINE), job.stdout

    (saved,) = tmp_path.glob(".benchmarks/*/*_base.json")
    data = json.loads(saved.read_text())
    info = data["benchmarks"][1]["extra_info"]
    assert (info["flops"], info["bytes"]) == (2 * 64 * 256 * 256, 4 * (2 * 64 * 256 + 256 * 256 + 256))
    assert info["kernel"] == data["benchmarks"][0]["extra_info"]["kernel"] and info["share"] > 0
    data["benchmarks"][0]["extra_info"].update(cpu="an abacus", isa="beads", threads=9)
    saved.write_text(json.dumps(data))
    again = run(script.splitlines()[-1] + " -k linear")
    assert again.returncode == 0, again.stderr
    assert re.search(
        "UserWarning: .* CPU an abacus, now .*; ISA tier beads, now .*; thread count 9, now 1", again.stdout
    )
