"""`--replay` must run on zenjit the very problem that the log names."""

import json

import pytest
from profiler_samples import LOGS, cli, onednn, read, report, zendnn

import zenjit as zj
from zenjit._tools.profiler import replay
from zenjit._tools.profiler.log_lines import log_line
from zenjit._tools.profiler.recording import profile


def needs(operator):
    return pytest.mark.skipif(not hasattr(zj, operator), reason=f"no zj.{operator}")


def check_same_work(call):
    """zenjit's own record of the replayed call reads as the same operator, shape and operation count."""
    run = replay.runners(call)[0]
    with profile() as p:
        run()
    (made,) = report("".join(map(log_line, p.records))).shapes
    assert (made.op, made.shape, made.dtype) == (call.op, call.shape, call.dtype)
    assert not call.flops or p.records[0].flops == call.flops


def real_calls(name, *ops):
    calls = [call for row in report(LOGS / name).shapes for call, _ in row.members if call.op in ops]
    assert {call.op for call in calls} == set(ops)
    return [call for call in calls if call.dtype == "f32"]


@needs("linear")
def test_products():
    quantized = zendnn(3, 256, 32).replace("weight_dtype=bf16", "weight_dtype=s4")
    for call in real_calls("zendnn.log.gz", "matmul") + read(quantized).calls:
        check_same_work(call)


@needs("rms_norm")
def test_norms():
    for call in real_calls("torch-trace.json.gz", "rms_norm", "fused_add_rms_norm", "layer_norm", "batch_norm"):
        check_same_work(call)


@needs("conv2d")
def test_convolutions():
    for call in real_calls("onednn.log.gz", "conv2d"):
        check_same_work(call)


@needs("fused_moe")
def test_experts():
    for call in real_calls("torch-trace.json.gz", "fused_moe", "gated_mlp", "group_matmul"):
        check_same_work(call)


@needs("linear")
def test_both_times_are_reported_and_the_rest_is_explained(tmp_path, capsys):
    too_large = onednn("99999999x99999:99999x99999")
    unknown = onednn("2x4:4x2").replace("attr-scratchpad:user", "attr-post-ops:eltwise_pow")
    (tmp_path / "log").write_text(onednn("8x16:16x4", 900) + too_large + unknown + onednn("8x8", op="reorder"))
    assert cli(tmp_path / "log", "--replay", "--json", "-") == 0
    (log,) = json.loads(capsys.readouterr().out)["logs"]
    first, *others = log["ops"]
    assert first["replay_speedup"] == pytest.approx(900 / first["replay_ms"])
    assert [row["replay_ms"] for row in others] == [None] * 3
    assert "matmul (too large)" in log["notes"][-1] and "post-op pow" in log["notes"][-1]
