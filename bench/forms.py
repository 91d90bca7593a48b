"""The size, the KL divergence and the speed of each form of SmolLM2, as the table in docs/models.md.

python -m bench.forms [--no-speed | --only-speed] [FORM ...]
python -m bench.forms --memory Q4_K_M
"""

import argparse
import re
import statistics
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import zenjit as zj
from bench import llama_cpp_peer
from bench.families.models import TEXT, bytes_per_token
from notebooks.models.decoder import WEIGHTS, Decoder

MODEL = "smollm2"
FILES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_NL", "Q4_0", "Q3_K_M", "Q2_K")
PROMPT, STEPS, ROUNDS = 128, 16, 3


def decoder(form: str) -> Decoder:
    """Quantized weights take int8 activations, as in llama.cpp."""
    if form in WEIGHTS:
        return Decoder(MODEL, form, quantize_input="int" in form)
    return Decoder(llama_cpp_peer.quantized_file(MODEL, form), quantize_input=True)


def logits(model: Decoder, ids: list[int]) -> np.ndarray:
    return model(ids, model.new_cache(len(ids)), keep=len(ids))


def divergence(exact: np.ndarray, other: np.ndarray) -> float:
    """Kullback-Leibler, in nats a token."""
    log_p, log_q = zj.softmax(exact, log=True), zj.softmax(other, log=True)
    return float((np.exp(log_p) * (log_p - log_q)).sum(-1, dtype=np.float64).mean())


def tokens_a_second(model: Decoder, ids: list[int]) -> list[float]:
    """Of prefill, and of decoding."""
    cache, rounds = model.new_cache(PROMPT + STEPS), []
    for _ in range(1 + ROUNDS):  # the first one traces
        start = time.perf_counter()
        model(ids[:PROMPT], cache)
        middle = time.perf_counter()
        for position in range(PROMPT, PROMPT + STEPS):
            model(ids[position : position + 1], cache, position)
        rounds.append((PROMPT / (middle - start), STEPS / (time.perf_counter() - middle)))
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def print_table(forms: list[str], accuracy: bool, speed: bool) -> None:
    reference = decoder("float32")
    ids = reference.tokenizer.encode(TEXT.read_text()).ids
    exact: Any = logits(reference, ids) if accuracy else None
    print("| Form | MiB | KL | llama.cpp's KL | Prefill, tokens/s | Decoding, tokens/s |\n|---|---|---|---|---|---|")
    for form in forms:
        model = decoder(form)
        ours = theirs = ""
        if accuracy:
            ours = f"{divergence(exact, logits(model, ids)):.4f}"
        if accuracy and form in FILES:
            with closing(llama_cpp_peer.Context(model.path, flash_attention=False)) as context:
                theirs = f"{divergence(exact, context.all_logits(ids)):.4f}"
        rates = [f"{rate:.0f}" for rate in tokens_a_second(model, ids)] if speed else ["", ""]
        print("|", " | ".join([form, f"{bytes_per_token(model) / 2**20:.0f}", ours, theirs, *rates]), "|", flush=True)


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def print_peak_memory(form: str) -> None:
    """Of loading a file and packing all its matrices, over what Python and the compiled kernels take. Linux only."""
    path = llama_cpp_peer.quantized_file(MODEL, form)
    for tensor in zj.load(path).values():
        zj.prepack(tensor[:64]) if tensor.ndim > 1 else None
    seen, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.0005):
            seen.append(private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    packs = [zj.prepack(tensor) for tensor in zj.load(path).values() if tensor.ndim > 1]
    done.set()
    watcher.join()
    peak = max(*seen, private_bytes()) - seen[0]
    print(f"{form}: {len(packs)} matrices took {peak / path.stat().st_size:.2f} times the file's size at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare the forms of SmolLM2.")
    parser.add_argument("forms", nargs="*", default=[*WEIGHTS, *FILES], help="the decoder's weights, or GGUF's files")
    parser.add_argument("--no-speed", action="store_true")
    parser.add_argument("--only-speed", action="store_true")
    parser.add_argument("--memory", action="store_true", help="instead, the peak memory of loading each file")
    args = parser.parse_args()
    if args.memory:
        for name in args.forms:
            print_peak_memory(name)
    else:
        print_table(args.forms, not args.only_speed, not args.no_speed)
