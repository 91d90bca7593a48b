"""Choosing the kernels of a product: its dot step, its tiles and blocks, and the form its input must take."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ..kernels import simd
from ..kernels.codes import SMALL_INTEGERS
from ..kernels.gemm import blocks, in_place, inputs, packing, tile
from ..kernels.gemm.layout import NIBBLES, Layout
from ..kernels.gemm.tile import TileSpec
from ..kernels.post_ops import Step
from . import elementwise, isa, packs
from . import tuning as limits
from .elementwise import Chain
from .operands import Operand
from .packs import Geometry, Weight
from .plans import Bound, Plan, ceil_div, round_up

ROUNDED = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_ROW_TASK_ELEMENTS = 1 << 13


def rounded(dtype: str, precision: str) -> str:
    """The type that an operand's values have once `precision` has had its way."""
    return ROUNDED[precision] if dtype == "float32" else dtype


def has_integer_step(layout: Layout) -> bool:
    return layout.code in ("int8", "uint8", *NIBBLES)


class Input(NamedTuple):
    """What a product needs to know of its left side."""

    dtype: str
    # "float"; "dynamic", floats quantized on the fly; "static", codes with a scale for each row; "exact", integers
    kind: str = "float"
    precision: str = "f32"


class Product:
    """A product closure (see `kernels/gemm/blocks.py`) for a weight, and the preparation of rows for it.

    `sums` is the type of the blocks that its epilogue gets: float32 or float64, or for exact products an integer.
    """

    def __init__(self, plan: Plan, a: Input, weight: Weight, sums: str) -> None:
        self.plan, self.input, self.sums = plan, a, sums
        # A closure that reads the weight where it lies, for up to this many rows. It sums in another order than
        # `closure`, so to keep bits apart from the schedule, choose it by the matrix's rows and not by one task's.
        self.in_place: Bound | None = None
        self.in_place_rows = 0
        self.decoding: TileSpec | None = None  # `closure` turns to this tile by itself, up to `decoding_rows`
        self.decoding_rows = 0
        self.fetch: Bound | None = None
        stored = weight.packed.layout.code if weight.packed else weight.data.dtype
        wide = a.kind == "exact" and "16" in a.dtype + stored  # float64 holds a block's sums exactly; int32 would not
        if not weight.packed and a.kind == "exact" and not wide:
            weight = packs.packed_for_call(plan, weight.data, weight.data.dtype, a.dtype == "uint8")
        self.weight = weight if weight.packed or weight.quantized else Weight(packs.readable(plan, weight.data))
        self.real = "float64" if wide or sums == "float64" else "float32"
        if weight.quantized:
            self._choose_for_quantized()
        elif not weight.packed:
            self._choose_for_plain()
        elif a.kind != "float" and self.real == "float32" and has_integer_step(weight.packed.layout):
            self._choose_integer_step(weight.packed)
        else:
            self._choose_for_pack(weight.packed)
        self.closure = self._blocked(
            self.spec, self.fetch, self.decoding_rows, self.decoding and self._blocked(self.decoding)
        )

    @property
    def tuning(self) -> limits.Tuning:
        return packs.tuning_for(self.plan.target, self.geometry.layout)

    def closure_for(self, rows: int) -> Bound:
        """The best closure for a matrix that has this many rows in all."""
        return self.in_place if self.in_place and rows <= self.in_place_rows else self.closure

    def _takes_pairs(self) -> bool:
        bfloat16 = rounded(self.input.dtype, self.input.precision) == "bfloat16" and self.input.kind == "float"
        return bfloat16 and self.real == "float32" and self.plan.target.bfloat16_dot

    def _tile(self, a: str, layout: Layout, height: int) -> TileSpec:
        vectors = layout.columns // self.plan.target.lanes(self.real)
        if vectors > self.tuning.panel_vectors:  # float64 sums for a narrower weight's panels
            height = 2
        unroll = max(self.tuning.unroll // (layout.unit if simd.is_float(a) and a != layout.code else 1), 1)
        in_flight = limits.SUMS_IN_FLIGHT // (2 if layout.scales and simd.is_float(a) else 1)  # scales take registers
        return TileSpec(a, layout, self.sums, limits.tile_shapes(vectors, height, in_flight), unroll)

    def _choose_for_plain(self) -> None:
        target, matrices = self.plan.target, self.weight.data
        values = rounded(matrices.dtype, self.input.precision)
        via = values if values != matrices.dtype else ""
        a = "bfloat16" if values == "bfloat16" and self._takes_pairs() else self.real
        layout, _ = packs.layout_for(target, a)
        self.geometry = packs.geometry(target, layout, matrices.shape)
        self.spec = self._tile(a, self.geometry.layout, self.tuning.height)
        self.fetch = packs.packer(self.plan, matrices, self.geometry, rounded=via)
        self.why = "the weight is packed a block at a time into L2"
        if self.geometry.taps == 1 and self.input.kind != "exact" and not self.plan.settings.batch_invariant:
            spec, along_k = in_place.InPlaceSpec(a, matrices.dtype, self.real, via), matrices.is_contiguous(-1)
            self.in_place = Bound(
                (in_place.dots if along_k else in_place.sweeps)(target, spec),
                depth=matrices.shape[-1],
                spacing=matrices.step(-3 if along_k else -1),
            )
            dots = min(limits.ROWS_FOR_DOTS, ceil_div(matrices.shape[-1], limits.DEPTH_FOR_A_DOT))
            self.in_place_rows = dots if along_k else limits.ROWS_FOR_SWEEPS

    def _choose_for_quantized(self) -> None:
        layout, _ = packs.layout_for(self.plan.target, self.real)
        self.geometry = packs.geometry(self.plan.target, layout, self.weight.shape)
        self.spec = self._tile(self.real, self.geometry.layout, self.tuning.height)
        self.fetch = packs.dequantizer(self.plan, self.weight, self.geometry)
        self.why = "scales change along K too often to pack, so the weight is decoded a block at a time into L2"

    def _choose_for_pack(self, packed: Geometry) -> None:
        target, layout = self.plan.target, packed.layout
        self.geometry, self.why = packed, "the weight is packed"
        pairs = self._takes_pairs() and (layout.code == "bfloat16" or (layout.unit > 1 and bool(layout.scales)))
        a = "bfloat16" if pairs else self.real
        if layout.code in (a, "float16") or self.real == "float64":
            self.spec = self._tile(a, layout, self.tuning.height)
            return
        wide = packs.layout_for(target, a)[0]._replace(columns=layout.columns)
        self.spec = self._tile(a, wide, self.tuning.height)
        widening = layout.code == "bfloat16"
        rows = limits.ROWS_FOR_BFLOAT16 if widening else limits.ROWS_FOR_DECODING
        decoding = self._tile(a, layout, self.tuning.widening_height if widening else self.tuning.decoding_height)
        invariant = self.plan.settings.batch_invariant
        if target.float_lookup and layout.scales and not layout.offsets and not pairs and not invariant:
            unscaled = self._tile(a, layout._replace(scales=""), self.tuning.decoding_height)  # it has room for more
            decoding = unscaled._replace(b=layout, scales_sums=True)
            rows = limits.ROWS_FOR_SCALED_SUMS if layout.code in NIBBLES else rows
        same_bits = not pairs and not decoding.scales_sums  # as from unpacking
        self._unpack_beyond(rows * same_bits, decoding)
        if not same_bits and not invariant:
            self.decoding, self.in_place, self.in_place_rows = decoding, self._blocked(decoding), rows

    def _choose_integer_step(self, packed: Geometry) -> None:
        layout, a = packed.layout, self.input
        self.geometry, self.why = packed, "both sides are integers; the weight is packed"
        code = "int16" if layout.unit == 2 else "uint8" if a.dtype == "uint8" and a.kind != "dynamic" else "int8"
        fields = {
            "scale": a.kind != "exact",
            "zero": layout.sums,
            "sum": layout.zeros or layout.offsets,
            "start": layout.zero,
        }
        self.run, nibbles = packed.segment, layout.code in NIBBLES
        if tile.has_short_sums(self.plan.target, code):
            largest = SMALL_INTEGERS["int8" if a.kind == "dynamic" else a.dtype] * layout.largest_code
            self.run = min(self.run, 2 ** int(math.log2(4 * ((2**15 - 1) // (2 * largest)))))
        # Short runs end so often that their loop is worth unrolling whole.
        whole = self.run in (16, packs.SHORT_RUN) and packed.segment % self.run == 0 == packed.depth % self.run

        def tile_for(panels: Layout, height: int) -> TileSpec:
            unroll = self.run // panels.unit if whole else self.tuning.unroll // (2 if panels.unit == 8 else 1)
            names = tuple(name for name, used in fields.items() if used)
            return self._tile(code, panels, height)._replace(unroll=unroll, fields=names, single_turn=whole)

        target = self.plan.target
        if nibbles and whole and target.vnni and target.registers >= 32:  # unpacked, this tile would wait for L2
            self.spec = tile_for(layout, self.tuning.decoding_height)
            self.why += ", and decoded in registers"
            return
        self.spec = tile_for(layout._replace(code="uint8", unit=4) if nibbles else layout, self.tuning.height)
        if nibbles:
            self._unpack_beyond(limits.ROWS_FOR_NIBBLES, tile_for(layout, self.tuning.decoding_height))

    def _unpack_beyond(self, rows: int, decoding: TileSpec) -> None:
        """Up to this many rows decode the pack in registers; more decode it into scratch, as `spec` reads it."""
        packed = self.geometry
        self.decoding_rows, self.decoding = rows, decoding if rows else None
        self.why += f", and decoded to {self.spec.b.code} a block at a time into L2"
        self.fetch = Bound(
            packing.unpack(self.plan.target, packed.layout, self.spec.b),
            panel_bytes=packed.taps * packed.tap_bytes,
            tap_bytes=packed.tap_bytes,
            segment=packed.segment,
        )

    @property
    def block_depth(self) -> int:
        """KC: whole segments. Narrower elements of A go deeper for the same bytes."""
        packed = self.geometry
        typical = self.tuning.block_depth * (4 if self.spec.integer else 1 if self.spec.by_fma else 2)
        unit = packed.segment if packed.layout.parameter_offset() or self.spec.integer else 16
        return limits.even_part(packed.depth, typical, unit)

    def _row_bytes(self, depth: int) -> int:
        """Of a prepared row of A, up to this depth."""
        codes = depth * simd.itemsize(self.spec.a)
        if not self.spec.fields:
            return codes
        whole, rest = divmod(depth, self.geometry.segment)
        runs = whole * ceil_div(self.geometry.segment, self.run) + ceil_div(rest, self.run)
        return codes + 4 * len(self.spec.fields) * runs

    def _strip(self, spec: TileSpec) -> Bound:
        segment = self.geometry.segment if spec.integer or spec.b.parameter_offset() else self.block_depth
        return Bound(tile.strip(self.plan.target, spec), segment=segment, run=self.run if spec.integer else segment)

    def _blocked(self, spec: TileSpec, fetch: Bound | None = None, few: int = 0, direct: Bound | None = None) -> Bound:
        packed, depth, panel_width = self.geometry, self.block_depth, spec.b.columns
        taps = max(1, min(packed.taps, self.tuning.block_depth // depth))
        fetched = replace(packed, layout=spec.b).bytes_for(min(depth, packed.depth)) if fetch else 0
        together = spec.shapes[0][1]  # the sums need room for the widest tile
        room = min(isa.cache_bytes()[2] * limits.L2_SHARE, blocks.PRODUCT_SCRATCH // 4)
        panels = min(int(room) // (taps * (fetched or packed.bytes_for(depth))), limits.MAX_BLOCK_WIDTH // panel_width)
        itemsize = simd.itemsize(self.sums)
        self.block_width = panel_width * max(min(panels, 1024 // itemsize // panel_width) // together, 1) * together
        self.height = spec.shapes[-1][0]
        used = (
            blocks.MAX_ROWS + self.height
        ) * self.block_width * itemsize + fetched * taps * self.block_width // panel_width
        assert used <= blocks.PRODUCT_SCRATCH - (blocks.SPARE if fetch else 0)
        group = together * packed.taps * packed.tap_bytes
        short = group <= limits.SHORT_GROUP
        streamed = self.weight.packed is not None
        return Bound(
            blocks.blocked(self.plan.target),
            few=few,
            direct=direct,
            fetch=fetch,
            strip=self._strip(spec),
            height=self.height,
            step=spec.step,
            itemsize=itemsize,
            taps=packed.taps,
            depth=packed.depth,
            block_taps=taps,
            block_depth=depth,
            block_width=self.block_width,
            panel_width=panel_width,
            a_block_bytes=self._row_bytes(depth),
            block_bytes=packed.bytes_for(depth) * streamed,
            tap_bytes=packed.tap_bytes * streamed,
            fetched_bytes=fetched,
            piece_panels=round_up(ceil_div(limits.PIECE_WIDTH, panel_width), spec.shapes[-1][1]),
            sharers=limits.SHARERS if packed.taps == 1 and spec.prefetches_rows else blocks.MAX_ROWS,
            a_pace=spec.step * simd.itemsize(spec.a),
            lone_width=self.block_width if short else together * panel_width,
            lone_ahead=group if short else limits.STREAM_AHEAD,
        )

    def column_unit(self, rows: int) -> int:
        """Tasks cut the columns at multiples of this."""
        panel_width = self.spec.b.columns
        if rows <= self.in_place_rows:
            return panel_width
        return panel_width * next((panels for height, panels in self.spec.shapes if rows <= height), 1)

    def nanoseconds(self, rows: int, columns: int) -> float:
        """Roughly, on one core."""
        packed, spec = self.geometry, self.spec
        elements = round_up(columns, spec.b.columns) * (packed.taps * packed.depth + 16)  # the epilogue counts as 16
        per_step = self.plan.target.lanes(self.real) * (1 if spec.by_fma else 2)
        stream = (
            elements
            * packed.layout.row_bytes
            / (packed.layout.unit * packed.layout.columns)
            / limits.BYTES_PER_NANOSECOND
        )
        decode = 3 if packed.layout.unit > 2 and spec.by_fma else 0  # steps' worth for each vector
        return max(stream, elements * (rows + decode) / per_step / limits.VECTOR_STEPS_PER_NANOSECOND) if rows else 0

    def describe(self, rows: int, why: str) -> None:
        """Tell `explain` about the kernel that calls of this many rows use."""
        if self.in_place and rows <= self.in_place_rows and not self.decoding:
            self.plan.describe(
                self.in_place, f"few rows, so the weight is read in place; {why}", (rows, self.spec.b.columns)
            )
            return
        spec, reason = self.spec, self.why
        if self.decoding and rows <= max(self.decoding_rows, self.in_place_rows):
            spec, reason = self.decoding, "few rows, so the packed weight is decoded in registers"
        height, panels = next((shape for shape in spec.shapes if rows <= shape[0]), spec.shapes[-1])
        self.plan.describe(self._strip(spec), f"{reason}; {why}", (height, panels * spec.b.columns))

    def prepare(self, x: Operand, scale: Operand | None = None, zero: Operand | None = None) -> Operand:
        """Rows of `length` elements in the form that the closure reads, with the leading axes of `x`.

        A static input gives `scale`, and `zero` if the pack has sums, in the shape of those axes.
        """
        plan, packed, a = self.plan, self.geometry, self.input
        if a.kind == "dynamic" and x.dtype not in ("float32", "bfloat16", "float16"):
            x = elementwise.converted(plan, x, "float32")
        values = rounded(x.dtype, a.precision)
        rounding = Chain((Step(f"round_to_{values}"),)) if values not in (x.dtype, self.spec.a) else Chain()
        if rounding.steps and a.kind == "dynamic":
            x, rounding = elementwise.converted(plan, x, "float32", rounding), Chain()
        if self.weight.order:
            x = self._reordered(elementwise.contiguous(plan, x), self.weight.order)
        if self.spec.integer or a.kind == "dynamic":
            x = self._coded(elementwise.contiguous(plan, x), scale, zero)
            if self.spec.integer:
                return x
        x = elementwise.converted(plan, x, self.spec.a, rounding)
        # Rows a multiple of 4 KiB apart share the same sets of L1, which costs a wide product more than a copy does.
        crowded = x.ndim > 1 and x.shape[-2] >= self.height and x.strides[-2] and x.strides[-2] % 4096 == 0
        padding = (
            packed.depth
            - x.shape[-1]
            + (simd.CACHE_LINE // x.itemsize if crowded and packed.columns >= limits.COLUMNS_FOR_SPREADING else 0)
        )
        return elementwise.copied(plan, x, padding) if padding else x

    def _by_rows(self, kernel: simd.Kernel, x: Operand, **arguments: object) -> None:
        rows, depth = math.prod(x.shape[:-1]), self.geometry.depth
        height = ceil_div(_ROW_TASK_ELEMENTS, max(depth, 1))
        task = Bound(kernel, x=x.rows(), rows=rows, height=height, depth=depth, **arguments)
        self.plan.phase(task, ceil_div(rows, height), self.plan.threads_for(rows * depth / 4))

    def _reordered(self, x: Operand, order: Operand) -> Operand:
        out = self.plan.temporary((*x.shape[:-1], self.geometry.depth), x.dtype)
        self._by_rows(inputs.reorder_rows(self.plan.target, f"int{8 * x.itemsize}"), x, order=order, out=out)
        return out

    def _coded(self, x: Operand, scale: Operand | None, zero: Operand | None) -> Operand:
        packed, integer = self.geometry, self.spec.integer
        group = max(self.weight.quantized.layout.block[-1], 1) if self.weight.quantized else packed.group
        spec = inputs.InputSpec(
            x.dtype,
            self.spec.a if integer else "float32",
            self.spec.fields,
            packed.layout.zero,
            scale.dtype if scale else "",
            zero.dtype if zero else "",
        )
        if integer:  # a cache line more keeps rows of a power of two off the same sets of L1
            out = self.plan.temporary((*x.shape[:-1], round_up(self._row_bytes(packed.depth), 64) | 64), "uint8")
        else:
            out = self.plan.temporary((*x.shape[:-1], packed.depth), "float32")
        self._by_rows(
            inputs.code_rows(self.plan.target, spec),
            x,
            scales=scale and scale.rows(None),
            zeros=zero and zero.rows(None),
            out=out,
            out_stride=out.shape[-1] * out.itemsize,
            length=x.shape[-1],
            group=packed.segment if self.input.kind != "dynamic" else group,
            run=self.run if integer else group,
        )
        return out
