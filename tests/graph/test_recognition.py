"""Written-out activations, norms, softmax and rope, and what only resembles them."""

import math

import numpy as np
import pytest

import zenjit as zj

from .fused import check, normal

X, Y = normal(2, 6, 32), normal(2, 6, 32, seed=1)
GAIN, BIAS = normal(32), normal(32, seed=1)
SLOPE = math.sqrt(2 / math.pi)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def terms(nodes):
    return " ".join(str(node["formula"]) for node in nodes)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", lambda x: np.maximum(0, x)),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("silu", lambda x: x / (np.exp(-x) + 1)),
        ("silu", lambda x: x * np.reciprocal(1 + np.exp(-1 * x))),
        ("silu", lambda x: zj.apply(x, "sigmoid") * x),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + np.tanh(SLOPE * (x + 0.044715 * x**3)))),
        ("gelu_tanh", lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2),
        ("gelu_tanh", lambda x: x * (0.5 + 0.5 * np.tanh(x * SLOPE * (1 + 0.044715 * x * x)))),
    ],
)
def test_activations(name, function):
    x = np.float32([*X.ravel()[:32] * 3, np.inf, -np.inf, np.nan, 200, -200])
    assert terms(check(function, x)) == name


def test_gelu_by_erf():
    erf = pytest.importorskip("scipy.special").erf
    assert terms(check(lambda x: x * 0.5 * (1 + erf(x / math.sqrt(2))), X)) == "gelu"


def test_constants_that_are_only_near():
    assert "sigmoid" not in terms(check(lambda x: 1 / (1.0000001 + np.exp(-x)), X))
    assert "gelu" not in terms(check(lambda x: 0.5 * x * (1 + np.tanh(0.7979 * (x + 0.044715 * x**3))), X))


def in_place_norm(x):
    x = x - mean(x)
    x /= np.sqrt(mean(x * x) + 1e-5)
    x *= GAIN
    x += BIAS
    return x


@pytest.mark.parametrize(
    ("steps", "function"),
    [
        ("layer_norm", lambda x: (x - mean(x)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * GAIN + BIAS),
        ("layer_norm", lambda x: GAIN * (x - mean(x)) / np.sqrt(mean((x - mean(x)) ** 2) + 0.1) + BIAS),
        ("layer_norm", lambda x: (x - x.mean(-1)[..., None]) / x.std(-1)[..., None]),
        ("layer_norm", lambda x: (x - mean(x, (1, 2))) * (x.var((1, 2), keepdims=True) + 0.1) ** -0.5),
        ("layer_norm", in_place_norm),
        ("fused_layer_norm_add", lambda x: zj.layer_norm(x) * GAIN + BIAS + x),
        ("rms_norm", lambda x: x / np.sqrt(mean(x * x) + 0.1) * GAIN),
        ("rms_norm", lambda x: GAIN * (x * (1 / np.sqrt(np.square(x).sum(-1, keepdims=True) * (1 / 32) + 0.1)))),
        ("rms_norm", lambda x: (x.T * (mean(x.T**2, 0) + 0.1) ** -0.5 * GAIN[:, None, None]).T),
        ("softmax", lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)),
        ("softmax", lambda x: (s := x - x.max(-1, keepdims=True)) - np.log(np.exp(s).sum(-1, keepdims=True))),
    ],
)
def test_rows(steps, function):
    x = X.copy()
    x[0, 0, 0], x[0, 1, 0], x[0, 2] = np.nan, np.inf, -np.inf
    check(function, x, steps=steps)


def test_a_norm_in_float32_of_halves():
    def function(x):
        wide = x.astype(np.float32)
        return GAIN.astype(np.float16) * (wide / np.sqrt(mean(wide**2) + 1e-5)).astype(np.float16)

    check(function, (X * 300).astype(np.float16), steps="rms_norm", tolerance=2e-3)


def written_meanwhile(x):
    root = np.sqrt(mean(x * x) + 0.1)
    x[0] = 1
    return x / root


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - mean(x)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + 0.1),
        lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1),
        lambda x: x / np.sqrt(mean(x * x).T + 0.1),
        lambda x: x / np.sqrt(mean(x[::-1] ** 2) + 0.1),
        lambda x: x / np.sqrt(mean(x[:, :16] ** 2) + 0.1),
        lambda x: x / np.sqrt(mean(x * x) - 0.1),
        lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(0, keepdims=True),
        written_meanwhile,
    ],
)
def test_what_only_resembles_them(function):
    assert {node.operator.name for node in check(function, normal(32, 32))} == {"formula"}


def test_many_short_rows_stay_a_formula():
    check(lambda x: x / np.sqrt(mean(x * x) + 0.1), normal(100, 3), steps="formula")


def test_a_weight_must_lie_along_the_rows():
    check(lambda x: zj.rms_norm(x) * GAIN[:, None], normal(32, 32), steps="rms_norm formula")


def test_add_and_norm():
    def function(x, y):
        total = zj.softmax(x) + y
        return zj.rms_norm(total, GAIN) * total

    check(function, X, Y, steps="softmax fused_add_rms_norm formula")
    check(lambda x, y: zj.rms_norm(x + y), X, Y, steps="formula rms_norm")  # neither may be overwritten


COS, SIN = np.cos(normal(6, 16)), np.sin(normal(6, 16))


def turned(a, b):
    return [a * COS - b * SIN, a * SIN + b * COS]


def by_assignment(x):
    out = np.empty_like(x)
    out[..., ::2], out[..., 1::2] = turned(x[..., ::2], x[..., 1::2])
    return out


def rotate_half(x, cos, sin):
    return x * cos + np.concatenate([-x[..., 16:], x[..., :16]], -1) * sin


def rotate_pairs(x):
    swapped = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * COS.repeat(2, -1) + swapped * SIN.repeat(2, -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.concatenate(turned(*np.split(x, 2, -1)), -1),
        lambda x: np.stack(turned(x[..., ::2], x[..., 1::2]), -1).reshape(x.shape),
        by_assignment,
        lambda x: rotate_half(x, np.tile(COS, 2), np.tile(SIN, 2)),
        rotate_pairs,
    ],
)
def test_rope(function):
    check(function, X, steps="rope")


def test_rope_with_angles_that_are_computed():
    def function(x, angles):
        both = np.concatenate([angles, angles], -1)
        return rotate_half(x, np.cos(both), np.sin(both))

    assert check(function, X, normal(6, 16))[-1].operator.name == "rope"


def test_rope_with_angles_from_a_table():
    def by_position(cos, sin):
        return lambda x, at: rotate_half(x, cos[at], sin[at])

    cos, sin, positions = np.tile(COS, 2), np.tile(SIN, 2), np.arange(6)[::-1]
    check(by_position(cos, sin), X, positions, steps="gather gather rope")
    sin = np.vstack([sin[:5], normal(1, 32)])
    check(by_position(cos, sin), X, positions, absent="rope")


def test_what_only_resembles_rope():
    check(lambda x: rotate_half(x, np.hstack([COS, SIN]), np.tile(SIN, 2)), X, absent="rope")
    check(lambda x: np.concatenate(turned(x[..., ::2], x[..., 1::2]), -1), X, absent="rope")
    check(lambda x: np.concatenate(turned(x[..., 16:], x[..., :16]), -1), X, absent="rope")
