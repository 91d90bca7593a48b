"""Running hls4ml's fixed-point models on zenjit's exact integer kernels, with the bits of their own `predict`."""

from ._pipeline import convert

__all__ = ["convert"]
__dir__ = __all__.copy  # leaves out what is only imported
