"""Reading part of a quantized array gives that part's values, and costs no more than that part."""

import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, normal
from tests.support.transformer_reference import attended

KINDS = ["int8 by row", "int8 by column", "uint4 in odd groups", "float4", "int4 indexed"]


def quantized(rng, shape, kind):
    """An array of this kind, and its values in float64."""
    *leading, columns = shape
    code, block = {
        "int8 by row": ("int8", (1,) * len(leading) + (columns,)),
        "int8 by column": ("int8", (*leading, 1)),
        "uint4 in odd groups": ("uint4", (2,) * len(leading) + (5,)),
        "float4": ("float4_e2m1fn", (1,) * len(leading) + (8,)),
        "int4 indexed": ("int4", (1,) * len(leading) + (8,)),
    }[kind]
    codes = rng.integers(0 if code == "uint4" else -6, 7, shape).astype(np.float32).astype(code)
    grid = [-(-n // size) for n, size in zip(shape, block, strict=True)]
    scale = (rng.integers(1, 64, grid) / 128).astype(np.float16 if code == "uint4" else np.float32)
    zero, offset = (rng.integers(0, 9, grid), rng.integers(-8, 8, grid) / 8) if code == "uint4" else (None, None)
    index = rng.integers(0, grid[-1], columns) if "indexed" in kind else None
    groups = [np.arange(n) // size for n, size in zip(shape, block, strict=True)]
    at = np.ix_(*groups[:-1], groups[-1] if index is None else index)
    values = f64(codes) * scale[at] if zero is None else (f64(codes) - zero[at]) * scale[at] + offset[at]
    return zj.QuantizedArray(codes, scale, zero, block, offset=offset, group_index=index), values


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_a_transposed_table(rng, kind):
    table, values = (x.T for x in quantized(rng, (37, 71), kind))
    ids = np.array([[70, 0, 5], [70, 33, 2]])
    assert (zj.embedding(table, ids) == values[ids]).all()
    assert (zj.embedding_bag(table, ids) == values[ids].sum(1)).all()
    for key in (0, 33, -1, np.s_[3:60:7], np.s_[::-1], np.s_[5:5], [70, -3, 1], [], np.arange(71) % 3 == 0):
        assert np.array_equal(np.asarray(table[key]), values[key])
    for key in (71, -72, [0, 71], np.ones(70, bool)):
        with pytest.raises(IndexError):
            table[key]


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_a_transposed_table_costs_a_row(rng, kind):
    table = quantized(rng, (64, 80_000), kind)[0].T  # its floats would not fit the workspace that a thread keeps
    assert peak_bytes(lambda: zj.embedding(table, [7])) < 20_000
    assert peak_bytes(lambda: zj.embedding_bag(table, [[7, 9]])) < 20_000
    assert peak_bytes(lambda: (table[7], table[[7, 9]], table[7:10])) < 20_000


@pytest.mark.parametrize("queries", [2, 45])
@pytest.mark.parametrize("kind", KINDS)
def test_attention_on_a_quantized_cache(rng, kind, queries):
    q = normal(rng, (3, 4, queries, 24)) / 4
    (k, keys), (v, values) = quantized(rng, (3, 2, 301, 24), kind), quantized(rng, (1, 301, 19), kind)
    turned, turned_keys = (x.mT for x in quantized(rng, (24, 301), kind))
    plain = values.astype(np.float32)
    for given, exact in [((k, v), (keys, values)), ((turned, plain), (turned_keys, values)), ((plain, v), None)]:
        rows = q if exact else q[..., :19]
        for how in ({}, {"window": 70}, {"mask": rng.random(301) < 0.7}):
            result = zj.attention(rows, *given, **how)
            expected, size = attended(rows, *(exact or (values, values)), **how)
            assert_near(result, expected, ulps=12, scale=size)
            assert_same_bits(zj.attention(rows, *map(np.asarray, given), **how), result)


@pytest.mark.parametrize("dim", [1, 1024, 8192])
@pytest.mark.parametrize("queries", [1, 70])
def test_a_quantized_cache_that_grows(rng, queries, dim):
    (k, keys), q = quantized(rng, (70, dim), "int8 by row"), normal(rng, (queries, dim))
    for n in (1, 2, 0, 3, 70):
        expected, size = attended(q, keys[:n], keys[:n], causal=True)
        assert_near(zj.attention(q, k[:n], k[:n], causal=True), expected, ulps=12 if dim == 1 else 100, scale=size)
    with pytest.raises(ValueError, match=r"v must be \[..., 3, dim\]"):
        zj.attention(q, k[:3], k[:2])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_quantized_cache_is_not_decoded_whole(rng, queries):
    q, k = normal(rng, (2, queries, 64)), quantized(rng, (2, 20_000, 64), "int8 by row")[0]
    assert peak_bytes(lambda: zj.attention(q, k, k)) < 50_000


@pytest.mark.parametrize("code", ["int4", "int8"])
@pytest.mark.parametrize("kind", ["one large group", "unused groups"])
def test_a_very_uneven_group_index_is_not_padded(rng, code, kind):
    index = np.maximum(np.arange(1024) - 960, 0) if kind == "one large group" else np.arange(1024) % 2 * 63
    index, scale = rng.permutation(index), (rng.integers(1, 64, (40, 64)) / 128).astype(np.float32)
    codes = rng.integers(-8, 8, (40, 1024))
    weight, values = zj.QuantizedArray(codes.astype(code), scale, group_index=index), codes * f64(scale)[:, index]
    packed = zj.prepack(weight)
    assert packed.nbytes <= 2 * weight.nbytes
    assert (np.asarray(packed.unpack()) == values).all() and (zj.embedding(packed, [39, 2]) == values[[39, 2]]).all()
    for rows in (1, 20):
        x = rng.integers(-127, 128, (rows, 1024)).astype(np.float32)
        expected, size = x @ values.T, np.sqrt(f64(x) ** 2 @ values.T**2)
        for result in (zj.linear(x, weight), zj.linear(x, packed), zj.matmul(x, weight.T)):
            assert_near(result, expected, ulps=8, scale=size)
        assert (abs(zj.linear(x, packed, quantize_input=True) - expected) < 0.02 * size).all()


def test_a_transposed_table_at_every_vector_width(vector_width, rng):
    table, values = (x.T for x in quantized(rng, (37, 71), "uint4 in odd groups"))
    assert (zj.embedding(table, [70, 1]) == values[[70, 1]]).all()
