"""`save` and `load`: plain, quantized and packed weights in a safetensors file. docs/files.md defines the format."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import _checks
from .._tensors import granularity, narrow
from .._tensors.arguments import stored_arguments
from .._tensors.arrays import as_array
from .._tensors.nibbles import pack_nibbles, unpack_nibbles
from .._tensors.packed import PackedWeight, prepack
from .._tensors.quantized import QuantizedArray
from ..dispatch.planners.quantization import Layout
from ..kernels.formats import KINDS
from ..kernels.quant.codes import FOUR_BIT, LIMITS, NARROW_CODES, storage_type
from . import container, gguf_files

_VERSIONS = ("1", "2")  # the second is written only if an entry has the field `storage`
_VERSION_KEY, _ENTRIES_KEY = "zenjit_version", "zenjit_entries"
_ROLES = ("codes", "scale", "zero_point", "offset", "group_index")  # the order of a QuantizedArray's arguments
_PLAIN_TYPES = (*container.TYPES.values(), *FOUR_BIT)
_FIELDS = {"dtype", "shape", "tensors", "block_size", "swapped_axis", "op", "groups"}  # of version 1


def _path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return os.fsdecode(path)


def _swapped(q: QuantizedArray, axis: int) -> QuantizedArray:
    axes = list(range(q.ndim))
    axes[axis], axes[-1] = axes[-1], axes[axis]
    return q._transposed(tuple(axes))


def _taken_apart(value: Any, name: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """An entry's fields, and its arrays by role."""
    fields: dict[str, Any] = {}
    if isinstance(value, PackedWeight):
        fields, value = {"op": value._op, "groups": int(value._groups)}, value.unpack()
    if isinstance(value, QuantizedArray):
        code = stored_arguments(value)[0].code
        value = narrow.widened(value) if code in KINDS and KINDS[code].is_plain else value
        if (axis := stored_arguments(value)[0].axis) != value.ndim - 1:
            fields["swapped_axis"], value = axis, _swapped(value, axis)
        (code, shape, block, _), stored = stored_arguments(value)
        fields |= {"storage": code} if code in NARROW_CODES else {}
        arrays = {role: array for role, array in zip(_ROLES, stored, strict=True) if array is not None}
        return {"dtype": value.dtype.name, "shape": shape, "block_size": block, **fields}, arrays
    array = as_array(value, name)
    dtype = granularity.type_among(array.dtype, f"the dtype of {name}", _PLAIN_TYPES)
    return {"dtype": dtype, "shape": array.shape, **fields}, {
        "values": pack_nibbles(array) if dtype in FOUR_BIT else array
    }


def save(path: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
    """Write `weights` to a safetensors file at `path`, which loads on any CPU.

    `weights` is a dict from names to arrays, `QuantizedArray`s and `PackedWeight`s. If saving fails, a file that was
    already there stays as it was.
    """
    path = _path(path)
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from names to arrays, got {type(weights).__name__}")
    entries: dict[str, Any] = {}
    tensors: dict[str, np.ndarray] = {}
    for name, value in weights.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in weights must be strings, got {name!r}")
        fields, arrays = _taken_apart(value, f"weights[{name!r}]")
        entries[name] = fields | {"tensors": {}}
        for role, array in arrays.items():
            key = name if role == "values" else f"{name}.{role}"
            while key in tensors or key == container.METADATA or (key != name and key in weights):
                key += "_"
            tensors[key], entries[name]["tensors"][role] = array, key
    version = _VERSIONS[any("storage" in entry for entry in entries.values())]
    container.write(path, tensors, {_VERSION_KEY: version, _ENTRIES_KEY: json.dumps(entries)})


def _stored(array: np.ndarray, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The tensor, checked to hold an array of this type and shape."""
    want = storage_type(dtype), Layout(dtype, shape, (), len(shape) - 1).stored_shape
    if (array.dtype.name, array.shape) != want:
        raise ValueError(
            f"its tensor is {array.dtype} of shape {array.shape}, but must be {want[0]} of shape {want[1]}"
        )
    return array


def _plain(entry: dict[str, Any], shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    dtype = _checks.one_of(entry.get("dtype"), "dtype", _PLAIN_TYPES)
    values = _stored(values, dtype, shape)
    if dtype in FOUR_BIT:
        return (unpack_nibbles(values, shape[-1]) if shape else pack_nibbles(values)).view(dtype)
    return values


def _from_blocks(kind: str, shape: tuple[int, ...], block: Any, arrays: dict[str, np.ndarray]) -> QuantizedArray:
    if arrays.keys() != {"codes"} or not shape or shape[-1] % KINDS[kind].size:
        raise ValueError(
            f"it has shape {shape} and the tensors {list(arrays)}; {kind} needs only codes, in whole blocks"
        )
    narrow.check_scales(kind, _stored(arrays["codes"], kind, shape), "its tensor")
    q = QuantizedArray._wrap(*narrow.gguf_parts(kind, shape, arrays["codes"]))
    if tuple(block) != q.block_size:
        raise ValueError(f"block_size is {block}, but {kind} has {q.block_size}")
    return q


def _from_codes(code: str, shape: tuple[int, ...], block: Any, arrays: dict[str, np.ndarray]) -> QuantizedArray:
    if not {"codes", "scale"} <= arrays.keys() <= set(_ROLES):
        raise ValueError(f"it has the tensors {list(arrays)}; it needs codes and scale, and may have {_ROLES[2:]}")
    codes, (scale, zero_point, offset, index) = _stored(arrays["codes"], code, shape), map(arrays.get, _ROLES[1:])
    return QuantizedArray._checked(code, shape, codes, scale, zero_point, block, offset, index)


def _quantized(entry: dict[str, Any], shape: tuple[int, ...], arrays: dict[str, np.ndarray]) -> QuantizedArray:
    code, block = _checks.one_of(entry.get("dtype"), "dtype", list(LIMITS)), entry.get("block_size")
    if len(container.sizes(block, "block_size")) != len(shape):
        raise ValueError(f"block_size is {block}, but shape is {shape}; they must have as many axes")
    if "storage" in entry:
        fitting = [name for name, dtype in NARROW_CODES.items() if dtype == code]
        code = _checks.one_of(entry["storage"], f"the storage of {code} codes", fitting)
    q = (_from_blocks if code in KINDS else _from_codes)(code, shape, block, arrays)
    return (
        _swapped(q, _checks.axis_index(entry["swapped_axis"], q.ndim, "swapped_axis")) if "swapped_axis" in entry else q
    )


def _put_together(entry: Any, tensors: dict[str, np.ndarray], fields: set[str]) -> Any:
    """An entry's value. The tensors that it uses leave `tensors`."""
    if not isinstance(entry, dict) or not isinstance(entry.get("tensors"), dict):
        raise ValueError("it must be a JSON object that lists its tensors")
    if unknown := entry.keys() - fields:
        raise ValueError(f"it has the unknown fields {sorted(unknown)}")
    arrays = {}
    for role, key in entry["tensors"].items():
        if not isinstance(key, str) or key not in tensors:
            raise ValueError(f"its tensor {key!r:.80} is missing, or belongs to another entry")
        arrays[role] = tensors.pop(key)
    shape = container.sizes(entry.get("shape"), "shape")
    plain = arrays.keys() == {"values"} and not entry.keys() & {"block_size", "swapped_axis", "storage"}
    value = _plain(entry, shape, arrays["values"]) if plain else _quantized(entry, shape, arrays)
    if not entry.keys() & {"op", "groups"}:
        return value
    return prepack(value, entry.get("op", ""), groups=entry.get("groups", 0))  # refuses one without the other


def _contents(path: str) -> dict[str, Any]:
    if gguf_files.is_gguf(path):
        return gguf_files.tensors(path)
    tensors, metadata = container.read(path)
    if not metadata.keys() & {_VERSION_KEY, _ENTRIES_KEY}:
        return tensors
    version = metadata.get(_VERSION_KEY, "")
    if version not in _VERSIONS:
        newest = int(_VERSIONS[-1])
        if version.isascii() and version.isdecimal() and len(version) < 10 and int(version) > newest:
            raise ValueError(f"it has format version {version}, newer than this zenjit's {newest}; upgrade zenjit")
        raise ValueError(f"its metadata is damaged: the format version is {version!r:.80}")
    found, fields = {}, _FIELDS if version == "1" else _FIELDS | {"storage"}
    for name, entry in container.json_object(metadata.get(_ENTRIES_KEY, ""), "its list of entries").items():
        try:
            found[name] = _put_together(entry, tensors, fields)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"entry {name!r} is damaged: {error}") from None
    for name in found.keys() & tensors.keys():
        raise ValueError(f"its metadata is damaged: {name!r} names both an entry and a tensor outside it")
    return found | tensors


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The dict that `save` wrote to `path`, or the tensors of any safetensors or GGUF file, by name.

    They are read-only views of the mapped file. A `PackedWeight` is packed again, for this CPU.
    """
    return _read(_contents, path)


def gguf_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A dict of the keys of the GGUF file at `path`, with their values as Python numbers, strings and lists."""
    return _read(gguf_files.metadata, path)


def _read(read: Callable[[str], dict[str, Any]], path: Any) -> dict[str, Any]:
    path = _path(path)
    try:
        return read(path)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
