"""MiniLM's published ONNX file, against ONNX Runtime."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from zenjit.onnx import InferenceSession

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXT = "The ferry leaves at dawn, and the harbour is quiet until it returns with the evening's mail. " * 8


def test_one_session_matches_onnx_runtime_as_the_length_grows():
    path = hf_hub_download(MODEL, "onnx/model.onnx")
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(TEXT).ids
    ours, theirs = InferenceSession(path), onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for length in (1, 2, 5, 128):  # from one key up, so that a plan kept from a shorter call would show
        ids = np.array([tokens[:length]], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (result,), (expected,) = ours.run(None, feed), theirs.run(None, feed)
        assert result.shape == (1, length, 384)
        print(f"length {length}: largest difference {abs(result - expected).max():.1e}")
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5, equal_nan=False)
