"""Scheduling a group of products. Each output belongs to one task, so no schedule changes its bits.

A plan sees no routing. It chooses a schedule that suits any, and a kernel sizes the pieces by the loads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...kernels import legacy
from ...kernels.experts import groups as kernels
from ...kernels.experts.groups import SCHEDULES
from ...kernels.gemm.signatures import MAX_ROWS
from ...kernels.lang import Bound
from ...kernels.post_ops import Step
from ...kernels.simd import ceil_div, round_up
from ..machine import tuning
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise
from .elementwise import Chain
from .gemm.products import Product

AT_START = (0,)  # a cursor that never moves
# The last task to end leaves other threads idle for half its length on average: at 16 to a thread, 3% of the time.
_MOST_TASKS_PER_THREAD = 16
_TASK_NANOSECONDS = 2 * tuning.tuning().least_task_nanoseconds  # a gated task starts two streams of weights
_SHORTEST_NANOSECONDS = 2000  # where balance is worth more than that


class Load(NamedTuple):
    """What the shapes say of the rows."""

    rows: int  # in all
    experts: int  # at most this many have any
    heaviest: int  # one expert's, if no token names it twice


class Matrix(NamedTuple):
    """What the cut needs to know of a matrix, in the order of the words that `kernels.cut_runs` reads."""

    columns: int
    panel: int  # columns are cut at multiples of this,
    thin_unit: int  # or of this for a row or two
    block: int  # narrower pieces read the rows more often than they must
    height: int  # rows are cut at multiples of this,
    shortest: int  # into pieces no shorter than this,
    uncut: int  # and not at all up to this many
    fixed: int  # nanoseconds to read the weight
    per_row: int


class Work(NamedTuple):
    """A product with its rows and epilogues; see `kernels.piece`."""

    product: Product
    a: Operand
    finish: Bound
    span: int = 0
    second: Bound | None = None
    tokens: Operand | None = None
    a_cursor: Any = AT_START
    out_cursor: Any = AT_START

    @property
    def matrix(self) -> Matrix:
        product = self.product
        columns, height = product.geometry.columns, product.height
        per_row = math.ceil(product.nanoseconds(MAX_ROWS, columns) / MAX_ROWS)
        # Where decoding in registers sums otherwise than the dot step, no piece of a tall run may turn to it.
        few = product.method.few if product.main.integer else 0
        return Matrix(
            columns // 2 if self.second else columns,
            product.main.b.columns,
            product.column_unit(1),
            product.block_width,
            height,
            round_up(few + height, height),
            product.apart_rows,
            max(math.ceil(product.nanoseconds(1, columns)) - per_row, 0),
            max(per_row, 1),
        )

    def piece(self, plan: Plan) -> Bound:
        product, matrices = self.product, self.product.weight.matrices
        tallest = min(tuning.tuning().mc * (2 if product.fetch else 1), MAX_ROWS)
        return legacy.Bound(
            kernels.piece(plan.target),
            a=self.a.rows(),
            a_cursor=self.a_cursor,
            tokens=self.tokens,
            matrices=matrices.rows(None),
            product=product.closure,
            in_place=product.apart,
            in_place_rows=product.apart_rows,
            height=product.height,
            tallest=tallest // product.height * product.height,
            panel=product.main.b.columns,
            finish=self.finish,
            second=self.second,
            span=self.span,
            out_cursor=self.out_cursor,
        )


def by_expert(operand: Operand, experts: int) -> Operand:
    """The same rows for each expert, as `Work.span` numbers them."""
    return replace(operand, shape=(experts, *operand.shape), strides=(0, *operand.strides))


def by_row(bias: Operand, rows: int) -> Operand:
    """An expert's row of an [E, N] bias for each of its rows, as `Work.span` numbers them."""
    return replace(bias, shape=(bias.shape[0], rows, bias.shape[1]), strides=(bias.strides[0], 0, bias.strides[1]))


def epilogue(plan: Plan, sums: str, compute: str, out: Operand, bias: Operand | None, chain: Chain) -> Bound:
    """The epilogue for [rows, N] that adds an expert's bias first. With a bias, `Work.span` must be `rows`."""
    if bias:
        operands = (by_row(bias, out.shape[0]), *(by_expert(o, bias.shape[0]) for o in chain.operands))
        out, chain = by_expert(out, bias.shape[0]), Chain((Step("add", 1), *chain.steps), operands)
    return elementwise.epilogue(plan, sums, compute, out, chain)


def choose(matrices: Sequence[Matrix], load: Load, threads: int, wanted: int) -> tuple[str, str]:
    """The schedule for "auto", and why: the plainest one that can cut the heaviest expert into its share of tasks."""
    if threads == 1:
        return "per_expert", "one thread gains nothing from a cut"
    pieces = ceil_div(wanted * load.heaviest, load.rows)
    if all(load.heaviest < 2 * m.shortest or load.heaviest <= m.uncut for m in matrices):
        return "n_tile", f"no expert has more than {load.heaviest} rows, too few to cut"
    if all(m.columns >= pieces * m.block for m in matrices):
        return (
            "n_tile",
            f"the heaviest expert may need {pieces} pieces, and its columns give them with no weight read twice",
        )
    if all(m.columns <= m.panel for m in matrices):
        return "m_tile", "the columns fill only one panel"
    return "multilevel", f"the heaviest expert may need {pieces} pieces, more than its columns give at full width"


class TaskList(NamedTuple):
    tasks: Operand
    threads: int
    why: str
    expected: int  # about how many there will be


def task_list(plan: Plan, matrices: Sequence[Matrix], runs: Any, load: Load, schedule: str) -> TaskList:
    """Add the phase that cuts the runs. There is one matrix for all experts, or one for each."""
    nanoseconds = sum(m.fixed * load.experts + m.per_row * load.rows for m in matrices) / len(matrices)
    threads = plan.threads_for(nanoseconds)
    share = max(1, min(_MOST_TASKS_PER_THREAD, int(nanoseconds / threads / _TASK_NANOSECONDS)))
    if load.experts > 1:  # uneven loads fill the threads evenly only in smaller pieces
        share = max(share, min(tuning.tuning().tasks_per_thread, int(nanoseconds / threads / _SHORTEST_NANOSECONDS)))
    wanted, reason = threads * share if threads > 1 else 1, "it was asked for"
    if schedule == "auto":
        schedule, reason = choose(matrices, load, threads, wanted)
    room = threads * load.experts if schedule == "sequential" else 2 * (wanted + load.experts)
    tasks = plan.temporary((1 + kernels.TASK_WORDS * room,), "int64")
    cut = legacy.Bound(
        kernels.cut_runs(plan.target),
        runs=runs,
        matrices=list(matrices),
        spacing=len(matrices) > 1,
        schedule=SCHEDULES.index(schedule),
        threads=threads,
        wanted=wanted,
        tasks=tasks,
    )
    plan.phase(cut, 1, 1)
    why = f"schedule {schedule} on {threads} thread{'s' * (threads > 1)}, since {reason}"
    return TaskList(tasks, threads, why, max(wanted, load.experts))


def multiply(plan: Plan, works: Sequence[Work], runs: Any, load: Load, schedule: str) -> str:
    """Add the phases that compute the runs, with one work for all experts or one for each. Returns the reasoning."""
    tasks, threads, why, expected = task_list(plan, [work.matrix for work in works], runs, load, schedule)
    pieces = [work.piece(plan) for work in works]
    task = legacy.Bound(kernels.listed_task(plan.target), tasks=tasks, pieces=pieces, spacing=len(works) > 1)
    plan.phase(task, tasks, threads, expected)
    return why


def run_table(plan: Plan, load: Load) -> Operand:
    return plan.temporary((1 + kernels.RUN_WORDS * load.experts,), "int64")


def runs_of_sizes(plan: Plan, sizes: Operand, load: Load) -> Operand:
    sizes, runs = elementwise.contiguous(plan, sizes), run_table(plan, load)
    kernel = kernels.runs_of_sizes(plan.target, sizes.dtype)
    plan.phase(legacy.Bound(kernel, sizes=sizes, experts=sizes.size, rows=load.rows, runs=runs), 1, 1)
    return runs
