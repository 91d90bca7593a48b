"""Binding a product's kernels for the method that was chosen, with blocks that fit this machine's caches."""

from __future__ import annotations

from ....kernels import simd
from ....kernels.gemm import blocking, in_place, packing, streaming, tile
from ....kernels.gemm.in_place import InPlace
from ....kernels.gemm.microkernels import Microkernel, Shape
from ....kernels.gemm.prefetching import Prefetcher
from ....kernels.gemm.signatures import MAX_ROWS, PRODUCT_SCRATCH, SPARE
from ....kernels.lang import Bound
from ....kernels.simd import ceil_div, round_up
from ...machine import system
from ...program.plans import Plan
from . import methods, packs
from .methods import Input
from .packs import Weight

_SUMS_ROW_BYTES = 1024  # of a block, so that `MAX_ROWS` of them leave scratch room for its panels
_EPILOGUE_DEPTH = 16  # elements of K that cost as much as an output's epilogue


class Product:
    """The `Product` closures (see `kernels/gemm/signatures.py`) for a weight. `inputs.prepare` makes their rows."""

    def __init__(self, plan: Plan, a: Input, weight: Weight, sums: str, rows: int = 0) -> None:
        """`rows` is about how many use each matrix."""
        a = methods.for_call(plan.target, a, weight, rows, plan.settings.batch_invariant)
        stored = weight.packed.format.code if weight.packed else weight.data.dtype
        wide = a.kind == "exact" and "16" in a.dtype + stored  # float64 holds a block's sums exactly; int32 would not
        if not weight.packed and a.kind == "exact" and not wide:
            weight = packs.packed_for_call(plan, weight.data, weight.data.dtype, a.dtype == "uint8")
        if not weight.packed and not weight.quantized:
            weight = Weight(packs.readable(plan, weight.data))
        real = "float64" if wide or sums == "float64" else "float32"
        method = methods.choose(methods.Problem(plan.target, a, weight, sums, real, plan.settings.batch_invariant))
        self.plan, self.input, self.weight, self.sums, self.method = plan, a, weight, sums, method
        self.geometry, self.main = method.geometry, method.main
        self.fetch = self._fetch()
        self.height, self.block_width = self.main.height, self._nc(self.main)
        self.closure = self._blocked(self.main)
        # A closure that sums in another order, for matrices of up to this many rows in all.
        self.apart: Bound | None = None
        self.apart_rows = 0
        if method.direct and method.same_bits:
            self.closure = blocking.either.bind(limit=method.few, few=self._direct(), many=self.closure)
        elif method.direct:
            self.apart, self.apart_rows = self._direct(), method.few

    def closure_for(self, rows: int, usual: int = 0) -> Bound:
        """The best closure for a matrix that has up to this many rows in all, and seldom more than `usual`."""
        direct, few = self.method.direct, rows <= self.method.few
        m = direct if isinstance(direct, Microkernel) and (few or self.method.same_bits) else self.main
        shape = m.shape_for(usual or rows)
        if self.weight.packed and not self._fetched_bytes(m) and shape.panels > 1:
            return self._streamed(m, shape)
        return self._direct() if direct and few else self.closure

    def _fetch(self) -> Bound | None:
        weight, geometry = self.weight, self.geometry
        if weight.quantized:
            return packs.dequantizer(self.plan, weight, geometry)
        if not weight.packed:
            values = methods.rounded(weight.data.dtype, self.input.precision)
            return packs.packer(weight.data, geometry.format, geometry.segment, rounded=values)
        if self.main.b == geometry.format:
            return None
        return packing.unpack.bind(packed=packs.packed(geometry), source=geometry.format, wide=self.main.b)

    def _direct(self) -> Bound:
        direct, matrices = self.method.direct, self.weight.data
        if isinstance(direct, Microkernel):
            return self._blocked(direct)
        if matrices.is_contiguous(-1):
            return in_place.dots.bind(depth=matrices.shape[-1], spacing=matrices.step(-3), types=direct)
        return in_place.sweeps.bind(depth=matrices.shape[-1], spacing=matrices.step(-1), types=direct)

    @property
    def kc(self) -> int:
        """Whole segments."""
        geometry, typical = self.geometry, packs.tiling_for(self.plan.target, self.main.b).kc
        unit = geometry.segment if geometry.format.header_bytes or self.main.integer else 16
        return packs.even_part(geometry.depth, typical * self.main.depth_factor, unit)

    @property
    def _block_taps(self) -> int:
        return max(1, min(self.geometry.taps, packs.tiling_for(self.plan.target, self.main.b).kc // self.kc))

    def row_bytes(self, depth: int) -> int:
        """Of a prepared row of A, up to this depth."""
        codes, segment, run = depth * simd.itemsize(self.main.a), self.geometry.stretch, self.method.run
        if not self.main.fields:
            return codes
        runs = depth // segment * ceil_div(segment, run) + ceil_div(depth % segment, run)
        return codes + 4 * len(self.main.fields) * runs

    def _fetched_bytes(self, m: Microkernel) -> int:
        """Of one tap of a panel in scratch; 0 if the microkernel reads the pack itself."""
        fetches = self.fetch and m is self.main
        return m.b.bytes_for(min(self.kc, self.geometry.depth), self.geometry.segment_of(m.b)) if fetches else 0

    def _nc(self, m: Microkernel) -> int:
        tuning, nr, widest = self.plan.tuning, m.b.columns, m.shapes[0].panels  # the sums need room for that tile
        room = int(min(system.cache_bytes()[2] * tuning.l2_share, PRODUCT_SCRATCH // 4))
        panel_bytes = self._block_taps * (self._fetched_bytes(m) or self.geometry.bytes_for(self.kc))
        panels = min(room // panel_bytes, min(tuning.nc, _SUMS_ROW_BYTES // simd.itemsize(self.sums)) // nr)
        return nr * max(panels // widest, 1) * widest

    def _strip(self, m: Microkernel) -> Bound:
        return tile.strip.bind(segment=self.geometry.segment_of(m.b), run=self.method.run or self.geometry.stretch, m=m)

    def _blocked(self, m: Microkernel) -> Bound:
        geometry, tuning, nr, kc, nc = self.geometry, self.plan.tuning, m.b.columns, self.kc, self._nc(m)
        itemsize, fetched, widest = simd.itemsize(self.sums), self._fetched_bytes(m), m.shapes[0].panels
        used = (MAX_ROWS + m.height) * nc * itemsize + fetched * self._block_taps * nc // nr
        assert used <= PRODUCT_SCRATCH - SPARE if fetched else used <= PRODUCT_SCRATCH
        stored = (geometry.panel_bytes, geometry.tap_bytes, geometry.bytes_for(kc)) if self.weight.packed else (0, 0, 0)
        fetch = self.fetch if m is self.main else None
        short = widest * geometry.panel_bytes <= tuning.short_group
        piece_panels = round_up(ceil_div(tuning.piece_width, nr), m.shapes[-1].panels)
        sharers = tuning.sharers if geometry.taps == 1 and tile.prefetches_rows(m) else MAX_ROWS
        lone_distance = widest * geometry.panel_bytes if short else tuning.stream_ahead
        return blocking.blocked.bind(
            multiply=self._strip(m),
            weight=blocking.Source(fetch, nr, *stored, fetched, fetched * self._block_taps),
            depth=blocking.Depth(geometry.taps, geometry.depth, self._block_taps, kc, self.row_bytes(kc)),
            size=blocking.Blocking(m.height, nc, nc if short else widest * nr, piece_panels, itemsize),
            prefetcher=Prefetcher(m.height, nr, m.turn_depth, m.unroll * m.a_bytes, sharers, lone_distance),
        )

    def _streamed(self, m: Microkernel, shape: Shape) -> Bound:
        geometry, nr, kc = self.geometry, m.b.columns, self.kc
        pace = ceil_div(geometry.tap_bytes * m.turn_depth, max(geometry.depth, 1))
        sizes = m.shapes[0].panels * nr, simd.itemsize(self.sums), self.plan.tuning.streamed_ahead, pace
        return streaming.streamed.bind(
            multiply=self._strip(m),
            weight=blocking.Source(None, nr, geometry.panel_bytes, geometry.tap_bytes, geometry.bytes_for(kc), 0, 0),
            depth=blocking.Depth(geometry.taps, geometry.depth, self._block_taps, kc, self.row_bytes(kc)),
            streams=streaming.Streams(shape.panels, shape.rows, *sizes),
        )

    def column_unit(self, rows: int) -> int:
        """Tasks cut the columns at multiples of this."""
        whole_tiles = self.apart_rows < rows <= self.height
        return self.main.b.columns * (self.main.shape_for(rows).panels if whole_tiles else 1)

    def nanoseconds(self, rows: int, columns: int) -> float:
        """Roughly, on one core."""
        geometry, tuning = self.geometry, self.plan.tuning
        elements = round_up(columns, self.main.b.columns) * (geometry.taps * geometry.depth + _EPILOGUE_DEPTH)
        reading = geometry.format.bits / 8 / tuning.bytes_per_nanosecond
        computing = self.main.fmas(self.plan.target, rows, geometry.format) / tuning.fmas_per_nanosecond
        return elements * max(reading, computing) if rows else 0

    def describe(self, rows: int, why: str) -> None:
        """Tell `explain` about the kernel that calls of this many rows use."""
        m, reason = self.main, self.method.why
        if isinstance(self.method.direct, InPlace) and rows <= self.method.few:
            self.plan.describe(self._direct(), f"few rows, so the weight is read in place; {why}", (rows, m.b.columns))
            return
        if isinstance(self.method.direct, Microkernel) and rows <= self.method.few:
            m, reason = self.method.direct, "few rows, so the packed weight is decoded in registers"
        shape = m.shape_for(rows)
        self.plan.describe(self._strip(m), f"{reason}; {why}", (shape.rows, shape.panels * m.b.columns))
