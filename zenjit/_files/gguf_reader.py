"""The header of a GGUF file, through the `gguf` package. Only `gguf_files` imports this, when it meets one."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as Type

_LENGTH = struct.Struct("<Q")
_OWN_FIELDS = 3  # the version and the two counts, which the package lists before the keys
_MAX_AXES = 4  # the format's
# The fewest bytes of a key with its value, of a tensor's description, and of a string or an array in an array.
_LEAST_FIELD, _LEAST_TENSOR, _LEAST_ITEM = 13, 24, 8
_MAX_ENTRIES = 1 << 16  # of keys, or of tensors; the largest models have a few thousand


class Tensor(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]  # in NumPy's order
    data: np.ndarray | None  # its bytes; None for a kind that the package does not know


class Reader(gguf.GGUFReader):
    """The package's reader, but for three things that a loader cannot afford.

    It trusts every length, so a damaged one can keep it busy for ever. It keeps two arrays for each word of a
    vocabulary, which outweigh a small model. And one tensor of a kind that is newer than it fails the whole file.
    """

    described: list[Tensor]

    def _require(self, offset: int, nbytes: int, what: str = "its header") -> None:
        if (end := int(offset) + nbytes) > len(self.data):
            raise ValueError(f"it is truncated or damaged: {what} would reach byte {end}, but it has {len(self.data)}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order == "S":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        self._require(offset, np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data.base, dtype, int(count), int(offset))  # type: ignore[arg-type]

    def _require_entries(self, offset: int, count: int, least: int, what: str) -> None:
        self._require(offset, least * count, f"its {count} {what}")
        if count > _MAX_ENTRIES:
            raise ValueError(
                f"its header is damaged, or too large: it lists {count} {what}; the most is {_MAX_ENTRIES}"
            )

    def _build_fields(self, offs: int, count: int) -> int:
        self._require_entries(offs, int(count), _LEAST_FIELD, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self._require_entries(offs, int(count), _LEAST_TENSOR, "tensors")
        return super()._build_tensor_info(offs, count)

    def _array(self, offset: int, keep: bool) -> tuple[list[Any], int]:
        """The items of the array at this offset, if they are to be kept, and where it ends."""
        kind, count = Type(self._get(offset, np.uint32)[0]), int(self._get(offset + 4, np.uint64)[0])
        offset += 12
        if kind in self.gguf_scalar_to_np:
            numbers = self._get(offset, self.gguf_scalar_to_np[kind], count)
            return numbers.tolist() if keep else [], offset + numbers.nbytes
        self._require(offset, _LEAST_ITEM * count)
        content: Any = self.data.base
        item: Any
        items, last = [], len(content) - _LENGTH.size
        for _ in range(count):
            if offset > last:
                self._require(offset, _LENGTH.size)
            if kind == Type.ARRAY:
                item, offset = self._array(offset, keep)
            else:
                start = offset + _LENGTH.size
                offset = start + _LENGTH.unpack_from(content, offset)[0]
                item = keep and content[start:offset].decode(errors="surrogateescape")  # a token may be half a letter
            if keep:
                items.append(item)
        return items, offset

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array stays one stretch of bytes until it is asked for."""
        if raw_type != Type.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        size = self._array(orig_offs, keep=False)[1] - orig_offs
        return size, [self._get(orig_offs, np.uint8, size)], [0], [Type.ARRAY]

    def metadata(self) -> Iterator[tuple[str, Any]]:
        for name, field in list(self.fields.items())[_OWN_FIELDS:]:
            start = field.offset + sum(part.nbytes for part in field.parts[:3])
            yield name, self._array(start, keep=True)[0] if field.types == [Type.ARRAY] else field.contents()

    def _tensor(self, start: int, field: gguf.ReaderField) -> Tensor:
        *_, sizes, number, place = field.parts
        name, shape, kind, offset = field.name, tuple(sizes.tolist()[::-1]), int(number[0]), int(place[0])
        if len(shape) > _MAX_AXES:
            raise ValueError(f"its header is damaged: tensor {name!r:.80} has {len(shape)} axes")
        if kind not in gguf.GGML_QUANT_SIZES:
            return Tensor(name, f"number {kind}", shape, None)
        (block, width), kind_name = gguf.GGML_QUANT_SIZES[kind], gguf.GGMLQuantizationType(kind).name  # type: ignore[index]
        if (shape or (1,))[-1] % block:
            raise ValueError(f"its header is damaged: tensor {name!r} has shape {shape}, which {kind_name} cannot")
        if offset % int(self.alignment):
            raise ValueError(f"its header is damaged: tensor {name!r} starts at {offset}, which is not aligned")
        nbytes = math.prod(shape) // block * width
        if nbytes:
            self._require(start + offset, nbytes, f"tensor {name!r}")
        return Tensor(name, kind_name, shape, self._get(start + offset if nbytes else 0, np.uint8, nbytes))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        if not fields and len(self.fields) == _OWN_FIELDS:
            raise ValueError("its header is damaged: it lists no keys and no tensors")
        self.described = [self._tensor(int(start_offs), field) for field in fields]
        spans = sorted((t.data.ctypes.data, t.data.size, t.name) for t in self.described if t.data is not None)
        spans = [span for span in spans if span[1]]
        for (start, size, name), (following, _, other) in itertools.pairwise(spans):
            if start + size > following:
                raise ValueError(f"its header is damaged: tensors {name!r} and {other!r} overlap")
