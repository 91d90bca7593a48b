"""`QuantizedArray`, the checks of its blocks and parameters, and its indexing."""

from .array import QuantizedArray

__all__ = ["QuantizedArray"]
