"""Element types, by NumPy's names. Floats narrower than float32 are held as their bits."""

from llvmlite import ir

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float32", "bfloat16", "float16", "float64")

_BITS = {
    "bool": 1,
    "float64": 64,
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
}
_BITS |= dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 8)  # one to a byte, as ml_dtypes keeps them
_BITS |= dict.fromkeys(FLOAT8, 8) | {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}

ELEMENT_TYPES = frozenset(_BITS)


def itemsize(dtype: str) -> int:
    return (_BITS[dtype] + 7) // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def integer_like(dtype: str, *, signed: bool = True) -> str:
    """The integer type of the same width."""
    return f"{'' if signed else 'u'}int{8 * itemsize(dtype)}"


def llvm_type(dtype: str, lanes: int = 0) -> ir.Type:
    """The type of a vector, or with no lanes of a scalar."""
    element = {"float32": ir.FloatType(), "float64": ir.DoubleType()}.get(dtype) or ir.IntType(_BITS[dtype])
    return ir.VectorType(element, lanes) if lanes else element
