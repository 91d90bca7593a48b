"""Hugging Face's models under `torch.compile`, against eager PyTorch, Inductor with freezing, and zentorch.

They have their real sizes and random weights. The shape is the batch, and for text x the tokens. SmolLM2's is the
prompt's tokens x the tokens that `generate` adds. Inductor and zentorch take minutes to compile each model.
"""

import copy
import os
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.latency import FreshProcess

WHOLE = Bar("torch-models", 1.2, floor=0.95)
FIRST_CALL = Bar("torch-first-call", 1.0, floor=1.0)  # in a new process, with every cache empty

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
# The class of each model and of its config, what differs from that one's defaults, and the shapes.
MODELS: dict[str, tuple[str, str, dict[str, Any], list[tuple[int, ...]]]] = {
    "minilm": ("BertModel", "BertConfig", MINILM, [(1, 16), (8, 128)]),
    "distilbert": ("DistilBertModel", "DistilBertConfig", {}, [(1, 16), (8, 128)]),
    "vit": ("ViTModel", "ViTConfig", {}, [(1,), (4,)]),
    "whisper": ("WhisperModel", "WhisperConfig", {}, [(1,), (2,)]),  # the encoder of Whisper-tiny
    "resnet50": ("ResNetModel", "ResNetConfig", {}, [(1,), (8,)]),
    "mobilenet": ("MobileNetV2Model", "MobileNetV2Config", {"initializer_range": 0.1}, [(1,), (8,)]),
    "smollm2": ("LlamaForCausalLM", "LlamaConfig", SMOLLM2, [(32, 16)]),
}


def cases(full: bool) -> Iterator[Case]:
    for name, (*_, shapes) in MODELS.items():
        for shape in shapes:
            yield Case((WHOLE,), "float32", shape, whole, name)
    yield Case((FIRST_CALL,), "float32", (1, 16), first_call, "minilm")


@cache
def network(name: str) -> Any:
    import transformers

    torch, (model, config, changes, _) = peers.torch(), MODELS[name]
    with torch.inference_mode(False):
        torch.manual_seed(0)
        made = getattr(transformers, model)(getattr(transformers, config)(**changes)).eval()
        made.to(memory_format=torch.channels_last)
    return made.encoder if name == "whisper" else made


def job(name: str, shape: tuple[int, ...], backend: str | None) -> Call:
    """Each contender has a module of its own over the same weights."""
    from torch._inductor import config

    torch, model = peers.torch(), copy.copy(network(name))
    if backend == "zentorch":
        import zentorch  # noqa: F401 - it registers the backend
    if backend:
        # Each case adds graphs for the same code, and past this limit PyTorch would run it eagerly.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        model.forward = torch.compile(model.forward, backend=backend, dynamic=None if name == "smollm2" else False)
    ids = torch.from_numpy(np.random.default_rng(0).integers(1000, 20000, shape))
    if name == "smollm2":
        how = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        how |= {"max_new_tokens": shape[1], "min_new_tokens": shape[1]}
        call = lambda: model.generate(ids[:, :1].T, **how).logits[-1]  # noqa: E731
    else:
        sizes = (80, 3000) if name == "whisper" else (3, 224, 224)
        x = ids if len(shape) > 1 else peers.tensor(data.normal((*shape, *sizes), seed=1))
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        given = {"attention_mask": torch.ones_like(ids)} if len(shape) > 1 else {}
        call = lambda: model(x, **given)[0]  # noqa: E731
    with config.patch(freezing=backend != "zenjit"):
        call()  # compiles every graph that it needs
    return call


def require() -> None:
    import pytest

    pytest.importorskip("transformers")


def whole(case: Case) -> Contest:
    require()
    on = partial(job, case.variant, case.shape)
    rivals = [
        Peer("PyTorch", partial(on, None)),
        Peer("Inductor", partial(on, "inductor"), "freezing"),
        Peer("ZenDNN", partial(on, "zentorch"), "zentorch"),
    ]
    return Contest(partial(on, "zenjit"), rivals, data.wide(on(None)().numpy()), 1e-4)


def first_result(name: str, shape: tuple[int, ...], backend: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        return job(name, shape, backend)().numpy()


def first_call(case: Case) -> Contest:
    """Both sides' times include starting Python, importing PyTorch and making the model."""
    require()

    def in_new_process(backend: str) -> np.ndarray:
        process = FreshProcess(f"{__name__}:first_result", (case.variant, case.shape, backend), cached=False)
        try:
            process.spawn()
            return process.call()
        finally:
            process.close()

    rival = Peer("Inductor", lambda: partial(in_new_process, "inductor"), "freezing")
    expected = data.wide(job(case.variant, case.shape, None)().numpy())
    return Contest(lambda: partial(in_new_process, "zenjit"), [rival], expected, 1e-4)
