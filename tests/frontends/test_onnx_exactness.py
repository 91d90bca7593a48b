"""Values that the specification fixes, where a shortcut would give others."""

import itertools
import sys

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx import TensorProto

from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession


def run(build, *inputs, opset=23):
    b = Builder(opset)
    return InferenceSession(b.model(build(b, *map(b.input, inputs)))).run(None, b.feed)[0]


def same(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


def alone(b, x):
    return x


def after_a_product(b, x):
    return b.MatMul(x, np.ones((1, 1), b.feed[x].dtype))


@pytest.mark.parametrize("before", [alone, after_a_product])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_division_by_a_constant_is_exact(before, dtype):
    quotients = np.arange(1, 200, dtype=dtype)[:, None]
    for divisor in np.array([7, 15, 49], dtype):
        same(run(lambda b, x, d=divisor: b.Div(before(b, x), d), quotients * divisor), quotients)


@pytest.mark.parametrize("before", [alone, after_a_product])
def test_quantization_rounds_the_true_quotient(before):
    halves = np.arange(-120, 120, dtype=np.float32)[:, None] + 0.5
    result = run(lambda b, x: b.QuantizeLinear(before(b, x), 15.0, np.int8(0)), halves * 15)
    same(result, np.rint(halves).astype(np.int8))


@pytest.mark.parametrize(("op", "alpha"), [("Celu", 0.3), ("Celu", 15.0), ("Swish", 15.0)])
def test_the_linear_part_of_an_activation_is_exact(op, alpha):
    x = np.float32([*range(20, 200), 3e38])
    same(run(lambda b, x: getattr(b, op)(x, alpha=alpha), x, opset=24), x)


def test_constants_near_a_patterns_own_are_kept():
    x = np.linspace(1, 3, 9)
    root, one, half = np.float64([2**0.5, 1, 0.5])

    def gelu(root, half):
        return run(lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, root)), one)), half), x)

    np.testing.assert_allclose(gelu(root, half * (1 + 1e-7)) / gelu(root, half) - 1, 1e-7, rtol=1e-6)
    assert (gelu(root * (1 + 1e-7), half) < gelu(root, half) - 1e-9).all()


def test_batch_norm_after_a_convolution_subtracts_a_large_mean_first():
    x = np.float32([9999.5, 10000, 10001]).reshape(1, 1, 1, 3)
    parameters = np.float32([[1], [0.1], [10000], [0.09]])
    result = run(lambda b, x: b.BatchNormalization(b.Conv(x, np.ones((1,) * 4, "f4")), *parameters, epsilon=0.0), x)
    np.testing.assert_allclose(result, (x - 10000) / 0.3 + 0.1, rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (3, 1, 1, 1), (1,) * 5, (3, 1, 1, 1, 2)])
@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize(
    ("layer", "value"),
    [
        (lambda b, x: b.Conv(x, np.ones((1,) * 4, np.float32)), 2),
        (after_a_product, 2),
        (lambda b, x: b.Div(x, b.Sqrt(b.Add(b.ReduceMean(b.Mul(x, x), [-1]), 0.0))), 1),
        (lambda b, x: b.LayerNormalization(x, np.ones(1, np.float32)), 0),
    ],
)
def test_a_constant_may_enlarge_the_layer_before_it(layer, value, op, shape):
    x, constant = np.full((1,) * 4, 2, np.float32), np.random.default_rng(0).random(shape, np.float32)
    expected = {"Add": np.add, "Mul": np.multiply}[op](np.full_like(x, value), constant)
    same(run(lambda b, x: getattr(b, op)(layer(b, x), constant), x), expected)


def test_attention_keeps_the_factors_that_prevent_overflow():
    q, v = np.full((2, 4), 1e25, np.float32), np.ones((4, 4), np.float32)
    result = run(lambda b, q, k: b.MatMul(b.Softmax(b.MatMul(b.Mul(q, 1e-25), b.Mul(k, 1e-25))), v), q, v * 1e25)
    same(result, v[:2])


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("guarded", [False, True])
def test_attention_over_a_fully_masked_row(key_heads, guarded):
    def attention(b, q, keys, mask):
        weights = b.Softmax(b.Add(b.MatMul(q, keys), mask))
        return b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights) if guarded else weights, keys)

    mask = np.float32([[0], [-np.inf]]).repeat(4, 1)
    expected = np.ones((1, 2, 2, 4), np.float32)
    expected[:, :, 1] = 0 if guarded else np.nan
    same(run(attention, np.ones_like(expected), np.ones((1, key_heads, 4, 4), np.float32), mask), expected)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        (lambda b, x: b.ReduceMean(x, [2, 3]), 0.7),
        (lambda b, x: b.ReduceSum(x, [2, 3]), 0.7 * 2**20),
        (lambda b, x: b.ReduceL2(x, [2, 3]), 0.7 * 2**10),
        (lambda b, x: b.GlobalAveragePool(x), 0.7),
        (lambda b, x: b.GlobalAveragePool(b.Reshape(x, [1, 2, -1])), 0.7),
        (lambda b, x: b.Cast(b.GlobalAveragePool(b.Cast(x, to=TensorProto.FLOAT16)), to=1), float(np.float16(0.7))),
        (lambda b, x: b.AveragePool(x, kernel_shape=[1024, 1024]), 0.7),
        (lambda b, x: b.Gather(b.CumSum(b.Flatten(x, axis=2), np.int64(1)), [-1], axis=1), 0.7 * 2**20),
    ],
)
def test_long_sums_do_not_drift(reduce, expected):
    image = np.full((1, 1, 1024, 1024), 0.7, np.float32)
    result = run(lambda b, x: reduce(b, b.Conv(x, np.ones((2, 1, 1, 1), np.float32))), image)
    np.testing.assert_allclose(result.ravel(), [expected] * 2, rtol=2e-6)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f2", 256), ("f4", 2.0**99), ("f4", 2.0**-99), ("f8", 2.0**600), ("i4", 2**20)]
)
def test_a_length_whose_squares_leave_the_type(dtype, unit):
    x = np.array([[3 * unit, 4 * unit], [0, 0]], dtype)
    same(run(lambda b, x: b.ReduceL2(x, [1], keepdims=0), x), np.array([5 * unit, 0], dtype))


def test_a_sum_of_many_halves_is_rounded_once():
    same(run(lambda b, x, y: b.Sum(x, y, y, y, y), np.float16([2048]), np.float16([1])), np.float16([2052]))


def test_a_power_of_mixed_types():
    x = np.array([2, 3], ml_dtypes.bfloat16)
    for dtype in ("float16", "int64"):
        same(run(lambda b, x, y: b.Pow(x, y), x, np.array([3, 2], dtype)), np.array([8, 9], x.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Tanh", np.tanh),
    ],
)
def test_the_tails_of_activations(op, formula, dtype):
    x = np.array([-80, -40, -17, -9, -1e-20, 0, 1e-20, 1, 17, 100], dtype)
    result = run(lambda b, x: getattr(b, op)(x), x)
    np.testing.assert_allclose(result, formula(x.astype(np.float64)), rtol=4 * np.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("form", ["layer", "rms", "length"])
def test_a_written_out_float16_norm_does_not_overflow(axis, form):
    def norm(b, x):
        if form == "length":
            return b.Mul(x, b.Reciprocal(b.Sqrt(b.ReduceSum(b.Mul(x, x), [axis]))))
        x = b.Sub(x, b.ReduceMean(x, [axis])) if form == "layer" else x
        return b.Div(x, b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, np.float16(2)), [axis]), np.float16(1e-5))))

    x = np.float16([800, 0, 0, 0]).reshape(1, 4, 1).swapaxes(1, axis)
    expected = {"layer": [3**0.5, *[-(3**-0.5)] * 3], "rms": [2, 0, 0, 0], "length": [1, 0, 0, 0]}[form]
    same(run(norm, x).ravel(), np.float16(expected))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_the_shape_after_a_pool_with_ceil_mode(op):
    for opset, size, taps, stride, pad in itertools.product((12, 22), (4, 5), (1, 2, 3), (2, 3), (0, 1, None)):
        if pad == taps:
            continue
        b = Builder(opset)
        padding = {"auto_pad": "VALID"} if pad is None else {"pads": [pad] * 4}
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, **padding}
        y = getattr(b, op)(b.input(b.normal(1, 1, size, size)), ceil_mode=1, **window)
        session = InferenceSession(b.model(y, b.Shape(y)))
        pooled, shape = session.run(None, b.feed)
        assert shape.tolist() == session.get_outputs()[0].shape == list(pooled.shape)


def test_the_length_of_a_range():
    for limit in np.arange(2, 30, dtype=np.float32) / 10:
        b = Builder()
        y = b.Range(0.1, limit, 0.1)
        values, shape = InferenceSession(b.model(y, b.Shape(y))).run(None, {})
        assert shape.tolist() == [len(values)]
    same(run(lambda b, x: b.Range(np.int64(0), x, np.int64(2**60)), np.array(2**60 + 1)), np.int64([0, 2**60]))


@pytest.mark.parametrize("before", [alone, after_a_product])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_clip_defaults_to_the_largest_finite_numbers(before, dtype):
    x, zero, largest = np.array([[-np.inf], [np.inf]], dtype), np.zeros((), dtype), np.finfo(dtype).max
    for bounds, expected in (((zero,), [0, largest]), (("", zero), [-largest, 0]), ((), [-largest, largest])):
        same(run(lambda b, x, c=bounds: b.Clip(before(b, x), *c), x).ravel(), np.array(expected, dtype))
    largest = min(float(largest), float(np.finfo(np.float32).max))
    same(run(lambda b, x: b.Clip(before(b, x), min=0.0), x, opset=9).ravel(), np.array([0, largest], dtype))


@pytest.mark.parametrize("codes", ["int16", "uint16"])
@pytest.mark.parametrize(
    ("source", "scale", "precision", "division"),
    [
        ("float16", "float16", 0, "float16"),
        ("float16", "float16", TensorProto.FLOAT16, "float16"),
        ("float16", "float16", TensorProto.FLOAT, "float32"),
        ("float32", "float16", 0, "float16"),
        ("float32", "float32", TensorProto.BFLOAT16, "bfloat16"),
        ("bfloat16", "bfloat16", 0, "bfloat16"),
    ],
)
def test_quantization_divides_in_the_scales_type(codes, source, scale, precision, division):
    x = np.linspace(0, 900, 60).reshape(6, 10).astype(source)
    steps = np.linspace(0.1, 0.3, 18).reshape(6, 3).astype(scale)
    for step, spread, how in (
        (steps[0, 0, ...], steps[0, 0, ...], {}),
        (steps[:, 0], steps[:, :1], {"axis": 0}),
        (steps, steps.repeat(4, 1)[:, :10], {"axis": -1, "block_size": 4}),
    ):
        b = Builder(23)
        y = b.QuantizeLinear(b.input(x), step, np.full(step.shape, 3, codes), precision=precision, **how)
        expected = np.rint((x.astype(division) / spread.astype(division)).astype(np.float64)) + 3
        same(InferenceSession(b.model(y)).run(None, b.feed)[0], expected.astype(codes))


@pytest.mark.filterwarnings("error")
def test_degenerate_operands():
    nan = np.float32([np.nan] * 2)
    same(run(lambda b, x: b.Clip(x, np.nan, 1.0), np.float32([0, 2])), nan)
    same(run(lambda b, x: b.ReduceMean(x, [0], keepdims=0), np.ones((0, 2), np.float32)), nan)
    same(run(lambda b, x: b.Pad(x, np.zeros(0, np.int64)), np.array(3)), np.array(3))


def test_a_chain_longer_than_pythons_stack():
    def chain(b, x):
        for _ in range(1200):
            x = b.Relu(x)
        return b.QuantizeLinear(x, 0.5, np.uint8(0))

    same(run(chain, np.float32([-1, 1])), np.uint8([0, 2]))


def test_matmul_nbits_takes_its_default_attributes():
    weight, scales = np.full((2, 1, 8), 0x99, np.uint8), np.ones(2, np.float32)
    how = {"K": 16, "N": 2, "block_size": 16, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0}
    result = run(lambda b, x: b.MatMulNBits(x, weight, scales, domain="com.microsoft", **how), np.ones((1, 16), "f4"))
    same(result, np.float32([[16, 16]]))


def test_many_outputs_take_work_in_proportion():
    def calls(count):
        b = Builder()
        x = b.input(np.arange(3))
        sums = [b.Add(x, [i]) for i in range(count)]
        model, events = b.model(*sums, *map(b.Identity, sums)), itertools.count()
        InferenceSession(model).run(None, b.feed)  # compiles the kernels
        sys.setprofile(lambda *_: next(events))
        try:
            results = InferenceSession(model).run(None, b.feed)
        finally:
            sys.setprofile(None)
        for result in results:
            result += 1  # each has memory of its own
        assert [result[0] for result in results] == [*range(1, count + 1)] * 2
        return next(events)

    assert calls(400) < 4.2 * calls(100)
