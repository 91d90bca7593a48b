"""Written-out gated MLPs."""

from __future__ import annotations

from typing import Any

from ..._checks import chosen_precision
from ..._ops.moe import _MLP
from ..._tensors.packed import PackedLayout
from ..._tensors.packed import _shared as shared_layout
from ...dispatch.program.operands import replace
from ..nodes import Graph, Node, is_written
from .copies import can_write
from .matching import Value
from .products import can_join, can_pack, is_bare, joined_biases, manner, matrix, weight_inputs
from .rewriting import remove_unused

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
Weight = tuple[Any, list[Any], Any]  # a description and its inputs, or None and matrices to join; then the bias


def _weight(node: Node) -> Weight | None:
    """A bare product's, as `linear` takes it."""
    description, bias = node["right"], node.inputs[0]
    if bias and any(size != 1 for size in bias.shape[:-1]):
        return None
    bias = bias and bias.view(bias.shape[-1:])
    if weight := matrix(node):
        return None, [weight], bias
    if not isinstance(description, PackedLayout) or len(description.shape) != 2:
        return None
    if node.operator.name == "matmul":  # the pack itself is the same
        shape = description.shape[::-1]
        description = shared_layout(shape, description.dtype, description.quantized, description.geometry)
    return description, list(node.inputs[2:]), bias


def _is_only_for(value: Value, readers: int = 1) -> bool:
    return value.view.buffer.is_temporary and len(value.view.buffer.readers) == readers


def _gate_up(graph: Graph, gate: Value, up: Value) -> Weight | None:
    first: Any = gate.node
    second: Any = up.node
    if first is second:
        result, width = first.results[0], gate.view.shape[-1]
        if result.shape != (*gate.view.shape[:-1], 2 * width) or not _is_only_for(gate, 2):
            return None
        halves = result.sliced(-1, 0, width), result.sliced(-1, width, 2 * width)
        return _weight(first) if gate.view.same_elements(halves[0]) and up.view.same_elements(halves[1]) else None
    if not (can_join(first) and can_join(second) and manner(first) == manner(second)):
        return None
    if not all(_is_only_for(v) and v.view.same_elements(n.results[0]) for v, n in ((gate, first), (up, second))):
        return None
    weights: Any = [matrix(first), matrix(second)]
    return None, weights, joined_biases(graph, [first, second])


def _packed(graph: Graph, node: Node, weight: Weight) -> Weight:
    description, inputs, bias = weight
    return weight if description or not can_pack(inputs[0]) else (*weight_inputs(graph, node, inputs), bias)


def _how(node: Node) -> tuple[Any, ...]:
    precision = chosen_precision(node.settings, node["precision"])
    return node.settings, precision, node["quantize_input"], node.results[0].dtype


def _fused(graph: Graph, node: Node, activated: Value, up: Value) -> Node | None:
    if activated.op not in _ACTIVATIONS or not activated.operands or not _is_only_for(activated):
        return None
    (gate,), (result,) = activated.operands, node.results
    makers: list[Any] = [gate.node, up.node]
    if not all(is_bare(maker) and _how(maker) == _how(node) for maker in makers):
        return None
    x = makers[0].inputs[1]
    if x.shape != result.shape or any(is_written(view, maker, node) for maker in makers for view in maker.reads):
        return None
    if not (down := _weight(node)) or not (gate_up := _gate_up(graph, gate, up)):
        return None
    gate_up, down = _packed(graph, node, gate_up), _packed(graph, node, down)
    how = activated.op, "auto", node["precision"], node["quantize_input"], result.dtype
    inputs = [None, None, gate_up[2], down[2], x, *gate_up[1], *down[1]]
    fused = replace(node, operator=_MLP, static=((None, gate_up[0], down[0]), (), *how), inputs=inputs)
    return fused if can_write(fused) else None


def fuse(graph: Graph) -> None:
    for node in graph:
        hidden = Value(node.inputs[1], node, node) if is_bare(node) else None  # type: ignore[arg-type]
        if not hidden or hidden.op != "multiply" or not hidden.operands or not _is_only_for(hidden):
            continue
        if fused := _fused(graph, node, *hidden.operands) or _fused(graph, node, *hidden.operands[::-1]):
            graph.remove(node)
            graph.add(fused)
            remove_unused(graph, node)
