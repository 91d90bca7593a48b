"""Whole float32 models from ONNX files, against the faster of ONNX Runtime and OpenVINO.

A shape is the batch x a text's tokens or an image's side; for decoding, the past's tokens x the new ones. MiniLM is
Xenova's file. The others have random weights, and PyTorch exports each on first use, into the user's cache folder.
"""

import importlib.util
import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.models import require

MODELS = Bar("onnx-models", 1.2, floor=0.95)
DYNAMIC = Bar("onnx-dynamic-minilm", 1.0)
DECODE = Bar("onnx-decode", None)
SHAPES = {
    "minilm": [(1, 16), (8, 128)],
    "distilbert": [(1, 16), (8, 128)],
    "vit": [(1, 224), (4, 224)],
    "whisper-encoder": [(1, 3000), (2, 3000)],
    "resnet50": [(1, 224), (8, 224)],
    "mobilenet": [(1, 224), (8, 224)],
    "unet": [(1, 128), (4, 128)],
    "smollm2": [(1, 16), (4, 128)],
}


def cases(full: bool) -> Iterator[Case]:
    for name, shapes in SHAPES.items():
        yield from (Case((MODELS,), "float32", shape, whole, name) for shape in shapes)
    yield from (Case((DYNAMIC,), "int8", shape, whole, "minilm") for shape in SHAPES["minilm"])
    yield Case((DECODE,), "float32", (128, 8), decode, "smollm2")


def exported(name: str) -> str:
    import pytest

    from tests.support.onnx_exports import export

    for package in ("torch", "transformers", "onnxscript"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"exporting {name} needs {package}")
    folder = platformdirs.user_cache_path("zenjit-bench", ensure_exists=True) / name
    if not folder.exists():
        partial = tempfile.mkdtemp(dir=folder.parent)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # out of inference mode
            process.submit(export, name, str(Path(partial, "model.onnx"))).result()
        Path(partial).rename(folder)
    return str(folder / "model.onnx")


def whole(case: Case) -> Contest:
    from tests.support.onnx_exports import feed_for
    from zenjit.onnx import InferenceSession

    is_float = case.dtype == "float32"
    if case.variant == "minilm":
        file = "onnx/model.onnx" if is_float else "onnx/model_quantized.onnx"
        (path,) = require(["onnx", "onnxruntime"], "Xenova/all-MiniLM-L6-v2", file)
        ids = np.random.default_rng(0).integers(1000, 20000, case.shape)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    else:
        path, feed = exported(case.variant), feed_for(case.variant, *case.shape)

    def ours() -> Call:
        session = InferenceSession(path)
        return lambda: session.run(None, feed)[0]

    rivals = [Peer("ORT", lambda: peers.onnx_runtime(path, feed), read=peers.first, checked=is_float)]
    if is_float:
        rivals.append(Peer("OpenVINO", lambda: peers.openvino(path, feed), read=peers.first))
    # Dynamic quantization magnifies each difference in rounding, and ONNX Runtime's sums saturate without VNNI.
    expected = data.wide(peers.onnx_runtime(path, feed)()[0])
    return Contest(ours, rivals, expected, data.TOLERANCE["float32"] if is_float else 0.25)


def decode(case: Case) -> Contest:
    """Each call goes on to lengths that no call has had, so no trace of a length serves twice."""
    from tests.support.onnx_exports import decoder_feed
    from zenjit.onnx import InferenceSession

    path, (past, steps) = exported(case.variant), case.shape

    def generating(session: Any) -> Call:
        feed, lengths = decoder_feed(np.array([[7]]), past), itertools.count(past + 2)

        def call() -> np.ndarray:
            for _ in range(steps):
                logits, *pasts = session.run(None, feed)
                feed.update({f"past{i}": x for i, x in enumerate(pasts)}, mask=np.ones((1, next(lengths)), np.int64))
            return logits

        return call

    def onnx_runtime() -> Call:
        return generating(peers.onnx_session(path))

    expected = data.wide(onnx_runtime()())
    return Contest(
        lambda: generating(InferenceSession(path)), [Peer("ORT", onnx_runtime)], expected, data.TOLERANCE["float32"]
    )
