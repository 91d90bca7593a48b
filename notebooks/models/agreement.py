"""How closely the models in this folder agree with transformers, and their narrower forms with float32.

python notebooks/models/agreement.py minilm smollm2 granite
python notebooks/models/agreement.py --precision int16 smollm2 granite resnet50
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import resnet
from decoder import CHAT, MODELS, Decoder
from minilm import MAX_TOKENS, MINILM, SENTENCES, MiniLM

import zenjit as zj

FORMS: dict[str, dict[str, Any]] = {
    "float32": {},
    'precision="bf16"': {"precision": "bf16"},
    'precision="f16"': {"precision": "f16"},
    'precision="int16"': {"precision": "int16"},
    "bfloat16": {"weights": "bfloat16"},
    "int8": {"weights": "int8"},
    "int8, quantize_input": {"weights": "int8", "quantize_input": True},
    "int4": {"weights": "int4"},
    "int4, quantize_input": {"weights": "int4", "quantize_input": True},
}
LEAST_COSINE = {"float32": 0.9999, 'precision="bf16"': 0.999}  # with transformers
STEPS = 32
SHORT_TEXT = 128  # tokens
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]
OPENINGS = ["The three largest cities of France are", "Once upon a time, in a village by the sea,"]
TEXT = Path(__file__).with_name("ferry.txt").read_text()  # written for this test, so no model has seen it


def minilm(sentences: Sequence[str] = SENTENCES) -> bool:
    """Print each form's lowest cosine over the sentences. Returns whether they reach LEAST_COSINE."""
    ours = {name: MiniLM(**form).embed(sentences) for name, form in FORMS.items()}
    theirs = _transformers_embeddings(sentences)
    print(f"\n{MINILM}\n{'lowest cosine with':<24}{'transformers':>14}{'float32':>14}")
    lowest = {name: [(v * other).sum(-1).min() for other in (theirs, ours["float32"])] for name, v in ours.items()}
    for name, cosines in lowest.items():
        print(f"{name:<24}{cosines[0]:14.6f}{cosines[1]:14.6f}")
    return all(lowest[name][0] > least for name, least in LEAST_COSINE.items())


def _transformers_embeddings(sentences: Sequence[str]) -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(list(sentences), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    with torch.inference_mode():
        states = AutoModel.from_pretrained(MINILM)(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1)).numpy()


class Reading(NamedTuple):
    continuations: list[list[int]]  # greedy, of each prompt
    log_p: np.ndarray  # the logarithm of each word's probability, after each token of the text
    perplexity: float
    private_mib: float = np.nan


def _read(logits: np.ndarray, ids: list[int]) -> tuple[np.ndarray, float]:
    log_p = zj.softmax(logits, log=True)
    return log_p, float(np.exp(-log_p[np.arange(len(ids) - 1), ids[1:]].mean(dtype=np.float64)))


def _divergence(theirs: np.ndarray, ours: np.ndarray) -> float:
    """Kullback-Leibler, in nats a token."""
    return float((np.exp(theirs) * (theirs - ours)).sum(-1, dtype=np.float64).mean())


def _prompts(model: str) -> list[str]:
    return [*map(CHAT[model].format, QUESTIONS), *OPENINGS]


def _private_mib() -> float:
    """Resident memory that no file backs, where Linux reports it."""
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+) kB", status.read_text() if status.exists() else "")
    return int(found[1]) / 1024 if found else np.nan


def _ours(model: str, form: dict[str, Any]) -> Reading:
    decoder = Decoder(model, **form)
    continuations = [list(decoder.generate(decoder.tokenizer.encode(p).ids, STEPS)) for p in _prompts(model)]
    memory, ids = _private_mib(), decoder.tokenizer.encode(TEXT).ids
    return Reading(continuations, *_read(decoder(ids, decoder.new_cache(len(ids)), keep=len(ids)), ids), memory)


def _theirs(model: str) -> Reading:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS[model])
    network = AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.float32)
    network.generation_config.eos_token_id = None  # all the steps, past the end of the answer too
    prompts, ids = [tokenizer(p, return_tensors="pt") for p in _prompts(model)], tokenizer(TEXT).input_ids
    with torch.inference_mode():
        whole = [network.generate(**prompt, max_new_tokens=STEPS, do_sample=False) for prompt in prompts]
        logits = network(torch.tensor([ids])).logits[0].numpy()
    return Reading([tokens[0, -STEPS:].tolist() for tokens in whole], *_read(logits, ids))


def _apart(job: Callable[..., Reading], *arguments: Any) -> Reading:
    """In a process of its own, so that one model is in memory at a time and its size can be read."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(job, *arguments).result()


def decoder(model: str) -> bool:
    """Print each form's agreement with transformers in float32. Returns whether float32's tokens are all equal."""
    theirs, equal = _apart(_theirs, model), {}
    print(f"\n{MODELS[model]}: {len(theirs.continuations)} prompts, and a text of {len(theirs.log_p)} tokens")
    print(f"{'':<24}{'equal steps':>14}{'same guess':>12}{'perplexity':>12}{'KL':>9}{'private MiB':>13}")
    print(f"{'transformers':<50}{theirs.perplexity:12.3f}")
    for name, form in FORMS.items():
        ours = _apart(_ours, model, form)
        equal[name] = np.equal(ours.continuations, theirs.continuations).cumprod(-1).sum(-1)
        steps, same = " ".join(f"{n:2}" for n in equal[name]), ours.log_p.argmax(-1) == theirs.log_p.argmax(-1)
        loss = f"{same.mean():12.1%}{ours.perplexity:12.3f}{_divergence(theirs.log_p, ours.log_p):9.4f}"
        print(f"{name:<24}{steps:>14}{loss}{ours.private_mib:13.0f}", flush=True)
    return bool((equal["float32"] == STEPS).all())


def _logits_of(model: str) -> Callable[[], np.ndarray]:
    """With float32 weights, under the options in force."""
    if model == "resnet50":
        return partial(resnet.ResNet50(resnet.download()), resnet.photographs())
    network = Decoder(model)
    ids = network.tokenizer.encode(TEXT).ids[:SHORT_TEXT]
    return lambda: network(ids, network.new_cache(len(ids)), keep=len(ids))


def under_precision(model: str, precision: str) -> None:
    """Print how far a precision moves the logits from zenjit's own float32 ones."""
    logits = _logits_of(model)
    exact = logits()
    with zj.options(precision=precision):
        ours = logits()
    same, error = (ours.argmax(-1) == exact.argmax(-1)).sum(), np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    divergence = _divergence(*(zj.softmax(x, log=True, dtype="float64") for x in (exact, ours)))
    print(f"{model}, {precision}: same guess {same} of {len(exact)}, logits off by {error:.1e}, KL {divergence:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare the models with transformers; fail if they disagree.")
    parser.add_argument("models", nargs="+", choices=["minilm", "resnet50", *MODELS])
    parser.add_argument("--precision", help="compare only this one, with zenjit's float32")
    args = parser.parse_args()
    if ("minilm" if args.precision else "resnet50") in args.models:
        parser.error("resnet50 needs --precision, and minilm takes none")
    if args.precision:
        for name in args.models:
            under_precision(name, args.precision)
    else:
        agreed = [minilm() if name == "minilm" else decoder(name) for name in args.models]
        raise SystemExit(0 if all(agreed) else 1)
