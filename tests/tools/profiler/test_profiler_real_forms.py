"""What the libraries' logs hold beyond one plain record on each line. The lines are made up after their sources."""

import json

import pytest
from profiler_samples import LOGS, by_shape, cli, event, onednn, read, report, zendnn

from zenjit._tools.profiler import json_events

FORMATS = "src_f32::blocked:ab:f0 dst_f32::blocked:ab:f0"
OLD = "[PROF:I][1.0] zendnn_primitive_execute,cpu,"
POOL = (
    "batch=1, in_h=8, in_w=6, channels=4, out_h=4, out_w=3, kernel_h=3, kernel_w=3, stride_h=2, stride_w=2, "
    "pad_t=1, pad_l=1, pad_b=1, pad_r=1, data_format=NHWC"
)
POOL_SHAPE = "mb1ic4_ih8oh4kh3sh2dh0ph1_iw6ow3kw3sw2dw0pw1"
OTHER = "\x1b[1;36m(Worker pid=7)\x1b[0;0m INFO step 3 done\n"


def lowoha(text, ms=0.5, at=1.0):
    return f"[PROF   ][verbose][{at}]:LOWOHA {text}, time={ms}ms\n"


def quantizing(ms, step="Dynamic_Quantize", k=384, at=1.0):
    return lowoha(f"reorder_direct ({step}): M=32, K={k}, src_dtype=bf16, dst_dtype=s8", ms, at)


def bags(ids, count, algo="sum"):
    sizes = f"num_embeddings=100, embedding_dim=64, num_indices={ids}, num_bags={count}"
    return lowoha(f"embedding_bag_direct: {sizes}, algo={algo}, table_dtype=f32, output_dtype=f32, num_threads=2")


def records(text):
    log = read(text)
    assert not log.skipped
    return [(log.calls[i].op, ms) for i, ms in zip(log.ids, log.ms, strict=True)]


DYNAMIC = zendnn(ms=1, more="dynamic_quant=true, ")
EXPERTS = "[PROF   ][verbose][2.0]:[GRP_MATMUL.CALL] num_ops=2 dtype=bf16>s8>bf16 N[0]=8 K[0]=384 M=[32,32] time=1ms\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (quantizing(0.4) + DYNAMIC, [("matmul", 1)]),
        (quantizing(0.2, "Dynamic_Compute") + quantizing(0.3, "Static_Quantize") + DYNAMIC, [("matmul", 1)]),
        (quantizing(0.4) * 2 + DYNAMIC * 2, [("matmul", 1)] * 2),  # two threads
        (quantizing(0.3, at=0.5) + quantizing(0.4) + DYNAMIC, [("quantize", 0.3), ("matmul", 1)]),
        (quantizing(0.4) + zendnn(ms=1, more="dynamic_quant=false, "), [("quantize", 0.4), ("matmul", 1)]),
        (quantizing(0.4, k=99) + DYNAMIC, [("quantize", 0.4), ("matmul", 1)]),
        (quantizing(1.5) + DYNAMIC, [("quantize", 1.5), ("matmul", 1)]),
        (quantizing(0.3) + quantizing(0.1, at=1.9995) * 2 + EXPERTS, [("quantize", 0.3), ("group_matmul", 1)]),
    ],
)
def test_quantizing_inside_a_product_counts_once(text, expected):
    assert records(text) == expected


@pytest.mark.parametrize(
    ("line", "op", "shape", "dtype"),
    [
        *(
            (f"{OLD}{plugin}embedding_bag,avx2:any,forward_inference,{FORMATS},,,4x64{alg}_bag_sum,,0.5,ms", *expected)
            for plugin, alg in [("", "alg:embedding"), ("plugin_op:x,", ";alg:embedding")]
            for expected in [("embedding_bag", "4x64", "f32")]
        ),
        (f"{OLD}embedding_bag,fbgemm,BS:32,ED:64,alg:sum,0.5,ms", "embedding_bag", "32x64", ""),
        (f"{OLD}plugin_op:x,embedding_bag,fbgemm,BS:32,ED:64,alg:sum,0.5,ms", "embedding_bag", "32x64", ""),
        (bags(4, 2), "embedding_bag", "100x64:ids4:bags2", "f32"),
        (bags(4, 0, "none"), "embedding", "4x64", "f32"),
        (lowoha(f"pooling_direct: max_pooling, {POOL}"), "max_pool2d", POOL_SHAPE, ""),
        (lowoha(f"pooling_direct: avg_pooling, {POOL}"), "avg_pool2d", POOL_SHAPE, ""),
        (onednn(POOL_SHAPE, op="pooling", aux="alg:pooling_max"), "max_pool2d", POOL_SHAPE, "f32"),
        (lowoha("group_gemm_direct: num_ops=4, mode=parallel, num_threads=2"), "group_matmul", "num_ops=4", ""),
        (
            lowoha("group_matmul_direct: num_ops=2, mode=flat, dtype=bf16>bf16, M=[1,2](sum=3), N[0]=64, K[0]=32"),
            *("group_matmul", "3x32:32x64", "bf16"),
        ),
        (lowoha("RMSNorm: batch=3, norm_size=8, src_dt=3, dst_dt=3"), "rms_norm", "3x8", "bf16"),
        (lowoha("softmax_direct: batch=3, axis_dim=8, inner_size=2, src_dt=2, dst_dt=1"), "softmax", "6x8", "f16:f32"),
        (lowoha("new_direct: a=1, b=2, c=3, d=4, e=5, num_threads=2"), "new", "a=1 b=2 c=3 d=4 e=5", ""),
        (onednn("*x64:64x32", step="create:cache_miss"), "matmul", "*x64:64x32", "f32"),
        (onednn("*x*", op="reorder", step="create:cache_hit"), "reorder", "*x*", "f32"),
    ],
)
def test_a_record_has_zenjits_names(line, op, shape, dtype):
    log = read(line)
    assert (log.skipped, list(log.ms)) == (0, [0.5])
    assert [(call.op, call.shape, call.dtype) for call in log.calls] == [(op, shape, dtype)]


def test_bags_of_two_sizes_are_two_shapes_that_match_pytorchs():
    assert len(by_shape(bags(4, 2) + bags(400, 200))) == 2
    zen, trace = (by_shape(LOGS / name) for name in ("zendnn.log.gz", "torch-trace.json.gz"))
    assert ("embedding_bag", "100x64:ids12:bags2") in zen.keys() & trace.keys()


def test_prepacking_is_creation():
    result = report(lowoha("weight_prepack_into: algo=aocl, K=384, N=1536, wei_dtype=bf16", 7) + zendnn(ms=2))
    assert (result.total_ms, result.creation_ms, result.creation[0].shape) == (2, 7, "384x1536")


def test_the_gemm_interface_is_a_product():
    (row,) = report(f"onednn_verbose,v1,primitive,exec,cpu,gemm_api,,undef,{FORMATS},,,64x256:256x128,0.5").shapes
    assert (row.op, row.gflops) == ("matmul", pytest.approx(2 * 64 * 256 * 128 / 0.5e6))


@pytest.mark.parametrize(
    "remark",
    [
        "[PROF:V][1.0] Using AOCL GEMM API: aocl_gemm_f32f32f32of32",
        "[PROF:V][1.0] zenPostOps, no_of_images=1 Time=0.1ms",
        "[PROF:V][1.0] zendnn_custom_op_execute,cpu,plugin_op:x,num_ops:2,0.5,ms",
        "[PROF   ][info   ][1.0]:cache is on",
    ],
)
def test_a_remark_is_not_damage(remark):
    assert records(f"{zendnn()}{remark}\n{zendnn()}") == [("matmul", 0.5)] * 2


@pytest.mark.parametrize("line", [zendnn(ms=12.75), onednn(ms=12.75), f"{OLD}matmul,z,undef,,,,8x4:4x2,12.75,ms\n"])
@pytest.mark.parametrize("between", [OTHER, OTHER * 3], ids=["one", "three"])
def test_a_record_cut_anywhere_by_a_coloured_line_is_joined(line, between):
    for cut in range(line.find("LOWOHA") + 1 or line.find("zendnn") + 1 or 1, len(line)):
        text = line + line[:cut] + between + line[cut:] + line
        assert (records(text), len(read(text).calls)) == ([("matmul", 12.75)] * 3, 1), cut


def test_the_coloured_line_may_be_a_record_and_a_slice_has_both(tmp_path):
    line, other = onednn(ms=1), "\x1b[36m(pid 7)\x1b[0m " + onednn("2x2:2x2", 2)
    (tmp_path / "a.log").write_text(line[:60] + other + line[60:])
    cli(tmp_path / "a.log", "--slice", tmp_path / "b.log")
    assert records(tmp_path / "a.log") == records(tmp_path / "b.log") == [("matmul", 2), ("matmul", 1)]


def test_halves_on_lines_of_their_own_are_joined_and_a_whole_record_is_not():
    assert records(zendnn()[:90] + "\n" + OTHER + zendnn()[90:]) == [("matmul", 0.5)]
    assert records(onednn() + OTHER + "25\n") == [("matmul", 0.5)]


def test_colour_within_a_whole_record_joins_nothing():
    assert records(onednn().replace("matmul", "\x1b[01;31mmatmul\x1b[m") + "loss,0.25\n") == [("matmul", 0.5)]


@pytest.mark.parametrize("path", [r"C:\Users\ann\new\model.py(3): forward", r"D:\temp" + "\\", r"\\host\user\x.py"])
def test_a_windows_trace_with_unescaped_backslashes(path, monkeypatch):
    monkeypatch.setattr(json_events, "MAX_VALUE", 1000)  # so that the buffer is refilled
    events = [event(name, 10 * i, 5) for i, name in enumerate(["PATH", 'say "a", \u00e9\\'] * 1500)]
    log = read(json.dumps({"traceName": "PATH", "traceEvents": events}).replace("PATH", path))
    assert (len(log.ids), log.skipped) == (3000, 0)
    assert [call.op for call in log.calls] == [path, 'say "a", \u00e9\\']


def passes(stalled=None, ms=40.0):
    """Five passes of three calls, the first cold. `stalled` is the pass whose second call takes `ms`."""
    times = [(20 if i == 1 else 1 + i / 10, ms if i == stalled else 2, 0.5) for i in range(1, 6)]
    return "".join(onednn(f"8x16:16x{n}", t) for each in times for n, t in zip((4, 8, 16), each, strict=True))


def test_a_stalled_call_is_pointed_out():
    _, summary, stall = report(passes(4)).notes
    assert "41.900 ms" in summary and "3.800 ms (see --iteration 3)" in summary
    assert "matmul 8x16:16x8 at line 11 took 40.000 ms, and usually takes 2.000 ms" in stall
    for usual in (passes(), passes(3), passes(4, 3.0)):
        assert len(report(usual).notes) == 1


def test_replay_gives_its_ratio_without_the_stall_too(monkeypatch):
    from zenjit._tools.profiler import replay

    monkeypatch.setattr(replay, "runners", lambda call, copies: [])
    monkeypatch.setattr(replay, "_milliseconds", lambda calls: 1.0)
    replay.replay(result := report(passes(4)))
    assert "13.97x" in result.notes[-3]
    assert "38.000 ms" in result.notes[-1] and "1.30x" in result.notes[-1]
