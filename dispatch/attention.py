"""Planning attention. A decoder needs a new plan for each token, so this stays plain arithmetic."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ..kernels import attention as kernels
from ..kernels import attention_in_place as in_place
from ..kernels import simd
from ..kernels.gemm import packing, tile
from ..kernels.gemm.in_place import InPlaceSpec
from ..kernels.runtime import SCRATCH_BYTES
from . import elementwise, packs, tuning
from .operands import Operand
from .plans import Bound, Plan, ceil_div, round_up
from .products import rounded

MAX_DIM = 8192  # a strip of float64 queries and their states then fill half of scratch
_MAX_PACKED_DIM = 1024  # beyond it, one panel of keys and one of values would not fit L2
_ROWS_IN_PLACE = 16  # of a key head; beyond it, packing repays itself
# Keys to a block, and what bounds them. Blocks fix the order of the sums, so they must not depend on the caches found.
_BLOCK, _BLOCK_BYTES = 256, 1 << 17
_TASK_BYTES = 1 << 19  # of queries and states. Each task packs its keys again, at the cost of about 8 more rows
_LEAST_TASK_ROWS = 96
# With fewer blocks of rows than this, keys are split too. Parts fix the order of sums, so threads have no say.
_WANTED_TASKS = 32
_BLOCK_IN_PLACE = 128  # also the shortest part: about 1 us of work
_NANOSECONDS_PER_SCORE = 0.3  # of the softmax


class Sight(NamedTuple):
    """Which keys a query sees."""

    mask: Operand | None  # broadcast to [..., heads, queries, keys]
    causal: bool
    window: int | None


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


def _heads(x: Operand, matrices: int) -> tuple[Any, ...]:
    """The `Rows` table of each matrix's first key or value."""
    repeats = matrices // x.shape[-3]
    return Operand(x.slot, x.dtype, (*x.shape[:-2], repeats), (*x.strides[:-2], 0), x.offset).rows(None)


def _offsets(start: int, **sizes: int) -> dict[str, int]:
    found = {}
    for name, size in sizes.items():
        found[name], start = start, start + round_up(size, simd.CACHE_LINE)
    assert start <= SCRATCH_BYTES
    return found


def attention(
    plan: Plan,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    sight: Sight,
    scale: float,
    precision: str,
    compute: str,
) -> None:
    """All are [..., heads, length, dim], and known to fit together."""
    target, (*_, heads, queries, value_dim), (keys, dim) = plan.target, out.shape, k.shape[-2:]
    batch, matrices = out.shape[:-3], math.lcm(k.shape[-3], v.shape[-3])
    q, k, v = _spread(plan, q, batch), _spread(plan, k, batch), _spread(plan, v, batch)
    count, group = math.prod(batch) * matrices, heads // matrices
    rows, window = queries * group, min(sight.window or keys + queries, keys + queries)
    lead = keys - queries + 1 if sight.causal else keys
    q_values, k_values, v_values = (rounded(x.dtype, precision) for x in (q, k, v))

    invariant = plan.settings.batch_invariant
    packed = (rows > _ROWS_IN_PLACE or invariant) and max(dim, value_dim) <= _MAX_PACKED_DIM
    pairs = (
        packed and target.has("avx512bf16") and compute == "float32" and q_values == k_values == v_values == "bfloat16"
    )
    a = "bfloat16" if pairs else compute
    size, a_size, width = simd.itemsize(compute), simd.itemsize(a), kernels.vector_width(target, compute)
    value_spec = InPlaceSpec(a, v.dtype, compute, v_values)
    pack_keys = pack_values = None
    if packed:
        layout, strip = packs.layout_for(target, a)[0], tuning.tuning(target).height
        panel, shapes = layout.columns, tuning.tile_shapes(layout.columns // target.lanes(compute), strip)
        widest = panel * shapes[0][1]
        block = min(_BLOCK, round_up(_BLOCK_BYTES // (a_size * max(dim, value_dim)), panel))
    else:
        strip, panel, widest, block = in_place.HEIGHT, 0, 2 * width, _BLOCK_IN_PLACE
    pitch, stride = round_up(value_dim, widest) + max(width, 16), block + widest
    query_bytes = round_up(dim, width) * a_size
    if packed:
        longest = max(block, dim + 1)
        spec = tile.TileSpec(a, layout, compute, shapes, tuning.tuning(target).unroll)
        score = mix = Bound(tile.strip(target, spec), segment=longest, run=longest)
        pack_keys, pack_values = (
            Bound(
                packing.pack(target, packing.PackSpec(x.dtype, layout, along_k, values if values != x.dtype else "")),
                length=dim if along_k else keys,
                tap_stride=0,
                spacing=x.step(-2),
                segment=longest + longest % 2,
            )
            for x, values, along_k in ((k, k_values, True), (v, v_values, False))
        )
    else:
        score = Bound(in_place.scoring(target, InPlaceSpec(a, k.dtype, compute, k_values)), dim=dim, spacing=k.step(-2))
        mix = Bound(in_place.mixing(target, value_spec), dim=value_dim, spacing=v.step(-2), pitch=pitch)

    origin = max(lead - window, 0) // block * block
    seen = min(keys - (min(queries, keys) - 1) / 2 * sight.causal, window)  # by a row, on average
    steps = (dim + value_dim) / target.lanes(compute) / tuning.VECTOR_STEPS_PER_NANOSECOND
    threads = plan.threads_for(count * (rows + 1) * seen * (steps + _NANOSECONDS_PER_SCORE))
    tallest = max(_TASK_BYTES // (query_bytes + pitch * size), 1)
    down = ceil_div(rows, tallest)
    parts = 1 if invariant or rows > _LEAST_TASK_ROWS else ceil_div(_WANTED_TASKS, count)
    span = round_up(ceil_div(max(keys - origin, 1), parts), block)
    parts = ceil_div(max(keys - origin, 1), span)
    if threads > 1:
        down = max(
            down, min(ceil_div(threads * 2 * tuning.TASKS_PER_THREAD, count * parts), ceil_div(rows, _LEAST_TASK_ROWS))
        )
    height = round_up(ceil_div(rows, down), strip)
    blocks = count * ceil_div(rows, height)

    mask, weigh_spec = sight.mask, kernels.WeighSpec(compute, a)
    if mask:
        weigh_spec = kernels.WeighSpec(compute, a, mask.dtype, mask.strides[-1] != 0)
        mask = _spread(plan, mask, batch) if weigh_spec.mask_varies else mask
    sights = {"group": group, "lead": lead, "window": window, "value_dim": value_dim, "pitch": pitch}
    parted = plan.temporary((blocks * parts * height * pitch,), compute) if parts > 1 else None
    conclude = Bound(
        kernels.concluding(target, compute),
        states=parted,
        finish=elementwise.epilogue(plan, compute, compute, _by_matrix(out, matrices)),
        rows=rows,
        height=height,
        parts=parts,
        value_dim=value_dim,
        pitch=pitch,
    )
    mix_unmasked = None
    if mask or (sight.causal and queries > 1) or window < keys:
        run = block if packed else in_place.RUN
        mix_unmasked = Bound(
            in_place.mixing_unmasked(target, value_spec), dim=value_dim, spacing=v.step(-2), pitch=pitch, run=run
        )
    task = Bound(
        kernels.attention_task(target, compute, a, panel),
        k=_heads(k, matrices),
        v=_heads(v, matrices),
        k_spacing=k.strides[-2],
        v_spacing=v.strides[-2],
        start=Bound(
            kernels.starting(target, q.dtype, q_values, a, compute),
            q=_by_matrix(q, matrices).rows(),
            dim=dim,
            pitch=pitch,
        ),
        pack_keys=pack_keys,
        pack_values=pack_values,
        score=score,
        weigh=Bound(
            kernels.weighing(target, weigh_spec), mask=mask and _by_matrix(mask, matrices).rows(), scale=scale, **sights
        ),
        mix=mix,
        mix_unmasked=mix_unmasked,
        conclude=None if parted else conclude,
        parted=parted,
        rows=rows,
        height=height,
        strip=strip,
        keys=keys,
        block=block,
        origin=origin,
        span=span,
        parts=parts,
        dim=dim,
        stride=stride,
        **sights,
        **_offsets(
            round_up(height * pitch * size, simd.CACHE_LINE),
            table_at=8 * (kernels.MAX_STRIP + height),
            queries_at=height * query_bytes,
            scores_at=strip * stride * size,
            weights_at=strip * stride * a_size,
            keys_at=packed * block * (dim + 1) * a_size,
            values_at=panel and ceil_div(value_dim, panel) * (block * panel * a_size + simd.CACHE_LINE),
        ),
    )
    plan.phase(task, blocks * parts, threads)
    if parted:
        plan.phase(conclude, blocks, plan.threads_for(parted.size / 8))
    reading = "packed a block at a time" if packed else "read in place, as few rows share them"
    split = f" and {span} keys" if parted else ""
    why = f"online softmax; keys and values are {reading}; tasks of {min(height, rows)} rows{split}"
    plan.describe(score, why, (strip, block), f"attention, {score.kernel.name}")
    plan.flops = round(2 * count * rows * seen * (dim + value_dim))
