"""`matmul` and `linear`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _chains
from .._call import Operator, call
from .._checks import chosen_precision
from .._tensors.arguments import Description, RemoteWeight, arguments, read, weight_arguments
from .._tensors.arrays import Abstract, as_array, as_destination, dtype_name, is_writable, note_write
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.gemm.sides import multiply
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand, broadcast_shapes
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOATS
from .elementwise import apply
from .sides import product_result, quantizes_input

_NO_POST_OPS = ()  # the default, which is not worth a call to resolve
_ndarray = np.ndarray
_WIDE = ("int32", "uint32", "int64", "uint64")


class _ForNumPy(Exception):
    """Wide integers, bool and complex operands get NumPy's own result."""


def is_for_numpy(kinds: set[str]) -> bool:
    return any("complex" in k for k in kinds) or bool(kinds & {*_WIDE, "bool"} and not any("float" in k for k in kinds))


def promoted(*sides: Tensor) -> str:
    floats = {side.dtype for side in sides if side.is_float} | {"float64" for side in sides if side.dtype in _WIDE}
    return "float64" if "float64" in floats else floats.pop() if len(floats) == 1 else "float32"


def _shapes(op: str, a: Tensor, b: Tensor) -> tuple[tuple[int, ...], int, int, tuple[int, ...]]:
    """The batch's shape, M, N, and the result's shape, which lacks M or N where an operand is a vector."""
    for side in (a, b):
        if not side.shape:
            raise ValueError(f"{side.name} is a scalar; it must have at least one axis")
    n, k = (1, b.shape[0]) if len(b.shape) == 1 else b.shape[-2:] if op == "linear" else b.shape[:-3:-1]
    if k != a.shape[-1]:
        wanted = f"[..., N, {a.shape[-1]}]" if op == "linear" else f"[..., {a.shape[-1]}, N]"
        hint = f"; is {b.name} transposed?" if n == a.shape[-1] else ""
        raise ValueError(
            f"{a.name} has shape {a.shape}, so {b.name} must be {wanted}, but it has shape {b.shape}{hint}"
        )
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of {a.name} {a.shape} and {b.name} {b.shape} do not broadcast") from None
    return batch, math.prod(a.shape[-2:-1]), n, (*batch, *a.shape[-2:-1], *((n,) if len(b.shape) > 1 else ()))


def _plan(
    plan: Plan,
    left: Description,
    right: Description,
    steps: _chains.Steps,
    precision: Any,
    quantize_input: Any,
    dtype: Any,
    bias: Operand | None,
    *rest: Any,
) -> None:
    op, operands = plan.op, iter(rest)
    if op == "matmul" and not left and not right and is_for_numpy({operand.dtype for operand in rest[:2] if operand}):
        raise _ForNumPy
    a = read("x" if op == "linear" else "a", left, operands)
    b = read("weight" if op == "linear" else "b", right, operands)
    plan_product(plan, a, b, steps, list(operands), bias, precision, quantize_input, dtype)


def plan_product(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    steps: _chains.Steps,
    operands: Sequence[Operand],
    bias: Operand | None = None,
    precision: Any = None,
    quantize_input: Any = False,
    dtype: Any = None,
) -> None:
    """`linear` or `matmul`, whichever `plan.op` names. `operands` are those of the steps."""
    op = plan.op
    batch, m, n, shape = _shapes(op, a, b)
    default = promoted(a, b) if op == "matmul" else a.float_type
    out, compute = product_result(plan, a, b, shape, bool(bias), steps, dtype, default)
    chain = _chains.chain(shape, steps, operands, bias)
    plan.shown = [(a.shape, a.dtype), (b.shape, b.dtype)]
    plan.dims = {"batch": math.prod(batch), "m": m, "n": n, "k": a.shape[-1]}
    plan.flops = 2 * math.prod(plan.dims.values())
    plan.allow_in_place(*chain.operands)
    precision, dynamic = chosen_precision(plan.settings, precision), quantizes_input(quantize_input, a, b)
    if out.size:
        full = (*batch, m, n)
        chain = Chain(chain.steps, tuple(o.view(full) for o in chain.operands))
        multiply(plan, a, b, op, out.view(full), chain, compute, precision, dynamic)


_LINEAR = Operator("linear", "bias x weight", _plan)
_MATMUL = Operator("matmul", "bias a b", _plan)


def _multiply(
    operator: Operator,
    a: Any,
    b: Any,
    bias: Any,
    post_ops: Any,
    precision: Any,
    quantize_input: Any,
    const_weights: Any,
    dtype: Any,
    out: Any,
) -> Any:
    if type(b) is _ndarray and const_weights is False:
        right, weights = None, (b,)
    else:
        right, weights = weight_arguments(b, operator.arrays[2], operator.name, a, precision, const_weights, False)
    left, inputs = (None, (a,)) if type(a) is _ndarray else arguments(a)
    steps, operands = ((), ()) if post_ops is _NO_POST_OPS else _chains.resolve(post_ops)
    return call(
        operator, (left, right, steps, precision, quantize_input, dtype), out, bias, *inputs, *weights, *operands
    )


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    post_ops: Any = (),
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`post_ops(x @ weight.T + bias)`, as [..., N].

    - `x`: [..., K], plain or quantized.
    - `weight`: [N, K], plain, quantized or from `prepack`.
    - `bias`: [N], or anything that broadcasts to the result.

    For the shared keywords, see `help(zenjit)`.
    """
    if issubclass(type(weight), RemoteWeight):
        keywords = {"precision": precision, "quantize_input": quantize_input}
        return weight._linear(x, bias, post_ops=post_ops, dtype=dtype, out=out, **keywords)
    return _multiply(_LINEAR, x, weight, bias, post_ops, precision, quantize_input, const_weights, dtype, out)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    post_ops: Any = (),
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`post_ops(a @ b + bias)`, with the shapes and broadcasting of `np.matmul`.

    `a` and `b` may be quantized, and `b` from `prepack(b, "matmul")`. `bias` broadcasts to the result. The result has
    the wider float type. Two integer operands of up to 16 bits give their exact sum, as int32 or int64.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(a) is QuantizedArray and a.ndim == 2 and not quantize_input and _is_float_vector(b, a.shape[1]):
        # The weight stands on the left, and is better packed than dequantized.
        return _multiply(_LINEAR, b, a, bias, post_ops, precision, quantize_input, const_weights, dtype, out)
    try:
        return _multiply(_MATMUL, a, b, bias, post_ops, precision, quantize_input, const_weights, dtype, out)
    except _ForNumPy:
        check_plain_keywords(precision, quantize_input)
    a, b = as_array(a, "a"), as_array(b, "b")
    _shapes("matmul", Tensor("a", a.shape, ""), Tensor("b", b.shape, ""))
    return finished(np.matmul(a, b)[...], bias, post_ops, dtype, out)


def check_plain_keywords(precision: Any, quantize_input: Any) -> None:
    if quantize_input or chosen_precision(settings.current(), precision or "f32") != "f32":
        raise TypeError("precision and quantize_input do not apply to complex, bool or wide integer operands") from None


def _is_float_vector(value: Any, length: int) -> bool:
    is_array = isinstance(value, np.ndarray | Abstract)
    return is_array and value.shape == (length,) and value.dtype.name in FLOATS


def finished(result: Any, bias: Any, post_ops: Any, dtype: Any, out: Any) -> Any:
    """A product that has NumPy's own type, after the other keywords."""
    shape = result.shape
    if bias is not None:
        bias = as_array(bias, "bias")
        Operand(0, "uint8", bias.shape, bias.strides).broadcast_to(shape, "bias")
        result = (result + bias)[...]
    if _chains.resolve(post_ops)[0]:
        return apply(result, post_ops, dtype=dtype, out=out)
    destination = None if out is None else as_destination(out, "out")
    wanted = (
        np.dtype(dtype_name(dtype)) if dtype is not None else result.dtype if destination is None else destination.dtype
    )
    if not np.can_cast(result.dtype, wanted, "same_kind"):
        raise TypeError(f"dtype or out asks for {wanted}, which cannot hold the {result.dtype} result")
    if destination is None:
        return result.astype(wanted, order="C", copy=False)
    if destination.dtype.name != wanted.name:
        raise TypeError(f"dtype is {wanted} but out has dtype {destination.dtype}; they must agree")
    if destination.shape != shape or not is_writable(destination):
        raise ValueError(f"out must be writable and have shape {shape}, got shape {destination.shape}")
    destination[...] = result
    note_write(out)
    return out
