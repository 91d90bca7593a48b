"""What a call remembers holds all that its result depends on."""

import array
import mmap
from contextlib import nullcontext

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_product, assert_same_bits, normal

X = normal(np.random.default_rng(0), (1, 4, 4, 8))
FILTER, Q = X[0, :2, :2, :, None], zj.QuantizedArray(X.astype(np.int8), 0.5)

NUMBERS = {
    "rms_norm": lambda v: zj.rms_norm(X, eps=v),
    "layer_norm": lambda v: zj.layer_norm(X, eps=v),
    "batch_norm": lambda v: zj.batch_norm(X, X[0, 0, 0], abs(X[0, 0, 1]), eps=v),
    "integer.layer_norm": lambda v: zj.integer.layer_norm(Q, eps=v, scale=0.1).codes,
    "integer.add": lambda v: zj.integer.add(Q, Q, scale=v).codes,
    "attention": lambda v: zj.attention(X, X, X, scale=v),
    "quantize": lambda v: zj.quantize(X, scale=v).codes,
    "post.mul": lambda v: zj.apply(X, zj.post.mul(v)),
    "post.elu": lambda v: zj.apply(X, zj.post.elu(v)),
}


class Dial:
    """A number that can be turned, and is hashed by identity."""

    shape, dtype, value = (), np.dtype("float32"), 0.25

    def __float__(self):
        return self.value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value, np.float32)


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("kind", ["array", "tensor", "object"])
def test_a_number_that_changes_is_read_again(name, kind):
    number = Dial() if kind == "object" else np.array(0.25, np.float32)
    given = pytest.importorskip("torch").from_numpy(number) if kind == "tensor" else number
    first = NUMBERS[name](given)
    if kind == "object":
        number.value = 5.0
    else:
        number.fill(5)
    assert_same_bits(NUMBERS[name](given), NUMBERS[name](np.float32(5)))
    assert not np.array_equal(first, NUMBERS[name](given))


INTEGERS = {
    "axis": lambda v: zj.softmax(X, v),
    "a norm's axis": lambda v: zj.rms_norm(X, axis=v),
    "window": lambda v: zj.attention(X, X, X, window=v),
    "top_k": lambda v: zj.route(X, v),
    "stride": lambda v: zj.conv2d(X, FILTER, stride=(1, v)),
    "dilation": lambda v: zj.conv2d(X, FILTER, dilation=(v, 1)),
    "padding": lambda v: zj.conv2d(X, FILTER, padding=((0, v), (0, 0))),
    "kernel_size": lambda v: zj.max_pool2d(X, (2, v)),
    "a pool's padding": lambda v: zj.avg_pool2d(X, 2, padding=(v, 0)),
    "block_size": lambda v: zj.quantize(X, block_size=(v, -1)),
    "block_size with a scale": lambda v: zj.quantize(X[0, :1, 0], block_size=(v, -1), scale=0.5),
}


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("equal", [1.0, True, np.float32(1)])
def test_what_only_equals_an_integer_is_refused_before_and_after_it(name, equal):
    for value in (equal, 1, equal):
        with pytest.raises(TypeError, match="integer") if value is equal else nullcontext():
            INTEGERS[name](value)


def test_what_only_equals_a_flag_is_refused_after_it():
    zj.softmax(X, log=True)
    with pytest.raises(TypeError, match="log must be True or False"):
        zj.softmax(X, log=1.0)


def test_zeros_of_either_sign():
    x = np.ones((1, 8), np.float32)
    for zero in (0.0, -0.0, 0.0):
        assert (np.signbit(zj.apply(x, zj.post.mul(zero))) == np.signbit(zero)).all()
        assert (np.signbit(zj.apply(-x, zj.post.leaky_relu(zero))) != np.signbit(zero)).all()
    for eps in (-0.0, 0.0):
        assert (zj.batch_norm(x, 0 * x[0], -0.0 * x[0], eps=eps) == np.inf).all()


def near_twins(rng):
    """Weights that differ only where a sample is unlikely to look."""
    first = normal(rng, (256, 64))
    second = first.copy()
    second[5:8] += 1
    return first, second


def test_a_closed_map_does_not_lend_its_pack_to_the_next(rng, tmp_path):
    x, closed = normal(rng, (3, 64)), []
    for i, weight in enumerate(near_twins(rng) * 3):
        weight.tofile(tmp_path / str(i))
        with open(tmp_path / str(i), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            result = zj.linear(x, np.frombuffer(pages, np.float32).reshape(256, 64), const_weights=True)
        closed.append(pages)
        assert_product(result, x, weight)


@pytest.mark.parametrize("buffer", [bytearray(), array.array("B")], ids=["bytearray", "array"])
def test_a_buffer_that_is_emptied_and_filled_again(rng, buffer):
    x = normal(rng, (3, 64))
    for weight in near_twins(rng) * 3:
        del buffer[:]
        buffer.extend(weight.tobytes())
        assert_product(zj.linear(x, np.frombuffer(buffer, np.float32).reshape(256, 64), const_weights=True), x, weight)


def test_a_tensor_that_is_resized_and_filled_again(rng):
    torch = pytest.importorskip("torch")
    x, tensor = normal(rng, (3, 64)), torch.empty(256, 64)
    for weight in near_twins(rng):
        tensor.resize_(0).resize_(256, 64).copy_(torch.from_numpy(weight))
        assert_product(zj.linear(x, tensor, const_weights=True), x, weight)


def test_the_weight_cache_counts_its_bytes_as_entries_come_and_go(rng):
    zj.weight_cache.clear()
    x, weights = normal(rng, (3, 64)), [normal(rng, (64, 64)) for _ in range(8)]
    size = zj.prepack(weights[0]).nbytes
    with zj.options(weight_cache_bytes=5 * size):
        for i in range(8):
            zj.linear(x, weights[i], const_weights=True)
        assert zj.weight_cache.info()[2:4] == (5, 5 * size)
        zj.weight_cache.invalidate(weights[3])
        del weights[6:]
        assert zj.weight_cache.info()[2:4] == (2, 2 * size)
