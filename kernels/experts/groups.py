"""Products whose rows fall to several matrices, in runs that only the data decide: finding, cutting and running them.

A table of *runs* is a count, then (expert, first row, rows) for each expert that has rows.
A *task list* is a count, then (expert, first row, rows, first column, columns, the run's rows) for each task.
A *cursor* is two words: the first token of the chunk in hand, and how many it has.

Ids and sizes are checked before a kernel runs. They are bounded here too, since another thread may change them.
"""

from __future__ import annotations

from .. import simd
from ..gemm.signatures import MAX_ROWS
from ..legacy import Closure, Kernel, Rows, Table, call, generator, kernel, routine, row_address
from ..simd import Pointer, Target

RUN_WORDS, TASK_WORDS = 3, 6
SCHEDULES = ("sequential", "m_tile", "n_tile", "multilevel", "per_expert")
_SEQUENTIAL, _M_TILE, _N_TILE, _MULTILEVEL, _PER_EXPERT = range(len(SCHEDULES))
# The words that tell `cut_runs` about one matrix; `dispatch/planners/groups.py` explains them.
_COLUMNS, _PANEL, _THIN_UNIT, _BLOCK, _HEIGHT, _SHORTEST, _UNCUT, _FIXED, _PER_ROW = range(9)
_THIN_ROWS = 2  # tiles this short span several panels


@routine
def _add_run(runs: Table, expert: int, row: int, rows: int) -> None:
    if rows > 0:
        run = runs + 1 + RUN_WORDS * runs[0]
        run[0], run[1], run[2] = expert, row, rows
        runs[0] += 1


@generator
def runs_of_sizes(target: Target, size_type: str) -> Kernel:
    """A lone task that lays groups of these sizes end to end."""

    @kernel(sizes=size_type)
    def task(index: int, scratch: Pointer, *, sizes: Pointer, experts: int, rows: int, runs: Table) -> None:
        runs[0], row = 0, 0
        for expert in range(experts):
            size = min(max(simd.convert(sizes[expert], "int64"), 0), rows - row)
            _add_run(runs, expert, row, size)
            row += size

    return task


@generator
def sort_slots(target: Target, id_type: str) -> Kernel:
    """A lone task that sorts a chunk's slots by expert, keeping their order otherwise.

    `places` gets each slot's sorted row, or -1 if it is skipped; `tokens` gets each sorted row's token.
    """

    @kernel(ids=id_type)
    def task(
        index: int,
        scratch: Pointer,
        *,
        ids: Pointer,
        cursor: Table,
        top_k: int,
        experts: int,
        counts: Table,
        places: Table,
        tokens: Table,
        runs: Table,
    ) -> None:
        for expert in range(experts):
            counts[expert] = 0
        for slot in range(cursor[1] * top_k):
            named = simd.convert(ids[cursor[0] * top_k + slot], "int64")
            places[slot] = -1
            if 0 <= named < experts:
                places[slot] = named
                counts[named] += 1
        runs[0], row = 0, 0
        for expert in range(experts):
            rows, counts[expert] = counts[expert], row
            _add_run(runs, expert, row, rows)
            row += rows
        for token in range(cursor[1]):
            for slot in range(token * top_k, token * top_k + top_k):
                owner = places[slot]
                if owner >= 0:
                    places[slot], tokens[counts[owner]] = counts[owner], token
                    counts[owner] += 1

    return task


@routine
def _part(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The start and length of one of some even parts, which begin on whole units."""
    units = (size + unit - 1) // unit
    start = units * part // parts * unit
    return start, min(units * (part + 1) // parts * unit, size) - start


@routine
def _grid(schedule: int, pieces: int, rows: int, unit: int, matrix: Table) -> tuple[int, int]:
    """How often to cut a run down and across, for about this many pieces and always fewer than twice as many."""
    columns = matrix[_COLUMNS]
    most_across = 1 if schedule == _M_TILE else (columns + unit - 1) // unit
    most_down = 1 if schedule == _N_TILE or rows <= matrix[_UNCUT] else max(rows // matrix[_SHORTEST], 1)
    down, across = 1, 1
    if schedule == _SEQUENTIAL:
        across = min(pieces, most_across)
        return min(pieces // across, most_down), across
    while down * across < pieces:
        # A cut across reads the rows again, and a cut down reads the weight again, which comes from further away.
        wider = columns >= (across + 1) * matrix[_BLOCK] or 2 * columns * down >= rows * across
        if across < most_across and (wider or down == most_down):
            across += 1
        elif down < most_down:
            down += 1
        else:
            break
    return down, across


@generator
def cut_runs(target: Target) -> Kernel:
    """A lone task that cuts runs into a task list. `matrices[expert * spacing]` describes an expert's matrix.

    Threads start on even stretches of the list. So the neighbouring pieces of a heavy expert fall to a team of threads,
    while under "sequential" each thread's stretch holds one piece of every expert.
    """

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        runs: Table,
        matrices: Table,
        spacing: int,
        schedule: int,
        threads: int,
        wanted: int,
        tasks: Table,
    ) -> None:
        total, count = 0, 0
        for n in range(runs[0]):
            run = runs + 1 + RUN_WORDS * n
            matrix = simd.pointer(matrices[run[0] * spacing], "int64")
            total += matrix[_FIXED] + matrix[_PER_ROW] * run[2]
        for n in range(runs[0]):
            run = runs + 1 + RUN_WORDS * n
            matrix, rows = simd.pointer(matrices[run[0] * spacing], "int64"), run[2]
            pieces = ((matrix[_FIXED] + matrix[_PER_ROW] * rows) * wanted + total - 1) // total
            pieces = threads if schedule == _SEQUENTIAL else 1 if schedule == _PER_EXPERT else pieces
            unit = matrix[_THIN_UNIT if rows <= _THIN_ROWS else _PANEL]
            down, across = _grid(schedule, pieces, rows, unit, matrix)
            for piece in range(threads if schedule == _SEQUENTIAL else down * across):
                entry = tasks + 1 + TASK_WORDS * (piece * runs[0] + n if schedule == _SEQUENTIAL else count)
                row, height = _part(rows, matrix[_HEIGHT], piece % down, down)
                entry[0], entry[1], entry[2] = run[0], run[1] + row, height if piece < down * across else 0
                entry[3], entry[4] = _part(matrix[_COLUMNS], unit, piece // down, across)
                entry[5] = rows
                count += 1
        tasks[0] = count

    return task


@generator
def listed_task(target: Target) -> Kernel:
    """A task that hands its entry of the list to `pieces[expert * spacing]`."""

    @kernel()
    def task(index: int, scratch: Pointer, *, tasks: Table, pieces: Table, spacing: int) -> None:
        entry = tasks + 1 + TASK_WORDS * index
        call(simd.pointer(pieces[entry[0] * spacing], "int64"), entry, scratch)

    return task


@generator
def shifted(target: Target) -> Kernel:
    """An epilogue that drops the columns before `first`, and passes the rest on as `shift` columns further left."""

    @kernel()
    def finish(
        block: Pointer,
        stride: int,
        row: int,
        rows: int,
        column: int,
        columns: int,
        *,
        then: Closure,
        itemsize: int,
        shift: int,
        first: int,
    ) -> None:
        skip = max(first - column, 0)
        if skip < columns:
            call(then, block + skip * itemsize, stride, row, rows, column + skip - shift, columns - skip)

    return finish


_SHIFT, _FIRST, _SHIFTED_WORDS = 3, 4, 5  # where its closure keeps these, and how long it is


@generator
def piece(target: Target) -> Kernel:
    """Compute an entry of a task list. Row r reads row `a_cursor[0] + tokens[r]` of A, or without `tokens` row r.

    The epilogue sees it as row `expert * span + out_cursor[0] + r`, which lets an operand differ by expert.
    With a `shifted` epilogue as `second`, the columns that far to the right follow.
    """

    @kernel()
    def compute(
        entry: Table,
        scratch: Pointer,
        *,
        a: Rows,
        a_cursor: Table,
        tokens: Table,
        matrices: Rows,
        product: Closure,
        in_place: Closure,
        in_place_rows: int,
        height: int,
        tallest: int,
        panel: int,
        finish: Closure,
        second: Closure,
        span: int,
        out_cursor: Table,
    ) -> None:
        expert, column, columns = entry[0], entry[3], entry[4]
        table, rest, window = (
            simd.pointer(scratch, "int64"),
            scratch + 8 * MAX_ROWS,
            simd.local("int64", _SHIFTED_WORDS),
        )
        multiply, matrix = in_place if entry[5] <= in_place_rows else product, row_address(matrices, expert)
        parts = (entry[2] + tallest - 1) // tallest
        for part in range(parts):
            row, rows = _part(entry[2], height, part, parts)
            row += entry[1]
            for i in range(rows):
                table[i] = row_address(a, a_cursor[0] + (tokens[row + i] if simd.address(tokens) else row + i))
            row += expert * span + out_cursor[0]
            call(multiply, table, rows, matrix, column, columns, 0, finish, row, 0, 0, rest)
            if simd.address(second):
                for word in range(_FIRST):
                    window[word] = second[word]
                window[_FIRST] = first = column + second[_SHIFT]
                early = first % panel  # a product starts on a panel
                call(multiply, table, rows, matrix, first - early, columns + early, 0, window, row, 0, 0, rest)

    return compute
