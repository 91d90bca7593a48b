"""What a family of benchmarks describes: bars, the cases that count towards them, and each case's contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Call = Callable[[], Any]

SHORT_NAMES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}
FLOATS = ("float32", "bfloat16")  # the types the speed bars are set for


@dataclass(frozen=True)
class Bar:
    """A class of cases and what it must reach, judged for each dtype apart.

    A "ratio" (the fastest peer's time over ours) or a "share" (of the hardware limit) is a geometric mean that
    must reach `target`, and no ratio may be under `floor`. Every case must take fewer "seconds" than `target`.
    A class without a target is only reported.
    """

    name: str
    target: float | None
    metric: Literal["ratio", "share", "seconds"] = "ratio"
    floor: float = 0.9

    def of(self, dtype: str) -> str:
        """The name of its class in this type."""
        return f"{self.name}-{SHORT_NAMES.get(dtype, dtype)}"


@dataclass(frozen=True)
class Peer:
    """Another library's best way to do a case's job."""

    library: str  # a key of bench.peers.PACKAGES
    prepare: Callable[[], Call]  # untimed: copies and packs the weights, and returns the call to time
    note: str = ""  # tells apart two paths of one library
    needs: str = ""  # an LLVM CPU feature without which the call crashes or returns garbage
    read: Callable[[Any], Any] = lambda result: result  # to the layout of our result
    checked: bool = True  # off for a yardstick, such as a copy, that computes something else
    fallback: bool = False  # runs only if no other peer can
    dtype: str = ""  # what it computes on, where that is not the case's type

    @property
    def name(self) -> str:
        return f"{self.library} ({self.note})" if self.note else self.library


@dataclass(frozen=True)
class Contest:
    """One case made concrete: our call, the peers' calls, the right answer and the work it takes."""

    prepare: Callable[[], Call]  # our side, as Peer.prepare
    peers: list[Peer]
    expected: np.ndarray  # float64, for result[sample]
    tolerance: float  # our largest error, over the largest expected magnitude
    sample: Any = ...
    flops: float = 0
    peak: str = "float32"  # the type whose peak bounds `flops`
    nbytes: float = 0  # the least that one call reads and writes
    copies: int = 1  # each contender is prepared this many times and the copies take turns, to defeat the cache
    period: int = 1  # calls after which a prepared call has seen all of its data
    before: Call | None = None  # untimed, ahead of every single call of ours
    close: Call | None = None


@dataclass(frozen=True)
class Case:
    """A row of the table. `build(case)` makes its data, so a row itself costs nothing."""

    bars: tuple[Bar, ...]  # the first one names the case
    dtype: str
    shape: tuple[int, ...]
    build: Callable[["Case"], Contest]
    variant: str = ""
    from_memory: bool = False

    @property
    def id(self) -> str:
        shape = "x".join(map(str, self.shape))
        return "-".join(filter(None, [self.bars[0].of(self.dtype), self.variant, shape, "mem" * self.from_memory]))
