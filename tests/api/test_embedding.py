import numpy as np
import pytest

import zenjit as zj
from tests.support import FLOATS, assert_near, assert_same_bits, guarded, layouts, normal
from tests.support.transformer_reference import MODES, assert_bags


def check_bags(table, indices, offsets, mode="sum", weights=None, values=None, **options):
    result = zj.embedding_bag(table, indices, offsets, mode=mode, weights=weights, **options)
    assert_bags(result, table if values is None else values, indices, offsets, mode, weights)
    return result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tails_stay_inside_their_arrays(vector_width, rng, dtype):
    ids = guarded(np.array([4, 0, 4, 2, 4]))
    for columns in [*range(1, 36), 64, 577]:
        table = guarded(normal(rng, (5, columns), dtype), "end" if columns % 3 else "start")
        assert_same_bits(zj.embedding(table, ids, out=guarded(np.zeros_like(table))), table[ids])
        check_bags(table, ids, guarded(np.array([0, 2])), out=guarded(np.zeros_like(table[:2])))


@pytest.mark.parametrize(("source", "dtype"), [*zip(FLOATS, FLOATS[::-1], strict=True), ("float8_e4m3fn", "float32")])
def test_embedding_converts(rng, source, dtype):
    table = normal(rng, (9, 35), source)
    assert_near(zj.embedding(table, [8, 1], dtype=dtype), table[[8, 1]], ulps=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3), (40, 50)])
def test_ids_of_any_shape_and_integer_type(rng, shape):
    table = normal(rng, (300, 20))
    for ids in (rng.integers(0, 256, shape).astype(dtype) for dtype in ("uint8", "int32", "uint64")):
        assert_same_bits(zj.embedding(table, ids), table[ids])
        assert_same_bits(zj.embedding(table, ids.tolist()), table[ids])


def test_any_layout(rng):
    table, ids, weights = normal(rng, (11, 37)), rng.integers(0, 11, (4, 3)), normal(rng, (4, 3))
    summed = check_bags(table, ids.ravel(), [0, 3, 6, 9], weights=weights.ravel())
    for view, id_view, weight_view in zip(*(layouts(a).values() for a in (table, ids, weights)), strict=True):
        assert_same_bits(zj.embedding(view, id_view), table[ids])
        assert_same_bits(zj.embedding_bag(view, id_view, None, weights=weight_view), summed)
    expected = table[::-1].copy()
    assert_same_bits(zj.embedding(table, np.arange(11)[::-1], out=table), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_bag_modes_with_empty_bags_and_nan(rng, mode, dtype):
    table = normal(rng, (20, 45), dtype) - np.array(3, dtype)
    table[7, 44] = np.nan
    assert check_bags(table, [1, 7, 2, 19, 19, 0, 3], [0, 0, 3, 3, 4, 7], mode).dtype == dtype


@pytest.mark.parametrize("mode", MODES)
def test_bags_follow_pytorch(rng, mode):
    torch = pytest.importorskip("torch")
    arrays = rng.integers(0, 20, 30), normal(rng, (20, 9)), np.array([0, 4, 4, 11, 30])
    ids, table, offsets = map(torch.from_numpy, arrays)
    expected = torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode)
    assert_near(zj.embedding_bag(table, ids, offsets, mode=mode), expected.numpy(), scale=20)


def test_float16_weights_on_every_tier(isa, rng):
    check_bags(normal(rng, (6, 45), "float16"), [1, 5, 2, 0], [0, 3], weights=normal(rng, 4, "float16"))


def test_bags_give_the_same_bits_on_any_threads(rng):
    table, ids, offsets = normal(rng, (100, 70)), rng.integers(0, 100, 3000), np.arange(0, 3000, 7)
    with zj.options(threads=1):
        expected = check_bags(table, ids, offsets)
    with zj.options(threads=3):
        assert_same_bits(zj.embedding_bag(table, ids, offsets), expected)


def test_rows_wider_than_scratch(rng):
    check_bags(normal(rng, (600_000, 3)).T, [0, 2, 1, 1], [0, 2])


def test_nothing_to_look_up():
    table = np.zeros((0, 3), np.float32)
    assert zj.embedding(table, []).shape == zj.embedding_bag(table, [], []).shape == (0, 3)
    assert zj.embedding_bag(table, [], [0, 0], mode="max").tolist() == [[0] * 3] * 2
    assert zj.embedding(table.T, [2]).shape == zj.embedding_bag(table.T, [2], [0]).shape == (1, 0)


@pytest.mark.parametrize(
    ("code", "block", "transposed"),
    [("int8", -1, False), ("uint4", 32, False), ("int4", (4, 16), True), ("int8", None, True)],
)
def test_quantized_tables(rng, code, block, transposed):
    table = zj.quantize(normal(rng, (70, 70)), code, block_size=block)
    table, ids = table.T if transposed else table, np.array([69, 0, 5, 69, 33])
    assert_same_bits(zj.embedding(table, ids), zj.dequantize(table)[ids])
    assert_same_bits(zj.embedding(table, ids, dtype="bf16"), zj.dequantize(table, "bf16")[ids])
    check_bags(table, ids, [0, 3], "mean")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
def test_packed_tables(rng, dtype):
    table = normal(rng, (70, 64))
    table = zj.quantize(table, dtype, block_size=32) if dtype == "int4" else table.astype(dtype)
    packed, values, ids = zj.prepack(table), np.asarray(table), np.array([[69, 0, 5], [69, 33, 16]], np.uint8)
    for some in (ids, ids[0, 0], ids[:0]):
        np.testing.assert_array_equal(zj.embedding(packed, some), values[some], strict=True)
    assert_near(zj.embedding(packed, ids, out=np.zeros((2, 3, 64), np.float16)), values[ids], ulps=0)
    assert check_bags(packed, ids.ravel(), [0, 4], values=values).dtype == values.dtype
    with pytest.raises(ValueError, match="ids holds 70"):
        zj.embedding(packed, [70])
    with pytest.raises(ValueError, match="packed for op='matmul'"):
        zj.embedding(zj.prepack(table, "matmul"), [0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [0, 1, 5]}, ValueError, "indices holds 5, but table has 5 rows"),
        ({"indices": [0, -1, 2]}, ValueError, "indices holds -1"),
        ({"indices": [0] * 99 + [2**40]}, ValueError, "indices holds 1099511627776"),
        ({"indices": np.array([2**63], np.uint64)}, ValueError, "indices holds 9223372036854775808"),
        ({"indices": [0.0, 1.0]}, TypeError, "indices has dtype float64"),
        ({"indices": [True, False]}, TypeError, "indices has dtype bool"),
        ({"indices": [[0, 1]]}, ValueError, "with offsets"),
        ({"offsets": None}, ValueError, "without offsets"),
        ({"offsets": [1, 2]}, ValueError, "must start at 0"),
        ({"offsets": [0, -1]}, ValueError, "must not decrease"),
        ({"offsets": [0, 4]}, ValueError, "offsets ends at 4"),
        ({"offsets": [[0, 1]]}, ValueError, "offsets has shape"),
        ({"mode": "min"}, ValueError, "mode must be one of"),
        ({"mode": "max", "weights": [1, 1, 1]}, ValueError, "weights need mode 'sum'"),
        ({"weights": [1, 1]}, ValueError, "weights has shape"),
        ({"table": np.ones(5)}, ValueError, "table has shape"),
        ({"table": None}, TypeError, "table must be an array"),
    ],
)
def test_a_refused_bag_writes_nothing(change, error, message):
    out = np.zeros((2, 4))
    with pytest.raises(error, match=message):
        zj.embedding_bag(**{"table": np.ones((5, 4)), "indices": [0, 1, 2], "offsets": [0, 1], "out": out} | change)
    assert not out.any()


@pytest.mark.parametrize("bad", [5, -1])
def test_an_id_out_of_range_writes_nothing(bad):
    out = np.zeros((2, 4))
    with pytest.raises(ValueError, match=f"ids holds {bad}, but table has 5 rows; each must be from 0 to 4"):
        zj.embedding(np.ones((5, 4)), np.array([0, bad]), out=out)
    assert not out.any()
