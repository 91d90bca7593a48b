"""Planning attention: how keys are read, and the blocks and tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...kernels import legacy, simd
from ...kernels.attention import in_place
from ...kernels.attention import online as kernels
from ...kernels.formats import Format
from ...kernels.gemm import packing, tile
from ...kernels.gemm.in_place import InPlace
from ...kernels.lang import Bound
from ...kernels.runtime import SCRATCH_BYTES
from ...kernels.simd import ceil_div, round_up
from ..machine import tuning
from ..program.operands import Operand, c_strides
from ..program.plans import Length, Plan
from . import elementwise
from .gemm import packs
from .gemm.methods import float_microkernel, rounded
from .quantization import Quantized
from .quantized_rows import row_reader

MAX_DIM = 8192  # a strip of float64 queries and their states then fill half of scratch
_MAX_PACKED_DIM = 1024  # beyond it, one panel of keys and one of values would not fit L2
_ROWS_IN_PLACE = 16  # of a key head; beyond it, packing repays itself
# Keys to a block, and what bounds them. Blocks fix the order of the sums, so they must not depend on the caches found.
_BLOCK, _BLOCK_BYTES = 256, 1 << 17
_DECODED_BYTES = 1 << 18  # of a block of quantized keys, and again of values: both stay in L2
_TASK_BYTES = 1 << 19  # of queries and states. Each task packs its keys again, at the cost of about 8 more rows
_LEAST_TASK_ROWS = 96
# With fewer blocks of rows than this, keys are split too. Parts fix the order of sums, so threads have no say.
_WANTED_TASKS = 32
_BLOCK_IN_PLACE = 128  # also the shortest part: about 1 us of work
_CAPACITY_STEPS = 32, 64, _BLOCK_IN_PLACE  # finer at first, so that a short cache does not get threads too soon
_NANOSECONDS_PER_SCORE = 0.3  # of the softmax
_NANOSECONDS_PER_MERGED = 0.125  # element of a part's state
_ENDLESS = 1 << 60  # longer than any axis, with room to subtract it from an index


class Options(NamedTuple):
    mask: Operand | None  # broadcast to [..., heads, queries, keys]
    causal: bool
    window: int | None
    scale: float
    precision: str
    quantized: Sequence[Quantized | None]  # the keys and the values, where `decoded` stands in for them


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


def _heads(x: Operand, matrices: int, quantized: bool) -> tuple[Any, ...]:
    """The `Rows` table of each matrix's first key or value: its address, or if quantized the number of its row."""
    unit, repeats = x.shape[-1] * x.itemsize if quantized else 1, matrices // x.shape[-3]
    strides = (*(stride // unit for stride in x.strides[:-2]), 0)
    first, *words = Operand(x.slot, x.dtype, (*x.shape[:-2], repeats), strides, x.offset).rows(None)
    return (0 if quantized else first, *words)


def _offsets(start: int, **sizes: int) -> dict[str, int]:
    found = {}
    for name, size in sizes.items():
        found[name], start = start, start + round_up(size, simd.CACHE_LINE)
    assert start <= SCRATCH_BYTES
    return found


def capacity(keys: int) -> int:
    """The most keys of the numbers that are cut into the same parts as this one, and so may share its plan."""
    return round_up(keys, next(step for step in _CAPACITY_STEPS if keys <= step or step == _BLOCK_IN_PLACE))


class Attention:
    """Fills in a plan. The arrays are [..., heads, length, dim], and known to fit together.

    `keys` is their number. As a `Length` it may be anything up to the length of `k` and `v`, which then must have
    contiguous rows and no mask, since a copy would read them to the end.
    """

    def __init__(self, plan: Plan, qkv: Sequence[Operand], keys: int | Length, out: Operand, how: Options) -> None:
        self.plan, self.how, self.target, self.key_count = plan, how, plan.target, keys
        *batch, heads, self.queries, self.value_dim = out.shape
        self.q, self.k, self.v = (_spread(plan, x, out.shape[:-3]) for x in qkv)
        self.values = [rounded(x.dtype, how.precision) for x in qkv]
        self.keys, self.dim = self.k.shape[-2:]
        self.matrices = math.lcm(self.k.shape[-3], self.v.shape[-3])
        self.count, self.group = math.prod(batch) * self.matrices, heads // self.matrices
        self.rows, self.lag = self.queries * self.group, (self.queries - 1) * how.causal
        self.window = min(how.window or _ENDLESS, _ENDLESS)
        self.compute = self.a = "float64" if out.dtype == "float64" else "float32"
        many = self.rows > _ROWS_IN_PLACE or plan.settings.batch_invariant
        self.products = (
            self._packed() if many and max(self.dim, self.value_dim) <= _MAX_PACKED_DIM else self._in_place()
        )
        self._cut()
        self._add_phases(_by_matrix(out, self.matrices))

    def _shape_blocks(self, strip: int, block: int, panel: int, overhang: int) -> None:
        """`overhang` is the widest run of sums that a tile may write."""
        self.strip, self.block, self.panel, self.stride = strip, block, panel, block + overhang
        self.pitch = round_up(self.value_dim, overhang) + kernels.vector_width(self.target, self.compute)

    def _packed(self) -> dict[str, Any]:
        """Only queries and keys take the bfloat16 step: it would round the weights of the values to 8 bits."""
        target, compute = self.target, self.compute
        if target.bfloat16_dot and compute == "float32" and set(self.values[:2]) == {"bfloat16"}:
            self.a = "bfloat16"
        keys, values = (packs.fitted(target, packs.format_for(target, a)[0], self.value_dim) for a in (self.a, compute))
        assert keys.columns == values.columns
        scoring, mixing = (float_microkernel(target, b.code, b, compute) for b in (keys, values))
        panel, strip, shapes = keys.columns, scoring.height, scoring.shapes
        fitting = round_up(_BLOCK_BYTES // (simd.itemsize(compute) * max(self.dim, self.value_dim)), panel)
        self._shape_blocks(strip, min(_BLOCK, fitting), panel, panel * shapes[0][1])

        def packer(x: Operand, passed: str, form: Format, along_k: bool) -> Bound:
            # The task asks for no more keys than there are.
            plain = packing.Plain(self.dim if along_k else _ENDLESS, 0, x.step(-2))
            how = packing.Conversion(x.dtype, form, "" if passed == x.dtype else passed)
            return (packing.pack_rows if along_k else packing.pack_columns).bind(plain=plain, segment=_ENDLESS, how=how)

        return {
            "score": tile.strip.bind(segment=_ENDLESS, run=_ENDLESS, m=scoring),
            "mix": tile.strip.bind(segment=_ENDLESS, run=_ENDLESS, m=mixing),
            "pack_keys": packer(self.k, self.values[1], keys, True),
            "pack_values": packer(self.v, self.values[2], values, False),
        }

    def _decoded_bytes(self) -> list[int]:
        """Of one key and of one value, in scratch."""
        return [x.shape[-1] * x.itemsize if q else 0 for x, q in zip((self.k, self.v), self.how.quantized, strict=True)]

    def _in_place(self) -> dict[str, Any]:
        block = min(_BLOCK_IN_PLACE, _DECODED_BYTES // max(*self._decoded_bytes(), 1))
        self._shape_blocks(in_place.HEIGHT, block, 0, 4 * self.target.lanes(self.compute))
        scoring = in_place.scoring(self.target, InPlace(self.a, self.k.dtype, self.compute, self.values[1]))
        score = legacy.Bound(scoring, dim=self.dim, spacing=self.k.step(-2))
        return {"score": score, "mix": self._mixer(in_place.mixing), "pack_keys": None, "pack_values": None}

    def _mixer(self, generator: Callable[..., simd.Kernel], **more: int) -> Bound:
        kernel = generator(self.target, InPlace(self.compute, self.v.dtype, self.compute, self.values[2]))
        return legacy.Bound(kernel, dim=self.value_dim, spacing=self.v.step(-2), pitch=self.pitch, **more)

    def _scores(self, keys: int) -> float:
        """Roughly how many the call computes."""
        return self.count * self.rows * min(keys - max(min(self.lag, keys - 1), 0) / 2, self.window)

    def _cut(self) -> None:
        """Choose the parts of the keys, and the threads."""
        whole = self.plan.settings.batch_invariant or self.rows > _LEAST_TASK_ROWS
        length = max(min(capacity(self.keys), self.lag + self.window + self.block - 1), 1)  # from a block's start
        self.span = round_up(ceil_div(length, 1 if whole else ceil_div(_WANTED_TASKS, self.count)), self.block)
        self.parts = ceil_div(length, self.span)
        steps = (self.dim + self.value_dim) / self.target.lanes(self.compute) * (1 + 1 / self.rows)  # reading is a row
        each = steps / tuning.tuning().fmas_per_nanosecond + _NANOSECONDS_PER_SCORE
        self.threads = self.plan.threads_for(self._scores(self.keys) * each)

    def _query_bytes(self) -> int:
        return round_up(self.dim, kernels.vector_width(self.target, self.compute)) * simd.itemsize(self.a)

    def _height(self) -> int:
        """Rows of a task."""
        parts, threads = self.parts, self.threads
        tallest = max(_TASK_BYTES // (self._query_bytes() + self.pitch * simd.itemsize(self.compute)), 1)
        wanted = ceil_div(threads * 2 * tuning.tuning().tasks_per_thread, self.count * parts) if threads > 1 else 1
        down = max(ceil_div(self.rows, tallest), min(wanted, ceil_div(self.rows, _LEAST_TASK_ROWS)))
        return round_up(ceil_div(self.rows, down), self.strip)

    def _scratch(self, height: int) -> dict[str, int]:
        size, a_size, panel = simd.itemsize(self.compute), simd.itemsize(self.a), self.panel
        key_bytes, value_bytes = self._decoded_bytes()
        return _offsets(
            round_up(height * self.pitch * size, simd.CACHE_LINE),
            table_at=8 * (kernels.MAX_STRIP + height),
            queries_at=height * self._query_bytes(),
            scores_at=self.strip * self.stride * size,
            weights_at=self.strip * self.stride * size,
            keys_at=panel and self.block * (self.dim + 1) * a_size,
            values_at=panel and ceil_div(self.value_dim, panel) * (self.block * panel * size + simd.CACHE_LINE),
            decoded_keys_at=self.block * key_bytes,
            decoded_values_at=self.block * value_bytes,
        )

    def _weigher(self, shared: dict[str, int]) -> Bound:
        mask, spec = self.how.mask, kernels.WeighSpec(self.compute)
        if mask:
            spec = spec._replace(mask=mask.dtype, mask_varies=mask.strides[-1] != 0)
            mask = _by_matrix(_spread(self.plan, mask, mask.shape[:-3]) if spec.mask_varies else mask, self.matrices)
        return legacy.Bound(
            kernels.weighing(self.target, spec), mask=mask and mask.rows(), scale=self.how.scale, **shared
        )

    def _add_phases(self, out: Operand) -> None:
        plan, target, compute, pitch = self.plan, self.target, self.compute, self.pitch
        span, parts, threads, height = self.span, self.parts, self.threads, self._height()
        blocks = self.count * ceil_div(self.rows, height)
        parted = plan.temporary((blocks * parts * height * pitch,), compute) if parts > 1 else None
        state = {"value_dim": self.value_dim, "pitch": pitch}
        sight = state | {"group": self.group, "window": self.window}
        sizes = {"rows": self.rows, "height": height, "parts": parts}
        finish = elementwise.epilogue(plan, compute, compute, out)
        conclude = legacy.Bound(kernels.concluding(target, compute), states=parted, finish=finish, **sizes, **state)
        starting = kernels.starting(target, self.q.dtype, self.values[0], self.a, compute)
        hides, run = self.how.mask or self.lag or self.how.window, self.block if self.panel else in_place.RUN
        decode_keys, decode_values = (q and row_reader(plan, q, "float32") for q in self.how.quantized)
        key_bytes, value_bytes = self._decoded_bytes()
        task = legacy.Bound(
            kernels.attention_task(target, compute, self.a, self.panel),
            keys=self.key_count,
            k=_heads(self.k, self.matrices, bool(decode_keys)),
            v=_heads(self.v, self.matrices, bool(decode_values)),
            decode_keys=decode_keys,
            decode_values=decode_values,
            k_spacing=key_bytes or self.k.strides[-2],
            v_spacing=value_bytes or self.v.strides[-2],
            start=legacy.Bound(starting, q=_by_matrix(self.q, self.matrices).rows(), dim=self.dim, pitch=pitch),
            weigh=self._weigher(sight),
            mix_unmasked=self._mixer(in_place.mixing_unmasked, run=run) if hides else None,
            conclude=None if parted else conclude,
            parted=parted,
            strip=self.strip,
            block=self.block,
            span=span,
            lag=self.lag,
            dim=self.dim,
            stride=self.stride,
            **self.products | sizes | sight | self._scratch(height),
        )
        plan.phase(task, blocks * parts, threads)
        if parted:
            plan.phase(conclude, blocks, plan.threads_for(parted.size * _NANOSECONDS_PER_MERGED))
        reading = "packed a block at a time" if self.panel else "read in place, as few rows share them"
        reading = "decoded, then " * any(self.how.quantized) + reading
        tasks = f"tasks of {min(height, self.rows)} rows" + f" and {span} keys" * (parts > 1)
        why, score = f"online softmax; keys and values are {reading}; {tasks}", self.products["score"]
        plan.describe(score, why, (self.strip, self.block), f"attention, {score.variant.name}")

    def flops(self, keys: int) -> int:
        return round(2 * self._scores(keys) * (self.dim + self.value_dim))
