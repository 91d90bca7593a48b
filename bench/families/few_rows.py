"""1 to 16 rows times a weight of each type that comes from memory. Shapes are M x K x N.

A share is of the lower of two limits: read bandwidth, and the peak of the type's step with all data in registers.
"""

from collections.abc import Iterator

from bench.case import Bar, Case
from bench.families.linear import linear
from bench.families.quantized import product

# The kind, which leads a class's name, with its input's type and its groups.
KINDS = [
    ("linear", "float32", ""),
    ("linear", "bfloat16", ""),
    ("w8a8", "float32", ""),
    ("w4a8", "float32", "g32"),
    ("w4only", "float32", "g32"),
]


def cases(full: bool) -> Iterator[Case]:
    for kind, dtype, variant in KINDS:
        bars = Bar(f"{kind}-rows", 1.0), Bar(f"{kind}-rows-limit", 0.9, "share")
        spread = (1, 3, 5, 6, 8, 16) if (kind, dtype) == ("linear", "float32") else (1, 3, 6, 16)
        for m in range(1, 17) if full else spread:
            yield Case(bars, dtype, (m, 4096, 4096), linear if kind == "linear" else product, variant, from_memory=True)
