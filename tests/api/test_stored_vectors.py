"""Vectors in the containers, generators and parallel loops of a user's `@njit` function."""

import numba
import numpy as np
import pytest
from numba import prange, typed

from zenjit import simd

LANES = simd.lanes()
X = np.arange(8 * LANES, dtype=np.float32)
ROWS = X.reshape(8, LANES)


def test_containers_hold_vectors_and_python_gets_arrays():
    @numba.njit
    def stored(x):
        listed = [simd.load(x, LANES * i) for i in range(8)]
        pairs, named, array = typed.List(), {}, np.full(8, listed[0])
        for i in range(8):
            pairs.append((np.int8(i), listed[i]))
            named[i], array[i] = listed[i], listed[i]

        def total(i):
            return pairs[i][1] + named[i] + array[i]

        return [total(i) for i in range(8)], [v > 10 for v in listed], (1, listed[3])

    totals, masks, (_, one) = stored(X)
    assert np.array_equal(totals, 3 * ROWS) and np.array_equal(masks, ROWS > 10)
    assert one.dtype == np.float32 and masks[0].dtype == bool and np.array_equal(one, ROWS[3])


def test_a_generator_keeps_a_vector():
    @numba.njit
    def running(x):
        total = 0.0
        for i in range(0, x.size, simd.lanes(x)):
            total += simd.load(x, i)
            yield total

    x = X.astype(np.float64)
    assert np.array_equal(list(running(x)), x.reshape(-1, simd.lanes(x)).cumsum(0))


def test_vectors_cross_a_parallel_loop():
    @numba.njit(parallel=True)
    def totals(x):
        first, total, product = simd.load(x, 0), 5.0, 1.0
        odd = first > 2
        for i in prange(8):
            total += simd.load(x, LANES * i)
            product *= simd.where(odd, 2.0, first)
        return total, product

    total, product = totals(X)
    assert np.array_equal(total, 5 + ROWS.sum(0)) and np.array_equal(product, np.minimum(ROWS[0], 2) ** 8)


@pytest.mark.parametrize("function", [lambda x: len({simd.load(x, 0)}), lambda x: np.asarray(simd.load(x, 0))])
def test_what_cannot_hold_a_vector_is_refused(function):
    with pytest.raises(numba.TypingError, match=r"vector\(float32"):
        numba.njit(function)(X)
