"""Checking a model's nodes, and finding its types and shapes, with the `onnx` package."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ._model import Model, Node, Shape
from ._table import LOWERINGS

ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_SMALL = 64  # elements; inference reads the values of shapes, axes and pads, and needs no weights


def shape_of(info: Any) -> Shape | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )


def _floor_mode(attrs: dict[str, Any]) -> dict[str, Any]:
    """A pool's attributes without `ceil_mode`, for the same shape. Inference may count a window of padding alone."""
    attrs = {name: value for name, value in attrs.items() if name != "ceil_mode"}
    if attrs.get("auto_pad", "") in ("", "NOTSET"):
        count = len(attrs["kernel_shape"])
        pads, strides, dilations = (
            attrs.get(name, default)
            for name, default in (("pads", [0] * 2 * count), ("strides", [1] * count), ("dilations", [1] * count))
        )
        axes = zip(pads[count:], strides, attrs["kernel_shape"], dilations, strict=True)
        attrs["pads"] = pads[:count] + [min(pad + stride - 1, (taps - 1) * gap) for pad, stride, taps, gap in axes]
    return attrs


def _copy(proto: Any, node: Node, inputs: list[str]) -> Any:
    """One that the `onnx` package can check without opening a file."""
    if node.op in ("MaxPool", "AveragePool") and node.attrs.get("ceil_mode") and node.attrs.get("kernel_shape"):
        return helper.make_node(node.op, inputs, node.outputs, proto.name, **_floor_mode(node.attrs))
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    copy = helper.make_node(proto.op_type, inputs, node.outputs, proto.name, domain=domain)
    for attribute in proto.attribute:
        if isinstance(value := node.attrs[attribute.name], np.ndarray):
            copy.attribute.append(helper.make_attribute(attribute.name, numpy_helper.from_array(value)))
        else:
            copy.attribute.append(attribute)
    return copy


def _skeleton(graph: Model, protos: list[Any], unknown: str) -> tuple[list[Any], list[Any]]:
    """The nodes to infer from, and those of them to check. A Reshape to `unknown` keeps only a tensor's type."""
    nodes, checked = list[Any](), []

    def typed(source: str, name: str) -> str:
        nodes.append(helper.make_node("Reshape", [source, unknown], [name]))
        return name

    for proto, node in zip(protos, graph.nodes, strict=True):
        lowering = LOWERINGS.get(node.op)
        types = (1,) if node.op == "If" else lowering.types if lowering else ()
        if types and (node.op == "If" or proto.domain or not onnx.defs.has(node.op, node.opset)):
            for name, kind in zip(node.outputs, types, strict=False):
                if name and isinstance(kind, str):
                    to = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
                    nodes.append(helper.make_node("Cast", [unknown], [name + unknown], to=to))
                if name and (source := name + unknown if isinstance(kind, str) else node.input(kind)):
                    typed(source, name)
            continue
        # A branch need only suit the shapes that it is taken for. ONNX Runtime lets STFT's signal lack its last axis.
        is_free = node.guards or node.op == "STFT"
        hide = [name for name in node.inputs if is_free and name and name not in graph.constants]
        nodes.append(_copy(proto, node, [typed(n, f"{unknown}{len(nodes)}") if n in hide else n for n in node.inputs]))
        if lowering and not nodes[-1].domain:
            checked.append(nodes[-1])
    return nodes, checked


def infer(graph: Model, model: Any, protos: list[Any], opsets: dict[str, int]) -> Exception | None:
    """Fill in types and shapes, trusting only what the inputs declare. Returns the rule that the model breaks."""
    unknown = graph.unused_name()
    inputs = [info for info in model.graph.input if info.name not in graph.constants]
    inputs.append(helper.make_tensor_value_info(unknown, TensorProto.INT64, [None]))
    small = []
    for name, array in graph.constants.items():
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape))
        if array.size <= _SMALL and array.dtype.kind == "i":  # it would count a Range of floats in its own way
            small.append(numpy_helper.from_array(array, name))
    nodes, checked = _skeleton(graph, protos, unknown)
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    skeleton = helper.make_model(helper.make_graph(nodes, "skeleton", inputs, [], small), opset_imports=imports)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    fault, found = None, []
    try:
        for proto in checked:
            onnx.checker.check_node(proto, context)
        found = onnx.shape_inference.infer_shapes(skeleton, check_type=True, strict_mode=True).graph.value_info
    except ONNX_ERRORS as error:
        fault = error
        try:  # the list of unsupported nodes still wants what types there are
            found = onnx.shape_inference.infer_shapes(skeleton).graph.value_info
        except ONNX_ERRORS:
            found = []
    for info in (*inputs, *found):
        if info.type.tensor_type.elem_type:
            graph.types[info.name] = np.dtype(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
        if (shape := shape_of(info)) is not None:
            graph.shapes[info.name] = shape
    return fault
