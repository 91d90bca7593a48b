"""A call gives the same bits after any others as it does with every plan and cache cleared."""

import gc
from functools import lru_cache
from itertools import count

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in
from zenjit import _call
from zenjit._ops import attention

ROOM = 8  # of a buffer along each axis
SWEEPS = ((0, 1, 2), (1, 2, 0))  # the first call makes the plan that later ones might borrow
LAYOUTS = ("slice", "transposed", "broadcast", "whole")
KEPT = (
    "zenjit.kernels",
    "zenjit.dispatch.runtime.code_cache",
    "zenjit.dispatch.machine.isa",
)  # compiled code, and facts of the CPU


class Step(Source):
    """One call of a sequence. All make the same choices, but for the sizes and layouts, which are given by place."""

    def __init__(self, seed, sizes, layouts):
        rng = np.random.default_rng(seed)
        super().__init__(lambda low, high: int(rng.integers(low, high + 1)))
        self.seed, self.sizes, self.layouts, self.sized, self.made = seed, sizes, layouts, 0, count()

    def size(self, most, least=0):
        self.sized += 1
        return max(least, min(self.sizes.get(self.sized - 1, 4 - self.seed % 3), most))

    def laid_out(self, array):
        return array

    def floats(self, shape, scale=1.0, dtype=None, *, writable=False):
        """A slice keeps its strides as it grows, as a decoder's cache does."""
        place, shape = next(self.made), np.empty(shape).shape
        layout, rng = self.layouts.get(place % 4, "slice"), np.random.default_rng([self.seed, place])
        buffer = normal(rng, [max(n, ROOM) for n in shape], dtype or self.dtype, scale)
        buffer = np.asarray(buffer, order="F" if layout == "transposed" else "C")
        array = buffer[(*map(slice, shape), ...)]
        if layout == "broadcast" and shape and not writable:
            return np.broadcast_to(array[:1], shape)
        return array.copy() if layout == "whole" else array


def sequences(case, seed):
    """Each size in turn passes through 0 and 1. In the last sequence, sizes and layouts change at random."""
    rng, first = np.random.default_rng(seed), Step(seed, {}, {})
    case(first)
    for place in range(first.sized):
        yield from ([(seed, {place: size}, {}) for size in sweep] for sweep in SWEEPS)
    sizes, layouts, steps = {}, {}, []
    for _ in range(4):
        sizes = sizes | {int(rng.integers(max(first.sized, 1))): int(rng.integers(6))}
        steps.append((seed, sizes, layouts))
        layouts = layouts | {int(rng.integers(4)): str(rng.choice(LAYOUTS))}
        steps.append((seed, sizes, layouts))
    yield steps


@pytest.fixture(scope="module")
def forget():
    kind = type(lru_cache(abs))
    memos = [item for item in gc.get_objects() if type(item) is kind]
    memos = [m for m in memos if str(m.__module__).startswith("zenjit") and not m.__module__.startswith(KEPT)]
    assert any(memo is _call.token for memo in memos)

    def clear():
        _call._plans.clear()
        attention._shared.clear()
        zj.weight_cache.clear()
        for memo in memos:  # the options among them, so whatever is keyed by those starts afresh too
            memo.cache_clear()

    return clear


def run(case, step):
    with zj.options(threads=2):
        problem = case(Step(*step))
        result = problem.run()
        return arrays_in([result, problem.arguments.get(problem.updated)])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_warm_results_are_the_cold_ones(name, forget):
    cold = {}
    for steps in (steps for seed in range(8) for steps in sequences(CASES[name], seed)):
        forget()
        for step, warm in [(step, run(CASES[name], step)) for step in steps]:
            if repr(step) not in cold:
                forget()
                cold[repr(step)] = run(CASES[name], step)
            for actual, expected in zip(warm, cold[repr(step)], strict=True):
                assert_same_bits(actual, expected)
