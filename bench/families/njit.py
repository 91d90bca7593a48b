"""Operators in a loop inside `@numba.njit`, against the same loop in Python. A shape is that of `x`, then a width."""

from collections.abc import Iterator

import numba

import zenjit as zj
from bench import data
from bench.case import Bar, Case, Contest, Peer

NJIT = Bar("njit", 1.0)
CALLS = 8  # in the loop, so that entering the function is not what is timed


def _linear(x, weight, bias):
    for _ in range(CALLS):
        y = zj.linear(x, weight, bias, post_ops="relu")
    return y


def _matmul(x, weight, bias):
    for _ in range(CALLS):
        y = zj.matmul(x, weight)
    return y


def _rms_norm(x, weight, bias):
    for _ in range(CALLS):
        y = zj.rms_norm(x, bias)
    return y


def _softmax(x, weight, bias):
    for _ in range(CALLS):
        y = zj.softmax(x)
    return y


def _attention(x, weight, bias):
    for _ in range(CALLS):
        y = zj.attention(x, x, x, causal=True)
    return y


def _conv2d(x, weight, bias):
    for _ in range(CALLS):
        y = zj.conv2d(x, weight, bias, padding=1)
    return y


LOOPS = {f.__name__[1:]: numba.njit(f) for f in (_linear, _matmul, _rms_norm, _softmax, _attention, _conv2d)}
SHAPES = {
    "linear": [(1, 16, 16), (1, 768, 768), (128, 768, 768)],
    "matmul": [(8, 8, 8), (256, 256, 256)],
    "rms_norm": [(1, 576, 576), (512, 768, 768), (4096, 4096, 4096)],
    "softmax": [(4, 64, 64), (512, 512, 512)],
    "attention": [(2, 8, 32, 32), (12, 128, 64, 64)],
    "conv2d": [(8, 8, 16, 16), (56, 56, 64, 64)],
}


def cases(full: bool) -> Iterator[Case]:
    for name, shapes in SHAPES.items():
        yield from (Case((NJIT,), "float32", shape, loop, name) for shape in shapes)


def loop(case: Case) -> Contest:
    *shape, width = case.shape
    x, bias, weight = data.normal(tuple(shape), seed=1), data.normal((width,), seed=2), None
    if case.variant == "conv2d":
        weight = zj.prepack(data.normal((3, 3, shape[-1], width), seed=3), "conv2d")
    elif case.variant in ("linear", "matmul"):
        weight = data.normal((width, width), seed=3)
        weight = zj.prepack(weight) if case.variant == "linear" else weight
    compiled = LOOPS[case.variant]
    python = Peer("zenjit", lambda: lambda: compiled.py_func(x, weight, bias), "from Python")
    expected = data.wide(compiled.py_func(x, weight, bias)[:8])
    return Contest(lambda: lambda: compiled(x, weight, bias), [python], expected, 0, slice(8))
