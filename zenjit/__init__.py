"""JIT-compiled deep-learning operators for NumPy.

Operators take NumPy arrays and other libraries' CPU tensors, and return a NumPy array. Many share these keywords:

- `dtype`: the result's type. By default it is that of `out`, or else the first operand's: float32 if that is quantized.
- `out`: a writable array or tensor of the result's shape, which is filled and returned. It may overlap an input.
- `post_ops`: a step or a sequence of steps, applied to the result in the same pass; see `post`.
- `precision`: "bf16", "f16" or "int16" rounds a product's float operands to that type, for speed, and "f32" does not.
  "fast" rounds where that gains. None takes the option of that name, which is "f32" at first.
- `quantize_input`: round the input to int8 in each call, and multiply integers. It needs a quantized weight.
- `const_weights`: a promise that a plain weight will not change, so that it is packed once, into `weight_cache`.
"""

from . import _njit, _pickles, formats, genomics, integer, post, simd, testing
from ._custom.kernel import kernel
from ._files.storage import load, save
from ._graph import jit
from ._graph.functions import products as _products
from ._graph.products import dot, einsum, inner, tensordot, vecdot
from ._ops.attention import attention
from ._ops.convolution import conv1d, conv2d
from ._ops.elementwise import apply, cast
from ._ops.embedding import embedding, embedding_bag
from ._ops.group_norm import group_norm
from ._ops.grouped import group_matmul, matmul_chain
from ._ops.moe import fused_moe, gated_mlp, route
from ._ops.norms import batch_norm, fused_add_rms_norm, fused_layer_norm_add, layer_norm, rms_norm
from ._ops.pooling import avg_pool2d, max_pool2d
from ._ops.products import linear, matmul
from ._ops.quantization import dequantize, quant_params, quantize
from ._ops.resizing import resize
from ._ops.transformer import rope, softmax, topk
from ._ops.transposed import conv_transpose2d
from ._options import available_isas, can_use_f16_fma_kernel, get_options, options, set_options
from ._tensors import hooks as _hooks
from ._tensors.arrays import asarray, bfloat16, to_torch
from ._tensors.cache import weight_cache
from ._tensors.packed import PackedWeight, prepack
from ._tensors.quantized import QuantizedArray
from ._tools.inspection import cpu_info, explain
from ._tools.notebook import cards as _cards
from ._tools.notebook import progress as _progress
from ._tools.profiler import log_lines as _log_lines
from ._tools.profiler.recording import profile
from ._tools.tuning.search import tune
from .dispatch.runtime import tracing as _tracing

__all__ = [
    "PackedWeight",
    "QuantizedArray",
    "apply",
    "asarray",
    "attention",
    "available_isas",
    "avg_pool2d",
    "batch_norm",
    "bfloat16",
    "can_use_f16_fma_kernel",
    "cast",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cpu_info",
    "dequantize",
    "dot",
    "einsum",
    "embedding",
    "embedding_bag",
    "explain",
    "formats",
    "fused_add_rms_norm",
    "fused_layer_norm_add",
    "fused_moe",
    "gated_mlp",
    "genomics",
    "get_options",
    "group_matmul",
    "group_norm",
    "inner",
    "integer",
    "jit",
    "kernel",
    "layer_norm",
    "linear",
    "load",
    "matmul",
    "matmul_chain",
    "max_pool2d",
    "options",
    "post",
    "prepack",
    "profile",
    "quant_params",
    "quantize",
    "resize",
    "rms_norm",
    "rope",
    "route",
    "save",
    "set_options",
    "simd",
    "softmax",
    "tensordot",
    "testing",
    "to_torch",
    "topk",
    "tune",
    "vecdot",
    "weight_cache",
]
__dir__ = __all__.copy  # leaves out what is only imported
__version__ = "0.1.0"

_hooks.cast, _hooks.dequantize, _hooks.html = cast, dequantize, _cards.tensor
_hooks.matmul, _hooks.products = _products.weights_matmul, _products.OF_WEIGHTS
_tracing.verbose_listener = _log_lines.log_record
_njit.install()
_progress.install()
_pickles.alias_moved_modules()
