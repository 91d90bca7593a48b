import numpy as np
import pytest

import zenjit as zj
from zenjit._tools.cli import demo, main
from zenjit.dispatch.machine import settings


def test_info(capsys):
    assert main(["info"]) == 0
    assert ", ".join(zj.available_isas()) in capsys.readouterr().out


def test_a_bad_variable_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(settings, "_process", None)
    monkeypatch.setenv("ZENJIT_ISA", "neon")
    assert main(["info"]) == 2
    assert capsys.readouterr().err.startswith("zenjit: ZENJIT_ISA is 'neon'")


def test_cache_clear_removes_kernels_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ZENJIT_CACHE_DIR", str(tmp_path))
    for name in (f"strip_{'a' * 32}.o", "notes.txt", "main.o"):
        (tmp_path / name).write_bytes(bytes(2048))
    assert main(["cache", "info"]) == 0 and "1 kernels, 2 KiB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["main.o", "notes.txt"]


def test_demo_checks_each_family_and_fails_on_a_wrong_result(monkeypatch, capsys):
    assert main(["demo", "--small"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("rms_norm", "W4A8", "fused_moe", "conv2d", "attention", "ccc_tally"))
    x = np.ones(8, np.float32)
    monkeypatch.setattr(demo, "cases", lambda small: [demo.Case("off", lambda: zj.apply(x, "tanh"), np.abs, (x,))])
    assert main(["demo", "--small"]) == 1 and "WRONG: off" in capsys.readouterr().out


def test_warmup_leaves_nothing_to_compile():
    assert main(["warmup", "--dtype", "float32"]) == 0
    x = np.ones((7, 512), np.float32)
    packed = zj.prepack(np.ones((100, 512), np.float32))
    with zj.profile() as profile:
        zj.linear(x, packed, x[0, :100], post_ops="gelu")
        zj.rms_norm(x, x[0])
    assert [record.compile_seconds for record in profile.records] == [0, 0]


def test_profile_is_wired_in(tmp_path, capsys):
    (tmp_path / "empty.log").touch()
    assert main(["profile", str(tmp_path / "empty.log")]) == 2
    assert "ZENJIT_VERBOSE" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([])
