"""Indexing, assignment and running sums inside `jit`, against NumPy itself."""

import os

import numpy as np
import pytest

import zenjit as zj

S = np.s_


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(0).permutation(int(np.prod(shape))).reshape(shape).astype(dtype)


def same(function, *arguments):
    """The results, and the arguments afterwards, are exactly NumPy's."""
    ours, theirs = ([a.copy() for a in arguments] for _ in range(2))
    got, want = zj.jit(function)(*ours), function(*theirs)
    for n, (a, b) in enumerate(zip([*(got or ()), *ours], [*(want or ()), *theirs], strict=True)):
        assert type(a) is type(b), n
        np.testing.assert_array_equal(a, b, strict=True, err_msg=f"array {n}")


def indices(i, j, p):
    mask = np.array([True, False, True, True, False])
    return [
        *(S[1], S[1, 2, 3], S[1, 2, 3, ...], S[::-1, None, 1:4:2], S[..., -1], S[()], S[2:2]),
        *(S[i], S[:, i], S[..., i], S[i, :, j], S[:, i, j], S[1, :, i], S[:, 1, i], S[i, None, j], S[:, i, ..., j]),
        *(S[[0, -1, 0]], S[[]], S[:, mask], S[j, mask], S[True], S[:, False], S[::-2, ::2, j], S[i, 1:1]),
        *(S[p], S[:, p], S[p, p, p], S[p, :, j], S[np.array(1)], S[np.array(1), 2, 3]),
    ]


IDS = np.array([[3], [-1], [0], [3]]), np.array([1, -4, 1]), np.int64(-2)


def test_reading():
    same(lambda x, *ids: [x[index] for index in indices(*ids)], numbers(4, 5, 37), *IDS)


def test_writing_keeps_the_last_duplicate():
    x = numbers(4, 5, 37)
    values = [-numbers(*x[index].shape) for index in indices(*IDS)]

    def write(i, j, p, *arrays):
        for index, into, value in zip(indices(i, j, p), arrays, values, strict=True):
            into[index] = value

    same(write, *IDS, *[x] * len(values))


@pytest.mark.parametrize("threads", [1, 3])
def test_large_scatters_go_in_order(threads):
    def write(rows, flat, sums, ids, values):
        rows[:, ids] = values
        flat[ids] = values[0, :, 0]
        np.add.at(sums, ids, values[0])
        return rows[:, ids], np.bincount(ids, minlength=50), np.bincount(ids, values[0, :, 1], 50)

    ids = np.random.default_rng(1).integers(0, 50, 3000)
    with zj.options(threads=threads):
        same(write, numbers(2, 50, 200), numbers(50), numbers(50, 200), ids, numbers(2, 3000, 200) / 7)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="older ones may read what they wrote")
def test_a_write_reads_its_operands_first():
    def shuffle(x, ids):
        x[ids] = x
        x[ids] += 1
        ids[ids] = ids[::-1]
        first = x[0, 0]
        x[0] = 5
        return (first,)

    same(shuffle, numbers(4, 3), np.array([2, 0, 3, 2]))


def test_a_scalar_index_gives_a_view():
    def step(cache, p):
        row = cache[p]
        part = row[p]
        row[0] = -1
        cache[p] += 2
        before = part + 0
        cache[:, 1] = 7
        part[1:] *= 3
        return before, row, part

    same(step, numbers(3, 4, 5), np.int64(1))


def test_an_array_of_no_axes_gives_a_copy():
    def step(x, p):
        x[p][0] = -1

    same(step, numbers(3, 4), np.array(1))


def test_masks():
    def clear(x, y, mask):
        x[x > 9] = 0
        y[:, mask] = -1
        y[y[:, 0] > 3] = x[0]

    same(clear, numbers(4, 5), numbers(4, 5), np.array([False, True, True, False, True]))
    with pytest.raises(TypeError, match=r"np\.where"):
        zj.jit(lambda x: x[x > 0])(numbers(3))


def test_take_and_its_relatives():
    def pick(x, y, ids, order):
        np.put_along_axis(y, order, -x[:, :2], 1)
        np.put_along_axis(y, order[:1, :1], 9, 0)
        return [
            *(np.take(x, ids, axis, mode=mode) for mode in ("wrap", "clip") for axis in (None, 0, -1)),
            *(x.take(order, 1), np.take(x, 3), x[[order[0, 0], 1]]),
            *(np.take_along_axis(x, order, 1), np.take_along_axis(x[:, :2], order, 0)),
        ]

    same(pick, numbers(4, 5), numbers(4, 5), np.array([-7, 2, 40]), np.array([[1, 1], [-1, 0], [2, 3], [0, 0]]))


TYPES = [("bool", "uint8"), ("float64", "int16")]
if os.environ.get("ZENJIT_TEST_THOROUGH"):
    TYPES += [("float16", "uint64"), ("int8", "int8"), ("int64", "uint32"), ("uint16", "int32")]


@pytest.mark.parametrize(("dtype", "index_type"), TYPES)
def test_types(dtype, index_type):
    def use(x, ids):
        np.add.at(x, ids, x[:3])
        return x[ids], x.cumsum(1)

    same(use, (numbers(5, 9) % 3).astype(dtype), np.array([4, 0, 4], index_type))


@pytest.mark.parametrize("bad", [4, -5, 2**62, -(2**63)])
def test_an_index_out_of_range_writes_nothing(bad):
    @zj.jit
    def write(x, ids):
        x[0, ids] = -1

    x, ids = numbers(2, 4), np.array([0, 1, bad])
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1 with size 4"):
        write(x, ids)
    np.testing.assert_array_equal(x, numbers(2, 4))
    with pytest.raises(IndexError):
        zj.jit(lambda x, ids: x[ids])(x, ids)
    with pytest.raises(ValueError if bad < 0 else IndexError, match="bincount"):
        zj.jit(lambda ids: np.bincount(ids, minlength=4))(ids)


@pytest.mark.parametrize("index", [S[0, 0, 0], S[..., ...], S[1.5], S[2], S[[0, 1], [0, 1, 2]], S[np.ones(3, bool)]])
def test_a_bad_index_is_refused_as_by_numpy(index):
    with pytest.raises(IndexError):
        zj.jit(lambda x: x[index])(numbers(2, 4))


def test_running_sums_have_numpys_bits():
    def scan(x):
        return [*(np.cumsum(x, axis) for axis in (None, 0, 1, -1)), x.T.cumsum(1), x[:0].cumsum(1), x[0].cumprod(0)]

    same(scan, numbers(3, 7, 37) / 300)
