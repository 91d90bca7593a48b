"""The fusions around a decoder's products and its cache. Each must keep every bit."""

from unittest import mock

import numpy as np
import pytest

import zenjit as zj
from tests.graph.fused import name_of, nodes_of, normal
from tests.support import assert_same_bits
from zenjit._graph import passes
from zenjit._graph.passes import inputs, stores

GAIN = normal(64)
Q, K, V = (zj.prepack(zj.quantize(normal(n, 64, seed=1), "int4", block_size=32)) for n in (200, 64, 65))
UP = zj.prepack(zj.quantize(normal(200, 64, seed=2), "int4", block_size=32))


def project(x, weight, **keywords):
    return zj.linear(x, weight, quantize_input=True, **keywords)


def check(function, *arguments, steps):
    """Returns the plans. Results and written arguments must have the bits that they have without these fusions."""

    def run(jitted):
        copies = [x.copy() for x in arguments]
        return [*(jitted(*copies) or ()), *copies]

    with mock.patch.object(passes, "PASSES", [p for p in passes.PASSES if p not in (inputs.share, stores.fuse)]):
        expected = run(zj.jit(function))
    for threads in 1, 3:
        with zj.options(threads=threads):
            for pair in zip(run(jitted := zj.jit(function)), expected, strict=True):
                assert_same_bits(*pair)
    assert [name_of(node) for node in nodes_of(jitted)] == steps.split()
    return [node.plan() for node in nodes_of(jitted)]


@pytest.mark.parametrize("rows", [1, 700])
def test_a_norm_its_rounding_and_three_products_are_two_phases(rows):
    def function(x):
        x = zj.rms_norm(x, GAIN)
        return [project(x, weight) for weight in (Q, K, V)]

    (plan,) = check(function, normal(rows, 64), steps="linear")
    assert len(plan.phases) == 2 and plan.dims["n"] == 329 and plan.flops == 2 * rows * 64 * 329


def test_siblings_of_other_formats_and_a_norm_that_is_returned():
    floats = zj.prepack(normal(48, 64))

    def function(x):
        x = zj.rms_norm(x, GAIN)
        return project(x, Q), zj.linear(x, floats), zj.linear(x, floats, precision="int16"), x

    assert len(check(function, normal(2, 300, 64), steps="linear")[0].phases) == 3


def test_a_sibling_that_needs_another_waits_for_it():
    def function(x):
        return [project(x, Q, post_ops="silu") * project(x, UP)]

    assert len(check(function, normal(300, 64), steps="linear")[0].phases) == 3


def test_a_norm_that_adds_to_an_argument():
    def function(x, residual):
        return [project(zj.fused_add_rms_norm(x, residual, GAIN), K)]

    check(function, normal(300, 64), normal(300, 64, seed=1), steps="linear")


def test_a_norm_before_a_gated_mlp():
    down = zj.prepack(zj.quantize(normal(64, 32), "int4", block_size=32))
    check(
        lambda x: [x + zj.gated_mlp(zj.rms_norm(x, GAIN), K, down, quantize_input=True)],
        normal(300, 64),
        steps="gated_mlp",
    )


def test_nothing_moves_past_a_write_or_a_read():
    def changed(x):
        first = project(x, K)
        x *= 2
        return first, project(x, K)

    def read_early(x):
        y = zj.rms_norm(x, GAIN)
        return zj.softmax(y), project(y, K)

    def overwritten(x):
        y = zj.rms_norm(x, GAIN)
        x *= 2
        return [project(y, K)]

    def in_other_rows(x):
        return [project(zj.rms_norm(x.reshape(-1, 128)).reshape(-1, 64), K), project(zj.rms_norm(x)[::-1], K)]

    check(changed, normal(300, 64), steps="linear formula linear")
    check(read_early, normal(300, 64), steps="rms_norm softmax linear")
    check(overwritten, normal(300, 64), steps="rms_norm formula linear")
    check(in_other_rows, normal(300, 64), steps="rms_norm linear rms_norm linear")


@pytest.mark.parametrize(("dtype", "tokens"), [("float16", 1), ("float16", 400), ("float32", 400)])
def test_rope_writes_the_cache(dtype, tokens):
    """Some places come twice, and the last value must stay."""

    def function(cache, k, v, cos, sin, places):
        cache[0][:, :, places] = zj.rope(k, cos, sin).swapaxes(1, 2)
        cache[1][:, :, places] = v

    arrays = normal(2, tokens, 3, 40), normal(2, 3, tokens, 40), *normal(2, tokens, 1, 20)
    places = np.random.default_rng(0).integers(-50, 50, tokens)
    check(function, normal(2, 2, 3, 50, 40, dtype=dtype), *arrays, places, steps="rope scatter")
    with pytest.raises(IndexError, match="out of bounds"):
        zj.jit(function)(cache := np.zeros((2, 2, 3, 50, 40), dtype), *arrays, places + 100)
    assert not cache.any()


def test_a_rope_of_the_cache_itself_or_by_columns_stays_apart():
    def moved(cache, cos, sin, places):
        cache[places] = zj.rope(cache, cos, sin)

    def by_columns(cache, x, cos, sin, places):
        cache[:, places] = zj.rope(x, cos, sin)

    check(moved, normal(8, 8), *normal(2, 4), np.arange(8)[::-1], steps="rope scatter")
    check(by_columns, normal(8, 8), normal(8, 8, seed=1), *normal(2, 4), np.arange(8)[::-1], steps="rope scatter")


def test_plain_values_beside_arrays_keep_their_traces_apart():
    function, x = zj.jit(lambda x, n=2, flip=None: x[::-1] if flip else x + (5 if n is True else n)), np.arange(3.0)
    for _ in range(2):
        found = (
            function(x, 1),
            function(x, True),
            function(x, n=1),
            function(x, flip=1),
            function(n=x, x=x),
            function(x),
        )
        assert np.array_equal(found, [x + 1, x + 5, x + 1, x[::-1], 2 * x, x + 2])
