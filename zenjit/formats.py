"""Quantized weights from other libraries' checkpoints.

Each `from_` function returns the `[..., N, K]` `QuantizedArray` that `linear` takes, with their exact values.
"""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from . import _checks
from ._files.storage import gguf_metadata
from ._tensors import granularity, narrow
from ._tensors.arrays import as_array
from ._tensors.nibbles import pack_nibbles, unpack_nibbles
from ._tensors.quantized import QuantizedArray
from .kernels.formats import KINDS
from .kernels.simd import ceil_div

__all__ = [
    "from_awq",
    "from_compressed_tensors",
    "from_gguf",
    "from_gptq",
    "from_matmul_nbits",
    "from_mxfp4",
    "gguf_metadata",
]
__dir__ = __all__.copy  # leaves out what is only imported

_TOP_BITS = {4: 0x88, 8: 0x80}  # flipping a code's top bit turns `value + half the range` into two's complement
_AWQ_NIBBLE = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
_BLOCK = 32  # of MXFP4


def _typed(value: Any, name: str, dtypes: tuple[str, ...], ndim: int = 0) -> np.ndarray:
    array = as_array(value, name)
    if array.dtype.name not in dtypes:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be {' or '.join(dtypes)}")
    if array.ndim < ndim:
        raise ValueError(f"{name} has shape {array.shape}; it must have {ndim} or more axes")
    return array


def _words(value: Any, name: str) -> np.ndarray:
    return _typed(value, name, ("int32", "uint32"), 2)


def _bytes_of(words: np.ndarray) -> np.ndarray:
    """A copy with four bytes for each word, which is how a `QuantizedArray` pairs its nibbles."""
    return words.astype("<u4", order="C").view(np.uint8)


def _bits(bits: Any) -> int:
    if _checks.integer(bits, "bits") not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits}")
    return int(bits)


def _codes_in(octets: np.ndarray, count: int, bits: int) -> np.ndarray:
    """The first `count` along the last axis, one to a uint8."""
    return unpack_nibbles(octets, count) if bits == 4 else octets[..., :count]


def _expect(array: np.ndarray, name: str, shape: tuple[int, ...], reason: str) -> np.ndarray:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but {reason} needs {shape}")
    return array


def _shape(shape: Any, least_axes: int) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else as_array(shape, "shape").reshape(-1)
    if len(sizes) < least_axes:
        raise ValueError(f"shape is {shape!r}; it must be the weight's, [..., N, K]")
    return tuple(_checks.integer(size, "each size in shape", 0) for size in sizes)


def _trimmed(octets: np.ndarray, k: int, bits: int) -> np.ndarray:
    """Fresh rows of codes, without whatever padded them past `k`."""
    octets = np.ascontiguousarray(octets[..., : ceil_div(k * bits, 8)])
    if bits == 4 and k % 2:
        octets[..., -1] &= 15
    return octets


def _signed(octets: np.ndarray, k: int, bits: int) -> np.ndarray:
    """The same in two's complement, from codes that were raised by half their range."""
    return _trimmed(octets ^ _TOP_BITS[bits], k, bits).view(np.int8 if bits == 8 else np.uint8)


def _groups(k: int, groups: int, group_size: Any, g_idx: Any) -> tuple[int, np.ndarray | None]:
    """The size of a group, and the group index if the groups are not consecutive."""
    index = None if g_idx is None else granularity.group_indices(g_idx, "g_idx", k, groups)
    if group_size is not None:
        size = k if _checks.integer(group_size, "group_size") == -1 else _checks.integer(group_size, "group_size", 1)
        if ceil_div(k, size or 1) != groups:
            raise ValueError(f"group_size is {group_size}, but the scales have {groups} groups for {k} inputs")
    elif index is not None:
        size = int(np.bincount(index).max(initial=1))
    else:
        size = ceil_div(k, groups or 1)
        usual = 1 << (size - 1).bit_length()  # a power of two, which may leave a short last group
        if size * groups != k or (groups > 1 and usual != size and ceil_div(k, usual) == groups):
            raise ValueError(f"{groups} groups of {k} inputs do not show the size of a group; give group_size or g_idx")
    size = size or 1
    consecutive = index is None or (ceil_div(k, size) == groups and np.array_equal(index, np.arange(k) // size))
    return size, None if consecutive else index


def _scales_by_group(scales: Any, stack: list[int], n: int) -> np.ndarray:
    """GPTQ's and AWQ's `[..., groups, N]`, as `[..., N, groups]`."""
    scales = granularity.floats(scales, "scales")
    if scales.ndim < 2:
        raise ValueError(f"scales has shape {scales.shape}; it must be [groups, N]")
    return _expect(scales, "scales", (*stack, scales.shape[-2], n), f"qweight, with {n} outputs,").mT


def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    *,
    group_size: int | None = None,
    version: int = 1,
    bits: int = 4,
) -> QuantizedArray:
    """A GPTQ layer.

    - `qweight`, `qzeros`, `scales`: int32 [K/8, N], int32 [groups, N/8], and [groups, N].
    - `g_idx`: [K], the group of each input.
    - `group_size`: the inputs in a group, or -1 for all. It is needed only where the shapes leave it open.
    - `version`: 1 for the "gptq" checkpoint format, which stores each zero point less one, and 2 for "gptq_v2".
    - `bits`: 4, or 8, with which a word holds four codes: [K/4, N] and [groups, N/4].
    """
    if _checks.integer(version, "version") not in (1, 2):
        raise ValueError(f"version must be 1 or 2, got {version}")
    qweight, bits = _words(qweight, "qweight"), _bits(bits)
    *stack, words, n = qweight.shape
    scale, k = _scales_by_group(scales, stack, n), 32 // bits * words
    groups = scale.shape[-1]
    reason = f"a layer of this size with bits={bits}"
    qzeros = _expect(_words(qzeros, "qzeros"), "qzeros", (*stack, groups, ceil_div(n * bits, 32)), reason)
    zero_point = (_codes_in(_bytes_of(qzeros), n, bits).mT + np.uint8(version == 1)) & (2**bits - 1)
    size, index = _groups(k, groups, group_size, g_idx)
    codes = _bytes_of(qweight.mT)
    return QuantizedArray._checked(f"uint{bits}", (*stack, n, k), codes, scale, zero_point, size, None, index)


def from_awq(qweight: Any, qzeros: Any, scales: Any) -> QuantizedArray:
    """A 4-bit AWQ (GEMM) layer: int32 `qweight` `[K, N/8]` and `qzeros` `[groups, N/8]`, and `scales` `[groups, N]`."""

    def by_output(words: np.ndarray) -> np.ndarray:
        nibbles = unpack_nibbles(_bytes_of(words), n).reshape(*words.shape, 8)
        return nibbles[..., _AWQ_NIBBLE].reshape(*words.shape[:-1], n).mT

    qweight = _words(qweight, "qweight")
    *stack, k, words = qweight.shape
    n = 8 * words
    scale = _scales_by_group(scales, stack, n)
    groups = scale.shape[-1]
    if not groups or k % groups:
        raise ValueError(f"scales has {groups} groups, which do not divide qweight's {k} inputs")
    qzeros = _expect(_words(qzeros, "qzeros"), "qzeros", (*stack, groups, words), "a 4-bit layer of this size")
    pairs = pack_nibbles(by_output(qweight))
    return QuantizedArray._checked("uint4", (*stack, n, k), pairs, scale, by_output(qzeros), k // groups or 1)


def _powers_of_two(exponents: np.ndarray, name: str) -> np.ndarray:
    """`2 ** (e - 127)`, which bfloat16 holds exactly; for 0 it is subnormal."""
    if (exponents == 255).any():
        raise ValueError(f"{name} holds the exponent 255, which stands for NaN; it must be 0 to 254")
    return np.maximum(exponents.astype(np.uint16) << 7, 0x40).view("bfloat16")


def from_gguf(data: Any, kind: str, shape: Any) -> QuantizedArray:
    """A GGUF tensor from `data`, its raw bytes.

    `kind` is its type's name, such as "Q4_K". `shape` is in NumPy's order, the reverse of GGUF's.
    """
    kind, shape = _checks.one_of(getattr(kind, "name", kind), "kind", list(KINDS)), _shape(shape, 1)
    if isinstance(data, bytes | bytearray | mmap.mmap):
        data = np.frombuffer(data, np.uint8)
    data = _typed(data, "data", ("uint8", "int8")).view(np.uint8)
    size, width = KINDS[kind].size, KINDS[kind].nbytes
    if shape[-1] % size:
        raise ValueError(f"shape is {shape}; this kind's last size must be a multiple of {size} (GGUF lists it first)")
    grid = (*shape[:-1], shape[-1] // size)
    if data.size != math.prod(grid) * width:
        raise ValueError(f"data has {data.size} bytes, but {kind} of shape {shape} takes {math.prod(grid) * width}")
    if data.ndim == len(shape) > 1 and data.shape[-1] != width:
        _expect(data, "data", (*grid[:-1], grid[-1] * width), f"{kind} of shape {shape}, in NumPy's order,")
    blocks = np.array(data, order="C")
    narrow.check_scales(kind, blocks, "data")
    q = QuantizedArray._wrap(*narrow.gguf_parts(kind, shape, blocks))
    return narrow.widened(q) if KINDS[kind].is_plain else q


def _maybe_flat(array: np.ndarray, name: str, shape: tuple[int, int], reason: str) -> np.ndarray:
    return array.reshape(shape) if array.shape == (math.prod(shape),) else _expect(array, name, shape, reason)


def from_matmul_nbits(
    b: Any, scales: Any, zero_points: Any = None, *, k: int, block_size: int, bits: int = 4
) -> QuantizedArray:
    """The inputs and attributes of ONNX Runtime's `MatMulNBits`.

    - `b`, `scales`: uint8 [N, blocks, block_size * bits / 8], and [N, blocks] or flat.
    - `zero_points`: packed uint8, floats like `scales`, or None for the middle code. It may be flat.
    - `k`, `block_size`, `bits`: the inputs; those that share a scale, a power of two from 16; and 4 or 8.
    """
    k, size = _checks.integer(k, "k", 1), _checks.integer(block_size, "block_size")
    if size < 16 or size & (size - 1):
        raise ValueError(f"block_size must be a power of two from 16, got {size}")
    b, bits = _typed(b, "b", ("uint8",), 2), _bits(bits)
    n, blocks, reason = len(b), ceil_div(k, size), f"a weight with k={k}, block_size={size} and bits={bits}"
    if b.shape != (n, blocks * size * bits // 8):
        _expect(b, "b", (n, blocks, size * bits // 8), reason)
    scale = _maybe_flat(granularity.floats(scales, "scales"), "scales", (n, blocks), reason)
    octets = b.reshape(n, blocks * size * bits // 8)
    if zero_points is None:
        return QuantizedArray._checked(f"int{bits}", (n, k), _signed(octets, k, bits), scale, None, size)
    zero_point = _typed(zero_points, "zero_points", ("uint8", *granularity.SCALE_TYPES, "float64"))
    if zero_point.dtype == np.uint8:
        zero_point = _maybe_flat(zero_point, "zero_points", (n, ceil_div(blocks * bits, 8)), reason)
        zero_point = _codes_in(zero_point, blocks, bits)
    else:
        zero_point = _maybe_flat(granularity.floats(zero_point, "zero_points"), "zero_points", (n, blocks), reason)
    return QuantizedArray._checked(f"uint{bits}", (n, k), _trimmed(octets.copy(), k, bits), scale, zero_point, size)


def from_compressed_tensors(
    packed: Any,
    scale: Any,
    shape: Any,
    zero_point: Any = None,
    g_idx: Any = None,
    *,
    group_size: int | None = None,
    bits: int = 4,
) -> QuantizedArray:
    """A "pack-quantized" layer of compressed-tensors, with `bits` of 4 or 8.

    - `packed`, `scale`, `shape`: its `weight_packed`, `weight_scale` and `weight_shape`.
    - `zero_point`, `g_idx`: its `weight_zero_point` and `weight_g_idx`, if it has them.
    - `group_size`: as in `from_gptq`.
    """
    *stack, n, k = shape = _shape(shape, 2)
    bits = _bits(bits)
    reason = f"a weight of shape {shape} with bits={bits}"
    packed = _expect(_words(packed, "packed"), "packed", (*stack, n, ceil_div(k * bits, 32)), reason)
    scale = granularity.floats(scale, "scale")
    if scale.size == 1:  # per tensor
        scale = np.full((*stack, n, 1), scale.ravel()[0])
    groups = _expect(scale, "scale", (*stack, n, scale.shape[-1]), reason).shape[-1]
    if zero_point is not None:
        zero_point = _typed(zero_point, "zero_point", ("int32", "uint32", "int8"))
        if zero_point.dtype != np.int8:
            words = _expect(zero_point, "zero_point", (*stack, ceil_div(n * bits, 32), groups), reason)
            zero_point = (_codes_in(_bytes_of(words.mT), n, bits).mT - np.uint8(2 ** (bits - 1))).view(np.int8)
        elif zero_point.size == 1:  # the library packs only those of groups and of channels
            zero_point = np.full(scale.shape, zero_point.item(), np.int8)
        _expect(zero_point, "zero_point", scale.shape, reason)
    if g_idx is not None and (as_array(g_idx, "g_idx") == -1).all():  # how the library marks an unused index
        g_idx = None
    size, index = _groups(k, groups, group_size, g_idx)
    codes = _signed(_bytes_of(packed), k, bits)
    return QuantizedArray._checked(f"int{bits}", shape, codes, scale, zero_point, size, None, index)


def from_mxfp4(blocks: Any, scales: Any) -> QuantizedArray:
    """gpt-oss weights: uint8 `blocks` `[..., N, K/32, 16]` and their uint8 exponents `scales` `[..., N, K/32]`."""
    blocks = _typed(blocks, "blocks", ("uint8",), 2)
    *leading, groups, _ = _expect(blocks, "blocks", (*blocks.shape[:-1], _BLOCK // 2), "MXFP4").shape
    scales = _typed(scales, "scales", ("uint8", "float8_e8m0fnu")).view(np.uint8)
    scale = _powers_of_two(_expect(scales, "scales", blocks.shape[:-1], f"blocks of shape {blocks.shape}"), "scales")
    pairs = blocks.copy().reshape(*leading, groups * _BLOCK // 2)
    return QuantizedArray._checked("float4_e2m1fn", (*leading, groups * _BLOCK), pairs, scale, None, _BLOCK)
