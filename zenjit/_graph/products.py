"""`dot`, `inner`, `vecdot`, `tensordot` and `einsum`: on plain, quantized, packed or traced operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .. import _chains, _checks
from .._ops.elementwise import apply
from .._ops.products import check_plain_keywords, finished, is_for_numpy, linear, matmul, promoted
from .._ops.quantization import dequantize
from .._tensors.arguments import stored_arguments
from .._tensors.arrays import as_array, as_destination, dtype_name, is_tensor
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import is_addressable, name_of
from ..kernels.quant.codes import SMALL_INTEGERS
from ..kernels.simd import FLOATS, is_float
from . import subscripts as forms
from .contractions import contracted, sum_type
from .formulas import assign, copied
from .jitted import Jitted
from .subscripts import Labels, Subscripts
from .traced import Traced, graph_of, lifted

WEIGHTS = (QuantizedArray, PackedWeight)
_NOT_PLAIN = (*WEIGHTS, Traced)
_FLOATS = frozenset(map(np.dtype, FLOATS))
Term = tuple[Any, Labels]


def as_operand(value: Any, name: str = "an operand") -> Any:
    is_ready = value.dtype in _FLOATS if type(value) is np.ndarray else isinstance(value, _NOT_PLAIN)
    return value if is_ready else as_array(value, name)


def is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedArray) or (isinstance(x, PackedWeight) and x._quantization is not None)


@lru_cache(maxsize=256)
def _program(subscripts: Subscripts, dtype: str, precision: str | None) -> Jitted:
    """A function of the operands, and then perhaps `out`."""

    def einsum(*arrays: Any) -> Any:
        graph, count = graph_of(*arrays), len(subscripts.inputs)
        operands = [lifted(graph, array) for array in arrays[:count]]
        result = contracted(subscripts, operands, dtype, precision)
        if arrays[count:]:
            return assign(arrays[count], result)
        return copied(result) if result._view.buffer is operands[0]._view.buffer else result

    return Jitted(einsum)


def _plain(terms: Sequence[Term], output: Labels, dtype: str, precision: Any = None, out: Any = None) -> Any:
    program = _program(Subscripts(tuple(labels for _, labels in terms), output, True), dtype, precision)
    arrays = [x for x, _ in terms]
    if out is None:
        return program(*arrays)
    if isinstance(out, np.ndarray) and not is_addressable(out):
        out[...] = program(*arrays)
    else:
        program(*arrays, out)
    return out


def _values(x: Any, dtype: str) -> Any:
    """Of an operand that cannot be the weight of a matrix product."""
    if isinstance(x, PackedWeight):
        raise ValueError(
            f"a weight packed with op={x._op!r} serves only a product that sums over its K and keeps its N; unpack() it"
        )
    return dequantize(x, _checks.compute_type(dtype)) if isinstance(x, QuantizedArray) else x


def _as_matrices(weight: Any, labels: Labels, summed: set[str], free: set[str]) -> tuple[Any, Labels, bool] | None:
    """The weight, its labels as [..., N, K], and whether it lies in that order. None if it has no such N and K."""
    if len(set(labels)) < len(labels) or not summed or not free:
        return None
    if isinstance(weight, PackedWeight):
        n, k = labels[-2:] if weight._op == "linear" else labels[:-3:-1]
        fits = k in summed and n in free and weight._op in ("linear", "matmul")
        return (weight, (*labels[:-2], n, k), weight._op == "linear") if fits else None
    k = next(label for label in (labels[stored_arguments(weight)[0].axis], *labels[::-1]) if label in summed)
    n = max((label for label in labels[::-1] if label in free), key=lambda label: weight.shape[labels.index(label)])
    batch, is_linear = tuple(label for label in labels if label not in (n, k)), labels.index(n) < labels.index(k)
    order = (*batch, n, k) if is_linear else (*batch, k, n)
    return weight if order == labels else weight._transposed(tuple(map(labels.index, order))), (*batch, n, k), is_linear


def _without_weight(terms: list[Term], output: Labels, sizes: dict[str, int], dtype: str, **how: Any) -> list[Term]:
    """The same product after the first term, a weight, has met the one that gives the smallest result."""
    (weight, labels), *others = terms

    def kept(n: int) -> set[str]:
        return {*output, *(label for i, (_, later) in enumerate(others) if i != n for label in later)}

    def cost(n: int) -> tuple[bool, int]:
        own = set(others[n][1])
        return not own & set(labels) - kept(n), math.prod(sizes[label] for label in kept(n) & {*own, *labels})

    best = min(range(len(others)), key=cost, default=None)
    x, own = (None, ()) if best is None else others[best]
    needed = set() if best is None else kept(best)
    found = _as_matrices(weight, labels, set(labels) & set(own) - needed, set(labels) - set(own))
    if found is None:
        return [(_values(weight, dtype), labels), *others]
    weight, (*batch, n, k), is_linear = found
    rows = [label for label in dict.fromkeys(own) if label in needed and label not in labels]
    wanted = (*(label for label in batch if label in own), *rows, k)
    x = _values(x, dtype)
    if wanted != own:
        x = _plain([(x, own)], wanted, name_of(x.dtype) if set(wanted) == set(own) else dtype)
    elif isinstance(x, np.ndarray) and len(rows) > 1 and not x.flags.c_contiguous:
        x = _plain([(x, own)], own, name_of(x.dtype))
    x = x.reshape(
        *(sizes[label] if label in own else 1 for label in batch), math.prod(map(sizes.__getitem__, rows)), sizes[k]
    )
    y = (linear if is_linear else matmul)(x, weight, dtype=dtype, **how)
    made = (*batch, *rows, n)
    return [*(term for i, term in enumerate(others) if i != best), (y.reshape([sizes[label] for label in made]), made)]


def evaluate(
    subscripts: Subscripts,
    operands: Sequence[Any],
    dtype: str,
    out: Any = None,
    precision: str | None = None,
    quantize_input: bool = False,
) -> Any:
    """A new array of this type, or `out`."""
    if out is None and not any(isinstance(x, WEIGHTS) for x in operands):
        return _program(subscripts, dtype, precision)(*operands)
    inputs, sizes = subscripts.fitted([x.shape for x in operands])
    output, terms = subscripts.output, list(zip(operands, inputs, strict=True))
    if out is not None and (have := as_destination(out, "out").shape) != (shape := tuple(map(sizes.get, output))):
        raise ValueError(f"out has shape {have}, but the result has shape {shape}")
    while any(isinstance(x, WEIGHTS) for x, _ in terms):
        terms.sort(
            key=lambda term: (
                not isinstance(term[0], WEIGHTS),
                not isinstance(term[0], PackedWeight),
                -math.prod(term[0].shape),
            )
        )
        how = {"precision": precision, "quantize_input": quantize_input}
        terms = _without_weight(terms, output, sizes, sum_type(dtype, operands), **how)
    return _plain(terms, output, dtype, precision, out)


def _sides(operands: Sequence[Any]) -> list[Tensor]:
    return [Tensor("", x.shape, name_of(x.dtype), is_quantized(x)) for x in operands]


def default_type(operands: Sequence[Any]) -> str:
    """`matmul`'s, for any number of operands."""
    sides = _sides(operands)
    if not all(side.is_small_integer for side in sides):
        return promoted(*sides)
    return "int32" if len(sides) < 3 and not any("16" in side.dtype for side in sides) else "int64"


def _exact_type(subscripts: Subscripts, operands: Sequence[Any], dtype: str) -> str:
    """An integer result's type, checked: it must hold any sum."""
    sides, (_, sizes) = _sides(operands), subscripts.fitted([x.shape for x in operands])
    if dtype not in ("int32", "int64") or not all(side.is_small_integer for side in sides):
        raise TypeError(f"dtype or out asks for {dtype}; it must be one of {', '.join(FLOATS)}")
    count = math.prod(size for label, size in sizes.items() if label not in subscripts.output)
    if dtype == "int32" and count * math.prod(SMALL_INTEGERS[side.dtype] for side in sides) >= 2**31:
        raise ValueError(f"a sum of {count} such products could overflow int32; pass dtype='int64'")
    return dtype


def _general(
    subscripts: Subscripts,
    operands: Sequence[Any],
    *,
    bias: Any = None,
    post_ops: Any = (),
    precision: Any = None,
    quantize_input: Any = False,
    const_weights: Any = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    _checks.flag(const_weights, "const_weights")
    precision = None if precision is None else settings.precision(precision, "precision")
    if not any(isinstance(x, WEIGHTS) for x in operands) and is_for_numpy({name_of(x.dtype) for x in operands}):
        check_plain_keywords(precision, quantize_input)
        return finished(_as_numpy_does(subscripts, operands), bias, post_ops, dtype, out)
    if _checks.flag(quantize_input, "quantize_input") and not any(map(is_quantized, operands)):
        raise TypeError("quantize_input needs a quantized operand; see zenjit.quantize")
    asked = None if dtype is None else dtype_name(dtype)
    if out is not None:
        own = name_of(as_destination(out, "out").dtype)
        if asked not in (None, own):
            raise TypeError(f"dtype is {asked} but out has dtype {own}; they must agree")
        asked = own
    default, (steps, _) = default_type(operands), _chains.resolve(post_ops)
    if bias is None and not steps:
        chosen = asked or default
        chosen = chosen if chosen in FLOATS else _exact_type(subscripts, operands, chosen)
        return evaluate(subscripts, operands, chosen, out, precision, quantize_input)
    if not (steps and isinstance(steps[-1].formula, _chains.Quantizing)):
        asked = asked or (default if is_float(default) else "float32")
    sums = evaluate(subscripts, operands, _checks.compute_type(asked or ""), None, precision, quantize_input)
    chain = [] if bias is None else [_chains.with_operand("add", as_array(bias, "bias"))]
    if steps:
        chain += post_ops if isinstance(post_ops, Sequence) and not isinstance(post_ops, str) else [post_ops]
    return apply(sums, chain, dtype=asked, out=out)


def _as_numpy_does(subscripts: Subscripts, operands: Sequence[Any]) -> Any:
    """Wide integers and booleans wrap, on kernels. Complex numbers are left to NumPy, as in `matmul`."""
    dtype = np.result_type(*(x.dtype for x in operands))
    if dtype.kind != "c":
        return evaluate(subscripts, operands, dtype.name)
    inputs, sizes = subscripts.fitted([x.shape for x in operands])
    number = list(sizes).index
    pairs = ((x, list(map(number, labels))) for x, labels in zip(operands, inputs, strict=True))
    return np.array(np.einsum(*(item for pair in pairs for item in pair), list(map(number, subscripts.output))))


def product(subscripts: Subscripts, given: Sequence[Any], operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """With `matmul`'s types and keywords. `given` has the operands as the caller passed them."""
    axis = subscripts.summed_axis
    if axis is not None and operands[0].shape[-1] == operands[1].shape[axis]:
        a, b = operands
        if b is not given[1] and is_tensor(given[1]):  # the weight cache follows a tensor's changes
            b = given[1]
        if not isinstance(a, WEIGHTS) or (isinstance(b, WEIGHTS) and not isinstance(a, PackedWeight)):
            if axis != -1:
                return matmul(a, b, **keywords)
            if not isinstance(b, WEIGHTS):
                return matmul(a, b.mT, **keywords)
            if default_type(operands) == _sides([a])[0].float_type:
                return linear(a, b, **keywords)
    if keywords.get("out") is None and keywords.keys() <= {"out"} and all(type(x) is np.ndarray for x in operands):
        dtype = operands[0].dtype
        if dtype in _FLOATS and all(x.dtype is dtype for x in operands):  # the usual call, which needs no other check
            return _program(subscripts, name_of(dtype), None)(*operands)
    return _general(subscripts, operands, **keywords)


def dot(a: Any, b: Any, out: Any = None, **keywords: Any) -> Any:
    """`np.dot(a, b, out)`, with the result types and the `keywords` of `matmul`."""
    x, y = as_operand(a, "a"), as_operand(b, "b")
    return product(forms.of_dot(x.ndim, y.ndim), (a, b), (x, y), {"out": out, **keywords})


def inner(a: Any, b: Any, **keywords: Any) -> Any:
    """`np.inner(a, b)`, which sums over their last axes, with the result types and the `keywords` of `matmul`."""
    x, y = as_operand(a, "a"), as_operand(b, "b")
    return product(forms.of_inner(x.ndim, y.ndim), (a, b), (x, y), keywords)


def vecdot(a: Any, b: Any, *, axis: int = -1, **keywords: Any) -> Any:
    """The dot products of `a` and `b` along `axis`, as `np.vecdot`, with the types and the `keywords` of `matmul`."""
    x, y = as_operand(a, "a"), as_operand(b, "b")
    subscripts = forms.of_vecdot(x.ndim, y.ndim, _checks.integer(axis, "axis"))
    return product(subscripts, (a, b), (x.conj() if x.dtype.kind == "c" else x, y), keywords)


def tensordot(a: Any, b: Any, axes: Any = 2, **keywords: Any) -> Any:
    """`np.tensordot(a, b, axes)`, with the result types and the `keywords` of `matmul`.

    `axes` is how many of the last axes of `a` are summed with the first of `b`, or a pair of lists of axes.
    """
    x, y = as_operand(a, "a"), as_operand(b, "b")
    return product(forms.of_tensordot(x.ndim, y.ndim, axes), (a, b), (x, y), keywords)


def einsum(subscripts: Any, *operands: Any, out: Any = None, optimize: Any = True, **keywords: Any) -> Any:
    """`np.einsum(subscripts, *operands, out=out)`, with the result types and the `keywords` of `matmul`.

    It multiplies three or more operands in a good order, whatever `optimize` says.
    """
    text, given = forms.separated((subscripts, *operands))
    arrays = [as_operand(x, f"operand {n}") for n, x in enumerate(given)]
    return product(forms.of_einsum(text, *[x.ndim for x in arrays]), given, arrays, {"out": out, **keywords})
