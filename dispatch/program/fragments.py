"""Laying an operator's phases out as words: the fragment that `runtime.launch` copies, relocates and runs."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels import runtime
from ...kernels.lang import Bound, Late, words_of
from ...kernels.simd import Target
from ..runtime import code_cache
from .operands import Operand

# What an operand may lie in: the fragment, the operator's workspace, or from here on its arrays and then its results.
FRAGMENT_SLOT, WORKSPACE_SLOT, FIRST_SLOT = range(3)


@dataclass(frozen=True)
class Length(Late):
    """Bound to a kernel's parameter, it becomes the length that an axis of one of the call's arrays has in each run."""

    slot: int
    axis: int


class _Assembler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.words: list[int] = [0] * runtime.HEADER
        self.relocations: list[int] = []  # pairs: a word, and the slot whose address is added to it

    def table(self, items: Sequence[Any]) -> int:
        """Append the items as words, with whatever they point to after them. Returns the byte offset."""
        start = len(self.words)
        self.words += [0] * len(items)
        for position, item in enumerate(items, start):
            self.words[position] = item if type(item) is int else self._word(position, item)
        return 8 * start

    def _word(self, position: int, item: Any) -> int:
        if isinstance(item, Bound):
            item = [code_cache.address(item.variant, self.target), *item.words]
        if isinstance(item, list | tuple):
            item = Operand(FRAGMENT_SLOT, "int64", (), (), self.table(item))
        if isinstance(item, Operand):
            self.relocations += [position, item.slot]
            return item.offset
        if isinstance(item, Length):
            self.relocations += [position, -item.slot]
            return item.axis
        return struct.unpack("q", struct.pack("d", item))[0] if isinstance(item, float) else item or 0


def assemble(phases: list[runtime.Phase], target: Target) -> np.ndarray:
    assembler = _Assembler(target)
    assembler.table(words_of(runtime.Phase, phases))
    words, relocations = assembler.words, assembler.relocations
    words[runtime.WORDS], words[runtime.PHASES] = len(words), len(phases)
    words[runtime.RELOCATIONS] = len(relocations) // 2
    return np.array(words + relocations, np.int64)
