"""Sentence embeddings from all-MiniLM-L6-v2, a six-layer BERT, as one `zj.jit` function.

python notebooks/models/minilm.py "A first sentence." "Another one."
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import zenjit as zj

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # where sentence-transformers cuts this model's input
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon.",
    "A kitten dozed in the sun by the window.",
    "Interest rates rose for the third time this year.",
    "The central bank made borrowing dearer again.",
    "How do I multiply two matrices quickly on a CPU?",
    "Packing a weight into panels lets the inner loop read memory in order, which matters once the matrix no longer "
    "fits in the cache.",
    "Rain.",
    "Où est la gare, s'il vous plaît ?",
]


class MiniLM:
    """`weights` is "float32", "bfloat16", "int8" or "int4". The keywords go to every `zj.linear`."""

    def __init__(self, weights: str = "float32", *, precision: str | None = None, quantize_input: bool = False) -> None:
        self.config = json.loads(Path(hf_hub_download(MINILM, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()
        self.how: dict[str, Any] = {"precision": precision, "quantize_input": quantize_input}
        stored = zj.load(hf_hub_download(MINILM, "model.safetensors"))

        def pair(*names: str) -> list[np.ndarray]:
            return [np.concatenate([stored[f"{name}.{part}"] for name in names]) for part in ("weight", "bias")]

        def dense(*names: str) -> tuple[zj.PackedWeight, np.ndarray]:
            weight, bias = pair(*names)
            narrow = zj.quantize(weight, weights, block_size=32) if "int" in weights else zj.cast(weight, weights)
            return zj.prepack(narrow), bias

        self.words, positions, kinds = (
            stored[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self.positions, self.first_norm = positions + kinds[0], pair("embeddings.LayerNorm")
        self.layers = [
            (
                dense(*(f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))),
                dense(f"{layer}.attention.output.dense"),
                pair(f"{layer}.attention.output.LayerNorm"),
                dense(f"{layer}.intermediate.dense"),
                dense(f"{layer}.output.dense"),
                pair(f"{layer}.output.LayerNorm"),
            )
            for layer in (f"encoder.layer.{n}" for n in range(self.config["num_hidden_layers"]))
        ]

    @zj.jit
    def __call__(self, ids: np.ndarray, is_token: np.ndarray) -> np.ndarray:
        """The last hidden states, [batch, length, 384], of token ids and their boolean mask, both [batch, length]."""
        heads, eps, how = self.config["num_attention_heads"], self.config["layer_norm_eps"], self.how
        x = zj.layer_norm(zj.embedding(self.words, ids) + self.positions[: ids.shape[1]], *self.first_norm, eps=eps)
        for project, merge, middle_norm, widen, narrow, last_norm in self.layers:
            q, k, v = zj.linear(x, *project, **how).reshape(*ids.shape, 3, heads, -1).transpose(2, 0, 3, 1, 4)
            mixed = zj.attention(q, k, v, mask=is_token[:, None, None], precision=how["precision"])
            x = x + zj.linear(mixed.swapaxes(1, 2).reshape(x.shape), *merge, **how)
            x = zj.layer_norm(x, *middle_norm, eps=eps)
            x = x + zj.linear(zj.linear(x, *widen, post_ops="gelu", **how), *narrow, **how)
            x = zj.layer_norm(x, *last_norm, eps=eps)
        return x

    def embed(self, sentences: Sequence[str]) -> np.ndarray:
        """A unit vector for each sentence: the direction of the mean of its tokens' states."""
        if isinstance(sentences, str) or not len(sentences):
            raise ValueError(f"sentences must be a list of one or more strings, got {sentences!r}")
        encoded = self.tokenizer.encode_batch(list(sentences))
        is_token = np.array([each.attention_mask for each in encoded], bool)
        states = self(np.array([each.ids for each in encoded]), is_token)
        sums = zj.matmul(is_token[:, None].astype(np.float32), states)[:, 0]
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True)


if __name__ == "__main__":
    import agreement

    parser = argparse.ArgumentParser(description="Embed sentences, and compare with transformers.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    vectors = MiniLM().embed(sentences)
    for sentence, cosines in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in cosines), sentence[:60])
    raise SystemExit(0 if agreement.minilm(sentences) else 1)
