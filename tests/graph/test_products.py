"""Packing, epilogues, siblings and gated MLPs."""

import gc
import weakref

import numpy as np
import pytest

import zenjit as zj
from zenjit._graph.constants import Constant

from .fused import check, nodes_of, normal

X, Y = normal(6, 32), normal(6, 32, seed=1)
W, V, U = (normal(32, 32, seed=seed) / 6 for seed in range(3))
B, C = normal(32), normal(32, seed=1)
FILTER = normal(3, 3, 16, 16) / 12


def packs_of(jitted):
    return [v.buffer.array for node in nodes_of(jitted) for v in node.reads if v.dtype == "uint8"]


@pytest.mark.parametrize("weight", [lambda: W, lambda: W.T, lambda: W[:, ::2], lambda: W * 2])
def test_a_constant_weight_is_packed_once_for_all_shapes(weight):
    def product(x):
        return x @ weight()

    assert check(product, X, steps="matmul")[0]["right"]
    jitted, packs = zj.jit(product), []
    for rows in (6, 5):
        jitted(X[:rows])
        packs += packs_of(jitted)
    assert len(packs) == 2 and np.shares_memory(*packs)


def test_no_plain_copy_of_a_packed_weight_is_kept():
    jitted = zj.jit(lambda x: x @ W + x @ (V * 2))
    jitted(X)
    gc.collect()
    constants = [shared.value for shared in jitted._constants._shared.values()]
    constants = [c.array for c in (*constants, *jitted._constants._by_content.values()) if isinstance(c, Constant)]
    assert constants and all(np.shares_memory(array, W) for array in constants if array.dtype == np.float32)
    pack = weakref.ref(packs_of(jitted)[0])
    del constants
    jitted.clear()
    gc.collect()
    assert pack() is None


def test_a_vector_is_not_packed():
    assert not check(lambda x: x @ B, X, steps="matmul")[0]["right"]
    assert not check(lambda x: x @ W[:, :1], X, steps="matmul")[0]["right"]


def test_a_weight_on_the_left_of_a_vector():
    for x in (C, C[:, None]):
        assert check(lambda x: np.maximum(W @ x + B.reshape(x.shape), 0), x, steps="linear")[0]["right"]


def test_integer_weights_are_packed_and_stay_exact():
    x, w = (X * 30).astype(np.uint8), (W * 200).astype(np.int8)
    jitted = zj.jit(lambda x: zj.matmul(x, w) + 1)
    np.testing.assert_array_equal(jitted(x), x.astype(np.int32) @ w + 1)
    assert nodes_of(jitted)[0]["right"]


def reused(x, y):
    h = x @ W
    return np.where(h > y, h * h, y - h)


def in_place(x, y):
    h = x @ W
    h += B
    np.maximum(h, 0, out=h)
    y += h
    return ()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.maximum(x @ W + B, 0) + y,
        lambda x, y: ((x @ W).reshape(6, 4, 8).transpose(1, 0, 2) * y.reshape(6, 4, 8).swapaxes(0, 1)).swapaxes(0, 1),
        reused,
        in_place,
    ],
)
def test_a_formula_becomes_an_epilogue(function):
    check(function, X, Y, steps="matmul")


def test_the_later_product_takes_the_sum_of_two():
    check(lambda x, y: np.maximum(x @ W + y @ V, 0), X, Y, steps="matmul matmul")


def test_a_value_that_is_read_elsewhere_is_kept():
    def function(x):
        h = x @ W + B
        return h * 2, h

    check(function, X, steps="matmul formula")


def test_an_epilogue_does_not_pass_a_write():
    def function(x, y):
        h = x @ W
        x[...] = 0
        g = h + y
        y[...] = 1
        return g * y

    check(function, X, Y)


def test_an_epilogue_keeps_types():
    x, large = np.float32(np.rint(X * 30)), np.full(32, 2**24 + 1, np.int32)
    eye = np.eye(32, dtype=np.float32)
    for function in (
        lambda x: ((x @ eye).astype(np.int32) + large - 2**24).astype(np.float32),
        lambda x: (x @ eye + np.full(32, 1e-12) - x).astype(np.float32),
        lambda x: (x @ eye / 7).astype(np.float16).astype(np.float32),
    ):
        check(function, x, tolerance=0, wide=False)


def test_zenjits_own_steps_join_the_epilogue():
    def function(x):
        return zj.quantize(zj.apply(x @ W, zj.post.leaky_relu(0.5)), scale=0.05).codes

    check(function, X, steps="matmul", tolerance=0, wide=False)


def test_convolutions_between_transposes_need_no_copy():
    mean, var, gain = normal(16) + 1, normal(16) ** 2 + 0.5, normal(16, seed=1)

    def nchw(function, x, *arguments, **keywords):
        return function(x.transpose(0, 2, 3, 1), *arguments, **keywords).transpose(0, 3, 1, 2)

    def function(image):
        x = np.maximum(nchw(zj.conv2d, image.transpose(0, 3, 1, 2), FILTER, padding=1), 0)
        y = zj.batch_norm(nchw(zj.conv2d, x, FILTER, padding=1), mean, var, gain, mean, axis=1)
        return nchw(zj.max_pool2d, np.maximum(x + y, 0), 2).transpose(0, 2, 3, 1)

    nodes = check(function, normal(1, 4, 4, 16), steps="conv2d conv2d max_pool2d")
    assert nodes[0]["packed"] and nodes[1]["packed"]


def test_a_border_of_zeros_becomes_padding():
    def padded(widths, **keywords):
        return lambda x: zj.conv2d(np.pad(x, widths, **keywords), FILTER, stride=2)

    x, around = normal(1, 4, 4, 16), [(0, 0), (1, 2), (0, 1), (0, 0)]
    check(padded(around), x, steps="conv2d")
    for function in (padded(around, constant_values=1), padded(around, mode="edge"), padded([(1, 0), *around[1:]])):
        assert len(check(function, x)) > 1


def test_batch_norm_subtracts_a_large_mean_first():
    one, mean, var = np.ones((1, 1), np.float32), np.float32([10000]), np.float32([0.09])
    x = np.float32([[9999.5], [10000], [10001]])
    check(lambda x: zj.batch_norm(x @ one, mean, var), x, steps="matmul", tolerance=1e-6)


def test_siblings_are_one_product():
    def function(x):
        return (x @ W + B) * zj.softmax(zj.linear(x, V)) + zj.softmax((x @ U[:, :16] + C[:16])[:, :1])

    names = [node.operator.name for node in check(function, X)]
    assert names.count("linear") + names.count("matmul") == 2  # the first has an epilogue of its own
    check(lambda x: zj.attention(x @ W + B, x @ V, zj.linear(x, U, C)), X, steps="linear attention")


def test_the_readers_of_siblings_may_be_siblings():
    def function(x):
        h = x @ W
        return zj.attention(h @ W, h @ V, x @ U)

    check(function, X, steps="linear linear attention")


def test_products_on_either_side_of_a_write_are_not_siblings():
    def function(x):
        q = x @ W
        x[0] = 0
        return zj.attention(q, x @ V, x @ U)

    check(function, X, steps="matmul copy linear attention")


def silu(x):
    return x / (1 + np.exp(-x))


BOTH = np.hstack([W, V])


def halves(x, weight=BOTH, swapped=False):
    gate, up = np.split(zj.matmul(x, weight), 2, -1)[:: -1 if swapped else 1]
    return (silu(gate) * up) @ U


def test_gated_mlps():
    check(lambda x: x + (silu(x @ W + B) * zj.linear(x, V)) @ U + C, X, steps="gated_mlp")
    assert all(check(halves, X, steps="gated_mlp")[0]["forms"][1:])
    check(halves, X, BOTH, steps="gated_mlp")
    packed = zj.prepack(BOTH, "matmul")
    check(lambda x: halves(x, packed), X, steps="gated_mlp")


def test_what_only_resembles_a_gated_mlp():
    check(lambda x: halves(x, swapped=True), X, absent="gated_mlp")
    check(lambda x: (silu(x @ W) * (x @ V)) @ U[:, :16], X, absent="gated_mlp")
    check(lambda x, y: (silu(x @ W) * (y @ V)) @ U, X, Y, absent="gated_mlp")
