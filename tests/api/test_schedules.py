"""Every schedule of experts gives the same bits."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal
from tests.support.expert_reference import SCHEDULES, WEIGHTS, assert_moe, layer, skewed
from tests.support.internals import tier


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["plain", "bfloat16", "w4a8"])
def test_schedule_keeps_the_bits(rng, schedule, kind):
    make = {"plain": np.asarray, "bfloat16": lambda w: zj.prepack(w.astype("bfloat16")), "w4a8": WEIGHTS["int4"]}[kind]
    x, gate_up, down, _, mix = layer(rng, 150, 7, 2, 192, 200)
    weights, ids, keywords = (make(gate_up), make(down)), skewed(rng, 150, 7, 2, 2), {"quantize_input": kind == "w4a8"}
    for rows in slice(1), slice(None):
        arrays = x[rows], *weights, ids[rows], mix[rows]
        with zj.options(threads=1):
            expected = zj.fused_moe(*arrays, **keywords)
        for threads in 2, 5:
            with zj.options(threads=threads):
                assert_same_bits(zj.fused_moe(*arrays, schedule=schedule, **keywords), expected)
    if kind == "plain":
        assert_moe(expected, *arrays)


def test_schedules_keep_the_bits_where_short_runs_sum_in_another_order(rng):
    x, sizes = normal(rng, (44, 512), "bfloat16"), [13, 9, 22]
    with zj.options(isa=tier("avx512_fp16"), threads=6):
        weights = WEIGHTS["int8"](normal(rng, (3, 128, 512))).mT
        first, *others = (zj.group_matmul(x, weights, sizes, schedule=s, dtype="float32") for s in SCHEDULES)
    for other in others:
        assert_same_bits(other, first)
