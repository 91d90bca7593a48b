"""Which formulas become one kernel, and that merging them changes no result."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import THOROUGH, guarded
from zenjit._graph import passes
from zenjit._graph.passes import fusion


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def norm(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def stencil_in_place(x, y):
    x[1:-1] = x[:-2] + x[2:]


def stencil(x, y):
    y[1:-1] = x[:-2] + x[2:]


def update(x, y):
    x += y * y
    x *= 2


def written_between(x, y):
    early = x * y
    x[0] = 7
    return early + x


def swap(x, y):
    total = x + y
    x[...] = y
    y[...] = total


def sliced_twice(x, y):
    e = np.exp(x)
    return e[1:] - e[:-1]


KERNELS = {
    "chain": (1, lambda x, y: np.where(x > y, x * y + 1, x - y)),
    "softmax of rows": (1, lambda x, y: softmax(x + y, 1)),
    "norm of columns": (1, lambda x, y: norm(x, 0) * y),
    "norm of groups": (1, lambda x, y: norm(x.reshape(6, 2, 4), 2).reshape(6, 8) + y),
    "transposed": (1, lambda x, y: (x * y).T + 1),
    "slice": (1, lambda x, y: np.exp(x + y)[1:, ::-2] * 2),
    "cheap broadcast": (1, lambda x, y: (x[0] + 1) * y),
    "costly broadcast": (2, lambda x, y: np.exp(x[0]) * y),
    "costly twice": (2, sliced_twice),
    "siblings": (1, lambda x, y: (x.min(1), x.argmax(1), x + y)),
    "two axes": (2, lambda x, y: ((x * y).sum(0), (x * y).sum(1))),
    "search of a transpose": (2, lambda x, y: (x.sum(), x.T.argmax())),
    "search of a transposed result": (2, lambda x, y: (x * y).T.argmin()),
    "nearest": (2, lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(1)),
    "stencil": (1, stencil),
    "stencil in place": (2, stencil_in_place),
    "update": (1, update),
    "swap": (3, swap),
    "written between": (3, written_between),
}


def run(function, arrays, monkeypatch, steps):
    """The results and then the arguments, and the number of nodes, with only these passes."""
    counts, arrays = [], [guarded(array) for array in arrays]
    monkeypatch.setattr(passes, "PASSES", [*steps, lambda graph: counts.append(len(list(graph)))])
    return outcome(zj.jit(function), arrays), counts[0]


def outcome(function, arrays):
    results = function(*arrays)
    return [*(results if isinstance(results, tuple) else () if results is None else [results]), *arrays]


STEPS = [passes.dead.remove, passes.copies.elide, fusion.fuse, passes.copies.elide]


@pytest.mark.parametrize("name", KERNELS)
def test_formulas_merge(name, monkeypatch):
    kernels, function = KERNELS[name]
    arrays = np.random.default_rng(0).normal(size=(2, 6, 8))
    results, count = run(function, arrays, monkeypatch, STEPS)
    for actual, expected in zip(results, outcome(function, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)
    assert count == kernels


def random_program(seed):
    """Integer arithmetic, so that every order of summing gives the same."""

    def program(*arrays):
        rng, values = np.random.default_rng(seed), list(arrays)

        def pick():
            x = values[-1 - min(rng.geometric(0.4) - 1, len(values) - 1)]
            views = [x, x, x, x, x.T, x[::-1], x[:, ::-1], x[1:], x[:-1], x[:1], x[:, :1]]
            x = views[rng.integers(len(views))]
            return x if x.size else arrays[0]

        def matching(x):
            tries = (
                y for y in (pick() for _ in range(8)) if all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))
            )
            return next(tries, x)

        for _ in range(rng.integers(4, 14)):
            kind, x = rng.integers(10), pick()
            if kind < 4:
                values.append([np.add, np.multiply, np.subtract, np.maximum][kind](x, matching(x)))
            elif kind < 7:
                op = [np.sum, np.max, np.argmin][rng.integers(3)]
                values.append(op(x, axis=[0, 1, 1, None][rng.integers(4)], keepdims=True))
            elif kind == 7:
                values.append((x ^ 3).reshape(x.shape[::-1] if rng.integers(2) else (-1, 2 - x.size % 2)).copy())
            elif kind == 8:
                x += matching(x)
            else:
                x[...] = matching(x) + 0
        return values[-1], values[rng.integers(len(values))]

    return program


@pytest.mark.parametrize("seed", range(6 + 100 * THOROUGH))
def test_random_programs_keep_their_meaning(seed, monkeypatch):
    arrays = np.random.default_rng(seed).integers(-9, 9, (2, 4, 4))
    results, _ = run(random_program(seed), arrays, monkeypatch, STEPS)
    for actual, expected in zip(results, outcome(random_program(seed), arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_long_chain_is_cut(monkeypatch):
    def chain(x):
        for _ in range(400):
            x = x + x
        return x

    (result, _), count = run(chain, [np.ones(5)], monkeypatch, STEPS)
    assert 2 <= count <= 4
    np.testing.assert_array_equal(result, 2.0**400)
