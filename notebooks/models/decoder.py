"""A decoder with a KV cache on zenjit's operators, for SmolLM2 (a Llama) and Granite (a mixture of experts).

python notebooks/models/decoder.py --model granite --weights int4 --quantize-input "Why is the sky blue?"
"""

import argparse
import json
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

    def new_cache(self, tokens: int) -> np.ndarray:
        """Room for this many tokens: [layers, keys and values, key heads, tokens, dim]."""
        return np.empty((len(self.layers), 2, self.key_heads, tokens, self.dim), self.cache_type)

    def __call__(self, ids: Sequence[int], cache: np.ndarray, start: int = 0, keep: int = 1) -> np.ndarray:
        """The logits after each of the last `keep` of `ids`, which follow the `start` tokens already in the cache."""
        config, how, count, end = self.config, self.how, len(ids), start + len(ids)
        if not 0 <= start < end <= cache.shape[-2]:
            raise ValueError(f"got {count} ids at position {start}; give one or more that fit {cache.shape[-2]} places")
        eps, scale, top_k = (config.get(k) for k in ("rms_norm_eps", "attention_multiplier", "num_experts_per_tok"))
        damp = zj.post.mul(config["residual_multiplier"]) if "residual_multiplier" in config else ()
        angles = np.outer(np.arange(start, end), self.frequencies)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        # All layers work in the same two arrays, and see their heads through these views.
        qkv = np.empty((count, (self.heads + 2 * self.key_heads) * self.dim), np.float32)
        mixed = np.empty((count, self.heads * self.dim), np.float32)
        heads, mixed_heads = (array.reshape(count, -1, self.dim).swapaxes(0, 1) for array in (qkv, mixed))
        q, qk, kv = heads[: self.heads], heads[: -self.key_heads], heads[self.heads :].reshape(2, -1, count, self.dim)

        # Each norm first adds the last block's output, `y`, to the residual stream.
        y = zj.embedding(self.words, ids, dtype="float32") * np.float32(config.get("embedding_multiplier", 1))
        stream = np.zeros_like(y)
        for layer, past in zip(self.layers, cache[..., :end, :], strict=True):
            x = zj.fused_add_rms_norm(y, stream, layer.attention_norm, eps=eps)
            zj.linear(x, layer.qkv, out=qkv, **how)
            zj.rope(qk, cos, sin, out=qk)
            zj.cast(kv, self.cache_type, out=past[:, :, start:])
            zj.attention(q, past[0], past[1], causal=True, scale=scale, precision=how["precision"], out=mixed_heads)
            y = zj.linear(mixed, layer.merge, post_ops=damp, **how)
            x = zj.fused_add_rms_norm(y, stream, layer.mlp_norm, eps=eps)
            if layer.router is None:
                y = zj.gated_mlp(x, layer.gate_up, layer.down, post_ops=damp, **how)
            else:
                experts, shares = zj.route(zj.linear(x, layer.router), top_k)
                y = zj.fused_moe(x, layer.gate_up, layer.down, experts, shares, post_ops=damp, **how)
        x = zj.fused_add_rms_norm(y[-keep:], stream[-keep:], self.last_norm, eps=eps)
        return zj.linear(x, self.words, post_ops=zj.post.mul(1 / config.get("logits_scaling", 1)), **how)

    def generate(self, prompt: Sequence[int], steps: int) -> Iterator[int]:
        """The likeliest next token, `steps` times over."""
        cache, start, ids = self.new_cache(len(prompt) + steps), 0, prompt
        for _ in range(steps):
            token = int(self(ids, cache, start).argmax())
            yield token
            start, ids = start + len(ids), [token]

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
    parser.add_argument("--precision", choices=["f32", "bf16", "f16"])
    parser.add_argument("--quantize-input", action="store_true", help="integer products, for int8 and int4 weights")
    parser.add_argument("--steps", type=int, default=128, help="the most tokens to generate")
    args = parser.parse_args()
    if args.quantize_input and "int" not in args.weights:
        parser.error("--quantize-input needs --weights int8 or int4")
    decoder = Decoder(args.model, args.weights, precision=args.precision, quantize_input=args.quantize_input)
    for piece in decoder.chat(args.question, args.steps):
        print(piece, end="", flush=True)
    print()
