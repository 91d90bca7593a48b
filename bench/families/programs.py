"""Plain NumPy programs under `zj.jit`, against NumPy itself, `jax.jit` and `torch.compile`.

Each is written once, for a namespace `xp`. Its weights are constants on every side, and its shape is its first input's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer

NUMPY = Bar("jit-numpy", 2.5, floor=1.0)
COMPILERS = Bar("jit-peers", 1.2)
OVERHEAD = Bar("jit-overhead", 4e-6, "seconds")


def mlp(xp: Any, weights: list[Any], x: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return xp.maximum(xp.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3


def _normalized(xp: Any, x: Any, gain: Any, shift: Any) -> Any:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + shift


def _softmax(xp: Any, x: Any) -> Any:
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def transformer(xp: Any, weights: list[Any], x: Any) -> Any:
    wq, wk, wv, wo, w1, w2, gain, shift = weights
    h = _normalized(xp, x, gain, shift)
    q, k, v = ((h @ w).reshape(len(x), -1, 64).swapaxes(0, 1) for w in (wq, wk, wv))
    x = x + (_softmax(xp, q @ k.swapaxes(1, 2) / 8) @ v).swapaxes(0, 1).reshape(x.shape) @ wo
    u = _normalized(xp, x, gain, shift) @ w1
    return x + (0.5 * u * (1 + xp.tanh(0.7978845608028654 * (u + 0.044715 * u * u * u)))) @ w2


def kmeans(xp: Any, weights: list[Any], points: Any, centres: Any) -> Any:
    (labels,) = weights
    nearest = ((points[:, None] - centres[None]) ** 2).sum(axis=-1).argmin(axis=1)
    members = xp.where(nearest[:, None] == labels, xp.ones_like(points[:, :1]), 0)
    return members.T @ points / xp.maximum(members.sum(axis=0), 1)[:, None]


def neighbours(xp: Any, weights: list[Any], queries: Any) -> Any:
    (table,) = weights
    distances = (queries**2).sum(axis=1)[:, None] - 2 * queries @ table.T + (table**2).sum(axis=1)
    return xp.sqrt(xp.amin(distances, axis=1))


def formula(xp: Any, weights: list[Any], x: Any, y: Any) -> Any:
    return xp.where(x > y, xp.exp(-x * x) * y, xp.sqrt(x * x + y * y)) + 0.5 * xp.tanh(x - y)


def stencil(xp: Any, weights: list[Any], u: Any) -> Any:
    return 0.6 * u[1:-1, 1:-1] + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def standardize(xp: Any, weights: list[Any], x: Any) -> Any:
    centred = x - x.mean(axis=0)
    return centred / xp.sqrt((centred**2).mean(axis=0))


def cross_entropy(xp: Any, weights: list[Any], logits: Any, targets: Any) -> Any:
    shifted = logits - xp.amax(logits, axis=1, keepdims=True)
    return -(_softmax(xp, targets) * (shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True)))).sum(axis=1)


def tiny(xp: Any, weights: list[Any], x: Any, h: Any) -> Any:
    wx, wh, bias = weights
    for _ in range(10):
        h = xp.tanh(x @ wx + h @ wh + bias)
    return h


def _weights(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [data.normal(shape, seed=10 + i, scale=shape[0] ** -0.5) for i, shape in enumerate(shapes)]


# Each program's inputs, and what makes its weights.
PROGRAMS: dict[Callable[..., Any], tuple[list[tuple[int, ...]], Callable[[], list[np.ndarray]]]] = {
    mlp: ([(64, 784)], partial(_weights, (784, 512), (512,), (512, 256), (256,), (256, 10), (10,))),
    transformer: ([(128, 384)], partial(_weights, *[(384, 384)] * 4, (384, 1536), (1536, 384), (384,), (384,))),
    kmeans: ([(20000, 8), (16, 8)], lambda: [np.arange(16)]),
    neighbours: ([(256, 64)], lambda: [data.normal((4000, 64), seed=9)]),
    formula: ([(1 << 20,), (1 << 20,)], list),
    stencil: ([(1024, 1024)], list),
    standardize: ([(8192, 128)], list),
    cross_entropy: ([(512, 1000), (512, 1000)], list),
    tiny: ([(1, 16), (1, 32)], partial(_weights, (16, 32), (32, 32), (32,))),
}


def cases(full: bool) -> Iterator[Case]:
    for bar in NUMPY, COMPILERS:
        for program, (shapes, _) in PROGRAMS.items():
            yield Case((bar,), "float32", shapes[0], contest, program.__name__)
    yield Case((OVERHEAD,), "float32", (8,), overhead)


def contest(case: Case) -> Contest:
    program = next(program for program in PROGRAMS if program.__name__ == case.variant)
    shapes, make = PROGRAMS[program]
    inputs, weights = [data.normal(shape, seed=1 + i) for i, shape in enumerate(shapes)], make()

    def ours() -> Call:
        return partial(zj.jit(lambda *arrays: program(np, weights, *arrays)), *inputs)

    def jax() -> Call:
        import jax

        held, given = [jax.numpy.asarray(w) for w in weights], [jax.numpy.asarray(x) for x in inputs]
        compiled = jax.jit(lambda *arrays: program(jax.numpy, held, *arrays))
        return lambda: compiled(*given).block_until_ready()

    def inductor() -> Call:
        torch = peers.torch()
        xp = SimpleNamespace(**{name: getattr(torch, name) for name in _SHARED}, maximum=torch.clamp_min)

        class Model(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.held = torch.nn.ParameterList(torch.nn.Parameter(peers.tensor(w), False) for w in weights)

            def forward(self, *arrays: Any) -> Any:
                return program(xp, list(self.held), *arrays)

        torch.compiler.reset()
        compiled = torch.compile(Model().eval(), fullgraph=True, dynamic=False, options={"freezing": True})
        return partial(compiled, *map(peers.tensor, inputs))

    rivals = [Peer("NumPy", lambda: partial(program, np, weights, *inputs))]
    if COMPILERS in case.bars:
        rivals += [Peer("JAX", jax), Peer("Inductor", inductor)]
    expected = program(np, [data.wide(w) for w in weights], *map(data.wide, inputs))
    # In k-means, a point that is equally near two centres may go to either.
    return Contest(ours, rivals, expected, 1e-3 if program is kmeans else data.TOLERANCE["float32"])


_SHARED = "amax", "amin", "exp", "log", "ones_like", "sqrt", "tanh", "where"  # named alike in PyTorch


def overhead(case: Case) -> Contest:
    """Three arrays so small that the whole time counts as overhead."""
    a, b, c = (data.normal(case.shape, seed=seed) for seed in range(3))

    def function(a: Any, b: Any, c: Any) -> Any:
        return np.maximum(a * b + c, 0) - a

    rival = Peer("NumPy", lambda: partial(function, a, b, c))
    expected = function(*map(data.wide, (a, b, c)))
    return Contest(lambda: partial(zj.jit(function), a, b, c), [rival], expected, data.TOLERANCE["float32"])
