"""`zj.profile()` and the `verbose` option."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from profiler_samples import by_shape, cli, onednn, read, report

import zenjit as zj
from zenjit._tools.profiler.log_lines import log_line
from zenjit._tools.profiler.recording import Profile
from zenjit.dispatch.planners import limits
from zenjit.dispatch.runtime import tracing

X = np.ones((3, 40), np.float32)


def record(op, *shapes, flops=0, dims=None, seconds=1e-3, compiled=0.0, packed=0.0):
    dtypes, hit = ("float32",) * len(shapes), not compiled and not packed
    return tracing.Record(
        op, shapes, dtypes, "tile<6,16>", "avx2", 1, hit, seconds, compiled, packed, flops, dims or {}
    )


def linear(**times):
    return record(
        "linear", (2, 4, 16), (4, 16), (2, 4, 4), flops=1024, dims={"batch": 1, "m": 8, "n": 4, "k": 16}, **times
    )


def test_only_calls_within_the_block_are_recorded():
    zj.apply(X, "relu")
    with pytest.raises(KeyError), zj.profile() as outer:
        zj.apply(X, "relu")
        with zj.profile() as inner:
            worker = threading.Thread(target=zj.apply, args=(X[:2], "relu"))
            worker.start()
            worker.join()
        raise KeyError
    zj.apply(X, "relu")
    assert [r.shapes[0] for r in outer.records] == [(3, 40), (2, 40)]
    assert inner.records == outer.records[1:]
    assert not tracing.listeners


def test_the_verbose_log_reads_back(capsys, tmp_path):
    with zj.options(verbose=True), zj.profile() as p:
        for _ in range(3):
            zj.cast(X, "bfloat16")
            zj.apply(X, "relu")
    text = capsys.readouterr().err
    p.save(tmp_path / "log")
    assert (tmp_path / "log").read_text() == text
    result = report(text)
    assert (result.log.backend, result.iterations, result.log.skipped) == ("zenjit", 3, 0)
    assert {(row.op, row.shape, row.dtype) for row in result.shapes} == {
        ("cast", "3x40", "f32:bf16"),
        ("apply", "3x40", "f32"),
    }
    assert result.total_ms == pytest.approx(sum(r.seconds for r in p.records[2:4]) * 1e3, rel=1e-4)


@pytest.mark.parametrize(
    ("made", "op", "shape"),
    [
        (linear(), "matmul", "8x16:16x4"),
        (
            record("matmul", (2, 4, 16), (16, 4), (2, 4, 4), dims={"batch": 2, "m": 4, "n": 4, "k": 16}),
            "matmul",
            "8x16:16x4",
        ),
        (
            record("conv2d", (2, 14, 14, 16), (3, 3, 16, 1), (2, 7, 7, 16)),
            "conv2d",
            "g16mb2_ic16oc16_ih14oh7kh3sh2_iw14ow7kw3sw2",
        ),
        (
            record("fused_moe", (12, 64), (4, 64, 64), (4, 64, 32), (12, 64), flops=294912),
            "fused_moe",
            "24x64:64x64:32x64",
        ),
        (record("group_matmul", (12, 64), (4, 64, 32), (4,), (12, 32)), "group_matmul", "12x64:64x32"),
        (record("layer_norm", (2, 3, 4), (3, 4), (2, 3, 4)), "layer_norm", "2x12"),
        (record("fused_add_rms_norm", (2, 3, 4), (2, 3, 4), (2, 3, 4)), "fused_add_rms_norm", "6x4"),
        (record("cast", (), ()), "cast", ""),
    ],
)
def test_shapes_are_spelled_as_for_other_libraries(made, op, shape):
    assert list(by_shape(log_line(made))) == [(op, shape)]


def test_compiling_and_packing_stand_apart():
    result = report(log_line(linear(compiled=2.0, packed=0.5)) + log_line(linear()), iteration="all")
    assert result.total_ms == 2
    assert [(row.phase, row.total_ms) for row in result.creation] == [("compile", 2000), ("pack", 500)]
    assert (result.shapes[0].calls, result.shapes[0].cache_hits) == (2, 1)


def test_a_cut_off_line_is_counted():
    line = log_line(linear())
    assert {read(line + line[:end]).skipped for end in range(15, len(line) - 1)} == {1}


def test_zenjit_beside_another_library(tmp_path, capsys):
    (tmp_path / "a").write_text(onednn("8x16:16x4", 3))
    (tmp_path / "b").write_text(log_line(linear()))
    assert cli(tmp_path / "a", tmp_path / "b", "--peak-gflops", 1, "--json", "-") == 0
    assert json.loads(capsys.readouterr().out)["comparison"]["speedup"] == [1, 3]


def test_efficiency_is_against_the_peak_of_the_arithmetic_used(tmp_path, capsys, monkeypatch):
    weight = zj.quantize(X, block_size=-1)
    with zj.profile() as p:
        zj.linear(X, weight)
        zj.linear(X[:2], weight, quantize_input=True)
    p.records.append(linear()._replace(isa="of another machine"))
    p.save(tmp_path / "log")
    monkeypatch.setattr(limits, "peak_gflops", {"float32": 50, "int8": 200}.get)
    assert cli(tmp_path / "log", "--json", "-") == 0
    ops = json.loads(capsys.readouterr().out)["logs"][0]["ops"]
    peaks = {row["shape"]: row["efficiency"] and round(100 * row["gflops"] / row["efficiency"]) for row in ops}
    assert peaks == {"3x40:40x3": 50, "2x40:40x3": 200, "8x16:16x4": None}


def test_summary_as_text_and_html():
    p = Profile()
    assert "No zenjit calls" in p.summary()
    p.records += [record("rms_norm", (3, 40), (3, 40), compiled=2.0), record("cast", (5,), (5,), seconds=3e-3)]
    summary = p.summary()
    assert repr(summary) == summary
    assert "2 call(s) in 4.000 ms. Apart from that, compiling took 2,000.000 ms." in summary
    (line,) = (line.split() for line in summary.splitlines() if "3x40" in line and "avx2" in line)
    assert line[:5] + line[-4:] == ["rms_norm", "3x40", "f32", "1", "1.000", "25.0", "tile<6;16>", "avx2", "0"]
    assert ">tile&lt;6;16&gt;</td>" in summary._repr_html_()
    assert "... and 1 more" in p.summary(top=1)
    with pytest.raises(ValueError, match="top"):
        p.summary(top=0)


def test_plot():
    figures = pytest.importorskip("matplotlib.figure")
    p = Profile()
    p.records += [linear(), linear(), record("cast", (5,), (5,), seconds=3e-3)]
    (ax,) = p.plot(ax=figures.Figure().subplots()).axes
    assert [bar.get_width() for bar in ax.patches] == [3, 2]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["cast 5 f32", "linear 8x16:16x4 f32"]


def test_importing_the_entry_points_loads_no_reporting_library():
    code = "import sys, zenjit._tools.profiler.recording, zenjit._tools.profiler.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"rich", "matplotlib", "xlsxwriter", "zenjit._tools.profiler.load"} & set(loaded)
