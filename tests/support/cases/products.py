"""Cases for `linear`, `matmul`, `matmul_chain` and NumPy's five products."""

from functools import partial
from itertools import pairwise

import numpy as np

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, has_bfloat16_step
from tests.support.cases.source import Problem, or_zero
from tests.support.quantization_reference import KINDS, ODD_KINDS, as_int8, exact_values, integers

BFLOAT16_ULPS = 2**15  # one rounding to bfloat16, in units of float32's


def maybe_packed(s, weight, op):
    return zj.prepack(weight, op) if weight.ndim > 1 and s.flag() else weight


def _rounded(array, precision):
    narrow = {"bf16": "bfloat16", "f16": "float16"}.get(precision)
    return f64(array.astype(narrow) if narrow and array.dtype.name == "float32" else array)


def _checked(s, operator, arguments, shape, values, ulps=4):
    """Add a bias and post-ops to the product of `values()`, which are [..., M, K] and [..., K, N]."""
    keywords, finish = s.post_ops(shape)
    bias = s.floats(shape[-1:]) if s.flag() else None

    def check(actual):
        a, b = values()
        finish(actual, np.asarray(a @ b + or_zero(bias)), abs(a) @ abs(b) + abs(or_zero(bias)), ulps)

    return Problem(operator, arguments | keywords | {"bias": bias}, check)


def linear(s):
    leading, k, n = s.leading(), s.size(s.choice(100, 1200)), s.size(150)
    x, weight, precision = s.floats((*leading, k)), s.floats((n, k)), s.kind("variant", None, "bf16", "f16")
    arguments = {"x": x, "weight": maybe_packed(s, weight, "linear"), "precision": precision, "const_weights": s.flag()}
    return _checked(
        s, zj.linear, arguments, (*leading, n), lambda: (_rounded(x, precision), _rounded(weight, precision).T)
    )


def matmul(s):
    batch, m, k, n = s.leading(3), s.size(40), s.size(100), s.size(70)
    a, b = (s.floats(s.choice(*[(*s.narrowed(batch), *matrix)] * 4, (k,))) for matrix in ((m, k), (k, n)))
    shape = np.matmul(np.zeros(a.shape), np.zeros(b.shape)).shape
    return _checked(s, zj.matmul, {"a": a, "b": maybe_packed(s, b, "matmul")}, shape, lambda: (f64(a), f64(b)))


def quantized_weight(s, shape, scale=1.0):
    kinds = KINDS | ODD_KINDS
    kind = kinds[s.kind("variant", "int4 group 32", *kinds)]
    return zj.quantize(s.floats(shape, scale, "float32"), **kind)


def _quantized_linear(inputs, s):
    leading, k, n = s.leading(), s.size(s.choice(100, 1200), 1), s.size(100)
    x, weight = s.floats((*leading, k)), quantized_weight(s, (n, k))
    if inputs == "static":
        x = zj.quantize(s.floats((*leading, k), dtype="float32"), "uint8", block_size=s.choice(None, -1))

    def values():
        if inputs == "dynamic":
            return as_int8(x, np.arange(k) // weight.block_size[-1]), exact_values(weight).T
        return exact_values(x) if inputs == "static" else f64(x), exact_values(weight).T

    rounds = inputs == "float" and x.dtype.name == "bfloat16" and has_bfloat16_step()
    arguments = {"x": x, "weight": maybe_packed(s, weight, "linear"), "quantize_input": inputs == "dynamic"}
    return _checked(s, zj.linear, arguments, (*leading, n), values, 4 + BFLOAT16_ULPS * rounds)


def exact_matmul(s):
    pairs = [("uint8", "int8"), ("int8", "int8"), ("int4", "int4"), ("uint8", "int4"), ("int16", "int16")]
    types = s.kind("type", *pairs)
    if s.mixes_types:
        types = [s.choice("int4", "uint4", "int8", "uint8", "int16", "uint16") for _ in range(2)]
    leading, k, n = s.leading(), s.size(s.choice(100, 4500)), s.size(70)
    a, b = (s.laid_out(integers(s.rng, shape, t)) for shape, t in zip([(*leading, k), (k, n)], types, strict=True))
    dtype = "int64" if "16" in "".join(types) else "int32"
    arguments = {"a": a, "b": maybe_packed(s, b, "matmul")}
    return Problem(zj.matmul, arguments, lambda actual: assert_same_bits(actual, (f64(a) @ f64(b)).astype(dtype)))


def matmul_chain(s):
    sizes = [s.size(70) for _ in range(s.pick(2, 4))]
    x = s.floats((*s.leading(), sizes[0]), dtype=s.dtype)
    weights = [s.floats((k, n), max(k, 1) ** -0.5, s.dtype) for k, n in pairwise(sizes)]
    biases = [s.floats(n, dtype=s.dtype) for n in sizes[1:]]
    post_ops = [s.kind("post_ops", None, "relu") for _ in weights]

    def check(actual):
        value, terms = f64(x), abs(f64(x))
        for weight, bias, name in zip(weights, biases, post_ops, strict=True):
            value, terms = value @ f64(weight) + f64(bias), terms @ abs(f64(weight)) + abs(f64(bias))
            value = np.maximum(value, 0) if name else value
        # Each product is stored in the type of x.
        assert_near(actual, value, ulps=len(weights) * (2 if x.itemsize > 2 else 0.5), scale=terms, compute=s.dtype)

    given = [maybe_packed(s, weight, "matmul") for weight in weights]
    return Problem(zj.matmul_chain, {"x": x, "weights": given, "biases": biases, "post_ops": post_ops}, check)


def _contraction(operator, s, shapes, **keywords):
    a, b = (s.floats(shape) for shape in shapes)
    arguments = {"0": a, "1": b} if operator is zj.einsum else {"a": a, "b": b}

    def reference(a, b):
        if operator is zj.einsum:
            return np.einsum(keywords["subscripts"], a, b)
        return getattr(np, operator.__name__)(a, b, **keywords)

    def check(actual):
        terms = reference(abs(f64(a)), abs(f64(b)))
        assert_near(actual, np.asarray(reference(f64(a), f64(b))), ulps=4, scale=terms)

    return Problem(operator, arguments | keywords, check)


def dot(s):
    k = s.size(100)
    return _contraction(zj.dot, s, [(*s.leading(), k), (*s.leading(3, 1), k, s.size(70))])


def inner(s):
    k = s.size(100)
    return _contraction(zj.inner, s, [(*s.leading(), k), (s.size(70), k)])


def vecdot(s):
    shape = (*s.leading(), s.size(300))
    return _contraction(zj.vecdot, s, [shape, shape])


def tensordot(s):
    j, k = s.size(5), s.size(20)
    return _contraction(zj.tensordot, s, [(s.size(40), j, k), (k, j, s.size(70))], axes=((1, 2), (1, 0)))


def einsum(s):
    heads, k = s.size(3), s.size(100)
    return _contraction(zj.einsum, s, [(s.size(40), heads, k), (s.size(70), heads, k)], subscripts="qhd,khd->hqk")


CASES = {
    **{case.__name__: case for case in (dot, inner, vecdot, tensordot, einsum)},
    "linear": linear,
    "linear, quantized weight": partial(_quantized_linear, "float"),
    "linear, quantize_input": partial(_quantized_linear, "dynamic"),
    "linear, quantized input": partial(_quantized_linear, "static"),
    "matmul": matmul,
    "matmul, exact": exact_matmul,
    "matmul_chain": matmul_chain,
}
