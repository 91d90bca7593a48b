"""Compare zenjit with transformers on a mixture-of-experts layer of Granite 3.1 1B-A400M, routing included.

    python notebooks/models/granite_layer.py [--layer N]

It needs torch and transformers, and downloads the 2.7 GB checkpoint on first use. The layer's input is what the model
itself computes for a short text. The exit status is 1 if the float32 results disagree.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zenjit as zj

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A mixture-of-experts layer sends each token to a few of its many small networks. A router scores them all, the "
    "best eight run, and their outputs are added up by weight. So a model can hold 1.3 billion parameters and read "
    "fewer than a third of them for each word it writes: def route(x): return top_k(x @ w.T, 8)"
)
FLOAT32_BOUND = 1e-5  # of the relative error: both sides round sums of about a thousand terms


def transformers_layer(index: int) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    """The layer in float32, with its input and output for the text."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=index + 1)
    layer, seen = model.model.layers[index].block_sparse_moe, []
    layer.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0][0], output[0]]))
    model.model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"), use_cache=False)
    return layer, *seen


@zj.jit
def mixture(x: Any, router: Any, gate_up: Any, down: Any, top_k: int, quantize_input: bool = False) -> Any:
    """The layer's output, and each token's experts and their weights."""
    ids, weights = zj.route(zj.linear(x, router), top_k)
    return zj.fused_moe(x, gate_up, down, ids, weights, quantize_input=quantize_input), ids, weights


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layer", type=int, default=3, choices=range(24), metavar="N")
    layer, x, expected = transformers_layer(parser.parse_args().layer)
    _, their_weights, their_ids = layer.router(x)
    expected = expected.numpy()

    stacks = [zj.asarray(w) for w in (layer.experts.gate_up_proj, layer.experts.down_proj)]
    _, ids, weights = mixture(x, layer.router.weight, *stacks, layer.router.top_k)
    same = (ids == their_ids.numpy()).all(axis=1)
    print(f"routing: the same experts in the same order for {same.sum()} of {same.size} tokens")
    print(f"routing weights: largest difference {abs(weights - their_weights.numpy()).max():.1e}")

    variants = {
        "float32": (np.asarray, False),
        "bfloat16, as in the checkpoint": (lambda w: zj.prepack(zj.cast(w, "bfloat16")), False),
        "W8A8, per row": (lambda w: zj.quantize(w, "int8", block_size=-1), True),
        "int4, groups of 32": (lambda w: zj.quantize(w, "int4", block_size=32), False),
        "W4A8, groups of 32": (lambda w: zj.quantize(w, "int4", block_size=32), True),
    }
    errors = {}
    for name, (convert, quantize_input) in variants.items():
        y, *_ = mixture(x, layer.router.weight, *map(convert, stacks), layer.router.top_k, quantize_input)
        errors[name] = error = np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{name:32} relative error of a token: median {np.median(error):.1e}, largest {error.max():.1e}")
    return 0 if same.all() and errors["float32"].max() < FLOAT32_BOUND else 1


if __name__ == "__main__":
    sys.exit(main())
