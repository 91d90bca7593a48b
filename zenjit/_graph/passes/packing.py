"""Packing the constant weights of `linear` and `matmul`. Other operators pack theirs as they are traced."""

from __future__ import annotations

from typing import Any

from ..._ops.products import _LINEAR
from ...dispatch.planners.gemm import narrow
from ...dispatch.planners.tensors import Tensor
from ...dispatch.program.operands import replace
from ...dispatch.program.plans import Plan
from ..nodes import Graph, Node
from ..views import View
from .products import PRODUCTS, array_count, can_pack, is_bare, unbroadcast, weight_inputs
from .rewriting import swap

_LEAST_COLUMNS = 4  # a pack pads a weight to a whole panel, and with fewer than these that is most of the work


def _kind(description: Any, arrays: Any, weight: View) -> tuple[bool, ...]:
    """Whether the input's integers are unsigned, and whether they have a zero point."""
    if description:
        return description.code == "uint8", bool(arrays[2])
    return (arrays[0].dtype == "uint8", False) if "float" not in weight.dtype else ()


def _is_narrow(node: Node, x: Any, weight: View) -> bool:
    """Whether the product is quicker with the weight as it lies."""
    own = Tensor("", weight.shape, weight.dtype, plain=weight).weight(node.operator.name)
    plan = Plan(node.settings, (), None)
    return own.shape[-3] < _LEAST_COLUMNS or (not node["left"] and narrow.suits(plan, x, own))


def _product(graph: Graph, node: Node) -> Node | None:
    place, inputs = 1 + array_count(node["left"]), list(node.inputs)
    weight: Any = inputs[place]
    if node["right"] or not can_pack(weight) or _is_narrow(node, inputs[1], weight):
        return None
    if (own := unbroadcast(weight, -2)).shape != weight.shape:  # the pack would repeat it
        x: Any = inputs[1]
        if node["left"] or x.shape[:-2] != node.results[0].shape[:-2]:
            return None
        weight = own
    kind = _kind(node["left"], inputs[1:], weight)
    description, inputs[place : place + 1] = weight_inputs(graph, node, [weight], node.operator.name, *kind)
    return replace(node, static=node.static_with(right=description), inputs=inputs)


def pack(graph: Graph) -> None:
    for node in graph:
        if node.operator.name in PRODUCTS and node.results[0].size and (better := _product(graph, node)):
            swap(graph, {node: better})


def turn(graph: Graph) -> None:
    """`weight @ vector` as `linear`, whose weight can be packed and whose epilogue has one long row."""
    for node in graph:
        if node.operator.name != "matmul" or not is_bare(node) or node["right"] or node.inputs[0]:
            continue
        (weight, x), (result,) = node.reads, node.results
        if weight.ndim == 2 and can_pack(weight) and x.shape[1:] in ((), (1,)) and x.dtype == weight.dtype:
            inputs = [None, x.view(x.shape[:1]), weight]
            static, results = node.static_with(dtype=result.dtype), [result.view(result.shape[:1])]
            swap(graph, {node: replace(node, operator=_LINEAR, static=static, inputs=inputs, results=results)})
