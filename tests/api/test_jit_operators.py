"""Every operator inside `jit` gives the bits of its eager call."""

import inspect
import os

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in

THOROUGH = bool(os.environ.get("ZENJIT_TEST_THOROUGH"))
rng = np.random.default_rng(0)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, zj.QuantizedArray):
        assert actual.block_size == expected.block_size
    for a, b in zip(arrays_in(actual), arrays_in(expected), strict=True):
        assert_same_bits(a, b)


def assert_as_eager(function, *arguments):
    expected = function(*arguments)
    assert_same(zj.jit(function)(*arguments), expected)


def problems(name):
    for seed in range(3):  # those whose kernels other tests compile
        yield CASES[name](Source.seeded(seed, least=1))
    for seed in range(8 * THOROUGH):
        yield CASES[name](Source.seeded(seed, varied=[("variant",), ("post_ops",), ("type",), ()][seed % 4]))


@pytest.mark.parametrize("name", CASES)
def test_a_case_with_its_arrays_as_arguments(name):
    for problem in problems(name):
        expected = problem.run()
        updated = problem.updated and problem.arguments[problem.updated].copy()
        problem.operator = zj.jit(problem.operator)
        assert_same(problem.run(), expected)
        if problem.updated:
            assert_same_bits(problem.arguments[problem.updated], updated)
        elif problem.takes_out and isinstance(expected, np.ndarray):
            out = np.zeros_like(expected)
            problem.run(out=out)
            assert_same_bits(out, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_case_with_all_but_its_first_array_as_constants(name):
    for problem in problems(name):
        operator, constants = problem.operator, dict(problem.arguments)
        first = next(key for key, value in constants.items() if arrays_in(value) or key == "x")
        given = {key: constants.pop(key) for key in {first, problem.updated} - {""}}
        packing = {"const_weights": True} if "const_weights" in inspect.signature(operator).parameters else {}
        expected = problem.run(**packing)
        if problem.updated:
            given[problem.updated][...] = problem.before
        assert_same(zj.jit(lambda given: operator(**given, **constants))(given), expected)  # noqa: B023
