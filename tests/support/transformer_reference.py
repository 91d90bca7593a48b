"""Attention, softmax, rotary embedding and bags of rows in float64."""

import itertools

import numpy as np

from tests.support import assert_near, f64

MODES = {"sum": np.sum, "mean": np.mean, "max": np.max}


def visible(queries, keys, causal=False, window=None):
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    return ((behind >= 0) | (not causal and window is None)) & (behind < (window or np.inf))


@np.errstate(all="ignore")
def attended(q, k, v, mask=None, causal=False, window=None, scale=None, softcap=None):
    """The result, and the size of the terms that it sums."""
    q, k, v = f64(q), f64(k), f64(v)
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 else x for x in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    seen = visible(q.shape[-2], k.shape[-2], causal, window)
    if mask is not None:
        seen = seen & (mask if mask.dtype == bool else f64(mask) != -np.inf)
        scores = scores + (0 if mask.dtype == bool else f64(mask))
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = np.where(seen, weights / weights.sum(-1, keepdims=True), 0)
    if np.isfinite(v).all():
        return weights @ v, weights @ abs(v)
    terms = np.where(seen[..., None], weights[..., None] * v[..., None, :, :], 0)
    return terms.sum(-2), abs(terms).sum(-2)


@np.errstate(all="ignore")
def assert_softmax(actual, x, axis, log):
    shifted = f64(x) - f64(x).max(axis, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).astype(np.longdouble).sum(axis, keepdims=True)
    expected = f64(shifted - np.log(total) if log else np.exp(shifted) / total)
    # The rounding of x - max is a relative error of the exponential.
    ulps = 4 if x.shape[axis] < 1000 else 10  # a lane adds up to 512 terms in float32
    assert_near(actual, expected, ulps=ulps, scale=1 if log else np.nan_to_num(expected * abs(shifted)))


def assert_rope(actual, x, cos, sin, interleaved, ulps=1):
    half = x.shape[-1] // 2
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    a, b, c, s = f64(x[first]), f64(x[second]), f64(cos), f64(sin)
    expected, terms = np.empty((2, *x.shape))
    expected[first], expected[second] = a * c - b * s, b * c + a * s
    terms[first], terms[second] = abs(b * s), abs(a * s)
    assert_near(actual, expected, ulps=ulps, scale=terms)


def assert_bags(actual, table, indices, offsets, mode, weights, ulps=2):
    rows = f64(table)[indices] * (1 if weights is None else f64(weights)[:, None])
    bags = [rows[a:b] if b > a else np.zeros((1, rows.shape[1])) for a, b in itertools.pairwise([*offsets, len(rows)])]
    scale = np.array([MODES[mode](abs(bag), 0) for bag in bags])
    assert_near(actual, [MODES[mode](bag, 0) for bag in bags], ulps=ulps, scale=scale)
