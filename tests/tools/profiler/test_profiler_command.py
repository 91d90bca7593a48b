"""`zenjit profile` from its arguments to its reports and exports."""

import csv
import gzip
import io
import json
import os
import statistics
import sys
import zipfile

import pytest
from profiler_samples import LOGS, cli, event, onednn, read, report, zendnn

FLOPS = 2 * 32 * 384 * 1536


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zen.log").write_text(("loading\n" + zendnn(ms=1) + zendnn(ms=2) + zendnn(ms=6) + zendnn(4, ms=1)) * 3)
    (tmp_path / "dnn.log").write_text((onednn(ms=1.5) + onednn("8x8", op="eltwise")) * 4)


def json_of(capsys, *arguments):
    assert cli(*arguments, "--json", "-") == 0
    return json.loads(capsys.readouterr().out)


def test_figures(capsys):
    (log,) = json_of(capsys, "zen.log", "--peak-gflops", 50)["logs"]
    assert [log[key] for key in ("label", "backend", "iterations", "skipped_lines", "total_ms")] == [
        "zen.log",
        "zendnn",
        3,
        0,
        10,
    ]
    gflops = FLOPS / 3e6
    expected = {"op": "matmul", "shape": "32x384:384x1536", "calls": 3, "total_ms": 9, "mean_ms": 3, "median_ms": 2}
    expected |= {"std_ms": statistics.pstdev([1, 2, 6]), "min_ms": 1, "max_ms": 6}
    expected |= {"gflops": gflops, "efficiency": 2 * gflops, "impact": 90}
    assert {key: log["ops"][0][key] for key in expected} == pytest.approx(expected)
    assert [(row["op"], row["calls"], row["impact"]) for row in log["operators"]] == [("matmul", 4, 100)]


def test_time_and_peak_by_type(capsys):
    zen, dnn = json_of(capsys, "zen.log", "dnn.log", "--time", 0.1, "--time", 0.003, "--peak-gflops", "bfloat16=100")[
        "logs"
    ]
    assert (zen["ops"][0]["impact"], dnn["ops"][0]["impact"]) == pytest.approx((9, 50))
    assert zen["ops"][0]["efficiency"] == pytest.approx(FLOPS / 3e6)
    assert (dnn["ops"][0]["efficiency"], dnn["ops"][1]["gflops"]) == (None, None)


def test_comparison_matches_shapes_across_backends(capsys):
    comparison = json_of(capsys, "zen.log", "dnn.log")["comparison"]
    assert comparison["speedup"] == [1, 2]
    assert [(row["shape"], row["mean_ms"], row["speedup"][1]) for row in comparison["ops"]] == [
        ("32x384:384x1536", [3, 1.5], 2),
        ("4x384:384x1536", [1, None], None),
        ("8x8", [None, 0.5], None),
    ]
    assert cli("zen.log", "dnn.log", "--label", "[old]", "--label", "[/new]") == 0
    assert "[/new] runs the shapes they share at 2.00x" in capsys.readouterr().out


def test_a_narrow_terminal_drops_columns_but_cuts_no_figure(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    assert cli("zen.log") == 0
    out, err = capsys.readouterr()
    assert "32x384:384x1536" in out and "9.000" in out and "…" not in out and "Kernel" not in out
    assert "Reading zen.log" in err


def test_slice_from_a_pipe_reads_back_the_same(tmp_path, monkeypatch):
    passes = [onednn(ms=i, step="create") + onednn(ms=i) + onednn("8x8", op="eltwise") for i in range(1, 5)]
    reader, writer = os.pipe()
    os.write(writer, gzip.compress("loss 0.1\n".join(passes).encode()))
    os.close(writer)
    with open(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert cli("-", "--iteration", 2, "--slice", "out.log") == 0
    assert (tmp_path / "out.log").read_text() == passes[1]


@pytest.mark.parametrize("name", ["zendnn.log.gz", "onednn.log.gz", "torch-trace.json.gz", "torch-table.txt.gz"])
def test_a_slice_holds_exactly_the_iteration(name, tmp_path):
    assert cli(LOGS / name, "--slice", "out") == 0
    whole, part = report(LOGS / name), report(tmp_path / "out", iteration="all")
    assert [(row.op, row.calls) for row in part.shapes] == [(row.op, row.calls) for row in whole.shapes]
    assert part.total_ms == pytest.approx(whole.total_ms)


def test_benchdnn_batch(tmp_path):
    assert cli("zen.log", "dnn.log", "--benchdnn", "batch") == 0
    assert (tmp_path / "batch").read_text().splitlines() == [
        "--dt=bf16:bf16:bf16 32x384:384x1536",
        "--dt=bf16:bf16:bf16 4x384:384x1536",
        "--dt=f32:f32:f32 32x384:384x1536",
    ]


def test_names_stay_text_in_csv_and_excel(tmp_path):
    pytest.importorskip("xlsxwriter")
    names = ["=1+1", "+1", "-1", "@SUM(1)", " =1", "{=1}", "https://example.com"]
    (tmp_path / "t.json").write_text(json.dumps([event(name, 100 * i, 50 - i) for i, name in enumerate(names)]))
    assert cli("t.json", "t.json", "--label", "=A1", "--csv", "t.csv", "--xlsx", "t.xlsx") == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text())))
    assert [row["op"] for row in rows[:7]] == ["'" + name for name in names[:5]] + names[5:]
    assert (rows[0]["label"], float(rows[0]["total_ms"]), float(rows[7]["speedup"])) == ("'=A1", 0.05, 1)
    with zipfile.ZipFile(tmp_path / "t.xlsx") as book:
        sheets = "".join(book.read(name).decode() for name in book.namelist() if "worksheets/sheet" in name)
        assert "<f" not in sheets and "hyperlink" not in sheets
        assert "<t>=1+1</t>" in book.read("xl/sharedStrings.xml").decode()
        assert sum("charts/chart" in name for name in book.namelist()) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.log", "missing.log: No such file"),
        ("zen.log --csv ./zen.log", "would overwrite the log"),
        ("zen.log --csv out --json out", "would overwrite the output of --json"),
        ("zen.log --csv no/out", "existing folder"),
        ("zen.log dnn.log --slice out", "--slice takes one log"),
        ("zen.log --time 1 --time 2", "--time came 2 times"),
        ("zen.log --label a --label b", "--label came 2 times"),
        ("zen.log --iteration 4 --json out", "iterations 1 to 3"),
        ("zen.log --backend onednn_3.12", "no onednn records"),
        ("- -", "only once"),
    ],
)
def test_a_refused_run_says_why_and_writes_nothing(arguments, message, capsys, tmp_path):
    assert cli(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dnn.log", "zen.log"]
    assert len(read(tmp_path / "zen.log").ids) == 12


@pytest.mark.parametrize(
    "option", ["--time 0", "--time nan", "--iterations 0", "--iteration 0", "--peak-gflops f32=", "--backend x"]
)
def test_bad_values_name_their_option(option, capsys):
    with pytest.raises(SystemExit):
        cli("zen.log", *option.split())
    assert f"argument {option.split()[0]}:" in capsys.readouterr().err
