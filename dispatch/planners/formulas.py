"""Planning a formula's loops."""

from __future__ import annotations

from ...kernels.formulas.expression import Formula
from ..program.operands import Operand
from ..program.plans import Plan


def evaluate(
    plan: Plan, formula: Formula, shape: tuple[int, ...], reduced: tuple[int, ...], *operands: Operand
) -> None:
    """The operands are the formula's inputs, broadcast to `shape`, and then its outputs, all with any strides.

    An output has that shape too, but for one that is the same all along the `reduced` axes, where its size is 1.
    An output may be an input, element for element; otherwise none overlaps another operand.
    """
    raise NotImplementedError
