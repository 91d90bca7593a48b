"""scripts/fingerprint.py sees a changed bit and a changed loop, and nothing else."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import zenjit as zj
from scripts import fingerprint
from tests.support import ROOT

CASE = "linear packed, 24 columns"
ONLY = ["--tiers", zj.available_isas()[-1], "-k", CASE]
LOOPS = """
.LBB0_1:
    movq %rax, %rcx
.LBB0_2:
    vfmadd231ps %ymm1, %ymm2, %ymm3
    {vex} vpdpbusd %ymm1, %ymm2, %ymm4
    .p2align 4
    vfmadd231ps %ymm1, %ymm2, %ymm5
    jne .LBB0_2
    jne .LBB0_1
.Lfunc_end0:
.LBB0_1:
    jmp .LBB0_1
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("fingerprint") / "record.json"
    assert fingerprint.main(["record", str(path), *ONLY]) == 0
    return path


def test_loops_are_the_innermost_of_the_first_kernel():
    assert fingerprint.inner_loops(LOOPS) == ["4: 1*jne 2*vfmadd231ps 1*vpdpbusd"]


def test_one_changed_bit_fails(recorded, monkeypatch, capsys):
    command, linear = ["compare", str(recorded), ".", *ONLY, "--no-loops"], zj.linear
    assert fingerprint.main(command) == 0

    def off_by_one_bit(*arguments):
        result = linear(*arguments)
        result.view(np.uint32)[-1, -1] ^= 1
        return result

    monkeypatch.setattr(zj, "linear", off_by_one_bit)
    assert fingerprint.main(command) == 1 and f"{CASE}: bits differ" in capsys.readouterr().out
    monkeypatch.setattr(zj, "linear", lambda *arguments: 1 / 0)
    assert fingerprint.main(command) == 1 and "ZeroDivisionError" in capsys.readouterr().out


def test_a_changed_loop_is_listed_and_passes(recorded, tmp_path, capsys):
    record = json.loads(recorded.read_text())
    gone = record[ONLY[1]][CASE]["loops"].pop()
    (tmp_path / "changed.json").write_text(json.dumps(record))
    assert fingerprint.main(["compare", str(recorded), str(tmp_path / "changed.json")]) == 0
    assert f"{CASE}\n  - {gone}\n" in capsys.readouterr().out


def test_comparing_nothing_fails(recorded):
    with pytest.raises(SystemExit, match="nothing was compared"):
        fingerprint.main(["compare", str(recorded), ".", "-k", "no such case"])


def test_a_commit_runs_its_own_zenjit(tmp_path, monkeypatch):
    """Its `linear` raises, so the record shows whose ran."""
    for name in "zenjit", "kernels", "dispatch":
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "zenjit" / "__init__.py").open("a") as file:
        file.write("def linear(*arguments): raise ValueError('from the commit')\n")
    for name in "scripts", "tests":
        (tmp_path / name).symlink_to(ROOT / name)
    for command in ["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"]:
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(fingerprint, "ROOT", tmp_path)
    record = fingerprint.record_commit("HEAD", [ONLY[1]], CASE, loops=False)
    assert record[ONLY[1]][CASE] == {"error": "ValueError: from the commit"}
