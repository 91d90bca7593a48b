"""Loading whole GGUF files, sound and damaged."""

import re
import struct
import sys
import time
import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import normal, run_python
from tests.support.gguf_files import HALVES, PLAIN, gguf, random_blocks, write_gguf

equal = np.testing.assert_array_equal
METADATA = {"a.count": 3, "a.rate": 0.5, "a.flag": True, "a.name": "größe", "a.words": ["x", "", "é"], "a.ids": [1, -2]}


@pytest.fixture
def small(rng, tmp_path):
    tensors = {"norm": normal(rng, 8), "odd": (random_blocks(rng, "Q5_0", (2, 32))[0], "Q5_0"), "last": normal(rng, 8)}
    return write_gguf(tmp_path / "small.gguf", tensors, metadata=METADATA | {"a.rows": [[1, 2], [3]]})


def test_every_kind_loads_with_its_values(rng, tmp_path):
    made = {kind: random_blocks(rng, kind, (2, 64, 768)) for kind in HALVES}
    plain = {dtype: normal(rng, (3, 5), dtype, 9) for dtype in ("float32", "float16", "float64", "int8", "int32")}
    halves = normal(rng, (3, 4), "bfloat16")
    tensors = {kind: (data, kind) for kind, (data, _) in made.items()} | plain | {"b": (halves.view("u1"), "BF16")}
    loaded = zj.load(write_gguf(tmp_path / "no suffix", tensors))
    assert type(loaded) is dict and list(loaded) == list(tensors)
    for name, array in (plain | {"b": halves}).items():
        equal(loaded[name], array, strict=True)
        assert not loaded[name].flags.writeable
    for kind, (data, values) in made.items():
        equal(np.asarray(loaded[kind]), values, strict=True)
        assert loaded[kind].nbytes == data.nbytes
    for kind in PLAIN:
        q, again = zj.formats.from_gguf(made[kind][0], kind, (2, 64, 768)), zj.prepack(loaded[kind]).unpack()
        assert repr(again) == repr(q) and q.dtype == loaded[kind].dtype
        equal(np.asarray(again), made[kind][1])
        equal(np.asarray(np.concatenate([q, loaded[kind]])[3]), made[kind][1][1])
    zj.save(tmp_path / "plain", {kind: loaded[kind] for kind in PLAIN})
    assert b'"zenjit_version":"1"' in (tmp_path / "plain").read_bytes()


def test_metadata(small):
    expected = {"general.architecture": "llama", **METADATA, "a.rows": [[1, 2], [3]]}
    assert repr(zj.formats.gguf_metadata(small)) == repr(expected)


def test_loading_copies_neither_tensors_nor_the_vocabulary(rng, tmp_path):
    data = np.tile(random_blocks(rng, "Q4_K", (1, 4096))[0], (1024, 1))
    path = write_gguf(tmp_path / "m.gguf", {"w": (data, "Q4_K")}, metadata={"words": list(map(str, range(20_000)))})
    zj.load(path)
    tracemalloc.start()
    try:
        assert zj.load(path)["w"].shape == (1024, 4096)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 10
    finally:
        tracemalloc.stop()


def with_kind(content, number):
    """The tensor "odd" has two axes, after which comes its kind."""
    at = content.index(b"odd") + 3 + 4 + 16
    return content[:at] + struct.pack("<I", number) + content[at + 4 :]


@pytest.mark.parametrize(("number", "name"), [(gguf.GGMLQuantizationType.Q8_1, "Q8_1"), (999, "number 999")])
def test_a_kind_that_is_not_read_is_named_and_spoils_nothing(rng, tmp_path, number, name):
    path = write_gguf(tmp_path / "m.gguf", {"odd": np.zeros((2, 32), "f4"), "last": np.float32([1, 2])})
    path.write_bytes(with_kind(path.read_bytes(), number))
    with pytest.warns(UserWarning, match=f"m.gguf.*{name}.*'odd'") as seen:
        loaded = zj.load(path)
    assert list(loaded) == ["last"] and loaded["last"].tolist() == [1, 2] and seen[0].filename == __file__
    with pytest.raises(KeyError, match=name):
        loaded["odd"]


def refused(path, content, cause, read=zj.load):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot load {re.escape(str(path))}: .*{cause}"):
        read(path)


def test_a_file_cut_anywhere_is_called_truncated(small):
    content = small.read_bytes()
    for size in range(0, len(content), 3):
        refused(small, content[:size], "truncated")
    refused(small, content[:-1], "truncated.*tensor 'last'")
    refused(small, content[:50], "truncated", zj.formats.gguf_metadata)


def test_damage_is_named(small):
    content = small.read_bytes()

    def put(marker, skip, new):
        at = content.index(marker) + len(marker) + skip
        return content[:at] + new + content[at + len(new) :]

    huge = struct.pack("<Q", 2**60)
    for changed, cause in [
        (put(b"GGUF", 0, b"\x09"), "version 9"),
        (put(b"GGUF", 0, b"\0\0\0\3"), "big-endian"),
        (put(b"GGUF", 4, huge), "its 1152921504606846976 tensors"),
        (put(b"GGUF", 12, huge), "keys"),
        (put(b"a.ids", 8, huge), "truncated or damaged"),
        (put(b"a.words", 8, huge), "truncated or damaged"),
        (put(b"a.words", 16, huge), "truncated or damaged"),
        (put(b"a.count", 0, b"\x63"), "damaged"),
        (put(b"odd", 4, b"\x21"), "'odd' has shape"),
        (put(b"odd", 12, huge), "tensor 'odd' would reach"),
        (put(b"odd", 24, b"\x21"), "not aligned"),
        (put(b"odd", 24, b"\0"), "overlap"),
        (content.replace(b"last", b"norm"), "'norm' appears twice"),
        (content[:-96] + b"\0\x7c" + content[-94:], "scale in tensor 'odd' must be finite"),
        (b"XGUF" + content[4:], "not a GGUF file"),
        (b"version https://git-lfs", "Git LFS"),
    ]:
        refused(small, changed, cause)


def test_any_changed_byte_of_the_header_loads_or_is_refused_at_once(small, recwarn):
    content, start = small.read_bytes(), time.process_time()
    for at in range(len(content) - 128):
        small.write_bytes(content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :])
        try:
            zj.load(small), zj.formats.gguf_metadata(small)
        except ValueError as error:
            assert str(small) in str(error)
    assert time.process_time() - start < 20


@pytest.mark.skipif(sys.platform == "win32", reason="the path would need quoting")
def test_without_the_package_the_extra_is_named(small):
    done = run_python(f"import sys; sys.modules['gguf'] = None; zj.load('{small}')", check=False)
    assert "zenjit[gguf]" in done.stderr
