"""Hugging Face's models, tiny and with random weights, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")
T = pytest.importorskip("transformers")
from tests.frontends.torch_tools import compiled, fresh_compiler, steps_of  # noqa: E402, F401
from zenjit._graph.compiled import Compiled  # noqa: E402
from zenjit.dispatch.runtime import code_cache  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}


def text(length=9, batch=2):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :2] = 0
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def distilbert():
    return T.DistilBertModel(T.DistilBertConfig(vocab_size=100, dim=64, n_layers=1, n_heads=4, hidden_dim=128)), text()


def llama():
    return T.LlamaForCausalLM(T.LlamaConfig(vocab_size=100, num_key_value_heads=2, **SIZES)), text()


def vit():
    return T.ViTModel(T.ViTConfig(image_size=32, patch_size=8, **SIZES)), images()


def resnet():
    return T.ResNetModel(T.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[2])), images()


def t5():
    config = T.T5Config(vocab_size=100, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    return T.T5Model(config), {**text(), "decoder_input_ids": torch.randint(3, 100, (2, 3))}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = T.WhisperConfig(
        vocab_size=100, d_model=64, num_mel_bins=16, max_source_positions=20, pad_token_id=0, **both
    )
    return T.WhisperModel(config), {"input_features": torch.randn(2, 16, 40), "decoder_input_ids": text(3)["input_ids"]}


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(make, "float32") for make in (distilbert, vit, resnet, t5, whisper)]
    + [(make, "bfloat16") for make in (vit, t5, whisper)],
)
def test_models(make, dtype):
    model, given = make()
    model.eval().to(getattr(torch, dtype))
    given = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in given.items()}
    fast, tolerance = compiled(model), 1e-5 if dtype == "float32" else 0.05
    torch.testing.assert_close(fast(**given)[0], model(**given)[0], atol=tolerance, rtol=tolerance, check_stride=True)
    assert "python" not in steps_of(fast, **given)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_traces_the_model_once_for_all_tokens(attention, monkeypatch):
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2}
    model, given = T.LlamaForCausalLM(T.LlamaConfig(vocab_size=100, attn_implementation=attention, **sizes)), text()

    def logits(count):
        how = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return torch.stack(model.generate(**given, max_new_tokens=count, min_new_tokens=count, **how).logits)

    want, traces, trace = logits(12), [], Compiled.__init__
    model.eval().forward = compiled(model.forward)
    first = logits(4)
    monkeypatch.setattr(Compiled, "__init__", lambda self, *more: traces.append(self) or trace(self, *more))
    got = logits(12)
    torch.testing.assert_close(got, want)
    assert torch.equal(got[:4], first)  # PyTorch now gives the second token to another graph
    assert not [node for each in traces for node in each.nodes if node.operator.name == "linear"]
    assert len(traces) <= (0 if attention == "sdpa" else 9)
    steps = steps_of(logits, 2)
    assert steps.count("gated_mlp") == steps.count("attention") == 4 and steps.count("python") == 2


@pytest.mark.parametrize("make", [distilbert, llama])
def test_new_sizes_need_no_new_kernel(make):
    model, loaded = make()[0].eval(), code_cache._addresses  # a kernel from the disk's cache counts too
    fast = compiled(model)
    fast(**text(20))  # above 16 queries, attention packs its keys
    first = set(loaded)
    for length, batch in ((17, 3), (64, 8), (33, 1)):
        given = text(length, batch)
        torch.testing.assert_close(fast(**given)[0], model(**given)[0])
    assert not [variant.name for variant, _ in loaded.keys() - first]


def test_whisper_generates():
    model, given = whisper()
    tokens = {"decoder_start_token_id": 1, "bos_token_id": 2, "eos_token_id": 2, "begin_suppress_tokens": None}
    model.config.update(tokens)
    model = T.WhisperForConditionalGeneration(model.config).eval()

    def logits():
        how = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 5, "min_new_tokens": 5}
        return model.generate(given["input_features"], **how).logits

    want = logits()
    model.forward = compiled(model.forward)
    model.model.encoder = compiled(model.model.encoder)
    torch.testing.assert_close(logits(), want)
    assert {"conv1d", "attention"} <= set(steps_of(logits))


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"precision": "bf16"}, 1e-4, 1e-2),
        ({"weights": "int8", "quantize_input": True}, 1e-3, 0.03),
        ({"weights": "int4", "block_size": 16}, 0.03, 0.2),
    ],
)
def test_options(options, low, high):
    model, ids = llama()[0].eval(), text()["input_ids"]
    got, want = compiled(model, options=options)(ids).logits, model(ids).logits
    assert low < (got - want).norm() / want.norm() < high
