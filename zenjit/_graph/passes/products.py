"""What the passes know of the operators that have an epilogue, and of their constant weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._checks import chosen_precision
from ..._tensors.arguments import Description
from ..._tensors.packed import MAX_AXES, PACKABLE, PackedLayout, PackedWeight
from ...dispatch.machine import settings
from ...dispatch.planners.quantization import ARRAYS
from ...dispatch.program.operands import replace
from ...dispatch.runtime import tracing
from ..nodes import Graph, Node
from ..views import View

PRODUCTS = ("linear", "matmul")  # their inputs are the bias, then the arrays of x, of the weight, and of the steps
_FEW_ROWS = 64  # these take less time than one more step of a program, however short they are


def array_count(description: Description) -> int:
    """Of the inputs that a tensor takes."""
    return 2 if isinstance(description, PackedLayout) else ARRAYS if description else 1


def weight_of(node: Node) -> Any:
    """A product's plain weight, or the first array of another kind."""
    return node.inputs[1 + array_count(node["left"])]


def is_bare(node: Node | None) -> bool:
    """Whether it is a product of plain floats with any weight, and no step beyond its bias."""
    if not node or node.operator.name not in PRODUCTS or node["left"] or node["steps"]:
        return False
    return "float" in node.reads[bool(node.inputs[0])].dtype and bool(node.results[0].size)


def matrix(node: Node) -> View | None:
    """A bare product's weight as [N, K], if it is one plain matrix."""
    weight: Any = node.inputs[2]
    if node["right"] or weight.ndim != 2:
        return None
    return weight if node.operator.name == "linear" else weight.mT


def unbroadcast(view: View, end: int | None = None) -> View:
    """With size 1 for those of the axes before `end` that only repeat it."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(view.shape[:end], view.strides, strict=False)]
    return replace(view, shape=(*sizes, *view.shape[len(sizes) :]))


def has_short_rows(view: View, width: int, least: int) -> bool:
    """Whether a formula, whose vectors can run across rows, would beat a kernel that takes a row at a time."""
    return width < least and view.size > _FEW_ROWS * width


def values_of(view: View) -> np.ndarray:
    return view.buffer.constant.read(view)


def can_pack(view: View | None) -> bool:
    return bool(view and view.buffer.constant and view.size and 1 < view.ndim <= MAX_AXES and view.dtype in PACKABLE)


def weight_inputs(
    graph: Graph, node: Node, parts: Sequence[View], op: str = "linear", *kind: bool
) -> tuple[PackedLayout, list[View | None]]:
    """The description and inputs of a pack of constants, joined along their first axis. All traces share the pack."""

    def make() -> PackedWeight:
        arrays = [values_of(part) for part in parts]
        with tracing.packing():
            return PackedWeight(np.concatenate(arrays) if len(arrays) > 1 else arrays[0], op)

    places = ((part.buffer.constant.key, part.offset, part.layout) for part in parts)
    with settings.using(node.settings):
        packed = graph.constants.derived((("pack", op, 1), *places), make)
        description, arrays = packed._for_product(chosen_precision(node.settings, node["precision"]), *kind)
    return description, [None if array is None else graph.constants.view(array) for array in arrays]


def joined_biases(graph: Graph, nodes: Sequence[Node]) -> View | None:
    """Of products for which `can_join` holds."""
    if not any(node.inputs[0] for node in nodes):
        return None
    dtype = "float64" if nodes[0].results[0].dtype == "float64" else "float32"
    parts = [
        np.broadcast_to(values_of(bias).ravel() if (bias := node.inputs[0]) else -0.0, node.results[0].shape[-1])
        for node in nodes
    ]
    return graph.constants.view(np.concatenate([part.astype(dtype) for part in parts]))


def can_join(node: Node) -> bool:
    """Whether it is a bare product with a constant matrix, and with no bias but a constant row."""
    bias = node.inputs[0] if node.inputs else None
    if not is_bare(node) or not can_pack(matrix(node)):
        return False
    return not bias or (bool(bias.buffer.constant) and all(size == 1 for size in bias.shape[:-1]))


def manner(node: Node) -> tuple[Any, ...]:
    """Equal for the products that can be one, given that they read the same values."""
    x, weight = node.reads[bool(node.inputs[0]) :][:2]
    how = node.settings, chosen_precision(node.settings, node["precision"]), node.results[0].dtype
    return x.buffer, x.offset, x.layout[:3], weight.dtype, *how
