from __future__ import annotations

import copy
import pickle

import numpy as np
import pytest

import zenjit as zj
from tests.support import f64, normal
from tests.support import quantization_reference as reference

equal = np.testing.assert_array_equal


def indexed(rng, shape=(6, 37)):
    """With every optional part."""
    grid, index = (*shape[:-1], 3), np.random.default_rng(1).integers(0, 3, shape[-1])
    codes = rng.integers(0, 16, shape).astype("uint4")
    zero_point = rng.integers(0, 16, grid, np.uint8)
    return zj.QuantizedArray(
        codes, normal(rng, grid, "float16"), zero_point, offset=normal(rng, grid), group_index=index
    )


def samples(rng):
    found = [indexed(rng), indexed(rng, (7,)), zj.quantize(normal(rng, 9), "int4", block_size=4)]
    for code in ("uint8", "int4"):
        found += [zj.quantize(normal(rng, (7, 9)), code, block_size=b) for b in (None, -1, (-1, 1), (2, 4))]
        found.append(zj.quantize(normal(rng, (7, 6, 9)), code, block_size=(1, 2, 4)))
    return found + [q.T for q in found]


def test_offset_and_group_index(isa, rng):
    q = indexed(rng)
    assert q.block_size == (1, 13) and q.scale.dtype == np.float16 and q.group_index.dtype == np.int32
    equal(np.asarray(q), reference.values(q), strict=True)
    equal(np.asarray(q.T), reference.values(q).T)


def test_attributes(rng):
    codes = rng.integers(-8, 8, (4, 65)).astype("int4")
    q = zj.QuantizedArray(codes, np.ones((4, 3)), block_size=32)
    assert (q.shape, q.dtype, q.block_size, q.ndim, q.size, len(q)) == ((4, 65), "int4", (1, 32), 2, 260, 4)
    assert q.zero_point is q.offset is q.group_index is None and q.nbytes == 4 * 33 + 12 * 4
    assert q.codes.tobytes() == codes.tobytes()
    assert q.T is q.T is q.mT and q.T.block_size == (32, 1) and np.shape(q) == (4, 65)
    assert repr(q) == "QuantizedArray(shape=(4, 65), dtype=int4, block_size=(1, 32), scale=float32[4, 3])"
    assert repr(zj.QuantizedArray(np.uint8([1]), 0.1, 3)).endswith("(shape=(1,), dtype=uint8, scale=0.1, zero_point=3)")


def test_nothing_changes_it(rng):
    given = [np.ones((2, 4), "i1"), np.ones((2, 2), "f4"), np.zeros((2, 2), "i1")]
    offset, index = np.zeros((2, 2), "f4"), np.int32([0, 1, 1, 0])
    q = zj.QuantizedArray(*given, offset=offset, group_index=index)
    for array in (*given, offset, index):
        array += 1
    equal(np.asarray(q), np.ones((2, 4)))
    unpickled = [pickle.loads(pickle.dumps(q, protocol)) for protocol in (4, 5)]
    for made in (q, q.T, q[:1], zj.quantize(normal(rng, 4), "uint4"), *unpickled):
        for name in ("codes", "scale", "zero_point", "offset", "group_index", "shape", "block_size"):
            with pytest.raises(AttributeError):
                setattr(made, name, None)
            if isinstance(array := getattr(made, name), np.ndarray):
                with pytest.raises(ValueError, match="WRITEABLE"):
                    array.flags.writeable = True
    for write in (
        lambda: np.add(1, 1, out=q),
        lambda: np.copyto(q, 0),
        lambda: np.add.at(q, 0, 1),
        lambda: np.clip(np.ones((2, 4)), 0, 1, out=q),
    ):
        with pytest.raises(TypeError, match="immutable"):
            write()


def test_pickles_and_copies(rng):
    for q in samples(rng):
        for twin in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
            assert twin.block_size == q.block_size
            equal(np.asarray(twin), np.asarray(q))


def test_indexing(rng):
    keys = [0, -1, 3, np.int64(2), slice(None), slice(2, 5), slice(1, 4), slice(None, None, -2), slice(3, 3), ...]
    for q in samples(rng):
        values = np.asarray(q)
        for key in [*keys, [4, 0, -1], [], np.arange(len(q)) % 2 == 0, (1, ...)]:
            part = q[key]
            assert isinstance(part, zj.QuantizedArray) and part.dtype == q.dtype
            equal(np.asarray(part), values[key], strict=True)
            equal(f64(part.codes), f64(q.codes)[key])
        for key in (len(q), -len(q) - 1, [len(q)], (0, 1), 1.0, None, True, (..., 0)):
            with pytest.raises(IndexError):
                q[key]
        assert len(list(q)) == len(q)


def test_stack_and_concatenate_stay_quantized(rng):
    for q, other in zip(samples(rng), samples(rng), strict=True):
        for join, parts in [(np.stack, [q, other]), (np.concatenate, [q, other[:4], other[:0], q[1:]])]:
            result = join(parts)
            assert isinstance(result, zj.QuantizedArray) and result.dtype == q.dtype
            equal(np.asarray(result), join([np.asarray(part) for part in parts]), strict=True)


def test_joining_unlike_parts(rng):
    x = normal(rng, (4, 8))
    plain, affine = zj.quantize(x, scale_dtype="f16"), zj.quantize(x, symmetric=False, block_size=(2, -1))
    equal(np.asarray(np.concatenate([plain, affine])), np.concatenate([np.asarray(plain), np.asarray(affine)]))
    turned = [zj.quantize(x, "int4"), zj.quantize(x.T, "int4").T]
    equal(np.asarray(np.stack(turned)), np.stack([np.asarray(turned[0])] * 2))
    for other, message in [(zj.quantize(x, "uint8"), "dtype"), (zj.quantize(x, block_size=4), "block_size")]:
        with pytest.raises(ValueError, match=message):
            np.concatenate([plain, other])
    with pytest.raises(ValueError, match="shape"):
        np.stack([plain, plain[:2]])
    a, b = (zj.QuantizedArray(np.int8([[1, 2]]), [[1, 2]], group_index=index) for index in ([0, 1], [1, 0]))
    with pytest.raises(ValueError, match="group_index"):
        np.stack([a, b])


def test_the_rest_of_numpy_sees_the_values(rng):
    q = zj.quantize(normal(rng, (4, 8)))
    values = np.asarray(q)
    equal(np.concatenate([q, q], axis=1), np.concatenate([values, values], axis=1), strict=True)
    equal(np.stack([q, values]), np.stack([values, values]), strict=True)
    equal(values - q, 0)
    assert np.mean(q) == values.mean() and np.allclose(q, values)
    equal(np.asarray(q, np.float64), reference.values(q, "float64"), strict=True)


def test_the_matmul_operator(rng):
    x, q = normal(rng, (3, 32)), zj.quantize(normal(rng, (5, 32)), block_size=-1)
    expected, out = zj.matmul(x, q.T), np.empty((3, 5), "f4")
    equal(x @ q.T, expected, strict=True)
    equal(x.tolist() @ q.T, zj.matmul(x.tolist(), q.T))
    equal(q @ x.T, zj.matmul(q, x.T))
    assert np.matmul(x, q.T, out=out) is out
    equal(out, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"codes": np.ones((4, 8))}, TypeError, "dtype of codes"),
        ({"scale": None}, TypeError, "scale"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"scale": np.ones((4, 2))}, ValueError, "scale has shape.*block_size"),
        ({"scale": np.ones((4, 3)), "block_size": 4}, ValueError, r"scale has shape \(4, 3\).*\(4, 2\)"),
        ({"block_size": -2}, ValueError, "block_size"),
        ({"zero_point": np.ones(3)}, ValueError, "zero_point has shape"),
        ({"zero_point": np.nan}, ValueError, "zero_point"),
        ({"offset": np.ones(3)}, ValueError, "offset has shape"),
        ({"group_index": [0] * 7}, ValueError, "group_index has shape"),
        ({"group_index": [0.0] * 8}, TypeError, "group_index"),
        ({"scale": np.ones((4, 2)), "group_index": [2] * 8}, ValueError, "group_index holds 2"),
        ({"scale": np.ones((4, 2)), "group_index": [-1] * 8}, ValueError, "group_index holds -1"),
        ({"scale": np.ones((3, 2)), "group_index": [0] * 8}, ValueError, "scale has shape"),
    ],
)
def test_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        zj.QuantizedArray(**({"codes": np.ones((4, 8), "i1"), "scale": 1.0} | arguments))
