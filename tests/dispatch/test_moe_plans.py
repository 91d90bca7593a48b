"""A layer of experts in chunks of tokens, and split among workers."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal
from tests.support.expert_reference import WEIGHTS, layer, skewed
from zenjit import _call
from zenjit._ops.moe import expert_slots, reduce_slots
from zenjit.dispatch.planners.experts import moe as planning


def test_fused_moe_scratch_is_bounded(rng):
    x, gate_up, down, ids, _ = layer(rng, 1, 4, 4, 256, 128)

    def workspace(tokens):
        long = np.broadcast_to(x.astype("bfloat16"), (tokens, 256))
        return zj.explain(zj.fused_moe, long, gate_up, down, np.repeat(ids, tokens, 0)).workspace_bytes

    assert max(workspace(20_000), workspace(2_000_000)) < 1.25 * planning.CHUNK_BYTES


@pytest.mark.parametrize("quantized", [False, True])
def test_fused_moe_in_chunks_has_the_same_bits(rng, monkeypatch, quantized):
    x, gate_up, down, ids, mix = layer(rng, 101, hidden=64, inner=32)
    keywords = {"post_ops": zj.post.add(normal(rng, x.shape)), "down_bias": normal(rng, 64)}
    make = WEIGHTS["int8"] if quantized else zj.prepack
    x, stacks, one = make(x) if quantized else x, (make(gate_up), make(down)), (make(gate_up[0]), make(down[0]))

    def results():
        monkeypatch.setattr(_call, "_plans", {})
        with zj.options(batch_invariant=quantized):  # a chunk has fewer rows, whose scaled sums round otherwise
            layers = zj.fused_moe(x, *stacks, ids, mix, **keywords), zj.gated_mlp(x, *one, **keywords)
            return *layers, expert_slots(x, *stacks, ids)

    whole = results()
    monkeypatch.setattr(planning, "CHUNK_BYTES", 1 << 15)
    for chunked, expected in zip(results(), whole, strict=True):
        assert_same_bits(chunked, expected)
    assert "26 tokens at a time" in zj.explain(zj.fused_moe, x, *stacks, ids).why


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fused_moe_split_by_experts_has_the_same_bits(rng, dtype):
    x, gate_up, down, _, mix = layer(rng, 50, 6, 3, dtype=dtype)
    ids, post_ops = skewed(rng, 50, 6, 3), zj.post.add(x)
    ids[::7, 1], mix[::7, 1] = -1, np.nan
    slots = sum(
        expert_slots(x, gate_up[e : e + 2], down[e : e + 2], np.where(ids // 2 == e // 2, ids - e, -1))
        for e in (0, 2, 4)
    )
    assert slots.dtype == np.float32
    joined = reduce_slots(slots, ids, mix, post_ops=post_ops, default=dtype)
    assert_same_bits(joined, zj.fused_moe(x, gate_up, down, ids, mix, post_ops=post_ops))
