"""Scheduling a group of products. Each output belongs to one task, so no schedule changes its bits.

A plan sees no routing. It chooses a schedule that suits any, and a kernel sizes the pieces by the loads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ....kernels.experts import groups as kernels
from ....kernels.experts.groups import Destination, Matrix, Piece, Run, Runs, Schedule, Source
from ....kernels.gemm.signatures import MAX_ROWS
from ....kernels.lang import Bound, width_of
from ....kernels.post_ops import Step
from ....kernels.simd import ceil_div, round_up
from ...program.operands import Operand
from ...program.plans import Plan, Stream
from .. import elementwise
from ..elementwise import Chain
from ..gemm.products import Product
from ..gemm.sides import any_product
from ..tensors import Tensor

SCHEDULES = {
    "sequential": Schedule(down=True, across=True, lockstep=True),
    "m_tile": Schedule(down=True, across=False),
    "n_tile": Schedule(down=False, across=True),
    "multilevel": Schedule(down=True, across=True),
    "per_expert": Schedule(down=False, across=False),
}
AT_START: Any = (0,)  # a start that never moves
# The last task to end leaves other threads idle for half its length on average: at 16 to a thread, 3% of the time.
_MOST_TASKS_PER_THREAD = 16
_SHORTEST_NANOSECONDS = 2000  # where balance is worth more than that
_STREAMING_NANOSECONDS = 16000  # a tile this long waits for memory, so that half of it takes half the time


class Load(NamedTuple):
    """What the shapes say of the rows."""

    rows: int  # in all
    experts: int  # at most this many have any
    heaviest: int  # one expert's, if no token names it twice


class Work(NamedTuple):
    """A product with its rows and epilogues; see `Source` and `Destination`."""

    product: Product
    source: Source
    out: Destination

    @property
    def matrix(self) -> Matrix:
        product = self.product
        columns, height = product.geometry.columns, product.height
        per_row = math.ceil(product.nanoseconds(MAX_ROWS, columns) / MAX_ROWS)
        # Where decoding in registers sums otherwise than the dot step, no piece of a tall run may turn to it.
        few = product.method.few if product.main.integer else 0
        return Matrix(
            columns=columns - self.out.shift,
            panel=product.main.b.columns,
            thin_unit=product.column_unit(1),
            block=product.block_width,
            height=height,
            shortest=round_up(few + height, height),
            uncut=product.apart_rows,
            fixed=max(math.ceil(product.nanoseconds(1, columns)) - per_row, 0),
            per_row=max(per_row, 1),
        )

    def closure(self, load: Load) -> Bound:
        product = self.product
        tallest = min(product.plan.tuning.mc * (2 if product.fetch else 1), MAX_ROWS)
        return kernels.compute_piece.bind(
            source=self.source,
            matrices=product.weight.matrices.rows(None),
            out=self.out,
            product=product.closure_for(load.rows, load.heaviest),
            apart=product.apart if load.rows > product.apart_rows else None,
            apart_rows=product.apart_rows,
            mr=product.height,
            mc=tallest // product.height * product.height,
            nr=product.main.b.columns,
        )


def in_order(a: Operand, start: Any = AT_START) -> Source:
    """Rows that already lie as the runs count them."""
    no_tokens: Any = None
    return Source(a.rows(), start, no_tokens)


def room(plan: Plan, count: int = 1, item: type = int) -> Any:
    """For a `List` or a `Table` that a kernel fills."""
    return plan.temporary((count * width_of(item),), "int64")


def by_expert(operand: Operand, experts: int) -> Operand:
    """The same rows for each expert, as `Destination.span` numbers them."""
    return replace(operand, shape=(experts, *operand.shape), strides=(0, *operand.strides))


def by_row(bias: Operand, rows: int) -> Operand:
    """An expert's row of an [E, N] bias for each of its rows, as `Destination.span` numbers them."""
    return replace(bias, shape=(bias.shape[0], rows, bias.shape[1]), strides=(bias.strides[0], 0, bias.strides[1]))


def destination(plan: Plan, sums: str, compute: str, out: Operand, bias: Operand | None, chain: Chain) -> Destination:
    """For a result of [rows, N], by an epilogue that adds an expert's bias first."""
    if not bias:
        return Destination(elementwise.epilogue(plan, sums, compute, out, chain), AT_START)
    rows, experts = out.shape[0], bias.shape[0]
    operands = (by_row(bias, rows), *(by_expert(operand, experts) for operand in chain.operands))
    chain = Chain((Step("add", 1), *chain.steps), operands)
    return Destination(elementwise.epilogue(plan, sums, compute, by_expert(out, experts), chain), AT_START, rows)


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
    pieces: Operand
    length: Operand
    threads: int
    why: str
    expected: int  # about how many there will be


def _thinned(matrix: Matrix, load: Load, pieces: int) -> Matrix:
    """Where the tiles of a row or two are too few for the threads, a task takes half of one."""
    tiles = ceil_div(matrix.columns, matrix.thin_unit)
    if tiles * load.experts >= pieces or matrix.fixed < tiles * _STREAMING_NANOSECONDS:
        return matrix
    return matrix.replace(thin_unit=round_up(matrix.thin_unit // 2, matrix.panel))


def task_list(plan: Plan, matrices: Sequence[Matrix], runs: Runs, load: Load, schedule: str) -> TaskList:
    """Add the phase that cuts the runs. There is one matrix for all experts, or one for each."""
    nanoseconds = sum(m.fixed * load.experts + m.per_row * load.rows for m in matrices) / len(matrices)
    threads = plan.threads_for(nanoseconds)
    matrices = [_thinned(m, load, threads * plan.tuning.tasks_per_thread) for m in matrices]
    least = 2 * plan.tuning.least_task_nanoseconds  # a gated task starts two streams of weights
    share = max(1, min(_MOST_TASKS_PER_THREAD, int(nanoseconds / threads / least)))
    if load.experts > 1:  # uneven loads fill the threads evenly only in smaller pieces
        share = max(share, min(plan.tuning.tasks_per_thread, int(nanoseconds / threads / _SHORTEST_NANOSECONDS)))
    wanted, reason = threads * share if threads > 1 else 1, "it was asked for"
    if schedule == "auto":
        schedule, reason = choose(matrices, load, threads, wanted)
    most = threads * load.experts if SCHEDULES[schedule].lockstep else 2 * (wanted + load.experts)
    pieces, count = room(plan, most, Piece), room(plan)
    cut = kernels.cut_runs.bind(
        runs=runs,
        matrices=list(matrices),
        shared=len(matrices) == 1,
        schedule=SCHEDULES[schedule],
        threads=threads,
        wanted=wanted,
        pieces=pieces,
        count=count,
    )
    plan.phase(cut, 1, 1)
    why = f"schedule {schedule} on {threads} thread{'s' if threads > 1 else ''}, since {reason}"
    return TaskList(pieces, count, threads, why, max(wanted, load.experts))


def multiply(plan: Plan, works: Sequence[Work], runs: Runs, load: Load, schedule: str) -> str:
    """Add the phases that compute the runs, with one work for all experts or one for each. Returns the reasoning."""
    tasks = task_list(plan, [work.matrix for work in works], runs, load, schedule)
    closures = [work.closure(load) for work in works]
    task = kernels.listed_task.bind(pieces=tasks.pieces, experts=closures, shared=len(works) == 1)
    stream = _stream(works[0], load, tasks.expected) if len(works) == 1 else None
    plan.phase(task, tasks.length, tasks.threads, tasks.expected, stream)
    return tasks.why


def _stream(work: Work, load: Load, pieces: int) -> Stream | None:
    """Known only for a lone expert whose rows are too few to cut."""
    product, matrix = work.product, work.matrix
    if not product.weight.packed or product.weight.matrices.size > 1 or load.rows >= 2 * matrix.shortest:
        return None
    return Stream(product.weight.matrices, matrix.columns // matrix.panel * product.geometry.panel_bytes // pieces)


def known_runs(heights: Sequence[int]) -> Runs:
    """Each expert has this many rows of its own."""
    count: Any = [len(heights)]
    items: Any = [Run(expert, 0, rows) for expert, rows in enumerate(heights)]
    return Runs(count, items)


def room_for_runs(plan: Plan, load: Load) -> Runs:
    return Runs(room(plan), room(plan, load.experts, Run))


def runs_of_sizes(plan: Plan, sizes: Operand, load: Load) -> Runs:
    sizes, runs = elementwise.contiguous(plan, sizes), room_for_runs(plan, load)
    plan.phase(kernels.runs_of_sizes.bind(sizes=sizes, experts=sizes.size, rows=load.rows, runs=runs), 1, 1)
    return runs


class Matmul(NamedTuple):
    """A checked product whose result is not empty."""

    x: Tensor
    weight: Tensor
    out: Operand
    chain: Chain
    compute: str
    precision: str
    dynamic: bool

    def work(self, plan: Plan, bias: Operand | None = None) -> Work:
        product, rows = any_product(plan, self.x, self.weight, "matmul", self.compute, self.precision, self.dynamic)
        return Work(product, in_order(rows), destination(plan, product.sums, self.compute, self.out, bias, self.chain))


def stacked(plan: Plan, matmul: Matmul, sizes: Operand, bias: Operand | None, schedule: str) -> None:
    """Groups of rows of these sizes, each by its own matrix of a stack."""
    rows, work = matmul.out.shape[0], matmul.work(plan, bias)
    load = Load(rows, min(sizes.size, rows), rows)
    why = multiply(plan, [work], runs_of_sizes(plan, sizes, load), load, schedule)
    work.product.describe(rows // load.experts, why)


def listed(plan: Plan, matmuls: Sequence[Matmul], schedule: str) -> None:
    """Separate products, whose tasks share one phase."""
    works, heights = [matmul.work(plan) for matmul in matmuls], [matmul.out.shape[0] for matmul in matmuls]
    why = multiply(plan, works, known_runs(heights), Load(sum(heights), len(works), max(heights)), schedule)
    works[heights.index(max(heights))].product.describe(max(heights), why)
