"""Random programs made of what the passes look for, with views, writes and extra readers in between."""

import os
import random

import numpy as np
import pytest

from .fused import check, normal

N = 16
W = [normal(N, N, seed=seed) / 4 for seed in range(4)]
ROW, ANGLES, CAUSAL = normal(N), normal(N, N // 2), np.tri(N, dtype=bool)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)

# Each is a generator, which yields every value that it uses so that the program can interfere.


def product(x, y, z):
    x = yield x @ W[0]
    x = yield x + ROW
    yield np.maximum(x, 0) + y


def norm(x, y, z):
    x = yield x + y
    root = yield np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)
    x = yield x / root
    yield x * ROW


def layer_norm(x, y, z):
    centred = yield x - x.mean(-1, keepdims=True)
    x = yield centred / np.sqrt(x.var(-1, keepdims=True) + 0.5)
    x = yield x * ROW
    yield x + y


def gated(x, y, z):
    gate = yield x @ W[1]
    up = yield x @ W[2]
    gate = yield gate / (1 + np.exp(-gate))
    hidden = yield gate * up
    yield hidden @ W[3] / 4


def attention(x, y, z):
    q = yield x @ W[0]
    k = yield x @ W[1]
    s = yield q @ k.mT
    s = yield np.where(CAUSAL, s / 16, -1e9)
    e = yield np.exp(s - s.max(-1, keepdims=True))
    p = yield e / e.sum(-1, keepdims=True)
    yield p @ z


def rope(x, y, z):
    a, b = np.split(x, 2, -1)
    first = a * COS - b * SIN
    yield y
    yield np.concatenate([first, b * COS + a * SIN], -1)


def program(seed):
    def function(*arguments):
        rng, values = random.Random(seed), list(arguments)
        seen, results = list(values), []
        for _ in range(3):
            layer = rng.choice([product, norm, layer_norm, gated, attention, rope])
            steps = layer(values[-1], rng.choice(values), rng.choice(values))
            value = next(steps)
            while True:
                roll, other = rng.random(), rng.choice(seen[-4:] + values)
                if value.shape == (2, N, N) and layer is not attention:
                    seen.append(value)
                if roll < 0.06:
                    results.append(value * 0.5)
                elif roll < 0.12:
                    other[rng.choice([0, ...])] *= 0.5
                elif roll < 0.16:
                    value = value.copy(rng.choice("CF"))
                elif roll < 0.22:
                    value = rng.choice([value[::-1], value.mT, value[:, ::-1]])
                try:
                    value = steps.send(value)
                except StopIteration:
                    break
            values.append(value)
        return (*results, value + 0)

    return function


@pytest.mark.parametrize("seed", range(300 if os.environ.get("ZENJIT_TEST_THOROUGH") else 2))
def test_random_layers(seed):
    check(program(seed), normal(2, N, N), normal(2, N, N, seed=1), tolerance=2e-4)
