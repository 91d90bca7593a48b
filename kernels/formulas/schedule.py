"""Which of a formula's terms are computed when.

A *row* is all the elements that a reduction folds into one. A term is *full* if it changes along a row. Full terms are
computed in passes over the rows, one for each reduction that waits for another. The rest are computed between passes.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from .. import simd
from .expression import REDUCTIONS, Formula, Term
from .folds import fold_of
from .operations import COSTS

STEPS = (0, 1, -1, 2)  # those that plain loads and a shuffle can read
COSTLY = 5  # instructions that take longer than a store and a load


def cost(term: Term) -> int:
    """Roughly, in instructions."""
    return COSTS.get(term.op, int(term.op != "input"))


def needed(formula: Formula, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
    """The wanted terms and those they are computed from, in order. It looks past no known term, nor any reduction."""
    found = set(wanted)
    for t in reversed(range(max(found, default=-1) + 1)):
        if t in found and t not in known and formula.terms[t].op not in REDUCTIONS:
            found.update(formula.terms[t].operands)
    return sorted(found)


class Access(NamedTuple):
    """What the code knows of an operand's layout."""

    full: bool
    step: int | None  # elements from one lane to the next: one of `STEPS`, or None for any


class Pass(NamedTuple):
    prepared: list[int]  # terms that are not full, put in the table before it
    terms: list[int]
    reductions: list[int]
    recalled: list[int]  # costly full terms that an earlier pass kept
    stores: bool  # the full outputs; only the last does, as an output may be an input


class Schedule:
    def __init__(self, formula: Formula, accesses: tuple[Access, ...], across: bool) -> None:
        self.formula, self.accesses, self.across = formula, accesses, across
        terms = formula.terms
        self.inputs = {t: n for n, t in enumerate(t for t, term in enumerate(terms) if term.op == "input")}
        self.dtypes = [terms[t].dtype for t in (*self.inputs, *formula.outputs)]  # of the operands
        outputs = list(enumerate(formula.outputs, len(self.inputs)))
        self.full_outputs = {n: t for n, t in outputs if accesses[n].full}
        self.row_outputs = {n: t for n, t in outputs if not accesses[n].full}
        self.folds = {
            t: fold_of(term, terms[term.operands[0]].dtype) for t, term in enumerate(terms) if term.op in REDUCTIONS
        }
        self.full: list[bool] = []
        levels: list[int] = []  # the passes that must come first
        for t, term in enumerate(terms):
            varies = accesses[self.inputs[t]].full if t in self.inputs else any(self.full[i] for i in term.operands)
            self.full.append(varies and t not in self.folds)
            levels.append(max((levels[i] for i in term.operands), default=0) + (t in self.folds))
        count = max([*levels, *(levels[t] + 1 for t in self.full_outputs.values())])

        self.passes: list[Pass] = []
        self.table: list[int] = []
        self.kept: list[int] = []
        rows = {t for t, full in enumerate(self.full) if not full}
        costly: set[int] = set()
        for n in range(count):
            reductions, stores = [t for t in self.folds if levels[t] == n + 1], n == count - 1
            wanted = [*(terms[t].operands[0] for t in reductions), *(self.full_outputs.values() if stores else ())]
            own = needed(formula, wanted, rows | costly)
            prepared = [t for t in own if t in rows and t not in self.inputs and t not in self.table]
            recalled = [t for t in own if t in costly]
            self.passes.append(Pass(prepared, own, reductions, recalled, stores))
            self.table += prepared
            self.kept += [t for t in recalled if t not in self.kept]
            costly |= {t for t in own if self.full[t] and cost(terms[t]) >= COSTLY}
        self.states = [(t, part) for t, fold in self.folds.items() for part in range(len(fold.parts))]
        self.cost = sum(cost(terms[t]) for p in self.passes for t in p.terms if self.full[t] and t not in p.recalled)

    def lanes(self, target: simd.Target, terms: Iterable[int]) -> int:
        """Those of the widest of these terms that fill a register."""
        dtypes = [self.formula.terms[t].dtype for t in terms]
        return min(target.lanes("float32" if simd.is_float(d) and simd.itemsize(d) < 4 else d) for d in dtypes)

    def registers(self, step: Pass) -> int:
        """For each vector of the main loop. More hide latency, until the terms no longer fit in the registers."""
        costs = [cost(self.formula.terms[t]) for t in step.terms if self.full[t] and t not in step.recalled]
        load = sum(costs) + sum(4 * len(self.folds[t].parts) for t in step.reductions)
        if load > 150 or any(access.full and access.step is None for access in self.accesses):
            return 1
        is_chain = 2 * max(costs, default=0) > load  # mostly one function, whose steps wait for one another
        return 4 if load <= (60 if is_chain else 14) else 2


schedule_of = lru_cache(maxsize=1024)(Schedule)
