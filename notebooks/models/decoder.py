"""A decoder with a KV cache as one `zj.jit` function, for SmolLM2 (a Llama) and Granite (a mixture of experts).

python notebooks/models/decoder.py --model granite --weights int4 --quantize-input "Why is the sky blue?"
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import zenjit as zj

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
CHAT = {
    "smollm2": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "granite": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
}
WEIGHTS = ("float32", "bfloat16", "int8", "int4")
GROUP = 32  # quantized weights that share a scale
PAGE = 256  # a cache holds a multiple of this many tokens, since each size of cache is traced anew


class Layer(NamedTuple):
    attention_norm: np.ndarray
    qkv: zj.PackedWeight
    merge: zj.PackedWeight
    mlp_norm: np.ndarray
    gate_up: zj.PackedWeight
    down: zj.PackedWeight
    router: zj.PackedWeight | None


class Decoder:
    """`model` is a key of MODELS and `weights` one of WEIGHTS. The keywords go to the products.

    Activations are float32. With bfloat16 weights, `precision` is by default "bf16". With int4 weights, the table of
    words is int8.
    """

    def __init__(
        self, model: str, weights: str = "float32", *, precision: str | None = None, quantize_input: bool = False
    ) -> None:
        if model not in MODELS or weights not in WEIGHTS:
            raise ValueError(f"model must be in {list(MODELS)} and weights in {WEIGHTS}, got {model!r} and {weights!r}")
        self.model = model
        self.config = config = json.loads(Path(hf_hub_download(MODELS[model], "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[model], "tokenizer.json"))
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim = config["hidden_size"] // self.heads
        precision = precision or ("bf16" if weights == "bfloat16" else None)
        self.how: dict[str, Any] = {"precision": precision, "quantize_input": quantize_input}
        self.cache_type = "float16" if "int" in weights else weights
        stored = zj.load(hf_hub_download(MODELS[model], "model.safetensors"))

        def tensor(*names: str) -> np.ndarray:
            parts = [stored[f"model.{name}.weight"] for name in names]
            return np.concatenate(parts) if len(parts) > 1 else parts[0]

        def packed(*names: str, dtype: str = weights) -> zj.PackedWeight:
            if "int" in dtype:
                return zj.prepack(zj.quantize(tensor(*names), dtype, block_size=GROUP, scale_dtype="float16"))
            return zj.prepack(zj.cast(tensor(*names), dtype))

        def layer(at: str) -> Layer:
            if "num_local_experts" in config:
                moe = f"{at}.block_sparse_moe"
                gate_up, down = packed(f"{moe}.input_linear"), packed(f"{moe}.output_linear")
                router = zj.prepack(tensor(f"{moe}.router.layer"))  # never quantized: a near tie decides the expert
            else:
                gate_up, down = packed(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"), packed(f"{at}.mlp.down_proj")
                router = None
            qkv, merge = packed(*(f"{at}.self_attn.{x}_proj" for x in "qkv")), packed(f"{at}.self_attn.o_proj")
            first, second = tensor(f"{at}.input_layernorm"), tensor(f"{at}.post_attention_layernorm")
            return Layer(first, qkv, merge, second, gate_up, down, router)

        # The words are the output weight too, and no other matrix loses as much in four bits.
        self.words = packed("embed_tokens", dtype="int8" if weights == "int4" else weights)
        self.last_norm = tensor("norm")
        self.layers = [layer(f"layers.{n}") for n in range(config["num_hidden_layers"])]
        self.frequencies = config["rope_theta"] ** -(np.arange(0, self.dim, 2) / self.dim)

    def new_cache(self, tokens: int, batch: int = 1) -> np.ndarray:
        """Room for this many tokens of each sequence: [layers, keys and values, batch, key heads, tokens, dim]."""
        return np.empty((len(self.layers), 2, batch, self.key_heads, tokens, self.dim), self.cache_type)

    @zj.jit
    def forward(self, ids: np.ndarray, cache: np.ndarray, lengths: np.ndarray, keep: int = 1) -> np.ndarray:
        """The logits after each of the last `keep` of `ids` [batch, count], which end sequences of these `lengths`.

        The cache holds the earlier tokens. A prompt shorter than `count` is padded at the front. Its pads have negative
        positions, so they land at the far end of the cache, where no query looks.
        """
        config, how, (batch, count) = self.config, self.how, ids.shape
        eps, scale, top_k = (config.get(k) for k in ("rms_norm_eps", "attention_multiplier", "num_experts_per_tok"))
        rows, positions = np.arange(batch)[:, None], lengths[:, None] + np.arange(-count, 0)
        angles = positions[..., None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def attend(x: np.ndarray, layer: Layer, past: np.ndarray) -> np.ndarray:
            heads = zj.linear(x, layer.qkv, **how).reshape(batch, count, -1, self.dim)
            qk = heads[:, :, : -self.key_heads]
            zj.rope(qk, cos, sin, out=qk)
            past[:, rows, :, positions] = heads[:, :, self.heads :].reshape(batch, count, 2, -1, self.dim)
            q = heads[:, :, : self.heads].swapaxes(1, 2)
            mixed = zj.attention(q, *past, causal=True, key_lengths=lengths, scale=scale, precision=how["precision"])
            return zj.linear(mixed.swapaxes(1, 2).reshape(batch, count, -1), layer.merge, **how)

        def think(x: np.ndarray, layer: Layer) -> np.ndarray:
            if layer.router is None:
                return zj.gated_mlp(x, layer.gate_up, layer.down, **how)
            return zj.fused_moe(x, layer.gate_up, layer.down, *zj.route(zj.linear(x, layer.router), top_k), **how)

        damp = config.get("residual_multiplier", 1)
        x = zj.embedding(self.words, ids, dtype="float32") * config.get("embedding_multiplier", 1)
        for layer, past in zip(self.layers, cache, strict=True):
            x = x + damp * attend(zj.rms_norm(x, layer.attention_norm, eps=eps), layer, past)
            x = x + damp * think(zj.rms_norm(x, layer.mlp_norm, eps=eps), layer)
        x = zj.rms_norm(x[:, -keep:], self.last_norm, eps=eps)
        return zj.linear(x, self.words, **how) / config.get("logits_scaling", 1)

    def __call__(self, ids: Sequence[int], cache: np.ndarray, start: int = 0, keep: int = 1) -> np.ndarray:
        """`forward` for one sequence, whose `ids` follow the `start` tokens already in the cache."""
        count, room = len(ids), cache.shape[-2]
        if not 0 <= start < start + count <= room:
            raise ValueError(f"got {count} ids at position {start}; give one or more that fit {room} places")
        return self.forward(np.array([ids]), cache, np.array([start + count]), keep)[0]

    @zj.jit
    def step(self, ids: np.ndarray, cache: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next step's `ids` and `lengths`, with each sequence's likeliest token."""
        return self.forward(ids, cache, lengths).argmax(-1), lengths + 1

    def generate_batch(self, prompts: Sequence[Sequence[int]], steps: int) -> Iterator[list[int]]:
        """The likeliest next token of each prompt, `steps` times over. The prompts may differ in length."""
        lengths = np.array([len(prompt) for prompt in prompts])
        if not lengths.size or not lengths.all():
            raise ValueError(f"the prompts have lengths {lengths.tolist()}; give one or more, none of them empty")
        ids = np.array([np.pad(prompt, (lengths.max() - len(prompt), 0)) for prompt in prompts])
        cache = self.new_cache(math.ceil((lengths.max() + steps) / PAGE) * PAGE, len(prompts))
        for _ in range(steps):
            ids, lengths = self.step(ids, cache, lengths)
            yield ids.ravel().tolist()

    def generate(self, prompt: Sequence[int], steps: int) -> Iterator[int]:
        return (token for (token,) in self.generate_batch([prompt], steps))

    def chat(self, question: str, steps: int = 128) -> Iterator[str]:
        """The answer, piece by piece."""
        text = DecodeStream(skip_special_tokens=True)
        for token in self.generate(self.tokenizer.encode(CHAT[self.model].format(question)).ids, steps):
            if token == self.config["eos_token_id"]:
                return
            yield text.step(self.tokenizer, token) or ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question with a small language model.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--weights", choices=WEIGHTS, default="bfloat16")
    parser.add_argument("--precision", choices=["f32", "bf16", "f16", "int16", "fast"])
    parser.add_argument("--quantize-input", action="store_true", help="integer products, for int8 and int4 weights")
    parser.add_argument("--steps", type=int, default=128, help="the most tokens to generate")
    args = parser.parse_args()
    if args.quantize_input and "int" not in args.weights:
        parser.error("--quantize-input needs --weights int8 or int4")
    decoder = Decoder(args.model, args.weights, precision=args.precision, quantize_input=args.quantize_input)
    for piece in decoder.chat(args.question, args.steps):
        print(piece, end="", flush=True)
    print()
