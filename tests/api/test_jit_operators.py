"""Every operator inside `jit` gives the bits of its eager call."""

import gc
import inspect
import os
import weakref

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_product, assert_same_bits, normal
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in, call
from tests.support.quantization_reference import exact_values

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
    sources = [Source.seeded(seed, least=1) for seed in range(3)]  # those whose kernels other tests compile
    for seed in range(8 * THOROUGH):
        sources.append(Source.seeded(seed, varied=[("variant",), ("post_ops",), ("type",), ()][seed % 4]))
    for source in sources:
        problem = CASES[name](source)
        if problem.updated:  # jit refuses to write where it would have to copy
            problem.arguments[problem.updated] = problem.before.astype(problem.before.dtype.name)
        yield problem


def native(value):
    """The weight cache takes no other byte order."""
    if isinstance(value, list):
        return [native(item) for item in value]
    return value.astype(value.dtype.name) if isinstance(value, np.ndarray) and not value.dtype.isnative else value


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
        operator, constants = problem.operator, {key: native(value) for key, value in problem.arguments.items()}
        first = next(key for key, value in constants.items() if arrays_in(value) or key == "x")
        given = {key: constants.pop(key) for key in {first, problem.updated} - {""}}
        packing = {"const_weights": True} if "const_weights" in inspect.signature(operator).parameters else {}
        expected = problem.run(**constants | packing)
        if problem.updated:
            given[problem.updated][...] = problem.before
        actual = zj.jit(lambda given: call(operator, given | constants))(given)  # noqa: B023
        if name in ("tensordot", "einsum"):  # only `jit` packs a weight that must first be turned
            problem.check(actual)
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize("code", ["int8", "uint4"])
def test_quantized_arrays_are_made_indexed_and_returned(code):
    table = zj.quantize(normal(rng, (6, 16)), code, block_size=8)

    def function(x, codes, scale, zero, ids):
        made, own = zj.QuantizedArray(codes, scale, zero), zj.quantize(x, code, block_size=8)
        given = zj.quantize(x, code, scale=scale, zero_point=zero)
        ended = zj.apply(x, [zj.post.add(own), zj.post.clip(-scale, 2), zj.post.quantize(scale, zero, code)])
        pooled = [pool(zj.QuantizedArray(codes[..., None], -scale, zero), 2) for pool in (zj.max_pool2d, zj.avg_pool2d)]
        picked = own[1], own[1:3], own[ids], table[ids], own.T[ids], own[ids[0]], np.concatenate([own, own])
        return made, given, ended, pooled, picked, zj.softmax(own), zj.integer.add(made, given, scale=scale * 2)

    codes = rng.integers(0, 8, (6, 16)).astype(code)
    assert_as_eager(function, normal(rng, (6, 16)), codes, np.float32(0.25), np.int32(3), np.array([5, -1, 0]))


def test_quantized_activations_reach_products_and_attention():
    weight = zj.prepack(zj.quantize(normal(rng, (32, 32)), axis=0))

    def function(x):
        q = zj.linear(zj.quantize(x, "uint8"), weight, post_ops=zj.post.quantize(0.1))
        return zj.linear(q, weight), zj.attention(x, q, q), zj.matmul_chain(x, [x.T, x])

    assert_as_eager(function, normal(rng, (5, 32)))


def test_out_gives_its_type_to_an_operator_without_dtype():
    def function(x, out):
        return zj.rope(x, x[:, :4], x[:, 4:], out=out).copy()

    assert_as_eager(function, normal(rng, (3, 8)), np.zeros((3, 8), np.float16))


@pytest.mark.parametrize(
    "make",
    [zj.prepack, lambda w: zj.quantize(w, axis=0), lambda w: zj.prepack(zj.quantize(w, "int4", block_size=32))],
    ids=["packed", "quantized", "both"],
)
def test_another_weight_of_the_same_description_is_a_run_time_value(make):
    traces = []

    def function(x, ids, weight):
        traces.append(None)
        return zj.linear(x, weight), zj.embedding(weight, ids)

    x, ids, jitted = normal(rng, (3, 64)), np.array([4, 1]), zj.jit(function)
    first, second = make(normal(rng, (20, 64))), make(normal(rng, (20, 64)))
    jitted(x, ids, first)
    watch = weakref.ref(first)
    del first
    gc.collect()
    assert watch() is None
    actual = jitted(x, ids, second)
    assert len(traces) == 1
    assert_same(actual, function(x, ids, second))


def test_weights_whose_values_choose_another_form_get_their_own_program():
    def function(x, weight):
        return zj.matmul(x, weight.T)

    x, codes, jitted = normal(rng, (3, 64)), rng.integers(0, 255, (20, 64), np.uint8), zj.jit(function)
    for zeros in np.full((20, 1), 128), np.arange(20)[:, None], np.full((20, 1), 128):
        weight = zj.QuantizedArray(codes, np.ones((20, 1), np.float32), zeros)
        assert_same(jitted(x, weight), function(x, weight))


TABLE, STACK = np.ones((4, 8), np.float32), np.ones((2, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda ids, out: zj.embedding(TABLE, ids, out=out), [0, 3], [0, 4], "ids holds 4, but table has 4 rows"),
        (lambda at, out: zj.embedding_bag(TABLE, [0, 1], at, out=out), [0, 1], [0, 3], "offsets ends at 3"),
        (lambda at, out: zj.embedding_bag(TABLE, [0, 1], at), [0, 1, 2], [0, 2, 1], "offsets falls from 2 to 1"),
        (lambda sizes, out: zj.group_matmul(TABLE[:2], STACK, sizes, out=out), [1, 1], [2, 1], "group_sizes sum to 3"),
        (
            lambda ids, out: zj.fused_moe(TABLE[:2], STACK, STACK[..., :4], ids, out=out),
            [[0], [-1]],
            [[0], [2]],
            "expert_ids holds 2, but there are 2 experts",
        ),
        (lambda codes, out: zj.genomics.ccc(codes), [[0], [3]], [[0], [4]], r"left\[1\] holds a code outside 0..3"),
        (lambda scale, out: zj.quantize(TABLE, scale=scale), 1.0, 0.0, "scale must not be zero in float32, got 0.0"),
        (lambda scale, out: zj.quantize(TABLE, scale=scale), 1.0, np.inf, "scale must be finite in float32, got inf"),
    ],
)
def test_bad_values_are_refused_when_the_program_runs(function, good, bad, message):
    for run in function, zj.jit(function):
        run(np.array(good), np.zeros((2, 8), np.float32))
        out = np.zeros((2, 8), np.float32)
        with pytest.raises(ValueError, match=message):
            run(np.array(bad), out)
        assert not out.any()


def test_prepack_of_a_traced_array_says_what_to_do():
    with pytest.raises(TypeError, match="Pack it outside"):
        zj.jit(lambda x: zj.linear(x, zj.prepack(x)))(TABLE)


def test_a_weight_that_is_quantized_inside_has_no_pack_but_the_same_values():
    def function(x, weight):
        q = zj.quantize(weight, axis=0)
        return zj.linear(x, q), zj.conv2d(x[None], zj.quantize(weight.T[None, None], axis=3))[0]

    x, weight = normal(rng, (3, 64)), normal(rng, (20, 64))
    for y in zj.jit(function)(x, weight):
        assert_product(y, x, exact_values(zj.quantize(weight, axis=0)), ulps=4)
