"""The one table of element types, by NumPy's names. Floats narrower than float32 are held as their bits."""

from typing import NamedTuple

from llvmlite import ir


class Minifloat(NamedTuple):
    """All that a conversion needs to know of a narrow float."""

    exponent: int  # bits
    mantissa: int  # bits
    overflow: int  # the code that a magnitude past the largest takes
    nan: int | None
    has_infinity: bool

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent - 1) - 1


class Element(NamedTuple):
    bits: int  # a plain array still gives each element a whole byte, as ml_dtypes does
    code: bool = False  # whether quantized arrays may hold it
    form: Minifloat | None = None


ELEMENTS = {
    "bool": Element(1),
    "float32": Element(32),
    "bfloat16": Element(16),
    "float16": Element(16, form=Minifloat(5, 10, 0x7C00, 0x7E00, True)),
    "float64": Element(64),
    "int8": Element(8, code=True),
    "uint8": Element(8, code=True),
    "int16": Element(16, code=True),
    "uint16": Element(16),
    "int32": Element(32),
    "uint32": Element(32),
    "int64": Element(64),
    "uint64": Element(64),
    "int4": Element(4, code=True),
    "uint4": Element(4, code=True),
    "float8_e4m3fn": Element(8, code=True, form=Minifloat(4, 3, 0x7F, 0x7F, False)),
    "float8_e5m2": Element(8, code=True, form=Minifloat(5, 2, 0x7C, 0x7E, True)),
    "float4_e2m1fn": Element(4, code=True, form=Minifloat(2, 1, 0x7, None, False)),
}

FLOATS = tuple(name for name, element in ELEMENTS.items() if "float" in name and element.bits > 8)
FLOAT8 = tuple(name for name, element in ELEMENTS.items() if "float" in name and element.bits == 8)
INTEGERS = tuple(name for name, element in ELEMENTS.items() if "int" in name and element.bits >= 8)
MINIFLOATS = {name: element.form for name, element in ELEMENTS.items() if element.form}


def itemsize(dtype: str) -> int:
    return (ELEMENTS[dtype].bits + 7) // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def integer_like(dtype: str, *, signed: bool = True) -> str:
    """The integer type of the same width."""
    return f"{'' if signed else 'u'}int{8 * itemsize(dtype)}"


def llvm_type(dtype: str, lanes: int = 0) -> ir.Type:
    """The type of a vector, or with no lanes of a scalar."""
    bits = 1 if dtype == "bool" else 8 * itemsize(dtype)
    element = {"float32": ir.FloatType(), "float64": ir.DoubleType()}.get(dtype) or ir.IntType(bits)
    return ir.VectorType(element, lanes) if lanes else element


def half_type(lanes: int) -> ir.Type:
    """float16 as LLVM's own type, for CPUs that have instructions for it."""
    return ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()
