"""notebooks/models/decoder.py on tiny random checkpoints, against transformers."""

import json

import numpy as np
import pytest

import zenjit as zj
from tests.support import normal

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers, decoder = pytest.importorskip("tokenizers"), pytest.importorskip("notebooks.models.decoder")

CONFIG = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
}
ATTENTION = {"q_proj": (64, 64), "k_proj": (32, 64), "v_proj": (32, 64), "o_proj": (64, 64)}
FAMILIES = {
    "smollm2": (
        {"model_type": "llama"},
        {"mlp.gate_proj": (32, 64), "mlp.up_proj": (32, 64), "mlp.down_proj": (64, 32)},
    ),
    "granite": (
        {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 6.0}
        | {"attention_multiplier": 0.1, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
        {
            "block_sparse_moe.input_linear": (4, 64, 64),
            "block_sparse_moe.output_linear": (4, 64, 32),
            "block_sparse_moe.router.layer": (4, 64),
        },
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decoding_give_the_logits_of_transformers(family, rng, tmp_path, monkeypatch):
    config, mlp = FAMILIES[family]
    layer = mlp | {f"self_attn.{name}": shape for name, shape in ATTENTION.items()}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes = {"embed_tokens": (50, 64), "norm": (64,)} | {f"layers.{n}.{k}": layer[k] for n in (0, 1) for k in layer}
    weights = {
        f"model.{name}.weight": normal(rng, shape, scale=0.2) + (len(shape) == 1) for name, shape in shapes.items()
    }
    pytest.importorskip("safetensors.numpy").save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(decoder, "hf_hub_download", lambda repository, name: str(tmp_path / name))

    ids = rng.integers(50, size=24).tolist()
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = zj.asarray(network(torch.tensor([ids])).logits[0])
    model = decoder.Decoder(family)
    cache = model.new_cache(24)
    logits = [model(ids[:20], cache, keep=20), *(model(ids[n : n + 1], cache, n) for n in range(20, 24))]
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=1e-5 * abs(expected).max())
    assert next(model.generate(ids, 1)) == expected[-1].argmax()
    with pytest.raises(ValueError, match="24 places"):
        model([1], cache, 24)

    prompts, alone = [ids[:3], ids[:9], ids[5:6]], []
    for prompt in prompts:
        alone.append(network.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False, eos_token_id=None))
    assert list(model.generate_batch(prompts, 4)) == torch.cat([each[:, -4:] for each in alone]).T.tolist()


def test_a_folder_chats_by_its_template_until_the_end_of_its_turn(tmp_path):
    config = transformers.LlamaConfig(**CONFIG, eos_token_id=0)
    network = transformers.LlamaForCausalLM(config)
    network.generation_config.eos_token_id = [0, 1]
    network.save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "over": 1, "user": 2, "hi": 3, "there": 4}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].role }} {{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    model, prompts = decoder.Decoder(tmp_path), []
    model.generate = lambda ids, steps: prompts.append(ids) or [3, 4, 1, 2]
    assert "".join(model.chat("hi")) == "hi there" and prompts == [[2, 3]]


def test_a_gguf_file_without_a_tokenizer_says_so(tmp_path):
    writer = pytest.importorskip("gguf").GGUFWriter(tmp_path / "bare.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ValueError, match=r"bare\.gguf holds no tokenizer"):
        decoder.checkpoints.transformers_tokenizer(tmp_path / "bare.gguf")
