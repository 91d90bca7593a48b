"""Which path a convolution takes."""

import numpy as np
import pytest

import zenjit as zj
from tests.api.test_convolution import PATHS, packed, problem, winograd_problems
from tests.support import normal


def test_auto_takes_winograd_only_where_it_pays(rng):
    def path(side, channels, make=lambda w: packed(w, {}), batch=1):
        x, weight = np.zeros((batch, side, side, channels), "f4"), np.zeros((3, 3, channels, channels), "f4")
        return zj.explain(zj.conv2d, x, make(weight), padding=1).name.replace("(", "_").partition("_")[0]

    wanted = ["winograd", "stencil", "taps", "taps"]
    assert [path(56, 64), path(56, 12), path(2, 64), path(7, 256, np.asarray)] == wanted
    assert path(2, 64, batch=64) == "winograd"
    with zj.options(batch_invariant=True):
        assert path(2, 64, batch=64) == "taps"


KERNELS = {"taps": "taps", "groups": "taps", "pointwise": "pointwise", "first layer": "lines"}
KERNELS |= {"narrow": "depthwise", "depthwise": "depthwise", "winograd": "winograd"}


@pytest.mark.parametrize("path", PATHS)
def test_each_path_has_its_kernel(rng, vector_width, path):
    x, weight, keywords = problem(rng, path)
    assert zj.explain(zj.conv2d, x, weight, **keywords).name.startswith(KERNELS[path])


def test_the_random_geometries_reach_both_sizes_of_winograd(rng):
    seen = {zj.explain(zj.conv2d, x, weight, **keywords).why[:14] for x, weight, keywords in winograd_problems(rng)}
    assert seen == {"Winograd F(2x2", "Winograd F(4x4"}


def test_a_large_1x1_widens_its_own_rows(rng):
    x, weight = normal(rng, (2, 85, 87, 150), "float16"), normal(rng, (1, 1, 150, 29), "float16")
    for filters in (weight, packed(weight, {})):
        assert "widens its own rows" in zj.explain(zj.conv2d, x, filters, stride=2).why
