"""What a `for` runs over. Numba's own `range` divides to find its length, which is too dear for a short loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from .. import simd
from ..simd import Value
from ..simd.control import precedes
from ..simd.targets import builder
from .records import Record
from .registers import Registers, registers


class Loop(Record):
    """A record that a kernel or a routine can loop over."""

    if TYPE_CHECKING:

        def __iter__(self) -> Any: ...

    def first(self) -> Any:
        raise NotImplementedError

    def holds(self, item: Any) -> Any:
        """Whether the loop goes on with this item."""
        raise NotImplementedError

    def after(self, item: Any) -> Any:
        raise NotImplementedError


class Range(Loop):
    start: int
    stop: int
    step: int

    def first(self) -> int:
        return self.start

    def holds(self, item: Value) -> Value:
        return precedes(item, self.stop, self.step)

    def after(self, item: Value) -> Value:
        return item.like(builder().add(item.ir, simd.convert(self.step, "int64").ir, flags=["nsw"]))


class Unrolled(Range):
    pass


def _bounds(start: Any, stop: Any = None, step: Any = 1) -> tuple[Any, Any, Any]:
    return (0, start, 1) if stop is None else (start, stop, step)


def run_time_range(*bounds: Any) -> Range:
    """What `range` means in a kernel."""
    return Range(*_bounds(*bounds))


def unroll(*bounds: Any) -> Any:
    """A `range` whose turns are written out. Its bounds must be constants once all routines are inlined."""
    return Unrolled(*_bounds(*bounds))


class Span(Record):
    """A stretch of an axis, and which part of a longer one it is."""

    start: int
    size: int
    index: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.size


class _Spans(Loop):
    start: int
    stop: int
    longest: int

    def _from(self, start: Any, index: Any) -> Span:
        return Span(start, simd.at_most(self.longest, self.stop - start), index)

    def first(self) -> Span:
        return self._from(self.start, 0)

    def holds(self, item: Span) -> Any:
        return item.start < self.stop

    def after(self, item: Span) -> Span:
        return self._from(item.start + self.longest, item.index + 1)


def spans(start: Any, stop: Any, longest: Any) -> Any:
    """A loop over the stretch from `start` to `stop`, in `Span`s of this positive length but for the last."""
    return _Spans(start, stop, longest)


def nth_span(index: Any, longest: Any, stop: Any) -> Span:
    """One of `spans(0, stop, longest)`."""
    return Span(index * longest, simd.at_most(longest, stop - index * longest), index)


class Iterator(Record):
    loop: Loop
    upcoming: Registers


def begin(loop: Any) -> Iterator:
    if not isinstance(loop, Loop):
        raise TypeError(f"a kernel loops over range, unroll or spans, not over a {type(loop).__name__}")
    builder().block.enters_loop = True
    return Iterator(loop, registers(loop.first(), 1))


def advance(iterator: Iterator) -> tuple[Any, Any]:
    """The next item, and whether there is one."""
    loop, item = iterator.loop, iterator.upcoming[0]
    builder().block.unrolled = isinstance(loop, Unrolled)
    iterator.upcoming[0] = loop.after(item)
    return item, loop.holds(item)


def mark_unrolled(module: ir.Module) -> None:
    """Ask LLVM to write out each `unroll`. The request goes on the jumps back to the loop's head."""
    for block in (block for function in module.functions for block in function.blocks):
        jump = block.terminator
        if any(getattr(head, "unrolled", False) for head in jump.operands) and not hasattr(block, "enters_loop"):
            request = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
            loop = ir.MDValue(module, [], str(len(module.metadata)))
            loop.operands = (loop, request)  # LLVM knows a loop's node by its naming itself
            jump.set_metadata("llvm.loop", loop)
