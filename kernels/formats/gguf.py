"""GGUF's kinds of block, as data: where each bit of a code or a parameter lies. One reader serves them all.

A weight is `code * scale + offset`. The larger blocks have two levels: each group of a block multiplies the block's
scale, and its offset, by a small integer of its own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import simd
from ..simd import Pointer, Value

STEP = 16  # codes that are read at a time; no group is shorter


class Piece(NamedTuple):
    """`width` bits of a byte, from bit `shift` up. They are a number's bits from `place` up."""

    byte: int
    shift: int
    width: int
    place: int


Field = Callable[[int], list[Piece]]  # the pieces of each of a series of numbers


def _planes(*planes: tuple[int, int, int]) -> Field:
    """Each (start, width, run), lowest bits first. Numbers fill the low bits of `run` bytes, then the next bits."""

    def pieces(i: int) -> list[Piece]:
        found: list[Piece] = []
        for start, width, run in planes:
            lap, level = divmod(i // run, 8 // width)
            found.append(Piece(start + lap * run + i % run, level * width, width, sum(p.width for p in found)))
        return found

    return pieces


def _sixes(i: int) -> list[Piece]:
    """Q4_K's and Q5_K's sixteen six-bit multipliers. The last four of each eight use the bits that the first leave."""
    half, j = divmod(i, 8)
    own = 4 + 4 * half + j % 4
    return [Piece(own, 0, 6, 0)] if j < 4 else [Piece(8 + j, 4 * half, 4, 0), Piece(own, 6, 2, 4)]


def _width(field: Field) -> int:
    return sum(piece.width for piece in field(0))


def _read(block: Pointer, field: Field, numbers: range) -> Value:
    """A vector of uint8. No byte but theirs and those between is touched."""

    def plane(pieces: tuple[Piece, ...]) -> Value:
        at, shifts, widths, places = zip(*pieces, strict=True)
        octets = simd.load(block + min(at), max(at) - min(at) + 1)[[byte - min(at) for byte in at]]
        masks = simd.constant([2**width - 1 for width in widths], "uint8")
        return ((octets >> simd.constant(shifts, "uint8")) & masks) << simd.constant(places, "uint8")

    return functools.reduce(operator.or_, map(plane, zip(*map(field, numbers), strict=True)))


def _write(blocks: np.ndarray, field: Field, numbers: np.ndarray) -> None:
    """NumPy's inverse of `_read`, into zeros."""
    alike: dict[tuple[int, ...], list[tuple[int, int]]] = {}  # no two of these share a byte
    for i in range(numbers.shape[-1]):
        for byte, *bits in field(i):
            alike.setdefault(tuple(bits), []).append((i, byte))
    for (shift, width, place), members in alike.items():
        picks, at = map(list, zip(*members, strict=True))
        blocks[..., at] |= (numbers[..., picks].view(np.uint8) >> place & 2**width - 1) << shift


class Kind(NamedTuple):
    dtype: str  # of its codes, one to an element
    size: int  # weights in a block
    nbytes: int
    codes: Field
    scale_at: int  # a float16, or for float4 codes an exponent
    offset_at: int | None = None  # a float16; with two levels, it is subtracted
    zero: int = 0  # the stored code of 0
    table: tuple[int, ...] = ()  # the code that each stored one stands for
    group: int = 32
    multipliers: Field | None = None  # of the scale for each group, then of the offset
    multiplier_zero: int = 0

    @property
    def bits(self) -> int:
        return _width(self.codes)

    @property
    def groups(self) -> int:
        return self.size // self.group

    @property
    def is_plain(self) -> bool:
        """Whether arrays of `dtype` codes and of their parameters are as narrow."""
        return (self.dtype.endswith(str(self.bits)) and not self.multipliers) or simd.is_float(self.dtype)

    @property
    def scale_type(self) -> str:
        """Of a block's own scale and offset."""
        return "bfloat16" if simd.is_float(self.dtype) else "float16"

    @property
    def offset_type(self) -> str:
        return "" if self.offset_at is None else self.scale_type

    @property
    def multiplier_type(self) -> str:
        """Holds a group's multiplier, or if there are two, the scale's in its low half and the offset's in its high."""
        if not self.multipliers:
            return ""
        return "int8" if self.offset_at is None else "uint8" if _width(self.multipliers) <= 4 else "uint16"

    def stored(self, block: Pointer, k: int) -> Value:
        """A `STEP` of codes as int8, before any table."""
        return _read(block, self.codes, range(k, k + STEP)).view("int8") - self.zero

    def elements(self, block: Pointer, k: int) -> Value:
        """The same in `dtype`."""
        codes = self.stored(block, k)
        return (simd.lookup(self.table, "int8", codes) if self.table else codes).view(self.dtype)

    def scale(self, block: Pointer) -> Value:
        if self.scale_type == "bfloat16":  # 2 ** (e - 127), which for 0 is subnormal
            return simd.at_least(block[self.scale_at].to("int16") << 7, 0x40).view("bfloat16")
        return (block + self.scale_at).view("float16")[0]

    def offset(self, block: Pointer) -> Value | None:
        if self.offset_at is None:
            return None
        return ((block + self.offset_at).view("uint16")[0] ^ (0x8000 if self.multipliers else 0)).view("float16")

    def multiplier_vectors(self, block: Pointer) -> list[Value]:
        """int8 with a lane for each group: the scale's, and the offset's if there is one."""
        assert self.multipliers
        starts = range(0, self.groups * (1 if self.offset_at is None else 2), self.groups)
        halves = (
            [_read(block, self.multipliers, range(i, i + 4)) for i in range(n, n + self.groups, 4)] for n in starts
        )
        return [simd.join(fours).view("int8") - self.multiplier_zero for fours in halves]

    def parameters(self, block: Pointer) -> list[Value]:
        """The scale and any offset of each group. With two levels they are float32, which holds them exactly."""
        own = [p for p in (self.scale(block), self.offset(block)) if p is not None]
        if not self.multipliers:
            return [simd.splat(p, p.dtype, 1) for p in own]
        return [m.to("float32") * p.to("float32") for p, m in zip(own, self.multiplier_vectors(block), strict=True)]

    def assembled(self, codes: np.ndarray, scale: np.ndarray, offset: Any, multipliers: Any) -> np.ndarray:
        """Blocks from their parts as a pack holds them, with a last axis for those of which a block has several."""
        blocks = np.zeros((*scale.shape, self.nbytes), np.uint8)
        _write(blocks, self.codes, codes)
        if self.multipliers and offset is not None:
            high, low = np.divmod(multipliers, 16**multipliers.itemsize)
            offset, multipliers = -offset, np.concatenate([low, high], -1)
        for at, half in ((self.scale_at, scale), (self.offset_at, offset)):
            if at is not None:
                blocks[..., at : at + 2] = half[..., None].copy().view(np.uint8)
        if self.multipliers:
            _write(blocks, self.multipliers, multipliers.astype(np.uint8) + np.uint8(self.multiplier_zero))
        return blocks


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# fmt: off
KINDS = {
    "Q4_0": Kind("int4", 32, 18, _planes((2, 4, 16)), 0, zero=8),
    "Q4_1": Kind("uint4", 32, 20, _planes((4, 4, 16)), 0, 2),
    "Q5_0": Kind("int8", 32, 22, _planes((6, 4, 16), (2, 1, 1)), 0, zero=16),
    "Q5_1": Kind("uint8", 32, 24, _planes((8, 4, 16), (4, 1, 1)), 0, 2),
    "Q8_0": Kind("int8", 32, 34, _planes((2, 8, 16)), 0),
    "MXFP4": Kind("float4_e2m1fn", 32, 17, _planes((1, 4, 16)), 0),
    "IQ4_NL": Kind("int8", 32, 18, _planes((2, 4, 16)), 0, table=_IQ4),
    "IQ4_XS": Kind("int8", 256, 136, _planes((8, 4, 16)), 0, table=_IQ4,
                   multipliers=_planes((4, 4, 1), (2, 2, 1)), multiplier_zero=32),
    "Q2_K": Kind("uint8", 256, 84, _planes((16, 2, 32)), 80, 82, group=16, multipliers=_planes((0, 4, 16))),
    "Q3_K": Kind("int8", 256, 110, _planes((32, 2, 32), (0, 1, 32)), 108, zero=4, group=16,
                 multipliers=_planes((96, 4, 8), (104, 2, 4)), multiplier_zero=32),
    "Q4_K": Kind("uint4", 256, 144, _planes((16, 4, 32)), 0, 2, multipliers=_sixes),
    "Q5_K": Kind("uint8", 256, 176, _planes((48, 4, 32), (16, 1, 32)), 0, 2, multipliers=_sixes),
    "Q6_K": Kind("int8", 256, 210, _planes((0, 4, 64), (128, 2, 32)), 208, zero=32, group=16,
                 multipliers=_planes((192, 8, 16))),
}
# fmt: on
