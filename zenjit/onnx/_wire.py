"""Reading a model's file with its weights set aside.

Protobuf would hold them three times: in the file's bytes, in the message, and in the arrays.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import onnx

_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    number << 3 | _SIZED
    for number in (
        onnx.ModelProto.GRAPH_FIELD_NUMBER,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
        onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
    )
)


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("a number is cut short, or too long")


def _contents(stream: BinaryIO, end: int, wanted: int, message: Any) -> Iterator[int]:
    """Stop at the contents of each field with this tag, and give their end. The other fields go to the message."""
    while (start := stream.tell()) < end:
        tag = _varint(stream)
        if tag & 7 in (_VARINT, _SIZED):
            number = _varint(stream)
            stop = stream.tell() + (number if tag & 7 == _SIZED else 0)
        else:
            stop = stream.tell() + _FIXED_BYTES.get(tag & 7, end + 1)
        if stop > end:
            raise ValueError(f"the field at byte {start} is corrupt, or cut short")
        if tag == wanted:
            yield stop
        else:
            stream.seek(start)
            message.MergeFromString(stream.read(stop - start))


def read_model(stream: BinaryIO) -> tuple[Any, dict[int, bytes]]:
    """The `ModelProto` with no `raw_data` in its initializers, and those bytes by the initializer's index."""
    model, raw, size = onnx.ModelProto(), {}, stream.seek(0, io.SEEK_END)
    stream.seek(0)
    for graph_end in _contents(stream, size, _GRAPH, model):
        for tensor_end in _contents(stream, graph_end, _INITIALIZER, model.graph):
            for data_end in _contents(stream, tensor_end, _RAW_DATA, model.graph.initializer.add()):
                raw[len(model.graph.initializer) - 1] = stream.read(data_end - stream.tell())
    return model, raw
