"""Packing constant weights."""

from __future__ import annotations

from typing import Any

from ..._ops.products import _LINEAR
from ..._tensors.arguments import filter_arguments
from ...dispatch.machine import settings
from ...dispatch.planners.conv import methods
from ...dispatch.planners.gemm import narrow
from ...dispatch.planners.tensors import Tensor
from ...dispatch.program.operands import replace
from ...dispatch.program.plans import Plan
from ..nodes import Graph, Node
from ..views import View
from .products import LAYERS, PRODUCTS, array_count, can_pack, is_bare, pack_views, packed, unbroadcast, weight_inputs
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


def _layer(graph: Graph, node: Node) -> Node | None:
    forms, inputs, place = list(node["forms"]), list(node.inputs), 4  # past the routing and the biases
    for side in (1, 2):
        place += array_count(forms[side - 1])
        weight: Any = inputs[place]
        if not forms[side] and can_pack(weight):
            kind = _kind(forms[0], inputs[4:], weight) if side == 1 else ()
            forms[side], inputs[place : place + 1] = weight_inputs(graph, node, [weight], "linear", *kind)
    return replace(node, static=node.static_with(forms=tuple(forms)), inputs=inputs)


def _convolution(graph: Graph, node: Node) -> Node | None:
    place, inputs, method, now = 1 + array_count(node["layout"]), list(node.inputs), node["method"], node.settings
    weight: Any = inputs[place]
    if node["packed"] or not can_pack(weight):
        return None
    with settings.using(now):
        method = methods.choose(now.isa, method.problem._replace(packed=True), method.algorithm, now.batch_invariant)
        pack = packed(graph, [weight], "conv2d", method.problem.conv.groups)
        description, arrays = filter_arguments(pack, method, (now, method))
    inputs[place : place + 1] = pack_views(graph, arrays)
    return replace(node, static=node.static_with(method=method, packed=description), inputs=inputs)


_PACKERS = {**dict.fromkeys(PRODUCTS, _product), **dict.fromkeys(LAYERS, _layer), "conv2d": _convolution}


def pack(graph: Graph) -> None:
    for node in graph:
        packer = _PACKERS.get(node.operator.name)
        if packer and node.results[0].size and (better := packer(graph, node)):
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
