"""The tile loop called directly, with no plan: packed panels and a table of rows in, a block of sums out."""

import ctypes

import numpy as np
import pytest

from tests.support import f64, guarded
from zenjit.dispatch.machine import tuning
from zenjit.dispatch.planners.gemm import packs
from zenjit.dispatch.runtime import code_cache
from zenjit.kernels.gemm import tile


def run(kernel, **arguments):
    words = {name: a.ctypes.data if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    closure = np.array([code_cache.address(kernel), *(words[name] for name in kernel.keywords)], np.int64)
    positional = [words[name] for name in kernel.kinds if name not in kernel.keywords]
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (1 + len(positional)))(int(closure[0]))
    function(closure.ctypes.data, *positional)


def types_for(target, dtype):
    """Of the rows and of the sums."""
    if dtype == "int8":
        return "uint8" if target.vnni else "int16", "int32"
    return "bfloat16" if dtype == "bfloat16" and target.has("avx512bf16") else "float32", "float32"


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float16"])
def test_microkernel(isa, rng, dtype):
    layout, _ = packs.layout_for(isa, dtype, unsigned_input=True)
    a_type, sums = types_for(isa, dtype)
    shapes = ((1, 2), (tuning.tuning(isa).decoding_height, 1))
    kernel = tile.strip(isa, tile.TileSpec(a_type, layout, sums, shapes))
    width = layout.columns
    for depth in layout.unit, 3 * layout.unit, 128:
        # Whole numbers that every type holds, so the sums are exact.
        b = rng.integers(-128, 128, (3 * width, depth))
        panels = guarded(b.astype(dtype).reshape(3, width, -1, layout.unit).transpose(0, 2, 1, 3))
        for rows in range(1, shapes[-1][0] + 1):
            a = guarded(rng.integers(0, 256, (rows, depth)).astype(a_type))
            table = np.array([row.ctypes.data for row in a[::-1]], np.int64)
            for columns, adding in (1, 0), (width + 1, 1), (3 * width, 0):
                block = np.full((shapes[-1][0], 4 * width), 7, sums)
                where = {"table": table, "pitch": 1, "offset": 0, "panel": panels, "panel_stride": panels[0].nbytes}
                sizes = {"rows": rows, "taps": 1, "depth": depth, "columns": columns, "segment": depth, "run": depth}
                prefetching = {"ahead": 0, "ahead_stride": 0, "gap": 0, "pace": 0}
                run(kernel, **where, **sizes, **prefetching, block=block, stride=4 * width, adding=adding)
                np.testing.assert_array_equal(block[:rows, :columns], f64(a[::-1]) @ b[:columns].T + 7 * adding)
