"""The forms of supported operators that are refused at load, each under the words that say so."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from . import _fused, _indexing, _resizing
from ._model import FLOATS, Model, Node

Refusals = Mapping[str, Callable[[Model, Node], Any]]


def not_among(attribute: str, *known: Any) -> Refusals:
    text = f"`{attribute}` other than {', '.join(str(value) for value in known if value != '')}"
    return {text: lambda model, node: node.attrs.get(attribute, known[0]) not in known}


def _unknown(attribute: str, *known: Any) -> Refusals:
    return {f"an unknown `{attribute}`": lambda model, node: node.attrs.get(attribute, known[0]) not in known}


def window(weight: int) -> Refusals:
    def is_other(model: Model, node: Node) -> bool:
        taps, ranks = node.attrs.get("kernel_shape"), {model.rank(node.input(0)), model.rank(node.input(weight))}
        return len(taps) > 2 if taps else ranks.isdisjoint((3, 4))

    return {"3-D": is_other, **_unknown("auto_pad", "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _pads_a_whole_window(model: Model, node: Node) -> bool:
    taps = node.attrs.get("kernel_shape", [])
    reach = [(n - 1) * d + 1 for n, d in zip(taps, node.attrs.get("dilations", [1] * len(taps)), strict=False)]
    return any(pad >= size for pad, size in zip(node.attrs.get("pads", []), reach * 2, strict=False))


def _has_float_codes(model: Model, name: str) -> bool:
    return model.type_name(name).startswith(("float8", "float4"))


def _shifts_float_codes(model: Model, node: Node) -> bool:
    zero = model.constants.get(node.input(2))
    return zero is not None and _has_float_codes(model, node.input(2)) and bool(zero.astype(np.float32).any())


POOL: Refusals = {**window(0), "padding as wide as the window": _pads_a_whole_window}
INTEGERS: Refusals = {"integers": lambda model, node: model.types.get(node.input(0), np.dtype("f4")) not in FLOATS}
FLOAT_ZERO: Refusals = {"float codes with a zero point other than 0": _shifts_float_codes}
QUANTIZE: Refusals = {
    **FLOAT_ZERO,
    "float8 with `saturate=0`": lambda model, node: (
        not node.attrs.get("saturate", 1) and _has_float_codes(model, node.outputs[0])
    ),
    "`precision` other than float32, float16, bfloat16": lambda model, node: (
        node.attrs.get("precision", 0) not in (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    ),
}
DEQUANTIZE: Refusals = {
    **FLOAT_ZERO,
    "int32 in blocks": lambda model, node: node.attrs.get("block_size") and model.type_name(node.input(0)) == "int32",
}
BATCH_NORM: Refusals = {
    "training": lambda model, node: node.attrs.get("training_mode") or len(node.outputs) > 1,
    "`spatial=0`": lambda model, node: not node.attrs.get("spatial", 1),
}
NBITS: Refusals = {
    **not_among("bits", 4, 8),
    **not_among("weight_prepacked", 0),
    "`g_idx`": lambda model, node: node.input(4),
}
DROPOUT: Refusals = {
    "`training_mode` that is not a constant false": lambda model, node: (
        node.input(2) and model.number(node.input(2)) != 0
    )
}
MAX_POOL: Refusals = {**POOL, "the `Indices` output": lambda model, node: len(node.outputs) > 1}
AVERAGE_POOL: Refusals = {**POOL, "dilation": lambda model, node: set(node.attrs.get("dilations", [1])) != {1}}
CONSTANT: Refusals = {"strings and sparse values": lambda model, node: True}  # the loader takes all others

GELU, PAD = not_among("approximate", "none", "tanh"), not_among("mode", "constant", "reflect", "edge", "wrap")
CELU: Refusals = {"`alpha` up to 0": lambda model, node: node.attrs.get("alpha", 1) <= 0}
LP_POOL: Refusals = {**AVERAGE_POOL, **not_among("ceil_mode", 0)}
SCATTER = not_among("reduction", "none", *_indexing.COMBINING)
RESIZE: Refusals = {
    **not_among("mode", "nearest", "linear", "cubic"),
    **not_among("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"),
    **_unknown("coordinate_transformation_mode", *_resizing.PLACES),
    **_unknown("nearest_mode", *_resizing.ROUNDINGS),
}
RECURRENT: Refusals = {
    **_unknown("direction", "forward", "reverse", "bidirectional"),
    "`activations` other than Sigmoid, Tanh, Relu": lambda model, node: (
        set(node.attrs.get("activations", ())) - {"Sigmoid", "Tanh", "Relu"}
    ),
}
ACTIVATION = not_among("activation", *_fused.ACTIVATIONS)
STATISTICS: Refusals = {"the statistics as outputs": lambda model, node: any(node.outputs[1:3])}
PROJECTED_ATTENTION: Refusals = {**not_among("do_rotary", 0), **not_among("past_present_share_buffer", 0)}
SCORES: Refusals = {"the scores as an output": lambda model, node: len(node.outputs) > 3}
GROUPED_QUERY: Refusals = {**SCORES, "`smooth_softmax`": lambda model, node: node.attrs.get("smooth_softmax") == 1}
ROTARY: Refusals = {**not_among("scale", 1), **not_among("is_packed_batching", 0)}
