import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, guarded
from tests.support.genomics_reference import correlations, packed
from zenjit.genomics import ccc, ccc_tally


def test_worked_example():
    assert ccc_tally([[0, 1, 3]], [[1, 3, 3]]).tolist() == [[[[2, 4], [0, 6]]]]
    assert ccc([[0, 1, 3]], [[1, 3, 3]])[0, 0, 1, 1] == pytest.approx(2 / 3, abs=1e-15)


@pytest.mark.parametrize("missing", [False, True])
def test_against_the_definition(isa, rng, missing):
    for i, j, fields in [(1, 1, 1), (5, 19, 203), (7, 3, 20_001)]:
        left, right = (rng.integers(0, 4, (n, fields), np.uint8) for n in (i, j))
        left[0] = 2
        tally, metric = correlations(left, right, missing)
        assert_same_bits(ccc_tally(guarded(left), guarded(right), missing=missing), tally)
        arguments = guarded(packed(left)), guarded(packed(right))
        np.testing.assert_allclose(ccc(*arguments, missing=missing, fields=fields), metric, rtol=1e-14)


@pytest.mark.parametrize("missing", [False, True])
def test_one_side_is_mirrored(rng, missing):
    codes = rng.integers(0, 4, (700, 90), np.uint8)
    for threads in (1, 3):
        with zj.options(threads=threads):
            assert_same_bits(ccc_tally(codes, missing=missing), correlations(codes, codes, missing)[0])
    assert_same_bits(ccc(codes[:40], missing=missing), ccc(codes[:40], codes[:40].copy(), missing=missing))


def test_empty_and_strided_inputs(rng):
    codes = rng.integers(0, 4, (6, 50))
    assert_same_bits(ccc_tally(codes.T, codes.T[::-2]), correlations(codes.T, codes.T[::-2], False)[0])
    assert ccc_tally(codes[:0], codes).shape == (0, 6, 2, 2)
    assert_same_bits(ccc(codes[:, :0]), np.zeros((6, 6, 2, 2)))


def test_memory_does_not_grow_with_the_fields():
    codes = np.zeros((64, 250_000), np.uint8)
    ccc_tally(codes[:, :10], fields=40)
    tracemalloc.start()
    assert ccc_tally(codes, fields=1_000_000)[3, 5].tolist() == [[4_000_000, 0], [0, 0]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < codes.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"left": [[0, 4]]}, ValueError, r"left\[0\] holds a code outside"),
        ({"right": [[0, 1], [-1, 0]]}, ValueError, r"right\[1\] holds a code outside"),
        ({"right": [[0, 1, 2]]}, ValueError, "fields must match"),
        ({"left": [0, 1]}, ValueError, r"\[vectors, fields\]"),
        ({"left": [[0.0, 1.0]]}, TypeError, "left has dtype float64"),
        ({"left": np.zeros((1, 2), np.uint8), "fields": 9}, ValueError, "fields is 9"),
        ({"left": np.broadcast_to(np.uint8(0), (1, 2**29))}, ValueError, "overflow int32"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        ccc_tally(**{"left": [[0, 1]]} | arguments)
