"""ONNX Runtime's own operators, and forms of standard ones that the node cases lack, against ONNX Runtime."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnxruntime

import zenjit as zj
from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession, UnsupportedModelError

MS = {"domain": "com.microsoft"}


def agree(b, outputs, tolerance=2e-5):
    source = b.model(*([outputs] if isinstance(outputs, str) else outputs)).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        1,
    )
    ours, theirs = (
        kind(source, options).run(None, b.feed) for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    for result, expected in zip(ours, theirs, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * abs(expected).max())


def noise(b, *shape):
    return b.input(b.normal(*shape))


def int32(b, values):
    return b.input(np.array(values, np.int32))


def codes(b, *shape):
    """Of 7 bits, since ONNX Runtime's sums saturate without VNNI."""
    return b.rng.integers(-60, 60, shape).astype(np.int8)


def skip_norm(b, op, *parameters):
    outputs = getattr(b, op)(noise(b, 2, 3, 16), noise(b, 2, 3, 16), *parameters, outputs=4, epsilon=1e-3, **MS)
    b.nodes[-1].output[1:3] = "", ""
    return outputs[::3]


def embedding(b):
    ids, tables = int32(b, [[1, 7, 2], [0, 3, 3]]), [b.normal(n, 16) for n in (8, 5, 2)]
    segments, mask = int32(b, [[0, 1, 1], [0, 0, 1]]), int32(b, [[1, 1, 1], [1, 1, 0]])
    return b.EmbedLayerNormalization(ids, segments, *tables, b.normal(16), b.normal(16), mask, outputs=3, **MS)


def projected(b, *more, **how):
    weight = b.normal(16, 48, scale=0.25)
    return b.Attention(noise(b, 2, 3, 16), weight, b.normal(48), *more, num_heads=2, **how, **MS)


def multi_head(b, keys, *more, **how):
    sides = noise(b, 2, 3, 16), noise(b, 2, keys, 16), noise(b, 2, keys, 16)
    return b.MultiHeadAttention(*sides, *more, num_heads=2, **how, **MS)


def grouped_query(b, length, past, ends, total, packed=False, **how):
    sides = [noise(b, 2, length, 128), "", ""] if packed else [noise(b, 2, length, n) for n in (64, 32, 32)]
    # ONNX Runtime clears the places that no token has.
    filled = np.arange(past)[:, None] < np.array(ends)[:, None, None, None] + 1 - length
    pasts = [b.input(b.normal(2, 2, past, 16) * filled) for _ in range(2)]
    tables = [b.normal(12, 8), b.normal(12, 8)] if how.get("do_rotary") else []
    lengths = int32(b, ends), int32(b, total)
    return b.GroupQueryAttention(*sides, *pasts, *lengths, *tables, num_heads=4, kv_num_heads=2, outputs=3, **how, **MS)


def nbits(b, zero_points):
    blocks, zeros = (b.rng.integers(0, 256, shape, np.uint8) for shape in ((8, 2, 32), (8, 2)))
    inputs = noise(b, 3, 64), blocks, b.normal(8, 2), zeros if zero_points else ""
    return b.MatMulNBits(*inputs, K=64, N=8, bits=8, block_size=32, **MS)


def recurrent(b, op, gates, **how):
    weights = b.normal(2, gates * 8, 4), b.normal(2, gates * 8, 8, scale=0.3), b.normal(2, gates * 16)
    more = int32(b, [18, 5]), noise(b, 2, 2, 8)
    outputs = 3 if op == "LSTM" else 2
    return getattr(b, op)(
        noise(b, 18, 2, 4), *weights, *more, direction="bidirectional", hidden_size=8, outputs=outputs, **how
    )


def coded_lstm(b):
    encoding = np.full(1, 0.01, np.float32), np.zeros(1, np.int8)
    inputs = noise(b, 3, 2, 4), codes(b, 1, 4, 32), codes(b, 1, 8, 32), *[""] * 5, *encoding, *encoding
    return b.DynamicQuantizeLSTM(*inputs, hidden_size=8, outputs=3, **MS)


def coded_conv(b, as_float):
    x, _, zero = b.DynamicQuantizeLinear(noise(b, 1, 8, 9), outputs=3)
    sums = b.ConvInteger(x, codes(b, 8, 8, 3).view(np.uint8), zero, np.uint8(3), pads=[1, 2])
    return b.Cast(sums, to=1) if as_float else sums


def exported_group_norm(b):
    x = b.Conv(noise(b, 2, 8, 4, 4), b.normal(8, 8, 1, 1))
    groups = b.InstanceNormalization(b.Reshape(x, [0, 2, -1]), b.normal(2), b.normal(2))
    return b.Reshape(groups, b.Shape(x)), groups


CASES = {
    "skip": lambda b: skip_norm(b, "SkipLayerNormalization", *b.normal(3, 16)),
    "skip simplified": lambda b: skip_norm(b, "SkipSimplifiedLayerNormalization", *b.normal(2, 16)),
    "simplified": lambda b: b.SimplifiedLayerNormalization(noise(b, 3, 16), b.normal(16)),
    "embedding": embedding,
    "gelus": lambda b: [
        b.BiasGelu(x := noise(b, 3, 16), b.normal(16), **MS),
        b.FastGelu(x, b.normal(16), **MS),
        b.QuickGelu(x, **MS),
        b.Gelu(x, **MS),
    ],
    "matmul": lambda b: b.FusedMatMul(noise(b, 2, 16, 3), b.normal(8, 16), transA=1, transB=1, alpha=0.5, **MS),
    "matmul batches": lambda b: b.FusedMatMul(
        noise(b, 3, 2, 16), noise(b, 16, 2, 8), transBatchA=1, transBatchB=1, **MS
    ),
    "gemm": lambda b: b.FusedGemm(noise(b, 3, 16), b.normal(16, 8), b.normal(8), activation="Relu", **MS),
    "conv": lambda b: b.FusedConv(
        noise(b, 2, 8, 4, 4), b.normal(8, 8, 1, 1), activation="Clip", activation_params=[0.0, 1.0], **MS
    ),
    "dynamic": lambda b: b.DynamicQuantizeMatMul(noise(b, 3, 16), codes(b, 16, 8), b.normal(8), "", b.normal(8), **MS),
    "8 bits": lambda b: nbits(b, False),
    "8 bits and zero points": lambda b: nbits(b, True),
    "attention by lengths": lambda b: projected(b, int32(b, [3, 2])),
    "attention by bounds": lambda b: projected(b, int32(b, [3, 2, 1, 0]), "", noise(b, 1, 2, 3, 3), scale=0.3),
    "attention with a past": lambda b: projected(
        b, int32(b, [[1] * 5, [0, 1, 1, 1, 1]]), noise(b, 2, 2, 2, 2, 8), unidirectional=1, outputs=2
    ),
    "heads": lambda b: multi_head(b, 5, b.normal(48), int32(b, [[1] * 5, [1, 1, 0, 1, 0]]), noise(b, 2, 1, 3, 5)),
    "heads with a past": lambda b: multi_head(
        b, 3, "", "", "", noise(b, 2, 2, 4, 8), noise(b, 2, 2, 4, 8), unidirectional=1, outputs=3
    ),
    "groups, a prompt": lambda b: grouped_query(b, 4, 0, [3, 3], 4, do_rotary=1, local_window_size=2),
    "groups, a token": lambda b: grouped_query(b, 1, 5, [5, 3], 6, do_rotary=1, rotary_interleaved=1, softcap=2.0),
    "groups, a roomy past": lambda b: grouped_query(b, 1, 9, [5, 3], 6, packed=True),
    "rotary": lambda b: b.RotaryEmbedding(
        noise(b, 2, 3, 32), b.input(np.array([2])), b.normal(9, 8), b.normal(9, 8), **MS
    ),
    "lstm": lambda b: recurrent(b, "LSTM", 4),
    "gru": lambda b: recurrent(b, "GRU", 3, linear_before_reset=1),
    "exact conv": lambda b: coded_conv(b, False),
    "dynamic conv": lambda b: coded_conv(b, True),
    "transposed": lambda b: b.ConvTranspose(
        noise(b, 1, 8, 9), b.normal(8, 1, 3), group=8, strides=[2], pads=[1, 1], output_padding=[1]
    ),
    "resize": lambda b: b.Resize(noise(b, 1, 8, 10), "", np.array([1, 1, 0.7], np.float32), mode="linear"),
    "group norm": exported_group_norm,
}


@pytest.mark.parametrize("name", CASES)
def test_against_onnx_runtime(name):
    agree(b := Builder(), CASES[name](b))


def test_a_quantized_lstm_keeps_its_inputs_in_floats():
    agree(b := Builder(), coded_lstm(b), tolerance=0.03)


def test_forms_without_a_schema_are_checked_at_load():
    b = Builder()
    x = noise(b, 2, 3, 16)
    outputs = [b.BiasGelu(x, **MS), b.MultiHeadAttention(x, x, x, **MS), b.FastGelu(x, x, x, **MS)]
    with pytest.raises(UnsupportedModelError) as caught:
        InferenceSession(b.model(*outputs))
    assert [reason.split(": ")[1] for reason in caught.value.reasons] == [
        "input 1 is missing",
        "attribute num_heads is missing",
        "inputs after the first 2 are not supported",
    ]


def test_onnx_runtimes_arguments(monkeypatch):
    b = Builder()
    model = b.model(b.Neg(noise(b, 3)))
    model.producer_name, model.model_version, model.doc_string = "someone", 7, "negates"
    model.metadata_props.add(key="sample_rate", value="22050")
    options, run_options = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.intra_op_num_threads = 1
    given = {"path_or_bytes": model.SerializeToString(), "sess_options": options}
    given |= {"providers": ["CPUExecutionProvider"], "provider_options": [{}]}
    ours, theirs = InferenceSession(**given), onnxruntime.InferenceSession(**given)
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers() and ours.get_session_options() is options
    assert (ours.run(None, b.feed, run_options)[0] == InferenceSession(path_or_model=model).run([], b.feed)[0]).all()
    monkeypatch.setattr("zenjit.onnx._running.Runner.__call__", lambda *_: zj.get_options()["threads"])
    with zj.options(threads=2):
        assert (ours.run(None, b.feed), InferenceSession(model).run(None, b.feed)) == (1, 2)
    run_options.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        ours.run(None, b.feed, run_options)
