"""What tensors need from the layers above them. `zenjit/__init__.py` fills these in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

cast: Callable[..., Any]
dequantize: Callable[..., Any]
matmul: Callable[..., Any]
products: dict[Any, Callable[..., Any]]  # NumPy's other products; each may give NotImplemented
html: Callable[[Any], str]
