import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import zenjit as zj
from tests.support import run_python
from tests.support.internals import ALL_TIERS

FIXTURE = Path(__file__).parents[1] / "data" / "version1.safetensors"


def weights():
    """What the version 1 fixture holds. That file must never be written again, so add no entries here."""
    values = (np.arange(6 * 9).reshape(6, 9) * 7 % 16 - 8).astype(np.float32)
    steps = (np.arange(12).reshape(6, 2) + 1) / 8
    grouped = zj.QuantizedArray(values.astype("int4"), steps.astype("float16"), block_size=8)
    zero_point, index = np.arange(12, dtype=np.uint8).reshape(6, 2), np.arange(9) % 2
    return {
        "plain": values,
        "bfloat16": values.astype("bfloat16"),
        "nibbles": values.astype("int4"),
        "grouped": grouped,
        "grouped.scale": np.int64(3),
        "turned": grouped.T,
        "ordered": zj.QuantizedArray((values + 8).astype("uint4"), steps, zero_point, offset=-steps, group_index=index),
        "affine": zj.QuantizedArray(values.astype("int8"), 0.25, -300),
        "float8": zj.QuantizedArray(values.astype("float8_e4m3fn"), steps[:2], block_size=(3, 5)),
        "float4": zj.QuantizedArray(values.astype("float4_e2m1fn"), steps[:, :1].astype("bfloat16")),
        "packed": zj.prepack(values, "matmul"),
        "packed quantized": zj.prepack(grouped),
    }


def assert_alike(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_alike(actual[name], expected[name])
    elif isinstance(expected, zj.PackedWeight):
        assert repr(actual).partition("nbytes")[0] == repr(expected).partition("nbytes")[0]  # the operator and the type
        assert_alike(actual.unpack(), expected.unpack())
    elif isinstance(expected, zj.QuantizedArray):
        assert actual.block_size == expected.block_size
        for name in ("codes", "scale", "zero_point", "offset", "group_index", "__array__"):
            a, b = (getattr(q, name) for q in (actual, expected))
            assert_alike(*((a(), b()) if callable(b) else (a, b)))
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        assert type(actual) is np.ndarray and (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
        assert actual.tobytes() == expected.astype(actual.dtype).tobytes()


def parts(path):
    content = Path(path).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def assembled(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_the_version_1_fixture_loads_on_any_tier():
    with zj.options(isa=ALL_TIERS["generic"]):
        loaded = zj.load(FIXTURE)
    assert_alike(loaded, weights())


def test_save_still_writes_version_1(path):
    zj.save(path, weights())
    assert_alike(zj.load(path), weights())
    (ours, _), (fixed, _) = parts(path), parts(FIXTURE)
    assert ours["__metadata__"] == fixed["__metadata__"] and ours.keys() == fixed.keys()


def test_awkward_arrays_and_names(path):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    cube = zj.quantize(x, "uint4", block_size=(1, 2, 3))
    given = {
        "strided": x[::-1, :, ::2].T,
        "swapped": x.astype(">f8"),
        "empty": x[:0],
        "scalar": np.array(-3, "int4"),
        "": x > 3,
        "__metadata__": x.astype("float8_e5m2"),
        'ü "\n': [1, 2],
        **{"cube": cube, "cube.T": cube.T, "turned twice": cube.T.mT, "part": cube[::-1], "none": cube[:0]},
        "one": zj.quantize(np.float32(3), "int4"),
    }
    zj.save(path, given)
    loaded = zj.load(path)
    zj.save(path, {})  # what was loaded outlives the file
    assert_alike(loaded, given)
    assert zj.load(str(path)) == {} and os.listdir(path.parent) == [path.name]


def test_other_programs_files_both_ways(path):
    given = {
        name: np.arange(6).reshape(2, 3).astype(name) for name in ("float16", "int64", "bfloat16", "float8_e4m3fn")
    }
    safetensors.numpy.save_file(given, path, {"format": "pt"})
    loaded = zj.load(path)
    assert_alike({name: loaded[name] for name in given}, given)
    assert not any(array.flags.owndata or array.flags.writeable for array in loaded.values())
    zj.save(path, {"w": given["int64"], "q": zj.QuantizedArray(np.array([1, -2, 3], "int4"), 0.5)})
    theirs = safetensors.numpy.load_file(path)
    assert_alike(theirs["w"], given["int64"])
    assert theirs["q.codes"].tolist() == [0xE1, 0x03] and theirs["q.scale"].tolist() == [0.5]
    path.write_bytes(assembled({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"\xf1"))
    assert zj.load(path)["w"].astype("f4").tolist() == [0.5, -6]


def test_a_failed_save_leaves_the_old_file_whole(path):
    zj.save(path, {"w": np.ones(3)})
    before = path.read_bytes()
    for given, message in [
        ({"w": ["text"]}, r"weights\['w'\]"),
        ({1: [1]}, "names"),
        ([1], "dict"),
        ({"w": [1j]}, "complex"),
    ]:
        with pytest.raises(TypeError, match=message):
            zj.save(path, given)
    code = f"""
        import resource, signal
        signal.signal({signal.SIGXFSZ.value}, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        zj.save({str(path)!r}, dict(w=np.ones(9999)))
    """
    assert f"OSError: cannot save {path}" in run_python(code, check=False).stderr
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
    with pytest.raises(FileNotFoundError, match=r"nowhere.w"):
        zj.save(path.parent / "nowhere" / "w", {})
    with pytest.raises(IsADirectoryError):
        zj.save(path.parent, {})


def test_saving_keeps_links_and_permissions(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    zj.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    zj.save(link, {"w": [1]})
    assert link.is_symlink() and list(zj.load(path)) == ["w"] and path.stat().st_mode & 0o777 == 0o640


def refused(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot load {re.escape(str(path))}: .*{cause}"):
        zj.load(path)


def test_truncated_foreign_and_newer_files(path):
    content, (header, data) = FIXTURE.read_bytes(), parts(FIXTURE)
    for size in (0, 5, 8, 9, 100, len(content) - len(data), len(content) - 1):
        refused(path, content[:size], "truncated")
    refused(path, content + b"\0", "damaged")
    refused(path, b"GGUF\3\0\0\0" + bytes(99), "no keys and no tensors")
    refused(path, b"just some text, long enough", "not a safetensors file")
    for text in (b'{"a": 1', b'{"a":' + b"[" * 100_000, b'{"\xff": 1}', b" []", b'{"a": {}, "a": {}}'):
        refused(path, assembled(text, b""), "header is damaged")
    refused(path, assembled({"w": {"dtype": "U8", "shape": [0, 2**70], "data_offsets": [0, 0]}}, b""), "too large")
    header["__metadata__"]["zenjit_version"] = "3"
    refused(path, assembled(header, data), "version 3, newer")


def test_a_group_index_out_of_range_never_reaches_a_kernel(path):
    header, data = parts(FIXTURE)
    start = header["ordered.group_index"]["data_offsets"][0]
    refused(
        path, assembled(header, data[:start] + b"\xff\xff\xff\x7f" + data[start + 4 :]), "'ordered'.*group_index holds"
    )


def damaged(node):
    """Copies of a JSON value with one part replaced or removed."""
    yield from (None, True, -1, 0, 7, 2**70, 1.5, "uint8", "plain", [], [[]], {})
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        without = node.copy()
        del without[key]
        yield without
        for child in damaged(node[key]):
            changed = node.copy()
            changed[key] = child
            yield changed


def test_any_damage_to_the_header_is_an_error_or_harmless(path):
    given = weights()
    zj.save(path, {name: given[name] for name in ("nibbles", "turned", "ordered", "packed quantized")})
    header, data = parts(path)
    metadata = header["__metadata__"]
    entries = map(json.dumps, damaged(json.loads(metadata["zenjit_entries"])))
    headers = [*damaged(header), *(header | {"__metadata__": metadata | {"zenjit_entries": text}} for text in entries)]
    errors = 0
    for changed in headers:
        path.write_bytes(assembled(changed, data))
        try:
            loaded = zj.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            errors += 1
            continue
        for value in loaded.values():
            if isinstance(value, zj.QuantizedArray):
                assert np.isfinite(np.asarray(value)).all()
        del loaded
    assert errors > 0.9 * len(headers)
