"""`route` with many experts, and with a large `top_k`."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import guarded, normal
from tests.support.expert_reference import assert_route


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_large_top_k(rng, dtype):
    for experts, top_k in (1001, 100), (1000, 1000), (9001, 33), (9001, 5000):
        logits = normal(rng, (4, experts), dtype)
        logits[1], logits[2], logits[3] = np.sort(logits[1]), logits[2].round(), 0  # the worst order, and ties
        for renormalize in True, False:
            assert_route(zj.route(guarded(logits), top_k, renormalize=renormalize), logits, top_k, renormalize)


def test_a_million_experts_are_all_ranked(rng):
    logits = normal(rng, 10**6)  # a pass for each would take minutes
    logits[[77, 5]], logits[[9, 8]], logits[[3, 2]] = np.nan, -np.inf, [0.0, -0.0]
    order = np.argsort(-np.where(np.isnan(logits), np.inf, logits), kind="stable")
    assert np.array_equal(zj.route(logits, logits.size)[0], order)


def test_a_long_softmax_keeps_its_accuracy():
    logits = np.full(1 << 22, -0.4, np.float32)
    logits[-1] = 0
    ids, weights = zj.route(logits, 1, renormalize=False)
    assert ids[0] == logits.size - 1
    assert weights[0] == pytest.approx(1 / np.exp(logits, dtype=np.float64).sum(), rel=1e-6, abs=0)


@pytest.mark.parametrize("experts", [2**31, 2**32 + 5])
def test_more_experts_than_an_id_can_name(experts):
    with pytest.raises(ValueError, match="ids are int32"):
        zj.route(np.broadcast_to(np.float32(0), experts), 2)
