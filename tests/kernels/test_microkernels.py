"""The tile loop called directly, with no planner: packed panels and a table of rows in, a block of sums out."""

import numpy as np
import pytest

from tests.kernels.native import run
from tests.support import f64, guarded
from zenjit.dispatch.machine.tuning import tiling
from zenjit.dispatch.planners.gemm import packs
from zenjit.kernels.gemm import tile
from zenjit.kernels.gemm.microkernels import Bfloat16Dot, ByteDot, Microkernel, Shape, WordDot
from zenjit.kernels.gemm.operands import Block, Multiply, Panels, Prefetch, Strip
from zenjit.kernels.lang import Bytes, Task, kernel


@kernel(Task)
def once(index: int, scratch: Bytes, /, multiply: Multiply, a: Strip, b: Panels, c: Block):
    multiply(a, b, c, Prefetch(b.first, 0, 0, 0))


def step_for(target, dtype):
    """The kind of microkernel, and the types of its rows and sums."""
    if dtype == "int8":
        return (ByteDot, "uint8", "int32") if target.byte_dot else (WordDot, "int16", "int32")
    if dtype == "bfloat16" and target.bfloat16_dot:
        return Bfloat16Dot, "bfloat16", "float32"
    return Microkernel, "float32", "float32"


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float16"])
def test_microkernel(isa, rng, dtype):
    form, _ = packs.format_for(isa, dtype, unsigned_input=True)
    kind, a_type, sums = step_for(isa, dtype)
    m, width = kind(a_type, form, sums, (Shape(1, 2), Shape(tiling(isa).decoding_mr, 1))), form.columns
    for depth in form.unit, 3 * form.unit, 128:
        # Whole numbers that every type holds, so the sums are exact.
        b = rng.integers(-128, 128, (3 * width, depth))
        panels = guarded(b.astype(dtype).reshape(3, width, -1, form.unit).transpose(0, 2, 1, 3))
        for rows in range(1, m.height + 1):
            a = guarded(rng.integers(0, 256, (rows, depth)).astype(a_type))
            strip = Strip([row.ctypes.data for row in a[::-1]], pitch=1, rows=rows, offset=0, taps=1, depth=depth)
            for columns, adding in (1, False), (width + 1, True), (3 * width, False):
                block = np.full((m.height, 4 * width), 7, sums)
                run(
                    once,
                    multiply=tile.strip.bind(segment=depth, run=depth, m=m),
                    a=strip,
                    b=Panels(panels.ctypes.data, panels[0].nbytes, columns),
                    c=Block(block.ctypes.data, 4 * width, adding),
                )
                np.testing.assert_array_equal(block[:rows, :columns], f64(a[::-1]) @ b[:columns].T + 7 * adding)
