"""How seldom attention is planned."""

import pytest

import zenjit as zj
from tests.api.test_attention import inputs
from tests.support import assert_same_bits
from zenjit._ops import attention


@pytest.mark.parametrize(("queries", "window"), [(1, None), (3, None), (1, 100)])
def test_a_growing_cache_is_seldom_planned_and_gives_the_bits_of_a_copy(rng, monkeypatch, queries, window):
    q, k, v = inputs(rng, queries, 300)
    lengths, planned, original = [*range(300), 129, 5], [], attention.make_ready
    expected = [zj.attention(q, k[:, :n].copy(), v[:, :n].copy(), causal=True, window=window) for n in lengths]
    monkeypatch.setattr(attention, "make_ready", lambda plan: planned.append(original(plan)))
    with zj.profile() as profile:
        for n, result in zip(lengths, expected, strict=True):
            assert_same_bits(zj.attention(q, k[:, :n], v[:, :n], causal=True, window=window), result)
    assert [record.shapes[1][1] for record in profile.records] == lengths
    assert len(planned) < 10
    with pytest.raises(ValueError, match="v must be"):
        zj.attention(q, k[:, :290], v[:, :291], causal=True, window=window)
