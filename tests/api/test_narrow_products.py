"""Products of a few columns, whose sides change places, and batches of tiny matrices."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_product, assert_same_bits, f64, guarded, normal


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_few_columns(vector_width, rng, dtype):
    for m, k, n in [(37, 131, 1), (300, 129, 8), (13, 5000, 3)]:
        x, weight = normal(rng, (m, k), dtype), guarded(normal(rng, (n, k), dtype))
        for rows in (guarded(x), guarded(x.T).T):
            for form in (weight, zj.prepack(weight)):
                assert_product(zj.linear(rows, form), x, weight)


def test_a_turned_input_changes_places_for_more_columns(rng):
    x, weight = normal(rng, (300, 201)).T, normal(rng, (45, 300))
    assert_product(zj.linear(x, weight), x, weight)


BATCHES = [
    ((40, 64), (64,)),
    ((5, 2, 64), (64, 2)),
    ((3, 20, 64), (3, 64, 1)),
    ((20, 64), (3, 64, 2)),
    ((2, 1, 20, 64), (3, 64, 2)),
    ((20, 64), (1, 1, 64, 2)),
]


@pytest.mark.parametrize(("left", "right"), BATCHES)
def test_batches_and_post_ops(rng, left, right):
    whole, b = normal(rng, (*left[:-2], left[-2] + 30, 64)), normal(rng, right)
    for a in (whole[..., : left[-2], :].copy(), whole[..., :21, :]):  # the rows of the second do not merge
        shape = (a @ b).shape
        out, bias = normal(rng, shape), normal(rng, shape[-1:])
        expected = np.maximum(f64(a) @ f64(b) + bias, 0) + out
        assert zj.matmul(a, b, bias=bias, post_ops=["relu", zj.post.add(out)], out=out) is out
        assert_near(out, expected, scale=64)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_precision_rounds_only_float32(rng, precision):
    x, weight, narrow = normal(rng, (40, 64)), normal(rng, (2, 64)), {"bf16": "bfloat16", "f16": "float16"}[precision]
    assert_product(zj.linear(x, weight, precision=precision), x.astype(narrow), weight.astype(narrow))
    tiny = (weight * 1e-9).astype("bfloat16")  # float16 would lose it
    assert_product(zj.linear(x, zj.prepack(tiny), precision=precision), x.astype(narrow), tiny)


def test_batch_invariance_keeps_the_sides(rng):
    x, weight = normal(rng, (40, 200)), normal(rng, (2, 200))
    with zj.options(batch_invariant=True):
        assert_same_bits(zj.linear(x, weight)[:1], zj.linear(x[:1], weight))


def test_many_tiny_matrices_share_tasks(rng):
    a, b = normal(rng, (1001, 3, 5)), normal(rng, (1001, 5, 2))
    with zj.options(threads=3):
        assert_product(zj.matmul(guarded(a), guarded(b)), a, b.mT)
