"""Every supported operator: what runs it, and which of its forms are refused."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from . import (
    _attention,
    _codes,
    _convolutions,
    _elementwise,
    _fused,
    _fused_attention,
    _indexing,
    _layers,
    _products,
    _recurrent,
    _reductions,
    _resizing,
    _signals,
    _tensors,
)
from . import _refusals as refuse
from ._products import Weight

KERNEL, VIEW, FORMULA, CONSTANT = "kernel", "view", "formula", "constant"


class Lowering(NamedTuple):
    """`run(*inputs, **attributes)` gives the outputs. It may also ask for `opset` and `outputs`, their count.

    Its inputs are traced arrays or constants. Its outputs are then rounded to the types that the model gives them.
    """

    engine: str
    run: Callable[..., Any]
    since: int = 1
    refuses: refuse.Refusals = MappingProxyType({})
    static: tuple[int, ...] = ()  # the inputs whose values a trace needs: shapes, axes and the like
    deferred: tuple[int, ...] = ()  # the inputs that it takes as they come; see `Deferred`
    moves: bool = False  # whether it only moves or picks elements of its first input, and so can work on codes
    weight: Weight | None = None
    pasts: tuple[int, ...] = ()  # the inputs that it appends to, as a decoder does to its past
    counts: int | None = None  # an input whose true elements are counted, for a further input that is static
    is_random: bool = False  # whether it gets a further input, a key that each run draws
    types: tuple[int | str, ...] = ()  # where the `onnx` package has no schema: each output's, or the input that has it


_UFUNCS: dict[str, Any] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor, "IsNaN": np.isnan, "Log": np.log,
    "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign,
    "Sin": np.sin, "Sqrt": np.sqrt, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Where": np.where, "Sub": np.subtract, "Mul": np.multiply, "Tan": np.tan,
    "Acos": np.arccos, "Asin": np.arcsin, "Atan": np.arctan, "Cosh": np.cosh, "Sinh": np.sinh, "Acosh": np.arccosh,
    "Asinh": np.arcsinh, "Atanh": np.arctanh, "Log1p": np.log1p, "Expm1": np.expm1, "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "BitwiseNot": np.invert,
}  # fmt: skip
_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Mish": "mish", "HardSwish": "hardswish"}
_RECURRENT = Weight((1, 2), _recurrent.pack, (2,))
_CODED_RECURRENT = Weight((1, 2, 8, 9, 10, 11), _recurrent.pack_codes, (2, 8, 9, 10, 11))
COUNT = "zenjit.Count"  # the node that `counts` adds


def _contributed(run: Callable[..., Any], refuses: Any = MappingProxyType({}), **more: Any) -> Lowering:
    return Lowering(KERNEL, run, 1, refuses, **{"types": (0,), **more})


_MICROSOFT = {
    "MatMulNBits": _contributed(_products.matmul_nbits, refuse.NBITS, static=(1, 2, 3), weight=_products.NBITS),
    "FusedMatMul": _contributed(_fused.matmul, weight=Weight((1,), _fused.pack_matmul)),
    "FusedGemm": _contributed(_fused.gemm, refuse.ACTIVATION, weight=_products.GEMM),
    "FusedConv": _contributed(_fused.conv, {**refuse.window(1), **refuse.ACTIVATION}, weight=_convolutions.CONV),
    "MatMulIntegerToFloat": _contributed(_fused.matmul_integer_to_float, weight=_fused.integers(5), types=(2,)),
    "DynamicQuantizeMatMul": _contributed(_fused.dynamic_quantize_matmul, weight=_fused.integers(3)),
    "DynamicQuantizeLSTM": _contributed(
        _recurrent.lstm, refuse.RECURRENT, static=(1, 2, 8, 9, 10, 11), weight=_CODED_RECURRENT, types=(0, 0, 0)
    ),
    "Gelu": _contributed(_elementwise.gelu),
    "BiasGelu": _contributed(_fused.bias_gelu),
    "FastGelu": _contributed(_fused.fast_gelu),
    "QuickGelu": _contributed(_fused.quick_gelu),
    "SkipLayerNormalization": _contributed(_fused.skip_layer_norm, refuse.STATISTICS, types=(0, 0, 0, 0)),
    "SkipSimplifiedLayerNormalization": _contributed(_fused.skip_rms_norm, refuse.STATISTICS, types=(0, 0, 0, 0)),
    "EmbedLayerNormalization": _contributed(_fused.embed_layer_norm, types=(2, "int32", 2)),
    "Attention": _contributed(
        _fused_attention.projected, refuse.PROJECTED_ATTENTION, weight=_products.MATMUL, types=(0, 0)
    ),
    "MultiHeadAttention": _contributed(_fused_attention.multi_head, refuse.SCORES, pasts=(6, 7), types=(0, 0, 0, 0)),
    "GroupQueryAttention": _contributed(
        _fused_attention.grouped_query, refuse.GROUPED_QUERY, static=(6,), pasts=(3, 4), types=(0, 0, 0, 0)
    ),
    "RotaryEmbedding": _contributed(_fused_attention.rotary, refuse.ROTARY),
}

LOWERINGS: dict[str, Lowering] = {
    "MatMul": Lowering(KERNEL, _products.matmul, deferred=(0,), weight=_products.MATMUL),
    "Gemm": Lowering(KERNEL, _products.gemm, 7, refuse.INTEGERS, deferred=(0,), weight=_products.GEMM),
    "MatMulInteger": Lowering(KERNEL, _products.matmul_integer, weight=_products.MATMUL_INTEGER),
    "QLinearMatMul": Lowering(KERNEL, _products.qlinear_matmul, weight=_products.QLINEAR_MATMUL),
    "Einsum": Lowering(KERNEL, _products.einsum),
    "ConvInteger": Lowering(KERNEL, _convolutions.conv_integer, 1, refuse.window(1), weight=_convolutions.CONV_INTEGER),
    "ConvTranspose": Lowering(
        KERNEL, _convolutions.conv_transpose, 1, refuse.window(1), weight=_convolutions.CONV_TRANSPOSE
    ),
    "Resize": Lowering(KERNEL, _resizing.resize, 1, refuse.RESIZE, (1, 2, 3)),
    "Upsample": Lowering(KERNEL, _resizing.upsample, 7, refuse.not_among("mode", "nearest", "linear"), (1,)),
    "Attention": Lowering(KERNEL, _attention.standard, pasts=(4, 5)),
    "RotaryEmbedding": Lowering(KERNEL, _attention.rotary),
    "RNN": Lowering(KERNEL, _recurrent.rnn, 7, refuse.RECURRENT, weight=_RECURRENT),
    "GRU": Lowering(KERNEL, _recurrent.gru, 7, refuse.RECURRENT, weight=_RECURRENT),
    "LSTM": Lowering(KERNEL, _recurrent.lstm, 7, refuse.RECURRENT, weight=_RECURRENT),
    "STFT": Lowering(KERNEL, _signals.stft, static=(1, 3)),
    "RandomNormal": Lowering(FORMULA, _signals.normal, is_random=True),
    "RandomNormalLike": Lowering(FORMULA, _signals.normal_like, is_random=True),
    "LpPool": Lowering(KERNEL, _layers.lp_pool, 2, refuse.LP_POOL),
    "GlobalLpPool": Lowering(FORMULA, _reductions.global_lp_pool, 2),
    "LpNormalization": Lowering(FORMULA, _reductions.lp_normalize),
    "MeanVarianceNormalization": Lowering(FORMULA, _reductions.standardize),
    "LRN": Lowering(FORMULA, _layers.local_response_norm),
    "Conv": Lowering(KERNEL, _convolutions.conv, 1, refuse.window(1), deferred=(0,), weight=_convolutions.CONV),
    "QLinearConv": Lowering(KERNEL, _convolutions.qlinear_conv, 1, refuse.window(3), weight=_convolutions.QLINEAR_CONV),
    "MaxPool": Lowering(KERNEL, _layers.max_pool, 1, refuse.MAX_POOL, moves=True),
    "AveragePool": Lowering(KERNEL, _layers.average_pool, 1, refuse.AVERAGE_POOL),
    "GlobalMaxPool": Lowering(KERNEL, _layers.global_pool(_layers.max_pool)),
    "GlobalAveragePool": Lowering(KERNEL, _layers.global_pool(_layers.average_pool)),
    "LayerNormalization": Lowering(KERNEL, _layers.layer_norm, types=(0, "float32", "float32")),
    "SimplifiedLayerNormalization": Lowering(KERNEL, _layers.rms_norm, 1, refuse.STATISTICS, types=(1, "float32")),
    "RMSNormalization": Lowering(KERNEL, _layers.rms_norm),
    "BatchNormalization": Lowering(FORMULA, _layers.batch_norm, 7, refuse.BATCH_NORM),
    "InstanceNormalization": Lowering(KERNEL, _layers.instance_norm, 6, deferred=(0,)),
    "GroupNormalization": Lowering(KERNEL, _layers.group_norm, 21),
    "Softmax": Lowering(KERNEL, _layers.softmax),
    "LogSoftmax": Lowering(KERNEL, partial(_layers.softmax, log=True)),
    "QuantizeLinear": Lowering(KERNEL, _codes.quantize_linear, 1, refuse.QUANTIZE),
    "DequantizeLinear": Lowering(KERNEL, _codes.dequantize_linear, 1, refuse.DEQUANTIZE),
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
    "Erf": Lowering(FORMULA, _elementwise.erf, 6, refuse.INTEGERS),
    "Gelu": Lowering(FORMULA, _elementwise.gelu, 6, refuse.GELU),
    "Swish": Lowering(FORMULA, _elementwise.swish, 6),
    "LeakyRelu": Lowering(FORMULA, _elementwise.leaky_relu, 6),
    "Elu": Lowering(FORMULA, _elementwise.elu, 6),
    "Selu": Lowering(FORMULA, _elementwise.selu, 6),
    "Celu": Lowering(FORMULA, _elementwise.celu, 6, refuse.CELU),
    "HardSigmoid": Lowering(FORMULA, _elementwise.hard_sigmoid, 6),
    "Pow": Lowering(FORMULA, _elementwise.power, 7),
    "Mod": Lowering(FORMULA, _elementwise.mod),
    "Min": Lowering(FORMULA, _elementwise.folded(np.minimum), 7),
    "Max": Lowering(FORMULA, _elementwise.folded(np.maximum), 7),
    "Sum": Lowering(FORMULA, _elementwise.sum_, 7),
    "Mean": Lowering(FORMULA, _elementwise.mean, 7),
    "IsInf": Lowering(FORMULA, _elementwise.is_inf),
    "BitShift": Lowering(FORMULA, _elementwise.shift, 1, refuse.not_among("direction", "LEFT", "RIGHT")),
    "Shrink": Lowering(FORMULA, _elementwise.shrink),
    "ThresholdedRelu": Lowering(FORMULA, _elementwise.thresholded_relu),
    "GeGLU": Lowering(FORMULA, _elementwise.geglu, 6, refuse.GELU),
    "SwiGLU": Lowering(FORMULA, _elementwise.swiglu),
    "OneHot": Lowering(FORMULA, _indexing.one_hot, static=(1,)),
    "Hardmax": Lowering(FORMULA, _indexing.hardmax),
    "NegativeLogLikelihoodLoss": Lowering(FORMULA, _indexing.likelihood_loss),
    "SoftmaxCrossEntropyLoss": Lowering(KERNEL, _indexing.cross_entropy_loss),
    "If": Lowering(VIEW, _tensors.choose, static=(0,), deferred=(1, 2)),
    "BitCast": Lowering(VIEW, _elementwise.bit_cast),
    "EyeLike": Lowering(CONSTANT, _tensors.eye_like),
    "DepthToSpace": Lowering(KERNEL, _tensors.depth_to_space, 1, refuse.not_among("mode", "DCR", "CRD"), moves=True),
    "SpaceToDepth": Lowering(KERNEL, _tensors.space_to_depth, 1, refuse.not_among("mode", "DCR", "CRD"), moves=True),
    "CenterCropPad": Lowering(KERNEL, _tensors.center_crop_pad, static=(1,)),
    "GatherND": Lowering(KERNEL, _indexing.gather_nd, moves=True),
    "ScatterND": Lowering(KERNEL, _indexing.scatter_nd, 1, refuse.SCATTER),
    "ScatterElements": Lowering(KERNEL, _indexing.scatter_elements, 1, refuse.SCATTER),
    "Scatter": Lowering(KERNEL, _indexing.scatter_elements),
    "TensorScatter": Lowering(KERNEL, _indexing.tensor_scatter, 1, refuse.not_among("mode", "linear", "circular")),
    "ReverseSequence": Lowering(KERNEL, _indexing.reverse_sequence),
    "NonZero": Lowering(KERNEL, _indexing.nonzero, static=(1,), counts=0),
    "Compress": Lowering(KERNEL, _indexing.compress, static=(2,), counts=1),
    "TopK": Lowering(KERNEL, _indexing.top_k, static=(1,)),
    "Trilu": Lowering(FORMULA, _tensors.trilu),
    "Identity": Lowering(VIEW, lambda x: x, deferred=(0,)),
    "Dropout": Lowering(VIEW, _tensors.dropout, 7, refuse.DROPOUT),
    "Reshape": Lowering(VIEW, _tensors.reshape, 5, static=(1,), deferred=(0,), moves=True),
    "Flatten": Lowering(VIEW, _tensors.flatten, moves=True),
    "Transpose": Lowering(VIEW, _tensors.transpose, moves=True),
    "Squeeze": Lowering(VIEW, _tensors.squeeze, static=(1,), moves=True),
    "Unsqueeze": Lowering(VIEW, _tensors.unsqueeze, static=(1,), moves=True),
    "Expand": Lowering(VIEW, _tensors.expand, static=(1,)),
    "Slice": Lowering(VIEW, _tensors.slice_, static=(1, 2, 3, 4), moves=True),
    "Split": Lowering(VIEW, _tensors.split, 2, static=(1,)),
    "Constant": Lowering(
        CONSTANT, lambda value=None, value_string=None, value_strings=None, sparse_value=None: None, 1, refuse.CONSTANT
    ),
    "Shape": Lowering(CONSTANT, _tensors.shape),
    "Size": Lowering(CONSTANT, lambda x: np.array(x.size, np.int64)),
    "ConstantOfShape": Lowering(CONSTANT, _tensors.constant_of_shape, static=(0,)),
    "Range": Lowering(CONSTANT, _tensors.range_, static=(0, 1, 2)),
    "Concat": Lowering(KERNEL, _tensors.concat, 7, pasts=(0,)),
    "Gather": Lowering(KERNEL, _indexing.gather, moves=True),
    "GatherElements": Lowering(KERNEL, _indexing.gather_elements),
    "Tile": Lowering(KERNEL, _tensors.tile, 7, static=(1,)),
    "Pad": Lowering(KERNEL, _tensors.pad, 7, refuse.PAD, static=(1, 3)),
    "CumSum": Lowering(KERNEL, _reductions.running(np.add), static=(1,)),
    "CumProd": Lowering(KERNEL, _reductions.running(np.multiply), static=(1,)),
    "ArgMax": Lowering(FORMULA, _reductions.arg_reduction(np.argmax)),
    "ArgMin": Lowering(FORMULA, _reductions.arg_reduction(np.argmin)),
    **{
        f"Reduce{name}": Lowering(FORMULA, _reductions.reduction(how), static=(1,))
        for name, how in _reductions.REDUCTIONS.items()
    },
    COUNT: Lowering(FORMULA, _indexing.count_true),
    **{f"com.microsoft.{op}": lowering for op, lowering in _MICROSOFT.items()},
    **{op: Lowering(FORMULA, _elementwise.activation(name), 6) for op, name in _ACTIVATIONS.items()},
    **{op: Lowering(FORMULA, _elementwise.of(ufunc), 1 if op == "Not" else 7) for op, ufunc in _UFUNCS.items()},
}
