"""Functions that give views, or that only move elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formulas import copied
from ..traced import Traced, implements


def viewed(x: Traced, function: Callable[[np.ndarray], Any]) -> Any:
    """The view, or the views, that NumPy would make of such an array. `function` must copy nothing."""
    found = function(x._view.phantom())
    if isinstance(found, list | tuple):
        return type(found)(Traced(x._graph, x._view.like_phantom(part)) for part in found)
    return Traced(x._graph, x._view.like_phantom(found))


def _as_view(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *arguments, **keywords: viewed(x, lambda phantom: function(phantom, *arguments, **keywords))


for _function in (np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.broadcast_to, np.flip, np.split):
    implements(_function)(_as_view(_function))
for _name in ("transpose", "swapaxes"):
    implements(_name)(_as_view(getattr(np.ndarray, _name)))


@implements(np.reshape)
def reshape(x: Traced, shape: Any) -> Traced:
    shape = np.empty(x.shape, "V0").reshape(shape).shape
    return Traced(x._graph, x._view.reshape(shape) or copied(x)._view.view(shape))


@implements("reshape")
def _reshape_method(x: Traced, *shape: Any) -> Traced:
    return reshape(x, shape[0] if len(shape) == 1 else shape)
