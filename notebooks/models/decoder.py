"""A Llama-shaped decoder with a KV cache as one `zj.jit` function: SmolLM2, Granite, a GGUF file or a model's folder.

python notebooks/models/decoder.py --model granite --weights int4 --quantize-input "Why is the sky blue?"
python notebooks/models/decoder.py --model SmolLM2-Q4_K_M.gguf --quantize-input
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import zenjit as zj

if __package__:
    from . import checkpoints
else:
    import checkpoints

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
CHAT: dict[str | Path, str] = {
    "smollm2": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "granite": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
}
WEIGHTS = ("float32", "bfloat16", "int8", "int6", "int5", "int4")
GROUP = 32  # quantized weights that share a scale
PAGE = 256  # a cache holds a multiple of this many tokens, since each size of cache is traced anew


Weight = zj.PackedWeight | list[zj.PackedWeight]  # a list has matrices of different forms, which cannot be joined


class Layer(NamedTuple):
    attention_norm: np.ndarray
    qkv: Weight
    merge: zj.PackedWeight
    mlp_norm: np.ndarray
    gate_up: Weight
    down: zj.PackedWeight
    router: zj.PackedWeight | None
    biases: list[np.ndarray | None]  # of qkv, merge, gate_up and down
    head_norms: list[np.ndarray]  # of q and k, if any


class Decoder:
    """`model` is a key of MODELS, a GGUF file or a Hugging Face folder. The keywords go to the products.

    Float matrices become `weights`, one of WEIGHTS; by default float32 for MODELS, and else as they are stored.
    Activations are float32. With bfloat16 weights, `precision` is by default "bf16". With integer weights, the table of
    words is int8.
    """

    def __init__(
        self,
        model: str | Path,
        weights: str | None = None,
        *,
        precision: str | None = None,
        quantize_input: bool = False,
    ) -> None:
        self.model, self.path = model, Path(model)
        if not (model in MODELS or self.path.exists()) or weights not in (None, *WEIGHTS):
            raise ValueError(f"model must be a path or in {list(MODELS)}, and weights in {WEIGHTS}: {model}, {weights}")
        if model in MODELS:
            files = [hf_hub_download(MODELS[model], f) for f in ("config.json", "tokenizer.json", "model.safetensors")]
            self.path, weights = Path(files[0]).parent, weights or "float32"
        config, stored = (checkpoints.from_folder if self.path.is_dir() else checkpoints.from_gguf)(self.path)
        self.config, self.heads = config, config["num_attention_heads"]
        self.key_heads = config.get("num_key_value_heads") or self.heads
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = checkpoints.rope_frequencies(config, self.dim) / stored.pop("rope_freqs.weight", 1)
        precision = precision or ("bf16" if weights == "bfloat16" else None)
        self.how: dict[str, Any] = {"precision": precision, "quantize_input": quantize_input}
        quantized = "int" in (weights or "") or any(isinstance(w, zj.QuantizedArray) for w in stored.values())
        self.cache_type = "float16" if quantized else weights or "float32"

        def take(name: str) -> Any:
            tensor = stored[f"{name}.weight"]  # a KeyError names what is missing, or what `load` could not read
            del stored[f"{name}.weight"]
            return tensor

        def pack(matrix: Any, form: str | None = weights) -> zj.PackedWeight:
            if isinstance(matrix, zj.QuantizedArray) or not form:
                return zj.prepack(matrix)
            if "int" not in form:
                return zj.prepack(zj.cast(matrix, form))
            dtype, bits = "int4" if form == "int4" else "int8", int(form[3:])
            return zj.prepack(zj.quantize(matrix, dtype, bits=bits, block_size=GROUP, scale_dtype="float16"))

        def joined(*names: str) -> Weight:
            parts = list(map(take, names))
            try:
                matrix = checkpoints.stacked_rows(parts)
            except ValueError:  # a GGUF file may give each its own kind
                return list(map(pack, parts))
            return pack(matrix)

        def bias(*names: str) -> np.ndarray | None:
            parts = [stored.pop(f"{name}.bias") for name in names if f"{name}.bias" in stored]
            return np.concatenate(parts) if parts else None

        def layer(at: str) -> Layer:
            experts = "_exps" if f"{at}.ffn_gate_inp.weight" in stored else ""
            halves = ["gate_up"] if f"{at}.ffn_gate_up{experts}.weight" in stored else ["gate", "up"]
            qkv, gate_up = [f"{at}.attn_{x}" for x in "qkv"], [f"{at}.ffn_{x}{experts}" for x in halves]
            merge, down = f"{at}.attn_output", f"{at}.ffn_down{experts}"
            attention = take(f"{at}.attn_norm"), joined(*qkv), pack(take(merge))
            mlp = take(f"{at}.ffn_norm"), joined(*gate_up), pack(take(down))
            if experts and isinstance(mlp[1], list):
                raise ValueError(f"this decoder cannot run {at}, whose experts' gate and up differ in kind")
            router = pack(take(f"{at}.ffn_gate_inp"), None) if experts else None  # a near tie decides the expert
            norms = [take(f"{at}.attn_{x}_norm") for x in "qk" if config["model_type"] == "qwen3"]
            return Layer(*attention, *mlp, router, [bias(*qkv), bias(merge), bias(*gate_up), bias(down)], norms)

        # No other matrix loses as much in a few bits as the output's, which is often the table of words too.
        outer = "int8" if "int" in (weights or "") else weights
        self.words = pack(take("token_embd"), outer)
        self.output = pack(take("output"), outer) if "output.weight" in stored else self.words
        self.last_norm = take("output_norm")
        self.layers = [layer(f"blk.{n}") for n in range(config["num_hidden_layers"])]
        checkpoints.require("first unknown tensor", next(iter(stored), None), None)

    @cached_property
    def _chat_tokenizer(self) -> Any:
        return checkpoints.transformers_tokenizer(self.path)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.path.is_dir():
            return Tokenizer.from_file(str(self.path / "tokenizer.json"))
        return self._chat_tokenizer.backend_tokenizer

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

        def suited(*weights: zj.PackedWeight) -> dict[str, Any]:
            """A quantized checkpoint may leave some matrices as floats, which take no int8 input."""
            floats = any(w.dtype.name in ("float32", "float16", "bfloat16") for w in weights)
            return how | {"quantize_input": False} if floats else how

        def linear(x: np.ndarray, weight: Weight, bias: np.ndarray | None = None) -> np.ndarray:
            if not isinstance(weight, list):
                return zj.linear(x, weight, bias, **suited(weight))
            parts = np.concatenate([linear(x, part) for part in weight], -1)
            return parts if bias is None else parts + bias.astype(np.float32)

        def attend(x: np.ndarray, layer: Layer, past: np.ndarray) -> np.ndarray:
            heads = linear(x, layer.qkv, layer.biases[0]).reshape(batch, count, -1, self.dim)
            qk = heads[:, :, : -self.key_heads]
            for own, gain in zip((qk[:, :, : self.heads], qk[:, :, self.heads :]), layer.head_norms, strict=False):
                zj.rms_norm(own, gain, eps=eps, out=own)
            zj.rope(qk, cos, sin, interleaved=config.get("interleaved", False), out=qk)
            past[:, rows, :, positions] = heads[:, :, self.heads :].reshape(batch, count, 2, -1, self.dim)
            q = heads[:, :, : self.heads].swapaxes(1, 2)
            sight = {"causal": True, "window": config.get("sliding_window"), "key_lengths": lengths}
            mixed = zj.attention(q, *past, **sight, scale=scale, precision=how["precision"])
            return linear(mixed.swapaxes(1, 2).reshape(batch, count, -1), layer.merge, layer.biases[1])

        def think(x: np.ndarray, layer: Layer) -> np.ndarray:
            if isinstance(layer.gate_up, list):
                gate, up = np.split(linear(x, layer.gate_up, layer.biases[2]), 2, -1)
                return linear(gate / (1 + np.exp(-gate)) * up, layer.down, layer.biases[3])
            more = suited(layer.gate_up, layer.down) | {"gate_up_bias": layer.biases[2], "down_bias": layer.biases[3]}
            if layer.router is None:
                return zj.gated_mlp(x, layer.gate_up, layer.down, **more)
            return zj.fused_moe(x, layer.gate_up, layer.down, *zj.route(zj.linear(x, layer.router), top_k), **more)

        damp = config.get("residual_multiplier", 1)
        x = zj.embedding(self.words, ids, dtype="float32") * config.get("embedding_multiplier", 1)
        for layer, past in zip(self.layers, cache, strict=True):
            x = x + damp * attend(zj.rms_norm(x, layer.attention_norm, eps=eps), layer, past)
            x = x + damp * think(zj.rms_norm(x, layer.mlp_norm, eps=eps), layer)
        x = zj.rms_norm(x[:, -keep:], self.last_norm, eps=eps)
        return linear(x, self.output) / config.get("logits_scaling", 1)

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
        template = CHAT.get(self.model)
        prompt = template.format(question) if template else checkpoints.prompt(self._chat_tokenizer, question)
        for token in self.generate(self.tokenizer.encode(prompt, add_special_tokens=False).ids, steps):
            if token in np.ravel(self.config.get("eos_token_id")):
                return
            yield text.step(self.tokenizer, token) or ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question with a small language model.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="smollm2", help=f"{', '.join(MODELS)}, a GGUF file or a folder")
    parser.add_argument("--weights", choices=WEIGHTS, help="by default bfloat16, or as the file or folder has them")
    parser.add_argument("--precision", choices=["f32", "bf16", "f16", "int16", "fast"])
    parser.add_argument("--quantize-input", action="store_true", help="integer products, for quantized weights")
    parser.add_argument("--steps", type=int, default=128, help="the most tokens to generate")
    args = parser.parse_args()
    weights = args.weights or ("bfloat16" if args.model in MODELS else None)
    if args.quantize_input and args.model in MODELS and "int" not in weights:
        parser.error("--quantize-input needs integer --weights")
    decoder = Decoder(args.model, weights, precision=args.precision, quantize_input=args.quantize_input)
    for piece in decoder.chat(args.question, args.steps):
        print(piece, end="", flush=True)
    print()
