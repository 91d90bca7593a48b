"""The storage of a `QuantizedArray`, which is all that indexing and joining need of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..dispatch.planners.quantization import Layout
from .arrays import Coded
from .nibbles import unpack_nibbles

_new = object.__new__


class Stored(Coded):
    # `_arrays` is the stored codes, scale, zero point, offset and group index.
    # `_packs` belongs to the matrix products. `_views` remembers transposes, so that their packs are reused.
    # Only an argument of a `jit` function, or a view of one, has an `_origin`: where its packs come from in each call.
    __slots__ = ("__weakref__", "_arrays", "_layout", "_origin", "_packs", "_views")
    _arrays: tuple[Any, ...]
    _layout: Layout
    _origin: Any
    _packs: dict[Any, Any]
    _views: dict[Any, Any] | None

    @classmethod
    def _wrap(cls, layout: Layout, arrays: tuple[Any, ...]) -> Self:
        """The array with this `_layout` and these `_arrays`, unchecked."""
        self = _new(cls)
        self._layout, self._arrays, self._packs, self._views = layout, arrays, {}, None
        return self

    def _view(self, make: Callable[[Any, Any], Self], key: Any) -> Self:
        """`make(self, key)`, remembered."""
        views = self._views = self._views or {}
        if key not in views:
            views[key] = make(self, key)
            if hasattr(self, "_origin"):
                views[key]._origin = self._origin.then(Stored._view, make, key)
        return views[key]

    def _nibbles(self) -> np.ndarray:
        (_, shape, _, axis), stored = self._layout, self._arrays[0]
        return unpack_nibbles(stored, shape[axis], axis) if shape else stored.copy()

    @property
    def block_size(self) -> tuple[int, ...]:
        return self._layout.block

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("a QuantizedArray with no axes has no length")
        return self._layout.shape[0]
