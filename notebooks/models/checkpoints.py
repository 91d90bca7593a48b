"""Llama-shaped models as people have them: a GGUF file, or a Hugging Face folder that may be sharded, GPTQ or AWQ.

Each reader gives a configuration with Hugging Face's keys, and the tensors under GGUF's names, which are shorter.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

import zenjit as zj

Checkpoint = tuple[dict[str, Any], dict[str, Any]]

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoe")
KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
}
NAMES = {
    r"^model\.": "",
    r"^layers": "blk",
    r"^embed_tokens": "token_embd",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk]_norm)": r"attn_\1",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"block_sparse_moe\.input_linear": "ffn_gate_up_exps",
    r"block_sparse_moe\.output_linear": "ffn_down_exps",
    r"block_sparse_moe\.router\.layer": "ffn_gate_inp",
}


def require(what: str, found: Any, *known: Any) -> Any:
    if found not in known:
        raise ValueError(f"this decoder cannot run a model whose {what} is {found!r}; it runs {list(known)}")
    return found


def from_gguf(path: Path) -> Checkpoint:
    metadata = zj.formats.gguf_metadata(path)
    family = require("architecture", metadata.get("general.architecture"), *FAMILIES)
    require("split.count", metadata.get("split.count", 0), 0, 1)
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    config = {ours: own[key] for key, ours in KEYS.items() if own.get(key)} | {"model_type": family}
    config["rope_scaling"] = {"type": own.get("rope.scaling.type"), "factor": own.get("rope.scaling.factor") or 1}
    config["eos_token_id"] = [own.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot")]
    # The converter permutes the rows of q and k, but for Qwen, so that rope's pairs are neighbours.
    config["interleaved"] = not family.startswith("qwen")
    return config, zj.load(path)


def _quantized_layer(how: dict[str, Any], parts: list[Any]) -> zj.QuantizedArray:
    if require("quant_method", how.get("quant_method", "gptq"), "gptq", "awq") == "awq":
        require("AWQ version", str(how.get("version", "gemm")).lower(), "gemm")
        require("AWQ bits", how.get("bits", 4), 4)
        return zj.formats.from_awq(*parts[:3])
    version = 1 + (require("checkpoint_format", how.get("checkpoint_format", "gptq"), "gptq", "gptq_v2") == "gptq_v2")
    bits = require("GPTQ bits", how.get("bits", 4), 4, 8)
    return zj.formats.from_gptq(*parts, group_size=how.get("group_size"), version=version, bits=bits)


def from_folder(folder: Path) -> Checkpoint:
    def read(name: str) -> dict[str, Any]:
        return json.loads((folder / name).read_bytes()) if name == "config.json" or (folder / name).exists() else {}

    config = read("config.json")
    require("model_type", config.get("model_type"), *FAMILIES)
    require("hidden_act", config.get("hidden_act", "silu"), "silu")
    require("use_sliding_window", config.get("use_sliding_window", False), False)
    if config["model_type"] != "mistral":  # the others may name a window, but do not use it
        config.pop("sliding_window", None)
    # A chat model may list the token that ends its turn only here.
    config["eos_token_id"] = read("generation_config.json").get("eos_token_id") or config.get("eos_token_id")
    how = config.get("quantization_config") or read("quantize_config.json")
    require("quant_method", how.get("quant_method", "gptq"), "gptq", "awq")
    shards = set(read("model.safetensors.index.json").get("weight_map", {}).values()) or {"model.safetensors"}
    tensors = {}
    for shard in sorted(shards):
        for name, tensor in zj.load(folder / shard).items():
            for theirs, ours in NAMES.items():
                name = re.sub(theirs, ours, name)
            if "rotary_emb" not in name:  # old checkpoints hold rope's frequencies
                tensors[name] = tensor
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = [tensors.pop(f"{layer}.{part}", None) for part in ("qweight", "qzeros", "scales", "g_idx")]
        tensors[f"{layer}.weight"] = _quantized_layer(how, parts)
    if config.get("tie_word_embeddings"):
        tensors.pop("output.weight", None)
    return config, tensors


def stacked_rows(matrices: list[Any]) -> Any:
    """One matrix under another, or of stacks, each expert's. A ValueError says that their forms differ."""
    if len(matrices) == 1:
        return matrices[0]
    if len({(type(matrix), matrix.dtype) for matrix in matrices}) > 1:
        raise ValueError("the matrices differ in type")
    if matrices[0].ndim == 2:
        return np.concatenate(matrices)
    return np.stack([np.concatenate(parts) for parts in zip(*matrices, strict=True)])


def transformers_tokenizer(path: Path) -> Any:
    """Only text needs transformers, which knows each family's way to split it and its chat template."""
    from transformers import AutoTokenizer

    if path.is_dir():
        return AutoTokenizer.from_pretrained(path)
    if zj.formats.gguf_metadata(path).get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        raise ValueError(f"{path} holds no tokenizer, so it cannot chat; `generate` takes token ids")
    return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)


def prompt(tokenizer: Any, question: str) -> str:
    if not tokenizer.chat_template:
        return (tokenizer.bos_token or "") + question
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def rope_frequencies(config: dict[str, Any], dim: int) -> np.ndarray:
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1) * rope.get("rotary_dim", dim) / dim, 1)
    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, dim, 2) / dim)
    kind = require("rope scaling", rope.get("rope_type", rope.get("type")), None, "none", "default", "linear", "llama3")
    if kind == "llama3":  # slow waves are stretched, fast ones are kept, and those between are blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies / (rope["factor"] if kind == "linear" else 1)
