"""A formula without reductions as a step of an epilogue."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..post_ops import Step
from ..simd import Value, splat
from .expression import Formula
from .operations import apply, cast

REAL = "float32"  # in a recorded step, it stands for the type that the epilogue computes in


def _evaluated(formula: Formula, x: Value, operands: Sequence[Value], real: str = REAL) -> Value:
    inputs = iter((x, *operands))
    values: list[Value] = []
    for op, declared, arguments in formula.terms:
        dtype = real if declared == REAL else declared
        values.append(cast(next(inputs), dtype) if op == "input" else apply(op, dtype, *(values[i] for i in arguments)))
    return values[formula.outputs[0]].to(x.dtype)


@dataclass(frozen=True)
class _Evaluation:
    formula: Formula

    def __call__(self, x: Value, *operands: Value) -> Value:
        return _evaluated(self.formula, x, operands)

    def __str__(self) -> str:
        return str(self.formula)


@dataclass(frozen=True)
class Recorded:
    """A user's step. Its inputs after the first are `numbers`, which are compiled in.

    Every call hashes its steps, so `digest` stands for the formula and the numbers. It also tells 0.0 from -0.0.
    """

    name: str
    digest: str
    formula: Formula = field(compare=False)
    numbers: tuple[float, ...] = field(compare=False)

    @classmethod
    def of(cls, name: str, formula: Formula, numbers: Sequence[float]) -> Recorded:
        digest = hashlib.sha256(repr(formula).encode() + struct.pack(f"{len(numbers)}d", *numbers))
        return cls(name, digest.hexdigest()[:24], formula, tuple(numbers))

    def __call__(self, x: Value) -> Value:
        return _evaluated(self.formula, x, [splat(number, x.dtype, x.lanes) for number in self.numbers], x.dtype)

    def __str__(self) -> str:
        return f"{self.name}#{self.digest}"


def as_step(formula: Formula) -> Step:
    """The formula's first input is the running value, and its one output the next. The other inputs are operands.

    Each arrives in the epilogue's type and is cast to its term's, so that type must hold it exactly.
    """
    return Step(_Evaluation(formula), formula.inputs - 1)
