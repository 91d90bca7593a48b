"""Each rewrite must happen where it applies, must not where it does not, and must keep the model's values."""

import math

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator

import zenjit as zj
from tests.graph.fused import nodes_of
from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession


def check(b, outputs, steps=None, tolerance=3e-6):
    """Compares with the `onnx` package's evaluator; codes may differ by one, rarely."""
    model = b.model(*([outputs] if isinstance(outputs, str) else outputs))
    session = InferenceSession(model)
    if steps is not None:
        assert session.steps() == steps.split()
    for result, expected in zip(session.run(None, b.feed), ReferenceEvaluator(model).run(None, b.feed), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        error = abs(result.astype(float) - expected.astype(float))
        if result.dtype.kind in "iu" and result.itemsize < 4:
            assert error.max() <= 1 and error.mean() < 0.05
        else:
            assert error.max() <= tolerance * abs(expected.astype(float)).max()
    return session


def nodes_run(session):
    (runner,) = session._runners.values()
    return nodes_of(runner._last.program)


def test_constants_are_folded_and_weights_packed():
    b = Builder()
    x = b.input(b.normal(5, 24))
    weight = b.Transpose(b.Neg(b.normal(40, 24)))
    y = b.Reshape(b.MatMul(x, weight), b.Concat(b.Shape(x, end=1), [4, 10], axis=0))
    session = check(b, y, "MatMul")
    (packed,) = (value for value in session._model.constants.values() if value.ndim == 2)
    assert isinstance(packed, zj.PackedWeight)


def written_layer_norm(b, x, mean_axes=(-1,), variance_axes=(-1,)):
    centered = b.Sub(x, b.ReduceMean(x, axes=mean_axes))
    return b.Div(centered, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centered, 2.0), axes=variance_axes), 1e-3)))


@pytest.mark.parametrize("axes", [(-1,), (2,), (1, 2)])
def test_layer_norm_is_recognized(axes):
    b = Builder(11)
    y = written_layer_norm(b, b.input(b.normal(2, 3, 20)), axes, axes)
    check(b, b.Add(b.normal(20), b.Mul(y, b.normal(20))), "LayerNormalization")


@pytest.mark.parametrize("axes", [((1,), (1,)), ((-1,), (1, 2))])
def test_other_normalizations_are_left_alone(axes):
    b = Builder(11)
    assert "LayerNormalization" not in check(b, written_layer_norm(b, b.input(b.normal(2, 3, 20)), *axes)).steps()


def test_layer_norm_takes_a_weight_only_before_its_bias():
    b = Builder(11)
    y = written_layer_norm(b, b.input(b.normal(2, 3, 20)))
    check(b, [b.Mul(b.Add(y, b.normal(20)), b.normal(20)), y], "LayerNormalization Add+Mul")


def test_rms_norm_is_recognized():
    b = Builder(18)
    x = b.input(b.normal(2, 3, 20))
    root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(b.Cast(x, to=1), 2.0), [-1]), 1e-3))
    check(b, b.Mul(b.normal(20), b.Mul(x, b.Div(1.0, root))), "RMSNormalization")


def tanh_gelu(b, x):
    inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        (lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5), "gelu"),
        (lambda b, x: b.Mul(b.Add(1.0, b.Erf(b.Mul(0.5**0.5, x))), b.Mul(0.5, x)), "gelu"),
        (tanh_gelu, "gelu_tanh"),
        (lambda b, x: b.Mul(b.Sigmoid(x), x), "silu"),
        (lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 1.41)), 1.0)), 0.5), "divide erf"),
    ],
)
def test_activations_are_recognized(written, steps):
    b = Builder(13)
    session = check(b, written(b, b.MatMul(b.input(b.normal(5, 24)), b.normal(24, 40, scale=0.3))))
    (product,) = nodes_run(session)
    assert " ".join(map(str, product["steps"])).startswith(steps)


def test_bias_scale_activation_and_residual_join_the_product():
    b = Builder()
    x = b.input(b.normal(5, 24))
    y = b.Div(b.Gemm(x, b.normal(24, 24), b.normal(24), alpha=0.5, beta=2.0, transB=1), 3.0)
    check(b, b.Add(b.Neg(x), b.Clip(y, "", 1.0)), "Neg Gemm+Div+Clip+Add")


def test_a_tensor_with_several_readers_is_kept():
    b = Builder()
    y = b.MatMul(b.input(b.normal(5, 24)), b.normal(24, 40))
    z = b.MatMul(y, b.normal(40, 40))
    check(b, [b.Relu(y), b.Add(z, z), b.Sub(1.0, b.MatMul(y, b.normal(40, 8)))], "MatMul Relu MatMul+Add+MatMul+Sub")


def test_an_operand_larger_than_the_product():
    b = Builder()
    check(b, b.Relu(b.Add(b.MatMul(b.input(b.normal(1, 24)), b.normal(24, 40)), b.input(b.normal(3, 5, 40)))))


def attention(b, q_shape, key_shape, mask_shape, axis=-1):
    q, k, v = (b.input(b.normal(*shape)) for shape in (q_shape, key_shape, key_shape))
    scores = b.Div(b.MatMul(b.Mul(q, 0.5), b.Transpose(k, perm=[0, 1, 3, 2])), 2.0)
    if mask_shape:
        mask = np.where(b.normal(*mask_shape) > 0, np.finfo(np.float32).min, np.float32(0))
        mask[0] = np.finfo(np.float32).min  # BERT's mask for a sentence of padding alone
        scores = b.Add(b.input(mask), scores)
    return b.MatMul(b.Softmax(scores, axis=axis), v)


@pytest.mark.parametrize(
    ("shapes", "fused"),
    [
        (((2, 3, 20, 16), (2, 3, 9, 16), (2, 1, 1, 9)), True),
        (((2, 3, 20, 16), (2, 3, 9, 16), None, 3), True),
        (((2, 3, 20, 16), (2, 3, 9, 16), None, 2), False),
        (((2, 1, 20, 16), (1, 3, 9, 16), None), True),
        (((1, 3, 20, 16), (1, 3, 9, 16), (2, 1, 20, 9)), False),
    ],
)
def test_attention(shapes, fused):
    b = Builder()
    assert ("FusedAttention" in check(b, attention(b, *shapes)).steps()) == fused


def test_attention_as_pytorch_exports_it():
    b = Builder()
    q, keys, v = (b.input(b.normal(2, 3, 16, 16)) for _ in range(3))
    mask = np.where(np.tri(16, k=-1), np.float32(0), np.float32(-np.inf))
    weights = b.Softmax(b.Add(b.MatMul(q, keys), mask))
    with np.errstate(invalid="ignore"):
        session = check(b, b.MatMul(b.Where(b.IsNaN(weights), np.zeros(1, np.float32), weights), v))
    assert [node.operator.name for node in nodes_run(session) if node.operator.name != "formula"] == ["attention"]


@pytest.mark.parametrize(("value", "steps"), [(0.0, "Pad+Conv"), (1.0, "Pad Pad Conv")])
def test_zero_padding_joins_the_convolution(value, steps):
    b = Builder()
    x = b.Pad(b.input(b.normal(2, 3, 10, 9)), [0, 0, 1, 0, 0, 0, 2, 3], value)
    check(b, b.Conv(x, b.normal(8, 3, 3, 2), pads=[0, 1, 1, 0]), steps)


def test_a_shape_from_the_inputs_own_sizes_is_a_constant():
    for axes in ((0, 1), (1, 0)):
        b = Builder(13)
        x = b.input(b.normal(2, 3, 8), ["n", "m", 8])
        sizes = [b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), [0]) for axis in axes]
        check(b, b.Reshape(x, b.Concat(*sizes, [2, 4], axis=0)), "Identity")


def test_convolutions_stay_in_nhwc():
    b = Builder(15)
    statistics = lambda: (b.normal(8), b.normal(8), b.normal(8), abs(b.normal(8)) + 0.1)  # noqa: E731
    x = b.Conv(b.input(b.normal(2, 3, 10, 9)), b.normal(8, 3, 3, 2), b.normal(8), pads=[1, 0, 2, 1], strides=[1, 2])
    x = b.MaxPool(b.PRelu(b.BatchNormalization(x, *statistics()), b.normal(8, 1, 1)), kernel_shape=[2, 2])
    y = b.Add(b.Conv(b.Mul(b.Relu(x), b.normal(8, 1, 1)), b.normal(8, 1, 3, 3), group=8, auto_pad="SAME_LOWER"), x)
    y = b.Add(b.Conv(b.BatchNormalization(y, *statistics()), b.normal(8, 4, 1, 1), group=2), b.normal(4))
    session = check(b, y, "Conv+BatchNormalization+PRelu MaxPool Relu+Mul Conv+Add+BatchNormalization Conv+Add")
    images = [node.inputs[1] for node in nodes_run(session) if node.operator.name == "conv2d"]
    assert [image.is_contiguous() for image in images] == [False, True, True]


def round_trip(b, x, scale, zero):
    return b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), scale, zero)


def weight(b, shape, axis, dtype="int8", **attributes):
    codes = b.rng.integers(-7, 8, shape).astype(dtype)
    return b.DequantizeLinear(codes, abs(b.normal(shape[axis], scale=0.05)) + 0.01, axis=axis, **attributes)


@pytest.mark.parametrize(
    ("inputs", "scale", "zero", "weights"),
    [
        ("int8", 0.03, -3, "int8"),
        ("uint8", 0.03, 120, "int4"),
        ("int16", 0.002, 5, "int16"),
        ("float8_e4m3fn", 0.02, 0, "float8_e4m3fn"),
    ],
)
def test_a_quantized_product_reads_and_writes_codes(inputs, scale, zero, weights):
    b = Builder()
    zero = np.array(zero, inputs)
    x = round_trip(b, b.input(b.normal(5, 32)), scale, zero)
    bias = b.DequantizeLinear(b.rng.integers(-99, 99, 40).astype(np.int32), 0.01)
    y = b.QuantizeLinear(b.Relu(b.Add(b.MatMul(x, weight(b, (32, 40), 1, weights)), bias)), scale * 2, zero)
    session = check(b, y)
    assert session.steps() == ["QuantizeLinear", "MatMul+Add+Relu+QuantizeLinear"]
    with zj.profile() as profile:
        session.run(None, b.feed)
    assert profile.records[-1].dtypes == (inputs, weights, inputs)


def test_weights_in_blocks_and_unsigned_16_bit_codes():
    b = Builder()
    x = round_trip(b, b.input(b.normal(5, 40)), 0.001, np.uint16(30000))
    codes, zeros = b.rng.integers(0, 16, (40, 24)).astype("uint4"), b.rng.integers(0, 16, (3, 24)).astype("uint4")
    blocks = b.DequantizeLinear(codes, b.normal(3, 24, scale=0.1), zeros, axis=0, block_size=16)
    session = check(b, b.QuantizeLinear(b.MatMul(x, blocks), 0.001, np.uint16(30000)))
    (product,) = (node for node in nodes_run(session) if node.operator.name == "matmul")
    assert (product["left"].code, product["right"].dtype) == ("int16", "uint4")


def test_a_weight_with_a_scale_for_each_input():
    b = Builder()
    check(b, b.MatMul(b.input(b.normal(5, 32)), weight(b, (32, 40), 0)), "MatMul")


@pytest.mark.parametrize(
    ("middle", "scale", "zero", "steps"),
    [
        (lambda b, x: b.Relu(b.Add(x, round_trip(b, b.normal(20), 0.02, np.uint8(128)))), 0.02, -128, "IntegerAdd"),
        (lambda b, x: b.LayerNormalization(x, b.normal(20), b.normal(20)), 0.05, 2, "IntegerLayerNorm"),
        (lambda b, x: b.Softmax(x), 2.0**-8, -128, "IntegerSoftmax Softmax+QuantizeLinear"),
        (lambda b, x: b.Softmax(x, axis=2), 2.0**-8, -128, "DequantizeLinear Softmax QuantizeLinear"),
        (lambda b, x: b.Flatten(b.MaxPool(x, kernel_shape=[2, 2])), 0.03, 4, "MaxPool Flatten+QuantizeLinear"),
        (lambda b, x: b.Relu(x), 0.03, 4, "DequantizeLinear Relu QuantizeLinear"),
        (lambda b, x: x, 0.03, 5, "DequantizeLinear QuantizeLinear"),
    ],
)
def test_regions_stay_in_integers(middle, scale, zero, steps):
    b = Builder()
    x = b.DequantizeLinear(b.input(b.rng.integers(-128, 128, (2, 3, 4, 20)).astype(np.int8)), 0.03, np.int8(4))
    check(b, b.QuantizeLinear(middle(b, x), scale, np.int8(zero)), steps)
    assert b.feed["x0"].flags.writeable


@pytest.mark.parametrize("a_zero", [np.uint8(131), np.arange(5, dtype=np.uint8)])
@pytest.mark.parametrize("b_zero", [np.int8(0), np.arange(-12, 12, dtype=np.int8)])
def test_matmul_integer_is_exact(a_zero, b_zero):
    b = Builder()
    left, right = b.rng.integers(0, 256, (5, 300), np.uint8), b.rng.integers(-128, 128, (300, 24), np.int8)
    (result,) = InferenceSession(b.model(b.MatMulInteger(b.input(left), right, a_zero, b_zero))).run(None, b.feed)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, (left.astype(int) - a_zero.reshape(-1, 1)) @ (right.astype(int) - b_zero))
