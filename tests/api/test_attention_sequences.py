"""What `attention` returns does not depend on the calls before it."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, normal
from tests.support.transformer_reference import attended

LENGTHS = [1, 2, 3, 0, 1, 32, 33, 2, 127, 128, 129, 1, 200, 257, 256, 300, 5]
CACHES = {
    "plain": lambda x: x[0, 0],
    "heads": lambda x: x[0],
    "batches": lambda x: x,
    "broadcast batch": lambda x: x[:1],
    "broadcast keys": lambda x: np.broadcast_to(x[..., :1, :], x.shape),
    "one column": lambda x: x[..., :1],
    "keys outermost": lambda x: np.ascontiguousarray(x.swapaxes(0, 2)).swapaxes(0, 2),
    "transposed": lambda x: np.ascontiguousarray(x.mT).mT,
    "reversed": lambda x: x[..., ::-1, :],
}


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_that_grows_and_shrinks(rng, cache, queries):
    k, v = (CACHES[cache](normal(rng, (2, 2, 300, 16))) for _ in range(2))
    q = normal(rng, (2, 4, queries, k.shape[-1]))
    q = q[0, 0] if cache == "plain" else q
    out, keep = np.empty_like(q), rng.random(300) < 0.7
    ulps = 64 if cache == "broadcast keys" else 12  # the roundings of a block of 256 equal terms do not cancel
    for how in ({}, {"causal": True}, {"window": 1}, {"window": 130}, {"mask": keep}):
        for n in LENGTHS:
            keywords = {"mask": keep[:n]} if "mask" in how else how
            arrays = q, k[..., :n, :], v[..., :n, :]
            expected, size = attended(*arrays, **keywords)
            result = zj.attention(*arrays, **keywords)
            assert_near(result, expected, ulps=ulps, scale=size)
            assert_same_bits(zj.attention(*arrays, **keywords, out=out), result)
            assert_same_bits(zj.attention(*(x.copy() for x in arrays), **keywords), result)


def test_a_longer_cache_is_checked_like_the_first(rng):
    q, k = normal(rng, (1, 16)), normal(rng, (9, 16))
    zj.attention(q, k[:2], k[:2], window=2)
    with pytest.raises(TypeError, match="window"):
        zj.attention(q, k[:3], k[:3], window=2.0)
    with pytest.raises(ValueError, match=r"k has shape \(4, 16\)"):
        zj.attention(q, k[:4], k[:5], window=2)
