"""llama.cpp as a peer: a GGUF file with the very weights that our decoder has, and a context that runs it."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

import zenjit as zj
from bench import peers

KINDS = {"int4": "Q4_0", "int8": "Q8_0", "bfloat16": "BF16"}
TOKENS = 512  # of a context, and of a batch


def _tensors(decoder: Any) -> Iterator[tuple[str, Any]]:
    """The decoder's weights under llama.cpp's names, which keep fused matrices apart."""
    heads, key_heads, dim = decoder.heads, decoder.key_heads, decoder.dim
    # llama.cpp rotates neighbours, where the checkpoints pair each element with one half a head away.
    paired = np.arange((heads + key_heads) * dim).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()
    yield "token_embd", _rows(decoder.words)
    yield "output_norm", decoder.last_norm.astype(np.float32)
    for n, layer in enumerate(decoder.layers):
        qkv, (gate, up) = _rows(layer.qkv), np.split(_rows(layer.gate_up), 2, -2)
        stacked = "" if layer.router is None else "_exps"
        named = {
            "attn_norm": layer.attention_norm.astype(np.float32),
            "attn_q": qkv[paired[: heads * dim]],
            "attn_k": qkv[paired[heads * dim :]],
            "attn_v": qkv[len(paired) :],
            "attn_output": _rows(layer.merge),
            "ffn_norm": layer.mlp_norm.astype(np.float32),
            f"ffn_gate{stacked}": gate,
            f"ffn_up{stacked}": up,
            f"ffn_down{stacked}": _rows(layer.down),
        } | ({"ffn_gate_inp": layer.router.unpack().astype(np.float32)} if stacked else {})
        yield from ((f"blk.{n}.{name}", tensor) for name, tensor in named.items())


def _rows(packed: zj.PackedWeight) -> np.ndarray:
    """Each row as GGUF's bytes. A block is a float16 scale and 32 codes; Q4_0 has the first 16 in the low nibbles."""
    weight = packed.unpack()
    if isinstance(weight, np.ndarray):
        return weight.view(np.uint8)
    codes = weight.codes.view(np.uint8).reshape(*weight.scale.shape, 32)
    if weight.dtype.name == "int4":
        low, high = np.split((codes + 8) & 15, 2, -1)
        codes = low | high << 4
    blocks = np.concatenate([weight.scale[..., None].view(np.uint8), codes], -1)
    return blocks.reshape(*weight.shape[:-1], -1)


def _folder() -> Path:
    return platformdirs.user_cache_path("zenjit-bench", ensure_exists=True)


def gguf_file(decoder: Any, weights: str) -> Path:
    """Written on first use, into the user's cache folder."""
    import gguf

    layers, words = KINDS[weights], KINDS[decoder.words.dtype.name]
    path = _folder() / f"{decoder.model}-{layers}-{words}.gguf"
    if path.exists():
        return path
    config, unfinished = decoder.config, path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, config["model_type"], use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_rope_dimension_count(decoder.dim)
    for key, add in {
        "vocab_size": writer.add_vocab_size,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if key in config:
            add(config[key])
    for name, tensor in _tensors(decoder):
        kind = (
            gguf.GGMLQuantizationType[words if name == "token_embd" else layers] if tensor.dtype == np.uint8 else None
        )
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(tensor), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)


def quantized_file(name: str, kind: str) -> Path:
    """One of the decoder's models as `llama-quantize` makes it from BF16, for a `kind` such as "Q4_K_M"."""
    from notebooks.models.decoder import Decoder

    path = _folder() / f"{name}-{kind}.gguf"
    if path.exists():
        return path
    source, unfinished = gguf_file(Decoder(name, "bfloat16"), "bfloat16"), path.with_suffix(".part")
    api = _library()[0]
    options = api.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), peers.threads()
    if status := api.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(options)):
        raise RuntimeError(f"llama_model_quantize returned {status} for {kind}")
    return unfinished.replace(path)


@cache
def _library() -> tuple[Any, Any]:
    """With the callback that silences it, which must stay alive."""
    import llama_cpp

    silence = llama_cpp.llama_log_callback(lambda level, text, data: None)
    llama_cpp.llama_log_set(silence, None)
    llama_cpp.llama_backend_init()
    return llama_cpp, silence


class Context:
    """A model with its KV cache, through the C interface, which adds the least Python to a token."""

    def __init__(self, path: Path, flash_attention: bool) -> None:
        self.api = api = _library()[0]
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}; delete it to have it written again")
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = TOKENS
        options.n_threads = options.n_threads_batch = peers.threads()
        options.flash_attn_type = int(flash_attention)
        self.context = api.llama_init_from_model(self.model, options)
        self.words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def __call__(self, ids: Sequence[int], start: int) -> np.ndarray:
        """The logits after the last of `ids`, which replace the cache from `start` on."""
        api, tokens = self.api, (ctypes.c_int32 * len(ids))(*ids)
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, start, -1)
        if status := api.llama_decode(self.context, api.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), (1, self.words))

    def all_logits(self, ids: Sequence[int]) -> np.ndarray:
        """Those after each of `ids`, from an empty cache."""
        api, tokens = self.api, (ctypes.c_int32 * len(ids))(*ids)
        batch, wanted = api.llama_batch_get_one(tokens, len(ids)), (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        batch.logits = wanted
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, 0, -1)
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (len(ids), self.words)).copy()

    def close(self) -> None:
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)
