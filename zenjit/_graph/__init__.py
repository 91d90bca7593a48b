"""One graph of zenjit's own operators: the tracer that builds it, the passes that fuse it, and `jit`."""

from . import functions  # noqa: F401 - they register themselves
from .jitted import Jitted, jit

__all__ = ["Jitted", "jit"]
