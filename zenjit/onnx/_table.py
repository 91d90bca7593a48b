"""Every supported operator: what runs it, and which of its forms are refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from . import _codes, _expansions, _layers, _steps, _tensors
from ._graph import FLOATS, Graph, Node

Refusals = Mapping[str, Callable[[Graph, Node], Any]]
KERNEL, VIEW, NUMPY, POST_OP = "kernel", "view", "NumPy", "kernel or post-op"


class Lowering(NamedTuple):
    """`run(*inputs, **attributes)` gives the outputs. It may also ask for `opset` and `outputs`, their count."""

    engine: str
    run: Callable[..., Any] | None
    since: int = 1
    refuses: Refusals = MappingProxyType({})
    step: Callable[..., list[Any]] | None = None  # the operator as post-ops
    expand: Callable[..., None] | None = None  # in place of `run`: writes the node as others


def _activation(step: Any, since: int = 6, integers: Any = None, refuses: Refusals | None = None) -> Lowering:
    """`step` is a post-op, or a function of the node's other inputs and attributes that gives a list of them."""
    steps = step if inspect.isfunction(step) else lambda: [step]
    return Lowering(POST_OP, _steps.elementwise(steps, integers), since, refuses or {}, steps)


def _not_among(attribute: str, *known: Any) -> Refusals:
    text = f"`{attribute}` other than {', '.join(str(value) for value in known if value != '')}"
    return {text: lambda graph, node: node.attrs.get(attribute, known[0]) not in known}


def _is_2d(weight: int) -> Refusals:
    def other(graph: Graph, node: Node) -> bool:
        taps = node.attrs.get("kernel_shape")
        return len(taps) != 2 if taps else 4 not in (graph.rank(node.input(0)), graph.rank(node.input(weight)))

    return {
        "1-D and 3-D": other,
        "an unknown `auto_pad`": lambda graph, node: (
            node.attrs.get("auto_pad", "") not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        ),
    }


def _pads_a_whole_window(graph: Graph, node: Node) -> bool:
    taps = node.attrs.get("kernel_shape", [])
    reach = [(n - 1) * d + 1 for n, d in zip(taps, node.attrs.get("dilations", [1] * len(taps)), strict=False)]
    return any(pad >= size for pad, size in zip(node.attrs.get("pads", []), reach * 2, strict=False))


def _has_float_codes(graph: Graph, name: str) -> bool:
    return graph.type_name(name).startswith(("float8", "float4"))


def _shifts_float_codes(graph: Graph, node: Node) -> bool:
    zero = graph.constants.get(node.input(2))
    return zero is not None and _has_float_codes(graph, node.input(2)) and bool(zero.astype(np.float32).any())


_POOL: Refusals = {**_is_2d(0), "padding as wide as the window": _pads_a_whole_window}
_INTEGERS: Refusals = {"integers": lambda graph, node: graph.types.get(node.input(0), np.dtype("f4")) not in FLOATS}
_FLOAT_ZERO: Refusals = {"float codes with a zero point other than 0": _shifts_float_codes}
_QUANTIZE: Refusals = {
    **_FLOAT_ZERO,
    "float8 with `saturate=0`": lambda graph, node: (
        not node.attrs.get("saturate", 1) and _has_float_codes(graph, node.outputs[0])
    ),
    "`precision` other than float32, float16, bfloat16": lambda graph, node: (
        node.attrs.get("precision", 0) not in (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    ),
}
_DEQUANTIZE: Refusals = {
    **_FLOAT_ZERO,
    "int32 in blocks": lambda graph, node: node.attrs.get("block_size") and graph.type_name(node.input(0)) == "int32",
}
_BATCH_NORM: Refusals = {
    "training": lambda graph, node: node.attrs.get("training_mode") or len(node.outputs) > 1,
    "`spatial=0`": lambda graph, node: not node.attrs.get("spatial", 1),
}
_NBITS: Refusals = {
    **_not_among("bits", 4),
    **_not_among("weight_prepacked", 0),
    "`g_idx`": lambda graph, node: node.input(4),
    "a missing input or attribute": lambda graph, node: (
        not node.input(2) or len(node.outputs) != 1 or not {"K", "N", "block_size"} <= node.attrs.keys()
    ),
}
_DROPOUT: Refusals = {
    "`training_mode` that is not a constant false": lambda graph, node: (
        node.input(2) and graph.number(node.input(2)) != 0
    )
}
_MAX_POOL: Refusals = {**_POOL, "the `Indices` output": lambda graph, node: len(node.outputs) > 1}
_AVERAGE_POOL: Refusals = {**_POOL, "dilation": lambda graph, node: set(node.attrs.get("dilations", [1])) != {1}}
_CONSTANT: Refusals = {"strings and sparse values": lambda graph, node: True}  # the loader takes all others

_UFUNCS: dict[str, Any] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor, "IsNaN": np.isnan, "Log": np.log,
    "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign,
    "Sin": np.sin, "Sqrt": np.sqrt, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Where": np.where, "Tile": np.tile,
}  # fmt: skip

LOWERINGS: dict[str, Lowering] = {
    "MatMul": Lowering(KERNEL, _layers.matmul),
    "Gemm": Lowering(KERNEL, None, 7, _INTEGERS, expand=_expansions.gemm),
    "MatMulInteger": Lowering(KERNEL, _codes.matmul_integer),
    "QLinearMatMul": Lowering(KERNEL, None, expand=_expansions.qlinear_matmul),
    "com.microsoft.MatMulNBits": Lowering(KERNEL, None, 1, _NBITS, expand=_expansions.matmul_nbits),
    "Conv": Lowering(KERNEL, _layers.conv, 1, _is_2d(1)),
    "QLinearConv": Lowering(KERNEL, None, 1, _is_2d(3), expand=_expansions.qlinear_conv),
    "MaxPool": Lowering(KERNEL, _layers.max_pool, 1, _MAX_POOL),
    "AveragePool": Lowering(KERNEL, _layers.average_pool, 1, _AVERAGE_POOL),
    "GlobalMaxPool": Lowering(KERNEL, _layers.global_pool(_layers.max_pool)),
    "GlobalAveragePool": Lowering(KERNEL, _layers.global_pool(_layers.average_pool)),
    "LayerNormalization": Lowering(KERNEL, _layers.layer_norm),
    "RMSNormalization": Lowering(KERNEL, _layers.rms_norm),
    "BatchNormalization": Lowering(KERNEL, _layers.batch_norm, 7, _BATCH_NORM),
    "InstanceNormalization": Lowering(KERNEL, _layers.instance_norm, 6),
    "GroupNormalization": Lowering(KERNEL, _layers.group_norm, 21),
    "Softmax": Lowering(KERNEL, _layers.softmax),
    "LogSoftmax": Lowering(KERNEL, partial(_layers.softmax, log=True)),
    "QuantizeLinear": Lowering(KERNEL, _codes.quantize_linear, 1, _QUANTIZE),
    "DequantizeLinear": Lowering(KERNEL, _codes.dequantize_linear, 1, _DEQUANTIZE),
    "DynamicQuantizeLinear": Lowering(KERNEL, _codes.dynamic_quantize_linear),
    "Cast": Lowering(KERNEL, _layers.cast_to, 6),
    "CastLike": Lowering(KERNEL, _layers.cast_like),
    "Add": Lowering(POST_OP, _steps.commutative(_steps.add, np.add), 7, step=_steps.add),
    "Mul": Lowering(POST_OP, _steps.commutative(_steps.mul, np.multiply), 7, step=_steps.mul),
    "Sub": _activation(_steps.sub, 7, np.subtract),
    "Div": _activation(_steps.div, 7, _tensors.divide),
    "Relu": _activation("relu", integers=lambda x: np.maximum(x, 0)),
    "PRelu": _activation(_steps.prelu, 7, lambda x, slope: np.where(x < 0, x * slope, x)),
    "Clip": _activation(
        _steps.clip, 6, lambda x, min=None, max=None: x if min is max is None else np.clip(x, min, max)
    ),
    "Sigmoid": _activation("sigmoid"),
    "Tanh": _activation("tanh"),
    "Mish": _activation("mish"),
    "HardSwish": _activation("hardswish"),
    "Softplus": _activation(_steps.softplus, 1),
    "Softsign": _activation(_steps.softsign, 1),
    "Erf": _activation(_steps.erf, refuses=_INTEGERS),
    "Gelu": _activation(_steps.gelu, refuses=_not_among("approximate", "none", "tanh")),
    "Swish": _activation(_steps.swish),
    "LeakyRelu": _activation(_steps.leaky_relu),
    "Elu": _activation(_steps.elu),
    "Selu": _activation(_steps.selu),
    "Celu": _activation(_steps.celu, refuses={"`alpha` up to 0": lambda graph, node: node.attrs.get("alpha", 1) <= 0}),
    "HardSigmoid": _activation(_steps.hard_sigmoid),
    "Identity": Lowering(VIEW, lambda x: x),
    "Dropout": Lowering(VIEW, _tensors.dropout, 7, _DROPOUT),
    "Reshape": Lowering(VIEW, _tensors.reshape, 5),
    "Flatten": Lowering(VIEW, _tensors.flatten),
    "Transpose": Lowering(VIEW, _tensors.transpose),
    "Squeeze": Lowering(VIEW, _tensors.squeeze),
    "Unsqueeze": Lowering(VIEW, _tensors.unsqueeze),
    "Expand": Lowering(VIEW, _tensors.expand),
    "Slice": Lowering(VIEW, _tensors.slice_),
    "Split": Lowering(VIEW, _tensors.split, 2),
    "Constant": Lowering(
        VIEW, lambda value=None, value_string=None, value_strings=None, sparse_value=None: None, 1, _CONSTANT
    ),
    "Shape": Lowering(NUMPY, _tensors.shape),
    "Size": Lowering(NUMPY, lambda x: np.array(x.size, np.int64)),
    "Concat": Lowering(NUMPY, _tensors.concat, 7),
    "Gather": Lowering(NUMPY, _tensors.gather),
    "GatherElements": Lowering(NUMPY, _tensors.gather_elements),
    "ConstantOfShape": Lowering(NUMPY, _tensors.constant_of_shape),
    "Range": Lowering(NUMPY, _tensors.range_),
    "Pad": Lowering(NUMPY, _tensors.pad, 7, _not_among("mode", "constant", "reflect", "edge", "wrap")),
    "Trilu": Lowering(NUMPY, _tensors.trilu),
    "CumSum": Lowering(NUMPY, _tensors.cumsum),
    "Pow": Lowering(NUMPY, _tensors.power, 7),
    "Mod": Lowering(NUMPY, _tensors.mod),
    "Min": Lowering(NUMPY, _tensors.folded(np.minimum), 7),
    "Max": Lowering(NUMPY, _tensors.folded(np.maximum), 7),
    "Sum": Lowering(NUMPY, _tensors.sum_, 7),
    "ArgMax": Lowering(NUMPY, _tensors.arg_reduction(np.argmax)),
    "ArgMin": Lowering(NUMPY, _tensors.arg_reduction(np.argmin)),
    **{f"Reduce{name}": Lowering(NUMPY, _tensors.reduction(how)) for name, how in _tensors.REDUCTIONS.items()},
    **{op: Lowering(NUMPY, _tensors.of(function), 1 if op == "Not" else 7) for op, function in _UFUNCS.items()},
}
