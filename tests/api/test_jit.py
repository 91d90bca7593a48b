"""What `jit` promises about a function: its arguments, constants, results, errors and tools."""

import dataclasses
import gc
import multiprocessing
import pickle
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_product, assert_same_bits, normal

Pair = namedtuple("Pair", "left right")
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@dataclasses.dataclass
class Scaled:
    values: np.ndarray
    factor: float


def counted(function):
    """The function under jit, and a list that grows by one with each trace."""
    traces = []
    return zj.jit(lambda *arguments, **keywords: traces.append(0) or function(*arguments, **keywords)), traces


@zj.jit
def doubled(x):
    return x * 2


def test_arrays_are_values_and_all_else_traces_again(rng):
    function, traces = counted(lambda x, n: x * n)
    x = normal(rng, 5)
    calls = [(x, 2), (x + 1, 2), (x, 3), (x, 2.0), (x, True), (x, 0.0), (x, -0.0), (x[:3], 2), (x, 2), (x, 3)]
    for count, (array, n) in zip([1, 1, 2, 3, 4, 5, 6, 7, 7, 7], calls, strict=True):
        assert_same_bits(function(array, n), array * n)
        assert len(traces) == count
    for n in np.float32(2), np.float32(3):
        assert_same_bits(function(x, n), x * n)
    with zj.options(threads=5):
        function(x, 2)
    assert len(traces) == 9


def test_structures_go_in_and_come_out(rng):
    def function(pair, *, rest):
        return {"sum": Pair(pair.left + pair.right, None), "rest": [Scaled(rest[0].values * rest[0].factor, 1.5), "x"]}

    jitted, traces = counted(function)
    for _ in range(2):
        a, b, c = normal(rng, (3, 5))
        found = jitted(Pair(a, b), rest=[Scaled(c, 2.0)])
        assert_same_bits(found["sum"].left, a + b)
        assert_same_bits(found["rest"][0].values, c * 2)
        assert (found["sum"].right, found["rest"][0].factor, found["rest"][1]) == (None, 1.5, "x")
    assert len(traces) == 1


def test_results_are_new_arrays(rng):
    x = normal(rng, (4, 3))
    results = zj.jit(lambda x: (x, x.T, TABLE, (y := x * 2), y, y[1:]))(x)
    for result, expected in zip(results, (x, x.T, TABLE, x * 2, x * 2, x[1:] * 2), strict=True):
        assert_same_bits(result, expected)
        assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.writeable
        assert sum(np.shares_memory(result, other) for other in (x, TABLE, *results)) == 1


@pytest.mark.parametrize("shift", [0, 1, 5, 7])
def test_arguments_that_overlap_are_written_as_numpy_would(shift):
    def function(a, b):
        a += b
        b *= 2
        return a + b

    memory, expected, jitted = np.arange(14, dtype=np.float32), np.arange(14, dtype=np.float32), zj.jit(function)
    jitted(memory[:7].copy(), memory[:7].copy())
    assert_same_bits(jitted(memory[:7], memory[shift:][:7]), function(expected[:7], expected[shift:][:7]))
    assert_same_bits(memory, expected)


def test_constants_are_frozen_until_clear(rng):
    held = {"weight": normal(rng, (40, 32)), "bias": (normal(rng, 32),)}
    first, x = pickle.loads(pickle.dumps(held)), normal(rng, (5, 40))
    function = zj.jit(lambda x: (x @ held["weight"], x[:, :32] + held["bias"][0]))
    function(x)
    held["weight"] *= 2
    held["bias"][0][:] = 1
    for values in first, held:
        for rows in x, x[:3]:
            product, total = function(rows)
            assert_product(product, rows, values["weight"].T)
            assert_same_bits(total, rows[:, :32] + values["bias"][0])
        function.clear()
    assert type(held["weight"]) is np.ndarray and type(held["bias"][0]) is np.ndarray


def test_an_array_that_the_function_makes_counts_as_it_is_at_each_use(rng):
    def function(x):
        steps = np.zeros(5, np.float32)
        before = x + steps
        steps[0] = 1
        return before, x + steps

    x = normal(rng, 5)
    for found, expected in zip(zj.jit(function)(x), function(x), strict=True):
        assert_same_bits(found, expected)


def test_a_constant_table_takes_run_time_indices():
    ids = np.array([3, 0, -1])
    for function in lambda ids: TABLE[ids], lambda ids: np.take(TABLE, ids, axis=0), lambda ids: TABLE.T[:, ids].T:
        assert_same_bits(zj.jit(function)(ids), TABLE[ids])
        with pytest.raises(IndexError):
            zj.jit(function)(ids + 1)


def _assigns(x):
    TABLE[0] = x


def _counts(x):
    TABLE[0, 0] += 1
    return x


@pytest.mark.parametrize("function", [_assigns, _counts, lambda x: np.add(x, 1, out=TABLE[0])])
def test_writing_to_a_constant_says_to_pass_it_in(function):
    with pytest.raises(TypeError, match=r"(?s)pass it in.*test_jit.py.*TABLE\[0"):
        zj.jit(function)(np.ones(3, np.float32))
    assert type(TABLE) is np.ndarray and TABLE.flags.writeable and TABLE[0].tolist() == [0, 1, 2]


class Model:
    def __init__(self, gain):
        self.gain = np.full(5, gain, np.float32)

    @zj.jit
    def scale(self, x):
        return doubled(x) * self.gain


def test_each_object_has_its_own_traces_and_takes_them_with_it():
    x, one, other = np.ones(5, np.float32), Model(1), Model(3)
    assert (one.scale(x)[0], other.scale(x)[0], Model(4).scale(x)[0], Model.scale(other, x)[0]) == (2, 6, 8, 6)
    one.gain += 1
    other.gain += 1
    one.scale.clear()
    assert (one.scale(x)[0], other.scale(x)[0]) == (4, 6)
    Model.scale.clear()
    assert other.scale(x)[0] == 8 and one.scale.__name__ == "scale"
    gone = weakref.ref(one), weakref.ref(one.gain)
    del one
    gc.collect()
    assert [ref() for ref in gone] == [None, None]


def test_precision_reaches_the_products_inside(rng):
    x, weight = normal(rng, (20, 64)), normal(rng, (64, 32))
    rounded = x.astype("bfloat16"), weight.astype("bfloat16").T
    assert_product(zj.jit(precision="bf16")(lambda x, w: x @ w)(x, weight), *rounded)
    with pytest.raises(ValueError, match="precision"):
        zj.jit(precision="f8")


def test_the_table_of_traces_is_bounded():
    function, traces = counted(lambda x, n: x * 2)
    for n in [*range(200), 199, 0]:
        function(np.ones(5, np.float32), n)
    assert len(traces) == 201


def test_threads_share_a_function(rng):
    function, inputs = zj.jit(lambda x: zj.softmax(x * 2) + 1), [normal(rng, (50 + i % 3, 300)) for i in range(60)]
    with ThreadPoolExecutor(4) as threads:
        for result, x in zip(threads.map(function, inputs), inputs, strict=True):
            assert_same_bits(result, zj.softmax(x * 2) + 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_function_pickles_by_name_and_runs_in_a_forked_child():
    x = np.ones(1 << 18, np.float32)
    doubled(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(doubled, (x,)).get(60), x * 2)


def test_an_interrupted_trace_leaves_the_function_usable():
    troubles = [KeyboardInterrupt]

    @zj.jit
    def function(x):
        if troubles:
            raise troubles.pop()
        return x + TABLE[0]

    with pytest.raises(KeyboardInterrupt):
        function(TABLE[1])
    assert type(TABLE) is np.ndarray and function(TABLE[1]).tolist() == [3, 5, 7]


def test_a_traced_array_cannot_outlive_its_trace():
    kept = []
    zj.jit(lambda x: kept.append(x))(np.ones(3))
    with pytest.raises(TypeError, match="left over"):
        kept[0] + 1


def test_a_program_has_no_cap_on_its_length_and_reuses_its_memory(rng):
    def function(x):
        for _ in range(1000):
            x = zj.softmax(x)
        return x

    x, jitted = normal(rng, (4, 64)), zj.jit(function)
    assert_same_bits(jitted(x), function(x))
    explained = zj.explain(jitted, x)
    assert len(explained.steps) == 1000 and explained.workspace_bytes <= 2 * x.nbytes


def test_explain_runs_nothing_and_profile_times_each_step(rng):
    weight = normal(rng, (64, 64))

    @zj.jit
    def function(x):
        x[:] = zj.softmax(zj.linear(x, zj.softmax(weight)))

    x = normal(rng, (4, 64))
    before, explained = x.copy(), zj.explain(function, x)
    assert_same_bits(x, before)
    assert [step.op for step in explained.steps] == ["linear", "softmax"]
    assert "softmax -> float32[4, 64]" in repr(explained) and "workspace" in explained._repr_html_()
    with zj.profile() as profile:
        function(x)
    assert [(record.op, record.seconds > 0) for record in profile.records] == [("linear", True), ("softmax", True)]
    function(before)
    assert_same_bits(x, before)


def test_tensors_are_arguments_and_learn_of_writes():
    torch = pytest.importorskip("torch")
    x = torch.ones(5)
    assert doubled(x).tolist() == [2] * 5
    loss = (torch.ones(5, requires_grad=True) * x).sum()
    zj.jit(lambda x: x.__imul__(2))(x)
    assert x.tolist() == [2] * 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_constants_of_forgotten_traces_are_freed():
    made = []

    @zj.jit
    def ramped(x):
        ramp = np.arange(len(x), dtype=np.float32)
        ramp.flags.writeable = False
        made.append(weakref.ref(ramp))
        return x + ramp

    for n in range(10, 150):
        assert ramped(np.ones(n, np.float32))[-1] == n
    gc.collect()
    assert sum(ramp() is not None for ramp in made) == 128
