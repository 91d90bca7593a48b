"""NumPy's functions and an array's methods, for traced arrays. Each module registers its own."""

from . import creation, elementwise, indexing, joining, products, reductions, scans, shapes, ufuncs  # noqa: F401
