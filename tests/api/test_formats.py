"""Checkpoint layouts, packed here from their definitions and checked against their owners' libraries where we can."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import normal
from tests.support.quantization_reference import onnx_runtime

equal, formats = np.testing.assert_array_equal, zj.formats
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(nibbles, dtype="int32", order=None):
    """Along the last axis, padded with ones; nibble i of a word holds element `order[i]`."""
    each = 2 * np.dtype(dtype).itemsize
    padded = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, -nibbles.shape[-1] % each)], constant_values=15)
    groups = padded.reshape(*nibbles.shape[:-1], -1, each)[..., list(order or range(each))].astype(np.int64)
    return (groups << 4 * np.arange(each)).sum(-1).astype(dtype)


def layer(rng, n, k, size, shuffled=False):
    """Codes [N, K], zero points and scales [N, groups], the group index, and the weight."""
    grid, index = (n, -(-k // size)), np.arange(k) // size
    index = rng.permutation(index) if shuffled else index
    codes, zeros, scales = rng.integers(0, 16, (n, k)), rng.integers(0, 16, grid), normal(rng, grid, "float16")
    return codes, zeros, scales, index, ((codes - zeros[:, index]) * scales[:, index]).astype("f4")


def assert_holds(q, weight, bits=4):
    equal(np.asarray(q), weight, strict=True)
    assert q.nbytes <= weight[..., 0].size * -(-weight.shape[-1] * bits // 8) + 8 * q.scale.size + 4 * q.shape[-1]


def test_the_published_words():
    assert packed(np.arange(8)) == 0x76543210 and packed(np.arange(8), order=(0, 2, 4, 6, 1, 3, 5, 7)) == 0x75316420
    gptq = formats.from_gptq(np.full((1, 8), 0x76543210, "i4"), np.int32([[0x77777777]]), np.ones((1, 8), "f2"))
    equal(np.asarray(gptq)[0], np.arange(8) - 8)
    equal(
        np.asarray(formats.from_awq(np.int32([[0x75316420]]), np.int32([[0]]), np.ones((1, 8), "f2")))[:, 0], range(8)
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("k", "size", "shuffled"), [(128, 32, False), (96, 96, False), (192, 128, False), (80, 32, True)]
)
def test_gptq(rng, version, k, size, shuffled):
    codes, zeros, scales, index, weight = layer(rng, 24, k, size, shuffled)
    arrays = packed(codes).T, packed((zeros.T - (version == 1)) % 16), scales.T
    q = formats.from_gptq(*arrays, index, version=version)
    assert_holds(q, weight)
    assert q.block_size == (1, size) and (q.group_index is not None) == shuffled
    assert_holds(formats.from_gptq(*(np.stack([a, a]) for a in arrays), index, version=version), np.stack([weight] * 2))
    if not shuffled:
        assert_holds(formats.from_gptq(*arrays, group_size=-1 if size == k else size, version=version), weight)
    if k % size:
        with pytest.raises(ValueError, match="give group_size or g_idx"):
            formats.from_gptq(*arrays)
    else:
        assert_holds(formats.from_gptq(*arrays, version=version), weight)


def test_awq(rng):
    codes, zeros, scales, _, weight = layer(rng, 24, 96, 32)
    qweight, qzeros = (packed(a.T, order=(0, 2, 4, 6, 1, 3, 5, 7)) for a in (codes, zeros))
    assert_holds(formats.from_awq(qweight, qzeros, scales.T), weight)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q8_0", "MXFP4"])
def test_gguf_against_its_package(rng, kind):
    gguf = pytest.importorskip("gguf")
    x, member = normal(rng, (2, 5, 96)), gguf.GGMLQuantizationType[kind]
    x[0, 0] = 0
    data = gguf.quantize(x, member)
    weight = gguf.dequantize(data, member)
    for given in (data, data.tobytes(), memoryview(data.tobytes())):
        assert_holds(formats.from_gguf(given, kind, x.shape), weight, 8 if kind == "Q8_0" else 4)
    q = formats.from_gguf(data, member, np.uint64(x.shape))
    data[...] = 0
    equal(np.asarray(q), weight)


def test_mxfp4_in_both_layouts(rng):
    codes, exponents = rng.integers(0, 16, (2, 3, 2, 32)), rng.integers(100, 150, (2, 3, 2), np.uint8)
    exponents[0, :2] = [[0, 1], [252, 127]]
    weight = np.ldexp(E2M1[codes], exponents[..., None].astype(int) - 127).reshape(2, 3, 64)
    assert_holds(formats.from_mxfp4(packed(codes, "uint8"), exponents), weight)
    data = np.concatenate([exponents[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).astype(np.uint8)
    assert_holds(formats.from_gguf(data, "MXFP4", (2, 3, 64)), weight)


@pytest.mark.parametrize("zero_kind", ["absent", "packed", "float"])
@pytest.mark.parametrize(("k", "size"), [(64, 16), (75, 32)])
def test_matmul_nbits_against_onnx_runtime(rng, zero_kind, k, size):
    n, blocks = 6, -(-k // size)
    inputs = {"b": rng.integers(0, 256, (n, blocks, size // 2), np.uint8), "scales": normal(rng, (n, blocks))}
    if zero_kind != "absent":
        zeros = rng.integers(0, 16, (n, blocks))
        inputs["zeros"] = packed(zeros, "uint8") if zero_kind == "packed" else zeros.astype("f4") + 0.25
    attributes = {"K": k, "N": n, "bits": 4, "block_size": size, "domain": "com.microsoft"}
    weight = onnx_runtime("MatMulNBits", np.eye(k, dtype="f4"), inputs, ["y"], **attributes)[0].T
    b, *parameters = inputs.values()
    for given in (parameters, [p.ravel() for p in parameters]):
        np.testing.assert_allclose(formats.from_matmul_nbits(b, *given, k=k, block_size=size), weight, 1e-6, 2e-6)


@pytest.mark.parametrize(("k", "size", "shuffled"), [(128, 32, False), (75, 32, False), (64, 16, True)])
def test_compressed_tensors(rng, k, size, shuffled):
    codes, zeros, scales, index, weight = layer(rng, 11, k, size, shuffled)
    g_idx = index if shuffled else np.full(k, -1)
    q = formats.from_compressed_tensors(
        packed(codes), scales, np.array([11, k]), packed(zeros.T).T, g_idx, group_size=size
    )
    assert_holds(q, weight)
    q = formats.from_compressed_tensors(packed(codes), scales, (11, k), g_idx=index)
    assert_holds(q, ((codes - 8) * scales[:, index]).astype("f4"))
    assert q.zero_point is None


def byte_words(codes):
    return np.pad(codes, [(0, 0), (0, -codes.shape[1] % 4)], constant_values=255).astype("u1", order="C").view("<i4")


@pytest.mark.parametrize("shuffled", [False, True])
def test_eight_bit_layers(rng, shuffled):
    _, _, scales, index, _ = layer(rng, 11, 76, 32, shuffled)
    codes, zeros = rng.integers(0, 256, (11, 76)), rng.integers(0, 256, (11, 3))
    zeros[0, :2] = 0, 255
    weight = ((codes - zeros[:, index]) * scales[:, index]).astype("f4")
    for version in (1, 2):
        qzeros = byte_words((zeros.T - (version == 1)) % 256)
        assert_holds(
            formats.from_gptq(byte_words(codes).T, qzeros, scales.T, index, version=version, bits=8), weight, 8
        )
    q = formats.from_compressed_tensors(byte_words(codes), scales, (11, 76), byte_words(zeros.T).T, index, bits=8)
    assert_holds(q, weight, 8)
    q = formats.from_compressed_tensors(byte_words(codes[:, :75]), scales, (11, 75), g_idx=index[:75], bits=8)
    assert_holds(q, ((codes - 128) * scales[:, index]).astype("f4")[:, :75], 8)
    with pytest.raises(ValueError, match="bits must be 4 or 8, got 3"):
        formats.from_gptq(byte_words(codes).T, qzeros, scales.T, bits=3)


@pytest.mark.parametrize("with_zeros", [False, True])
def test_eight_bit_matmul_nbits_against_onnx_runtime(rng, with_zeros):
    inputs = {"b": rng.integers(0, 256, (6, 3, 32), np.uint8), "scales": normal(rng, (6, 3))}
    if with_zeros:
        inputs["zeros"] = rng.integers(0, 256, (6, 3), np.uint8)
    attributes = {"K": 75, "N": 6, "bits": 8, "block_size": 32, "domain": "com.microsoft"}
    weight = onnx_runtime("MatMulNBits", np.eye(75, dtype="f4"), inputs, ["y"], **attributes)[0].T
    np.testing.assert_allclose(formats.from_matmul_nbits(*inputs.values(), k=75, block_size=32, bits=8), weight, 1e-6)


def words(*shape):
    return np.zeros(shape, np.int32)


def octets(*shape, value=0):
    return np.full(shape, value, np.uint8)


S = np.ones((2, 8), "f2")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: formats.from_gptq(S, words(2, 1), S), "qweight has dtype"),
        (lambda: formats.from_gptq(words(8), words(2, 1), S), "qweight has shape"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 2), S), "qzeros has shape"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S.T), "scales has shape"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S * np.inf), "scales must be finite"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S, words(63)), "g_idx has shape"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S, words(64) + 2), "g_idx holds 2"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S, group_size=16), "group_size is 16"),
        (lambda: formats.from_gptq(words(8, 8), words(2, 1), S, version=3), "version"),
        (lambda: formats.from_awq(words(7, 1), words(2, 1), S), "scales has 2 groups"),
        (lambda: formats.from_awq(words(8, 1), words(1, 1), S), "qzeros has shape"),
        (lambda: formats.from_gguf(octets(18), "Q4_K", (32,)), "kind"),
        (lambda: formats.from_gguf(octets(17), "Q4_0", (32,)), "data has 17 bytes"),
        (lambda: formats.from_gguf(octets(18), "Q4_0", (32, 1)), "shape"),
        (lambda: formats.from_gguf(octets(32, 36), "Q4_0", (64, 32)), "NumPy's order"),
        (lambda: formats.from_gguf(octets(17, value=255), "MXFP4", (32,)), "data holds the exponent 255"),
        (lambda: formats.from_matmul_nbits(octets(2, 8, 8), S, k=128, block_size=24), "block_size"),
        (lambda: formats.from_matmul_nbits(octets(2, 8, 16), S, k=128, block_size=16), "b has shape"),
        (lambda: formats.from_matmul_nbits(octets(2, 8, 8), S.T, k=128, block_size=16), "scales has shape"),
        (lambda: formats.from_matmul_nbits(octets(2, 8, 8), S, octets(2, 8), k=128, block_size=16), "zero_points"),
        (lambda: formats.from_compressed_tensors(words(2, 8), S, (2, 128)), "packed has shape"),
        (lambda: formats.from_compressed_tensors(words(2, 8), S.T, (2, 64)), "scale has shape"),
        (lambda: formats.from_compressed_tensors(words(2, 8), S, (2, 64), words(2, 8)), "zero_point has shape"),
        (lambda: formats.from_mxfp4(octets(2, 3, 8), octets(2, 3)), "blocks has shape"),
        (lambda: formats.from_mxfp4(octets(2, 3, 16), octets(3, 2)), "scales has shape"),
        (lambda: formats.from_mxfp4(octets(2, 3, 16), octets(2, 3, value=255)), "scales holds the exponent 255"),
    ],
)
def test_errors_name_the_argument(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
