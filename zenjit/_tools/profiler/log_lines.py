"""Writing zenjit's own log: a line for each call."""

from __future__ import annotations

import sys

from ...dispatch.runtime import tracing

MARKER = "zenjit_verbose,"


def describe(record: tracing.Record) -> str:
    """The part of a record's log line that equal calls share."""
    shapes = ":".join("x".join(map(str, shape)) for shape in record.shapes)
    dims = " ".join(f"{name}:{value}" for name, value in record.dims.items())
    return (
        f"op={record.op},shapes={shapes},dtypes={':'.join(record.dtypes)},dims={dims},flops={record.flops},"
        f"kernel={record.kernel.replace(',', ';')},isa={record.isa},threads={record.threads},"
        f"cache={'hit' if record.cache_hit else 'miss'}"
    )


def log_line(record: tracing.Record) -> str:
    return (
        f"{MARKER}{describe(record)},compile={record.compile_seconds * 1e3:.6g}ms,"
        f"pack={record.pack_seconds * 1e3:.6g}ms,time={record.seconds * 1e3:.6g}ms\n"
    )


def log_record(record: tracing.Record) -> None:
    """What the `verbose` option does with each call."""
    if sys.stderr is not None:
        sys.stderr.write(log_line(record))  # in one piece, so that threads do not mix their lines
