"""Comparing a function's fused program with its unfused one, and with NumPy in float64."""

from unittest import mock

import numpy as np

import zenjit as zj
from zenjit._graph import passes
from zenjit._graph.formulas import FORMULA


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def nodes_of(jitted):
    return list(jitted._traces.values())[-1].nodes


def name_of(node):
    return "copy" if node.operator is FORMULA and node["formula"].is_copy else node.operator.name


def _results(function, arguments):
    """What it returns, and its arguments afterwards."""
    arguments = [a.copy("K") for a in arguments]
    with np.errstate(all="ignore"):
        found = function(*arguments)
    return [*(found if isinstance(found, tuple) else [found]), *arguments]


def check(function, *arguments, steps=None, absent=None, tolerance=2e-5, wide=True):
    """`steps` names all that remain, and `absent` one that must not. Without `wide`, NumPy keeps the types."""
    jitted = zj.jit(function)
    fused = _results(jitted, arguments)
    with mock.patch.object(passes, "PASSES", []):
        unfused = _results(zj.jit(function), arguments)
    expected = _results(function, [a.astype(np.float64) if wide and a.dtype.kind == "f" else a for a in arguments])
    for own, *others in zip(fused, unfused, expected, strict=True):
        assert (own.dtype, own.shape) == (others[0].dtype, others[0].shape)
        for other in others:
            np.testing.assert_allclose(own.astype(np.float64), other.astype(np.float64), tolerance, tolerance)
    names = [name_of(node) for node in nodes_of(jitted)]
    assert steps is None or names == steps.split(), names
    assert absent not in names, names
    return nodes_of(jitted)
