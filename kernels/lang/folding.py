"""A pass over Numba's IR that computes what is constant, drops the branches that are never taken, and stages the rest.

Afterwards Numba sees only control flow, operators on numbers, vectors and pointers, and calls of `StagedCall`s.
"""

from __future__ import annotations

import builtins
import operator
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from numba.core import compiler_machinery, ir, ir_utils

from .. import simd
from ..simd import Pointer, Value
from . import loops
from .kinds import is_constant
from .staging import RUN_TIME, StagedCall


def truth(value: Any) -> Any:
    """A number is true unless it is 0, and a pointer or a closure unless it is null."""
    value = getattr(value, "entry", value)  # of a closure
    if isinstance(value, Pointer):
        value = simd.address(value)
    if isinstance(value, Value) and not value.lanes:
        return value.to("bool")
    return bool(value)


def _either(constant: Callable[..., Any], varying: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: (constant if is_constant(arguments) else varying)(*arguments)


_BUILTINS: dict[Any, Callable[..., Any]] = {
    builtins.bool: truth,
    builtins.range: loops.run_time_range,
    builtins.min: _either(min, simd.at_most),
    builtins.max: _either(max, simd.at_least),
    builtins.int: _either(int, lambda value: value.to("int64")),
    builtins.float: _either(float, lambda value: value.to("float64")),
}
_TESTS: dict[Any, Callable[..., Any]] = {
    operator.not_: lambda value: _either(operator.not_, operator.invert)(truth(value)),
    operator.is_: operator.is_,
    operator.is_not: operator.is_not,
}


def _call(names: tuple[str, ...], function: Any, *arguments: Any) -> Any:
    positional, named = arguments[: len(arguments) - len(names)], arguments[len(arguments) - len(names) :]
    function = _BUILTINS.get(function, function) if function.__hash__ else function
    return function(*positional, **dict(zip(names, named, strict=True)))


def unpacked(items: Any, count: int) -> Any:
    if len(items) != count:
        raise TypeError(f"{len(items)} values do not unpack to {count} names")
    return tuple(items)


def _as_is(value: Any) -> Any:
    return value


def as_tuple(*items: Any) -> Any:
    return items


def _as_call(node: Any) -> tuple[Any, ...] | None:
    """A function and its arguments, some of them variables, that do what this node of the IR does."""
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return _as_is, node.value
    if isinstance(node, ir.Var):
        return _as_is, node
    if isinstance(node, ir.SetItem):
        return operator.setitem, node.target, node.index, node.value
    if isinstance(node, ir.SetAttr):
        return setattr, node.target, node.attr, node.value
    match getattr(node, "op", None):
        case "call" if node.vararg is None and node.varkwarg is None:
            return _call, tuple(name for name, _ in node.kws), node.func, *node.args, *(v for _, v in node.kws)
        case "getattr":
            return getattr, node.value, node.attr
        case "getitem" | "static_getitem":
            return operator.getitem, node.value, node.index
        case "build_tuple":
            return as_tuple, *node.items
        case "exhaust_iter":
            return unpacked, node.value, node.count
        case "getiter":
            return loops.begin, node.value
        case "iternext":
            return loops.advance, node.value
        case "pair_first" | "pair_second":
            return operator.getitem, node.value, ("pair_first", "pair_second").index(node.op)
        case "unary":
            return _TESTS.get(node.fn, node.fn), node.value
        case "binop":
            return node.fn, node.lhs, node.rhs
        case "inplace_binop":
            return node.immutable_fn, node.lhs, node.rhs
    return None


def _is_arithmetic(node: Any) -> bool:
    return getattr(node, "op", None) in ("unary", "binop", "inplace_binop") and node.fn not in _TESTS


class _Known(NamedTuple):
    """Of a variable that is assigned once."""

    kind: Any
    constant: Any = RUN_TIME
    acts: bool = True


class Folder:
    as_call, is_arithmetic = staticmethod(_as_call), staticmethod(_is_arithmetic)

    def __init__(self, function: Any, kinds: Any) -> None:
        self.blocks, self.kinds = function.blocks, kinds
        self.known: dict[str, _Known] = {}

    def constant(self, operand: Any) -> Any:
        if not isinstance(operand, ir.Var):
            return operand
        return self.known[operand.name].constant if operand.name in self.known else RUN_TIME

    def staged(self, function: Any, *operands: Any) -> tuple[StagedCall, list[Any]]:
        """The call with its constants bound, and the variables that it still takes."""
        call = StagedCall(function, [self.constant(operand) for operand in operands])
        return call, [operand for operand in operands if self.constant(operand) is RUN_TIME]

    def evaluate(self, node: Any) -> _Known | None:
        """What is known of the node's value."""
        if isinstance(node, ir.Arg):
            call, kinds = StagedCall(_as_is), [self.kinds[node.index]]
        elif parts := self.as_call(node):
            call, variables = self.staged(*parts)
            if any(v.name not in self.known for v in variables) or (variables and self.is_arithmetic(node)):
                return None
            if call.function is _as_is and not variables:
                return _Known(None, call.run(), acts=False)
            kinds = [self.known[variable.name].kind for variable in variables]
        else:
            return None
        try:
            found = call.rehearsal(kinds)
        except Exception:  # the line may yet prove dead; if not, typing it raises again
            return None
        return _Known(found.kind, found.result if is_constant(found.result) else RUN_TIME, found.acts)

    def prune(self) -> bool:
        """Follow the branches that can be taken, and drop the blocks that this misses. Returns whether it did."""
        assigned = Counter(s.target.name for block in self.blocks.values() for s in block.find_insts(ir.Assign))
        reached, waiting = set(), [min(self.blocks)]
        while waiting:
            if (label := waiting.pop()) in reached:
                continue
            reached.add(label)
            block = self.blocks[label]
            for statement in block.find_insts(ir.Assign):
                name = statement.target.name
                if assigned[name] == 1 and name not in self.known and (found := self.evaluate(statement.value)):
                    self.known[name] = found
            end = block.terminator
            if isinstance(end, ir.Branch) and (condition := self.constant(end.cond)) is not RUN_TIME:
                block.body[-1] = ir.Jump(end.truebr if condition else end.falsebr, end.loc)
            waiting += block.terminator.get_targets()
        dead = self.blocks.keys() - reached
        for label in dead:
            del self.blocks[label]
        return bool(dead)

    def rewritten(self, statement: Any, scope: Any) -> list[Any]:
        """The statements that take its place."""
        assigns = isinstance(statement, ir.Assign)
        node, where = statement.value if assigns else statement, statement.loc
        result = statement.target if assigns else scope.make_temp(where)
        known, parts = self.known.get(result.name), self.as_call(node)
        if not parts:
            return [statement]
        if known and known.constant is not RUN_TIME and not known.acts:
            parts = _as_is, known.constant
        call, variables = self.staged(*parts)
        if variables and (isinstance(node, ir.Var) or self.is_arithmetic(node)):
            return [statement]
        if call.function is _as_is and type(call.run()) in (int, float, bool, type(None)):
            return [ir.Assign(ir.Const(call.run(), where), result, where)]
        function = scope.make_temp(where)
        return [
            ir.Assign(ir.Global(call.name, SimpleNamespace(_numba_type_=call), where), function, where),
            ir.Assign(ir.Expr.call(function, variables, (), where), result, where),
        ]

    def rewrite(self) -> None:
        """Stage every statement, and drop the constants that only staged calls used."""
        parts = {label: [(s, self.rewritten(s, b.scope)) for s in b.body] for label, b in self.blocks.items()}
        statements = [new for pairs in parts.values() for _, replacement in pairs for new in replacement]
        mentions = Counter(variable.name for statement in statements for variable in statement.list_vars())

        def is_dead(statement: Any) -> bool:
            known = isinstance(statement, ir.Assign) and self.known.get(statement.target.name)
            return bool(known and not known.acts and mentions[statement.target.name] == 1)

        for label, pairs in parts.items():
            self.blocks[label].body = [new for old, replacement in pairs if not is_dead(old) for new in replacement]


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class FoldConstants(compiler_machinery.FunctionPass):
    _name = "zenjit_fold_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        folder = state.folder(state.func_ir, state.args)
        while folder.prune():  # a variable that had two assignments may now have one
            pass
        folder.rewrite()
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True
