"""A formula without reductions as a step of an epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from ..post_ops import Step
from ..simd import Value
from .expression import Formula
from .operations import apply, cast


@dataclass(frozen=True)
class _Evaluation:
    formula: Formula

    def __call__(self, x: Value, *operands: Value) -> Value:
        inputs = iter((x, *operands))
        values: list[Value] = []
        for op, dtype, arguments in self.formula.terms:
            if op == "input":
                values.append(cast(next(inputs), dtype))
            else:
                values.append(apply(op, dtype, *(values[i] for i in arguments)))
        return values[self.formula.outputs[0]].to(x.dtype)

    def __str__(self) -> str:
        return str(self.formula)


def as_step(formula: Formula) -> Step:
    """The formula's first input is the running value, and its one output the next. The other inputs are operands.

    Each arrives in the epilogue's type and is cast to its term's, so that type must hold it exactly.
    """
    return Step(_Evaluation(formula), formula.inputs - 1)
