"""Random NumPy programs mean under `jit` what they mean in NumPy."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import zenjit as zj
from tests.graph.interpreter import interpret
from tests.graph.random_programs import generate, widened
from tests.support import NUMPY_2_0, THOROUGH, assert_near, assert_same_bits
from tests.support.internals import fenced
from zenjit._graph import passes


def unfused():
    return mock.patch.object(passes, "PASSES", [])


@contextmanager
def shown(program):
    try:
        yield
    except BaseException as error:
        error.add_note(str(program))
        raise


def description(x):
    """All that decides what later code does with it."""
    order = sorted((axis for axis, n in enumerate(x.shape) if n > 1 and x.size), key=lambda axis: -abs(x.strides[axis]))
    return x.shape, x.dtype, getattr(x, "_is_scalar", isinstance(x, np.generic)), order


def check(program, run):
    """`run(function, *arguments)` gives NumPy's results, and leaves the arguments as NumPy does."""
    seen = []
    function = program.function(seen=lambda values: seen.append({k: description(x) for k, x in values.items()}))
    (theirs, their_bases), (ours, our_bases) = program.arguments(), program.arguments()
    expected, actual = function(*theirs), run(function, *ours)
    for name, wanted in seen[0].items():
        assert seen[1][name] == wanted, f"{name} is {seen[1][name]}, not {wanted}"
    for name, got, wanted in zip(program.results, actual, expected, strict=True):
        assert (type(got), got.shape, got.dtype) == (type(wanted), wanted.shape, wanted.dtype), name
        if name in program.inexact:
            exact = program.inexact[name]
            own_error = abs(wanted - exact).max(initial=0) / np.finfo(wanted.dtype).eps
            assert_near(np.asarray(got), exact, ulps=4, scale=abs(exact).max(initial=0) + own_error, compute=got.dtype)
        else:
            np.testing.assert_array_equal(widened(got), widened(wanted), name)
    for got, wanted in zip(our_bases, their_bases, strict=True):
        np.testing.assert_array_equal(widened(got), widened(wanted), "an argument")
    return actual


def jitted(function, *arguments):
    return zj.jit(function)(*arguments)


def check_graphs(program):
    with unfused():
        check(program, interpret)
    check(program, interpret)


def check_mistakes(program):
    for lines, kinds in program.mistakes:
        with shown(lines[-1]), pytest.raises(kinds), unfused():
            interpret(lambda *arguments: program.function(lines)(*arguments) and (), *program.arguments()[0])  # noqa: B023


@pytest.mark.skipif(NUMPY_2_0, reason="its clip refuses a bound that does not fit the type")
@pytest.mark.parametrize("batch", range(1 + 40 * THOROUGH))
def test_graphs_and_errors(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        with shown(program := generate(seed)):
            check_graphs(program)
            check_mistakes(program)


@pytest.mark.parametrize("seed", range(3 + 100 * THOROUGH))
def test_kernels_between_unreadable_pages(seed):
    with shown(program := generate(seed, length=8)):
        with unfused():
            check(program, jitted)
        for at in ("start", "end"):
            with fenced(at):
                check(program, jitted)


@pytest.mark.parametrize("seed", range(1 + 30 * THOROUGH))
def test_bits_do_not_depend_on_threads(seed):
    program = generate(seed, length=4, types=["float32", "float32", "float64", "int32"], sizes=(3, 67, 130, 301))
    with shown(program):
        results = []
        for threads in (1, 2, 5):
            with zj.options(threads=threads):
                results.append(check(program, jitted))
        for first, *others in zip(*results, strict=True):
            for other in others:
                assert_same_bits(other, first)
