"""GGUF's kinds and codes of five and six bits: exact values, narrow storage, and every product."""

import copy
import pickle

import numpy as np
import pytest

import zenjit as zj
from tests.support import THOROUGH, assert_near, assert_product, assert_same_bits, f64, normal
from tests.support.gguf_files import NARROW, random_blocks
from tests.support.internals import fenced, tier
from tests.support.quantization_reference import as_int8, exact_values

equal = np.testing.assert_array_equal
TIERS = ["avx2", "generic", "avx2_vnni", "avx512", "avx512_bf16", "neon_i8mm"]
WAYS = {"float": {}, "int16": {"precision": "int16"}, "int8": {"quantize_input": True}}


def tensor(rng, kind, shape):
    data, values = random_blocks(rng, kind, shape)
    return zj.formats.from_gguf(data, kind, shape), values


def check_product(rng, q, values, way, rows=(1, 3, 41)):
    for m in rows:
        x = normal(rng, (m, q.shape[-1]))
        actual = zj.linear(x, q, **WAYS[way])
        if way == "int16":  # each input is rounded by up to a 2**15th or so of its block's largest
            rounding = abs(x).max() * 2.0**-14 * np.sqrt((f64(values) ** 2).sum(-1))
            assert (abs(actual - f64(x) @ f64(values).T) <= 4 * rounding).all()
        else:
            groups = np.arange(q.shape[-1]) // q.block_size[-1]
            assert_product(actual, as_int8(x, groups) if way == "int8" else x, values, ulps=4)


@pytest.mark.parametrize("kind", NARROW)
def test_each_kind_has_the_files_values_in_the_files_room(rng, kind):
    data, values = random_blocks(rng, kind, (2, 64, 768))
    q = zj.formats.from_gguf(data, kind, values.shape)
    data_bytes, data[...] = data.nbytes, 0
    packed = zj.prepack(q)
    assert q.nbytes == data_bytes <= packed.nbytes <= 1.05 * data_bytes
    assert kind in repr(q) and kind in repr(packed) and q.dtype == packed.dtype
    for same in (q, packed.unpack(), pickle.loads(pickle.dumps(packed)).unpack(), pickle.loads(pickle.dumps(q))):
        equal(np.asarray(same), values, strict=True)
        assert same.nbytes == data_bytes


@pytest.mark.parametrize("kind", NARROW if THOROUGH else ["Q4_K", "IQ4_NL"])
def test_codes_and_parameters_are_derived(rng, kind):
    q, values = tensor(rng, kind, (3, 512))
    assert q.codes.dtype == q.dtype and q.zero_point is None and not q.scale.flags.writeable
    equal(exact_values(q).astype("f4"), values)
    equal(exact_values(q.T).astype("f4"), values.T)


# Between them, the first few have each plane, each type of multiplier, the table, and each way of summing.
FEW = [("Q6_K", "int8"), ("Q5_K", "int8"), ("IQ4_XS", "int8"), ("Q2_K", "float"), ("Q3_K", "int16")]
EVERY = [(name, kind, way) for name in TIERS for kind in NARROW for way in WAYS]


@pytest.mark.parametrize(("name", "kind", "way"), EVERY if THOROUGH else [("avx2", *pair) for pair in FEW])
def test_products(rng, name, kind, way):
    with zj.options(isa=tier(name)):
        check_product(rng, *tensor(rng, kind, (70, 3328)), way)


@pytest.mark.parametrize("kind", ["Q6_K", "Q5_K"])
@pytest.mark.parametrize("byte", [0, 255])
def test_the_largest_codes_overflow_no_short_sum(kind, byte):
    data = np.full((16, 210 if kind == "Q6_K" else 176), byte, np.uint8)
    data[:, slice(192, None) if kind == "Q6_K" else slice(16)] = 0x21
    q, x = zj.formats.from_gguf(data, kind, (16, 256)), np.float32([[1], [-1]]).repeat(256, 1)
    with zj.options(isa=tier("avx2")):
        assert_product(zj.linear(x, q, quantize_input=True), x, np.asarray(q), ulps=8)


@pytest.mark.parametrize("at", ["start", "end"])
def test_no_read_leaves_the_blocks_or_the_pack(rng, at):
    with zj.options(isa=tier("avx2")), fenced(at):
        q, values = tensor(rng, "Q6_K", (19, 768))
        equal(np.asarray(q), values)
        check_product(rng, q, values, "int8")
        q = zj.quantize(normal(rng, (19, 75)), bits=5, block_size=32)
        equal(np.asarray(zj.prepack(q).unpack()), np.asarray(q))


def test_experts_and_lookups(rng):
    (gate_up, wide_gate_up), (down, wide_down) = tensor(rng, "Q2_K", (3, 512, 256)), tensor(rng, "Q2_K", (3, 256, 256))
    x, ids = normal(rng, (5, 256)), rng.integers(3, size=(5, 2))
    expected = zj.fused_moe(x, wide_gate_up, wide_down, ids)
    assert_near(zj.fused_moe(x, gate_up, down, ids), expected, ulps=64, scale=abs(expected).max())
    for table in (down[1], zj.prepack(down[1]), down[1].T):
        wanted = wide_down[1].T if table is down[1].T else wide_down[1]
        equal(zj.embedding(table, [[255, 0]]), wanted[[[255, 0]]])
    assert_near(zj.embedding_bag(down[1], ids), f64(wide_down[1][ids]).sum(1), scale=1)


def test_rows_are_taken_and_joined_without_widening(rng):
    (q, values), (other, _) = tensor(rng, "Q4_K", (6, 256)), tensor(rng, "Q5_K", (6, 256))
    for move in (
        *(lambda a, key=key: a[key] for key in (2, slice(1, 6, 2), [4, 0], slice(0))),
        lambda a: np.concatenate([a, a[:1]]),
        lambda a: np.stack([a, a[::-1]]).mT[1],
        lambda a: copy.deepcopy(a.T),
    ):
        equal(np.asarray(move(q)), move(values))
        assert move(q).nbytes == move(values).size * 144 // 256
    for move in (lambda a: a.T[3:40], lambda a: a[0][7], lambda a: np.concatenate([a.T, a.T])):
        equal(np.asarray(move(q)), move(values))
    with pytest.raises(ValueError, match="Q5_K, but array 0 has Q4_K"):
        np.concatenate([q, other])


def test_any_side_of_a_product_and_jit(rng):
    q, values = tensor(rng, "Q2_K", (24, 256))
    x, y, ids = normal(rng, (2, 256)), normal(rng, (2, 24)), np.array([23, 1])
    assert_product(x @ q.T, x, values)
    assert_product(y @ q, y, values.T)
    assert_product(zj.linear(q, x), values, x)

    def model(x, q, ids):
        return zj.linear(x, q), zj.embedding(q, ids), zj.dequantize(q[ids]), x[:1] + q

    expected = model(x, q, ids)
    for traced in (zj.jit(model)(x, q, ids), zj.jit(lambda x, ids: model(x, q, ids))(x, ids)):
        for actual, wanted in zip(traced, expected, strict=True):
            assert_same_bits(actual, wanted)
    equal(expected[3], x[:1] + values)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"] if THOROUGH else ["uint8"])
def test_inputs_that_are_quantized_already(rng, dtype):
    for name in TIERS[:3] if THOROUGH else TIERS[:1]:
        for kind in ("Q6_K", "Q5_K", "IQ4_NL") if THOROUGH else ("Q6_K",):
            (q, values), limits = tensor(rng, kind, (20, 512)), np.iinfo(dtype)
            codes = rng.choice([limits.min, limits.max, 3], (2, 512)).astype(dtype)
            with zj.options(isa=tier(name)):
                assert_product(zj.linear(zj.QuantizedArray(codes, 0.5), q), codes * 0.5, values, ulps=4)


WIDTHS = [("int8", 5), ("uint8", 6), *([("uint8", 5), ("int8", 6)] if THOROUGH else [])]


@pytest.mark.parametrize(("dtype", "bits"), WIDTHS)
@pytest.mark.parametrize(
    ("shape", "block"), [((9, 256), 32), ((2, 9, 75), 20), ((9, 3), None), ((), None), ((0, 8), 8)]
)
def test_five_and_six_bits(rng, dtype, bits, shape, block):
    x = normal(rng, shape)
    q = zj.quantize(x, dtype, bits=bits, block_size=block)
    scale, zero = zj.quant_params(x, dtype, bits=bits, block_size=block)
    equal(scale, q.scale)
    spread = [
        p.repeat(block, -1)[..., : shape[-1]] if block else p for p in (scale, 0 * scale if zero is None else zero)
    ]
    low = -(2 ** (bits - 1)) * (dtype == "int8")
    equal(q.codes, np.clip(np.rint(x / spread[0]) + spread[1], low, low + 2**bits - 1).astype(dtype), strict=True)
    equal(np.asarray(q), exact_values(q).astype("f4"))
    assert (abs(np.asarray(q) - x) <= 1.001 * abs(spread[0])).all() and f"bits={bits}" in repr(q)
    assert q.codes.min(initial=low + 1) == low or x.size < 2
    code_bytes = int(np.prod(shape[:-1])) * -(-(shape or (1,))[-1] * bits // 8)
    assert q.nbytes == code_bytes + scale.nbytes * (1 if zero is None else 2)
    given = zj.quantize(x, dtype, bits=bits, block_size=block, scale=scale, zero_point=zero)
    equal(given.codes, q.codes)
    if x.ndim > 1:
        for move in (lambda a: a.mT, lambda a: a[1:], lambda a: a.T[1:], lambda a: np.concatenate([a, a])):
            equal(np.asarray(move(q)), move(np.asarray(q)))
        for op, weight in (("linear", q), ("matmul", q.mT), ("matmul", q)):
            back = pickle.loads(pickle.dumps(zj.prepack(weight, op))).unpack()
            equal(back.codes, weight.codes)
            assert f"bits={bits}" in repr(back)


@pytest.mark.parametrize(("dtype", "bits"), WIDTHS if THOROUGH else WIDTHS[:1])
@pytest.mark.parametrize("way", WAYS if THOROUGH else ["int8"])
def test_products_of_five_and_six_bits(rng, dtype, bits, way):
    for block in (32, 20, -1, 2) if THOROUGH else (32,):
        q = zj.quantize(normal(rng, (64, 1000)), dtype, bits=bits, block_size=block, scale_dtype="float16")
        check_product(rng, q, exact_values(q), way)
        equal(zj.embedding(q, [63, 2]), np.asarray(q)[[63, 2]])
        assert block != 32 or zj.prepack(q).nbytes < 1.05 * q.nbytes


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 4), ("int8", 7), ("int4", 5), ("int16", 6), ("int8", 5.0)])
def test_other_widths_are_refused(dtype, bits):
    with pytest.raises((ValueError, TypeError), match="bits"):
        zj.quantize(np.ones(8), dtype, bits=bits)


@pytest.mark.skipif(not THOROUGH, reason="each compiles kernels of its own")
@pytest.mark.parametrize("kind", ["Q4_K", "five bits"])
def test_convolutions_and_groups(rng, kind):
    def narrow(*shape):
        return tensor(rng, kind, shape)[0] if kind in NARROW else zj.quantize(normal(rng, shape), bits=5, block_size=32)

    image, filters, rows = normal(rng, (4, 4, 256)), normal(rng, (3, 3, 256, 8)), normal(rng, (7, 256))
    for q, use in (
        (narrow(4, 4, 256), lambda a: zj.conv2d(a, filters)),
        (narrow(3, 3, 8, 256), lambda a: zj.conv2d(image, a.mT)),
        (narrow(3, 3, 1, 256), lambda a: zj.conv2d(image, a, groups=256)),
        (narrow(3, 8, 256), lambda a: zj.group_matmul(rows, a.mT, [3, 0, 4])),
        (narrow(7, 256), lambda a: zj.group_matmul(a, filters[0], [3, 0, 4])),
    ):
        expected = use(f64(np.asarray(q)))
        assert_near(np.float32(use(q)), expected, ulps=64, scale=abs(expected).max())
