"""From a file, bytes or a `ModelProto` to a checked `Model`."""

from __future__ import annotations

import heapq
import io
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, helper, numpy_helper

from ._inference import ONNX_ERRORS, infer, shape_of
from ._model import FLOATS, Model, Node, numpy_type
from ._support import NEWEST_OPSET, UnsupportedModelError, refuse_unsupported
from ._values import sealed
from ._wire import read_model

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class NodeArg(NamedTuple):
    """An input or output of a model. An axis is a size, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    """What a model says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class _Invalid(Exception):
    """The model breaks ONNX's rules."""


def _external_bytes(tensor: Any, path: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"tensor {tensor.name!r} has its data in {location!r}"
    if path is None:
        raise _Invalid(f"{where}, but a model given in memory has no folder; give its path")
    # A download cache links both the model and its data into one folder of blobs.
    folders = path.parent.resolve(), path.resolve().parent
    if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
        raise _Invalid(f"{where}; the path must be relative, and stay inside the model's folder")
    file = Path(os.path.realpath(folders[0] / location))
    if not any(map(file.is_relative_to, folders)):
        raise _Invalid(f"{where}, which is a link that leads outside the model's folder")
    if not file.is_file():
        raise _Invalid(f"{where}, but there is no such file in {folders[0]}")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise _Invalid(f"{where}, {length} bytes from offset {offset}, but the file has {size} bytes")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def _from_bytes(tensor: Any, raw: bytes) -> np.ndarray:
    dtype = numpy_type(tensor.data_type)
    if dtype.kind in "biuf" or dtype in FLOATS:  # whole bytes each, which need no copy
        return np.frombuffer(raw, dtype).reshape(tensor.dims)
    return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw))


def _array(tensor: Any, path: Path | None, raw: bytes | None = None) -> np.ndarray:
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = _external_bytes(tensor, path)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        return sealed(np.asarray(numpy_helper.to_array(tensor) if raw is None else _from_bytes(tensor, raw)))
    except (ValueError, TypeError, KeyError) as error:
        raise _Invalid(f"tensor {tensor.name!r} is corrupt: {error}") from None


def _attribute(attribute: Any, path: Path | None) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return _array(value, path)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _node(proto: Any, index: str, opsets: dict[str, int], path: Path | None) -> Node:
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    op = f"{domain}.{proto.op_type}" if domain else proto.op_type
    label = f"node {proto.name!r} ({op})" if proto.name else f"node {index} ({op})"
    if domain not in opsets:
        raise _Invalid(f"{label} has no opset: the model does not import domain {domain!r}")
    attrs = {attribute.name: _attribute(attribute, path) for attribute in proto.attribute}
    inputs, outputs = list(proto.input), list(proto.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    return Node(op, inputs, outputs, attrs, label, opsets[domain])


@dataclass
class _Flattener:
    """Gathers a graph's nodes and constants. An If's branches join them, under guards and with names of their own."""

    opsets: dict[str, int]
    path: Path | None
    constants: dict[str, np.ndarray]
    nodes: list[Node] = field(default_factory=list)
    protos: list[Any] = field(default_factory=list)

    def add(self, graph: Any, names: Mapping[str, str], guards: Any = (), place: str = "") -> None:
        for index, proto in enumerate(graph.node):
            node = _node(proto, f"{place}{index}", self.opsets, self.path)
            node.inputs, node.outputs = ([names.get(name, name) for name in own] for own in (node.inputs, node.outputs))
            node.guards, key = guards, next(iter(node.attrs), "")
            literal = key in _LITERALS or isinstance(node.attrs.get("value"), np.ndarray)
            if node.op == "Constant" and literal and len(node.outputs) == 1 and node.outputs[0] not in self.constants:
                self.constants[node.outputs[0]] = sealed(np.asarray(node.attrs[key], _LITERALS.get(key)))
                continue
            made = self._choices(node, names, f"{place}{index}") if node.op == "If" else [node]
            self.nodes += made
            self.protos += [proto] * len(made)

    def _choices(self, node: Node, outer: Mapping[str, str], place: str) -> list[Node]:
        """For each output, a node that picks one branch's."""
        results = []
        for truth, side in ((True, "then"), (False, "else")):
            branch, inner = node.attrs.get(f"{side}_branch"), f"{place}.{side}."
            if (
                not isinstance(branch, onnx.GraphProto)
                or len(node.inputs) != 1
                or len(branch.output) < len(node.outputs)
            ):
                raise _Invalid(f"{node.label} needs a condition, and two branches that give its outputs")
            own = [*(tensor.name for tensor in branch.initializer), *(name for n in branch.node for name in n.output)]
            names = {**outer, **{name: f"If.{inner}{name}" for name in own if name}}
            self.constants.update({names[tensor.name]: _array(tensor, self.path) for tensor in branch.initializer})
            self.add(branch, names, (*node.guards, (node.inputs[0], truth)), inner)
            results.append([names.get(info.name, info.name) for info in branch.output])
        return [
            Node("If", [*node.inputs, *pair], [name], {}, node.label, node.opset, node.guards)
            for name, *pair in zip(node.outputs, *results, strict=False)
        ]


def _order(nodes: list[Node], given: set[str]) -> list[int]:
    """An order in which the nodes can run, as near to the file's as may be."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise _Invalid(f"{node.label} writes {name!r}, which already has a value")
            makers[name] = index
    waiting, readers = [{*node.reads} - given - {""} for node in nodes], defaultdict(list)
    for index, names in enumerate(waiting):
        for name in names:
            if name not in makers:
                raise _Invalid(f"{nodes[index].label} reads {name!r}, which nothing defines")
            readers[name].append(index)
    ready, order = [index for index, names in enumerate(waiting) if not names], []
    while ready:
        order.append(heapq.heappop(ready))
        for name in nodes[order[-1]].outputs:
            for index in readers[name]:
                waiting[index].remove(name)
                if not waiting[index]:
                    heapq.heappush(ready, index)
    if len(order) < len(nodes):
        raise _Invalid("its nodes form a cycle")
    return order


def _argument(info: Any, graph: Model) -> NodeArg:
    kind = info.type.tensor_type.elem_type
    if info.name in graph.types:
        declared, kind = kind, helper.np_dtype_to_tensor_dtype(graph.types[info.name])
        if declared not in (kind, TensorProto.UNDEFINED):
            names = map(TensorProto.DataType.Name, (declared, kind))
            raise _Invalid("output {!r} is declared as {}, but it is {}".format(info.name, *names))
    shape = shape_of(info) or graph.shapes.get(info.name, ())
    return NodeArg(info.name, f"tensor({TensorProto.DataType.Name(kind).lower()})", list(shape))


def _read(model: Any, raw: dict[int, bytes], path: Path | None) -> tuple[Model, list[NodeArg], list[NodeArg]]:
    if not model.graph.output:
        raise _Invalid("it has no graph with outputs")
    constants = {tensor.name: _array(tensor, path, raw.get(i)) for i, tensor in enumerate(model.graph.initializer)}
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
    inputs = [info for info in model.graph.input if info.name not in constants]
    faults = [f"input {info.name!r}: it is not a tensor" for info in inputs if not info.type.tensor_type.elem_type]
    sparse = [tensor.values.name for tensor in model.graph.sparse_initializer]
    faults += [f"initializer {name!r}: it is sparse" for name in sparse]
    if opsets.get("", 0) > NEWEST_OPSET:
        faults.append(f"the model: its opset is {opsets['']}, and the newest known is {NEWEST_OPSET}")
    flat = _Flattener(opsets, path, constants)
    flat.add(model.graph, {})
    nodes, protos = flat.nodes, flat.protos
    given = {*constants, *sparse, *(info.name for info in inputs)}
    order = _order(nodes, given)
    graph = Model([nodes[i] for i in order], constants, [i.name for i in inputs], [o.name for o in model.graph.output])
    about = model.producer_name, model.graph.name, model.graph.doc_string, model.domain, model.doc_string
    graph.metadata = ModelMetadata(*about, model.model_version, {p.key: p.value for p in model.metadata_props})
    if missing := set(graph.outputs) - given - {name for node in nodes for name in node.outputs if name}:
        raise _Invalid(f"nothing defines its output {min(missing)!r}")
    broken = infer(graph, model, [protos[i] for i in order], opsets)
    refuse_unsupported(graph, faults)
    if broken:
        raise _Invalid(" ".join(str(broken).split()))
    return graph, [_argument(info, graph) for info in inputs], [_argument(info, graph) for info in model.graph.output]


def load(source: Any) -> tuple[Model, list[NodeArg], list[NodeArg]]:
    """The graph, of supported nodes only, and its inputs and outputs."""
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
    elif not isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto):
        raise TypeError(f"path_or_model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    try:
        if isinstance(source, onnx.ModelProto):
            return _read(source, {}, None)
        with path.open("rb") if path else io.BytesIO(source) as stream:
            return _read(*read_model(stream if stream.seekable() else io.BytesIO(stream.read())), path)
    except UnsupportedModelError:
        raise
    # A damaged field may surface as any of these from protobuf or the onnx package.
    except (_Invalid, DecodeError, ValueError, TypeError, KeyError, RuntimeError, *ONNX_ERRORS) as error:
        raise ValueError(f"{path or 'the model'} is not a valid ONNX model: {error}") from None
