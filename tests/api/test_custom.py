"""`post.custom`."""

import functools
import math
import pickle

import numba
import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, normal
from zenjit import post, simd


@post.custom
def softcap(v):
    return 3 * simd.tanh(v / 3)


@post.custom
def mixture(v):
    inside = (v > -1) & ~(np.float32(2) <= v) | (v == 5)
    smooth = simd.erf(v) + simd.log(1 + simd.exp(v)) + simd.sqrt(simd.abs(v)) + abs(v) ** 1.5 + (1 + v**2) ** -1
    steps = simd.where(inside, 0.1, np.float64(0.3) * -v) + (v > 0) * 2 + ((v > 1) + (v > 2)) * 0.1
    return simd.fma(smooth, simd.sqrt(2), steps) + simd.maximum(v, 0.1) - simd.minimum(simd.minimum(0.2, v), 1e300)


def mixture_in_numpy(v):
    smooth = np.vectorize(math.erf)(v) + np.log1p(np.exp(v)) + np.sqrt(abs(v)) + abs(v) ** 1.5 + 1 / (1 + v**2)
    steps = np.where((v > -1) & (v < 2) | (v == 5), 0.1, -0.3 * v) + (v > 0) * 2 + (1 * (v > 1) + (v > 2)) * 0.1
    return smooth * math.sqrt(2) + steps + np.maximum(v, 0.1) - np.minimum(0.2, v)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_vocabulary_matches_numpy(rng, vector_width, dtype):
    x = np.append(normal(rng, 75, dtype, 2), np.array([5, np.nan], dtype))
    with np.errstate(invalid="ignore"):
        assert_near(zj.apply(x, mixture), mixture_in_numpy(f64(x)), ulps=4, scale=1)


def with_ufuncs(v):
    fraction, whole = np.modf(v)
    chosen = np.logical_or(np.signbit(v), np.True_ & (whole == 2))
    return np.sin(v) * chosen + np.arctan2(fraction, 2) + np.power(1.5, v) + np.floor_divide(v, 0.25) + np.isnan(v)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_takes_ufuncs(rng, dtype):
    x = normal(rng, 75, dtype, 2)
    assert_near(post.custom(with_ufuncs)(x), with_ufuncs(f64(x)), ulps=4, scale=1)


def test_it_records_itself_in_a_jit_function(rng):
    x = normal(rng, (3, 25))
    assert_same_bits(zj.jit(lambda x: softcap(x))(x), softcap(x))


def _calls(rng):
    x, w = normal(rng, (9, 32)), normal(rng, (20, 32))
    gate_up, down, ids = normal(rng, (3, 16, 32)), normal(rng, (3, 32, 8)), rng.integers(0, 3, (9, 2))
    return {
        "linear": (zj.linear, x, w, w[:, 0].copy()),
        "conv2d": (zj.conv2d, normal(rng, (6, 6, 4)), normal(rng, (3, 3, 4, 10))),
        "depthwise": (functools.partial(zj.conv2d, groups=4), normal(rng, (6, 6, 4)), normal(rng, (3, 3, 1, 4))),
        "fused_moe": (zj.fused_moe, x / 8, gate_up, down, ids),
        "gated_mlp": (zj.gated_mlp, x / 8, gate_up[0], down[0]),
        "group_matmul": (zj.group_matmul, x, down, [4, 0, 5]),
    }


@pytest.mark.parametrize("name", ["linear", "conv2d", "depthwise", "fused_moe", "gated_mlp", "group_matmul"])
def test_it_is_fused_into_the_operator(rng, name):
    op, *arguments = _calls(rng)[name]
    plain = f64(op(*arguments))
    with zj.profile() as calls:
        fused = op(*arguments, post_ops=[post.mul(0.5), softcap])
    assert_near(fused, 3 * np.tanh(plain / 6), ulps=4, scale=1)
    assert len(calls.records) == 1


def test_it_may_precede_quantize_and_serves_16_bit_results(rng):
    x = normal(rng, 40, scale=4)
    assert_same_bits(zj.apply(x, softcap, dtype="bf16"), softcap(x).astype(zj.bfloat16))
    assert_same_bits(zj.apply(x, [softcap, post.quantize(0.05)]).codes, zj.quantize(softcap(x), scale=0.05).codes)


GAIN = 2.0
ONES = np.ones(3, np.float32)


def _gain(v):
    return v * GAIN


def test_what_was_decorated_is_what_runs(monkeypatch):
    table = [1.0]
    before = post.custom(lambda v: _gain(v) + table[0])
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    table[0] = 100.0
    after = post.custom(lambda v: _gain(v) + table[0])
    assert (after(ONES)[0], before(ONES)[0], before(f64(ONES))[0]) == (105, 3, 3)


def test_functions_that_differ_slightly_get_their_own_code():
    def pick(index, gain=2.0):
        return post.custom(lambda v: (v * gain, v + 2)[index])

    assert [pick(0)(ONES)[0], pick(1)(ONES)[0]] == [2, 3]
    assert [pick(0, gain)(f64(ONES))[0] for gain in (2.0, 2 + 2**-40)] == [2, 2 + 2**-40]


def test_a_step_pickles_and_may_call_another():
    assert_same_bits(pickle.loads(pickle.dumps(mixture))(ONES), mixture(ONES))
    assert_same_bits(post.custom(lambda v: softcap(2 * v) + v)(ONES), softcap(2 * ONES) + ONES)


def test_other_callables_and_constant_results():
    assert post.custom(numba.njit(lambda v: v + 1))(ONES)[0] == 2
    assert post.custom(functools.partial(simd.maximum, 7))(ONES)[0] == 7
    assert post.custom(lambda v: v > 0)(ONES)[0] == 1
    assert post.custom(lambda v: 4)(ONES)[0] == 4
    with pytest.raises(TypeError, match="function must be a function of one vector, got 'relu'"):
        post.custom("relu")


_jitted = numba.njit(lambda v: v)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: v if v > 0 else 0, "use simd.where"),
        (lambda v: max(v, 0), "simd.maximum"),
        (lambda v: np.gcd(v, v), "np.gcd does not take a vector"),
        (lambda v: np.add.reduce(v), "np.add does not take a vector in this way"),
        (lambda v: np.clip(v, 0, 1), "NumPy does not take a vector"),
        (lambda v: math.tanh(v), "not one number"),
        (lambda v: simd.cot(v), "AttributeError: .* no attribute 'cot'"),
        (lambda v: v * missing, "NameError: name 'missing'"),  # noqa: F821
        (lambda v: v + ONES, "post.add"),
        (lambda v: ONES * v, "post.mul"),
        (lambda v: v + "1", "real number, got str"),
        (lambda v: v + 1j, "real number, got complex"),
        (lambda v: v**v, "exponent must be a constant"),
        (lambda v: v**0.3, "multiple of 0.5"),
        (lambda v: v % 2, "unsupported operand"),
        (lambda v: v[0], "all elements alike"),
        (lambda v: v > 0 & v, "each in parentheses"),
        (lambda v: simd.where(v, 1, 2), "comparison first"),
        (lambda v: simd.fma(v, v), r"takes \(a, b, c\), got 2"),
        (lambda v: v / simd.sum(v), "simd.sum is for @njit loops"),
        (lambda v: _jitted(v), "@njit function cannot be called"),
        (lambda v: None, "must return a vector, but returned NoneType"),
        (lambda v, w: v, "missing 1 required positional argument: 'w'"),
    ],
)
def test_a_mistake_gets_a_short_error_with_its_line(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        post.custom(function)
    _, place, source = str(caught.value).splitlines()
    assert place == f'  File "{__file__}", line {function.__code__.co_firstlineno}' and "(lambda v" in source
    assert len(caught.traceback) == 2 and caught.value.__context__ is None
    with pytest.raises(TypeError, match="only in compiled code"):  # the recording has ended
        simd.exp(1.0)


def test_the_line_is_the_innermost_of_the_users():
    def helper(v):
        return v // 2

    def outer(v):
        return helper(v)

    with pytest.raises(TypeError, match=r"cannot compile outer: .*\n.*\n    return v // 2$"):
        post.custom(outer)
    with pytest.raises(TypeError, match=r"\n    def forgetful\(v\):$"):

        @post.custom
        def forgetful(v):
            simd.exp(v)
