"""A formula's loops, on each tier, against NumPy: both orders, every way to cut the work, and awkward layouts."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.support import THOROUGH, assert_same_bits, guarded
from tests.support.internals import ALL_TIERS, SHAPED_TIERS
from zenjit._graph.formulas import FORMULA
from zenjit.dispatch.machine import isa, settings
from zenjit.dispatch.program.programs import Program
from zenjit.kernels.formulas.expression import REDUCTIONS, Formula, Term

# Short and long rows, few and many, with tails; the long ones are cut in parts.
SHAPES = [(3, 5), (37, 70), (2, 40_003), (3001, 37), (70, 1100)]


def run(formula, inputs, reduced=(), target=None, threads=2, out=None):
    inputs = [np.broadcast_to(x, np.broadcast(*inputs).shape) for x in inputs]
    shape, full = inputs[0].shape, []
    for term in formula.terms:
        full.append(term.op not in REDUCTIONS and (term.op == "input" or any(full[t] for t in term.operands)))
    row = [1 if axis in reduced else size for axis, size in enumerate(shape)]
    out = out or [guarded(np.ones(shape if full[t] else row, formula.terms[t].dtype)) for t in formula.outputs]
    now = replace(settings.current(), threads=threads, isa=target or isa.best())
    Program.of_one(FORMULA.fill(now, (formula, shape, reduced), [*inputs, *out], None)).run(*inputs, *out)
    return out


def reductions(dtype, *ops):
    terms = [Term(op, "int64" if "arg" in op else dtype, (0,)) for op in ops]
    return Formula((Term("input", dtype), *terms), tuple(range(1, len(ops) + 1)))


def check_reductions(x, axes, ops, target=None):
    results = run(reductions(x.dtype.name, *ops), [x], axes, target)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*kept, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))
    rows = rows.astype(np.float64) if "float" in x.dtype.name else rows
    for op, result in zip(ops, results, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, op)(rows, axis=1).astype(result.dtype)
        np.testing.assert_array_equal(result.ravel().astype(float), expected.astype(float), f"{op} {x.shape} {axes}")


@pytest.mark.parametrize("name", SHAPED_TIERS)
@pytest.mark.parametrize("axes", [(0,), (1,)])
def test_reductions_with_ties_nan_and_infinity(name, axes):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x = rng.integers(-50, 50, shape).astype(np.float32)
        x.flat[rng.integers(x.size, size=4)] = np.nan, np.nan, np.inf, -np.inf
        for values in (x, np.full_like(x, -np.inf), np.where(x > 40, np.nan, x)):
            check_reductions(guarded(values), axes, ("sum", "max", "argmax", "argmin"), ALL_TIERS[name])


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "float16", *(["uint8", "int16", "uint32", "int64", "uint64", "float64"] if THOROUGH else [])],
)
def test_reductions_of_each_type(dtype):
    rng = np.random.default_rng(1)
    for shape in SHAPES:
        x = guarded(rng.integers(-3, 4, shape).astype(dtype))
        for axes in [(1,), (0, 1), *([(0,)] if THOROUGH else [])]:
            check_reductions(x, axes, ("sum", "min", "argmax") + ("prod",) * ("float" not in dtype))


@pytest.mark.parametrize("seed", range(2 + 60 * THOROUGH))
def test_any_axes_and_strides(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([1, 9, 300, 2500]), *rng.choice([1, 2, 3, 8, 19], rng.integers(1, 3))])
    steps = rng.choice([1, 1, 1, -1, 2, 3], len(shape))
    x = guarded(rng.integers(-99, 99, shape * abs(steps)).astype(np.float32), ["start", "end"][seed % 2])
    x = x[tuple(slice(None, None, step) for step in steps)].transpose(rng.permutation(len(shape)))
    axes = tuple(np.flatnonzero(rng.integers(2, size=x.ndim)).tolist())
    check_reductions(x, axes, ("sum", "argmin"))
    y = guarded(rng.integers(9, size=[size if rng.integers(2) else 1 for size in x.shape]).astype(np.float32))
    np.testing.assert_array_equal(run(DIFFERENCE, [x, y])[0], x - y)


DIFFERENCE = Formula((Term("input", "float32"), Term("input", "float32"), Term("subtract", "float32", (0, 1))), (2,))


@pytest.mark.parametrize("rows", [5, 4096, 4099])
def test_short_rows_and_transposed_inputs(rows):
    x = guarded(np.arange(3 * rows, dtype=np.float32).reshape(rows, 3))
    for a, b in ((x, x[2]), (x[:, None], x[:4]), (x, x[::-1].T.copy().T), (x.ravel()[-1:0:-1], x.ravel()[1:])):
        np.testing.assert_array_equal(run(DIFFERENCE, [a, b])[0], a - b)


SOFTMAX = Formula(
    tuple(
        Term(op, "float32", tuple(operands))
        for op, *operands in [("input",), ("max", 0), ("subtract", 0, 1), ("exp", 2), ("sum", 3), ("divide", 3, 4)]
    ),
    (5, 4),
)


@pytest.mark.parametrize("axis", [0, 1])
def test_passes_in_place_with_any_threads(axis):
    for shape in [*SHAPES, (2, 700_000)[:: 1 if axis else -1]]:
        x = np.random.default_rng(2).normal(size=shape).astype(np.float32)
        e = np.exp((x - x.max(axis, keepdims=True)).astype(np.float64))
        y, total = run(SOFTMAX, [x], (axis,))
        np.testing.assert_allclose(total, e.sum(axis, keepdims=True), rtol=4e-7)
        np.testing.assert_allclose(y, e / e.sum(axis, keepdims=True), rtol=6e-7)
        assert_same_bits(run(SOFTMAX, [x], (axis,), threads=1, out=[x, total])[0], y)


@pytest.mark.parametrize(("shape", "axis"), [((1, 3_000_000), 1), ((300_000, 9), 0)])
def test_long_sums_lose_nothing_more(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = run(reductions("float32", "sum", "max", "argmax", "argmin"), [x], (axis,))[0]
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=2e-7)


def test_empty_arrays():
    total, product = run(reductions("int32", "sum", "prod"), [np.zeros((3, 0), np.int32)], (1,))
    assert (total.tolist(), product.tolist()) == ([[0]] * 3, [[1]] * 3)
    assert run(reductions("int32", "sum"), [np.zeros((0, 3), np.int32)], (1,))[0].shape == (0, 1)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float64"])
def test_copies(dtype):
    x = guarded(np.random.default_rng(3).integers(3, size=(3, 20, 35)).astype(getattr(ml_dtypes, dtype, dtype)))
    for view in (x, x.mT, x[:, ::-1, ::3]):
        assert_same_bits(run(Formula((Term("input", dtype),), (0,)), [view])[0], view)


def test_a_new_size_takes_the_same_kernel():
    def variants(*shape):
        x, total = np.empty(shape, np.float32), np.empty((shape[0], 1), np.float32)
        return FORMULA.fill(settings.current(), (SOFTMAX, shape, (1,)), [x, x, total], None).kernels()

    assert variants(2, 3) == variants(1, 1_000_000) == variants(5000, 100)
