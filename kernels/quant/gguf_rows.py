"""Reading rows of GGUF's blocks: as values, or as plain arrays of codes and parameters."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Addresses, Rows
from ..formats.gguf import KINDS, STEP
from ..grids import Batches
from ..lang import Bytes, Task, kernel
from ..simd import Pointer
from .codes import store_codes
from .quantization import decode
from .signatures import DecodeRow


def _put_values(name: str, row: Pointer, index: int, out: Pointer) -> None:
    kind, compute = KINDS[name], "float64" if out.dtype == "float64" else "float32"
    block, out = row + index * kind.nbytes, out + index * kind.size
    parameters = [p.to(compute) for p in kind.parameters(block)]
    for k in range(0, kind.size, STEP):
        scale, *offset = (p[k // kind.group] for p in parameters)
        simd.store(out + k, decode(kind.elements(block, k).to(compute), scale, None, *offset))


@kernel(DecodeRow)
def block_values(row: int, out: Bytes, /, rows: Addresses, blocks: int, *, kind: str, floats: str) -> None:
    source = rows[row]
    for index in range(blocks):
        _put_values(kind, source, index, out.view(floats))


def _put_parts(name: str, row: Pointer, index: int, codes: Pointer, scale: Pointer, offset: Any) -> None:
    kind = KINDS[name]
    block = row + index * kind.nbytes
    for place, values in zip((scale, offset), kind.parameters(block), strict=False):
        simd.store(place + index * kind.groups, values)
    for k in range(0, kind.size, STEP):
        store_codes(codes, kind.dtype, index * kind.size + k, kind.elements(block, k))


@kernel(Task)
def block_parts(
    index: int,
    scratch: Bytes,
    /,
    rows: Batches,
    source: Addresses,
    blocks: int,
    codes: Rows,
    scale: Rows,
    offset: Rows | None,
    *,
    kind: str,
) -> None:
    for row in rows[index]:
        stored, own_codes, own_scale = source[row], codes[row], scale[row]
        own_offset = None if offset is None else offset[row]
        for block in range(blocks):
            _put_parts(kind, stored, block, own_codes, own_scale, own_offset)
