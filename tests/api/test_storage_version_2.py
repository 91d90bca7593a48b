"""Version 2 of the file format, which holds codes that are narrower than their type."""

import json

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_storage import FIXTURE as VERSION_1
from tests.api.test_storage import assembled, assert_alike, parts, refused

FIXTURE = VERSION_1.with_name("version2.safetensors")


def weights():
    """What the fixture holds. That file must never be written again, so add no entries here."""
    values = (np.arange(3 * 9).reshape(3, 9) * 7 % 32 - 16).astype(np.float32)
    five = zj.quantize(values / 2, bits=5, scale=0.5)
    six = zj.quantize(values, "uint8", bits=6, block_size=8, scale=np.ones((3, 2)), zero_point=40)
    blocks = (np.arange(2 * 210) * 37 % 256).astype(np.uint8).reshape(2, 210)
    blocks[:, 208:] = np.float16([[0.25], [-0.5]]).view(np.uint8)
    kind = zj.formats.from_gguf(blocks, "Q6_K", (2, 256))
    return {
        "five": five,
        "six": six.T,
        "kind": kind,
        "turned kind": kind.T,
        "packed": zj.prepack(kind),
        "plain": values,
    }


def test_the_fixture_loads():
    loaded = zj.load(FIXTURE)
    assert_alike(loaded, weights())
    assert [loaded[name].nbytes for name in ("five", "kind")] == [3 * 6 + 4, 2 * 210]
    np.testing.assert_array_equal(np.asarray(loaded["six"]), loaded["plain"].T)


def test_save_writes_what_the_docs_describe(tmp_path):
    zj.save(tmp_path / "w", weights())
    (header, data), fixed = parts(tmp_path / "w"), parts(FIXTURE)
    assert (header, data) == fixed and header["__metadata__"]["zenjit_version"] == "2"
    rows = np.frombuffer(data[slice(*header["five.codes"]["data_offsets"])], np.uint8).reshape(3, 6)
    bits = np.unpackbits(rows, -1, 45, "little").reshape(3, 9, 5)
    np.testing.assert_array_equal(bits @ [1, 2, 4, 8, -16], weights()["plain"])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("five", {"storage": "int6"}, "must be uint8 of shape"),
        ("five", {"storage": "uint5"}, "storage of int8 codes"),
        ("five", {"storage": ["int5"]}, "storage of int8 codes"),
        ("five", {"storage": "Q6_K"}, "only codes"),
        ("kind", {"storage": "Q3_K"}, "must be uint8 of shape"),
        ("kind", {"shape": [2, 255]}, "whole blocks"),
        ("kind", {"block_size": [1, 32]}, "block_size"),
        ("plain", {"storage": "int5"}, "dtype"),
    ],
)
def test_damaged_entries(tmp_path, name, change, cause):
    header, data = parts(FIXTURE)
    entries = json.loads(header["__metadata__"]["zenjit_entries"])
    header["__metadata__"]["zenjit_entries"] = json.dumps(entries | {name: entries[name] | change})
    refused(tmp_path / "w", assembled(header, data), f"{name!r} is damaged.*{cause}")


def test_version_1_has_no_storage(tmp_path):
    header, data = parts(FIXTURE)
    header["__metadata__"]["zenjit_version"] = "1"
    refused(tmp_path / "w", assembled(header, data), "unknown fields")
