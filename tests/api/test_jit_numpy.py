"""Plain NumPy under `jit`: what a user sees of its types, its aliasing and its errors."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, f64, normal

GLOBAL = np.zeros(3, np.float32)


def branch(x):
    return x if x.sum() > 0 else -x


def into_new_array(x):
    np.zeros(3, np.float32)[:] = x


def into_global(x):
    np.add(GLOBAL, x, out=GLOBAL)


REFUSED = {
    "branch": (branch, "np.where"),
    "new array": (into_new_array, "np.zeros_like"),
    "global": (into_global, "pass it in"),
    "float": (lambda x: float(x[0]), "convert it outside"),
    "item": (lambda x: x.max().item(), "convert it outside"),
    "round": (lambda x: round(x[0]), "convert it outside"),
    "bound": (lambda x: x[: x.argmax()], "Python int"),
    "asarray": (lambda x: np.asarray(x), "like=x"),
    "mask": (lambda x: x[x > 0], "np.where"),
    "nonzero": (lambda x: x.nonzero(), "np.where"),
    "unique": (lambda x: np.unique(x), "depends on the data"),
    "where": (lambda x: np.where(x > 0), "np.where(mask, x, fill)"),
    "repeat": (lambda x: np.repeat(x, x.astype(int)), "as a tuple"),
    "roll": (lambda x: np.roll(x, x.argmax()), "np.arange(n) - shift"),
    "complex number": (lambda x: x * 1j, "two arrays"),
    "complex type": (lambda x: x.astype(np.complex64), "two arrays"),
    "strings": (lambda x: x.astype(str), "booleans, integers or floats"),
    "function": (lambda x: np.fft.rfft(x), "outside the function"),
    "method": (lambda x: x.tobytes(), "outside the function"),
    "reduce": (lambda x: np.subtract.reduce(x), "outside the function"),
    "pad": (lambda x: np.pad(x, 1, "median"), "reflect"),
    "norm": (lambda x: np.linalg.norm(x[None], 2), "outside the function"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_shows_the_line_and_the_way_round(name):
    function, remedy = REFUSED[name]
    with pytest.raises(TypeError) as caught:
        zj.jit(function)(np.ones(3, np.float32))
    problem, place, code = str(caught.value).splitlines()
    number = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    assert remedy in problem and place.endswith(f'test_jit_numpy.py", line {number}')
    with open(__file__) as source:
        assert code.strip() == source.readlines()[number - 1].strip()
    assert not GLOBAL.any()


def test_python_numbers_are_weak():
    x = np.array([0, 100, 255], np.uint8)
    wrapped, halves, below = zj.jit(lambda x: (x + 200, x / 2, x < 300))(x)
    assert (wrapped.dtype, wrapped.tolist()) == (np.uint8, [200, 44, 199])
    assert (halves.dtype, halves.tolist()) == (np.float64, [0, 50, 127.5])
    assert below.tolist() == [True] * 3
    with pytest.raises(OverflowError):
        zj.jit(lambda x: x + 300)(x)


def test_a_write_shows_through_views_but_not_through_copies_or_scalars():
    def function(x):
        view, copy, first = x.reshape(-1), x.T.reshape(-1), x[0, 0]
        total = first
        total += 1
        x += 10
        return view, copy, first, total

    x = np.arange(4).reshape(2, 2)
    view, copy, first, total = zj.jit(function)(x)
    assert (view.tolist(), copy.tolist(), x.tolist()) == ([10, 11, 12, 13], [0, 2, 1, 3], [[10, 11], [12, 13]])
    assert (first, total, type(total)) == (0, 1, np.int64)


def test_narrow_floats_are_summed_in_float32(rng):
    x = normal(rng, (3000, 2), "bfloat16") + zj.bfloat16(4)
    mean, variance = zj.jit(lambda x: (x.mean(0), x.var(0)))(x)
    assert mean.dtype == variance.dtype == zj.bfloat16
    assert_near(mean, f64(x).mean(0), ulps=8)
    assert_near(variance, f64(x).var(0), ulps=8)


def test_scipys_ufuncs(rng):
    special = pytest.importorskip("scipy.special")
    x = normal(rng, 50, scale=3)
    erf, expit = zj.jit(lambda x: (special.erf(x), special.expit(x)))(x)
    assert_near(erf, special.erf(f64(x)), ulps=4)
    assert_near(expit, special.expit(f64(x)), ulps=4)
    with pytest.raises(TypeError, match="gammaln"):
        zj.jit(lambda x: special.gammaln(x))(x)


def test_a_product_into_its_own_input():
    x, flip = np.arange(9, dtype=np.float32), np.eye(9, dtype=np.float32)[::-1]
    zj.jit(lambda x: np.matmul(x, flip, out=x))(x)
    assert x.tolist() == list(range(9))[::-1]
