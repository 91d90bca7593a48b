"""Logs as people bring them, the limits, and fuzzing."""

import contextlib
import gzip
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from profiler_samples import LOGS, event, onednn, read, report, zendnn

from zenjit._tools.profiler import exports, json_events, source
from zenjit._tools.profiler.model import ProfileError

SAMPLES = {path.name: gzip.decompress(path.read_bytes()).decode() for path in sorted(LOGS.glob("*.gz"))}
ENCODINGS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "two gzip members": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
DECORATIONS = {
    "pasted from a web page": lambda line: line.replace("  ", "\xa0 ").encode(),
    "colour": lambda line: f"\x1b[1;32m{line[:40]}\x1b[0m{line[40:]}\x1b[0m".encode(),
    "timestamp": lambda line: f"2025-01-02T03:04:05.678Z [rank0]: {line}".encode(),
    "own output": lambda line: b'{"loss": 0.5} caf\xe9 \x00\n 50%|##  | 1/2\r' + line.encode(),
}


def records(data):
    log = read(data)
    assert not log.skipped
    return [(log.calls[i], ms) for i, ms in zip(log.ids, log.ms, strict=True)]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_form_reads_the_same(name):
    text = SAMPLES[name]
    expected = records(text)
    for form, encode in ENCODINGS.items():
        assert records(encode(text)) == expected, form
    for form, decorate in DECORATIONS.items() if "json" not in name else ():
        assert records(b"\n".join(map(decorate, text.splitlines()))) == expected, form


def test_records_survive_the_seams_between_chunks(monkeypatch):
    expected = {name: records(text) for name, text in SAMPLES.items()}
    monkeypatch.setattr(source, "_CHUNK", 257)
    monkeypatch.setattr(json_events, "MAX_VALUE", 2000)
    for name, text in SAMPLES.items():
        assert records(ENCODINGS["powershell"](text)) == expected[name]


def test_cut_off_gzip_keeps_what_came_before():
    log = read(gzip.compress("".join(onednn(ms=i) for i in range(1000)).encode())[:-500])
    assert 500 < len(log.ids) < 1000
    assert "cut off" in log.notes[0]


@pytest.mark.parametrize("data", ["", " \n", "hello\n", '{"a": 1}', '{"traceEvents": []}', b"\x00\xff\x01" * 99])
def test_no_records_says_how_to_make_a_log(data):
    with pytest.raises(ProfileError, match=r"(?s)ZENJIT_VERBOSE=1.*ZENDNNL_ENABLE_PROFILER=1.*ONEDNN_VERBOSE=1"):
        read(data)


def test_other_archives_are_named():
    with pytest.raises(ProfileError, match="zip file"):
        read(b"PK\x03\x04" + bytes(99))


def test_a_long_line_is_refused_without_reading_on():
    stream = io.BytesIO(zendnn().encode() + b"x" * 20 * source.MAX_LINE)
    with pytest.raises(ProfileError, match="line 2 is longer than the limit of 1,048,576"):
        list(source.lines(source.Source(stream).text()))
    assert stream.tell() < 2 * source.MAX_LINE
    assert len(read(zendnn() + "x" * source.MAX_LINE).ids) == 1


def test_json_limits():
    def nested(depth):
        return json.dumps([event("op", 0, 1, more="HERE")]).replace('"HERE"', "[" * (depth - 1) + "]" * (depth - 1))

    assert len(read(nested(64)).ids) == 1
    assert len(read([event("[" * 99, 0, 1)]).ids) == 1
    for text in (nested(65), nested(10**5), "[" * 10**6, '{"a":' * 10**5):
        with pytest.raises(ProfileError, match="limit of 64 levels"):
            read(text)
    with pytest.raises(ProfileError, match="longer than the limit"):
        read([event("x" * 3 * json_events.MAX_VALUE, 0, 1)])


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    assert read([event("a\x1b]0;title\x07\ud800b", 0, 1)]).calls[0].op == "a?]0;title??b"


def survives(data):
    """Either a clear refusal or a report that exports; returns the report."""
    with contextlib.suppress(ProfileError):
        result = report(data, peak=lambda call: 100.0)
        out = io.StringIO()
        exports.write_json([result], out)
        assert json.loads(out.getvalue())["logs"][0]["total_ms"] >= 0
        return result


FUZZ = settings(max_examples=200, derandomize=True, deadline=None, database=None)
LINES = sorted({line for name in ("zendnn.log.gz", "onednn.log.gz") for line in SAMPLES[name].splitlines()[:60]})
TABLE = SAMPLES["torch-table.txt.gz"].splitlines()[:16]
JUNK = st.sampled_from(["", ",", "0", "-1", "9" * 30, "1e308", "nan", "x", ":", "[", "]", "=", "  ", "٣"]) | st.text(
    max_size=4
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)


@st.composite
def damaged(draw, lines):
    parts = re.split(r"(\d+|\W)", draw(st.sampled_from(lines)))
    for _ in range(draw(st.integers(1, 3))):
        parts[draw(st.integers(0, len(parts) - 1))] = draw(JUNK)
    return "".join(parts)


@FUZZ
@given(st.lists(damaged(LINES), max_size=4))
def test_fuzz_damaged_lines_do_not_harm_their_neighbours(lines):
    good = zendnn(7, 7, 7) * 5
    log = survives(good + "\n".join(lines) + "\n" + good).log
    assert list(log.ids).count(0) == 10


@FUZZ
@given(st.lists(damaged(TABLE), max_size=4))
def test_fuzz_tables(lines):
    survives("\n".join([TABLE[1], *lines, "Self CPU time total: 1ms"]))


REAL_EVENTS = list(
    {e["name"]: e for e in json.loads(SAMPLES["torch-trace.json.gz"])["traceEvents"] if "args" in e}.values()
)


@FUZZ
@given(st.sampled_from(REAL_EVENTS), st.data())
def test_fuzz_trace_events(real, data):
    changed = {**real, "args": dict(real["args"])}
    for part in (changed["args"], changed):
        for key in data.draw(st.lists(st.sampled_from(sorted(part)), max_size=2) if part else st.just([])):
            part[key] = data.draw(VALUES)
    assert survives([event("first", 0, 1, tid="own"), changed]).log.calls[0].op == "first"


@FUZZ
@given(
    st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"traceEvents":[', b"onednn_verbose,"]), st.binary(max_size=60)
)
def test_fuzz_bytes(start, rest):
    survives(start + rest)
