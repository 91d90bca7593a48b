"""Cases for attention, rotary embedding and lookups."""

import numpy as np

import zenjit as zj
from tests.support import assert_near, f64
from tests.support.cases.products import maybe_packed
from tests.support.cases.source import Problem
from tests.support.quantization_reference import KINDS, exact_values
from tests.support.transformer_reference import assert_bags, assert_rope, attended


def attention(s):
    batch, (heads, key_heads) = s.leading(2, 1), s.choice((1, 1), (3, 1), (4, 2), (5, 1), (8, 1), (2, 2))
    queries, keys, dim, value_dim = s.size(s.choice(4, 130)), s.size(600), s.size(80), s.size(80)
    q = s.floats((*batch, heads, queries, dim))
    k, v = (s.floats((*s.narrowed(batch), key_heads, keys, n)) for n in (dim, value_dim))
    scores = s.choice((*batch, heads, queries, keys), (queries, keys))
    scores = s.kind("variant", scores, s.narrowed(scores))
    mask = s.kind("variant", lambda: s.laid_out(np.asarray(s.rng.random(scores) < 0.6)), lambda: s.floats(scores))
    keywords = {
        "mask": mask() if s.flag() else None,
        "causal": s.flag(),
        "window": s.choice(None, None, None, 1, 5, 140, 10**30),
        "scale": s.choice(None, -0.1),
    }

    def check(actual):
        expected, terms = attended(q, k, v, **keywords)
        assert_near(actual, expected, ulps=12, scale=terms)

    return Problem(zj.attention, {"q": q, "k": k, "v": v, **keywords, "dtype": s.result_type()}, check)


def rope(s):
    leading, pairs, interleaved = s.leading(), s.size(70), s.flag()
    x = s.floats((*leading, 2 * pairs))
    cos, sin = (s.floats(s.narrowed((*leading, pairs))) for _ in range(2))
    arguments = {"x": x, "cos": cos, "sin": sin, "interleaved": interleaved}
    return Problem(zj.rope, arguments, lambda actual: assert_rope(actual, x, cos, sin, interleaved, 1 + s.mixes_types))


def _table(s):
    """A plain, quantized or packed table, and its values."""
    shape, kind = (s.size(50, 1), s.size(300, 1)), s.kind("variant", None, "int8 per row", "int4 group 32")
    table = zj.quantize(s.floats(shape, dtype="float32"), **KINDS[kind]) if kind else s.floats(shape)
    return maybe_packed(s, table, "linear"), exact_values(table) if kind else f64(table)


def embedding(s):
    table, values = _table(s)
    ids = s.laid_out(np.asarray(s.rng.integers(0, len(values), s.leading())))
    arguments = {"table": table, "ids": ids, "dtype": s.result_type()}
    return Problem(zj.embedding, arguments, lambda actual: assert_near(actual, values[ids], ulps=0.5))


def embedding_bag(s):
    (table, values), count = _table(s), s.size(60)
    indices = s.laid_out(s.rng.integers(0, len(values), count))
    offsets = s.laid_out(np.array([0, *sorted(s.rng.integers(0, count + 1, s.size(9)))]))
    mode, weights = s.kind("variant", ("sum", None), ("mean", None), ("max", None), ("sum", s.floats(count)))
    arguments = {"table": table, "indices": indices, "offsets": offsets, "mode": mode, "weights": weights}
    return Problem(
        zj.embedding_bag,
        arguments | {"dtype": s.result_type()},
        lambda actual: assert_bags(actual, values, indices, offsets, mode, weights, ulps=4),
    )


CASES = {"attention": attention, "rope": rope, "embedding": embedding, "embedding_bag": embedding_bag}
