"""Planning reads of an array of GGUF's blocks, whose last axis holds each row's bytes."""

from __future__ import annotations

import math

from ...kernels.formats.gguf import KINDS
from ...kernels.gemm.packing import take_columns
from ...kernels.lang import Bound
from ...kernels.quant import gguf_rows as kernels
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import contiguous
from .rowwise import each_row

_NANOSECONDS_PER_BYTE = 0.3


def decoder(plan: Plan, kind: str, blocks: Operand, dtype: str) -> Bound:
    """The `DecodeRow` to this float type."""
    count = blocks.shape[-1] // KINDS[kind].nbytes
    return kernels.block_values.bind(rows=contiguous(plan, blocks).rows(), blocks=count, kind=kind, floats=dtype)


def dequantize(plan: Plan, kind: str, blocks: Operand, out: Operand) -> Bound:
    """Add the phase that fills `out`, whose rows are contiguous. Returns its main kernel."""
    decode, threads = decoder(plan, kind, blocks, out.dtype), plan.threads_for(blocks.size * _NANOSECONDS_PER_BYTE)
    plan.phase(take_columns.bind(decode=decode, out=out.rows()), math.prod(out.shape[:-1]), threads)
    return decode


def take_apart(plan: Plan, kind: str, blocks: Operand, codes: Operand, scale: Operand, offset: Operand | None) -> None:
    if blocks.size:
        each_row(
            plan,
            kernels.block_parts,
            math.prod(blocks.shape[:-1]),
            blocks.shape[-1] * _NANOSECONDS_PER_BYTE,
            source=contiguous(plan, blocks).rows(),
            blocks=blocks.shape[-1] // KINDS[kind].nbytes,
            codes=codes.rows(),
            scale=scale.rows(),
            offset=offset and offset.rows(),
            kind=kind,
        )
