"""Each operation of a formula against NumPy: in the same type where it is exact, and otherwise in a wider one."""

from __future__ import annotations

import math

import numpy as np
import pytest

import zenjit as zj
from tests.kernels.native import run_plan
from tests.support import THOROUGH
from zenjit.kernels import simd
from zenjit.kernels.formulas.operations import SUPPORTED, apply
from zenjit.kernels.lang import Bytes, Task, kernel
from zenjit.kernels.simd import Pointer

UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}
UFUNCS["clip"] = np._core.umath.clip
del UFUNCS["isnat"]
# The most units in the last place, against the true value. All others are exact.
ULPS = {
    **dict.fromkeys(["cbrt", "log10"], 0.8),
    **dict.fromkeys(["exp", "exp2", "hypot", "power", "float_power"], 1.5),
    **dict.fromkeys(["expm1", "cosh", "sinh", "sin", "cos", "arctan", "arctan2", "log", "tanh"], 3),
    **dict.fromkeys(["log2", "tan", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh", "log1p"], 5),
    **dict.fromkeys(["logaddexp", "logaddexp2"], 7),
}
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin", "clip", "nextafter")  # NumPy's own loops differ in its sign
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
ROW = 8  # bytes for each element of a result, whatever its type


def _all_terms(sources, out, start, size, terms, lanes):
    values = [simd.load(source + start, lanes) for source in sources]
    for row, (op, dtype, operands) in enumerate(terms):
        result = apply(op, dtype, *(values[i].to(kind) for i, kind in operands))
        result = result.to("uint8") if dtype == "bool" else result
        simd.store(simd.pointer(out + row * size * ROW, result.dtype) + start, result)


@kernel(Task)
def evaluating(index: int, scratch: Bytes, /, xs: tuple[Pointer, ...], out: Pointer, size: int, *, terms):
    for start in range(0, size, simd.lanes()):
        _all_terms(xs, out, start, size, terms, simd.lanes())


def evaluated(terms, *arrays):
    """One kernel for all the terms. Each is (op, dtype, ((which array, as which type), ...))."""
    size = arrays[0].size
    padded = [np.resize(a.view(np.uint8) if a.dtype == bool else a, simd.round_up(size, 16)) for a in arrays]
    out = np.zeros((len(terms), padded[0].size * ROW), np.uint8)

    def add_phases(plan, out, *xs):
        plan.phase(evaluating.bind(xs=xs, out=out, size=padded[0].size, terms=tuple(terms)), 1, 1)

    run_plan(add_phases, out, *padded)
    return [row.view(term[1])[:size] for row, term in zip(out, terms, strict=True)]


def landmarks(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 8, 12, 15, 16, 31, 32, 63, 64, 65, info.max - 1, info.max, info.max // 2 + 1]
        return np.array([*near, *([-n for n in near] + [info.min] if info.min else [])], dtype)
    info = np.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 4, 7, 1000, 1 + info.eps, 1 - info.epsneg, 1 / info.eps + 1, np.inf]
    sizes += [info.smallest_subnormal, 2 * info.smallest_subnormal, info.tiny, info.max, info.max / 2, math.pi / 2]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def samples(rng, dtype, count):
    """Any bits, and numbers of ordinary sizes."""
    if dtype == "bool":
        return rng.random(count) < 0.5
    anything = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    if "int" in dtype:
        return anything >> rng.integers(0, 8 * anything.itemsize, count).astype(dtype)
    edge = math.log(np.finfo(dtype).max)
    sizes = [1e-3, 1, 1, 4, 30, edge * 1.5, 1e4, 3e6]
    ordinary = rng.uniform(-1, 1, count) * rng.choice(sizes, count) + rng.choice([0, 0, 1], count)
    ordinary = np.where(rng.random(count) < 0.1, np.rint(ordinary), ordinary)
    return np.where((rng.random(count) < 0.3) & ~np.isnan(anything), anything, ordinary.astype(dtype))


def operands(rng, dtype):
    grid = np.meshgrid(landmarks(dtype), landmarks(dtype))
    a, b = (np.concatenate([g.ravel(), samples(rng, dtype, 20_000 * (1 + THOROUGH))]) for g in grid)
    return a, b, rng.permutation(a)


def assert_matches(name, actual, expected, inputs, ulps=0.0):
    """NaN, infinities and the sign of zero must agree too."""
    rounded = expected.astype(actual.dtype)
    good = actual == rounded
    if actual.dtype.kind == "f":
        if ulps:
            size = abs(rounded)
            if name.startswith("logaddexp"):  # its sum may cancel, in NumPy too
                size = np.maximum(size, abs(np.maximum(*inputs)))
            step = np.spacing(np.minimum(size, np.finfo(actual.dtype).max / 1.5))
            good |= np.isfinite(rounded) & (abs(actual - expected) / step <= ulps)
        good &= (np.signbit(actual) == np.signbit(rounded)) | (expected != 0) | (name in EITHER_ZERO)
        good |= np.isnan(actual) & np.isnan(expected)
    wrong = np.flatnonzero(~good)[:4]
    assert good.all(), f"{name}{[x[wrong] for x in inputs]} gave {actual[wrong]!r}, not {expected[wrong]!r}"


def check_every_ufunc(rng, dtype):
    arrays, terms, wanted = operands(rng, dtype), [], []
    code = np.dtype(dtype).char
    for name, ufunc in sorted(UFUNCS.items()):
        if not any(loop.startswith(code * ufunc.nin + "-") for loop in ufunc.types):
            continue
        inputs = arrays[: ufunc.nin]
        results = ufunc(inputs[0], np.maximum(inputs[1], 0)) if name == "power" and "int" in dtype else ufunc(*inputs)
        for which, result in enumerate(results if ufunc.nout > 1 else [results]):
            op = f"{name}_{which}" if ufunc.nout > 1 else name
            terms.append((op, result.dtype.name, tuple((i, dtype) for i in range(ufunc.nin))))
            wanted.append((name, inputs, result))
    for actual, (name, inputs, expected) in zip(evaluated(terms, *arrays), wanted, strict=True):
        ulps = 0
        if "float" in dtype and name in ULPS:
            wide = np.longdouble if dtype == "float64" else np.float64
            expected = UFUNCS[name](*(x.astype(wide) for x in inputs))
            if name.startswith("logaddexp") and dtype != "float16":  # NumPy too rounds the difference first
                gap = np.where(inputs[0] == inputs[1], 0, -abs(inputs[0] - inputs[1]))
                expected = np.maximum(*inputs) + UFUNCS[name](0, gap.astype(wide))
            ulps = 0.51 if dtype == "float16" else ULPS[name] + (np.finfo(wide).eps == np.finfo(dtype).eps)
        elif name == "power":  # NumPy refuses a negative exponent
            base, exponent = inputs
            expected = np.where(exponent < 0, (abs(base) == 1) * base ** (exponent & 1), expected)
        elif name == "reciprocal" and "int" in dtype:  # that of 0 is an infinity's cast, which C leaves open
            expected = np.where(inputs[0] == 0, actual, expected)
        elif name == "frexp" and actual.dtype.kind == "i":  # as is the exponent of an infinity
            expected = np.where(np.isfinite(inputs[0]), expected, 0)
        assert_matches(name, actual, expected, inputs, ulps)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_no_ufunc_is_missing():
    assert {name if ufunc.nout == 1 else f"{name}_1" for name, ufunc in UFUNCS.items()} <= SUPPORTED


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_on_each_width(rng, vector_width, dtype):
    check_every_ufunc(rng, dtype)


@pytest.mark.parametrize("dtype", ["bool", "float16", "int8", "uint32", "int64"])
def test_other_types(rng, dtype):
    check_every_ufunc(rng, dtype)


@pytest.mark.skipif(not THOROUGH, reason="compiles many kernels")
@pytest.mark.parametrize("dtype", ["bool", "float16", *INTEGERS])
def test_other_types_on_each_width(rng, vector_width, dtype):
    check_every_ufunc(rng, dtype)


def _of_own_type(names, *arrays):
    dtype = arrays[0].dtype.name
    return evaluated([(n, dtype, tuple((i, dtype) for i in range(UFUNCS[n].nin))) for n in names], *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_arguments(dtype):
    def results(x, y=0):
        names = ["power", "cbrt", "log10", "log2", "exp2", "sin", "cos", "tan"]
        arrays = (np.array(v, dtype).ravel() for v in np.broadcast_arrays(x, y))
        return dict(zip(names, _of_own_type(names, *arrays), strict=True))

    digits, whole = np.finfo(dtype).nmant + 1, np.arange(1, 256)
    exact = [(b, e) for b in range(2, 200) for e in range(digits) if b**e < 2**digits]
    assert results(*np.transpose(exact))["power"].tolist() == [b**e for b, e in exact]
    assert (results(whole**2, 0.5)["power"] == whole).all() and (results(-(whole**3))["cbrt"] == -whole).all()
    assert results([10**n for n in range(11)])["log10"].tolist() == list(range(11))
    assert (results(2.0 ** (whole - 140))["log2"] == whole - 140).all()
    assert (results(whole - 140)["exp2"] == 2.0 ** (whole - 140)).all()
    # The floats nearest to multiples of pi / 2, where all but a few digits cancel.
    hardest = 6381956970095103 * 2.0**797 if dtype == "float64" else 16367173 * 2.0**72
    x = np.append(np.arange(1, 800_000, 7) * (math.pi / 2), [29 * math.pi / 2, hardest]).astype(dtype)
    for name, actual in list(results(x).items())[-3:]:
        assert_matches(name, actual, UFUNCS[name](x.astype(np.longdouble)), [x], ULPS[name])
    # A base near 1 to a large power magnifies the error of its logarithm most.
    x = np.linspace(0.6, 1.5, 20_000).astype(dtype)
    y = (0.99 * math.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
    assert_matches("power", results(x, y)["power"], x.astype(np.longdouble) ** y, [x, y], 2.5)


def test_narrow_floats_round_once(rng):
    a, b = (rng.integers(0, 2**16, 20_000).astype(np.uint16).view(zj.bfloat16) for _ in "ab")
    names = ["add", "divide", "sqrt", "rint", "nextafter", "fmod", "sign", "copysign"]
    for name, actual in zip(names, _of_own_type(names, a, b), strict=True):
        expected = UFUNCS[name](*(a, b)[: UFUNCS[name].nin])
        assert_matches(name, actual.astype(np.float32), expected.astype(np.float32), [a, b])


def test_operands_of_two_types(rng):
    signed, unsigned = (np.concatenate([g.ravel()] * 2) for g in np.meshgrid(landmarks("int64"), landmarks("uint64")))
    x, n = samples(rng, "float64", signed.size), rng.integers(-2200, 2200, signed.size)
    n[::3] = signed[::3]
    arrays, kinds = (signed, unsigned, x, n), ("int64", "uint64")
    names = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
    terms = [(name, "bool", ((i, kinds[i]), (1 - i, kinds[1 - i]))) for name in names for i in (0, 1)]
    floats = ("float16", "float32", "float64")
    terms += [("ldexp", real, ((2, real), (3, whole))) for real in floats for whole in ("int32", "int64")]
    for actual, (name, _, picks) in zip(evaluated(terms, *arrays), terms, strict=True):
        inputs = [arrays[i].astype(kind) for i, kind in picks]
        assert_matches(name, actual, UFUNCS[name](*inputs), inputs)


@pytest.mark.parametrize(
    "source", ["float32", "float64", "int64", "uint64", *["float16", *INTEGERS[:6]] * bool(THOROUGH)]
)
def test_casts(rng, source):
    x = operands(rng, source)[0]
    if "float" in source:
        x = np.append(x, np.array([2.0**n * sign for n in (31, 32, 63, 63.5, 64) for sign in (1, -1)], source))
    targets = ["bool", "float16", "float32", "float64", *INTEGERS]
    for dtype, actual in zip(targets, evaluated([("cast", t, ((0, source),)) for t in targets], x), strict=True):
        held = np.ones(x.size, bool)
        if "float" in source and "int" in dtype:
            whole = np.trunc(x.astype(np.float64))
            held = (whole >= np.iinfo(dtype).min) & (whole < float(np.iinfo(dtype).max + 1))
            if dtype in ("int32", "int64"):
                assert (actual[~held] == np.iinfo(dtype).min).all()
        assert_matches(f"cast to {dtype}", actual[held], x[held].astype(dtype), [x[held]])
