"""NumPy's own products, with its result types: of traced arrays, and of quantized and packed ones outside `jit` too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._ops import products as eager
from ..._tensors.packed import PackedWeight
from ..._tensors.quantized import QuantizedArray
from ...kernels.simd import FLOATS, INTEGERS
from .. import subscripts as forms
from ..contractions import contracted
from ..formulas import assign, converted, type_name
from ..products import WEIGHTS, as_operand, default_type, evaluate, product
from ..subscripts import Subscripts
from ..traced import IMPLEMENTATIONS, graph_of, implements, lifted, unsupported
from .arguments import check_cast, delivered

_WEIGHT_RATIO = 4  # a quantized left side this much larger than the right is a weight, and is worth packing


def _result_type(function: Any, operands: Sequence[Any]) -> np.dtype:
    if any(isinstance(x, PackedWeight) for x in operands):
        return np.dtype(default_type(operands))
    types = [np.dtype(np.float32) if isinstance(x, QuantizedArray) else x.dtype for x in operands]
    if isinstance(function, np.ufunc):
        return function.resolve_dtypes((*types, None))[-1]
    if function is np.einsum:
        return np.result_type(*types)
    result = types[0]
    for other in types[1:]:
        result = np.dot(np.zeros(1, result), np.zeros(1, other)).dtype
    return result


def _of_weights(subscripts: Subscripts, operands: Sequence[Any], dtype: np.dtype, out: Any) -> Any:
    """NotImplemented if no kernel gives that type."""
    if dtype.name not in FLOATS and (
        dtype.name not in INTEGERS or any(isinstance(x, QuantizedArray) for x in operands)
    ):
        return NotImplemented
    if out is not None and out.dtype != dtype:
        return evaluate(subscripts, operands, dtype.name, out)
    result = product(subscripts, operands, operands, {"dtype": dtype, "out": out})
    return result[()] if out is None and not result.ndim else result


def _product(
    function: Any, subscripts: Subscripts, operands: Sequence[Any], out: Any, dtype: Any = None, casting: Any = "safe"
) -> Any:
    out = out[0] if isinstance(out, tuple) else out
    wanted = _result_type(function, operands) if dtype is None else np.dtype(dtype)
    for x in operands if dtype is not None else ():
        check_cast(_result_type(np.einsum, [x]), wanted, casting)
    if out is not None:
        if function is np.dot and out.dtype != wanted:
            raise ValueError(f"out has dtype {out.dtype}, but the result has dtype {wanted}")
        check_cast(wanted, out.dtype, casting)
        if function is np.einsum and dtype is None:  # it computes in a type that holds `out`'s too
            wanted = np.result_type(wanted, out.dtype)
    if any(isinstance(x, WEIGHTS) for x in operands):
        return _of_weights(subscripts, operands, wanted, out)
    graph, name = graph_of(*operands, out), type_name(wanted)
    # `matmul` widens floats as it reads them, and small integers stay small so that it can multiply them exactly.
    widened = (np.can_cast(x.dtype, wanted) and (x.dtype.kind in "iub") == (wanted.kind in "iub") for x in operands)
    arrays = [
        lifted(graph, x) if fits else converted(lifted(graph, x), name)
        for x, fits in zip(operands, widened, strict=True)
    ]
    result = contracted(subscripts, arrays, name)
    if out is None:
        is_view = len(arrays) == 1 and result._view.buffer is arrays[0]._view.buffer
        return result[()] if is_view else delivered(result)
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    assign(out, result)
    return out


def _refuse(name: str, keywords: dict[str, Any]) -> None:
    """Those that are left change no value, or are not supported."""
    if unknown := keywords.keys() - {"order", "subok", "optimize"}:
        raise unsupported(f"np.{name} with {min(unknown)}=")


def weights_matmul(a: Any, b: Any, dtype: Any = None, out: Any = None) -> Any:
    """`a @ b`, where one is quantized or packed. It has `zj.matmul`'s types."""
    if isinstance(a, WEIGHTS) and not isinstance(b, WEIGHTS):
        b = as_operand(b, "b")
        if isinstance(a, PackedWeight) or (min(a.ndim, b.ndim) > 1 and a.size >= _WEIGHT_RATIO * b.size):
            return product(forms.of_matmul(a.ndim, b.ndim), (a, b), (a, b), {"dtype": dtype, "out": out})
    return eager.matmul(a, b, dtype=dtype, out=out)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, out: Any = None, dtype: Any = None, casting: Any = "same_kind", **keywords: Any) -> Any:
    _refuse("matmul", keywords)
    a, b = as_operand(a), as_operand(b)
    if isinstance(a, WEIGHTS) or isinstance(b, WEIGHTS):
        return weights_matmul(a, b, dtype, out[0] if out else None)
    return _product(np.matmul, forms.of_matmul(a.ndim, b.ndim), (a, b), out, dtype, casting)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(
    a: Any, b: Any, out: Any = None, axis: int = -1, dtype: Any = None, casting: Any = "same_kind", **keywords: Any
) -> Any:
    _refuse("vecdot", keywords)
    a, b = as_operand(a), as_operand(b)
    return _product(np.vecdot, forms.of_vecdot(a.ndim, b.ndim, axis), (a, b), out, dtype, casting)


@implements(np.dot, "dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_operand(a), as_operand(b)
    return _product(np.dot, forms.of_dot(a.ndim, b.ndim), (a, b), out)


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    return _product(np.dot, forms.of_inner(a.ndim, b.ndim), (a, b), None)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return dot(np.ravel(a), np.ravel(b))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_operand(a), as_operand(b)
    result = _product(np.dot, forms.of_tensordot(a.ndim, b.ndim, axes), (a, b), None)
    return result if result is NotImplemented else result[...]  # never a scalar


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    operands = [as_operand(x) for x in arrays]
    return _product(np.dot, forms.of_chain([x.ndim for x in operands]), operands, out)


@implements(np.einsum)
def einsum(*arguments: Any, out: Any = None, dtype: Any = None, casting: Any = "safe", **keywords: Any) -> Any:
    _refuse("einsum", keywords)
    text, given = forms.separated(arguments)
    operands = [as_operand(x) for x in given]
    return _product(np.einsum, forms.of_einsum(text, *[x.ndim for x in operands]), operands, out, dtype, casting)


# What a quantized or packed array hands over, in place of its values.
OF_WEIGHTS = {
    f: IMPLEMENTATIONS[f] for f in (np.dot, np.inner, np.vecdot, np.tensordot, np.einsum, np.linalg.multi_dot)
}
