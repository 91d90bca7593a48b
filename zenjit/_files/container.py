"""The safetensors container: written by its own library, and read here, since that one copies and lacks float8."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import mmap
import os
import secrets
import stat
from typing import Any

import numpy as np

from .._tensors.nibbles import unpack_nibbles

METADATA = "__metadata__"
# What `write` takes, under the names that headers use.
TYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
}
_READABLE = TYPES | {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": "float4_e2m1fn"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_AXES = 64  # NumPy's
_FOREIGN = {
    b"PK\3\4": "a zip archive",
    b"\x93NUMPY": "a .npy file",
    b"version ": "a Git LFS pointer",
}


def write(path: str, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace the file at once, or leave it as it was."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    target = os.path.realpath(path)  # a link keeps pointing at it
    if os.path.exists(target) and not os.path.isfile(target):
        raise (IsADirectoryError if os.path.isdir(target) else OSError)(f"cannot save {path}: it is not a regular file")
    draft = os.path.join(os.path.dirname(target), f".zenjit-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb"):
            mode = stat.S_IMODE(os.stat(target if os.path.exists(target) else draft).st_mode)
        save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, draft, metadata)
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(draft, mode)
        os.replace(draft, target)
    except SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from None
    except OSError as error:
        raise (OSError(error.errno, error.strerror, path) if error.errno else error) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} appears twice")
        found[key] = value
    return found


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is damaged: it is not a JSON object")
    return parsed


def sizes(value: Any, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in value):
        raise ValueError(f"{what} must be a short list of whole numbers, got {value!r:.80}")
    return tuple(value)


def _described(name: str, entry: Any) -> tuple[int, int, str, tuple[int, ...], str]:
    """The tensor's first byte and end, its type, its shape and its name."""
    kind = entry.get("dtype") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in _READABLE:
        raise ValueError(f"tensor {name!r} has dtype {kind!r:.80}; it must be one of {', '.join(_READABLE)}")
    shape = sizes(entry.get("shape"), f"the shape of tensor {name!r}")
    span = sizes(entry.get("data_offsets"), f"the data_offsets of tensor {name!r}")
    bits = 4 if kind == "F4" else 8 * np.dtype(_READABLE[kind]).itemsize
    if len(span) != 2 or 8 * (span[1] - span[0]) != bits * math.prod(shape):
        raise ValueError(f"tensor {name!r} has data_offsets {span}, which do not fit {kind} of shape {shape}")
    return span[0], span[1], _READABLE[kind], shape, name


def _header_bytes(start: bytes, size: int) -> int:
    length = int.from_bytes(start[:8], "little")
    if len(start) > 8 and (start[8:] not in b"{ \t\r\n" or length > _MAX_HEADER_BYTES):
        guess = next((f"; it looks like {what}" for magic, what in _FOREIGN.items() if start.startswith(magic)), "")
        raise ValueError(f"it is not a safetensors file{guess}")
    if size < max(8 + length, 10):
        raise ValueError(f"it is truncated, or not a safetensors file: its {size} bytes do not hold a whole header")
    return length


def read(path: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Read-only arrays over the mapped file, and its metadata. A ValueError says what is wrong with it."""
    with open(path, "rb") as file:
        length = _header_bytes(file.read(9), os.fstat(file.fileno()).st_size)
        try:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"cannot load {path}: too little memory is left to map it") from None
            raise
    header, data = json_object(content[8 : 8 + length].tobytes(), "its header"), content[8 + length :]
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise ValueError("its metadata is damaged: it must map names to strings")
    described, reached = [_described(*item) for item in header.items()], 0
    for start, end, *_, name in sorted(described):
        if start != reached:
            raise ValueError(f"its header is damaged: tensor {name!r} starts at byte {start}, not {reached}")
        reached = end
    if reached != len(data):
        problem = "truncated" if reached > len(data) else "damaged"
        raise ValueError(f"it is {problem}: the header describes {reached} bytes of data, but there are {len(data)}")
    tensors = {}
    for start, end, dtype, shape, name in described:
        raw = data[start:end]
        if dtype == "float4_e2m1fn":
            raw = unpack_nibbles(raw, 2 * len(raw))
        try:
            tensors[name] = raw.view(dtype).reshape(shape)
        except (ValueError, OverflowError):
            raise ValueError(f"tensor {name!r} has shape {shape}, which is too large for NumPy") from None
    return tensors, metadata
