"""A file from `zj.save` and pickles, written by release 0.1.0 (commit 3545fa7), must always open.

They hold `weights()`, and the pickles `post_ops()` too. They must never be written again, so add no entries here.
"""

import math
import pickle

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_storage import assert_alike
from tests.support import ACTIVATIONS, ROOT, assert_near, assert_product, f64
from tests.support.convolution_reference import check
from tests.support.quantization_reference import assert_encodes, exact_values
from zenjit import post, simd

SAVED, PICKLED = (ROOT / "tests" / "data" / f"release-0.1.0.{suffix}" for suffix in ("safetensors", "pickle"))
PLAIN = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "int4", "uint4"]
PLAIN += ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
CODES = ["int8", "uint8", "int16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


def pattern(*shape, period=13):
    """Whole numbers from 0 up, with no random generator for a later NumPy to change."""
    return (np.arange(math.prod(shape)).reshape(shape) * 7 % period).astype(np.float32)


def signed(*shape):
    return (pattern(*shape) - 6) / 4


def quantized():
    def codes(name):
        return (pattern(3, 64) - 6 * (name[0] != "u")).astype(name)

    scale, zero_point = (pattern(3, 2) + 1) / 8, pattern(3, 2, period=5).astype(np.uint8)
    grouped = zj.QuantizedArray(codes("int4"), scale.astype("float16"), block_size=32)
    return {f"{name} per row": zj.QuantizedArray(codes(name), scale[:, :1]) for name in CODES} | {
        "per tensor": zj.QuantizedArray(codes("uint8"), 0.25, 3),
        "per column": zj.QuantizedArray(codes("int8"), pattern(1, 64) + 1),
        "groups": grouped,
        "zero points": zj.QuantizedArray(codes("uint4"), scale.astype("bfloat16"), zero_point, 32),
        "offsets": zj.QuantizedArray(codes("uint4"), scale, None, 32, offset=-scale),
        "reordered": zj.QuantizedArray(codes("uint4"), scale, zero_point, 32, group_index=np.arange(64) % 2),
        "tiles": zj.QuantizedArray(codes("float8_e4m3fn"), scale[:2], block_size=(2, 32)),
        "turned": grouped.T,
    }


def packs():
    """name: (the weight, its operator, its groups)"""
    q, filters = quantized(), signed(3, 3, 2, 4)
    coded = zj.QuantizedArray((4 * filters).astype("int8"), pattern(1, 1, 1, 4) + 1)
    return {
        **{f"linear {t}": (signed(3, 16).astype(t), "linear", 1) for t in ("float32", "bfloat16", "float16")},
        **{f"linear {name}": (q[name], "linear", 1) for name in ("int8 per row", "groups", "zero points", "reordered")},
        "matmul": (signed(16, 3), "matmul", 1),
        "matmul stack": (signed(2, 16, 3), "matmul", 1),
        "matmul quantized": (q["turned"], "matmul", 1),
        "conv2d": (filters, "conv2d", 1),
        "conv2d groups": (filters, "conv2d", 2),
        "conv2d depthwise": (signed(3, 3, 1, 4), "conv2d", 4),
        "conv2d quantized": (coded, "conv2d", 1),
    }


def weights():
    plain = {name: pattern(2, 3, period=5).astype(name) for name in PLAIN}
    plain |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    return plain | quantized() | {name: zj.prepack(w, op, groups=groups) for name, (w, op, groups) in packs().items()}


def every_function(v):
    size = simd.abs(v) + 1
    curve = simd.fma(simd.tanh(v), simd.sqrt(size), simd.exp(-v)) + simd.log(size) * simd.erf(v) - v**2 / size**1.5
    chosen = ((v > -1) & ~(v >= 1)) | ((v < 0) ^ (v <= -1.25))
    return simd.where(chosen, curve, simd.minimum(simd.maximum(v, -1.25), 1.25)) + (v == 0) - (v != 0.5)


def every_function_in_numpy(v):
    size = abs(v) + 1
    curve = np.tanh(v) * np.sqrt(size) + np.exp(-v) + np.log(size) * np.vectorize(math.erf)(v) - v**2 / size**1.5
    chosen = ((v > -1) & ~(v >= 1)) | ((v < 0) ^ (v <= -1.25))
    return np.where(chosen, curve, np.clip(v, -1.25, 1.25)) + (v == 0) - (v != 0.5)


def post_ops():
    """name: (the post-ops, the same in float64)"""
    row, q = signed(64), quantized()["groups"]
    return {
        "add": (post.add(row), lambda x: x + row),
        "add quantized": (post.add(q), lambda x: x + exact_values(q)),
        "mul": (post.mul(row.astype("bfloat16")), lambda x: x * row),
        "mul scalar": (post.mul(0.5), lambda x: x / 2),
        "clip": (post.clip(-0.5, None), lambda x: np.maximum(x, -0.5)),
        "leaky_relu": (post.leaky_relu(0.25), lambda x: np.where(x < 0, x / 4, x)),
        "elu": (post.elu(1.5), lambda x: np.where(x < 0, 1.5 * np.expm1(x), x)),
        "chain": (["gelu", post.add(row), "relu"], lambda x: np.maximum(ACTIVATIONS["gelu"](x) + row, 0)),
        "custom": (post.custom(every_function), every_function_in_numpy),
        "quantize": (post.quantize(0.125, 3, "uint8"), None),
    }


def unpickled(name):
    """Each entry is a pickle of its own, so that one failure hides no other."""
    return pickle.loads(pickle.loads(PICKLED.read_bytes())[name])


@pytest.fixture(params=["saved", "pickled"])
def opened(request):
    return zj.load(SAVED).get if request.param == "saved" else unpickled


def test_every_entry_is_checked():
    assert list(zj.load(SAVED)) == list(weights())
    assert list(pickle.loads(PICKLED.read_bytes())) == [*weights(), *post_ops()]


def test_weights_have_their_values(opened):
    assert_alike({name: opened(name) for name in weights()}, weights())


def test_quantized_arrays_decode(opened):
    for name, q in quantized().items():
        assert_near(zj.dequantize(opened(name), dtype="float32"), exact_values(q), ulps=0)


@pytest.mark.parametrize("name", packs())
def test_packs_compute(opened, name):
    weight, op, groups = packs()[name]
    values = exact_values(weight) if isinstance(weight, zj.QuantizedArray) else f64(weight)
    if op == "conv2d":
        x = signed(1, 5, 5, weight.shape[2] * groups)
        check(x, opened(name), values=(x, values), groups=groups)
    else:
        values = values if op == "linear" else values.mT
        x = signed(2, values.shape[-1])
        assert_product(getattr(zj, op)(x, opened(name)), x, values)


@pytest.mark.parametrize("name", post_ops())
def test_post_ops_compute(name):
    x, formula = signed(3, 64), post_ops()[name][1]
    actual = zj.apply(x, unpickled(name))
    if formula:
        assert_near(actual, formula(f64(x)), ulps=4, scale=2)
    else:
        assert_encodes(actual, f64(x), "uint8", 0.125, 3)


def test_the_custom_step_can_be_called_traced_and_pickled_again():
    x, step = signed(3, 64), unpickled("custom")
    for again in step, post.custom(lambda v: step(v)), pickle.loads(pickle.dumps(step)):
        assert_near(again(x), every_function_in_numpy(f64(x)), ulps=4, scale=2)
