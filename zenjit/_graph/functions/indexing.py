"""Reading and writing by index."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..formulas import assign
from ..traced import Traced, implements
from .shapes import viewed


def _basic(x: Traced, index: Any) -> Traced:
    index = index if isinstance(index, tuple) else (index,)
    return viewed(x, lambda phantom: phantom[index if any(part is ... for part in index) else (*index, ...)])


@implements("getitem")
def getitem(x: Traced, index: Any) -> Traced:
    return _basic(x, index)


@implements("setitem")
def setitem(x: Traced, index: Any, value: Any) -> None:
    assign(_basic(x, index), value if isinstance(value, Traced) else np.asarray(value, x.dtype))
