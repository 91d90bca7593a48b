"""The tasks of a batch of plain products."""

from __future__ import annotations

from .. import simd
from ..addresses import Addresses
from ..epilogue import Finish, Output
from ..grids import Grid
from ..lang import Bytes, Span, Task, kernel, nth_span
from .signatures import MAX_ROWS, Product


@kernel(Task)
def product_task(
    index: int,
    scratch: Bytes,
    /,
    a: Addresses,
    matrices: Addresses,
    product: Product,
    finish: Finish,
    grid: Grid,
    batch: int,
    together: int,
    upper: int,
) -> None:
    """One block of the grid, in `together` products of the batch.

    `upper`, unless 0, is a multiple of NR to which outputs left of the diagonal are left out.
    """
    own = nth_span(index // grid.tasks, together, batch)
    rows, columns = grid[index % grid.tasks]
    first = max(columns.start, rows.start - rows.start % upper) if upper else columns.start
    if first >= columns.stop:
        return
    table = scratch.view("int64")
    for matrix in range(own.start, own.stop):
        row = matrix * grid.rows + rows.start
        for i in range(rows.size):
            table[i] = simd.address(a[row + i])
        wanted = Span(first, columns.stop - first)
        product(table, rows.size, matrices[matrix], wanted, Output(finish, row), scratch + 8 * MAX_ROWS)
