"""What `@njit` code can call, by name."""

from collections.abc import Callable
from typing import Any

from .. import post
from .._graph.products import dot, einsum, inner, tensordot, vecdot
from .._ops.attention import attention
from .._ops.convolution import conv1d, conv2d
from .._ops.group_norm import group_norm
from .._ops.norms import batch_norm, fused_add_rms_norm, fused_layer_norm_add, layer_norm, rms_norm
from .._ops.products import linear, matmul
from .._ops.transformer import softmax
from .._ops.transposed import conv_transpose2d


def _by_name(*functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


LIKE_X = _by_name(layer_norm, rms_norm, fused_add_rms_norm, fused_layer_norm_add, batch_norm, softmax)
LIKE_X |= _by_name(group_norm, conv1d, conv2d, conv_transpose2d)
OPERATORS = LIKE_X | _by_name(linear, matmul, dot, inner, vecdot, tensordot, einsum, attention)
STEPS = _by_name(post.add, post.mul, post.clip, post.leaky_relu, post.elu)
