import json

import pytest
from profiler_samples import LOGS, by_shape, event, onednn, read, report, zendnn

from zenjit._tools.profiler.model import ProfileError

PROF = "[PROF   ][verbose][1.000000]:"
OLD = "src_f32::blocked:ab:f0 wei_f32::blocked:ab:f0 dst_f32::blocked:ab:f0"
CONV = "ic64oc128_ih56oh28kh3sh2dh0ph1_iw56ow28kw3sw2dw0pw1"
CONV_SHAPE = "g32mb2_ic64oc128_ih56oh28kh3sh2_iw56ow28kw3sw2"
CONV_FLOPS = 2 * 2 * 28 * 28 * 128 * 2 * 9
ZEN_CONV = (
    "batch=2, in_h=56, in_w=56, in_c=64, out_h=28, out_w=28, out_c=128, filter_h=3, filter_w=3, stride_h=2, stride_w=2"
)
GROUP = (
    PROF
    + "[GRP_MATMUL.CALL] num_ops=2 mode=flat dtype=bf16>s8>bf16 N[0]=64 K[0]=32 M=[1,2](sum=3) fused=[{}] time=0.5ms"
)
PRODUCT = ("matmul", "8x16:16x4", 1024)


@pytest.mark.parametrize(
    ("line", "backend", "expected"),
    [
        (zendnn(8, 16, 4), "zendnn", PRODUCT),
        (zendnn(8, 16, 4, "5e-01", more="new_key=[1,2], start_time=3, "), "zendnn", PRODUCT),
        (zendnn(4, 16, 4).replace("Batch_A=1", "Batch_A=2"), "zendnn", PRODUCT),
        (zendnn(8, 16, 4).replace("_A=1", "_A=3").replace("_B=1", "_B=3"), "zendnn", ("matmul", "3x8x16:3x16x4", 3072)),
        (f"{PROF}LOWOHA conv_direct: {ZEN_CONV}, groups=32, time=0.5ms", "zendnn", ("conv2d", CONV_SHAPE, CONV_FLOPS)),
        (
            f"{PROF}LOWOHA conv_direct (DEPTHWISE): {ZEN_CONV}, post_ops=[relu], time=0.5ms",
            "zendnn",
            ("conv2d", CONV_SHAPE.replace("g32", "g64"), CONV_FLOPS // 2),
        ),
        (f"{PROF}LOWOHA LayerNorm: batch=3, norm_size=8, time=0.5ms", "zendnn", ("layer_norm", "3x8", 0)),
        (f"{PROF}LOWOHA softmax_direct: batch=3, axis_dim=8, time=0.5ms", "zendnn", ("softmax", "3x8", 0)),
        (f"{PROF}LOWOHA reorder_direct (Dynamic_Quantize): M=3, K=8, time=0.5ms", "zendnn", ("quantize", "3x8", 0)),
        (f"{PROF}LOWOHA future_direct: rows=3, time=500us", "zendnn", ("future", "rows=3", 0)),
        (GROUP.format("none"), "zendnn", ("group_matmul", "3x32:32x64", 2 * 3 * 32 * 64)),
        (
            GROUP.format("act=silu_and_mul,down_proj=N_down[0]=16,moe_postop(tokens=3,topk=1)"),
            "zendnn",
            ("fused_moe", "3x32:32x64:32x16", 2 * 3 * (32 * 64 + 32 * 16)),
        ),
        (
            f"{PROF}Reorder operator execute - r,in[8,4]:f32:ab:,out[8,4]:bf16:ab:,algo_format:aocl,time:0.5ms",
            "zendnn",
            ("reorder", "8x4", 0),
        ),
        (
            f"{PROF}MatMul operator execute - m,kernel:dlp,x[8,16]:f32:ab:,w[16,4]:f32:ba:,y[8,4]:f32:ab:,time:0.5ms",
            "zendnn",
            PRODUCT,
        ),
        (
            f"[PROF:I][0.1] zendnn_primitive_execute,cpu,plugin_op:mm,matmul,jit,undef,{OLD},,,8x16:16x4:8x4,0.5,ms",
            "zendnn",
            PRODUCT,
        ),
        (
            f"[PROF:I][0.1] zendnn_primitive_execute,cpu,matmul,zendnn,undef,{OLD},,,8x16:16x4:8x4,0.5,ms",
            "zendnn",
            PRODUCT,
        ),
        (onednn("8x16:16x4"), "onednn", PRODUCT),
        (onednn("2x4x16:1x16x4", prefix="onednn_verbose,v1,1693533460193.3,primitive,"), "onednn", PRODUCT),
        (onednn("mb8ic16oc4", op="inner_product", prefix="onednn_verbose,"), "onednn", PRODUCT),
        (onednn("mb8ic4ih2iw2oc4", op="inner_product", prefix="dnnl_verbose,1693533460193.3,"), "onednn", PRODUCT),
        (onednn("b10m20n20k30"), "onednn", ("matmul", "10x20x30:10x30x20", 240_000)),
        (onednn(f"g32mb2_{CONV}", op="convolution"), "onednn", ("conv2d", CONV_SHAPE, CONV_FLOPS)),
        (
            f"dnnl_verbose,exec,cpu,convolution,jit,forward_inference,{OLD},alg:convolution_direct,mb2_g32{CONV},0.5",
            "onednn",
            ("conv2d", CONV_SHAPE, CONV_FLOPS),
        ),
        (onednn("2x3x8", op="layer_normalization", aux="flags:CH"), "onednn", ("layer_norm", "6x8", 0)),
        (onednn("2x3x8", op="softmax", aux="axis:1"), "onednn", ("softmax", "16x3", 0)),
        (onednn("mb2ic8ih3iw3", op="batch_normalization"), "onednn", ("batch_norm", "18x8", 0)),
    ],
)
def test_a_record_of_each_grammar(line, backend, expected):
    log = read(line)
    (call,) = log.calls
    assert (log.backend, log.skipped, list(log.ms)) == (backend, 0, [0.5])
    assert (call.op, call.shape, call.flops) == expected


def test_two_post_ops_do_not_shift_the_keys():
    (call,) = read(zendnn().replace("[none]", "[swish,binary_mul]")).calls
    assert (call.post_ops, call.kernel, call.dtype, call.bias) == (("swish", "binary_mul"), "aocl_dlp", "bf16", True)


@pytest.mark.parametrize(
    "creation",
    [
        onednn(ms=7, step="create:cache_miss") + onednn(ms=1, step="create:cache_hit") + onednn(ms=2),
        "".join(
            f"[PROF:I][0.1] zendnn_primitive_{step},cpu,matmul,zendnn,undef,{OLD},,,8x16:16x4,{ms},ms\n"
            for step, ms in [("create,cache_miss", 7), ("create,cache_hit", 1), ("execute", 2)]
        ),
    ],
)
def test_creation_is_apart_from_execution(creation):
    result = report(creation)
    assert (result.total_ms, result.creation_ms) == (2, 8)
    assert [(row.calls, row.cache_hits) for row in result.creation] == [(2, 1)]


def test_the_primitive_template_names_the_columns():
    log = read(
        "onednn_verbose,v1,primitive,info,template:operation,engine,exec_time,primitive,problem_desc,new\n"
        "onednn_verbose,v1,graph,info,template:operation,engine,partition_id,exec_time\n"
        "onednn_verbose,v1,primitive,exec,cpu,0.25,matmul,8x16:16x4,7\n"
    )
    assert (log.calls[0].shape, list(log.ms)) == ("8x16:16x4", [0.25])


def test_remarks_are_not_records_and_not_damage():
    log = read(
        onednn()
        + "onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:2\n"
        + "onednn_verbose,v1,primitive,exec:check,primitive,unused primitive execution argument (80),a.cpp:136\n"
        + "onednn_verbose,v1,primitive,create:dispatch,convolution,bad flags,a.cpp:2500\n"
        + "onednn_verbose,v1,graph,exec,cpu,100,sdp,a,b,c,d,e,f,0.5\n"
        + zendnn().replace("[PROF ", "[API  ").partition(", time")[0]
    )
    assert (len(log.ids), log.skipped, log.threads) == (1, 0, 2)
    assert "graph" in log.notes[0]


@pytest.mark.parametrize(
    "bad",
    [
        *(zendnn(ms=ms) for ms in ("nan", "-1", "1e999", "")),
        *(onednn(ms=ms) for ms in ("nan", "-1", "inf", "", "1.2.3")),
        zendnn(m="many"),
        zendnn(m=10**400),
        zendnn()[:35],
        zendnn()[:150],
        onednn("32x384:383x1536"),
        onednn()[:-17],
        onednn()[:40],
    ],
)
def test_damaged_records_are_counted_and_shown(bad):
    for good in (zendnn(), onednn()):
        log = read(f"{good}epoch 1 done\n{bad.strip()}\n{good}")
        assert (len(log.ids), log.skipped) == (2, 1)
        assert log.skipped_examples[0].startswith("line 3: ")


def test_two_records_on_one_line():
    assert list(read(zendnn(ms=1).strip() + zendnn(ms=2)).ms) == [1, 2]
    assert list(read(onednn(ms=1).strip() + onednn(ms=2)).ms) == [1, 2]


def test_attention_encloses_its_own_products():
    sdpa = "LOWOHA sdpa_direct: batch=1, num_heads=2, seq_len=8, kv_seq_len=8, head_dim=64, time=2ms\n"
    log = read(
        zendnn(8, 64, 8, 1, at=0.9979)  # a layer that ends just before, with a tile's shape
        + zendnn(8, 64, 8, 0.9, at=0.9990, const="false")
        + zendnn(8, 8, 64, 0.9, at=0.9999, const="false")
        + PROF
        + sdpa
    )
    assert [(log.calls[i].op, ms) for i, ms in zip(log.ids, log.ms, strict=True)] == [("matmul", 1), ("attention", 2)]


def test_a_file_with_two_libraries_says_what_was_left_out():
    both = zendnn() * 3 + onednn()
    assert "--backend onednn" in read(both).notes[0]
    assert len(read(both, "onednn").ids) == 1
    with pytest.raises(ProfileError, match=r"no pytorch records.*ZenDNN"):
        read(both, "pytorch")


def test_trace_self_time_is_per_thread_and_in_any_order():
    events = [
        event("aten::addmm", 110, 60, [[4], [8, 16], [16, 4]]),
        event("aten::copy_", 120, 10),
        event("aten::linear", 100, 100),
        event("aten::relu", 200, 5),
        event("aten::add", 115, 20, tid=2),
        event("PyTorch Profiler (0)", 0, 1000, cat="Trace"),
    ]
    for trace in (events, {"meta": {"traceEvents": 1}, "traceEvents": events}):
        times = {op: row.total_ms * 1000 for (op, _), row in by_shape(trace).items()}
        assert times == pytest.approx(
            {"matmul": 50, "aten::copy_": 10, "aten::linear": 40, "aten::relu": 5, "aten::add": 20}
        )


def test_a_product_inside_a_product_counts_once():
    inner = [event("aten::addmm_", 10 + 40 * i, 40, [[8, 4], [8, 16], [16, 4]]) for i in range(2)]
    (row,) = report([event("aten::bmm", 0, 100, [[2, 8, 16], [2, 16, 4]]), *inner]).shapes
    assert (row.calls, row.gflops) == (1, pytest.approx(2048 / 100e3))


def test_a_damaged_and_cut_off_trace_keeps_its_other_events():
    text = json.dumps({"traceEvents": [event(f"op{i}", 10 * i, 5) for i in range(5)]})
    log = read(text.replace('"op1"', '"o"p1"')[:-30])
    assert ([call.op for call in log.calls], log.skipped) == (["op0", "op2", "op3"], 2)


def test_table_units_prefix_and_hidden_rows():
    table = (
        "INFO 12:00        Name    Self CPU %      Self CPU   CPU total %     CPU total  CPU time avg    # of Calls\n"
        "INFO 12:00 ----------  ------------\n"
        "INFO 12:00 aten::addmm        75.00%        1.500s        75.00%        1.500s     500.000ms             3\n"
        "INFO 12:00     my step         0.01%     250.000us         0.01%     250.000us     250.000us             1\n"
        "INFO 12:00 Self CPU time total: 2.000s\n"
    )
    rows = {op: (row.calls, row.total_ms) for (op, _), row in by_shape(table).items()}
    assert rows == {"matmul": (3, 1500), "my step": (1, 0.25), "(rows not printed)": (0, 499.75)}
    assert by_shape(table, iterations=3)["matmul", ""].total_ms == 500


def test_real_logs_of_one_script_agree():
    zen, dnn, trace = (report(LOGS / name) for name in ("zendnn.log.gz", "onednn.log.gz", "torch-trace.json.gz"))
    table = report(LOGS / "torch-table.txt.gz")
    assert [(r.iterations, r.log.skipped) for r in (zen, dnn, trace, table)] == [(5, 0), (5, 0), (4, 0), (None, 0)]

    def work(result, ops):
        return {(call.op, call.shape, call.flops) for row in result.shapes for call, _ in row.members if call.op in ops}

    assert work(dnn, {"conv2d"}) == work(trace, {"conv2d"})
    assert len(work(dnn, {"conv2d"})) == 4
    experts = {"fused_moe", "gated_mlp"}
    assert work(zen, experts) == work(trace, experts)
    assert ("fused_moe", "24x64:64x64:32x64", 2 * 24 * (64 * 64 + 32 * 64)) in work(zen, experts)
    assert work(zen, {"matmul", "rms_norm"}) == work(trace, {"matmul", "rms_norm"})
    assert sum(trace.log.ms) == pytest.approx(table.total_ms, rel=1e-3)
