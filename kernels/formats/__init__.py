"""The formats of packed weights, and the one that each type takes."""

from dataclasses import replace

from ..simd import Target
from .format import PARAMETERS, Format, Scaling
from .geometry import Geometry
from .gguf import KINDS, Kind
from .nibbles import SHORT_RUN, Float4, Nibbles
from .planes import TABLE_ZERO, Planes
from .words import Bfloat16Pairs, ByteOctets, BytePairs, ByteQuads, WholeWordPairs, WordPairs

SCALED_INT16 = "scaled_int16"  # what floats are packed as for `precision="int16"`
PAIRED_INT16 = "paired_int16"  # and int16 codes


def _planes_for(kind: Kind, columns: int) -> Planes:
    zero, offsets = TABLE_ZERO if kind.table else kind.zero, kind.offset_type
    form = Planes("uint8", columns, zero, scales=kind.scale_type, offsets=offsets, width=kind.bits, table=kind.table)
    return replace(form, multipliers=kind.multiplier_type, parts=kind.groups)


def format_for(target: Target, dtype: str, columns: int, unsigned_input: bool = False) -> tuple[Format, int]:
    """The format that keeps this type whole, and what integers are raised by to fit it."""
    if dtype in ("int4", "uint4"):
        raised = 8 if dtype == "int4" else 0
        return Nibbles("uint4", columns, raised), raised
    if dtype in KINDS:
        return _planes_for(KINDS[dtype], columns), KINDS[dtype].zero
    if dtype in ("int5", "uint5", "int6", "uint6"):
        width = int(dtype[-1])
        raised = 2 ** (width - 1) if dtype.startswith("int") else 0
        return Planes("uint8", columns, raised, width=width), raised
    if dtype == SCALED_INT16:
        return WordPairs("int16", columns, scales="float32"), 0
    if dtype == PAIRED_INT16:
        return WholeWordPairs("int16", columns), 0
    if dtype == "float4_e2m1fn":
        return Float4(dtype, columns, Float4.ZERO, Float4.FACTOR), 0
    if dtype in ("int8", "uint8"):
        # The weight takes the sign that the dot step wants beside the input's.
        code = "uint8" if target.byte_dot and unsigned_input == target.alike_bytes else "int8"
        raised = 0 if code == dtype else 128 if code == "uint8" else -128
        return (ByteQuads if target.byte_dot else BytePairs)(code, columns, raised), raised
    return (Bfloat16Pairs if dtype == "bfloat16" else Format)(dtype, columns), 0
