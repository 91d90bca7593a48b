"""The kernel language: its integers, records, closures, constants and cache key."""

from __future__ import annotations

import itertools
import re

import numpy as np
import pytest
from numba.core.errors import TypingError

from tests.kernels.native import run
from zenjit.kernels import lang, simd
from zenjit.kernels.lang import Bytes, Closure, List, Record, Table, Task, kernel, registers, routine, spans, unroll
from zenjit.kernels.simd import TIERS, Pointer

EDGES = [-(2**63), -9, -8, -3, -2, -1, 0, 1, 2, 3, 8, 9, 2**63 - 1]


def _divided(a, b):
    return a // b, a % b, a // 8, a % 8, a // -3, a % 3


@kernel(Task)
def dividing(index: int, scratch: Bytes, /, pairs: Table, out: Table):
    a, b = pairs[2 * index], pairs[2 * index + 1]
    place = out + 12 * index
    place[0], place[1], place[2], place[3], place[4], place[5] = a // b, a % b, a // 8, a % 8, a // -3, a % 3
    place[6], place[7], place[8], place[9], place[10], place[11] = _divided(a, b)


def test_division_is_pythons_in_kernels_and_in_staged_functions():
    pairs = [(a, b) for a, b in itertools.product(EDGES, EDGES) if (a, b) != (-(2**63), -1)]
    out = np.zeros((len(pairs), 2, 6), np.int64)
    run(dividing, len(pairs), pairs=np.array(pairs), out=out)
    for (a, b), found in zip(pairs, out.tolist(), strict=True):
        assert found == [list(_divided(a, b)) if b else [0, 0, *_divided(a, 1)[2:]]] * 2, (a, b)


def _folded(start, stop, step):
    return simd.fold(start, stop, step, lambda i, total: [total * 3 + i], [simd.constant(0, "int64")])[0]


@kernel(Task)
def counting(index: int, scratch: Bytes, /, bounds: Table, out: Table):
    start, stop, step = bounds[3 * index], bounds[3 * index + 1], bounds[3 * index + 2]
    total = 0
    for i in range(start, stop, step):
        total = total * 3 + i
    out[2 * index], out[2 * index + 1] = total, _folded(start, stop, step)


def test_range_counts_both_ways():
    bounds = list(itertools.product((-4, 0, 5), (-4, 0, 5), (-2, -1, 0, 1, 3)))
    out = np.zeros((len(bounds), 2), np.int64)
    run(counting, len(bounds), bounds=np.array(bounds), out=out)
    for (start, stop, step), found in zip(bounds, out.tolist(), strict=True):
        turns = range(start, stop, step) if step else []
        assert found == [sum(i * 3**n for n, i in enumerate(reversed(turns)))] * 2


@kernel(Task)
def widening(index: int, scratch: Bytes, /, small: Pointer, large: Pointer, out: Table):
    out[0], out[1] = small[0] + small[0], large[0] + index + 1


def test_elements_become_whole_integers():
    out = np.zeros(2, np.int64)
    run(widening, small=np.array([127], np.int8), large=np.array([2**62], np.uint64), out=out)
    assert out.tolist() == [254, 2**62 + 1]


class Line(Record):
    slope: float
    offset: int = 1

    def at(self, x):
        return self.slope * x + self.offset

    @routine
    def area(self, stop):
        total = 0.0
        for part in spans(0, stop, 4):
            total += self.at(part.start) * part.size
        return total


class Measure(Closure):
    def __call__(self, line: Line, out: Bytes) -> None: ...


@kernel(Measure)
def measuring(line: Line, out: Bytes, /, stop: int):
    out.view("float64")[0] = line.area(stop=stop)


@kernel(Task)
def each_line(index: int, scratch: Bytes, /, lines: List[Line], measure: Measure | None, out: Pointer):
    if measure:
        measure(lines[index].replace(offset=-lines[index].offset), (out + index).view("uint8"))


def test_records_pass_through_lists_methods_and_closures():
    out, lines = np.zeros(2), [Line(0.5), Line(slope=2, offset=3)]
    run(each_line, 2, lines=lines, measure=None, out=out)
    assert not out.any()
    run(each_line, 2, lines=lines, measure=measuring.bind(stop=6), out=out)
    assert out.tolist() == [-1 * 4 + 1 * 2, -3 * 4 + 5 * 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measure": counting.bind(bounds=0, out=0)}, "measure must be a Measure, got a Task"),
        ({"lines": [Line(1, 2.5)]}, "offset must be an integer, got a float"),
        ({"lines": [(1, 2)]}, "must be a Line, got a tuple"),
        ({"out": 2.5}, "out must be a pointer"),
        ({"stride": 1}, "stride"),
    ],
)
def test_bindings_are_checked(arguments, message):
    with pytest.raises(TypeError, match=message):
        run(each_line, **{"lines": [], "measure": None, "out": np.zeros(1)} | arguments)


@kernel(Task)
def mistaken(index: int, scratch: Bytes, /, measure: Measure, task: Task, *, mistake: int):
    if mistake == 0:
        task(2.5, scratch)
    elif mistake == 1:
        task(index, index)
    elif mistake == 2:
        measure(scratch)
    elif mistake == 3:
        measure(Line(1.0, index * 0.5), scratch)
    else:
        registers(0, 2)[0] = scratch


@pytest.mark.parametrize(
    ("mistake", "message"),
    list(enumerate(["index must be an integer", "must be a pointer", "missing", "offset must be an integer", "hold"])),
)
def test_calls_are_checked(mistake, message):
    with pytest.raises(TypingError, match=rf"(?s){message}.*test_language.py"):
        run(mistaken, measure=None, task=None, mistake=mistake)


def test_a_kernel_must_have_its_signature():
    with pytest.raises(TypeError, match="parameters of Measure"):
        kernel(Measure)(counting.function).bind(bounds=0, out=0)


@kernel(Task)
def summing(index: int, scratch: Bytes, /, x: Pointer, gain: Pointer | None, size: int, *, rows: int):
    sums = registers(simd.zeros(x.dtype, 4), rows)
    for k in range(size):
        for r in unroll(rows):
            sums[r] += simd.load(x + 4 * (k * rows + r), 4)
    for r in unroll(rows):
        simd.store(x + 4 * r, sums[r] if gain is None else sums[r] * gain[0])


@pytest.mark.parametrize("gain", [None, np.array([2], np.int8)])
def test_unrolled_registers_take_no_memory(gain):
    x = np.arange(60, dtype=np.float32).reshape(5, 3, 4)
    expected = x.sum(0) * (1 if gain is None else 2)
    variant = run(summing, x=x, gain=gain, size=5, rows=3)
    np.testing.assert_array_equal(x[0], expected)
    code = lang.llvm_ir(variant, TIERS["generic"])
    assert "alloca" not in code and len(re.findall("fadd", code)) == 3


SOURCE = """
SCALE = {scale}

def helper(x):
    return x + {addend}

def make(captured):
    @kernel(Task)
    def task(index: int, scratch: Bytes, /, out: Table, *, constant):
        out[0] = helper({body}) * SCALE + captured + constant
    return task
"""


def test_an_edit_anywhere_runs_the_new_code():
    first, digests = {"scale": 2, "addend": 3, "body": 5, "captured": 7, "constant": 1}, []
    for change in [{}, *({name: 11} for name in first), {"constant": True}, {}]:
        given, out = first | change, np.zeros(1, np.int64)
        exec(SOURCE.format(**given), cell := vars(lang) | {"__name__": "cell"})
        variant = run(cell["make"](given["captured"]), out=out, constant=given["constant"])
        assert out[0] == (given["body"] + given["addend"]) * given["scale"] + given["captured"] + given["constant"]
        digests.append(lang.digest(variant, TIERS["generic"]))
    assert digests[0] == digests[-1] and len(set(digests)) == len(digests) - 1
