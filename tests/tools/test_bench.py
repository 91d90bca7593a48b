"""The benchmark harness's judgement: verdicts on bars, regressions, and the treatment of peers."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zenjit as zj
from bench import cases, compare, data, headlines, llama_cpp_peer, peers, report, tables, timing
from bench.case import Bar, Contest, Peer
from bench.results import Result, Run, load, verdicts

ROOT = Path(__file__).parents[2]
BAR = Bar("product", 1.25)
SETTING = {"cpu": "Zen", "isa": "avx2", "threads": 2, "quick": False, "versions": {"torch": "2"}}


def measured(ratios, bar=BAR, *, size=None, drift=1.0, dtype="float32", **fields):
    """Results with these ratios, on a machine `drift` times slower than usual."""
    bars = [(bar, size or len(ratios))]
    return [
        Result(f"{dtype}-{i}", dtype, bars, drift / ratio, {"slow": 3 * drift, "fast": drift}, **fields)
        for i, ratio in enumerate(ratios)
    ]


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / ".benchmarks" / "Linux"
    folder.mkdir(parents=True)

    def save(results, **setting):
        path = folder / f"{len(list(folder.iterdir())) + 1:04}_run.json"
        entries = [{"extra_info": result.to_json()} for result in results]
        path.write_text(json.dumps({"machine_info": SETTING | setting, "benchmarks": entries}))
        return path

    return save


@pytest.mark.parametrize(
    ("ratios", "met"),
    [
        ([1.0, 1.6], True),
        ([0.95, 1.6], False),  # the arithmetic mean would pass
        ([0.89, 4.0], False),
        ([0.91, 4.0], True),
    ],
)
def test_a_ratio_bar_is_a_geometric_mean_with_a_floor(ratios, met):
    (verdict,) = verdicts(measured(ratios))
    assert verdict.met is met
    assert verdict.mean == pytest.approx(math.sqrt(math.prod(ratios)))
    assert verdict.worst == "float32-0"


def test_each_dtype_and_each_bar_of_a_case_is_judged_apart():
    both = [(BAR, 1), (Bar("peak", 0.88, "share"), 1)]
    results = [replace(measured([2.0], share=0.8)[0], bars=both), *measured([1.0], dtype="bfloat16")]
    found = {tables.class_name(verdict): verdict.met for verdict in verdicts(results)}
    assert found == {"product-f32": True, "peak-f32": False, "product-bf16": False}


def test_a_time_bar_holds_for_every_case():
    bar = Bar("start", 2.0, "seconds")
    assert verdicts(measured([1 / 1.9, 10], bar))[0].met
    (verdict,) = verdicts(measured([10, 1 / 2.1], bar))
    assert (verdict.met, verdict.worst) == (False, "float32-1")


@pytest.mark.parametrize(
    ("results", "outcome"),
    [
        (measured([2.0]), "met"),
        (measured([1.0]), "NOT MET"),
        (measured([2.0], size=3), "met (some cases)"),
        (measured([2.0], absent={"ORT": "not installed"}), "met (some peers)"),
        (measured([2.0], absent={"ZenDNN": "needs a CPU with avx512bf16"}), "met"),
        (measured([0.5], Bar("free", None)), "-"),
    ],
)
def test_a_verdict_says_when_it_is_partial(results, outcome):
    assert tables.class_rows(results)[1][-1] == outcome


def test_notes_name_absent_peers_and_a_numpy_only_run():
    results = measured([2.0, 2.0], absent={"ORT": "not installed"})
    assert "2 of the cases: ORT: not installed" in tables.notes(Run(results, SETTING))[-1]
    assert "NumPy alone" not in " ".join(tables.notes(Run(results, SETTING)))
    assert "NumPy alone" in " ".join(tables.notes(Run(results, SETTING | {"versions": {"numpy": "2"}})))


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (measured([2.0] * 6, drift=1.7), 0),  # the whole machine is slower
        (measured([1.7, 2.0, 2.1, 1.9, 2.0, 2.0]), 0),
        (measured([1.4, 2.2, 2.2, 2.2, 2.2, 2.2]), 1),  # one case
        (measured([1.7] * 6), 1),  # the class, though no single case
        (measured([1.4] * 6, drift=0.5), 1),  # quicker than before, but so are the peers
        ([replace(result, peers={"slow": 3.0}) for result in measured([1.0] * 6)], 1),  # hidden by a missing peer
        ([replace(result, peers={"slow": 3.0, "new": 0.1}) for result in measured([2.0] * 6)], 0),
    ],
)
def test_regressions_are_judged_on_ratios(save, new, status, capsys):
    save(measured([2.0] * 6))
    save(new)
    assert compare.main([]) == status
    assert ("REGRESSED" in capsys.readouterr().out) == bool(status)


def test_a_case_without_peers_is_judged_on_its_time(save):
    for seconds in (1.0, 1.3, 2.0):
        save([Result("start", "float32", [(BAR, 1)], seconds, {})])
    assert (compare.main(["1", "2"]), compare.main(["1", "3"])) == (0, 1)


def test_the_default_baseline_is_the_fullest_careful_run_on_like_hardware(save, capsys):
    baseline = save(measured([2.0] * 3))
    save(measured([1.0]))
    save(measured([1.0] * 3), quick=True)
    save(measured([1.0] * 3), threads=8)
    save([]).write_text('{"benchmarks": [{"extra_info": {}}]}')
    save(measured([1.0] * 3))
    assert compare.main([]) == 1
    assert baseline.name in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["9"], "no saved run '9'"),
        (["1", "1"], "is the run to judge"),
        (["1", "2"], "8 threads"),
        (["1", "3"], "no case with a peer in common"),
        (["1", "4"], "not a run saved by"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_an_error(save, argv, message, capsys):
    save(measured([2.0]))
    save(measured([2.0]), threads=8)
    save(measured([2.0], dtype="bfloat16"))
    save([]).write_text("{")
    save(measured([2.0]))
    with pytest.raises(SystemExit, match="2"):
        compare.main(argv)
    assert message in capsys.readouterr().err


def test_a_saved_run_renders_with_its_weak_cases(save, capsys):
    results = measured([0.5, 2.0], rate=50.0, limit="float32", share=0.25)
    assert load(save(results)).results == results
    report.main([])
    text = capsys.readouterr().out
    assert "| product-f32 | 2/2 | 1.00x | 0.50x | float32-0 | 1.25x | NOT MET |" in text
    assert "| float32-0 | 2 s | fast | 1 s | 0.50x | 50.0 GOPS | 25% f32 |" in text
    assert "float32 200 GOPS" in text


def test_the_chart_has_a_row_for_each_job_fastest_first(tmp_path):
    pytest.importorskip("matplotlib")
    results = measured([0.5, 1.0], Bar("lookup", 1.0)) + measured([3.0], Bar("conv-resnet", 1.2))
    headlines.draw(Run(results, SETTING), tmp_path / "speed.svg")
    chart = (tmp_path / "speed.svg").read_text()
    assert chart.index("convolutions") < chart.index("Table lookups") and "0.71x  fast" in chart


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.setattr(timing, "pause", lambda: None)
    return Contest(lambda: lambda: np.ones(3), [], np.ones(3), 1e-6)


@pytest.mark.parametrize("result", [[1, 1, 1.001], [1, 1, np.nan], [1.0], [[1, 1, 1]]])
def test_our_wrong_result_fails_the_case(contest, result):
    with pytest.raises(timing.WrongResultError):
        timing.checked_call(replace(contest, prepare=lambda: lambda: np.array(result)))


def test_our_other_schedule_is_not_excused_like_a_peer(contest):
    schedule = Peer("zenjit", lambda: lambda: np.zeros(3), "m_tile")
    with pytest.raises(timing.WrongResultError):
        timing.enlist(replace(contest, peers=[schedule]), timing.QUICK, {"zenjit"})


def test_every_peer_runs_or_is_reported(contest):
    def refuse():
        raise RuntimeError("no such\n path")

    right, effort = contest.prepare, timing.Effort(1, 1e-4, 2)
    broken = [
        Peer("NumPy", right, "last resort", fallback=True),
        Peer("NumPy", refuse, "refuses"),
        Peer("NumPy", lambda: lambda: np.zeros(3), "lazy"),
        Peer("NumPy", pytest.fail, "crashes", needs="quantum"),
        Peer("ORT", pytest.fail),
    ]
    present, absent = timing.enlist(replace(contest, peers=broken), effort, {"NumPy"})
    assert list(present) == ["NumPy (last resort)"]
    assert absent == {
        "NumPy (refuses)": "RuntimeError: no such path",
        "NumPy (lazy)": "wrong result",
        "NumPy (crashes)": "needs a CPU with quantum",
        "ORT": "left out by --peers",
    }
    present, _ = timing.enlist(replace(contest, peers=[*broken, Peer("NumPy", right)]), effort, {"NumPy"})
    assert list(present) == ["NumPy"]


def test_contenders_take_turns_and_a_slow_peer_sits_out(contest, monkeypatch):
    log = []

    def pedantic(call, teardown, rounds, iterations):
        for _ in range(rounds + 1):  # pytest-benchmark adds a call to get a result
            call()
            teardown()

    rivals = {
        name: timing.Contender(lambda name=name: log.append(name), best)
        for name, best in [("a", 1.0), ("b", 1.4), ("slow", 2.1)]
    }
    monkeypatch.setattr(timing, "screened", lambda call, effort: timing.Contender(call, 1.0))
    times = timing.take_turns(pedantic, contest, lambda: log.append("ours"), rivals, timing.CAREFUL)
    assert log == ["ours", "a", "b"] * 5 + ["ours"]
    assert times.keys() == rivals.keys() and times["slow"] == 2.1


def test_copies_are_prepared_apart_and_take_turns(contest):
    used = []

    def prepare():
        weight = np.ones(3)
        return lambda: used.append(id(weight)) or weight

    call = timing.checked_call(replace(contest, prepare=prepare, copies=3))
    call()
    assert len(set(used[:3])) == 3 and used[3:] == used[:1]


def test_tiled_data_has_distinct_rows_and_the_same_codes_in_every_type():
    assert len(np.unique(data.normal((600, 1024), seed=1)[:, :8], axis=0)) == 600
    codes = data.codes((300, 1024), 4, seed=2)
    assert (codes.min(), codes.max()) == (-8, 7)
    assert np.array_equal(data.codes((300, 1024), 4, "int4", seed=2).astype(np.int8), codes)


def test_the_full_table_holds_the_usual_one_and_no_other_class():
    usual, full = cases.table(), cases.table(full=True)
    assert set(usual) < set(full)
    assert {bar for case in usual for bar in case.bars} == {bar for case in full for bar in case.bars}


def test_the_table_imports_no_peer():
    code = "import sys, bench.cases; bench.cases.table(); print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("dtype", "hardware", "ran", "why"),
    [
        ("float32", False, [Peer("ORT", None)], ""),
        ("float32", True, [Peer("NumPy", None, fallback=True)], "NumPy stands in"),
        ("bfloat16", False, [Peer("PyTorch", None), Peer("ORT", None, dtype="f32")], "the CPU has no bfloat16"),
        ("bfloat16", False, [Peer("zenjit", None, "m_tile")], ""),
        ("bfloat16", True, [Peer("ORT", None, dtype="f32")], "float32 stands in"),
        ("bfloat16", True, [Peer("PyTorch", None), Peer("ORT", None, dtype="f32")], ""),
    ],
)
def test_a_slow_path_or_a_stand_in_is_no_win(dtype, hardware, ran, why, monkeypatch):
    monkeypatch.setattr(peers, "cpu_has", lambda feature: hardware)
    assert peers.handicap(dtype, ran) == why


def test_a_headline_names_its_peer_and_needs_a_whole_and_fair_class():
    conv, row = Bar("conv-resnet", 1.2), "| ResNet-50's convolutions | 2.00x | 1.00x | fast f32 |"

    def printed(**fields):
        return headlines.render(Run(measured([1.0, 4.0], conv, peer_types={"fast": "f32"}, **fields), SETTING))

    assert row in printed() and printed().startswith("Zen, avx2, 2 threads")
    for flaw in ({"handicap": "NumPy stands in"}, {"size": 3}, {"absent": {"ORT": "not installed"}}):
        assert row not in printed(**flaw) and "Left out: ResNet-50's convolutions" in printed(**flaw)
    marked = tables.class_rows(measured([2.0], peer_types={"fast": "f32"}, handicap="float32 stands in"))[1]
    assert (marked[1], marked[-1]) == ("fast f32", "met (no win: float32 stands in)")


def test_every_headline_is_a_class_of_the_table():
    chosen = {case.bars[0].of(case.dtype) for case in headlines.among(cases.table())}
    assert chosen == {name for names in headlines.JOBS.values() for name in names}


def test_a_kept_run_loads_again_and_is_the_baseline_of_a_fresh_checkout(save, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bench.results.BASELINES", tmp_path / "baselines")
    results = measured([2.0, 4.0, 0.5], peer_types={"fast": "f32"}, handicap="NumPy stands in")
    first = save(results)
    report.main(["--keep"])
    assert load(tmp_path / "baselines" / "zen-avx2-2.json") == Run(results, SETTING)
    first.unlink()
    save(measured([1.0, 4.0, 0.5]), quick=True)
    assert compare.main([]) == 1
    with pytest.raises(SystemExit):
        report.main(["--keep"])
    assert "too noisy" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_llama_cpp_gets_the_very_same_weights(dtype):
    gguf = pytest.importorskip("gguf")
    codes, scale = data.codes((48, 64), int(dtype[3]), dtype, seed=1), data.scales((48, 2), 0.01, seed=2)
    weight = zj.QuantizedArray(codes, scale.astype(np.float16), block_size=32)
    kind = gguf.GGMLQuantizationType[llama_cpp_peer.KINDS[dtype]]
    theirs = gguf.dequantize(llama_cpp_peer._rows(zj.prepack(weight)), kind)
    np.testing.assert_array_equal(theirs, codes.astype(np.float32) * scale.repeat(32, 1))


def test_an_interrupted_run_keeps_its_finished_cases(save):
    path = save(results := measured([2.0, 4.0]))
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"benchmarks": [*saved["benchmarks"], {"extra_info": {}}]}))
    assert load(path).results == results
