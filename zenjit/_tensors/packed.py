"""`PackedWeight`: a weight in the layouts that kernels read, and `prepack`, which makes one."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .. import _checks, _pickles
from ..dispatch.machine import settings
from ..dispatch.planners.conv.methods import Method
from ..dispatch.planners.gemm.methods import packed_type, settled
from ..dispatch.planners.gemm.packs import Geometry
from ..kernels.formats import KINDS, PAIRED_INT16
from ..kernels.quant.codes import LIMITS, ODD_WIDTHS, SMALL_INTEGERS
from ..kernels.simd import FLOATS, INTEGERS
from . import hooks
from .arrays import abstract_among, as_array
from .filters import FILTERS
from .narrow import gguf_parts, narrowed, widened
from .packs import LEAST_GROUP, Pack, derived, pack_key
from .quantized import QuantizedArray

OPS = ("linear", "matmul", *FILTERS)
PACKABLE = frozenset((*FLOATS, *LIMITS, *SMALL_INTEGERS))
# A pack pads each group of a group index to the largest, in whole lanes. Past this factor, the weight is left as it is.
_MOST_PADDING, _NIBBLES_TO_A_LANE = 4, 8
MAX_AXES = 56  # NumPy allows 64, and the views of a pack add some


@dataclass(frozen=True, eq=False)
class PackedLayout:
    """The description of a packed weight. Equal ones share an object."""

    shape: tuple[int, ...]  # as the caller sees it
    dtype: str
    quantized: bool
    geometry: Geometry


_shared = lru_cache(maxsize=4096)(PackedLayout)


class PackedWeight:
    """What `prepack` returns. It works under any ISA and precision.

    `shape`, `ndim` and `dtype` are the weight's. `nbytes` counts every layout that it holds.
    """

    __slots__ = (
        "__weakref__",
        "_by_column",
        "_cache_key",
        "_code",
        "_dtype",
        "_forms",
        "_groups",
        "_holds_integers",
        "_numba_type_",
        "_op",
        "_quantization",
        "_ready",
        "_shape",
        "_whole",
    )

    def __init__(self, weight: np.ndarray | QuantizedArray, op: str, groups: int = 1) -> None:
        self._op, self._groups, self._shape, self._dtype = op, groups, weight.shape, weight.dtype
        self._forms: dict[Hashable, Any] = {}
        self._ready: dict[Hashable, Any] = {}  # by options and input, so that a repeated call is one look-up
        self._cache_key: Hashable = None  # its place in the weight cache
        self._numba_type_: Any  # set when it is first passed to an @njit function
        self._quantization = None
        self._holds_integers = isinstance(weight, np.ndarray) and weight.dtype.name in SMALL_INTEGERS
        self._by_column = False  # see `stencils.is_by_column`
        self._whole: Any  # the form that `unpack` reads
        self._code = weight.dtype.name  # what chooses its format
        if isinstance(weight, QuantizedArray):
            weight = weight if op not in FILTERS and _packs_narrow(self._oriented(weight)) else widened(weight)
            self._code, types = _description(weight)
            self._quantization = self._oriented(weight).block_size, types, weight.group_index
        if op in FILTERS:
            self._whole = FILTERS[op](weight, groups)
            self._forms["whole"], self._by_column = self._whole, self._whole.by_column
        elif isinstance(weight, QuantizedArray) and not _suits_panels(self._oriented(weight)):
            self._whole = self._forms["whole"] = copy.copy(weight)
        else:
            how = settings.current().isa, self._code
            self._whole = self._forms[pack_key(*how)] = Pack(self._oriented(weight), *how)

    def _describe_as(self, other: PackedWeight) -> None:
        """For a stand-in, which holds no forms."""
        self._op, self._groups, self._shape, self._dtype = other._op, other._groups, other._shape, other._dtype
        self._quantization, self._holds_integers, self._code = other._quantization, other._holds_integers, other._code
        self._forms, self._ready, self._cache_key, self._by_column = {}, {}, None, other._by_column

    def _oriented(self, weight: Any) -> Any:
        """[..., N, K] from the caller's axes, or back."""
        return weight.mT if self._op == "matmul" and weight.ndim > 1 else weight

    def _described(self, pack: Pack) -> tuple[PackedLayout, tuple[Any, ...]]:
        layout = _shared(self._shape, self._dtype.name, self._quantization is not None, pack.geometry)
        return layout, (pack.data, pack.order)

    def _for_product(self, precision: str, unsigned_input: bool = False, zero_point: bool = False) -> tuple[Any, Any]:
        """Its description and arrays for `linear` or `matmul`, under the options in force."""
        if isinstance(self._whole, QuantizedArray):
            return self._for_lookup()
        columns, depth = self._whole.geometry.columns, self._whole.geometry.length
        precision = settled(settings.current().isa, precision, self._dtype.name, columns, depth)
        dtype = packed_type(self._code, precision)
        if dtype == precision == "int16" and self._quantization is not None and self._whole.geometry.segment % 16 == 0:
            dtype = PAIRED_INT16  # other groups would cut its runs too short
        sums = zero_point and self._whole.order is None and dtype in ("int8", "uint8")
        how = settings.current().isa, dtype, unsigned_input, sums
        return self._described(derived(self._forms, pack_key(*how), lambda: Pack(self._oriented(self.unpack()), *how)))

    def _for_convolution(self, method: Method) -> tuple[PackedLayout, tuple[Any, ...]]:
        return self._described(self._whole.pack_for(method, self._forms))

    def _bytes_read(self, precision: str | None) -> int:
        """By one call. `nbytes` also counts the packs that other calls derived."""
        if precision and self._dtype == np.float32 and self._op not in FILTERS:
            return self._for_product(precision)[0].geometry.nbytes
        return self._whole.nbytes

    def _for_lookup(self) -> tuple[Any, Any]:
        whole = self._whole
        return (whole._layout, whole._arrays) if isinstance(whole, QuantizedArray) else self._described(whole)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that was packed."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements, or of its codes."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The memory held, with the forms derived so far for other ISAs and precisions."""
        return sum(form.nbytes for form in list(self._forms.values()))

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes  # Dask goes by it when it decides what to move

    def unpack(self) -> Any:
        """A new array, or `QuantizedArray`, equal to the weight that was packed."""
        if self._op in FILTERS:
            return self._whole.unpack()
        if isinstance(self._whole, QuantizedArray):
            return copy.copy(self._whole)
        shape = self._oriented(np.broadcast_to(0, self._shape)).shape
        if self._code in KINDS:
            return self._oriented(QuantizedArray._wrap(*gguf_parts(self._code, shape, self._whole.blocks())))
        codes = self._whole.codes().reshape(shape)
        if self._quantization is None:
            return np.ascontiguousarray(self._oriented(codes))
        block, types, group_index = self._quantization
        firsts = tuple(slice(None, None, size) for size in block[:-1])
        grid = [-(-n // size) for n, size in zip(shape, block, strict=True)]
        found: Any = (
            [p if p is None else p.reshape(*shape[:-1], -1)[firsts] for p in self._whole.parameters()]
            if codes.size
            else [np.ones(grid)] * 3
        )
        scale, zero_point, offset = (None if t is None else p.astype(t) for p, t in zip(found, types, strict=True))
        q = QuantizedArray(codes, scale, zero_point, block, offset=offset, group_index=group_index)
        return self._oriented(narrowed(q, self._code) if self._code in ODD_WIDTHS else q)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(f"a PackedWeight serves only as the weight of {self._op}; call unpack() for its values")

    def __matmul__(self, other: Any) -> Any:
        return hooks.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return hooks.matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (None,), **keywords: Any) -> Any:
        if ufunc is np.matmul and method == "__call__":
            return hooks.matmul(*inputs, out=out[0], **keywords)
        return hooks.products[ufunc](*inputs, out, **keywords) if ufunc is np.vecdot else self.__array__()

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in hooks.products:
            return hooks.products[function](*arguments, **keywords)
        return np.empty(0).__array_function__(function, (np.ndarray,), arguments, keywords)  # as for any other object

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.restore, ("PackedWeight", self.unpack(), self._op, self._groups)

    def _repr_html_(self) -> str:
        return hooks.html(self)

    def __repr__(self) -> str:
        kind = f"{'quantized ' if self._quantization else ''}{self._code}"
        return f"PackedWeight(op={self._op!r}, shape={self._shape}, dtype={kind}, nbytes={self.nbytes})"


_pickles.restorers["PackedWeight"] = PackedWeight


def _packs_narrow(q: QuantizedArray) -> bool:
    """Whether an [..., N, K] weight is packed from its codes as they are stored."""
    return q._layout.code not in KINDS or (q._layout.axis == q.ndim - 1 and q.size > 0 and q.ndim <= MAX_AXES)


def _description(q: QuantizedArray) -> tuple[str, list[Any]]:
    """The code type that it is packed as, and the types of its scale, zero point and offset."""
    code = q._layout.code
    if code not in KINDS:
        return code, [None if p is None else p.dtype for p in q._arrays[1:4]]
    kind = KINDS[code]
    return kind.dtype if kind.is_plain else code, [kind.scale_type, None, kind.offset_type or None]


def _suits_panels(q: QuantizedArray) -> bool:
    if q.ndim > MAX_AXES:
        return False
    if q.group_index is not None:
        largest = max(np.bincount(q.group_index, minlength=1).max(), _NIBBLES_TO_A_LANE)
        return q._layout.axis == q.ndim - 1 and q.scale.shape[-1] * largest <= _MOST_PADDING * max(q.shape[-1], largest)
    return q.block_size[-1] >= min(LEAST_GROUP, q.shape[-1])


def prepack(weight: Any, op: str = "linear", *, groups: int = 1) -> PackedWeight:
    """Pack a plain or quantized `weight` once, for many calls, as a `PackedWeight` that does not refer to it.

    - `op`: the layout. "linear" is [..., N, K], also for `gated_mlp`, `fused_moe` and `embedding`. "matmul" is
      [..., K, N], also for `group_matmul` and `matmul_chain`. "conv2d", "conv1d" and "conv_transpose2d" are those
      operators' filters.
    - `groups`: for a filter, the `groups` of the calls that will use it.
    """
    _checks.one_of(op, "op", OPS)
    if _checks.integer(groups, "groups", 1) != 1 and op not in FILTERS:
        raise ValueError(
            f"groups is {groups}, but only op='conv2d' has groups, with the other convolutions; got op={op!r}"
        )
    if isinstance(weight, PackedWeight):
        if (weight._op, weight._groups) != (op, groups):
            raise ValueError(
                f"weight is packed for op={weight._op!r}, groups={weight._groups}; unpack() it to pack it for {op!r}"
            )
        return weight
    if traced := abstract_among(weight._arrays if isinstance(weight, QuantizedArray) else [weight]):
        traced[0]._refuse(
            "prepack of an array that is not a constant", "Pack it outside and pass that in, or use it as it is."
        )
    if not isinstance(weight, QuantizedArray):
        weight = as_array(weight, "weight")
        if weight.ndim > MAX_AXES:
            raise ValueError(f"weight has {weight.ndim} axes; a pack may have at most {MAX_AXES}")
        if weight.dtype.name in INTEGERS and weight.dtype.name not in PACKABLE:
            weight = weight.astype(np.float64)
        if weight.dtype.name not in PACKABLE:
            raise TypeError(
                f"weight has dtype {weight.dtype}; it must be a float type, or an integer type of up to 16 bits"
            )
    if weight.ndim < 2 and op not in FILTERS:
        wanted = "[..., N, K]" if op == "linear" else "[..., K, N]"
        raise ValueError(f"weight has shape {weight.shape}; for op={op!r} it must be {wanted}")
    return PackedWeight(weight, op, int(groups))
