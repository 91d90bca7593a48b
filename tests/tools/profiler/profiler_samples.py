"""Log lines for the profiler's tests, and ways to read them.

The files in logs/ come from one script that calls each kind of operator, under zentorch 2.13 and PyTorch 2.13: five
passes in the ZenDNN and oneDNN logs, and the same four passes in the trace and the table.
"""

import argparse
import io
import json
from pathlib import Path

from zenjit._tools.profiler import command
from zenjit._tools.profiler.load import load
from zenjit._tools.profiler.report import make_report
from zenjit._tools.profiler.source import Source

LOGS = Path(__file__).parent / "logs"


def zendnn(m=32, k=384, n=1536, ms=0.5, *, at=1.0, const="true", address=0, more=""):
    return (
        f"[PROF   ][verbose][{at:.6f}]:LOWOHA matmul_direct: M={m}, N={n}, K={k}, input_dtype=bf16, weight_dtype=bf16, "
        f"output_dtype=bf16, bias=true, is_weights_const={const}, post_op=[none], Batch_A=1, Batch_B=1, {more}"
        f"plugin_op=zentorch::zentorch_linear_unary, kernel=aocl_dlp, weight_address={address:#x}, time={ms}ms\n"
    )


def onednn(dims="32x384:384x1536", ms=0.5, *, op="matmul", step="exec", prefix="onednn_verbose,v1,primitive,", aux=""):
    memory = "src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 dst:f32::blocked:ab::f0"
    return f"{prefix}{step},cpu,{op},jit:avx2,undef,{memory},attr-scratchpad:user,{aux},{dims},{ms}\n"


def event(name, ts, dur, dims=None, tid=1, **more):
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": name,
        "ts": ts,
        "dur": dur,
        "tid": tid,
        "args": {"Input Dims": dims},
    } | more


def read(data, backend=None):
    if isinstance(data, Path):
        data = data.read_bytes()
    elif not isinstance(data, str | bytes):
        data = json.dumps(data)
    return load(Source(io.BytesIO(data.encode() if isinstance(data, str) else data)), backend)


def report(data, **options):
    return make_report(read(data), "log", **options)


def by_shape(data, **options):
    return {(row.op, row.shape): row for row in report(data, **options).shapes}


def cli(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))
