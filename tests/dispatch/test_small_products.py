"""Products with small results, which are read in place, and the same shapes on the paths of larger ones."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_product, assert_same_bits, f64, guarded, normal
from zenjit.dispatch.planners.gemm import small


def why(*arguments, **keywords):
    return zj.explain(zj.matmul, *arguments, **keywords).why


def both_orders(array, at="end"):
    return guarded(array, at), guarded(array.mT, at).mT


def test_every_edge_of_a_tile(isa, rng):
    for m, k, n in [(1, 1, 17), (4, 8, 32), (7, 9, 33), (37, 128, 47), (33, 5, 64)]:
        a, b = normal(rng, (3, m, k)), normal(rng, (3, k, n))
        for left in both_orders(a):
            for right in both_orders(b):
                assert "result is small" in why(left, right)
                out = guarded(np.zeros((3, m, n), np.float32))
                assert_product(zj.matmul(left, right, out=out), a, b.mT)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_tiny_matrices(rng, dtype):
    for m, k, n in [(3, 3, 3), (4, 4, 4), (2, 7, 1)]:
        a, b = normal(rng, (5, 301, m, k), dtype), normal(rng, (5, 301, k, n), dtype)
        for right in both_orders(b, "start"):
            for left in (a, a[::-1, :, ::-1], a[0], a[:, :1]):
                assert "result is small" in why(left, right)
                assert_product(zj.matmul(left, right), left, b.mT)


@pytest.mark.parametrize("shape", [(700, 3, 5, 19), (1, 64, 64, 64), (2, 9, 3000, 19)])
def test_post_ops_meet_their_own_rows(rng, shape):
    batch, m, k, n = shape
    a, b, bias = normal(rng, (batch, m, k)), normal(rng, (batch, k, n)), normal(rng, (n,))
    out = normal(rng, (batch, m + 1, n + 3))[:, :m, :n]
    expected = np.maximum(f64(a) @ f64(b) + bias, 0) + out
    with zj.options(threads=3):
        zj.matmul(a, b, bias=bias, post_ops=["relu", zj.post.add(out)], out=out)
    assert_near(out, expected, scale=k)


def test_a_long_k_is_cut_by_its_shape_alone(vector_width, rng):
    for m, k, n in [(9, 2049, 17), (32, 5000, 64)]:
        a, b = normal(rng, (m, k)), normal(rng, (k, n))
        expected = zj.matmul(a, b)
        assert_product(expected, a, b.T)
        for threads, left, right in zip(
            (1, 3, 7), (*both_orders(a), a), (*both_orders(b), zj.prepack(b, op="matmul")), strict=True
        ):
            with zj.options(threads=threads):
                assert f"{k // 1024} pieces" in why(left, right)
                assert_same_bits(zj.matmul(left, right), expected)


def test_batch_invariance_keeps_k_whole(rng):
    a, b = normal(rng, (32, 5000)), normal(rng, (5000, 32))
    with zj.options(batch_invariant=True):
        assert_same_bits(zj.matmul(a, b)[:1], zj.matmul(a[:1], b))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_edges_of_the_paths_for_larger_products(vector_width, rng, monkeypatch, dtype):
    """Most other tests' plain products are small, and so do not reach these."""
    monkeypatch.setattr(small, "suits", lambda *_: False)
    for m, k, n in [(1, 3, 11), (5, 83, 19), (23, 1, 67), (19, 37, 35)]:
        a, b = normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)
        for right in both_orders(b):
            assert "result is small" not in why(guarded(a), right)
            assert_product(zj.matmul(guarded(a), right), a, b.T)
