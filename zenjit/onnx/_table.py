"""Every supported operator: what runs it, and which of its forms are refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from . import _codes, _elementwise, _layers, _products, _reductions, _tensors
from ._model import FLOATS, Model, Node

Refusals = Mapping[str, Callable[[Model, Node], Any]]
KERNEL, VIEW, FORMULA, CONSTANT = "kernel", "view", "formula", "constant"


class Lowering(NamedTuple):
    """`run(*inputs, **attributes)` gives the outputs. It may also ask for `opset` and `outputs`, their count.

    Its inputs are traced arrays or constants. Its outputs are then rounded to the types that the model gives them.
    """

    engine: str
    run: Callable[..., Any]
    since: int = 1
    refuses: Refusals = MappingProxyType({})
    static: tuple[int, ...] = ()  # the inputs whose values a trace needs: shapes, axes and the like
    deferred: tuple[int, ...] = ()  # the inputs that it takes as they come; see `Deferred`
    moves: bool = False  # whether it only moves or picks elements of its first input, and so can work on codes
    weight: _products.Weight | None = None


def _not_among(attribute: str, *known: Any) -> Refusals:
    text = f"`{attribute}` other than {', '.join(str(value) for value in known if value != '')}"
    return {text: lambda model, node: node.attrs.get(attribute, known[0]) not in known}


def _is_2d(weight: int) -> Refusals:
    def other(model: Model, node: Node) -> bool:
        taps = node.attrs.get("kernel_shape")
        return len(taps) != 2 if taps else 4 not in (model.rank(node.input(0)), model.rank(node.input(weight)))

    return {
        "1-D and 3-D": other,
        "an unknown `auto_pad`": lambda model, node: (
            node.attrs.get("auto_pad", "") not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        ),
    }


def _pads_a_whole_window(model: Model, node: Node) -> bool:
    taps = node.attrs.get("kernel_shape", [])
    reach = [(n - 1) * d + 1 for n, d in zip(taps, node.attrs.get("dilations", [1] * len(taps)), strict=False)]
    return any(pad >= size for pad, size in zip(node.attrs.get("pads", []), reach * 2, strict=False))


def _has_float_codes(model: Model, name: str) -> bool:
    return model.type_name(name).startswith(("float8", "float4"))


def _shifts_float_codes(model: Model, node: Node) -> bool:
    zero = model.constants.get(node.input(2))
    return zero is not None and _has_float_codes(model, node.input(2)) and bool(zero.astype(np.float32).any())


_POOL: Refusals = {**_is_2d(0), "padding as wide as the window": _pads_a_whole_window}
_INTEGERS: Refusals = {"integers": lambda model, node: model.types.get(node.input(0), np.dtype("f4")) not in FLOATS}
_FLOAT_ZERO: Refusals = {"float codes with a zero point other than 0": _shifts_float_codes}
_QUANTIZE: Refusals = {
    **_FLOAT_ZERO,
    "float8 with `saturate=0`": lambda model, node: (
        not node.attrs.get("saturate", 1) and _has_float_codes(model, node.outputs[0])
    ),
    "`precision` other than float32, float16, bfloat16": lambda model, node: (
        node.attrs.get("precision", 0) not in (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    ),
}
_DEQUANTIZE: Refusals = {
    **_FLOAT_ZERO,
    "int32 in blocks": lambda model, node: node.attrs.get("block_size") and model.type_name(node.input(0)) == "int32",
}
_BATCH_NORM: Refusals = {
    "training": lambda model, node: node.attrs.get("training_mode") or len(node.outputs) > 1,
    "`spatial=0`": lambda model, node: not node.attrs.get("spatial", 1),
}
_NBITS: Refusals = {
    **_not_among("bits", 4),
    **_not_among("weight_prepacked", 0),
    "`g_idx`": lambda model, node: node.input(4),
    "a missing input or attribute": lambda model, node: (
        not node.input(2) or len(node.outputs) != 1 or not {"K", "N", "block_size"} <= node.attrs.keys()
    ),
}
_DROPOUT: Refusals = {
    "`training_mode` that is not a constant false": lambda model, node: (
        node.input(2) and model.number(node.input(2)) != 0
    )
}
_MAX_POOL: Refusals = {**_POOL, "the `Indices` output": lambda model, node: len(node.outputs) > 1}
_AVERAGE_POOL: Refusals = {**_POOL, "dilation": lambda model, node: set(node.attrs.get("dilations", [1])) != {1}}
_CONSTANT: Refusals = {"strings and sparse values": lambda model, node: True}  # the loader takes all others

_GELU, _PAD = _not_among("approximate", "none", "tanh"), _not_among("mode", "constant", "reflect", "edge", "wrap")
_CELU: Refusals = {"`alpha` up to 0": lambda model, node: node.attrs.get("alpha", 1) <= 0}

_UFUNCS: dict[str, Any] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor, "IsNaN": np.isnan, "Log": np.log,
    "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign,
    "Sin": np.sin, "Sqrt": np.sqrt, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Where": np.where, "Sub": np.subtract, "Mul": np.multiply,
}  # fmt: skip
_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Mish": "mish", "HardSwish": "hardswish"}

LOWERINGS: dict[str, Lowering] = {
    "MatMul": Lowering(KERNEL, _products.matmul, deferred=(0,), weight=_products.MATMUL),
    "Gemm": Lowering(KERNEL, _products.gemm, 7, _INTEGERS, deferred=(0,), weight=_products.GEMM),
    "MatMulInteger": Lowering(KERNEL, _products.matmul_integer, weight=_products.MATMUL_INTEGER),
    "QLinearMatMul": Lowering(KERNEL, _products.qlinear_matmul, weight=_products.QLINEAR_MATMUL),
    "com.microsoft.MatMulNBits": Lowering(KERNEL, _products.matmul_nbits, 1, _NBITS, (1, 2, 3), weight=_products.NBITS),
    "Conv": Lowering(KERNEL, _products.conv, 1, _is_2d(1), deferred=(0,), weight=_products.CONV),
    "QLinearConv": Lowering(KERNEL, _products.qlinear_conv, 1, _is_2d(3), weight=_products.QLINEAR_CONV),
    "MaxPool": Lowering(KERNEL, _layers.max_pool, 1, _MAX_POOL, moves=True),
    "AveragePool": Lowering(KERNEL, _layers.average_pool, 1, _AVERAGE_POOL),
    "GlobalMaxPool": Lowering(KERNEL, _layers.global_pool(_layers.max_pool)),
    "GlobalAveragePool": Lowering(KERNEL, _layers.global_pool(_layers.average_pool)),
    "LayerNormalization": Lowering(KERNEL, _layers.layer_norm),
    "RMSNormalization": Lowering(KERNEL, _layers.rms_norm),
    "BatchNormalization": Lowering(FORMULA, _layers.batch_norm, 7, _BATCH_NORM),
    "InstanceNormalization": Lowering(KERNEL, _layers.instance_norm, 6),
    "GroupNormalization": Lowering(KERNEL, _layers.group_norm, 21),
    "Softmax": Lowering(KERNEL, _layers.softmax),
    "LogSoftmax": Lowering(KERNEL, partial(_layers.softmax, log=True)),
    "QuantizeLinear": Lowering(KERNEL, _codes.quantize_linear, 1, _QUANTIZE),
    "DequantizeLinear": Lowering(KERNEL, _codes.dequantize_linear, 1, _DEQUANTIZE),
    "DynamicQuantizeLinear": Lowering(KERNEL, _codes.dynamic_quantize_linear),
    "Cast": Lowering(FORMULA, _elementwise.cast_to, 6),
    "CastLike": Lowering(FORMULA, _elementwise.cast_like),
    "Add": Lowering(FORMULA, _codes.add, 7, deferred=(0, 1)),
    "Div": Lowering(FORMULA, _elementwise.divide, 7),
    "Relu": Lowering(FORMULA, _elementwise.relu, 6),
    "PRelu": Lowering(FORMULA, _elementwise.prelu, 7),
    "Clip": Lowering(FORMULA, _elementwise.clip, 6),
    "Softplus": Lowering(FORMULA, _elementwise.softplus),
    "Softsign": Lowering(FORMULA, _elementwise.softsign),
    "Erf": Lowering(FORMULA, _elementwise.erf, 6, _INTEGERS),
    "Gelu": Lowering(FORMULA, _elementwise.gelu, 6, _GELU),
    "Swish": Lowering(FORMULA, _elementwise.swish, 6),
    "LeakyRelu": Lowering(FORMULA, _elementwise.leaky_relu, 6),
    "Elu": Lowering(FORMULA, _elementwise.elu, 6),
    "Selu": Lowering(FORMULA, _elementwise.selu, 6),
    "Celu": Lowering(FORMULA, _elementwise.celu, 6, _CELU),
    "HardSigmoid": Lowering(FORMULA, _elementwise.hard_sigmoid, 6),
    "Pow": Lowering(FORMULA, _elementwise.power, 7),
    "Mod": Lowering(FORMULA, _elementwise.mod),
    "Min": Lowering(FORMULA, _elementwise.folded(np.minimum), 7),
    "Max": Lowering(FORMULA, _elementwise.folded(np.maximum), 7),
    "Sum": Lowering(FORMULA, _elementwise.sum_, 7),
    "Trilu": Lowering(FORMULA, _tensors.trilu),
    "Identity": Lowering(VIEW, lambda x: x, deferred=(0,)),
    "Dropout": Lowering(VIEW, _tensors.dropout, 7, _DROPOUT),
    "Reshape": Lowering(VIEW, _tensors.reshape, 5, static=(1,), moves=True),
    "Flatten": Lowering(VIEW, _tensors.flatten, moves=True),
    "Transpose": Lowering(VIEW, _tensors.transpose, moves=True),
    "Squeeze": Lowering(VIEW, _tensors.squeeze, static=(1,), moves=True),
    "Unsqueeze": Lowering(VIEW, _tensors.unsqueeze, static=(1,), moves=True),
    "Expand": Lowering(VIEW, _tensors.expand, static=(1,)),
    "Slice": Lowering(VIEW, _tensors.slice_, static=(1, 2, 3, 4), moves=True),
    "Split": Lowering(VIEW, _tensors.split, 2, static=(1,)),
    "Constant": Lowering(
        CONSTANT, lambda value=None, value_string=None, value_strings=None, sparse_value=None: None, 1, _CONSTANT
    ),
    "Shape": Lowering(CONSTANT, _tensors.shape),
    "Size": Lowering(CONSTANT, lambda x: np.array(x.size, np.int64)),
    "ConstantOfShape": Lowering(CONSTANT, _tensors.constant_of_shape, static=(0,)),
    "Range": Lowering(CONSTANT, _tensors.range_, static=(0, 1, 2)),
    "Concat": Lowering(KERNEL, _tensors.concat, 7),
    "Gather": Lowering(KERNEL, _tensors.gather, moves=True),
    "GatherElements": Lowering(KERNEL, _tensors.gather_elements),
    "Tile": Lowering(KERNEL, _tensors.tile, 7, static=(1,)),
    "Pad": Lowering(KERNEL, _tensors.pad, 7, _PAD, static=(1, 3)),
    "CumSum": Lowering(KERNEL, _reductions.cumsum, static=(1,)),
    "ArgMax": Lowering(FORMULA, _reductions.arg_reduction(np.argmax)),
    "ArgMin": Lowering(FORMULA, _reductions.arg_reduction(np.argmin)),
    **{
        f"Reduce{name}": Lowering(FORMULA, _reductions.reduction(how), static=(1,))
        for name, how in _reductions.REDUCTIONS.items()
    },
    **{op: Lowering(FORMULA, _elementwise.activation(name), 6) for op, name in _ACTIVATIONS.items()},
    **{op: Lowering(FORMULA, _elementwise.of(ufunc), 1 if op == "Not" else 7) for op, ufunc in _UFUNCS.items()},
}
