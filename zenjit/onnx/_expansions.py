"""Operators that are written as others at load, so that the rewrites have one form of each product to know."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from . import _codes
from ._graph import Graph, Node


def _end_with_bias(graph: Graph, node: Node, product: str, bias: str) -> None:
    node.become(*(("Add", [product, bias]) if bias else ("Identity", [product])))


def _last_two_swapped(x: np.ndarray) -> np.ndarray:
    return x.mT if x.ndim > 1 else x


def gemm(graph: Graph, node: Node, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> None:
    (a, b), c = node.inputs[:2], node.input(2) if beta else ""
    dtype = graph.types[node.outputs[0]]

    def scaled(name: str, factor: float) -> str:
        if factor == 1 or not name:
            return name
        name = graph.insert(node, "Mul", [name, graph.constant(np.array(factor, np.promote_types(dtype, "f4")))])
        graph.types[name] = dtype
        return name

    a = graph.insert(node, "Transpose", [a], _last_two_swapped) if transA else a
    product = graph.insert(node, "MatMul", [a, b], linear=bool(transB))
    graph.types[product] = dtype
    _end_with_bias(graph, node, scaled(product, alpha), scaled(c, beta))


def matmul_nbits(
    graph: Graph,
    node: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> None:
    weight = graph.insert(node, "NBits", node.inputs[1:4], _codes.nbits_weight, k=K, n=N, block_size=block_size)
    product = graph.insert(node, "MatMul", [node.inputs[0], weight], linear=True, quantize_input=accuracy_level == 4)
    graph.types[product] = graph.types[node.outputs[0]]
    _end_with_bias(graph, node, product, node.input(5))


def bound_clip(graph: Graph, node: Node) -> None:
    """A bound that is left out is the type's largest finite number, so infinities do not pass."""
    dtype = graph.types[node.outputs[0]]
    largest = float(ml_dtypes.finfo(dtype).max)
    if node.opset < 11:  # the bounds are float32 attributes
        largest = min(largest, float(np.finfo(np.float32).max))
        node.attrs = {"min": -largest, "max": largest} | node.attrs
    else:
        node.inputs[1:] = [
            node.input(i) or graph.constant(np.array(sign * largest, dtype)) for i, sign in ((1, -1), (2, 1))
        ]


def _dequantized(graph: Graph, node: Node, inputs: list[str], axis: int) -> str:
    name = graph.insert(node, "DequantizeLinear", inputs, axis=axis, output_dtype=TensorProto.FLOAT)
    graph.types[name] = np.dtype("float32")
    return name


def _requantize(graph: Graph, node: Node, op: str, inputs: list[str], axis: int, **attrs: Any) -> None:
    product = graph.insert(node, op, inputs, **attrs)
    graph.types[product] = np.dtype("float32")
    node.become("QuantizeLinear", [product, *node.inputs[6:8]], axis=axis, precision=TensorProto.FLOAT)


def qlinear_matmul(graph: Graph, node: Node) -> None:
    a, b = _dequantized(graph, node, node.inputs[:3], -2), _dequantized(graph, node, node.inputs[3:6], -1)
    _requantize(graph, node, "MatMul", [a, b], -2)


def qlinear_conv(
    graph: Graph,
    node: Node,
    *,
    auto_pad: Any = None,
    dilations: Any = None,
    group: Any = None,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> None:
    inputs = [_dequantized(graph, node, node.inputs[:3], 1), _dequantized(graph, node, node.inputs[3:6], 0)]
    if node.input(8):
        scale = graph.insert(node, "Mul", [node.inputs[1], node.inputs[4]])
        inputs.append(_dequantized(graph, node, [node.inputs[8], scale], 0))
    _requantize(graph, node, "Conv", inputs, 1, **node.attrs)
