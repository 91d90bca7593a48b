"""notebooks/models/decoder.py on tiny folders and GGUF files, against transformers."""

import json

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_formats import packed
from tests.support.gguf_files import random_blocks, write_gguf

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
Decoder = pytest.importorskip("notebooks.models.decoder").Decoder

SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
IDS = [5, 1, 47, 3, 3, 20, 9, 11, 30, 2, 8, 40]


def network(family="llama", **changes):
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | changes))
    for name, parameter in made.requires_grad_(False).named_parameters():
        parameter.normal_("norm" in name, 0.2)
    return made.eval()


def assert_agrees(path, reference, tolerance=1e-5, **how):
    model, expected = Decoder(path, **how), reference(torch.tensor([IDS])).logits[0].numpy()
    model.cache_type = "float32"
    actual = model(IDS, model.new_cache(len(IDS)), keep=len(IDS))
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rope_parameters": LLAMA3}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_sharded_folders(tmp_path, family, changes):
    reference = network(family, **changes)
    reference.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_agrees(tmp_path, reference)


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_quantized_folders(rng, tmp_path, method):
    reference, tensors = network(), {}
    for name, weight in reference.state_dict().items():
        if "proj" not in name:
            tensors[name] = weight.numpy()
            continue
        n, k = weight.shape
        index = np.arange(k) // 16 if method == "awq" else rng.permutation(k) // 16
        codes, zeros = rng.integers(16, size=(n, k)), rng.integers(6, 10, (k // 16, n))
        scales = rng.uniform(0.02, 0.05, zeros.shape).astype("f2")
        weight.copy_(torch.tensor((codes - zeros[index].T) * scales[index].T))
        parts = {"qweight": packed(codes).T, "qzeros": packed(zeros - 1), "g_idx": index}
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": packed(codes.T, order=order), "qzeros": packed(zeros, order=order)}
        tensors |= {name.replace("weight", part): array for part, array in (parts | {"scales": scales}).items()}
    reference.config.save_pretrained(tmp_path)
    configure(tmp_path, quantization_config={"quant_method": method, "bits": 4, "group_size": 16})
    zj.save(tmp_path / "model.safetensors", tensors)
    assert_agrees(tmp_path, reference)
    assert_agrees(tmp_path, reference, 5e-2, quantize_input=True)  # the output's matrix is still float


def as_gguf(rng, path, reference, metadata=()):
    """Gives the network random matrices of mixed kinds, and writes them as llama.cpp's converter would."""
    names = pytest.importorskip("gguf").get_tensor_name_map(pytest.importorskip("gguf").MODEL_ARCH.LLAMA, 1)
    family, tensors = reference.config.model_type, {}
    for name, weight in reference.state_dict().items():
        theirs, kind = names.get_name(name, (".weight", ".bias")), "Q8_0" if "v_p" in name or "up_p" in name else "Q5_0"
        if weight.ndim == 1:
            tensors[theirs] = weight.numpy()
            continue
        data, values = random_blocks(rng, kind, weight.shape, 0.02 if kind == "Q5_0" else 0.003)
        weight.copy_(torch.tensor(values))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 8, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)
        tensors[theirs] = data, kind
    own = {"block_count": 1, "embedding_length": 64, "attention.head_count": 4, "attention.head_count_kv": 2}
    own |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 100.0, **dict(metadata)}
    stretch = 100.0 ** -(np.arange(8) / 8) / reference.model.rotary_emb.inv_freq.numpy()
    tensors["rope_freqs.weight"] = stretch.astype("f4")
    return write_gguf(path, tensors, family, {f"{family}.{key}": value for key, value in own.items()})


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_gguf_files(rng, tmp_path, family):
    reference = network(family, rope_parameters=dict(LLAMA3))
    assert_agrees(as_gguf(rng, tmp_path / "m.gguf", reference), reference)


def test_what_it_cannot_run_is_named(rng, tmp_path):
    reference = network()
    for changes, name in [
        ({"model_type": "gemma"}, "gemma"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_hidden_layers": 0}, "blk.0"),
    ]:
        reference.save_pretrained(tmp_path)
        configure(tmp_path, **changes)
        with pytest.raises(ValueError, match=name):
            Decoder(tmp_path)
    with pytest.raises(ValueError, match="yarn"):
        Decoder(as_gguf(rng, tmp_path / "m.gguf", reference, {"rope.scaling.type": "yarn"}))
    with pytest.raises(ValueError, match="mamba"):
        Decoder(write_gguf(tmp_path / "m.gguf", {}, "mamba"))
