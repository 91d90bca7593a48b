"""`QuantizedArray`: codes, and the parameters that give them their values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import _pickles
from ..dispatch.planners.quantization import Layout
from ..kernels.formats import KINDS
from ..kernels.quant.codes import FOUR_BIT, LIMITS, NARROW_CODES, ODD_WIDTHS
from . import granularity, hooks
from .arrays import Abstract, as_array, freeze
from .narrow import widened
from .nibbles import pack_nibbles
from .rearranging import joined, take
from .stored import Stored

_CODE_NAMES = {np.dtype(name): name for name in LIMITS}  # `dtype.name` takes microseconds
_PARAMETERS = ("scale", "zero_point", "offset")


def _frozen(array: Any) -> Any:
    """A view that cannot be made writable, since the memory's owner is not."""
    if array is None:
        return None
    if isinstance(array, Abstract):
        return np.broadcast_to(array, array.shape)  # type: ignore[attr-defined, call-overload]
    freeze(array)
    return array.view()


class QuantizedArray(Stored):
    """An immutable array whose values are `(codes - zero_point) * scale + offset`. Each parameter is an attribute too.

    - `codes`: int8, uint8, int16, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
    - `scale`, `zero_point`, `offset`: one for each block. The last two may be None.
    - `block_size`: a block's shape, as in `quantize`. Without it, the block follows from how `scale` broadcasts.
    - `group_index`: the group of each index of the last axis, for groups that are not consecutive.

    It has `shape`, `ndim`, `size`, `T` and `mT`. `dtype` is the codes', and `nbytes` counts the parameters too. Codes
    of five or six bits and GGUF's blocks are stored as narrow as that, and decoded on each use of an attribute.
    """

    __slots__ = ()

    def __new__(
        cls,
        codes: Any,
        scale: Any,
        zero_point: Any = None,
        block_size: Any = None,
        *,
        offset: Any = None,
        group_index: Any = None,
    ) -> QuantizedArray:
        codes = as_array(codes, "codes")
        code = granularity.code_type(codes.dtype, "the dtype of codes")
        stored = pack_nibbles(codes) if code in FOUR_BIT else codes.copy()
        return cls._checked(code, codes.shape, stored, scale, zero_point, block_size, offset, group_index)

    @classmethod
    def _checked(
        cls,
        code: str,
        shape: tuple[int, ...],
        stored: np.ndarray,
        scale: Any,
        zero_point: Any = None,
        block_size: Any = None,
        offset: Any = None,
        group_index: Any = None,
    ) -> QuantizedArray:
        """Check and copy the parameters. `stored` is taken as it is: the codes, in pairs if they are four bits wide."""
        scale = granularity.floats(scale, "scale")
        if group_index is not None:
            block, grid = granularity.indexed_blocks(shape, scale.shape, block_size)
            group_index = granularity.group_indices(group_index, "group_index", shape[-1], grid[-1])
        else:
            size = granularity.implied_block_size(shape, scale.shape) if block_size is None else block_size
            block, grid = granularity.blocks(shape, None, size)
        scale = granularity.scales(scale, shape, grid)
        zero_point = granularity.zero_points(zero_point, code, scale.shape, fractions=True)
        layout = Layout(code, shape, block, len(shape) - 1)
        assert stored.shape == layout.stored_shape
        return cls._wrap(layout, (stored, scale, zero_point, granularity.offsets(offset, scale.shape), group_index))

    @classmethod
    def _trusted(
        cls,
        codes: np.ndarray,
        scale: np.ndarray,
        zero_point: np.ndarray | None = None,
        block_size: tuple[int, ...] | None = None,
        code_type: str | None = None,
    ) -> QuantizedArray:
        """Wrap arrays that nobody will change, with no check and no copy.

        `scale` is float32 and `zero_point` int32. Without `block_size` they hold one value, in any shape; with it (at
        full rank, all positive) they have the grid's shape. Give `code_type` for four-bit codes that come one to a
        byte, as from `_byte_codes`: those are packed.
        """
        shape, code = codes.shape, code_type or _CODE_NAMES[codes.dtype]
        if block_size is None:
            block_size = shape if codes.size else tuple(max(n, 1) for n in shape)
            if scale.ndim != len(shape):
                scale = scale.reshape((1,) * len(shape))
            if zero_point is not None and zero_point.ndim != len(shape):
                zero_point = zero_point.reshape(scale.shape)
        if code in FOUR_BIT:
            codes = pack_nibbles(codes)
        layout = tuple.__new__(Layout, (code, shape, block_size, len(shape) - 1))
        return cls._wrap(layout, (codes, scale, zero_point, None, None))

    def _byte_codes(self) -> np.ndarray:
        """The codes, one per element, not to be written: int4 as int8, uint4 as uint8, float4 as its bits in uint8."""
        code, stored = self._layout.code, self._arrays[0]
        if code in NARROW_CODES:
            return widened(self)._byte_codes()
        if code not in FOUR_BIT:
            return stored
        codes = self._nibbles()
        if code == "int4":
            codes <<= 4
            codes = codes.view(np.int8)
            codes >>= 4
        return codes

    @property
    def codes(self) -> np.ndarray:
        """One code per element, in the code type. Four-bit codes are unpacked on each use."""
        plain = widened(self)
        code = plain._layout.code
        return _frozen(plain._nibbles().view(code) if code in FOUR_BIT else plain._arrays[0])

    def _parameter(self, place: int) -> Any:
        return _frozen((widened(self) if self._layout.code in KINDS else self)._arrays[place])

    @property
    def scale(self) -> np.ndarray:
        return self._parameter(1)

    @property
    def zero_point(self) -> np.ndarray | None:
        return _frozen(self._arrays[2])

    @property
    def offset(self) -> np.ndarray | None:
        return self._parameter(3)

    @property
    def group_index(self) -> np.ndarray | None:
        """The group of each index of the last axis. In a transpose, it stays with the axis that was last."""
        return _frozen(self._arrays[4])

    @property
    def size(self) -> int:
        return math.prod(self._layout.shape)

    @property
    def dtype(self) -> np.dtype:
        """The code type."""
        return np.dtype(NARROW_CODES.get(self._layout.code, self._layout.code))

    @property
    def nbytes(self) -> int:
        """The memory that the codes and parameters take."""
        return sum(array.nbytes for array in self._arrays if array is not None)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def _transposed(self, axes: tuple[int, ...]) -> QuantizedArray:
        return self._view(_transpose, axes)

    @property
    def T(self) -> QuantizedArray:
        """A view with the axes reversed."""
        ndim = len(self._layout.shape)
        return self if ndim < 2 else self._transposed((1, 0) if ndim == 2 else tuple(reversed(range(ndim))))

    @property
    def mT(self) -> QuantizedArray:
        """A view with the last two axes swapped."""
        ndim = len(self._layout.shape)
        if ndim < 2:
            raise ValueError(f"mT needs at least 2 axes, but the array has shape {self.shape}")
        return self._transposed((*range(ndim - 2), ndim - 1, ndim - 2))

    def __iter__(self) -> Iterator[QuantizedArray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> QuantizedArray:
        """Index the first axis with an integer, a slice, or a list of integers or booleans."""
        return take(self, key)

    def _decoded(self) -> np.ndarray:
        return hooks.dequantize(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a QuantizedArray cannot become an ndarray without a copy")
        values = hooks.dequantize(self, "float64" if dtype is not None and dtype == np.float64 else None)
        return np.asarray(values, dtype)

    def __matmul__(self, other: Any) -> Any:
        return hooks.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return hooks.matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        out = keywords.get("out", ())
        if any(isinstance(array, QuantizedArray) for array in (*out, *(inputs[:1] if method == "at" else ()))):
            raise TypeError("a QuantizedArray is immutable, so it cannot take a result")
        if ufunc is np.matmul and method == "__call__" and keywords.keys() <= {"out", "dtype"}:
            return hooks.matmul(*inputs, dtype=keywords.get("dtype"), out=out[0] if out else None)
        if ufunc is np.vecdot and method == "__call__" and keywords.keys() <= {"out", "dtype", "axis"}:
            result = hooks.products[ufunc](*inputs, **keywords)
            if result is not NotImplemented:
                return result
        return getattr(ufunc, method)(*_dequantized(inputs), **_dequantized(keywords))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function(
                np.broadcast_to(0, self.shape), *arguments[1:], **{k: v for k, v in keywords.items() if k != "a"}
            )
        if function in (np.stack, np.concatenate):
            result = joined(function is np.stack, *arguments, **keywords)
            if result is not None:
                return result
        if keywords.get("out") is self or (function in _WRITERS and arguments and arguments[0] is self):
            raise TypeError("a QuantizedArray is immutable, so it cannot take a result")
        if function in hooks.products:
            result = hooks.products[function](*arguments, **keywords)
            if result is not NotImplemented:
                return result
        return function(*_dequantized(arguments), **_dequantized(keywords))

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.restore, ("QuantizedArray", tuple(self._layout), self._arrays)

    def __repr__(self) -> str:
        code, shape, block, _ = self._layout
        fields = [f"shape={shape}", f"dtype={self.dtype}"]
        if code in NARROW_CODES:
            fields.append(f"kind={code}" if code in KINDS else f"bits={ODD_WIDTHS[code]}")
        if code in KINDS or self._arrays[1].size != 1:
            fields.append(f"block_size={block}")
        for name, array in zip((*_PARAMETERS, "group_index"), self._arrays[1:], strict=True):
            if array is not None:
                fields.append(
                    f"{name}={array.ravel()[0]!s}" if array.size == 1 else f"{name}={array.dtype}{list(array.shape)}"
                )
        return f"QuantizedArray({', '.join(fields)})"

    def _repr_html_(self) -> str:
        return hooks.html(self)


def _transpose(q: QuantizedArray, axes: tuple[int, ...]) -> QuantizedArray:
    moved = (None if array is None else array.transpose(axes) for array in q._arrays[:-1])
    return q._wrap(q._layout.transpose(*axes), (*moved, q._arrays[-1]))


_WRITERS = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)


def _unpickled(layout: tuple[Any, ...], arrays: Sequence[Any]) -> QuantizedArray:
    # Under protocol 5 an array lies in a buffer that others may hold and write.
    owned = (a if a is None or not isinstance(a.base, memoryview | np.ndarray) else a.copy("K") for a in arrays)
    q = QuantizedArray._wrap(Layout(*layout), tuple(owned))
    freeze(*q._arrays)
    return q


_pickles.restorers["QuantizedArray"] = _unpickled


def _dequantized(item: Any) -> Any:
    """Arguments for NumPy, with values in place of each quantized array."""
    if isinstance(item, QuantizedArray):
        return item._decoded()
    if isinstance(item, dict):
        return {key: _dequantized(value) for key, value in item.items()}
    if isinstance(item, Sequence) and not isinstance(item, str | bytes | range):
        return (tuple if isinstance(item, tuple) else list)(map(_dequantized, item))
    return item
