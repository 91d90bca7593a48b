"""NumPy's functions and an array's methods, for traced arrays. Each module registers its own."""

from . import indexing, shapes, ufuncs  # noqa: F401
