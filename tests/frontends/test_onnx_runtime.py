"""Whole models against ONNX Runtime."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnxruntime
from onnx.numpy_helper import to_array

from tests.support import onnx_models
from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession


def compare(model, feed):
    """Our steps, the differences and the expected result. ONNX Runtime's fused int8 kernels saturate on AVX2."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model if isinstance(model, str) else model.SerializeToString()
    session, theirs = InferenceSession(source), onnxruntime.InferenceSession(source, options)
    (result,), (expected,) = session.run(None, feed), theirs.run(None, feed)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert [(a.name, a.type, a.shape) for a in theirs.get_inputs()] == session.get_inputs()
    return session.steps(), abs(result - expected), expected


def last_scale(model):
    return next(to_array(t) for t in model.graph.initializer if t.name == model.graph.node[-1].input[1])


@pytest.mark.parametrize(
    "how", [{}, {"activations": "QUInt8", "per_channel": True}, {"activations": "QInt16", "weights": "QInt16"}]
)
def test_qdq_mlp(how):
    model, feed = onnx_models.mlp([48, 64, 64, 10], 16)
    model = onnx_models.quantized(model, feed, **how)
    steps, error, _ = compare(model, feed)
    assert steps == ["QuantizeLinear", *["Gemm+QuantizeLinear"] * 3, "DequantizeLinear"]
    assert error.max() <= 2.01 * last_scale(model) and error.mean() <= 0.2 * last_scale(model)


def test_qdq_resnet():
    model, feed = onnx_models.resnet([1, 1], 2, bottleneck=True, width=8, size=32, classes=20)
    model = onnx_models.quantized(model, feed, per_channel=True)
    steps, error, _ = compare(model, feed)
    assert [steps.count(step) for step in ("Conv+QuantizeLinear", "IntegerAdd", "DequantizeLinear")] == [9, 2, 2]
    assert error.max() <= 1.01 * last_scale(model) and error.mean() <= 0.2 * last_scale(model)


def test_qlinear_operators():
    b = Builder()
    x = b.Conv(b.input(b.normal(2, 8, 6, 6)), b.normal(8, 8, 3, 3), b.normal(8), pads=[1] * 4)
    how = {"activations": "QUInt8", "form": "QOperator", "per_channel": True, "reduce_range": True}
    model = onnx_models.quantized(b.model(b.MatMul(x, b.normal(6, 20))), b.feed, **how)
    assert {"QLinearConv", "QLinearMatMul"} <= {node.op_type for node in model.graph.node}
    steps, error, _ = compare(model, b.feed)
    assert steps[1:-1] == ["QLinearConv", "QLinearMatMul"]
    assert error.max() <= 1.01 * last_scale(model) and error.mean() <= 0.05 * last_scale(model)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(per_channel):
    model, feed = onnx_models.mlp([48, 64], 16)
    steps, error, expected = compare(
        onnx_models.quantized(model, None, per_channel=per_channel, reduce_range=True), feed
    )
    assert [step for step in steps if "Mul" in step][-1] == steps[-1] == "MatMulInteger+Mul+Add"
    assert error.max() <= 2e-6 * abs(expected).max()


@pytest.mark.parametrize(("zero_points", "level", "tolerance"), [(False, 0, 2e-6), (True, 0, 2e-6), (True, 4, 2e-2)])
def test_matmul_nbits(zero_points, level, tolerance):
    b = Builder()
    codes, zeros = (b.rng.integers(0, 256, shape, np.uint8) for shape in ((24, 3, 16), (24, 2)))
    inputs = b.input(b.normal(2, 5, 80)), codes, b.normal(24, 3), zeros if zero_points else "", "", b.normal(24)
    y = b.MatMulNBits(*inputs, domain="com.microsoft", K=80, N=24, bits=4, block_size=32, accuracy_level=level)
    steps, error, expected = compare(b.model(b.Relu(y)), b.feed)
    assert steps == ["MatMulNBits+Relu"]
    assert error.max() <= tolerance * abs(expected).max()


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, lambda b, x: b.Softmax(x)),
        (11, lambda b, x: b.LogSoftmax(x, axis=2)),
        (9, lambda b, x: b.Slice(x, starts=[1, -3], ends=[9, -1], axes=[1, 3])),
        (13, lambda b, x: b.Slice(x, [-99], [-99], [1], [-1])),
        (9, lambda b, x: b.Clip(b.Pad(x, pads=[0, 0, 1, -1, 0, 0, 2, 1], value=3.0), min=-0.5, max=2.0)),
        (11, lambda b, x: b.Squeeze(b.Split(x, outputs=2, axis=1, split=[1, 3])[0], axes=[1])),
        (11, lambda b, x: b.ReduceSum(b.Dropout(x, ratio=0.5), axes=[0, -1], keepdims=0)),
        (19, lambda b, x: b.AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)),
        (19, lambda b, x: b.Conv(x, b.normal(8, 1, 2, 3), group=4, dilations=[2, 1], auto_pad="VALID")),
    ],
)
def test_forms_that_the_node_cases_lack(opset, node):
    b = Builder(opset)
    _, error, expected = compare(b.model(node(b, b.input(b.normal(2, 4, 7, 6)))), b.feed)
    assert error.max() <= 2e-6 * abs(expected).max()


def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if not isinstance(path, str):
        pytest.skip("Xenova/all-MiniLM-L6-v2 is not in the Hugging Face cache; the benchmarks download it")
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 21))
    mask = (np.arange(21) < [[21], [9], [2]]).astype(np.int64)
    steps, error, expected = compare(path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    counts = [
        steps.count(step)
        for step in ("LayerNormalization", "FusedAttention", "MatMul+Add+Div+Erf+Add+Mul+Mul", "MatMul+Add+Add")
    ]
    assert counts == [13, 6, 6, 12]
    assert error.max() <= 5e-6 * abs(expected).max()
