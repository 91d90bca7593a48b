"""What Numba must know of a call before it has any shapes: the type and the number of axes of its result."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.extending import overload, overload_attribute

from .._graph import subscripts
from .._ops.products import matmul
from .._tensors.arrays import dtype_name
from .._tensors.packed import PackedWeight
from ..kernels.lang import calls
from ..kernels.lang.calls import PackType, TypingError
from ..kernels.lang.foreign import FLOATS
from .operators import LIKE_X, OPERATORS, STEPS
from .sites import Raised, Site

_DATA = {"key_lengths", "add.array", "mul.array"}  # numbers that change from call to call, and need no new plan
_WRITTEN = {"out", "residual"}


def type_of_pack(weight: PackedWeight) -> PackType:
    kind = PackType("float64" if weight.dtype.name == "float64" else "float32", weight.ndim)
    weight._numba_type_ = kind  # from now on Numba's dispatcher finds it without Python
    return kind


def _operand(kind: Any, name: str) -> tuple[str, int]:
    """Its type and number of axes."""
    if isinstance(kind, PackType):
        return kind.element, kind.ndim
    if not isinstance(kind, types.Array) or kind.dtype.name not in FLOATS:
        raise TypeError(f"{name} must be an array of float32 or float64 inside @njit, got {kind}")
    return kind.dtype.name, kind.ndim


def _constant(kind: Any, name: str) -> Any:
    form = calls.form_of(kind, _DATA.__contains__, name)
    if form[0] != "constant":
        raise TypeError(f"{name} decides the result's type, so inside @njit it must be a constant; got {kind}")
    return form[1]


def _summed_axes(axes: Any) -> int:
    """Of each of `tensordot`'s operands."""
    if isinstance(axes, types.BaseTuple) and len(axes) == 2 and not isinstance(axes[0], types.List):
        return len(axes[0]) if isinstance(axes[0], types.BaseTuple) else 1
    return 2 if axes is None else operator.index(_constant(axes, "axes"))


def _default_result(name: str, given: dict[str, Any]) -> tuple[str, int]:
    if name in LIKE_X:
        return _operand(given["x"], "x")
    if name == "attention":
        sides = [_operand(given[side], side) for side in "qkv"]
        return sides[0][0], max(ndim for _, ndim in sides)
    if name == "einsum":
        sides = [_operand(kind, f"operand {n}") for n, kind in enumerate(given.get("operands", ()))]
    else:
        sides = [_operand(given[side], side) for side in (("x", "weight") if name == "linear" else "ab")]
    dtypes, ndims = [dtype for dtype, _ in sides], [ndim for _, ndim in sides]
    if name == "einsum":
        ndim = len(subscripts.of_einsum(_constant(given["subscripts"], "subscripts"), *ndims).output)
    elif name == "tensordot":
        ndim = max(sum(ndims) - 2 * _summed_axes(given.get("axes")), 0)
    elif name == "vecdot":
        ndim = max(*ndims, 1) - 1
    else:
        form = {"dot": subscripts.of_dot, "inner": subscripts.of_inner}.get(name, subscripts.of_matmul)
        ndim = len(form(*ndims).output)
    return dtypes[0] if name == "linear" else max(dtypes), ndim


def _bound(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """By the function's own parameters, from the names of `calls.signature`."""
    arguments = [value for name, value in values.items() if name[0] == "_"]
    keywords = {name: value for name, value in values.items() if name[0] != "_"}
    return inspect.signature(function).bind(*arguments, **keywords).arguments | keywords


def _site(function: Callable[..., Any], kinds: dict[str, Any]) -> Site:
    given, places = _bound(function, kinds), _bound(function, {name: i for i, name in enumerate(kinds)})
    names = {place: name for name, place in places.items() if isinstance(place, int)}
    forms = tuple(
        calls.form_of(kind, _DATA.__contains__, names.get(i, "an operand")) for i, kind in enumerate(kinds.values())
    )
    dtype, ndim = _default_result(function.__name__, given)
    if asked := "dtype" in given and _constant(given["dtype"], "dtype"):
        dtype = dtype_name(asked)
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be float32 or float64 inside @njit, got {dtype}")
    out = None if "out" not in places or forms[places["out"]] == ("constant", None) else places["out"]
    if out is not None:
        _operand(given["out"], "out")
    written = tuple(sorted(places[name] for name in _WRITTEN & places.keys()))
    return Site(function.__name__, tuple(kinds), forms, written, out, (dtype, ndim))


def signature(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    kinds = {f"_{i}": kind for i, kind in enumerate(arguments)} | keywords
    try:
        if function in STEPS.values():
            step = calls.DeferredType(
                function.__name__, tuple(zip(_names(function, kinds), kinds.values(), strict=True))
            )
            return calls.signature(step, arguments, keywords)
        site = _site(function, kinds)
    except (TypeError, ValueError) as error:
        raise TypingError(f"zenjit.{function.__name__}: {error}") from None
    element, ndim = getattr(types, site.result[0]), site.result[1]
    made = types.Array(element, ndim, "C") if ndim else element
    return calls.signature(made if site.out is None else list(kinds.values())[site.out], arguments, keywords)


def _names(function: Callable[..., Any], kinds: dict[str, Any]) -> list[str]:
    """Of the parameters that get the arguments, in the arguments' order."""
    places = _bound(function, {name: i for i, name in enumerate(kinds)})
    return sorted(places, key=places.__getitem__)


@overload(operator.matmul)
def _by_pack(a: Any, b: Any) -> Any:
    def product(a: Any, b: Any) -> Any:
        return matmul(a, b)

    return product if isinstance(b, PackType) else None


@overload_attribute(PackType, "ndim")
def _ndim(weight: Any) -> Any:
    def ndim(weight: Any) -> Any:
        return len(weight.shape)

    return ndim


for _function in STEPS.values():
    calls.lower_deferred(_function)
for _function in OPERATORS.values():
    calls.lower_call(_function, partial(_site, _function), Raised)
