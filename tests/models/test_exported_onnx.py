"""What PyTorch's default exporter writes, and Piper's voice, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from tests.support import onnx_exports
from zenjit.onnx import InferenceSession


def agree(path, feeds, tolerance=1e-5):
    ours, theirs = InferenceSession(path), onnxruntime.InferenceSession(path)
    for feed in feeds:
        for result, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * abs(expected).max(), strict=True)
    return ours


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize("name", ["distilbert", "vit", "whisper", "t5", "resnet50", "smollm2", "unet"])
def test_exported(name, tmp_path):
    onnx_exports.export(name, path := str(tmp_path / "model.onnx"), tiny=True)
    feeds = [onnx_exports.feed_for(name, batch, 32, tiny=True) for batch in (1, 3)]
    if name == "smollm2":
        feeds += [onnx_exports.decoder_feed(np.array([[past]]), past, tiny=True) for past in (5, 6, 1, 40)]
    agree(path, feeds)


def test_piper():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    feed = {"input": phonemes, "input_lengths": np.array([15]), "scales": np.array([0, 1, 0], np.float32)}
    session = agree(path, [feed], 1e-3)  # with the noise scaled to nothing
    feed["scales"] = np.array([0.667, 1, 0.8], np.float32)
    first, second = (session.run(None, feed)[0].ravel() for _ in range(2))
    assert 0.01 < first.std() < 0.5 and (first[:1000] != second[:1000]).any()
