"""The formats of packed weights, and the one that each type takes."""

from ..simd import Target
from .format import PARAMETERS, Format, Scaling
from .geometry import Geometry
from .nibbles import SHORT_RUN, Float4, Nibbles
from .words import Bfloat16Pairs, BytePairs, ByteQuads, WholeWordPairs, WordPairs

SCALED_INT16 = "scaled_int16"  # what floats are packed as for `precision="int16"`
PAIRED_INT16 = "paired_int16"  # and int16 codes


def format_for(target: Target, dtype: str, columns: int, unsigned_input: bool = False) -> tuple[Format, int]:
    """The format that keeps this type whole, and what integers are raised by to fit it."""
    if dtype in ("int4", "uint4"):
        raised = 8 if dtype == "int4" else 0
        return Nibbles("uint4", columns, raised), raised
    if dtype == SCALED_INT16:
        return WordPairs("int16", columns, scales="float32"), 0
    if dtype == PAIRED_INT16:
        return WholeWordPairs("int16", columns), 0
    if dtype == "float4_e2m1fn":
        return Float4(dtype, columns, Float4.ZERO, Float4.FACTOR), 0
    if dtype in ("int8", "uint8"):
        # The dot step multiplies unsigned by signed bytes, so the weight takes the sign that the input lacks.
        code = "uint8" if target.byte_dot and not unsigned_input else "int8"
        raised = 0 if code == dtype else 128 if code == "uint8" else -128
        return (ByteQuads if target.byte_dot else BytePairs)(code, columns, raised), raised
    return (Bfloat16Pairs if dtype == "bfloat16" else Format)(dtype, columns), 0
