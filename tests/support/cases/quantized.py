"""Cases for quantization, the integer operators and genomics."""

from functools import partial

import numpy as np

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64
from tests.support import quantization_reference as reference
from tests.support.cases.source import Problem, or_one, or_zero
from tests.support.genomics_reference import correlations, packed
from tests.support.norm_reference import standardized
from tests.support.quantization_reference import assert_encodes, exact_values, integers


def _blocks(s):
    """A shape, a `block_size`, and the block that it stands for."""
    shape = s.choice(*[(*s.leading(7), s.size(150, 1))] * 9, ())
    shape = tuple(max(n, 1) for n in shape)
    sizes = [s.choice(1, -1, 2, 3) for _ in shape[1:]] + [s.choice(-1, 32, 1, 3, 8, 33) for _ in shape[-1:]]
    return shape, sizes, tuple(n if size == -1 else size for n, size in zip(shape, sizes, strict=True))


def _dynamic(operator, s):
    shape, block_size, block = _blocks(s)
    x, code = s.floats(shape), s.kind("variant", "uint8", "int4", *reference.CODES)
    rule = (
        {"scale_dtype": s.choice("float32", "float16", "bfloat16"), "include_zero": s.flag()} if s.mixes_types else {}
    )

    def check(actual):
        scale, zero_point = reference.parameters(x, code, block, **rule)
        found = actual if operator is zj.quant_params else (actual.scale, actual.zero_point)
        assert_same_bits(found[0], scale)
        np.testing.assert_array_equal(found[1], zero_point, strict=True)
        if operator is zj.quantize:
            half = zj.can_use_f16_fma_kernel() and x.dtype.name == "float16" and scale.size == 1
            assert (actual.dtype, actual.shape) == (code, shape)
            assert (abs(f64(actual.codes) - reference.codes(x, code, block, scale, zero_point)) <= half).all()

    return Problem(operator, {"x": x, "dtype": code, "block_size": block_size, **rule}, check)


def dequantize(s):
    shape, block_size, _ = _blocks(s)
    q = zj.quantize(
        s.floats(shape, dtype="float32"), s.kind("variant", "uint8", "int4", *reference.CODES), block_size=block_size
    )
    q = s.choice(q, q.T)

    def check(actual):
        half = zj.can_use_f16_fma_kernel() and s.dtype == "float16"
        assert actual.dtype == s.dtype
        assert_near(actual, exact_values(q), ulps=2 if half else 0.5, compute="float16" if half else None)

    return Problem(zj.dequantize, {"q": q, "dtype": s.dtype}, check)


def _integer_codes(s):
    """The code types of an input and of the result."""
    return s.kind("type", ("int8", "int8"), ("uint8", "int16"), ("int16", "uint8"), ("int4", "uint4"))


def _per_tensor(s, shape, code):
    scale = s.choice(6, -6, 0.01) / reference.limits(code)[1]
    if s.flag():
        return zj.QuantizedArray(integers(s.rng, shape, code), scale, s.pick(-3, 3))
    return zj.QuantizedArray(integers(s.rng, shape[::-1], code), scale, s.pick(-3, 3)).T


def _encoded(s, operator, arguments, code, expected):
    scale, zero_point = 4 / reference.limits(code)[1], s.pick(-3, 3)
    arguments |= {"scale": scale, "zero_point": zero_point, "dtype": code}
    return Problem(operator, arguments, lambda actual: assert_encodes(actual, expected(), code, scale, zero_point))


def integer_add(s):
    shape, (source, code) = (*s.leading(), s.size(300)), _integer_codes(s)
    a, b = _per_tensor(s, shape, source), _per_tensor(s, s.narrowed(shape), "int8")
    return _encoded(s, zj.integer.add, {"a": a, "b": b}, code, lambda: exact_values(a) + exact_values(b))


def integer_layer_norm(s):
    shape, (source, code) = (*s.leading(), s.size(300, 1)), _integer_codes(s)
    x, weight, bias = (
        _per_tensor(s, shape, source),
        s.floats(shape[-1], dtype="float32"),
        s.floats(shape[-1], dtype="float32"),
    )
    weight, bias = s.kind("variant", (weight, bias), (None, None))
    arguments = {"x": x, "weight": weight, "bias": bias, "eps": 1e-5}
    return _encoded(
        s,
        zj.integer.layer_norm,
        arguments,
        code,
        lambda: standardized(exact_values(x), True) * or_one(weight) + or_zero(bias),
    )


def integer_softmax(s):
    source = _integer_codes(s)[0]
    x, (code, scale) = (
        _per_tensor(s, (*s.leading(), s.size(300)), source),
        ("uint8", 2**-8) if source == "int8" else ("int16", 2**-15),
    )

    def check(actual):
        powers = np.exp(exact_values(x))
        assert_encodes(actual, powers / powers.sum(-1, keepdims=True), code, scale)

    return Problem(zj.integer.softmax, {"x": x, "dtype": code}, check)


def _pairs(operator, s):
    fields, missing, packing = s.size(700), s.flag(), operator is zj.genomics.ccc
    packing = s.kind("variant", packing, not packing)
    left = s.rng.integers(0, 4, (s.size(40), fields), np.uint8)
    right = s.choice(s.rng.integers(0, 4, (s.size(40), fields), np.uint8), None)

    def check(actual):
        tally, metric = correlations(left, left if right is None else right, missing)
        if operator is zj.genomics.ccc_tally:
            assert_same_bits(actual, tally)
        else:
            assert_near(actual, metric, ulps=8)

    sides = {
        name: c if c is None else s.laid_out(packed(c) if packing else c)
        for name, c in (("left", left), ("right", right))
    }
    return Problem(operator, {**sides, "missing": missing, "fields": fields if packing else None}, check)


CASES = {
    "quantize": partial(_dynamic, zj.quantize),
    "quant_params": partial(_dynamic, zj.quant_params),
    "dequantize": dequantize,
    "integer.add": integer_add,
    "integer.layer_norm": integer_layer_norm,
    "integer.softmax": integer_softmax,
    "genomics.ccc_tally": partial(_pairs, zj.genomics.ccc_tally),
    "genomics.ccc": partial(_pairs, zj.genomics.ccc),
}
