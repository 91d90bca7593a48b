"""From regions between DequantizeLinear and QuantizeLinear to kernels that read and write codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _codes
from ._codes import INTEGER_CODES, Encoding
from ._graph import Graph, Matcher, Node
from ._layers import softmax_axis
from ._static_product import static_product

_ON_CODES = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "MaxPool")
_PROBABILITIES = {(2.0**-8, 0, "uint8"), (2.0**-8, -128, "int8"), (2.0**-15, 0, "int16")}  # of `integer.softmax`
_PRODUCTS = ("MatMul", "Conv")


def encoding(graph: Graph, node: Node | None) -> Encoding | None:
    """Of a QuantizeLinear or DequantizeLinear on float32, with one constant, positive scale."""
    if node is None or node.op not in ("QuantizeLinear", "DequantizeLinear") or not graph.is_fixed(*node.inputs[1:]):
        return None
    real, codes = (node.inputs[0], node.outputs[0])[:: 1 if node.op == "QuantizeLinear" else -1]
    scale, zero = (graph.constants.get(node.input(i), np.zeros(())) for i in (1, 2))
    if graph.type_name(real) != "float32" or scale.size != 1 or zero.size != 1 or not 0 < scale.item() < np.inf:
        return None
    if node.op == "QuantizeLinear" and _codes.division_type(scale, node.attrs.get("precision", 0)) != np.float32:
        return None
    return Encoding(float(scale.item()), int(zero.item()), graph.type_name(codes))


def _integer_source(graph: Graph, match: Matcher, name: str) -> tuple[str, Encoding] | None:
    """The codes that a tensor is dequantized from and their encoding, if the integer operators take them."""
    node = match.producers.get(name)
    found = encoding(graph, node)
    if node and node.op == "DequantizeLinear" and found and found.dtype in INTEGER_CODES:
        return node.inputs[0], found
    return None


def _dynamic_product(graph: Graph, match: Matcher, node: Node) -> None:
    """ONNX Runtime's dynamic quantization scales exact sums; that is a product of two quantized arrays."""
    product = ("Cast", ("MatMulInteger", "a", "b", "a_zero", "b_zero"))
    found = match(node.outputs[0], ("Mul", product, ("Mul=scales",)))
    if not found or graph.type_name(node.outputs[0]) != "float32":
        return
    source = match.producers.get(found["a"])
    if not source or source.op != "DynamicQuantizeLinear" or source.outputs[::2] != [found["a"], found["a_zero"]]:
        return
    b_scale = [name for name in found["scales"].inputs if name != source.outputs[1]]
    weight = [found["b"], *b_scale, found["b_zero"]]
    if len(b_scale) == 1 and all(name in graph.constants for name in weight):
        b, scale, zero = (graph.constants[name] for name in weight)
        fits = b.ndim == 2 and scale.ndim <= 1 and zero.size == scale.size and scale.size in (1, b.shape[1])
        if fits and np.isfinite(scale).all():
            sides = [graph.insert(node, "Quantized", names, _codes.quantized) for names in (source.outputs[:], weight)]
            node.become("MatMul", sides)


def _move_codes(graph: Graph, match: Matcher, node: Node) -> None:
    """An operator that only moves or picks elements can do so before they are dequantized."""
    source = _integer_source(graph, match, node.inputs[0]) if node.op in _ON_CODES else None
    if source:
        before = match.producers[node.inputs[0]]
        moved = graph.insert(node, node.op, [source[0], *node.inputs[1:]], node.run, **node.attrs)
        graph.types[moved], graph.types[node.outputs[0]] = graph.types[source[0]], np.dtype("float32")
        node.become("DequantizeLinear", [moved, *before.inputs[1:]], **before.attrs)


def _stay_in_codes(graph: Graph, match: Matcher, node: Node) -> None:
    """At a QuantizeLinear: look for an integer operator that gives its codes."""
    result, before = encoding(graph, node), match.producers.get(node.input(0))
    if node.op != "QuantizeLinear" or not result or not before or result.dtype not in INTEGER_CODES:
        return
    while before.op == "Relu" and result.zero_point == np.iinfo(result.dtype).min:  # saturation does the same
        node.inputs[0] = before.inputs[0]
        if not (before := match.producers.get(node.inputs[0])):
            return
    source, rank = _integer_source(graph, match, before.input(0)), graph.rank(before.input(0))
    last_axis: tuple[Any, ...] = (-1, rank - 1) if rank else (-1,)
    if before.op == "DequantizeLinear" and encoding(graph, before) == result:
        node.become("Identity", before.inputs[:1])
    elif not source:
        return
    elif before.op == "Add" and (other := _integer_source(graph, match, before.inputs[1])):
        node.become("IntegerAdd", [source[0], other[0]], _codes.integer_add(source[1], other[1], result))
    elif before.op == "Softmax" and result in _PROBABILITIES:
        if softmax_axis(before.attrs.get("axis"), before.opset) in last_axis:
            node.become("IntegerSoftmax", [source[0]], _codes.integer_softmax(source[1], result))
    elif before.op == "LayerNormalization" and before.outputs[0] == node.inputs[0]:
        vectors = all(graph.rank(name) == 1 for name in before.inputs[1:] if name)
        if vectors and before.attrs.get("axis", -1) in last_axis:
            run = _codes.integer_layer_norm(source[1], result, before.attrs.get("epsilon", 1e-5))
            node.become("IntegerLayerNorm", [source[0], *before.inputs[1:]], run)


def _read_codes(graph: Graph, match: Matcher, node: Node) -> None:
    """A product takes a constant weight as codes, and then a per-tensor input too."""
    if node.op not in _PRODUCTS or graph.type_name(node.outputs[0]) != "float32":
        return
    x, weight = (match.producers.get(name) for name in node.inputs[:2])
    if not weight or not graph.is_fixed(*weight.inputs) or (graph.rank(weight.input(0)) or 0) < 2:
        return
    for side, source in ((1, weight), (0, x if encoding(graph, x) else None)):
        if not source or source.op != "DequantizeLinear" or graph.type_name(source.inputs[0]) == "int32":
            return
        if not side and (known := _integer_source(graph, match, node.inputs[0])):
            if node.op == "Conv":
                node.inputs[0] = graph.insert(node, "Quantized", [known[0]], known[1].reader())
            else:
                node.inputs[0], node.run = known[0], static_product(known[1])
            return
        attrs = {name: value for name, value in source.attrs.items() if name != "output_dtype"}
        node.inputs[side] = graph.insert(node, "Quantized", source.inputs[:], _codes.quantized, **attrs)


def lower_regions(graph: Graph) -> None:
    for rule in (_dynamic_product, _move_codes, _stay_in_codes, _read_codes):
        match = Matcher(graph)
        for node in list(graph.nodes):
            rule(graph, match, node)
        graph.prune()


def bind_encodings(graph: Graph) -> None:
    """Take the constant parameters into each quantize operator that is left on its own."""
    for node in graph.nodes:
        if (found := encoding(graph, node)) and found.dtype in INTEGER_CODES:
            node.become(
                node.op, node.inputs[:1], found.quantizer() if node.op == "QuantizeLinear" else found.dequantizer()
            )
