"""The lanes of users' vectors."""

import numba
import numpy as np
import pytest

from zenjit import simd
from zenjit.dispatch.machine import isa


def test_lanes_are_those_of_the_best_tier():
    single, double = isa.best().lanes("float32"), isa.best().lanes("float64")

    def ask(x):
        return simd.lanes(), simd.lanes(x), simd.lanes(x.dtype), simd.lanes(np.float32), simd.lanes("float64")

    assert ask(np.zeros(1)) == numba.njit(ask)(np.zeros(1)) == (single, double, double, single, double)
    assert simd.lanes(np.int8) == 4 * single
    with pytest.raises(TypeError, match="complex64"):
        simd.lanes(np.complex64)
