"""Products whose rows fall to several matrices, in runs that only the data decide: finding, cutting and running them.

Ids and sizes are checked before a kernel runs. They are bounded here too, since another thread may change them.
"""

from __future__ import annotations

from .. import simd
from ..addresses import Addresses
from ..epilogue import Finish, Output, Place
from ..gemm.signatures import MAX_ROWS, Product
from ..lang import Bytes, Closure, List, Record, Span, Table, Task, kernel, routine
from ..simd import Pointer, ceil_div

_THIN_ROWS = 2  # tiles this short span several panels


class Run(Record):
    """The rows of one expert."""

    expert: int
    row: int
    rows: int


class Runs(Record):
    """One for each expert that has rows."""

    count: Table
    items: List[Run]

    @routine
    def add(self, run: Run) -> None:
        if run.rows > 0:
            self.items[self.count[0]] = run
            self.count[0] += 1


class Piece(Record):
    """What one task computes of a run."""

    expert: int
    at: Place
    run_rows: int


class Schedule(Record):
    """Which ways a run may be cut."""

    down: bool
    across: bool
    lockstep: bool = False  # every thread has one piece of every run


class Matrix(Record):
    """What the cut needs to know of an expert's matrix."""

    columns: int
    panel: int  # columns are cut at multiples of this,
    thin_unit: int  # or of this for a row or two
    block: int  # narrower pieces read the rows more often than they must
    height: int  # rows are cut at multiples of this,
    shortest: int  # into pieces no shorter than this,
    uncut: int  # and not at all up to this many
    fixed: int  # nanoseconds to read the weight
    per_row: int

    def nanoseconds(self, run: Run) -> int:
        return self.fixed + self.per_row * run.rows

    def unit(self, run: Run) -> int:
        return simd.where(run.rows <= _THIN_ROWS, self.thin_unit, self.panel)

    def piece(self, run: Run, index: int, down: int, across: int) -> Piece:
        """One of `down` x `across`. Later ones have no rows."""
        rows = _even_part(run.rows, self.height, index % down, down)
        columns = _even_part(self.columns, self.unit(run), index // down, across)
        height = simd.where(index < down * across, rows.size, 0)
        return Piece(run.expert, Place(run.row + rows.start, height, columns.start, columns.size), run.rows)


def _even_part(size: int, unit: int, part: int, parts: int) -> Span:
    """One of some even parts, which begin on whole units."""
    units = ceil_div(size, unit)
    start = units * part // parts * unit
    return Span(start, simd.at_most(units * (part + 1) // parts * unit, size) - start)


@kernel(Task)
def runs_of_sizes(index: int, scratch: Bytes, /, sizes: Pointer, experts: int, rows: int, runs: Runs) -> None:
    """A lone task that lays groups of these sizes end to end."""
    runs.count[0], row = 0, 0
    for expert in range(experts):
        size = min(max(simd.convert(sizes[expert], "int64"), 0), rows - row)
        runs.add(Run(expert, row, size))
        row += size


@routine
def _cuts(schedule: Schedule, pieces: int, run: Run, matrix: Matrix) -> tuple[int, int]:
    """How often to cut a run down and across, for about this many pieces and always fewer than twice as many."""
    most_across = ceil_div(matrix.columns, matrix.unit(run)) if schedule.across else 1
    most_down = max(run.rows // matrix.shortest, 1) if schedule.down and run.rows > matrix.uncut else 1
    down, across = 1, 1
    if schedule.lockstep:
        across = min(pieces, most_across)
        return min(pieces // across, most_down), across
    while down * across < pieces:
        # A cut across reads the rows again, and a cut down reads the weight again, which comes from further away.
        wider = matrix.columns >= (across + 1) * matrix.block or 2 * matrix.columns * down >= run.rows * across
        if across < most_across and (wider or down == most_down):
            across += 1
        elif down < most_down:
            down += 1
        else:
            break
    return down, across


@kernel(Task)
def cut_runs(
    index: int,
    scratch: Bytes,
    /,
    runs: Runs,
    matrices: List[Matrix],
    shared: bool,
    schedule: Schedule,
    threads: int,
    wanted: int,
    pieces: List[Piece],
    count: Table,
) -> None:
    """A lone task that cuts runs into about `wanted` pieces. If `shared`, one `Matrix` describes all experts.

    Threads start on even stretches of the list. So the neighbouring pieces of a heavy expert fall to a team of threads,
    while in lockstep each thread's stretch holds one piece of every expert.
    """
    total, count[0] = 0, 0
    for n in range(runs.count[0]):
        run = runs.items[n]
        total += matrices[0 if shared else run.expert].nanoseconds(run)
    for n in range(runs.count[0]):
        run = runs.items[n]
        matrix = matrices[0 if shared else run.expert]
        share = threads if schedule.lockstep else ceil_div(matrix.nanoseconds(run) * wanted, total)
        down, across = _cuts(schedule, share, run, matrix)
        for i in range(threads if schedule.lockstep else down * across):
            pieces[i * runs.count[0] + n if schedule.lockstep else count[0]] = matrix.piece(run, i, down, across)
            count[0] += 1


class Compute(Closure):
    def __call__(self, piece: Piece, scratch: Bytes) -> None: ...


@kernel(Task)
def listed_task(index: int, scratch: Bytes, /, pieces: List[Piece], experts: List[Compute], shared: bool) -> None:
    """Hand a piece to its expert's closure, or if `shared` to the only one."""
    piece = pieces[index]
    experts[0 if shared else piece.expert](piece, scratch)


class Source(Record):
    """Row r of the runs is row `start[0] + tokens[r]` of A, or without `tokens` row `start[0] + r`."""

    a: Addresses
    start: Table
    tokens: Table


class Destination(Record):
    """The epilogue sees row r as `expert * span + start[0] + r`, which lets an operand differ by expert."""

    finish: Finish
    start: Table
    span: int = 0
    # If given, it then gets the columns that lie `shift` further right, under the same numbers.
    second: Finish | None = None
    shift: int = 0


@kernel(Compute)
def compute_piece(
    piece: Piece,
    scratch: Bytes,
    /,
    source: Source,
    matrices: Addresses,
    out: Destination,
    product: Product,
    apart: Product | None,
    apart_rows: int,
    mr: int,
    mc: int,
    nr: int,
) -> None:
    """At most `mc` rows at a time. A run of up to `apart_rows` goes to `apart`."""
    at, table, rest = piece.at, scratch.view("int64"), scratch + 8 * MAX_ROWS
    multiply = apart if apart and piece.run_rows <= apart_rows else product
    matrix, parts = matrices[piece.expert], ceil_div(at.rows, mc)
    for part in range(parts):
        rows = _even_part(at.rows, mr, part, parts)
        first = at.row + rows.start
        for i in range(rows.size):
            token = source.tokens[first + i] if source.tokens else first + i
            table[i] = simd.address(source.a[source.start[0] + token])
        row = piece.expert * out.span + out.start[0] + first
        multiply(table, rows.size, matrix, Span(at.column, at.columns), Output(out.finish, row), rest)
        if out.second:
            column = at.column + out.shift
            early = column % nr  # a product starts on a panel
            columns = Span(column - early, at.columns + early)
            multiply(table, rows.size, matrix, columns, Output(out.second, row, -out.shift, column), rest)
