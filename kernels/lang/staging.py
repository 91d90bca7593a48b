"""Staged functions: plain Python that runs while a kernel compiles, on values whose operations emit instructions.

Numba must know a call's type before it lowers the call. So a staged function is first rehearsed, into a module that
is thrown away, and later run again for real.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import errors, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from ..simd.targets import Target, builder, emitting, in_users_code, target
from .kinds import PointerType, VectorType, from_numba, key_of, to_numba, value_type

RUN_TIME = object()  # stands for an argument that Numba passes


class Rehearsal(NamedTuple):
    kind: Any  # Numba's type of the result
    result: Any
    module: ir.Module
    acts: bool  # whether it does more than take its arguments apart


def rehearse(function: Callable[..., Any], kinds: Sequence[Any]) -> Rehearsal:
    module = ir.Module()
    body = ir.Function(module, ir.FunctionType(ir.VoidType(), map(value_type, kinds)), "rehearsal")
    with emitting(ir.IRBuilder(block := body.append_basic_block())):
        arguments = list(map(from_numba, kinds, body.args))
        before = len(block.instructions)
        result = function(*arguments)
        acts = len(block.instructions) > before
        return Rehearsal(to_numba(result)[0], result, module, acts)


def is_rehearsing() -> bool:
    return builder().function.name == "rehearsal"


@functools.cache
def _rehearsed(call: StagedCall, kinds: tuple[Any, ...], tier: Target, for_user: bool) -> Rehearsal:
    return rehearse(call.run, kinds)._replace(module=None)


class StagedCall(types.Callable, types.Dummy):
    """To Numba, a function. It runs `function` on `arguments`, with Numba's own in the places marked `RUN_TIME`."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> None:
        self.function, self.arguments = function, arguments
        self._key = key_of(function), key_of(arguments)
        super().__init__(getattr(function, "__name__", "call"))

    @property
    def key(self) -> Any:
        return self._key

    def run(self, *given: Any) -> Any:
        if self.arguments is None:
            return self.function(*given)
        rest = iter(given)
        return self.function(*(next(rest) if argument is RUN_TIME else argument for argument in self.arguments))

    def rehearsal(self, kinds: Sequence[Any]) -> Rehearsal:
        return _rehearsed(self, tuple(kinds), target(), in_users_code())

    def lower(self, into: Any, signature: Any, values: Any) -> Any:
        with emitting(into):
            return to_numba(self.run(*map(from_numba, signature.args, values)))[1]

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if kws:
            raise errors.TypingError(f"pass the arguments of {self.name} by position")
        try:
            return self.rehearsal(args).kind(*args)
        except TypeError as error:  # Numba adds the source line only to its own errors
            raise errors.TypingError(str(error)) from error

    def get_call_signatures(self) -> tuple[Sequence[Any], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> StagedCall:
        return self


register_model(StagedCall)(models.OpaqueModel)


def register(function: Callable[..., Any], patterns: Sequence[Any], *, operand: Any = None) -> None:
    """Have all of Numba stage calls of a function; with `operand`, only where one has that type."""
    call = StagedCall(function)

    class Template(templates.AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, args: Any, kws: Any) -> Any:
            if operand and not any(isinstance(arg, operand) for arg in args):
                return None
            return call.get_call_type(self.context, args, kws)

    templates.infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lambda context, *arguments: call.lower(*arguments))


def _register_operators() -> None:
    either = [(VectorType, types.Any), (types.Any, VectorType), (VectorType, VectorType)]
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"):
        register(getattr(operator, name), either, operand=VectorType)
        register(getattr(operator, "i" + name.rstrip("_")), either, operand=VectorType)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        register(getattr(operator, name), either, operand=VectorType)
    function: Any
    for function in (operator.neg, operator.pos, operator.invert, abs):
        register(function, [(VectorType,)], operand=VectorType)
    for function in (operator.add, operator.iadd, operator.sub, operator.isub):
        register(function, [(PointerType, types.Integer)], operand=PointerType)


_register_operators()
