"""What a mixture-of-experts layer needs beside its products: chunks of tokens, a sort, a gate and the weighted sum."""

from __future__ import annotations

from .. import simd
from ..addresses import Addresses, Rows
from ..epilogue import Finish, Place
from ..lang import Bytes, List, Record, Table, Task, kernel, nth_span, spans
from ..post_ops import sigmoid
from ..runtime import Phase, run_phase
from ..simd import Pointer
from .groups import Run, Runs

_OAI_LIMIT, _OAI_SLOPE = 7.0, 1.702
_SUM_COLUMNS = 2048  # so that a token's sums stay in L1


class Chunk(Record):
    """The tokens in hand. Each field points to one word, which `each_chunk` changes."""

    start: Table
    size: Table


@kernel(Task)
def each_chunk(
    index: int, scratch: Bytes, /, pool: Table, phases: List[Phase], count: int, chunk: Chunk, tokens: int, size: int
) -> None:
    """A lone task that runs `count` phases on the pool for each chunk."""
    for part in spans(0, tokens, size):
        chunk.start[0], chunk.size[0] = part.start, part.size
        for i in range(count):
            run_phase(pool, phases[i], scratch)


@kernel(Task)
def chunk_rows(
    index: int, scratch: Bytes, /, x: Addresses, chunk: Chunk, columns: int, height: int, finish: Finish
) -> None:
    """Feed `finish` `height` rows of the chunk, numbered from its start."""
    own = nth_span(index, height, chunk.size[0])
    for row in range(own.start, own.stop):
        finish(x[chunk.start[0] + row], 0, Place(row, 1, 0, columns))


@kernel(Task)
def sort_slots(
    index: int,
    scratch: Bytes,
    /,
    ids: Pointer,
    chunk: Chunk,
    top_k: int,
    experts: int,
    counts: Table,
    places: Table,
    tokens: Table,
    runs: Runs,
) -> None:
    """A lone task that sorts a chunk's slots by expert, keeping their order otherwise.

    `places` gets each slot's sorted row, or -1 if it is skipped; `tokens` gets each sorted row's token.
    """
    for expert in range(experts):
        counts[expert] = 0
    for slot in range(chunk.size[0] * top_k):
        named = simd.convert(ids[chunk.start[0] * top_k + slot], "int64")
        places[slot] = -1
        if 0 <= named < experts:
            places[slot] = named
            counts[named] += 1
    runs.count[0], row = 0, 0
    for expert in range(experts):
        rows, counts[expert] = counts[expert], row
        runs.add(Run(expert, row, rows))
        row += rows
    for token in range(chunk.size[0]):
        for slot in range(token * top_k, token * top_k + top_k):
            owner = places[slot]
            if owner >= 0:
                places[slot], tokens[counts[owner]] = counts[owner], token
                counts[owner] += 1


@kernel(Finish)
def swiglu_oai(sums: Bytes, stride: int, at: Place, /, out: Rows, bias: Rows | None) -> None:
    """The epilogue for columns that alternate gate and up: each pair becomes one column of `out`."""
    width = 2 * simd.lanes(out.dtype)
    for i in range(at.rows):
        row, destination = sums.view(out.dtype) + i * stride, out[at.row + i] + at.column // 2
        added = None if bias is None else bias[at.row + i] + at.column
        for j in range(0, at.columns, width):
            pairs = simd.load(row + j, width, at.columns - j)
            if added is not None:
                pairs += simd.load_as(out.dtype, added + j, width, at.columns - j)
            simd.store(destination + j // 2, _oai_gate(pairs), (at.columns - j) // 2)


def _oai_gate(pairs: simd.Value) -> simd.Value:
    gate, up = simd.at_most(pairs[0::2], _OAI_LIMIT), simd.clamp(pairs[1::2], -_OAI_LIMIT, _OAI_LIMIT)
    return (up + 1) * (gate * sigmoid(gate * _OAI_SLOPE))


@kernel(Task)
def weighted_sum(
    index: int,
    scratch: Bytes,
    /,
    values: Pointer,
    places: Table,
    weights: Bytes,
    chunk: Chunk,
    outputs: int,
    top_k: int,
    columns: int,
    height: int,
    finish: Finish,
) -> None:
    """Add up, in the order of the slots, the `top_k` rows of `values` of each of `height` outputs.

    A token has `outputs` of those. Without `weights` each counts once, and a slot whose place is negative not at all.
    """
    compute, lanes = values.dtype, 4 * simd.lanes(values.dtype)
    first, own = chunk.start[0] * outputs, nth_span(index, height, chunk.size[0] * outputs)
    for row in range(own.start, own.stop):
        for part in spans(0, columns, _SUM_COLUMNS):
            for j in range(0, part.size, lanes):
                total = simd.zeros(compute, lanes)
                for slot in range(row * top_k, row * top_k + top_k):
                    if places[slot] >= 0:
                        share = weights.view(compute)[first * top_k + slot] if weights else simd.convert(1, compute)
                        value = simd.load(values + places[slot] * columns + part.start + j, lanes, part.size - j)
                        total = simd.fma(simd.splat(share, compute, lanes), value, total)
                simd.store(scratch.view(compute) + j, total)
            finish(scratch, 0, Place(first + row, 1, part.start, part.size))
