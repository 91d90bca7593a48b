"""Fixed calls for the paths that the table of cases is too small to reach. Public names only.

A path is a function from a random generator to a call, as a `partial` of the operator.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

import zenjit as zj
from tests.support import normal
from tests.support.expert_reference import SCHEDULES, WEIGHTS, layer
from tests.support.quantization_reference import KINDS, ODD_KINDS, integers

Path = Callable[[Generator], partial]

ROWS = 1, 3, 12, 30, 75  # around each count of rows at which a product changes its tile or its way to the weight
COLUMNS = 300  # past one block of columns, with a part of a panel left
DEPTH = 1600  # several blocks of floats
DEEP = 3200  # several blocks of bytes


def linear(m: int, dtype: str, stored: str, form: str, rng: Generator, n: int = COLUMNS, **keywords: Any) -> partial:
    x, weight = normal(rng, (m, DEPTH + 3), dtype), normal(rng, (n, DEPTH + 3), stored)
    given = {"packed": zj.prepack, "plain": np.asarray, "turned": np.asfortranarray}[form](weight)
    return partial(zj.linear, x, given, **keywords)


def quantized(m: int, kind: str, inputs: str, rng: Generator) -> partial:
    """`inputs` is a float type, "dynamic", or the type of static codes."""
    weight = zj.quantize(normal(rng, (COLUMNS, DEEP)), **(KINDS | ODD_KINDS)[kind])
    x = normal(rng, (m, DEEP), inputs if "float" in inputs else "float32")
    x = zj.quantize(x, inputs, block_size=-1) if "int" in inputs else x
    return partial(zj.linear, x, weight, quantize_input=inputs == "dynamic")


def reordered(m: int, dynamic: bool, rng: Generator) -> partial:
    codes, scale, offset = integers(rng, (70, 256), "uint4"), normal(rng, (70, 8)), normal(rng, (70, 8))
    weight = zj.QuantizedArray(codes, scale, None, 32, offset=offset, group_index=rng.permutation(256) // 32)
    return partial(zj.linear, normal(rng, (m, 256)), weight, quantize_input=dynamic)


def exact(m: int, a: str, b: str, rng: Generator) -> partial:
    return partial(zj.linear, integers(rng, (m, DEEP), a), integers(rng, (COLUMNS, DEEP), b))


def batched(rng: Generator) -> partial:
    return partial(zj.matmul, normal(rng, (200, 3, 5)), normal(rng, (200, 5, 2)))


def products() -> Iterator[tuple[str, Path]]:
    pairs = [(t, t) for t in ("float32", "bfloat16", "float16", "float64")] + [("float32", "bfloat16")]
    for m in ROWS:
        for dtype, stored in pairs:
            for form in "packed", "plain", "turned":
                yield f"linear {dtype} by {form} {stored}, {m} rows", partial(linear, m, dtype, stored, form)
        for kind in *KINDS, "int4 group 21", "int8 per column":
            for inputs in "float32", "dynamic":
                yield f"linear {inputs} by {kind}, {m} rows", partial(quantized, m, kind, inputs)
        for inputs, kind in ("bfloat16", "int4 group 32"), ("uint8", "int8 per row"), ("int4", "int4 per tensor"):
            yield f"linear {inputs} by {kind}, {m} rows", partial(quantized, m, kind, inputs)
        for a, b in ("uint8", "int8"), ("int4", "int4"), ("int16", "int16"):
            yield f"linear exact {a} by {b}, {m} rows", partial(exact, m, a, b)
    for form in "packed", "plain":
        yield f"linear {form}, 600 rows", partial(linear, 600, "float32", "float32", form)
        for n in 1, 5, 24:
            yield f"linear {form}, {n} columns", partial(linear, 75, "float32", "float32", form, n=n)
    yield "linear in bf16 precision", partial(linear, 75, "float32", "float32", "plain", precision="bf16")
    yield "linear float32 by reordered groups", partial(reordered, 3, False)
    yield "linear dynamic by reordered groups", partial(reordered, 3, True)
    yield "matmul of tiny matrices", batched


def conv2d(image: tuple, taps: tuple, kind: str, rng: Generator, packed: bool = True, **keywords: Any) -> partial:
    groups, dtype = keywords.get("groups", 1), kind if "float" in kind else "float32"
    x, weight = normal(rng, (*image, taps[2] * groups), dtype), normal(rng, taps, dtype)
    weight = weight if "float" in kind else zj.quantize(weight, kind, axis=-1)
    weight = zj.prepack(weight, "conv2d", groups=groups) if packed else weight
    return partial(zj.conv2d, x, weight, **{"algorithm": "direct"} | keywords)


def convolutions() -> Iterator[tuple[str, Path]]:
    image, wide = (2, 15, 17), (3, 3, 200, 70)
    for kind in "float32", "bfloat16", "int8":
        yield f"conv2d taps {kind}", partial(conv2d, image, wide, kind, padding=1)
        yield f"conv2d 1x1 {kind}", partial(conv2d, image, (1, 1, 900, 70), kind, stride=2)
    yield "conv2d taps, plain filter", partial(conv2d, image, wide, "float32", packed=False, padding=1)
    yield "conv2d taps, int8 input", partial(conv2d, image, wide, "int8", padding=1, quantize_input=True)
    yield "conv2d 1x1 float16, large", partial(conv2d, (2, 85, 87), (1, 1, 150, 29), "float16", stride=2)
    yield "conv2d groups", partial(conv2d, image, (3, 3, 33, 36), "float32", groups=2)
    yield "conv2d first layer", partial(conv2d, (1, 60, 60), (7, 7, 3, 64), "float32", padding=3, stride=2)
    yield "conv2d first layer, plain filter", partial(conv2d, image, (3, 3, 3, 32), "float32", packed=False, padding=1)
    yield "conv2d depthwise", partial(conv2d, image, (3, 3, 1, 70), "float32", padding=1, groups=70)
    for side in 4, 30:  # F(2x2) and F(4x4)
        call = partial(conv2d, (1, side, side), wide, "float32", padding=1, algorithm="winograd")
        yield f"conv2d winograd, side {side}", call


def experts(tokens: int, kind: str, rng: Generator, **keywords: Any) -> partial:
    x, gate_up, down, ids, mix = layer(rng, tokens, 4, 2, 832, 96, "bfloat16" if kind == "bfloat16" else "float32")
    stacks = (zj.prepack(WEIGHTS[kind](weight)) for weight in (gate_up, down))
    return partial(zj.fused_moe, x, *stacks, ids, mix, **keywords)


def grouped(schedule: str, rng: Generator) -> partial:
    sizes = [70, 0, 1, 9]
    x, weights = normal(rng, (sum(sizes), 832)), normal(rng, (len(sizes), 832, 130))
    return partial(zj.group_matmul, x, weights, sizes, schedule=schedule)


def expert_layers() -> Iterator[tuple[str, Path]]:
    for tokens in 1, 150:
        for kind in "float32", "bfloat16", "int8", "int4":
            yield f"fused_moe {kind}, {tokens} tokens", partial(experts, tokens, kind)
        yield f"fused_moe dynamic by int4, {tokens} tokens", partial(experts, tokens, "int4", quantize_input=True)
    for schedule in SCHEDULES:
        yield f"group_matmul {schedule}", partial(grouped, schedule)


def attention(
    queries: int, keys: int, dtype: str, rng: Generator, dim: int = 64, mask: str = "", **how: Any
) -> partial:
    q, k, v = (normal(rng, shape, dtype) for shape in [(4, queries, dim), (2, keys, dim), (2, keys, dim)])
    if mask:
        how["mask"] = rng.random((queries, keys)) < 0.7 if mask == "bool" else normal(rng, (queries, keys))
    return partial(zj.attention, q, k, v, **how)


def attentions() -> Iterator[tuple[str, Path]]:
    # Keys read in place and split; packed and split; packed and whole.
    for queries, keys in (1, 100), (1, 3000), (5, 700), (30, 1500), (300, 700):
        name = f"{queries} queries, {keys} keys"
        for dtype in "float32", "bfloat16", "float16", "float64":
            yield f"attention {dtype}, {name}", partial(attention, queries, keys, dtype, causal=True)
        for how in {}, {"window": 200}, {"mask": "bool"}, {"mask": "float"}:
            yield f"attention {how or 'unmasked'}, {name}", partial(attention, queries, keys, "float32", **how)
    yield "attention, heads too long to pack", partial(attention, 30, 200, "float32", dim=1100)


PATHS = dict([*products(), *convolutions(), *expert_layers(), *attentions()])
