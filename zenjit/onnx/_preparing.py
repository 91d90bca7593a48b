"""What is done once, at load: each node gets its function, constants are folded, and weights are packed."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from onnx import TensorProto

from ._codes import Dequantized
from ._model import FAULTS, Model, Node
from ._reductions import widen_statistics
from ._support import parameters_of
from ._table import COUNT, LOWERINGS, Lowering
from ._tracing import evaluate
from ._values import plain, sealed

_PACKING_ATTRIBUTES = ("transB", "transBatchB", "group", "as_float", "K", "N", "block_size", "bits")


def _run(lowering: Lowering, keywords: dict[str, Any], *inputs: Any) -> Any:
    if lowering.moves and isinstance(inputs[0], Dequantized) and inputs[0].is_movable:
        return inputs[0].moved(lambda codes: plain(_run(lowering, keywords, codes, *inputs[1:])))
    return lowering.run(*(x if i in lowering.deferred else plain(x) for i, x in enumerate(inputs)), **keywords)


def _bind(node: Node) -> None:
    lowering, facts = LOWERINGS[node.op], {"opset": node.opset, "outputs": len(node.outputs)}
    keywords = node.attrs | {name: fact for name, fact in facts.items() if name in parameters_of(lowering.run)}
    node.run = functools.partial(_run, lowering, keywords)


def _add_hidden_inputs(model: Model) -> None:
    nodes, prefix = [], model.unused_name()
    for i, node in enumerate(model.nodes):
        lowering, name = LOWERINGS[node.op], f"{prefix}{i}"
        if lowering.counts is not None:
            nodes.append(Node(COUNT, [node.inputs[lowering.counts]], [name], {}, node.label, 1, node.guards))
            node.inputs.append(name)
        if lowering.is_random:
            seed = node.attrs.get("seed")
            model.generators[name] = np.random.default_rng(seed if seed is None else np.float32(seed).view(np.uint32))
            node.inputs.append(name)
        nodes.append(node)
    model.nodes = nodes


def _mark_float_sums(model: Model) -> None:
    """ONNX Runtime's dynamic quantization casts each product of codes to float32 at once, which its kernel can do."""
    readers = defaultdict(list)
    for node in model.nodes:
        for name in node.inputs:
            readers[name].append(node)
    dynamic = {name for node in model.nodes if node.op == "DynamicQuantizeLinear" for name in node.outputs[2:]}
    for node in model.nodes:
        if node.op in ("MatMulInteger", "ConvInteger") and (name := node.outputs[0]) not in model.outputs:
            casts = all(reader.op == "Cast" and reader.attrs["to"] == TensorProto.FLOAT for reader in readers[name])
            if casts and (node.input(2) in ("", *dynamic) or model.shapes.get(node.input(2)) in ((), (1,))):
                node.attrs["as_float"], model.types[name] = True, np.dtype("float32")


def _pack(model: Model, node: Node) -> None:
    """Nodes that read a weight alike share its pack."""
    weight = LOWERINGS[node.op].weight
    names = [node.input(i) for i in weight.inputs] if weight else []
    if not weight or not model.is_fixed(*names):
        return
    name = repr((node.op, names, [node.attrs.get(key) for key in _PACKING_ATTRIBUTES]))
    while name in model.types:
        name += "'"
    try:
        packed = model.constants.get(name) or weight.pack(*map(model.constants.get, names), **node.attrs)
    except FAULTS as error:
        raise node.failure(error) from error
    if packed is not None:
        node.inputs[weight.inputs[0]], model.constants[name] = name, packed
        node.inputs = ["" if i in weight.spent else name for i, name in enumerate(node.inputs)]


def _fold(model: Model, node: Node) -> bool:
    """In a branch, a fault waits until that is taken."""
    try:
        with np.errstate(all="ignore"):
            evaluate(model, node, model.constants)
    except ValueError:
        if not node.guards:
            raise
        return False
    for name in filter(None, node.outputs):
        sealed(model.constants[name])
    return True


def prepare(model: Model) -> None:
    """A constant is dropped after its last reader, so only one weight at a time is held twice."""
    model.nodes = model.needed_for(model.outputs)
    _add_hidden_inputs(model)
    _mark_float_sums(model)
    for node in model.nodes:
        _bind(node)
    widen_statistics(model)
    uses, kept = Counter([*model.outputs, *(name for node in model.nodes for name in node.reads)]), []
    for node in model.nodes:
        read = node.reads
        if not (model.is_fixed(*node.inputs) and _fold(model, node)):
            _pack(model, node)
            uses.update(node.reads)
            kept.append(node)
        uses.subtract(read)
        for name in read:
            if not uses[name]:
                model.constants.pop(name, None)
    model.nodes = kept
    model.constants = {name: value for name, value in model.constants.items() if uses[name]}
