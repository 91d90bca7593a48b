"""`zj.simd` inside `zj.kernel`, compiled and simulated, against NumPy."""

import math

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_kernels import both
from tests.support import assert_near, f64, normal
from zenjit import simd

SPECIAL = [0, np.inf, -np.inf, np.nan, 59.9, -59.9, 80, -100, 1e30, 2.5]


@zj.kernel
def elementary(task, x, out):
    i = task * 16
    v = simd.load(x, i, lanes=16)
    results = simd.exp(v), simd.expm1(v), simd.log(v), simd.log1p(v), simd.tanh(v), simd.erf(v), simd.sin(v)
    results = results, (simd.floor(v), simd.rint(v), simd.maximum(v, 0.5), np.sign(v), v**-2, abs(v) ** 0.5, -v / 3)
    for row in range(7):
        simd.store(out[row], i, results[0][row])
        simd.store(out[7 + row], i, results[1][row])


@np.errstate(all="ignore")
def test_elementary_functions(rng):
    x = np.concatenate([normal(rng, 100, scale=3), np.float32(SPECIAL)])
    v = f64(x)
    expected = [f(v) for f in (np.exp, np.expm1, np.log, np.log1p, np.tanh, np.vectorize(math.erf), np.sin, np.floor)]
    expected += [np.rint(v), np.maximum(v, 0.5), np.sign(v), v**-2, abs(v) ** 0.5, -v / 3]
    for out in both(elementary, 7, x, np.zeros((14, len(x)), np.float32)):
        np.testing.assert_allclose(out, np.float32(expected), rtol=5e-7, atol=1e-38)
    alone = np.zeros((14, 1), np.float32)  # its neighbours decide which way `exp` goes, and must not change its bits
    for i in range(96, 100):
        elementary[1](x[i : i + 1], alone)
        assert alone[0, 0] == both(elementary, 7, x, np.zeros((14, len(x)), np.float32))[0][0, i]


@zj.kernel
def across(row, x, out):
    v = simd.load(x[row], 0, lanes=16)
    found = simd.max(v), simd.min(v), simd.argmax(v), simd.argmin(v), simd.sum(v), simd.sum(v > 0)
    found = found, (simd.any(v > 100), simd.all(v > -3), v[row], v[-1], simd.concatenate((v[1::2], v[:8]))[row], len(v))
    for i in simd.unroll(6):
        out[row, i], out[row, 6 + i] = found[0][i], found[1][i]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_across_lanes(rng, dtype):
    x = rng.integers(-4, 128, (16, 16)).astype(dtype)
    x[0], x[1, 5:7] = 3, np.nan if dtype == "float32" else 127
    v, rows = f64(x), np.arange(16)
    expected = [v.max(1), v.min(1), v.argmax(1), v.argmin(1), v.sum(1), (v > 0).sum(1), (v > 100).any(1)]
    expected += [(v > -3).all(1), v[rows, rows], v[:, -1], np.hstack([v[:, 1::2], v[:, :8]])[rows, rows], [16] * 16]
    for out in both(across, 16, x, np.zeros((16, 12))):
        np.testing.assert_array_equal(out.T, expected)


@zj.kernel
def integers(task, x, y, out):
    a, b = simd.load(x, 16 * task, lanes=16), simd.load(y, 16 * task, lanes=16)
    results = a + b, a * b, a // b, a % b, a << b, a >> b, ~a & 15 | b ^ 3, simd.where(a < b, a, 7), simd.minimum(a, b)
    for row in simd.unroll(len(results)):
        simd.store(out[row], 16 * task, results[row])


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@np.errstate(all="ignore")
def test_integers_wrap_and_never_trap(dtype):
    values = np.array([0, 1, -1, 3, -7, 8, 31, 32, 200, 2**31 - 1, -(2**31)]).astype(dtype)
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    expected = a + b, a * b, a // b, a % b, a << b, a >> b, ~a & 15 | b ^ 3, np.where(a < b, a, 7), np.minimum(a, b)
    for out in both(integers, 8, a, b, np.zeros((9, len(a)), dtype)):
        np.testing.assert_array_equal(out, expected)


@zj.kernel
def dots(task, x, out):
    for i in simd.unroll(2):
        a, b = simd.load(x[0], 0, lanes=64), simd.load(x[1], 0, lanes=64)
        a, b = simd.view(a, "int8"), simd.view(b, "int8")
        u, v = simd.view(a, "uint8"), simd.view(b, "uint8")
        simd.store(out[0], 0, simd.dot(simd.dot(1, a, b), u, v))
        simd.store(out[1], 0, simd.dot(simd.dot(i, u, b), a, v))
        simd.store(out[2], 0, simd.dot(0, simd.view(a, "int16"), simd.view(b, "int16")))
    small = simd.astype(a[:32], "bfloat16")
    simd.store(out[3], 0, simd.dot(0.0, small, simd.load(x[1], 0, lanes=32, dtype="bfloat16")))
    simd.store(out[4], 0, simd.lookup(FLOATS, a[:16]) * 2)
    simd.store(out[5], 0, simd.lookup(BYTES, a)[:16] + simd.arange(lanes=16))
    simd.store(out[6], 0, simd.take(x, simd.astype(a[:16], "int32")))


FLOATS, BYTES = [i * 1.5 for i in range(16)], np.arange(16, dtype=np.int8) * -7


def test_dot_steps_and_tables_on_every_tier(rng, isa):
    x = rng.integers(-128, 128, (2, 64), np.int8)
    x[:, :4] = -128
    (a, b), (u, v), (p, q) = (x.view(kind).astype(np.int64) for kind in ("int8", "uint8", "int16"))
    expected = [
        1 + (a * b + u * v).reshape(16, 4).sum(1),
        1 + (u * b + a * v).reshape(16, 4).sum(1),
        (p * q).reshape(16, 2).sum(1),
        (a * b)[:32].reshape(16, 2).sum(1),
        (a[:16] & 15) * 3,
        (a[:16] & 15) * -7 + np.arange(16),
        np.where(a[:16] >= 0, x.ravel()[a[:16]], 0),
    ]
    for out in both(dots, 1, x, np.zeros((7, 16), np.int32)):
        np.testing.assert_array_equal(out, expected)


def add_row(sums, row):
    for j in simd.unroll(sums.shape[1]):
        sums[int(row[0] > 0), j] += simd.load(row, j * simd.lanes(row))


def test_tiles_and_scratch(rng, vector_width):
    @zj.kernel
    def by_sign(task, x, out):
        sums, counts, more = simd.tile((2, 3)), simd.scratch(2, "int32"), simd.scratch((2, 5))
        for row in range(len(x)):
            simd.prefetch(x, (row + 1) * x.shape[1])
            add_row(sums, x[row])
            counts[int(x[row, 0] > 0)] += 1
            simd.store(more, 0, 1.0)
        for i in range(2):
            for j in range(3):
                simd.store(out[task, i], j * simd.lanes(), sums[i, j] / counts[i])

    x = normal(rng, (9, 11))
    for out in both(by_sign, 5, x, np.zeros((5, 2, 11), np.float32)):
        means = [f64(x)[(x[:, 0] > 0) == sign].mean(0) for sign in (False, True)]
        assert_near(out, np.broadcast_to(means, out.shape), ulps=4, scale=1)
