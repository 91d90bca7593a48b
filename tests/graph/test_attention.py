"""Written-out attention."""

import numpy as np
import pytest

import zenjit as zj

from .fused import check, name_of, normal

Q, K, V = (normal(2, 4, 16, 16, seed=seed) for seed in range(3))
CAUSAL = np.tri(16, dtype=bool)
HOLED = CAUSAL & (np.arange(16) != 3)[:, None]  # one row sees no key


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def added(mask, fill=-np.inf):
    return np.where(mask, 0, fill).astype(np.float32)


def in_place(q, k, v):
    s = q @ k.mT
    s *= 0.25
    s += added(CAUSAL)
    s -= s.max(-1, keepdims=True)
    np.exp(s, out=s)
    s /= s.sum(-1, keepdims=True)
    return s @ v


@pytest.mark.parametrize(
    ("function", "causal"),
    [
        (lambda q, k, v: softmax(q @ k.mT / 4) @ v, False),
        (lambda q, k, v: zj.softmax((q * 0.5) @ (0.5 * k).mT) @ v, False),
        (lambda q, k, v: softmax(q @ k.mT / 4 + added(CAUSAL, -1e10)) @ v, True),
        (lambda q, k, v: softmax(np.where(~CAUSAL, -np.inf, q @ k.mT) / 4) @ v, True),
        (lambda q, k, v: softmax(q[:, :, 10:] @ k.mT + added(CAUSAL[10:])) @ v, True),
        (lambda q, k, v: softmax(q[:, :, 10:] @ k.mT + added(CAUSAL[:6])) @ v, False),
        (lambda q, k, v: softmax((q @ k.mT + added(CAUSAL, -3)) / 4) @ v, False),
        (lambda q, k, v: np.einsum("bhqk,bhkd->bhqd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k)), v), False),
        (lambda q, k, v: softmax((q.reshape(8, 16, 16) @ k.reshape(8, 16, 16).mT).reshape(q.shape)) @ v, False),
        (lambda q, k, v: softmax(q[0, 0] @ k[0, 0].T / np.sqrt(16) + (1 - np.tri(16)) * -1e10) @ v[0, 0], True),
        (in_place, True),
    ],
)
def test_forms(function, causal):
    (node,) = check(function, Q, K, V, steps="attention")
    assert node.static[0] == causal


def test_heads_are_split_and_joined_with_no_copy():
    weights = [normal(64, 64, seed=seed) / 8 for seed in range(4)]

    def function(x):
        q, k, v = ((x @ w).reshape(2, 16, 4, 16).transpose(0, 2, 1, 3) for w in weights[:3])
        return x + (softmax(q @ k.mT / 4) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ weights[3]

    check(function, normal(2, 16, 64), steps="linear attention matmul")


@pytest.mark.parametrize(
    "spread",
    [lambda x: np.repeat(x, 2, 1), lambda x: np.broadcast_to(x[:, :, None], (2, 2, 2, 16, 16)).reshape(Q.shape)],
)
def test_repeated_heads_are_grouped(spread):
    check(lambda q, k, v: softmax(q @ (spread(k).mT * 0.25)) @ spread(v), Q, K[:, :2], V[:, :2], steps="attention")


def test_a_decoded_token_with_a_cache():
    def function(q, k, cache, position):
        cache[:, position] = k
        keys = np.repeat(cache, 2, 0)
        return softmax(np.where(np.arange(16) <= position, q @ keys.mT / 4, -np.inf)) @ keys

    nodes = check(function, Q[0, :, :1], K[0, :2, 0], V[0, :2], np.array(5), absent="copy")
    assert name_of(nodes[-1]) == "attention"


def test_tiled_heads_are_not_grouped():
    check(lambda q, k, v: softmax(q @ np.tile(k, (2, 1, 1)).mT / 4) @ v, Q, K[:, :2], V)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("masked", "mask"),
    [
        (lambda s, mask: s + mask, added(HOLED)),
        (lambda s, mask: np.where(mask, s, -np.inf), HOLED),
        (lambda s, mask: np.where(mask, s, -1e9), HOLED),
    ],
)
def test_a_fully_masked_row_keeps_its_meaning(masked, mask, constant):
    def function(q, k, v, given):
        return softmax(masked(q @ k.mT / 4, mask if constant else given)) @ v

    assert name_of(check(function, Q, K, V, mask)[-1]) == "attention"


def test_pytorchs_guard():
    def function(q, k, v, mask):
        weights = softmax(q @ k.mT / 4 + mask)
        return np.where(np.isnan(weights), 0, weights) @ v

    q, v = Q.copy(), V.copy()
    q[0, 0, 5, 0] = v[0, 1, 0, 2] = np.nan
    check(function, q, K, v, added(CAUSAL), absent="softmax")
    check(function, q, K, V, added(HOLED), absent="softmax")


def test_factors_that_prevent_overflow_stay():
    check(lambda q, k, v: softmax((q * 1e-25) @ (k * 1e-25).mT) @ v, Q * 1e25, K * 1e25, V)


def written_meanwhile(q, k, v):
    s = q @ k.mT / 4
    k[...] = 0
    return softmax(s) @ v


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: ((weights := softmax(q @ k.mT / 4)) @ v, weights),
        lambda q, k, v: softmax(q @ k.mT / 4).mT @ v,
        lambda q, k, v: softmax((q @ k.mT / 4).mT) @ v,
        lambda q, k, v: zj.softmax(q @ k.mT / 4, -2) @ v,
        lambda q, k, v: softmax(np.where(CAUSAL, q @ k.mT / 4, -3)) @ v,
        lambda q, k, v: softmax(q[0] @ k[0].mT / 4) @ v,
        written_meanwhile,
    ],
)
def test_what_only_resembles_it(function):
    check(function, Q, K, V, absent="attention")
