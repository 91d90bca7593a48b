"""A formula as data, so that passes can read, merge and hash it."""

from __future__ import annotations

from typing import NamedTuple

# Each folds its one operand along the formula's reduced axes. Its result broadcasts back along them.
REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin")


class Term(NamedTuple):
    """`op` applied to earlier terms, giving a value of type `dtype`.

    It is "input", for the formula's next input; "cast"; "where"; a reduction; a post-op's name, such as "gelu"; or the
    name of a NumPy ufunc, whose operands have the types of one of that ufunc's loops. Numbers are inputs too, so a new
    one compiles nothing.
    """

    op: str
    dtype: str
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    terms: tuple[Term, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> int:
        return sum(term.op == "input" for term in self.terms)

    @property
    def is_copy(self) -> bool:
        return len(self.terms) == len(self.outputs) == 1

    def __str__(self) -> str:
        return " ".join(term.op for term in self.terms if term.op != "input") or "copy"
