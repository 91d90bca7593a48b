"""Every ufunc and reduction has NumPy's types, values and errors, for every type of operand. No kernel runs."""

import copy
import itertools
import warnings

import numpy as np
import pytest

from tests.graph.interpreter import interpret
from tests.graph.random_programs import ERRORS, TYPES, widened
from tests.graph.test_random_programs import unfused
from tests.support import NUMPY_2_0, THOROUGH

UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature and u is not np.isnat}
ARRAYS = [np.array([[0, 1, 2], [3, 1, 1]]).astype(dtype) for dtype in dict.fromkeys(TYPES)]
NUMBERS = [2**63, 2**70, True, 2, -1, 300, 0.5, 3.0, np.float32(2), np.int8(3)]


def outcome(run):
    try:
        with warnings.catch_warnings(action="ignore"):
            return run()
    except ERRORS as error:
        return error


def assert_as_in_numpy(function, *arguments, label):
    def results(*arrays):
        found = function(*arrays)
        return found if isinstance(found, tuple) else (found,)

    expected = outcome(lambda: results(*(x.copy() for x in arguments)))
    with unfused():
        actual = outcome(lambda: interpret(results, *(x.copy() for x in arguments)))
    label = f"{label} of {[x.dtype.name for x in arguments]}: {actual!r}, not {expected!r}"
    if isinstance(expected, Exception):
        assert isinstance(actual, tuple(kind for kind in ERRORS if isinstance(expected, kind))), label
        return
    assert not isinstance(actual, Exception), label
    for got, wanted in zip(actual, expected, strict=True):
        assert (type(got), got.dtype, got.shape) == (type(wanted), wanted.dtype, wanted.shape), label
        rtol = {2: 2e-2, 4: 1e-6, 8: 1e-14}[got.itemsize] if "float" in got.dtype.name else 0
        assert np.allclose(widened(got), widened(wanted), rtol, 0, equal_nan=True), label


@pytest.mark.parametrize("name", UFUNCS)
def test_ufunc(name):
    ufunc, stride = UFUNCS[name], 1 if THOROUGH or name in ("add", "less", "power") else 11
    for arrays in list(itertools.product(ARRAYS, repeat=ufunc.nin))[:: stride if ufunc.nin == 2 else 1]:
        assert_as_in_numpy(ufunc, *arrays, label=name)
    numbers = NUMBERS[2:] if "logical" in name else NUMBERS  # NumPy refuses their truth, for no need
    for x, n in list(itertools.product(ARRAYS, numbers))[::stride] if ufunc.nin == 2 else ():
        assert_as_in_numpy(lambda x, n=n: ufunc(x, n), x, label=f"{name}(x, {n!r})")
        assert_as_in_numpy(lambda x, n=n: ufunc(n, x[0, 1]), x, label=f"{name}({n!r}, scalar)")


CALLS = """
x ** 2; x[0, 2] ** 2; x ** 0.5; x ** -1; x ** 3; 2 ** x; round(x[0, 2] / np.float32(3), 1); x.round(-1); x.round()
np.fix(x); x.sum(); x.prod(1); x.mean(); x.mean(0, 'float32'); x.mean(1, 'int32'); x.var(1); x.std(ddof=1)
np.var(x, 0, correction=1); np.std(x, 1, mean=x.mean(1, keepdims=True)); x.var(1, where=x > 0)
x.sum(0, out=x[0].astype('float64')); x.mean(0, out=x[0].astype('float32')); x.max(0, x[1])
x.argmax(0, x[0].astype('int64')); x.sum(0, out=x); x.sum(2); x.sum((0, 0)); x[:0].max(); x[:0].argmax(); x[:0].sum(0)
x[:0].all(); x[:0].max(1); x[:0].mean(0); x.max(where=x > 0); np.ptp(x, 1); np.average(x, 1, [1, 2, 3], True)
np.average(x, returned=True); np.average(x, weights=[1, 2, 3]); np.linalg.norm(x); np.linalg.norm(x, 1)
np.linalg.norm(x, -np.inf); np.linalg.norm(x, 'fro', keepdims=True); np.linalg.norm(x, 3, 1); np.linalg.norm(x, 3)
np.linalg.vector_norm(x, keepdims=True); np.linalg.matrix_norm(x, ord=np.inf); np.hypot.reduce(x, 1)
np.logaddexp.reduce(x, None); np.gcd.reduce(x); np.where(x, x, 300); np.where(x, 1, 2.0); np.where(x, x, 0.5)
x.clip(-300, 300); x.clip(1.5); np.ones(3).clip(x, 2); np.nan_to_num(x / x, nan=7); np.nan_to_num(1 / x)
np.isposinf(1 / x); np.isclose(x, 1, atol=1); np.divmod(x, 2, out=(x, None)); np.add(x, 0.5, out=x)
np.add(x, 1, out=x[0]); np.add(x[0], 1, out=x); np.full_like(x, 300); np.full((2, 3), x[0, 1], like=x)
np.eye(2, like=x); np.arange(3, like=x); np.array(x, ndmin=3, like=x); np.append(x, 1); np.dstack([x, x])
np.concatenate([x, [[1, 2, 3]]]); np.concatenate([x, x], dtype='int8'); np.concatenate([x, x.T]); np.tile(x, (2, 1, 2))
np.pad(x, [(0, 5), (7, 1)], 'reflect'); np.pad(x, -1); np.pad(x, 1.5); np.pad(x[:0], 1, 'edge'); x.repeat(-1)
x.reshape(4); np.broadcast_arrays(x, x[0]); x.reshape(6, copy=False); x.T.reshape(6, copy=False); x[0, 0].view(x.dtype)
np.unstack(x[0]); np.zeros_like(x, shape=4); np.zeros_like(x, np.result_type(x, 1.0), shape=np.shape(x) * np.ndim(x))
copy.deepcopy(x); sum(x)
"""


@pytest.mark.parametrize("call", [call.strip() for call in CALLS.strip().replace("\n", ";").split(";")])
def test_call(call):
    if NUMPY_2_0 and any(part in call for part in ("clip(-300", "6, copy=", "unstack")):
        pytest.skip("new in NumPy 2.1")
    for x in ARRAYS:
        assert_as_in_numpy(eval(f"lambda x: {call}", {"np": np, "copy": copy}), x, label=call)
