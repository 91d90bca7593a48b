"""The arithmetic of `ap_fixed`, on int64 codes. It is plain NumPy, so it serves weights and traced arrays alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MAX_BITS = 62  # of any code, so that one more and a sign fit in int64
MAX_INPUT_BITS = 32  # of a type that floats are converted to
_FAR = 2.0**40  # outside all of those

# Whether to add 1 to the floor: from it, the remainder's place against a half, and whether there is a remainder.
_ROUNDS_UP: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "TRN_ZERO": lambda floor, above, tie, inexact: inexact & (floor < 0),
    "RND": lambda floor, above, tie, inexact: above | tie,
    "RND_MIN_INF": lambda floor, above, tie, inexact: above,
    "RND_ZERO": lambda floor, above, tie, inexact: above | tie & (floor < 0),
    "RND_INF": lambda floor, above, tie, inexact: above | tie & (floor >= 0),
    "RND_CONV": lambda floor, above, tie, inexact: above | tie & (floor & 1 == 1),
}
ROUNDINGS, OVERFLOWS = ("TRN", *_ROUNDS_UP), ("WRAP", "SAT", "SAT_ZERO", "SAT_SYM")


class Bounds(NamedTuple):
    """What is known of some codes: their bits after the point, and the least and greatest that they can be."""

    fraction: int
    low: int
    high: int

    @property
    def bits(self) -> int:
        """Without the sign."""
        return max(self.high, ~self.low, 0).bit_length()

    @property
    def narrowest(self) -> str | None:
        """The type in which an exact product can take them."""
        fitting = (np.iinfo(name) for name in ("int8", "uint8", "int16", "uint16"))
        return next((kind.dtype.name for kind in fitting if kind.min <= self.low and self.high <= kind.max), None)


class Fixed(NamedTuple):
    width: int
    fraction: int
    signed: bool
    rounding: str
    overflow: str
    saturated_bits: int  # with WRAP, the top bits that saturate

    @property
    def bounds(self) -> Bounds:
        low = -(self.signed << self.width - 1)
        symmetric = self.signed and self.overflow == "SAT_SYM"
        return Bounds(self.fraction, low | symmetric, low + (1 << self.width) - 1)

    @property
    def only_wraps(self) -> bool:
        """Then a sum does not depend on its order."""
        return self.overflow == "WRAP" and not self.saturated_bits

    def rounded(self, codes: Any, fraction: int) -> Any:
        """Codes with that many bits after the point, at this type's, and not yet in its range."""
        dropped = min(fraction - self.fraction, MAX_BITS)
        if dropped <= 0:
            return codes << -dropped if dropped else codes
        floor = codes >> dropped
        if self.rounding == "TRN":
            return floor
        rest, half = codes & (1 << dropped) - 1, 1 << dropped - 1
        return floor + _ROUNDS_UP[self.rounding](floor, rest > half, rest == half, rest != 0)

    def after_rounding(self, source: Bounds) -> Bounds:
        return Bounds(self.fraction, *(int(self.rounded(end, source.fraction)) for end in source[1:]))

    def holds(self, rounded: Bounds) -> bool:
        return self.bounds.low <= rounded.low and rounded.high <= self.bounds.high

    def in_range(self, codes: Any) -> Any:
        _, low, high = self.bounds
        if self.overflow in ("SAT", "SAT_SYM"):
            return np.minimum(np.maximum(codes, low), high)
        if self.only_wraps:
            return (codes - low & (1 << self.width) - 1) + low
        over = under = 0
        if self.overflow == "WRAP":
            mask = (1 << self.width - self.saturated_bits) - 1
            over = (codes & mask) + (high - mask)
            under = (codes & mask) + low if self.signed else over
        return np.where(codes > high, over, np.where(codes < low, under, codes))

    def cast(self, codes: Any, source: Bounds) -> Any:
        codes = self.rounded(codes, source.fraction)
        return codes if self.holds(self.after_rounding(source)) else self.in_range(codes)

    def after_cast(self, source: Bounds) -> Bounds:
        rounded, (_, low, high) = self.after_rounding(source), self.bounds
        if self.holds(rounded):
            return rounded
        stays_positive = rounded.low >= 0 and not self.only_wraps
        return Bounds(self.fraction, 0 if stays_positive else low, high)

    def of_floats(self, x: Any) -> Any:
        """`ap_fixed` takes an infinity or a NaN for a huge number of its sign."""
        x = x.astype(np.float64)
        x = np.where(abs(x) < _FAR**4, x, np.copysign(_FAR**4, x)) * 2.0**self.fraction
        # A smaller number that wraps and saturates alike fits in int64.
        x = np.where(abs(x) < _FAR, x, x - np.trunc(x * (1 / _FAR)) * _FAR + np.copysign(_FAR, x))
        floor = np.floor(x)
        codes = floor.astype(np.int64)
        if self.rounding != "TRN":
            codes = codes + _ROUNDS_UP[self.rounding](codes, x > floor + 0.5, x == floor + 0.5, x != floor)
        return self.in_range(codes)
