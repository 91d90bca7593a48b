"""What NumPy's functions have in common: how they take operands, and how they hand back results."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._tensors.arrays import as_array
from ..formulas import assign, converted, type_name
from ..nodes import Graph
from ..traced import Traced, destination, lifted

NUMBERS = (int, float, complex)  # exactly these types are weak: they take an array's type
MISSING: Any = np._NoValue


def operand(value: Any) -> Any:
    """A traced array, a Python number, or a plain array."""
    return value if isinstance(value, Traced) or type(value) in NUMBERS else as_array(value, "an operand")


def typed(graph: Graph, value: Any, dtype: str) -> Traced:
    """An operand in this type. A Python integer must fit it."""
    if isinstance(value, Traced):
        return converted(value, dtype)
    if type(value) not in NUMBERS:
        return lifted(graph, np.asarray(value, dtype))
    key = repr(value), dtype
    if key not in graph.scalars:
        graph.scalars[key] = lifted(graph, np.asarray(value, dtype))
    return graph.scalars[key]


def miniature(value: Any) -> Any:
    """An array as a real one of at most one element, from which NumPy works out types, and raises its errors."""
    if not isinstance(value, Traced | np.ndarray):
        return value
    array = np.ones([min(size, 1) for size in value.shape], value.dtype)
    return array[()] if getattr(value, "_is_scalar", False) else array


def working_type(dtype: Any) -> str:
    """Several steps on narrow floats are taken in float32, and rounded once."""
    name = type_name(dtype)
    return "float32" if "float" in name and np.dtype(name).itemsize < 4 else name


def memory_axes(x: Traced, order: str | None) -> list[int]:
    """The axes from the outermost, for NumPy's `order` of "C", "F", "A" or "K"."""
    np.empty(0).copy(order)  # type: ignore[arg-type]
    view, letter = x._view, (order or "K").upper()
    axes = list(range(view.ndim))
    if letter == "C" or (letter != "F" and view.is_contiguous()):
        return axes
    if letter == "F" or view.transpose(*axes[::-1]).is_contiguous():
        return axes[::-1]
    return view.order if letter == "K" else axes


def check_cast(source: Any, target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {target!r} according to the rule {casting!r}")


def delivered(value: Traced, out: Any = None, casting: str = "unsafe") -> Traced:
    """A new result: written to `out`, or as a scalar if it has no axes."""
    if out is None:
        return value if value._view.shape else Traced(value._graph, value._view, True)
    if destination(out).shape != value.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {value.shape}")
    check_cast(value.dtype, out.dtype, casting)
    assign(out, value)
    return out
