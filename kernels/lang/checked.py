"""Routines from code that nobody has vetted. Each of their operations goes through a guard, and may leave the task.

Numba's own arithmetic is left out, since LLVM takes its overflows for impossible and would drop a check after one.
A checked routine returns a status, as all of Numba's functions do. In place of their exception it takes a `frame`.
"""

from __future__ import annotations

import dis
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from numba.core import controlflow, errors, ir

from .. import simd
from ..simd import Pointer, Value
from ..simd.control import on_stack
from ..simd.targets import builder, target
from ..simd.values import ADDRESS, I32
from . import folding, loops
from .frontend import context, lowered
from .kinds import ConstantType, at_run_time, from_numba, is_constant, to_numba
from .records import Constant
from .staging import is_rehearsing

FAULT, SCRATCH, FRAME_WORDS = range(3)  # of a frame: what `leave` reported, and the address of the task's scratch
_LEFT = 1  # a status
_MOST_INSTRUCTIONS = 100_000  # ten times a large GEMM tile's; LLVM then takes up to half a minute
_STRUCTURAL = ("cast", "build_tuple", "iternext")
_REFUSED = {
    "make_function": "a comprehension, lambda or def; define a helper outside, and keep vectors in a simd.tile",
    "build_map": "a dict",
    "build_set": "a set",
    "call": "* or ** in a call",
    "Raise": "raise or assert",
    "DelItem": "del",
}


class Mistake(TypeError):
    """In a checked routine. Numba keeps only an error's text, so all that it knows can be read back from that."""

    def __init__(self, problem: str, file: str = "", line: int = 0) -> None:
        super().__init__(f"\x02{problem}\x1f{file}\x1f{line}\x03")
        self.problem, self.file, self.line = problem, file, line

    @classmethod
    def of(cls, error: Exception, function: Any) -> Mistake:
        """At the innermost line that is known."""
        where = getattr(error, "loc", None)
        place = function.__code__.co_filename, getattr(where, "line", 0) or 0
        if found := re.search("\x02(.*?)\x1f(.*?)\x1f(\\d+)\x03", str(error), re.DOTALL):
            return cls(found[1], *((found[2], int(found[3])) if found[2] else place))
        text = re.sub(r"\x1b\[\d+m|Failed in .* pipeline .*\n", "", str(error)).strip().partition("\n")[0]
        if found := re.match(r"Cannot unify (.*) and (.*) for '([^.']*)", text):
            name = found[3] if found[3].isidentifier() else "a value"
            text = f"{name} is {found[1]} on one path and {found[2]} on another; it must keep one type"
        return cls(re.sub(r"Literal\[(\w+)\]\(\S*\)", r"\1", text), *place)


class Guard:
    """What the operations of some checked routines mean. It keeps their code, so a new one compiles them anew."""

    def __init__(self) -> None:
        self.routines: dict[Any, Routine | Mistake] = {}

    def __call__(self, names: tuple[str, ...], function: Any, *arguments: Any) -> Any:
        """Stage a call, whose last arguments have these names."""
        if not is_rehearsing():
            compiling[-1].blocks = builder().function.blocks
        count = len(arguments) - len(names)
        try:
            return self.stage(function, arguments[:count], dict(zip(names, arguments[count:], strict=True)))
        except Mistake:
            raise
        except Exception as error:
            problem = str(error) if type(error) is TypeError else f"{type(error).__name__}: {error}"
        if is_rehearsing():
            raise Mistake(problem)  # Numba adds the line
        raise Mistake(problem, compiling[-1].function.__code__.co_filename, line())

    def stage(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """An operator comes as its function in `operator`."""
        raise NotImplementedError


@dataclass
class Routine:
    function: Any
    stack_bytes: int = 0  # of its arrays of registers, with those of all that it calls
    scratch_bytes: int = 0
    code: Any = None  # Numba's result
    blocks: Any = ()  # LLVM's, while it compiles
    instructions: int = 0  # with its loops unrolled and its callees inlined


compiling: list[Routine] = []  # each is called by the one before; the compiler's lock guards the list


class Unrolled(loops.Unrolled):
    """It tells the routine how many times its body will be written out."""

    turns: Constant[int]

    def holds(self, item: Value) -> Value:
        _note_growth(turns=self.turns)
        return super().holds(item)


def _note_growth(turns: int = 0, inlined: int = 0) -> None:
    if not is_rehearsing():
        block = builder().block
        block.turns, block.inlined = turns or getattr(block, "turns", 1), inlined + getattr(block, "inlined", 0)


def _instructions(blocks: Any) -> int:
    graph, numbers = controlflow.CFGraph(), {block: n for n, block in enumerate(blocks)}
    for n in numbers.values():
        graph.add_node(n)
    for block, n in numbers.items():
        for following in filter(numbers.__contains__, block.terminator.operands):
            graph.add_edge(n, numbers[following])
    graph.set_entry_point(0)
    graph.process()
    return sum(
        (len(blocks[n].instructions) + getattr(blocks[n], "inlined", 0))
        * math.prod(getattr(blocks[loop.header], "turns", 1) for loop in graph.in_loops(n))
        for n in graph.nodes()
    )


class _Folder(folding.Folder):
    def __init__(self, guard: Guard, function: Any, kinds: Any) -> None:
        super().__init__(function, kinds)
        self.guard = guard

    @staticmethod
    def is_arithmetic(node: Any) -> bool:
        return False

    def as_call(self, node: Any) -> tuple[Any, ...] | None:
        op, parts = getattr(node, "op", None), super().as_call(node)
        if op == "build_list":
            return folding.as_tuple, *node.items
        if not parts or op in _STRUCTURAL or isinstance(node, ir.Const | ir.Global | ir.FreeVar | ir.Var):
            return parts
        if op == "call":
            return self.guard, *parts[1:]
        return self.guard, (), node.fn if op == "unary" else parts[0], *parts[1:]

    def rewritten(self, statement: Any, scope: Any) -> list[Any]:
        node = statement.value if isinstance(statement, ir.Assign) else statement
        name, where = getattr(node, "op", type(node).__name__), (statement.loc.filename, statement.loc.line)
        if isinstance(node, ir.Global | ir.FreeVar) and node.value is ir.UNDEFINED:
            raise Mistake(f"the name {node.name!r} is not defined", *where)
        if not (self.as_call(node) or name == "cast" or isinstance(node, ir.Arg | ir.Jump | ir.Branch | ir.Return)):
            raise Mistake(f"a kernel cannot have {_REFUSED.get(name, 'this kind of statement')}", *where)
        return super().rewritten(statement, scope)


def _routine(guard: Guard, function: Any, kinds: tuple[Any, ...]) -> Routine:
    if any(each.function is function for each in compiling):
        raise TypeError(f"{function.__name__} calls itself, but a helper is inlined; write a loop")
    if function.__code__.co_exceptiontable or function.__code__.co_flags & (
        inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    ):
        problem = "a kernel or a helper cannot have try, with, yield, a comprehension, *arguments or **keywords"
        raise Mistake(problem, function.__code__.co_filename)
    key = function, kinds, target()
    if key not in guard.routines:  # Numba asks many times, after a mistake too
        compiling.append(made := Routine(function))
        try:
            made.code = lowered(function, kinds, target(), partial(_Folder, guard))
            made.instructions, made.blocks = _instructions(made.blocks) if made.blocks else 0, ()
            if made.instructions > _MOST_INSTRUCTIONS:
                raise TypeError(
                    f"its unrolled loops and inlined helpers come to {made.instructions:,} instructions, and may come"
                    f" to {_MOST_INSTRUCTIONS:,}; unroll less, or loop with range"
                )
            guard.routines[key] = made
        except (errors.NumbaError, errors.UnsupportedBytecodeError, TypeError, ValueError, NameError) as error:
            guard.routines[key] = Mistake.of(error, function)
        finally:
            compiling.pop()
    if isinstance(found := guard.routines[key], Mistake):
        raise found.with_traceback(None)
    return found


def call(guard: Guard, function: Any, frame: Pointer, *arguments: Any, **keywords: Any) -> tuple[Routine, Any, Value]:
    """The routine, its result, and whether it left. A constant stays one, unless the function assigns to it."""
    given = inspect.signature(function).bind(*arguments, **keywords)
    given.apply_defaults()
    assigned = repr([each.argval for each in dis.get_instructions(function) if each.opname.startswith("STORE_FAST")])
    pairs = [
        (ConstantType(value), ADDRESS(None))
        if is_constant(value) and repr(name) not in assigned
        else to_numba(at_run_time(value))
        for name, value in given.arguments.items()
    ]
    routine = _routine(guard, function, tuple(kind for kind, _ in pairs))
    code, emit = routine.code, builder()
    if not is_rehearsing():
        context().active_code_library.add_linking_library(code.library)
    _note_growth(inlined=routine.instructions)
    callee = context().declare_function(emit.module, code.fndesc)
    result = on_stack(callee.args[0].type.pointee)
    words = context().get_arg_packer(code.fndesc.argtypes).as_arguments(emit, [value for _, value in pairs])
    status = emit.call(callee, [result, emit.bitcast(frame.ir, callee.args[1].type), *words])
    kind = code.signature.return_type
    return (
        routine,
        from_numba(kind, context().get_returned_value(emit, kind, emit.load(result))),
        Value(status, "int32") == _LEFT,
    )


def frame() -> Pointer:
    """Of the checked routine in hand."""
    if is_rehearsing():
        return simd.local("int64", FRAME_WORDS)
    return Pointer(builder().bitcast(builder().function.args[1], ADDRESS), "int64")


def line() -> int:
    """Of the statement that is being lowered."""
    return builder().where.line


def leave_if(condition: Value, fault: Callable[[], Any] | None = None) -> None:
    """End the task. `fault` makes the word to report, if a callee has not reported one already."""
    with builder().if_then(condition.ir, likely=False):
        if not is_rehearsing():
            if fault:
                frame()[FAULT] = fault()
            builder().ret(I32(_LEFT))


# What comes to a guard for a `for` loop's start, and for `a, b = items`.
begin, unpacked = loops.begin, folding.unpacked
