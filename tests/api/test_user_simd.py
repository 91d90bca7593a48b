"""`zj.simd` in users' own `@njit` functions."""

import math
import textwrap

import numba
import numpy as np
import pytest

from tests.support import ACTIVATIONS, assert_near, f64, guarded, normal, run_python
from zenjit import simd

FLOATS = ["float32", "float64"]


def everything(x, out):
    for i in range(0, x.size, simd.lanes(x)):
        v = simd.load(x, i)
        results = (
            simd.exp(v),
            simd.log(v),
            simd.tanh(v),
            simd.erf(v),
            simd.sqrt(v),
            simd.abs(v),
            simd.minimum(v, 0.1),
            simd.maximum(1, v),
            simd.fma(v, v, 0.1),
            simd.where((v > 0) & ~(v >= 2), 0.1, -3),
            2 / -(v**2),
        )
        for row in range(len(results)):
            simd.store(out[row], i, results[row])


@np.errstate(all="ignore")
def everything_in_numpy(x):
    plain = [np.exp(x), np.log(x), np.tanh(x), np.vectorize(math.erf)(x), np.sqrt(x), abs(x)]
    return [
        *plain,
        np.minimum(x, 0.1),
        np.maximum(1, x),
        x * x + 0.1,
        np.where((x > 0) & (x < 2), 0.1, -3),
        2 / -(x**2),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_function_matches_numpy(rng, dtype):
    x = np.concatenate([normal(rng, 200, dtype, 3), np.array([0, np.inf, -np.inf, np.nan, 80], dtype)])
    out = guarded(np.zeros((11, x.size), dtype))
    numba.njit(everything)(guarded(x), out)
    assert_near(out, everything_in_numpy(f64(x)), ulps=4)


def test_fastmath_does_not_undo_the_elementary_functions(rng):
    @numba.njit(fastmath=True)
    def loose(x, out):
        scalars = simd.exp(x[0]), simd.tanh(x[0]), simd.erf(x[0]), simd.log(x[0])
        simd.store(out, 0, simd.exp(simd.load(x, 0)))
        return scalars

    x, out = np.float32([1.3, -7.2, 20.5, 0.4]), np.zeros(4, np.float32)
    scalars = loose(x, out)
    assert_near(out, np.exp(f64(x)))
    assert_near(np.float32(scalars), [f(float(x[0])) for f in (math.exp, math.tanh, math.erf, math.log)], ulps=4)


@numba.njit
def moved(source, start, destination, to):
    simd.store(destination, to, simd.load(source, start, -1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("at", ["start", "end"])
def test_no_index_leaves_the_array(dtype, at):
    lanes = simd.lanes(dtype)
    far = [sign * (2**bits + step) for sign in (1, -1) for bits in (31, 32, 61, 62) for step in (-1, 0, 1)]
    for size in (0, 1, lanes - 1, lanes, 2 * lanes + 1):
        x, vector = guarded(np.arange(size, dtype=dtype), at), np.zeros(lanes, dtype)
        for index in [*range(-lanes - 2, size + 3), *far, 2**63 - 1, 2**63 - lanes, -(2**63)]:
            moved(x, index, vector, 0)
            assert vector.tolist() == [i if 0 <= i < size else -1 for i in range(index, index + lanes)]
            out = guarded(np.zeros(size, dtype), at)
            moved(np.arange(1, lanes + 1, dtype=dtype), 0, out, index)
            assert out.tolist() == [i - index + 1 if 0 <= i - index < lanes else 0 for i in range(size)]


def test_a_huge_unsigned_index_is_past_the_end():
    out = np.zeros(2, np.float32)
    moved(np.ones(4, np.float32), np.uint64(2**64 - 1), out, np.uint8(0))
    assert out.tolist() == [-1, -1]


def test_load_takes_a_read_only_matrix_and_store_converts(rng):
    x, out = normal(rng, (2, 2), "float64"), np.zeros(2, np.float32)
    x.flags.writeable = False
    moved(x, 1, out, 0)
    assert_near(out, x.flat[1:3])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_total_may_start_as_a_number(rng, dtype):
    @numba.njit
    def totals(x):
        squares, exps, positive = 0.0, 0, 0
        for i in range(0, x.size, simd.lanes(x)):
            v = simd.load(x, i)
            squares = simd.fma(v, v, squares)
            exps += simd.exp(simd.load(x, i, -np.inf))
            positive += simd.sum(v > 0)
        return simd.sum(squares), simd.sum(exps), positive

    for size in (0, 37):
        x = normal(rng, size, dtype)
        assert_near(np.array(totals(x), dtype), [(f64(x) ** 2).sum(), np.exp(f64(x)).sum(), (x > 0).sum()], ulps=4)


def test_vectors_pass_between_functions_and_work_under_prange(rng):
    @numba.njit
    def silu(v):
        return v / (1 + simd.exp(-v))

    @numba.njit(parallel=True)
    def rows(x, out):
        for row in numba.prange(len(x)):
            for i in range(0, x.shape[1], simd.lanes(x)):
                simd.store(out[row], i, silu(simd.load(x[row], i)))

    x = normal(rng, (5, 21))
    out = np.zeros_like(x)
    rows(x, out)
    assert_near(out, ACTIVATIONS["silu"](f64(x)), ulps=4)


_X = np.zeros(16, np.float32)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: simd.load(x, 0), _X[::2], "must be C-contiguous"),
        (lambda x: simd.store(x, 0, 1.0), _X.reshape(4, 4).T, "must be C-contiguous"),
        (lambda x: simd.store(x, 0, 1.0), np.frombuffer(bytes(16), np.float32), "read-only"),
        (lambda x: simd.load(x, 0), np.zeros(4, np.int32), "array of float32 or float64, got array.int32"),
        (lambda x: simd.load(x, 0), 4096, "array of float32 or float64, got int64"),
        (lambda x: simd.load(x, 0.5), _X, "index must be an integer, got float64"),
        (lambda x: simd.load(x), _X, r"takes \(array, index, fill\), got 1"),
        (lambda x: simd.exp(x), _X, "simd.load reads an array"),
        (lambda x: simd.where(x[0], 1, 2), _X, "takes a comparison first"),
        (lambda x: simd.minimum(simd.load(x, 0), simd.load(np.zeros(4), 0)), _X, "do not mix"),
        (lambda x: simd.load(x, 0) ** 0.5, _X, "constant whole number"),
        (lambda x: (simd.load(x, 0) > 0) * 2, _X, "a comparison is not a number"),
        (lambda x: (simd.load(x, 0) > 0) * 0.1, np.zeros(4), "a comparison is not a number"),
    ],
)
def test_a_mistake_is_refused_at_its_line_while_compiling(function, argument, message):
    with pytest.raises(numba.TypingError, match=message) as caught:
        numba.njit(function)(argument)
    assert f'test_user_simd.py", line {function.__code__.co_firstlineno}' in str(caught.value)


def test_plain_python_is_told_where_the_functions_work():
    with pytest.raises(TypeError, match=r"inside @numba\.njit or @post\.custom"):
        simd.load(_X, 0)


def test_only_the_documented_names_are_public():
    names = "abs minimum maximum where fma sqrt exp log tanh erf lanes load store sum"
    names += " expm1 log1p sin cos floor rint max min argmax argmin any all full arange astype view concatenate"
    names += " lookup take dot prefetch unroll tile scratch registers"
    assert {n for n in vars(simd) if n[0] != "_"} - {"annotations"} == set(simd.__all__) == set(names.split())


def test_numbas_cache_and_target_are_followed_whatever_the_isa_variable_holds(tmp_path):
    (tmp_path / "mine.py").write_text(
        textwrap.dedent("""
        import numba
        from zenjit import simd

        @numba.njit(cache=True)
        def exps(x, out):
            for i in range(-1, x.size, simd.lanes(x)):
                simd.store(out, i, simd.exp(simd.load(x, i)))
            return simd.lanes(x)
        """)
    )
    script = """
        from mine import exps
        from tests.support import guarded
        x, out = guarded(np.arange(10.0), "start"), guarded(np.zeros(10))
        print(exps(x, out), np.allclose(out, np.exp(x), 1e-15), len(exps.stats.cache_hits))
    """
    how = {"PYTHONPATH": str(tmp_path), "NUMBA_CPU_NAME": "generic", "ZENJIT_ISA": "nonsense"}
    assert [run_python(script, **how).stdout for _ in range(2)] == ["2 True 0\n", "2 True 1\n"]
