"""Planning the parts of a mixture-of-experts layer: chunks, the sort, the gate, the weighted sum and the router."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ....kernels.experts import moe as kernels
from ....kernels.experts import routing
from ....kernels.experts.groups import Destination, Runs
from ....kernels.lang import Bound
from ....kernels.post_ops import Step
from ....kernels.simd import ceil_div
from ...program.operands import Operand
from ...program.plans import Phase, Plan
from ...runtime import pool
from .. import elementwise, selection
from ..elementwise import Chain
from . import groups
from .groups import AT_START, Load

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")
# Of float32 values between the phases. Each chunk reads the weights again, so it must give an expert dozens of rows.
CHUNK_BYTES = 1 << 26
_TASK_ELEMENTS = 1 << 15  # some microseconds of adding or copying
_NANOSECONDS_PER_ELEMENT = 0.1
_ALWAYS_BY_PASSES = 32  # a top_k whose passes cost no more than a heap's worst case, logits that ascend


def _height(elements: int) -> int:
    return ceil_div(_TASK_ELEMENTS, max(elements, 1))


def whole(tokens: int) -> kernels.Chunk:
    """The one chunk that holds all tokens."""
    size: Any = (tokens,)
    return kernels.Chunk(AT_START, size)


class Chunks:
    """Runs the phases added between `begin` and `close` for `size` tokens at a time, which bounds the workspace.

    The size depends on neither the threads nor the number of experts, so the bits do not.
    """

    def __init__(self, plan: Plan, tokens: int, floats_per_token: int) -> None:
        self.plan, self.tokens, self.first_phase = plan, tokens, 0
        self.size = max(min(tokens, CHUNK_BYTES // (4 * max(floats_per_token, 1))), 1)
        self.several = self.size < tokens
        if self.several:
            self.size = ceil_div(tokens, ceil_div(tokens, self.size))
        self.chunk = kernels.Chunk(groups.room(plan), groups.room(plan)) if self.several else whole(tokens)

    def begin(self) -> None:
        self.first_phase = len(self.plan.phases)

    def in_hand(self, x: Operand) -> Operand:
        """The chunk's rows of `x`, which are contiguous floats."""
        if not self.several:
            return x
        plan, columns = self.plan, x.shape[-1]
        out, height = plan.temporary((self.size, columns), x.dtype), _height(columns)
        finish = elementwise.epilogue(plan, x.dtype, "float64" if x.dtype == "float64" else "float32", out)
        task = kernels.chunk_rows.bind(x=x.rows(), chunk=self.chunk, columns=columns, height=height, finish=finish)
        plan.phase(task, ceil_div(self.size, height), plan.threads_for(out.size * _NANOSECONDS_PER_ELEMENT))
        return out

    def close(self) -> None:
        if not self.several:
            return
        plan, inner = self.plan, self.plan.phases[self.first_phase :]
        task = kernels.each_chunk.bind(
            pool=pool.state.ctypes.data,
            phases=[phase.record for phase in inner],
            count=len(inner),
            chunk=self.chunk,
            tokens=self.tokens,
            size=self.size,
        )
        plan.phases[self.first_phase :] = [Phase(task, 1, plan.threads, plan.tasks)]  # alone, it leaves the pool free
        plan.why += f"; {self.size} tokens at a time"


class Sorted(NamedTuple):
    """See `sort_slots` in `kernels/experts/moe.py`."""

    runs: Runs
    tokens: Any = None
    places: Operand | None = None


def sort(plan: Plan, ids: Operand | None, experts: int, load: Load, chunks: Chunks) -> Sorted:
    """Without ids, every token goes to the one expert."""
    if not ids and not chunks.several:
        return Sorted(groups.known_runs([load.rows]))
    if not ids:
        size: Any = chunks.chunk.size
        return Sorted(groups.runs_of_sizes(plan, size, load))
    runs = groups.room_for_runs(plan, load)
    tokens, places, counts = (groups.room(plan, n) for n in (load.rows, load.rows, experts))
    task = kernels.sort_slots.bind(
        ids=ids,
        chunk=chunks.chunk,
        top_k=ids.shape[-1],
        experts=experts,
        counts=counts,
        places=places,
        tokens=tokens,
        runs=runs,
    )
    plan.phase(task, 1, 1)
    return Sorted(runs, tokens, places)


def gated(plan: Plan, hidden: Operand, bias: Operand | None, activation: str) -> Destination:
    """What leaves `activation(gate) * up` in `hidden`. Both halves of a column are in the same task."""
    (rows, inner), compute = hidden.shape, hidden.dtype
    if activation == "swiglu_oai":
        finish = kernels.swiglu_oai.bind(
            out=(groups.by_expert(hidden, bias.shape[0]) if bias else hidden).rows(),
            bias=bias and groups.by_row(elementwise.contiguous(plan, bias), rows).rows(),
        )
        return Destination(finish, AT_START, rows if bias else 0)
    gate, up = (
        groups.destination(plan, compute, compute, hidden, bias and bias.sliced(-1, start, start + inner), chain)
        for start, chain in ((0, Chain((Step(activation),))), (inner, Chain((Step("mul", 1),), (hidden,))))
    )
    return gate.replace(second=up.finish, shift=inner)


class Sums(NamedTuple):
    tokens: int  # of a chunk
    outputs: int  # of a token
    terms: int  # of an output


def weighted_sum(
    plan: Plan,
    values: Operand,
    places: Operand,
    weights: Operand | None,
    chunk: kernels.Chunk,
    sums: Sums,
    finish: Bound,
) -> None:
    """Add the phase that sums rows of `values`."""
    (tokens, outputs, top_k), columns = sums, values.shape[-1]
    height = _height(top_k * columns)
    task = kernels.weighted_sum.bind(
        values=values,
        places=places,
        weights=weights,
        chunk=chunk,
        outputs=outputs,
        top_k=top_k,
        columns=columns,
        height=height,
        finish=finish,
    )
    threads = plan.threads_for(math.prod(sums) * columns * _NANOSECONDS_PER_ELEMENT)
    plan.phase(task, ceil_div(tokens * outputs, height), threads)
    if not plan.main:
        plan.describe(task, "each token's slots are summed in order")


def route(plan: Plan, logits: Operand, dtype: str, ids: Operand, weights: Operand, renormalize: bool) -> None:
    """`dtype` is the float type that the logits are compared in."""
    logits = elementwise.converted(plan, logits, dtype)
    rows, experts, top_k = math.prod(logits.shape[:-1]), logits.shape[-1], ids.shape[-1]
    by_passes, by_heap = selection.costs(experts, top_k)
    heap = top_k > _ALWAYS_BY_PASSES and by_heap < by_passes
    nanoseconds = by_heap if heap else by_passes
    height = math.ceil(4000 / nanoseconds)
    task = routing.top_experts.bind(
        logits=logits.rows(),
        ids=ids,
        weights=weights,
        rows=rows,
        experts=experts,
        top_k=top_k,
        renormalize=renormalize,
        height=height,
        compute="float64" if logits.dtype == "float64" else "float32",
        heap=heap,
    )
    plan.phase(task, ceil_div(rows, height), plan.threads_for(rows * nanoseconds))
    how = "keeps the best so far in a heap" if heap else "finds each of its experts"
    plan.describe(task, f"one pass over a token's logits {how}")
