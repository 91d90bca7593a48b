"""The blocks, tasks and phases of attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ....kernels import simd
from ....kernels.attention import in_place, lengths, rounding, softmax, states, task
from ....kernels.attention.signatures import Sight
from ....kernels.lang import Bound, width_of
from ....kernels.simd import ceil_div, round_up
from ...program.fragments import Length
from ...program.operands import Operand, c_strides
from ...program.plans import NANOSECONDS_PER_THREAD, Plan
from .. import elementwise
from ..gemm.methods import rounded
from ..quantization import Quantized
from .methods import ENDLESS, Method, Problem, Side, choose
from .sources import Scratch, sources

MAX_DIM = 8192  # a strip of float64 queries and their states then fill half of scratch
_TASK_BYTES = 1 << 19  # of queries and states. Each task packs its keys again, at the cost of about 8 more rows
_LEAST_TASK_ROWS = 96
# With fewer blocks of rows than this, keys are split too. Parts fix the order of sums, so threads have no say.
_WANTED_TASKS = 32
_NANOSECONDS_PER_SCORE = 0.3  # of the softmax
_NANOSECONDS_PER_MERGED = 0.125  # element of a part's state


class Options(NamedTuple):
    mask: Operand | None  # broadcast to [..., heads, queries, keys]
    causal: bool
    window: int | None
    scale: float
    precision: str
    quantized: Sequence[Quantized | None]  # the keys and the values, where `decoded` stands in for them
    softcap: float | None = None
    key_lengths: Operand | None = None  # checked, and broadcast to the axes before the heads


def decoded(q: Quantized) -> Operand:
    """The values of a quantized array, laid out as if they were decoded whole. It has no address."""
    return Operand(0, "float32", q.layout.shape, c_strides(q.layout.shape, 4))


def _by_matrix(x: Operand, matrices: int) -> Operand:
    """[..., heads, queries, n] as [..., matrices, queries, group, n]."""
    *batch, heads, queries, n = x.shape
    *outer, head, query, last = x.strides
    group = heads // matrices
    return Operand(
        x.slot, x.dtype, (*batch, matrices, queries, group, n), (*outer, group * head, query, head, last), x.offset
    )


def _spread(plan: Plan, x: Operand, batch: tuple[int, ...]) -> Operand:
    """`x` with contiguous rows, and these axes before its last three."""
    if x.shape[-1] > 1 and x.step(-1) != 1:
        distinct = (
            *(n if stride else min(n, 1) for n, stride in zip(x.shape[:-1], x.strides, strict=False)),
            x.shape[-1],
        )
        x = elementwise.copied(plan, replace(x, shape=distinct)).broadcast_to(x.shape, "")
    return x if x.shape[:-3] == batch else x.broadcast_to((*batch, *x.shape[-3:]), "")


class Split(NamedTuple):
    """See `states.Cuts`."""

    height: int
    parts: int
    span: int
    threads: int
    cutting: lengths.Cutting
    per_score: float  # nanoseconds


def _split(plan: Plan, problem: Problem, method: Method, row_bytes: int, ragged: bool) -> Split:
    """`row_bytes` is what a task keeps for each row. If `ragged`, a sequence may have fewer keys."""
    matrices, rows, keys = problem.matrices, problem.rows, problem.k.x.shape[-2]
    whole = plan.settings.batch_invariant or rows > _LEAST_TASK_ROWS
    reach = problem.lag + problem.window + method.block - 1
    cutting = lengths.Cutting(reach, 1 if whole else ceil_div(_WANTED_TASKS, matrices), method.block)
    extent = cutting.extent(keys)
    parts = min(cutting.wanted, ceil_div(cutting.length(keys), method.block)) if ragged else extent.parts
    steps = (problem.k.dim + problem.v.dim) / plan.target.lanes(problem.compute) * (1 + 1 / rows)  # reading is a row
    per_score = steps / plan.tuning.fmas_per_nanosecond + _NANOSECONDS_PER_SCORE
    threads = plan.threads_for(problem.scores(keys) * per_score)
    wanted = ceil_div(threads * 2 * plan.tuning.tasks_per_thread, matrices * parts) if threads > 1 else 1
    down = max(ceil_div(rows, max(_TASK_BYTES // row_bytes, 1)), min(wanted, ceil_div(rows, _LEAST_TASK_ROWS)))
    return Split(round_up(ceil_div(rows, down), method.strip), parts, extent.span, threads, cutting, per_score)


def _scoring(plan: Plan, how: Options, heads: int, compute: str) -> softmax.Scoring:
    cap = how.softcap
    if cap and compute == "float32":
        cap = min(max(cap, 1e-37), 1e37)  # it must not round to 0 or to infinity
    if not (mask := how.mask):
        return softmax.Scoring(how.scale, None, False, cap)
    varies = mask.strides[-1] != 0
    rows = _by_matrix(_spread(plan, mask, mask.shape[:-3]) if varies else mask, heads).rows()
    return softmax.Scoring(how.scale, rows.replace(dtype="uint8") if mask.dtype == "bool" else rows, varies, cap)


def _explained(problem: Problem, method: Method, split: Split) -> str:
    reading = "packed a block at a time" if method.scoring else "read in place, as few rows share them"
    reading = f"rounded to int16 and {reading}" if method.a == "int16" else reading
    decoding = "decoded, then " if problem.k.quantized or problem.v.quantized else ""
    tasks = f"tasks of {min(split.height, problem.rows)} rows" + (f" and {split.span} keys" if split.parts > 1 else "")
    return f"online softmax; keys and values are {decoding}{reading}; {tasks}"


def attend(plan: Plan, qkv: Sequence[Operand], keys: int | Length, out: Operand, how: Options) -> Problem:
    """Fill in a plan. The arrays are [..., heads, length, dim], and known to fit together.

    `keys` is their number. As a `Length` it may be anything up to the length of `k` and `v`, which then must have
    contiguous rows and no mask, since a copy would read them to the end.
    """
    batch, queries = out.shape[:-3], out.shape[-2]
    q, k, v = (_spread(plan, x, batch) for x in qkv)
    heads = math.lcm(k.shape[-3], v.shape[-3])  # matrices of one sequence
    problem = Problem(
        matrices=math.prod(batch) * heads,
        rows=queries * out.shape[-3] // heads,
        lag=queries - 1 if how.causal else 0,
        window=min(how.window or ENDLESS, ENDLESS),
        q_type=rounded(q.dtype, how.precision),
        k=Side(k, rounded(k.dtype, how.precision), how.quantized[0]),
        v=Side(v, rounded(v.dtype, how.precision), how.quantized[1]),
        compute="float64" if out.dtype == "float64" else "float32",
        precision=how.precision,
    )
    method = choose(plan.target, problem, plan.settings.batch_invariant)
    _add_phases(plan, problem, method, _by_matrix(q, heads), keys, _by_matrix(out, heads), how)
    return problem


class _Work(NamedTuple):
    """A phase, with the threads that it needs if every key counts."""

    task: Bound
    tasks: int
    threads: int
    nanoseconds: float  # for each key of a matrix, or for each of its parts


def _add_ragged_phases(
    plan: Plan, keys: Operand, problem: Problem, cutting: lengths.Cutting, extents: Any, works: Sequence[_Work]
) -> None:
    counts: list[Any] = [plan.temporary((1,), "int64") for _ in works]
    attending, merging = (
        lengths.Team(count, work.tasks, work.threads, work.nanoseconds / NANOSECONDS_PER_THREAD)
        for count, work in zip(counts, works, strict=True)
    )
    by_matrix = replace(keys, shape=(*keys.shape, problem.matrices // keys.size), strides=(*keys.strides, 0))
    measure = lengths.measure.bind(
        lengths=by_matrix.rows(None),
        matrices=problem.matrices,
        most=problem.k.x.shape[-2],
        cutting=cutting,
        extents=extents,
        attending=attending,
        merging=merging,
    )
    plan.phase(measure, 1, 1)
    for count, (work, tasks, threads, _) in zip(counts, works, strict=True):
        if tasks:
            plan.phase(lengths.in_turns.bind(task=work, tasks=tasks, count=count), count, min(threads, tasks), tasks)


def _add_phases(
    plan: Plan, problem: Problem, method: Method, q: Operand, keys: Any, out: Operand, how: Options
) -> None:
    """`q` and `out` are [..., matrices, queries, group, dim]."""
    compute, dim, v, heads = problem.compute, problem.k.dim, problem.v, out.shape[-4]
    itemsize, lanes = simd.itemsize(compute), states.VECTORS * plan.target.lanes(compute)
    layout = states.States(v.dim, round_up(v.dim, method.overhang) + lanes, compute)
    query_bytes, state_bytes = states.query_bytes(dim, lanes, method.a), layout.pitch * itemsize
    split = _split(plan, problem, method, query_bytes + state_bytes, bool(how.key_lengths))
    blocks = problem.matrices * ceil_div(problem.rows, split.height)
    parted: Any = (
        plan.temporary((blocks * split.parts * split.height, layout.pitch), compute) if split.parts > 1 else None
    )
    extents: Any = how.key_lengths and plan.temporary((problem.matrices, width_of(lengths.Extent)), "int64")
    cuts = states.Cuts(problem.rows, split.height, split.parts, split.span, parted, extents)
    size = task.Blocks(
        strip=method.strip,
        keys=method.block,
        unit=method.scoring.b.columns if method.scoring else lanes,
        depth=round_up(dim, method.scoring.b.unit) if method.scoring else dim,
        stride=method.block + method.overhang,
    )
    scratch = Scratch(split.height * state_bytes)
    room = task.Room(
        weight_rows=scratch.take(8 * size.strip),
        query_rows=scratch.take(8 * split.height),
        queries=scratch.take(split.height * query_bytes),
        scores=scratch.take(size.strip * size.stride * itemsize),
        weights=scratch.take(size.strip * size.stride * itemsize),
    )
    k_source, v_source = sources(plan, problem, method, heads, size.depth, scratch)
    conclude = states.conclude.bind(cuts=cuts, states=layout, finish=elementwise.epilogue(plan, compute, compute, out))
    unmasked: Any = None
    round_weights: Any = None
    if method.a == "int16":
        round_weights = rounding.round_weights.bind()
    elif how.mask or problem.lag or how.window:
        run = method.block if method.mixing else in_place.RUN
        unmasked = in_place.mix_unmasked.bind(spacing=v.x.step(-2), states=layout, run=run, types=v.in_place(compute))
    steps = task.Steps(
        start=states.start.bind(q=q.rows(), dim=dim, states=layout, rounded=problem.q_type, a=method.a),
        weigh=softmax.weigh.bind(scoring=_scoring(plan, how, heads, compute), states=layout),
        round_weights=round_weights,
        mix_unmasked=unmasked,
        conclude=None if parted else conclude,
    )
    sight = Sight(keys, problem.lag, problem.window, group=out.shape[-2])
    main = task.attend.bind(
        k=k_source, v=v_source, widest=sight, cuts=cuts, size=size, room=room, states=layout, steps=steps
    )
    merge_cost = problem.rows * layout.pitch * _NANOSECONDS_PER_MERGED  # of one part of a matrix
    works = [
        _Work(main, blocks * split.parts, split.threads, problem.rows * split.per_score),
        _Work(
            conclude, blocks * bool(parted), plan.threads_for(problem.matrices * split.parts * merge_cost), merge_cost
        ),
    ]
    if how.key_lengths:
        _add_ragged_phases(plan, how.key_lengths, problem, split.cutting, extents, works)
    else:
        for work in works:
            plan.phase(work.task, work.tasks, work.threads)
    score: Any = k_source.product
    plan.describe(
        score, _explained(problem, method, split), (size.strip, size.keys), f"attention, {score.variant.name}"
    )
