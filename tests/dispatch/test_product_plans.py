"""Which sides, steps and tasks a product gets. tests/api checks the values of the same problems."""

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_narrow_products import BATCHES
from tests.support import normal


def changes_places(*arguments, **keywords):
    return "change places" in zj.explain(*arguments, **keywords).why


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_few_columns_change_places(vector_width, rng, dtype):
    for m, k, n in [(37, 131, 1), (300, 129, 8), (13, 5000, 3)]:
        x, weight = normal(rng, (m, k), dtype), normal(rng, (n, k), dtype)
        for rows in (x, np.asfortranarray(x)):
            for form in (weight, zj.prepack(weight)):
                assert changes_places(zj.linear, rows, form)


def test_a_turned_input_changes_places_for_more_columns(rng):
    x, weight = normal(rng, (300, 201)).T, normal(rng, (45, 300))
    assert changes_places(zj.linear, x, weight) and not changes_places(zj.linear, x.copy(), weight)


@pytest.mark.parametrize(("left", "right"), BATCHES)
def test_batches_change_places(rng, left, right):
    whole, b = normal(rng, (*left[:-2], left[-2] + 30, 64)), normal(rng, right)
    for a in (whole[..., : left[-2], :].copy(), whole[..., :21, :]):  # the rows of the second do not merge
        assert changes_places(zj.matmul, a, b)


def test_many_tiny_matrices_share_tasks(rng):
    with zj.options(threads=3):
        assert zj.explain(zj.matmul, normal(rng, (1001, 3, 5)), normal(rng, (1001, 5, 2))).tasks < 100


def test_activation_order_offsets_and_far_zero_points_keep_the_integer_step(rng):
    codes, scale = rng.integers(0, 16, (40, 200)).astype("uint4"), normal(rng, (40, 7))
    zero_point, index = rng.integers(0, 16, (40, 7)), rng.permutation(200) // 32
    for q in (
        zj.QuantizedArray(codes, scale, zero_point, 32, group_index=index),
        zj.QuantizedArray(codes, scale, None, 32, offset=normal(rng, (40, 7))),
        zj.QuantizedArray(codes, scale, zero_point + 5000, 32),
    ):
        assert zj.explain(zj.linear, normal(rng, (1, 200)), q, quantize_input=True).name.split()[1].startswith("int8+")


def test_large_exact_products_are_cut_into_whole_strips(isa):
    a, b = np.zeros((600, 512), "int4"), zj.prepack(np.zeros((1024, 512), "int4"))
    with zj.options(threads=2):
        found = zj.explain(zj.linear, a, b)
    assert int(found.why.partition("tasks of ")[2].partition("x")[0]) % found.tile[0] == 0 and found.tasks >= 8
