"""Formula nodes while they are being merged, in a form that is cheap to add to."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ...kernels.formulas.expression import REDUCTIONS, Formula, Term
from ...kernels.formulas.schedule import cost
from ..nodes import Node
from ..views import Buffer, View
from .spaces import Embedding, Sizes


class Ref(NamedTuple):
    """A view with the shape of its group. An output of whole rows has no stride along them."""

    buffer: Buffer
    dtype: str
    offset: int
    strides: Sizes

    def view(self, shape: Sizes) -> View:
        return View(self.buffer, self.dtype, shape, self.strides, self.offset)

    def embedded(self, embedding: Embedding) -> Ref:
        return Ref(self.buffer, self.dtype, self.offset, embedding.strides(self.strides))

    @property
    def idle(self) -> Sizes:
        return tuple([axis for axis, stride in enumerate(self.strides) if not stride])

    def distinct(self, shape: Sizes) -> Sizes:
        return tuple([size if stride else 1 for size, stride in zip(shape, self.strides, strict=True)])

    def elements(self, shape: Sizes) -> int:
        return math.prod(self.distinct(shape))


class Group:
    """Axes of size 1 are left out. All its inputs are read before any output is written."""

    def __init__(self, node: Node) -> None:
        formula, shape, reduced = node.static
        self.node, self.position, self.is_changed = node, node.position, False
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        self.shape: Sizes = tuple([shape[axis] for axis in axes])
        self.reduced: Sizes | None = None  # it may be empty, where reductions are of one element each
        if reduced or any(term.op in REDUCTIONS for term in formula.terms):
            self.reduced = tuple([n for n, axis in enumerate(axes) if axis in reduced])
        self.terms: list[Term] = []
        self.numbers: dict[Term, int] = {}  # of the terms but for inputs, so that none comes twice
        self.inputs: dict[Ref, int] = {}
        self.outputs: dict[Ref, int] = {}
        self.cost, self.searches = 0, False

        def ref(view: View) -> Ref:
            strides = [view.strides[axis] if view.shape[axis] != 1 else 0 for axis in axes]
            return Ref(view.buffer, view.dtype, view.offset, tuple(strides))

        refs, numbers = map(ref, node.reads), list[int]()
        for term in formula.terms:
            numbers.append(self.input(next(refs)) if term.op == "input" else self.term(term, numbers))
        self.outputs = {ref(view): numbers[t] for view, t in zip(node.results, formula.outputs, strict=True)}

    def input(self, ref: Ref) -> int:
        if ref not in self.inputs:
            self.inputs[ref] = len(self.terms)
            self.terms.append(Term("input", ref.dtype))
        return self.inputs[ref]

    def term(self, term: Term, numbers: list[int] | dict[int, int]) -> int:
        """The number of another formula's term, given those of its earlier ones."""
        term = Term(term.op, term.dtype, tuple([numbers[t] for t in term.operands]), *term[3:])
        if term not in self.numbers:
            self.numbers[term] = len(self.terms)
            self.terms.append(term)
            self.cost += cost(term)
            self.searches |= term.op in ("argmax", "argmin")
        return self.numbers[term]

    def ancestors(self, wanted: Iterable[int], most: float = math.inf) -> list[int] | None:
        """These terms and all that they are computed from, in order; None if they cost more than `most`."""
        found, waiting = set[int](), list(wanted)
        while waiting:
            if (t := waiting.pop()) not in found:
                found.add(t)
                waiting += self.terms[t].operands
                if (most := most - cost(self.terms[t])) < 0:
                    return None
        return sorted(found)

    def copy_terms(self, terms: list[Term], which: Iterable[int], known: dict[int, int]) -> dict[int, int]:
        """Add some of another formula's terms. `known` has the numbers here of its inputs, and gets the others'."""
        for t in which:
            if t not in known:
                known[t] = self.term(terms[t], known)
        return known

    def cleared(self) -> tuple[list[Term], dict[Ref, int], dict[Ref, int]]:
        """Give up its terms, inputs and outputs, to be built again."""
        old = self.terms, self.inputs, self.outputs
        self.terms, self.numbers, self.inputs, self.outputs = [], {}, {}, {}
        self.cost, self.searches, self.is_changed = 0, False, True
        return old

    def prune(self) -> None:
        """Drop the terms and inputs that no output needs."""
        live = self.ancestors(self.outputs.values()) or []
        if len(live) < len(self.terms):
            terms, inputs, outputs = self.cleared()
            known = self.copy_terms(terms, live, {t: self.input(ref) for ref, t in inputs.items() if t in live})
            self.outputs = {ref: known[t] for ref, t in outputs.items()}

    def as_node(self) -> Node:
        reduces = any(term.op in REDUCTIONS for term in self.terms) or any(ref.idle for ref in self.outputs)
        reduced = self.reduced if reduces and self.reduced else ()
        static = Formula(tuple(self.terms), tuple(self.outputs.values())), self.shape, reduced
        inputs = [ref.view(self.shape) for ref in self.inputs]
        results = [ref.view(ref.distinct(self.shape)) for ref in self.outputs]
        return replace(self.node, static=static, inputs=inputs, results=results, position=self.position)
