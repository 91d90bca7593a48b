"""A function of `zj.simd` has a meaning in each place that it can be called. These decorators pick among them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..kernels.lang import foreign
from ..kernels.simd import Target, targets
from . import compiled, operands, simulated, vectors
from .guard import NeedsCode

_Function = Callable[..., Any]


def tier() -> Target:
    return simulated.now.tier or targets.target()


def with_meaning(function: _Function, ufunc: str | None = None) -> _Function:
    """In a kernel it is its namesake in `compiled`, or else that ufunc."""
    meaning = getattr(compiled, function.__name__, None) or functools.partial(operands.ufunc, str(ufunc))
    function._in_kernel = meaning  # type: ignore[attr-defined]
    return function


def _public(function: _Function, ufunc: str | None, step: _Function | None, in_njit: bool) -> _Function:
    name, count, signature = function.__name__, function.__code__.co_argcount, inspect.signature(function)
    least = count - len(function.__defaults__ or ())
    simulation = getattr(simulated, name, None) or functools.partial(simulated.ufunc, str(ufunc))

    @functools.wraps(function)
    def anywhere(*arguments: Any, **keywords: Any) -> Any:
        if simulated.now.tier and not vectors.is_recording():
            given = signature.bind(*arguments, **keywords)
            given.apply_defaults()
            return simulation(*given.args, **given.kwargs)
        if not targets.in_users_code():
            raise NeedsCode
        if not in_njit:
            raise TypeError(f"simd.{name} works only in a @zj.kernel and its helpers")
        if keywords or not least <= len(arguments) <= count:
            parameters = ", ".join(function.__code__.co_varnames[:count])
            raise TypeError(f"simd.{name} takes ({parameters}), got {len(arguments)} argument(s) by position")
        if not vectors.is_recording():
            targets.builder()  # raises outside compiled code
            return function(*arguments)
        if step is None:
            raise TypeError(f"simd.{name} is for @njit loops and kernels; a custom step treats each element on its own")
        return step(*arguments)

    return foreign.staged(with_meaning(anywhere, ufunc))


def elementwise(ufunc: str, step: _Function | None = None) -> Callable[[_Function], _Function]:
    """Numba stages the decorated function. A custom step records the ufunc, or calls `step`."""
    return lambda function: _public(function, ufunc, step or functools.partial(vectors.record, ufunc), True)


def in_loops(function: _Function) -> _Function:
    """For kernels, and for @njit functions, where Numba stages the decorated function."""
    return _public(function, None, None, True)


def in_kernels(function: _Function) -> _Function:
    """For kernels alone. The decorated function only declares it."""
    return _public(function, None, None, False)
