"""ONNX files on `zenjit.onnx` against ONNX Runtime with its default optimizations.

MiniLM's shape is sentences x tokens, the MLP's is the batch x its layers' sizes, and ResNet-50's is the batch. Both
quantized models have random weights, and come from ONNX Runtime's quantizer: QDQ, with int8 weights, a scale for
each channel, and uint8 activations. It leaves much of a graph with int8 activations in floats.
"""

import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.models import require

MINILM, MLP, RESNET = (Bar(f"onnx-{name}", 1.0) for name in ("minilm", "qdq-mlp", "qdq-resnet50"))
LAYERS = (784, 1024, 1024, 10)


def cases(full: bool) -> Iterator[Case]:
    for shape in ((1, 16), (8, 128)):
        yield Case((MINILM,), "float32", shape, minilm)
    for batch in (1, 64, 512) if full else (1, 64):
        yield Case((MLP,), "int8", (batch, *LAYERS), quantized)
    for batch in (1, 8):  # as in resnet50-narrow
        yield Case((RESNET,), "int8", (batch,), quantized)


def contest(source: Any, feed: dict[str, np.ndarray], tolerance: float, dtype: str = "") -> Contest:
    """The right answer is ONNX Runtime's with no optimization: its fused int8 kernels saturate without VNNI."""
    from zenjit.onnx import InferenceSession

    def call_of(session: Any) -> Call:
        return lambda: session.run(None, feed)[0]

    def onnx_runtime(optimized: bool = True) -> Call:
        runtime = peers._onnxruntime()
        options = runtime.SessionOptions()
        options.use_per_session_threads = False
        if not optimized:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return call_of(runtime.InferenceSession(source, options, ["CPUExecutionProvider"]))

    expected = data.wide(onnx_runtime(False)())
    rival = Peer("ORT", onnx_runtime, dtype=dtype)
    return Contest(lambda: call_of(InferenceSession(source)), [rival], expected, tolerance)


def minilm(case: Case) -> Contest:
    (path,) = require(["onnx", "onnxruntime"], "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, case.shape)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return contest(path, feed, data.TOLERANCE["float32"])


def quantized_model(batch: int, *sizes: int) -> tuple[bytes, dict[str, np.ndarray]]:
    from tests.support import onnx_models

    logging.disable(logging.WARNING)  # the quantizer's advice
    if sizes:
        model, feed = onnx_models.mlp(sizes, max(batch, 64))
    else:
        model, feed = onnx_models.resnet([3, 4, 6, 3], batch, bottleneck=True)
    model = onnx_models.quantized(model, feed, "QUInt8", per_channel=True, reduce_range=peers.sums_saturate())
    return model.SerializeToString(), {name: x[:batch] for name, x in feed.items()}


def quantized(case: Case) -> Contest:
    import pytest

    if not peers.installed("ORT"):
        pytest.skip("making a QDQ model needs onnx and onnxruntime")
    # The quantizer's own sessions fail in a process that has ONNX Runtime's global thread pool.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        source, feed = process.submit(quantized_model, *case.shape).result()
    return contest(source, feed, data.INT8_TOLERANCE, "uint8")
