"""PyTorch's operators under the names and shapes of the other libraries."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

from .model import DAMAGE, Call, short_type, size, solving
from .problems import Axis, Convolution, Experts, Product, Rows, attention_shape, bags_shape, join

STEP = "ProfilerStep"


class _Inputs(NamedTuple):
    """An event's arguments, by position. Types and values are empty where they were not recorded."""

    dims: Sequence[Any]
    types: Sequence[Any]
    values: Sequence[Any]

    def shape(self, index: int) -> list[int]:
        return [size(n) for n in self.dims[index]]

    def numbers(self, index: int) -> list[int]:
        return [int(n) for n in re.findall(r"-?\d{1,15}", self.values[index])]

    def has(self, index: int) -> bool:
        return index < len(self.dims) and bool(self.dims[index])

    def dtypes(self, *indices: int) -> tuple[str, ...]:
        names = (short_type(str(self.types[i])) for i in indices if i < len(self.types))
        return tuple(name for name in names if name)


def _product(op: str, inputs: _Inputs, first: int = 0) -> Call:
    problem = Product.of(inputs.shape(first), inputs.shape(first + 1))
    return solving(op, problem, inputs.dtypes(first, first + 1, first))._replace(bias=first > 0)


def _linear(op: str, inputs: _Inputs, weight: int = 1, bias: int = 2) -> Call:
    problem = Product.of(inputs.shape(0), inputs.shape(weight)[1::-1])
    return solving(op, problem, inputs.dtypes(0, weight, 0))._replace(bias=inputs.has(bias))


def _convolution(op: str, inputs: _Inputs, stride: int, padding: int, dilation: int | None, bias: int = 2) -> Call:
    x, (out_channels, per_group, *kernel) = inputs.shape(0), inputs.shape(1)
    if len(inputs.values) > 6 and inputs.values[6] == "True":  # transposed: the filter is [in, out / groups, ...]
        flops = 2 * prod(x) * per_group * prod(kernel)
        return Call("deconvolution", _described(inputs.dims), inputs.dtypes(0), flops=flops)
    settings = [inputs.numbers(stride), inputs.numbers(dilation) if dilation else [1], inputs.numbers(padding)]
    axes = [
        Axis.padded(length, taps, *(setting[i % len(setting)] for setting in settings))
        for i, (length, taps) in enumerate(zip(x[-len(kernel) :], kernel, strict=True))
    ]
    batch, channels = prod(x[: -len(kernel) - 1]), x[-len(kernel) - 1]
    if len(axes) > 2:
        flops = 2 * batch * out_channels * per_group * prod(axis.out * axis.kernel for axis in axes)
        return Call("conv3d", _described(inputs.dims), inputs.dtypes(0), flops=flops)
    h, w = [Axis(1, 1, 1), *axes][-2:]
    problem = Convolution(batch, channels, out_channels, channels // per_group, h, w)
    return solving(op, problem, inputs.dtypes(0, 1, 0))._replace(bias=inputs.has(bias))


def _norm(op: str, inputs: _Inputs, weight: int = 2) -> Call:
    axes = len(inputs.shape(weight)) if inputs.has(weight) else len(inputs.numbers(1)) if inputs.values else 1
    return solving(op, Rows.of(inputs.shape(0), axes or 1), inputs.dtypes(0))


def _batch_norm(op: str, inputs: _Inputs) -> Call:
    return solving(op, Rows.along(inputs.shape(0), 1), inputs.dtypes(0))


def _softmax(op: str, inputs: _Inputs) -> Call:
    return solving(op, Rows.along(inputs.shape(0), inputs.numbers(1)[0] if inputs.values else -1), inputs.dtypes(0))


def _attention(op: str, inputs: _Inputs) -> Call:
    return Call(op, attention_shape(inputs.shape(0), inputs.shape(1)[-2]), inputs.dtypes(0))


def _embedding(op: str, inputs: _Inputs) -> Call:
    return Call(op, join([prod(inputs.shape(1)), inputs.shape(0)[-1]]), inputs.dtypes(0))


def _bags(op: str, inputs: _Inputs) -> Call:
    return Call(op, bags_shape(inputs.shape(0), prod(inputs.shape(1)), inputs.shape(2)[0]), inputs.dtypes(0))


def _grouped(op: str, inputs: _Inputs) -> Call:
    experts, k, n = inputs.shape(1)
    return solving(op, Experts(experts, prod(inputs.shape(0)[:-1]), k, n), inputs.dtypes(0, 1, 0))


def _moe(op: str, inputs: _Inputs) -> Call:
    """zentorch's (output, input, gate_up, down, ...), with the expert ids eighth."""
    *experts, n, k = inputs.shape(2)
    top_k = inputs.shape(7)[-1] if experts else 1
    problem = Experts(prod(experts), prod(inputs.shape(1)[:-1]) * top_k, k, n, inputs.shape(3)[-2], top_k=top_k)
    return solving(op, problem, inputs.dtypes(1, 2, 0))


def _plain(op: str, inputs: _Inputs) -> Call:
    return Call(op, _described(inputs.dims), inputs.dtypes(0) if inputs.has(0) else ())


def _described(dims: Sequence[Any]) -> str:
    return ":".join(join(shape) for shape in dims if isinstance(shape, list) and shape and type(shape[0]) is int)


_Rule = tuple[str, Callable[[str, _Inputs], Call]]


def _rules(op: str, parse: Callable[[str, _Inputs], Call], names: str) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), (op, parse))


_Z = "zentorch::zentorch_"
# Operators that do their own work. Their wrappers, such as aten::linear, keep their names and their self time.
_KERNELS = {
    **_rules("matmul", _product, f"aten::mm aten::bmm aten::_int_mm {_Z}mm {_Z}bmm"),
    **_rules("matmul", partial(_linear, weight=2, bias=3), "mkl::_mkl_linear"),
    **_rules("matmul", partial(_product, first=1), "aten::addmm aten::addmm_ aten::baddbmm aten::addmv"),
    **_rules("matmul", partial(_product, first=1), f"aten::_addmm_activation {_Z}addmm {_Z}addmm_1dbias {_Z}baddbmm"),
    **_rules("matmul", _linear, f"aten::mkldnn_linear mkldnn::_linear_pointwise {_Z}linear_unary"),
    **_rules("matmul", partial(_linear, bias=3), f"{_Z}linear_unary_binary {_Z}dynamic_qlinear"),
    **_rules("matmul", partial(_linear, bias=4), f"{_Z}linear_binary_binary"),
    **_rules("matmul", partial(_linear, bias=6), f"{_Z}qlinear {_Z}qlinear_relu {_Z}qlinear_sigmoid"),
    **_rules(
        "conv2d",
        partial(_convolution, stride=4, padding=3, dilation=5),
        "aten::mkldnn_convolution mkldnn::_convolution_pointwise",
    ),
    **_rules("conv2d", partial(_convolution, stride=4, padding=5, dilation=None, bias=3), "aten::_slow_conv2d_forward"),
    **_rules("layer_norm", _norm, "aten::native_layer_norm"),
    **_rules("rms_norm", partial(_norm, weight=1), f"{_Z}rms_norm"),
    **_rules("fused_add_rms_norm", partial(_norm, weight=1), f"{_Z}add_rms_norm_"),
    **_rules("batch_norm", _batch_norm, "aten::native_batch_norm"),
    **_rules("softmax", _softmax, "aten::_softmax aten::_log_softmax"),
    **_rules("attention", _attention, "aten::_scaled_dot_product_flash_attention_for_cpu"),
    **_rules("embedding", _embedding, f"{_Z}embedding"),
    **_rules("embedding_bag", _bags, f"aten::_embedding_bag aten::_embedding_bag_forward_only {_Z}embedding_bag"),
    **_rules("max_pool2d", _plain, "aten::max_pool2d_with_indices aten::mkldnn_max_pool2d"),
    **_rules("avg_pool2d", _plain, "aten::avg_pool2d"),
}
# Operators whose work shows as child events. Their self time would say nothing, so a trace gives them their children's.
COMPOSITES = {
    **_rules("matmul", _product, "aten::mv"),
    **_rules("conv2d", partial(_convolution, stride=3, padding=4, dilation=5), "aten::convolution"),
    **_rules("rms_norm", _norm, "aten::rms_norm aten::_fused_rms_norm"),
    **_rules("attention", _attention, f"{_Z}sdpa"),
    **_rules("embedding", _embedding, "aten::embedding"),
    **_rules("group_matmul", _grouped, "aten::_grouped_mm"),
    **_rules("fused_moe", _moe, f"{_Z}fused_moe"),
    **_rules("gated_mlp", _moe, f"{_Z}fused_ffn_concat"),
}


def torch_call(name: str, dims: Any, types: Any = None, values: Any = None, *, composites: bool) -> Call:
    """The call for an event. With arguments that were not recorded, or do not fit, it has no operation count."""
    if name.startswith(STEP):
        return Call(STEP)
    inputs = _Inputs(*(part if isinstance(part, list) else [] for part in (dims, types, values)))
    rule = _KERNELS.get(name) or (COMPOSITES.get(name) if composites else None)
    if rule is None:
        return _plain(name, inputs)
    op, parse = rule
    with suppress(*DAMAGE):
        return parse(op, inputs)._replace(kernel=name)
    return _plain(op, inputs)._replace(kernel=name)
