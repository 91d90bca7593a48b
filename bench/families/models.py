"""Whole models from notebooks/models: MiniLM against its float32 peers, and the decoders against llama.cpp.

MiniLM's shape is sentences x tokens. A decoder's is the prompt's tokens, and for decoding x the tokens after it.
"""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import data, llama_cpp_peer, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.latency import FreshProcess

MINILM = Bar("model-minilm", 1.2)
FAST_ENCODER = Bar("fast-encoder", 1.5)  # precision="fast", against the peers' float32
PREFILL = {"int4": Bar("model-prefill", 2.7, floor=2.7), "bfloat16": Bar("model-prefill", 1.5)}
PREFILL_OF_EXPERTS = Bar("model-prefill-moe", 3.5)  # Granite in int4
DECODE = {"int4": Bar("model-decode", 2.0, floor=2.0), "bfloat16": Bar("model-decode", 1.2)}
FIRST_TOKEN = Bar("start-model", 5.0, "seconds")  # from the checkpoint, with an empty kernel cache

PROMPT, STEPS = 256, 64
TEXT = Path(__file__).parents[2] / "notebooks" / "models" / "ferry.txt"


def cases(full: bool) -> Iterator[Case]:
    yield Case((MINILM,), "float32", (8, 128), minilm)
    for shape in (1, 32), (8, 128):
        yield Case((FAST_ENCODER,), "float32", shape, minilm, "minilm")
    yield Case((FIRST_TOKEN,), "int4", (32,), first_token, "smollm2")
    for model, weights in itertools.product(("smollm2", "granite"), DECODE):
        own = [PREFILL_OF_EXPERTS] * ((model, weights) == ("granite", "int4"))
        yield Case((PREFILL[weights], *own), weights, (PROMPT,), decoder, model)
        yield Case((DECODE[weights],), weights, (PROMPT, STEPS), decoder, model)


def require(packages: list[str], repository: str, *files: str) -> list[str]:
    """The files' paths, downloaded if need be. Skips the case if they or a package are not to be had."""
    import pytest

    if missing := [name for name in ("huggingface_hub", "tokenizers", *packages) if not importlib.util.find_spec(name)]:
        pytest.skip(f"{repository} needs {', '.join(missing)}")
    from huggingface_hub import hf_hub_download

    try:
        return [hf_hub_download(repository, file) for file in files]
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {' '.join(str(error).split())[:160]}")


def minilm(case: Case) -> Contest:
    (graph,) = require(["torch", "transformers", "onnxruntime"], "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    from notebooks.models import minilm as module

    require([], module.MINILM, "config.json", "tokenizer.json", "model.safetensors")
    precision = "fast" if FAST_ENCODER in case.bars else None
    model = module.MiniLM(precision=precision)
    ids = np.resize(model.tokenizer.encode(TEXT.read_text()).ids, case.shape)
    mask = np.ones_like(ids)

    def pytorch(dtype: str = "float32") -> Call:
        from transformers import AutoModel

        torch = peers.torch()
        network = AutoModel.from_pretrained(module.MINILM, dtype=getattr(torch, dtype), add_pooling_layer=False)
        return lambda: network(torch.from_numpy(ids), torch.from_numpy(mask)).last_hidden_state

    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    runners = {"ORT": peers.onnx_runtime, "OpenVINO": peers.openvino}
    on_onnx = [Peer(name, partial(runner, graph, feed), read=peers.first) for name, runner in runners.items()]
    hidden, inner, layers = (model.config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    return Contest(
        lambda: lambda: model(ids, mask.astype(bool)),
        [*on_onnx, Peer("PyTorch", pytorch)],
        pytorch("float64")().numpy(),
        data.FAST_MODEL_TOLERANCE if precision else data.TOLERANCE["float32"],
        flops=2 * ids.size * layers * hidden * (4 * hidden + 2 * inner + 2 * ids.shape[1]),
    )


def decoder(case: Case) -> Contest:
    """Both sides read the same text, so that they take the same experts, and find each step's likeliest token."""
    require(["llama_cpp", "gguf"], case.variant)
    from notebooks.models import decoder as module

    words, *_ = require([], module.MODELS[case.variant], "tokenizer.json", "config.json", "model.safetensors")
    file = None if case.dtype in module.WEIGHTS else llama_cpp_peer.quantized_file(case.variant, case.dtype)
    source = (file,) if file else (case.variant, case.dtype)
    how: Any = {} if case.dtype == "bfloat16" else {"quantize_input": True, "precision": "fast"}
    model = module.Decoder(*source, **how)
    ids = module.Tokenizer.from_file(words).encode(TEXT.read_text()).ids[: sum(case.shape)]
    decoding, kind = len(case.shape) > 1, llama_cpp_peer.KINDS.get(case.dtype, case.dtype)
    contexts = ExitStack()

    def job(forward: Callable[[list[int], int], np.ndarray]) -> np.ndarray:
        for position in range(PROMPT, len(ids)):
            logits = forward(ids[position : position + 1], position)
            logits.argmax()
        return logits if decoding else forward(ids, 0)

    def ours() -> Call:
        prompt = model.new_cache(PROMPT)
        model(ids[:PROMPT], prompt)

        def call() -> np.ndarray:
            cache = model.new_cache(len(ids))
            if decoding:
                cache[..., :PROMPT, :] = prompt
            return job(lambda tokens, start: model(tokens, cache, start))

        return call

    def llama(flash_attention: bool) -> Call:
        path = file or llama_cpp_peer.gguf_file(model, case.dtype)
        context = contexts.enter_context(closing(llama_cpp_peer.Context(path, flash_attention)))
        if decoding:
            context(ids[:PROMPT], 0)
        return lambda: job(context)

    plain: Any = copy(model)  # the same weights with float32 activations; the peer's result checks it in turn
    plain.how, plain.cache_type = {"precision": "f32"}, "float32"
    return Contest(
        ours,
        [Peer("llama.cpp", partial(llama, flash), "flash attention" * flash, dtype=kind) for flash in (False, True)],
        data.wide(plain(ids, plain.new_cache(len(ids)))),
        6e-2,  # 8-bit activations, through some thirty layers
        nbytes=STEPS * bytes_per_token(model) if decoding else 0,
        close=contexts.close,
    )


def first_logits(name: str, weights: str, tokens: int, quantize_input: bool) -> np.ndarray:
    from notebooks.models.decoder import Decoder

    model = Decoder(name, weights, quantize_input=quantize_input)
    return model(model.tokenizer.encode(TEXT.read_text()).ids[:tokens], model.new_cache(tokens))


def first_token(case: Case) -> Contest:
    """A new process loads, quantizes and packs the weights, and reads the prompt."""
    require([], case.variant)
    from notebooks.models.decoder import MODELS

    require([], MODELS[case.variant], "config.json", "tokenizer.json", "model.safetensors")
    job = case.variant, case.dtype, case.shape[0]
    process = FreshProcess(f"{__name__}:first_logits", (*job, True), cached=False)
    expected = data.wide(first_logits(*job, False))
    return Contest(lambda: process.call, [], expected, 6e-2, before=process.spawn, close=process.close)


def bytes_per_token(model: Any) -> float:
    """Of the weights that decoding reads."""
    used = model.config.get("num_experts_per_tok", 1) / model.config.get("num_local_experts", 1)

    def size(*weights: Any) -> int:
        return sum(size(*weight) if isinstance(weight, list) else weight.nbytes for weight in weights)

    return size(model.output) + sum(size(x.qkv, x.merge) + used * size(x.gate_up, x.down) for x in model.layers)
