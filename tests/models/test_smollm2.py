"""The example decoder on SmolLM2 itself. It downloads the model, so it runs only with ZENJIT_TEST_MODELS=1."""

import os

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(os.environ.get("ZENJIT_TEST_MODELS") != "1", reason="needs ZENJIT_TEST_MODELS=1")

STEPS = 200


def test_200_tokens_from_a_prompt_of_one_equal_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    from notebooks.models.decoder import MODELS, Decoder

    ours = Decoder("smollm2", "float32")
    prompt = ours.tokenizer.encode("Once").ids
    assert len(prompt) == 1
    theirs = AutoModelForCausalLM.from_pretrained(MODELS["smollm2"], dtype=torch.float32)
    theirs.generation_config.eos_token_id = None  # all the steps, past the end of the text too
    expected = theirs.generate(
        torch.tensor([prompt]), max_new_tokens=STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = expected.sequences[0].tolist()
    assert len(tokens) == 1 + STEPS
    assert list(ours.generate(prompt, STEPS)) == tokens[1:]

    cache = ours.new_cache(STEPS)
    logits = np.concatenate([ours([token], cache, at) for at, token in enumerate(tokens[:-1])])
    np.testing.assert_allclose(logits, torch.cat(expected.logits), rtol=0, atol=1e-3)
