"""What each operator, attribute and call means in a user's kernel. Whatever is not listed here is refused."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ..kernels import simd
from ..kernels.lang import Record, checked, loops
from ..kernels.lang.kinds import is_constant
from ..kernels.simd import Value, targets
from . import compiled, faults, indexing, rules
from .indexing import Array, Slice, Tile
from .operands import converted, described, integer, operand, truth, ufunc
from .vectors import OPERATORS

_LIBRARIES = {"zenjit", "numpy", "numba", "llvmlite", "ml_dtypes", "scipy", *sys.stdlib_module_names}
_MORE_OPERATORS = {"floordiv": "floor_divide", "mod": "remainder", "lshift": "left_shift", "rshift": "right_shift"}
_SAME_IN_MATH = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf fabs copysign hypot isnan isinf"
)
_UFUNCS: dict[Any, str] = {
    **{getattr(operator, short): name for short, name in (OPERATORS | _MORE_OPERATORS).items()},
    **{getattr(math, name): name for name in [*_SAME_IN_MATH.split(), "isfinite", "fmod", "cbrt"]},
    **{getattr(math, f"a{name}"): f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    abs: "absolute",
    math.pow: "float_power",
}


def is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_helper(function: Any) -> bool:
    return isinstance(function, FunctionType) and not is_library(function.__globals__.get("__name__"))


def _range(*bounds: Any) -> Any:
    loop = loops.run_time_range(*(integer(each, "each bound of a range") for each in bounds))
    stop, step = integer(loop.stop), integer(loop.step)
    in_reach = simd.where(step > 0, stop <= 2**63 - 1 - (step - 1), stop >= -(2**63) - (step + 1))
    faults.require((step != 0) & in_reach, faults.STEP, step)  # the loop tells LLVM that its count cannot overflow
    return loop


def _begin(loop: Any) -> Any:
    if isinstance(loop, range):
        loop = _range(loop.start, loop.stop, loop.step)
    if not isinstance(loop, loops.Range):
        raise TypeError(f"a kernel loops over range or simd.unroll, not over {described(loop)}")
    return loops.begin(loop)


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, Array):
        known = {
            "shape": value.shape,
            "ndim": len(value.shape),
            "size": value.size,
            "dtype": np.dtype(value.start.dtype),
        }
    elif isinstance(value, Tile):
        known = {"shape": list(value.vectors.shape), "dtype": np.dtype(value.dtype)}
    else:
        known = {"dtype": np.dtype(value.dtype)} if isinstance(value, Value) else {}
    if name not in known:
        raise TypeError(f"{described(value)} has no {name} in a kernel" + f", only {', '.join(known)}" * bool(known))
    return known[name]


def _length(value: Any) -> Any:
    if isinstance(value, Array | Tile):
        return _attribute(value, "shape")[0]
    return len(value) if isinstance(value, list | tuple) else compiled.vector(value, "the argument of len").lanes


def _number(value: Any) -> Any:
    if rules.lanes_of(value):
        raise TypeError("a vector is not one number; use the functions of zenjit.simd, such as maximum and astype")
    return operand(value)


def _extreme(comparison: str, *values: Any) -> Any:
    best, *rest = map(_number, values if len(values) > 1 else _unpacked(*values))
    for value in rest:
        best = compiled.where(ufunc(comparison, value, best), value, best)
    return best


def _whole(name: str, value: Any) -> Value:
    return converted(ufunc(name, _number(value)), "int64")


def _power(base: Any, exponent: Any) -> Value:
    return ufunc("power", ufunc("multiply", base, 1.0) if type(exponent) is int and exponent < 0 else base, exponent)


def _unpacked(items: Any, count: int | None = None) -> Any:
    if isinstance(items, Value | Record):
        raise TypeError(f"{described(items)} does not unpack; index it")
    return checked.unpacked(items, len(items) if count is None else count)


def _is(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return a is b
    if all(type(each) is bool or (isinstance(each, Value) and each.dtype == "bool") for each in (a, b)):
        return ufunc("equal", _number(a), _number(b))
    if is_constant(a) or is_constant(b):
        return False
    raise TypeError(f"`is` cannot compare {described(a)} with {described(b)}; use == for numbers")


def _refusal(problem: str) -> Callable[..., Any]:
    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise TypeError(problem)

    return refuse


_ALWAYS: dict[Any, Callable[..., Any]] = {
    range: _range,
    slice: lambda *bounds: Slice(*(getattr(slice(*bounds), name) for name in Slice.fields)),
    checked.begin: _begin,
    checked.unpacked: _unpacked,
    operator.getitem: indexing.get_item,
    operator.setitem: indexing.set_item,
    setattr: _refusal("a kernel cannot set an attribute; write its results to an array"),
    **dict.fromkeys((print, breakpoint), _refusal("print and breakpoint work only in kernel.simulate[tasks](...)")),
}
_AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    getattr: _attribute,
    len: _length,
    bool: truth,
    operator.not_: lambda value: ~truth(value),
    operator.is_: _is,
    operator.is_not: lambda a, b: not same if type(same := _is(a, b)) is bool else ~same,
    operator.contains: lambda items, x: functools.reduce(operator.or_, (ufunc("equal", _number(x), i) for i in items)),
    int: lambda value: converted(_number(value), "int64"),
    float: lambda value: converted(_number(value), "float64"),
    min: functools.partial(_extreme, "less"),
    max: functools.partial(_extreme, "greater"),
    divmod: lambda a, b: (ufunc("floor_divide", a, b), ufunc("remainder", a, b)),
    round: functools.partial(_whole, "rint"),
    pow: _power,
    operator.pow: _power,
    np.where: compiled.where,
    **{getattr(math, name): functools.partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **{np.dtype(name).type: lambda value, name=name: converted(_number(value), name) for name in rules.ELEMENTS},
}


class NeedsCode(BaseException):
    """A function of constants has turned out to make vectors, so Python cannot run it."""


def _holds_tile(value: Any) -> bool:
    return any(map(_holds_tile, value)) if isinstance(value, list | tuple) else isinstance(value, Tile)


class Guard(checked.Guard):
    def stage(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = self._call(function, arguments, keywords)
        if type(result) is int and not -(2**63) <= result < 2**64:
            raise TypeError("a kernel's integers have 64 bits, and this one has more")
        return result

    def _call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not is_constant(function) or not callable(function):
            raise TypeError(f"{described(function)} cannot be called")
        function = getattr(function, "py_func", function)  # what an @njit function was made from
        if isinstance(function, functools.partial):
            return self._call(function.func, (*function.args, *arguments), function.keywords | keywords)
        if isinstance(function, MethodType) and is_helper(function.__func__):
            return self._call(function.__func__, (function.__self__, *arguments), keywords)
        key = function if type(function).__hash__ is not None else None
        if key in _ALWAYS:
            return _ALWAYS[key](*arguments, **keywords)
        if meaning := getattr(function, "_in_kernel", None):
            try:
                given = inspect.signature(function).bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"simd.{function.__name__}: {error}") from None
            given.apply_defaults()
            return meaning(*given.args, **given.kwargs)
        if is_constant([*arguments, *keywords.values()]):
            try:
                with targets.emitting(None):  # so nothing that it calls can emit an instruction
                    return function(*arguments, **keywords)
            except NeedsCode:
                pass
        if is_helper(function):
            return self._inline(function, arguments, keywords)
        name = function.__name__ if isinstance(function, np.ufunc) else _UFUNCS.get(key)
        if name and not keywords and len(arguments) == getattr(getattr(np, name, None), "nin", 1):
            takes_numbers = getattr(function, "__module__", None) == "math"  # as it does under `simulate`
            return ufunc(name, *(map(_number, arguments) if takes_numbers else arguments))
        if key in _AT_RUN_TIME:
            return _AT_RUN_TIME[key](*arguments, **keywords)
        raise TypeError(
            f"{getattr(function, '__name__', described(function))} cannot run in a kernel in this way; use zenjit.simd,"
            " NumPy's ufuncs, math, or a plain Python function"
        )

    def _inline(self, function: FunctionType, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        routine, result, left = checked.call(self, function, checked.frame(), *arguments, **keywords)
        if _holds_tile(result) and routine.stack_bytes:
            raise TypeError(f"{function.__name__} returns a tile, which ends with the helper that made it; pass one in")
        compiled.use_stack(routine.stack_bytes)
        checked.leave_if(left)
        return result
