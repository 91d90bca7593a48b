"""Cutting a batch of products into tasks. Each output belongs to one task, so the cut never changes its bits."""

from __future__ import annotations

import math

from ....kernels.gemm import tasks
from ....kernels.grids import Grid
from ....kernels.lang import Bound
from ....kernels.simd import ceil_div, round_up
from ...program.operands import Operand
from ...program.plans import Plan, Stream
from .products import Product


def forced_split(plan: Plan, columns: int) -> str:
    """Whether the options confine the cut among threads to "rows" or to "columns"; else empty."""
    threshold = plan.settings.split_threshold
    return "" if threshold is None else "columns" if columns >= threshold else "rows"


def cut(product: Product, batch: int, rows: int, columns: int, threads: int, upper: bool = False) -> Grid:
    """The tasks of each product of a batch."""
    tuning, split = product.plan.tuning, forced_split(product.plan, columns)
    row_unit, column_unit = product.height, product.column_unit(rows)
    # Tasks that differ in rows each fetch the weight again, so with a fetch they are taller.
    tallest = 2 * tuning.mc if product.fetch else tuning.mc
    down, across = ceil_div(rows, tallest), 1
    in_place = rows <= product.apart_rows
    most_down = 1 if in_place else ceil_div(rows, row_unit)
    most_down, most_across = (
        down if split == "columns" else most_down,
        1 if split == "rows" else ceil_div(columns, column_unit),
    )
    affordable = batch * product.nanoseconds(rows, columns) / tuning.least_task_nanoseconds / threads
    # Long tasks cost nothing to take, and more of them even out the end. A sweep wants its rows long.
    share = tuning.tasks_per_thread * (4 if affordable > 1000 else 1)
    share = (
        1
        if threads == 1 or (in_place and not product.weight.data.is_contiguous(-1))
        else max(1, min(share, int(affordable)))
    )
    while batch * down * across < threads * share or (
        batch * down * across < 8 * threads and batch * down * across % threads
    ):
        # Narrower than a block, A is read more often; shorter, B is fetched or streamed more often.
        wider = (
            columns / (across + 1) >= product.block_width
            or columns / across * (4 if product.fetch else 1) >= rows / down
        )
        if across < most_across and (wider or down >= most_down):
            across += 1
        elif down < most_down:
            down += 1
        else:
            break
    width = round_up(ceil_div(columns, across), column_unit)
    if width > 2 * product.block_width and not in_place:
        width = round_up(width, product.block_width)
    height = min(rows, round_up(ceil_div(rows, down), row_unit))
    if upper:  # a task wastes half its height on the diagonal, and spends about eight rows' time on fetching B
        height = min(height, round_up(4 * math.isqrt(rows), row_unit))
    return Grid(rows, columns, height, width, by_columns=split == "columns" or (not split and columns >= rows))


def multiply(plan: Plan, product: Product, a: Operand, matrices: Operand, finish: Bound, upper: bool = False) -> None:
    """Add the phase for prepared rows `a`, which fall evenly to the `matrices`, in C order.

    With `upper`, outputs below the diagonal need not be computed.
    """
    batch, columns, tuning = matrices.size, product.geometry.columns, plan.tuning
    rows = math.prod(a.shape[:-1]) // batch
    nanoseconds = product.nanoseconds(rows, columns) + tuning.nanoseconds_per_matrix
    threads = plan.threads_for(batch * nanoseconds)
    grid = cut(product, batch, rows, columns, threads, upper)
    short = int(tuning.least_task_nanoseconds / nanoseconds)
    together = max(1, min(short, batch // (threads * tuning.tasks_per_thread)))
    task = tasks.product_task.bind(
        a=a.rows(),
        matrices=matrices.rows(None),
        product=product.closure_for(rows),
        finish=finish,
        grid=grid,
        batch=batch,
        together=together,
        upper=product.main.b.columns if upper else 0,
    )
    streams = product.weight.packed and batch == 1 and grid.down == 1
    stream = Stream(matrices, grid.width // product.main.b.columns * product.geometry.panel_bytes) if streams else None
    plan.phase(task, ceil_div(batch, together) * grid.tasks, threads, stream=stream)
    by_columns = grid.across > 1 and (grid.by_columns or grid.down == 1)
    parted = "matrices" if batch >= threads else "columns" if by_columns else "rows"
    sharing = (
        f"split by {parted} among {plan.phases[-1].threads} threads" if plan.phases[-1].threads > 1 else "on one thread"
    )
    product.describe(rows, f"tasks of {grid.height}x{min(grid.width, columns)} outputs, {sharing}")
