"""Run-time loops inside staged functions. Kernels and routines use Python's own `if` and `for`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from .arithmetic import where
from .dtypes import llvm_type
from .targets import builder
from .values import ADDRESS, Pointer, Value, as_value, merged


def on_stack(kind: ir.Type) -> Any:
    """Room for an LLVM value, which lasts until the kernel or routine in hand returns."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


def local(dtype: str, count: int) -> Pointer:
    """Room for a few elements on the stack."""
    slot = on_stack(ir.ArrayType(llvm_type(dtype), count))
    slot.align = 64
    return Pointer(builder().bitcast(slot, ADDRESS), dtype)


def precedes(index: Any, stop: Any, step: Any) -> Any:
    """Whether `range(..., stop, step)` goes on at this index. A step of 0 gives no turn."""
    return where(step > 0, index < stop, (index > stop) & (step < 0))


def fold(start: Any, stop: Any, step: Any, body: Callable[..., Any], carried: Sequence[Value] = ()) -> list[Value]:
    """`for i in range(start, stop, step): carried = body(i, *carried)`."""
    slots = [on_stack(value.ir.type) for value in carried]

    def put(values: Sequence[Value]) -> None:
        for value, slot in zip(values, slots, strict=True):
            builder().store(value.ir, slot)

    def get() -> list[Value]:
        return [value.like(builder().load(slot)) for value, slot in zip(carried, slots, strict=True)]

    put(carried)
    for index in loop(start, stop, step):
        put(body(index, *get()) or ())
    return get()


def fold_while(condition: Callable[..., Value], body: Callable[..., Any], carried: Sequence[Value]) -> list[Value]:
    """`while condition(*carried): carried = body(*carried)`."""
    before = builder().block
    test, turn, end = (builder().append_basic_block(name) for name in ("test", "turn", "end"))
    builder().branch(test)
    builder().position_at_end(test)
    current = merged((list(carried), before))
    builder().cbranch(condition(*current).ir, turn, end)
    builder().position_at_end(turn)
    for value, following in zip(current, body(*current), strict=True):
        value.ir.add_incoming(following.ir, builder().block)
    builder().branch(test)
    builder().position_at_end(end)
    return current


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """`range` at run time. Python runs the body once, to emit it, so it cannot change a variable; see `fold`."""
    start, before = as_value(start, "int64"), builder().block
    test, body, end = (builder().append_basic_block(name) for name in ("test", "body", "end"))
    builder().branch(test)
    builder().position_at_end(test)
    index = merged((start, before))
    builder().cbranch(precedes(index, stop, step).ir, body, end)
    builder().position_at_end(body)
    yield index
    index.ir.add_incoming((index + step).ir, builder().block)
    builder().branch(test)
    builder().position_at_end(end)
