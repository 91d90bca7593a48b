"""Cases for operators that take an element or a row at a time."""

from functools import partial

import numpy as np

import zenjit as zj
from tests.support import FLOATS, assert_near, assert_same_bits, f64
from tests.support.cases.source import Problem, or_one, or_zero
from tests.support.norm_reference import expect
from tests.support.transformer_reference import assert_softmax


def _shape_and_axis(s):
    shape = (*s.leading(), s.size(300))
    return shape, s.choice(-1, s.pick(-len(shape), len(shape) - 1))


def _norm(operator, kind, names, s):
    shape, axis = _shape_and_axis(s)
    eps, x = s.choice(1e-5, 0.5), s.floats(shape, s.choice(1, 100))
    arrays = {
        name: s.floats(shape, writable=True) if name == "residual" else s.optional(shape[axis:]) for name in names
    }
    before = arrays["residual"].copy() if "residual" in arrays else None

    def check(actual):
        expected, terms = np.zeros(shape), 0
        if x.size:
            expected, terms = expect(kind, x, before, arrays["weight"], arrays.get("bias"), eps, axis)
        half = zj.can_use_f16_fma_kernel() and actual.dtype == np.float16
        assert_near(actual, expected, ulps=2 if half else 4, scale=terms, compute="float16" if half else None)
        if kind == "add_rms":
            assert_near(arrays["residual"].astype(before.dtype.name), f64(x) + f64(before), ulps=0)

    arguments = {"x": x, **arrays, "eps": eps, "axis": axis, "dtype": s.result_type()}
    return Problem(operator, arguments, check, "residual" * (kind == "add_rms"))


def batch_norm(s):
    shape, axis = _shape_and_axis(s)
    x, (keywords, finish) = s.floats(shape), s.post_ops(shape)
    mean, var, weight, bias = (s.floats(shape[axis]) for _ in range(4))
    var, bias = s.laid_out(abs(var)), s.kind("variant", bias, None)

    def check(actual):
        rows = np.moveaxis(f64(x), axis, -1)
        factor = or_one(weight) / np.sqrt(f64(var) + 1e-5)
        value, terms = (
            (rows - f64(mean)) * factor + or_zero(bias),
            (abs(rows) + abs(f64(mean))) * abs(factor) + abs(or_zero(bias)),
        )
        finish(actual, np.moveaxis(value, -1, axis), np.moveaxis(terms, -1, axis))

    arguments = {"x": x, "mean": mean, "var": var, "weight": weight, "bias": bias, "eps": 1e-5, "axis": axis}
    return Problem(zj.batch_norm, arguments | keywords, check)


def softmax(s):
    shape, axis = _shape_and_axis(s)
    x, log = s.floats(shape, 3), s.kind("variant", False, True)
    arguments = {"x": x, "axis": axis, "log": log, "dtype": s.result_type()}
    return Problem(zj.softmax, arguments, lambda actual: assert_softmax(actual, x, axis, log))


def topk(s):
    shape, axis = _shape_and_axis(s)
    x, k, largest = s.floats(shape), s.pick(min(s.least, shape[axis]), shape[axis]), s.flag()
    order = np.argsort(-f64(x) if largest else f64(x), axis, kind="stable").take(np.arange(k), axis)

    def check(actual):
        assert_same_bits(actual[0], np.take_along_axis(x.astype(x.dtype.name), order, axis))
        assert_same_bits(actual[1], order)

    return Problem(zj.topk, {"x": x, "k": k, "axis": axis, "largest": largest}, check)


def apply(s):
    shape = _shape_and_axis(s)[0]
    x, (keywords, finish) = s.floats(shape, 3), s.post_ops(shape, required=True)
    return Problem(zj.apply, {"x": x, **keywords}, lambda actual: finish(actual, f64(x), abs(f64(x))))


def cast(s):
    x = s.floats(s.leading(600), s.choice(1, 1e-3, 50))
    dtype = s.kind("variant", "bfloat16", *FLOATS, "float8_e4m3fn", "float8_e5m2")
    expected = x.astype(x.dtype.name).astype(dtype)
    return Problem(zj.cast, {"x": x, "dtype": dtype}, lambda actual: assert_same_bits(actual, expected))


CASES = {
    "layer_norm": partial(_norm, zj.layer_norm, "layer", ["weight", "bias"]),
    "rms_norm": partial(_norm, zj.rms_norm, "rms", ["weight"]),
    "fused_add_rms_norm": partial(_norm, zj.fused_add_rms_norm, "add_rms", ["residual", "weight"]),
    "fused_layer_norm_add": partial(_norm, zj.fused_layer_norm_add, "layer_add", ["residual", "weight", "bias"]),
    "batch_norm": batch_norm,
    "softmax": softmax,
    "topk": topk,
    "apply": apply,
    "cast": cast,
}
