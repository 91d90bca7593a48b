"""How any tensor goes through `call`: as a hashable description among the static arguments, and its arrays.

    tensor                     description      arrays
    anything array-like        None             itself
    QuantizedArray             Layout           codes, scale, zero point, offset, group index
    packed or cached weight    PackedLayout     the pack's bytes, and the order of its K

`arguments` and `weight_arguments` take a tensor apart. In the plan, `read` puts it together again as a `Tensor`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from .. import _checks
from ..dispatch.machine import settings
from ..dispatch.planners.conv.methods import Method
from ..dispatch.planners.gemm.packs import Weight
from ..dispatch.planners.quantization import ARRAYS, Layout, Quantized
from ..dispatch.planners.tensors import Tensor
from ..kernels.quant.codes import NARROW_CODES
from .arrays import Abstract, abstract_among, view_of
from .cache import weight_cache
from .filters import FILTERS
from .narrow import widened
from .packed import MAX_AXES, PACKABLE, PackedLayout, PackedWeight
from .quantized import QuantizedArray

Description = Layout | PackedLayout | None
Arguments = tuple[Description, tuple[Any, ...]]

_PACKABLE = frozenset(map(np.dtype, PACKABLE))
_MAX_READY = 64  # kinds of call, for each weight
_current = settings.current


class RemoteWeight:
    """A weight that lies elsewhere, and so cannot be an argument. These operators hand it their whole call."""

    def _linear(self, x: Any, bias: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def _fused_moe(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError


def arguments(x: Any) -> tuple[Any, tuple[Any, ...]]:
    """Of a tensor that is not packed. Narrow codes become plain ones."""
    if not isinstance(x, QuantizedArray):
        return None, (x,)
    x = widened(x) if x._layout.code in NARROW_CODES else x
    return x._layout, x._arrays


def stored_arguments(x: Any) -> tuple[Any, tuple[Any, ...]]:
    """The same for a reader of narrow codes too, which may have no array of scales."""
    return (x._layout, x._arrays) if isinstance(x, QuantizedArray) else (None, (x,))


def weight_arguments(
    weight: Any, name: str, op: str, x: Any, precision: Any, const_weights: Any, packs_constants: bool = True
) -> Arguments:
    """Of the right side of a product with `x`: the pack that suits the options in force, if it has or may have one.

    Without `packs_constants`, a plain constant of a `jit` function is left to the passes.
    """
    if type(weight) is not PackedWeight or weight._op != op or const_weights is not False:
        packed = as_packed(weight, name, op, const_weights, 1, x, packs_constants)
        if packed is None:
            return arguments(weight)
        weight = packed
    kind = None  # or whether the input is unsigned, and whether it has a zero point
    if type(x) is QuantizedArray:
        kind = NARROW_CODES.get(code := x._layout.code, code) == "uint8", x._arrays[2] is not None
    elif weight._holds_integers:
        kind = view_of(x, "x").dtype == np.uint8, False
    now = _current()
    try:
        return weight._ready[now, precision, kind]
    except (KeyError, TypeError):
        pass
    found = weight._for_product(_checks.chosen_precision(now, precision), *(kind or ()))
    return _keep_ready(weight, (now, precision, kind), found)


def filter_arguments(packed: PackedWeight, method: Method, key: Hashable) -> Arguments:
    """Of a convolution's filter. `key` stands for the method and the options, and is quicker to look up."""
    return packed._ready.get(key) or _keep_ready(packed, key, packed._for_convolution(method))


def remembered_form(packed: PackedWeight, now: settings.Settings, method: str, *more: Any) -> Arguments:
    """What one of the pack's `_for_` methods gives under these options."""
    if found := packed._ready.get(key := (method, now, *more)):
        return found
    with settings.using(now):
        return _keep_ready(packed, key, getattr(packed, method)(*more))


def read(name: str, description: Description, operands: Iterator[Any]) -> Tensor:
    """The tensor with this description, whose arrays are the next of the plan's operands."""
    if isinstance(description, PackedLayout):
        pack = Weight(next(operands), description.geometry, next(operands))
        return Tensor(name, description.shape, description.dtype, description.quantized, pack=pack)
    if description:
        codes = Quantized(description, *islice(operands, ARRAYS))
        return Tensor(name, description.shape, description.code, quantized=True, codes=codes)
    plain = _checks.required(next(operands), name)
    if plain.dtype not in PACKABLE:
        plain = _checks.numbers(plain, name)
    return Tensor(name, plain.shape, plain.dtype, plain=plain)


def as_packed(
    weight: Any, name: str, op: str, const_weights: Any, groups: int = 1, x: Any = None, packs_constants: bool = True
) -> PackedWeight | None:
    """The weight's pack, if it is or has one, or may have one in the cache or as a constant beside a traced `x`."""
    if const_weights is not False and const_weights is not True:
        const_weights = _checks.flag(const_weights, "const_weights")
    if isinstance(weight, PackedWeight):
        if weight._op != op or weight._groups != groups:
            wanted = f"op={op!r}" + (f", groups={groups}" if op in FILTERS else "")
            have = f"op={weight._op!r}" + (f", groups={weight._groups}" if weight._op in FILTERS else "")
            raise ValueError(f"{name} was packed with {have}, but this call needs {wanted}")
        return weight
    if isinstance(weight, QuantizedArray):
        if (op, groups) not in weight._packs:
            if not weight.ndim:
                raise ValueError(f"{name} is a scalar; it must have at least one axis")
            if hasattr(weight, "_origin"):
                weight._packs[op, groups] = weight._origin.then(as_packed, name, op, False, groups).pack()
            elif abstract_among(weight._arrays):
                return None
            else:
                weight._packs.setdefault((op, groups), PackedWeight(weight, op, groups))
        return weight._packs[op, groups]
    x = x._arrays[0] if type(x) is QuantizedArray else x
    if isinstance(x, Abstract):
        if not packs_constants or not _is_packable(array := view_of(weight, name)):
            return None
        return x._derived(array, ("pack", op, groups), lambda values: PackedWeight(values, op, groups))
    if const_weights and _is_packable(array := view_of(weight, name)) and not isinstance(array, Abstract):
        return weight_cache._packed(weight, array, op, groups)
    return None


def _is_packable(array: np.ndarray) -> bool:
    return 1 < array.ndim <= MAX_AXES and array.size > 0 and array.dtype in _PACKABLE


def _keep_ready(packed: PackedWeight, key: Hashable, found: Arguments) -> Arguments:
    """Remember what a kind of call needs of the weight, so that the next one is a single look-up."""
    if len(packed._ready) > _MAX_READY:
        packed._ready.clear()
    packed._ready[key] = found
    if packed._cache_key:  # a derived pack counts against the cache's limit
        weight_cache._recount(packed)
    return found
