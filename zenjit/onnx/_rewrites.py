"""What is done to a graph at load, in order."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .._tensors.packed import prepack
from .._tensors.quantized import QuantizedArray
from ..kernels.quant.codes import FOUR_BIT
from ._expansions import bound_clip
from ._graph import FLOATS, Graph, Node
from ._layers import FILTER_AXES, transposed
from ._patterns import recognize
from ._program import evaluate, failure
from ._regions import bind_encodings, encoding, lower_regions
from ._table import LOWERINGS

_MAX_FOLLOWERS = 8  # each lengthens the kernel's compilation
_SUMS = ("ReduceMean", "ReduceSum", "ReduceL2")
_ARITHMETIC = (*_SUMS, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Max")


def _expand(graph: Graph) -> None:
    for node in list(graph.nodes):
        if expand := LOWERINGS[node.op].expand:
            expand(graph, node, **node.attrs)
        elif (node.op, len(node.outputs)) == ("Dropout", 1):
            node.become("Identity", node.inputs[:1])
        elif node.op == "Cast" and "" != graph.type_name(node.inputs[0]) == graph.type_name(node.outputs[0]):
            node.become("Identity", node.inputs)
        elif (node.op, len(node.inputs)) == ("Sum", 2):
            node.become("Add", node.inputs)
        elif node.op == "Clip" and graph.types.get(node.outputs[0]) in FLOATS:
            bound_clip(graph, node)
    graph.prune()


def _fold(graph: Graph, spared: str = "") -> None:
    """Compute each node whose inputs are constants, unless it is the `spared` operator."""
    kept = []
    for node in graph.nodes:
        shape = graph.shapes.get(node.input(0), (None,))
        if node.op == "Shape" and all(isinstance(size, int) for size in shape):
            sizes = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
            graph.constants[node.outputs[0]] = np.array(sizes, np.int64)
        elif node.op != spared and graph.is_fixed(*node.inputs):
            graph.constants |= evaluate(graph, node)
        else:
            kept.append(node)
    graph.nodes = kept
    graph.prune()


def _widen_statistics(graph: Graph) -> None:
    """Keep 16-bit sums, their terms and what is derived from them alone in float32, as the norms' kernels do.

    The square of a float16 overflows from 256 on.
    """
    summed = {node.inputs[0] for node in graph.nodes if node.op in _SUMS}
    wide: dict[str, str] = {}

    def widened(node: Node, name: str) -> str:
        if name in wide or (name and graph.type_name(name) == "int64"):  # axes, or an exponent
            return wide.get(name, name)
        return name and graph.insert(node, "Cast", [name], to=TensorProto.FLOAT)

    for node in graph.nodes:
        name = node.outputs[0]
        if node.op not in _ARITHMETIC or graph.type_name(name) not in ("float16", "bfloat16"):
            continue
        starts = node.op in _SUMS or (node.op in ("Mul", "Pow", "Exp") and name in summed)
        if starts or any(operand in wide for operand in node.inputs):
            result = graph.insert(node, node.op, [widened(node, operand) for operand in node.inputs], **node.attrs)
            if starts or all(operand in wide or graph.is_fixed(operand) for operand in node.inputs):
                wide[name] = result
            node.become("Cast", [result], to=helper.np_dtype_to_tensor_dtype(graph.types[name]))
    graph.prune()


def _can_follow(graph: Graph, head: Node, node: Node) -> bool:
    if head.op == "Conv" and any((graph.rank(name) or 0) > 4 for name in node.inputs):
        return False  # such an operand has no NHWC form
    if node.op == "QuantizeLinear":
        found = encoding(graph, node)
        return found is not None and found.dtype not in ("uint16", *FOUR_BIT)
    return not node.run and LOWERINGS[node.op].step is not None


def _fuse(graph: Graph) -> None:
    """Make post-ops of the elementwise nodes after a product, while each is the only reader of the one before."""
    uses = graph.uses()
    heads: dict[str, Node] = {}  # the products that can take another post-op, by their output
    nodes: dict[Node, None] = {}
    for node in graph.nodes:
        sides = node.inputs[: 2 if node.op in ("Add", "Mul") else 1]
        name = next((name for name in sides if name in heads and uses[name] == 1), None)
        if name and _can_follow(graph, heads[name], node):
            head = heads.pop(name)
            node.inputs.remove(name)
            head.followers.append(node)
            head.outputs = node.outputs
            del nodes[head]  # it moves here, where the follower's operands exist
            nodes[head] = None
            if node.op != "QuantizeLinear" and len(head.followers) < _MAX_FOLLOWERS:
                heads[head.outputs[0]] = head
        else:
            nodes[node] = None
            if node.op in ("MatMul", "Conv") and graph.types.get(node.outputs[0]) in FLOATS:
                heads[node.outputs[0]] = node
    graph.nodes = list(nodes)


def _packed(weight: Any, node: Node) -> Any:
    if node.op == "Conv":
        return prepack(transposed(weight, FILTER_AXES), "conv2d", groups=node.attrs.get("group", 1))
    return prepack(weight, "linear" if node.attrs.get("linear") else "matmul")


def _prepack(graph: Graph) -> None:
    packs: dict[Any, str] = {}
    uses = graph.uses()
    for node in graph.nodes:
        name = node.input(1)
        weight = graph.constants.get(name) if node.op in ("MatMul", "MatMulInteger", "Conv") else None
        if weight is None or weight.ndim < 2 or not weight.size:
            continue
        if isinstance(weight, QuantizedArray) or weight.dtype in FLOATS or node.op == "MatMulInteger":
            key = name, node.op, node.attrs.get("linear"), node.attrs.get("group")
            try:
                node.inputs[1] = packs[key] = packs.get(key) or graph.constant(_packed(weight, node))
            except ValueError as error:
                raise failure(node, error) from error
            uses[name] -= 1
            if not uses[name]:  # so that only one weight at a time is held twice
                del graph.constants[name]


def rewrite(graph: Graph) -> None:
    _expand(graph)
    _fold(graph, spared="DequantizeLinear")
    recognize(graph)
    _widen_statistics(graph)
    lower_regions(graph)
    _fold(graph)
    _fuse(graph)
    bind_encodings(graph)
    _prepack(graph)
    for value in graph.constants.values():
        if isinstance(value, np.ndarray):
            value.setflags(write=False)  # an output that is a view of one is then copied
