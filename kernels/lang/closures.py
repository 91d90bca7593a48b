"""Kernels, and the closures through which they call one another.

To C, a kernel is `int64 f(int64 *closure, int64 arguments...)`. A closure is the function's address, and then the
words of the arguments that a planner bound.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import simd
from ..simd import Value
from ..simd.lazy import lazy
from .frontend import routine
from .kinds import key_of
from .records import Bytes, Record, Table, annotations_of
from .words import Absent, Fields, Form, Present, as_words, width_of, words_at


class _ClosureForm(Form):
    nullable = True  # so that a closure's absence compiles no second variant

    def __init__(self, signature: type[Closure]) -> None:
        self.signature = signature

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        given = value.variant.kernel.signature if isinstance(value, Bound) else type(value)
        if value is not None and given is not self.signature:
            raise TypeError(f"must be a {self.signature.__name__}, got a {given.__name__}")
        words.append(getattr(value, "entry", value))

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Closure:
        return self.signature(simd.pointer(next(words), "int64"))


class Closure(Record):
    """A kernel with its bound arguments, as another kernel holds it. It is false where a planner gave None.

    A subclass is a signature: it declares `__call__`, with no body. Calls and bindings are checked against it.
    """

    entry: Table
    form_of_words = _ClosureForm
    declared = staticmethod(lambda: None)  # a subclass's own `__call__`

    def __init_subclass__(cls) -> None:
        cls.declared = cls.__call__  # type: ignore[assignment]
        cls.__call__ = _call  # type: ignore[method-assign]


@functools.cache
def _parameters_of(declared: Any) -> Fields:
    annotations = annotations_of(declared)
    return Fields(
        declared.__qualname__.partition(".")[0], {name: annotations[name] for name in annotations if name != "return"}
    )


def _call(closure: Any, *arguments: Any, **keywords: Any) -> Any:
    signature = type(closure)
    given = inspect.signature(signature.declared).bind(closure, *arguments, **keywords).arguments
    result = simd.call_c(closure.entry[0], closure.entry, *as_words(_parameters_of(signature.declared), given))
    return None if annotations_of(signature.declared)["return"] is type(None) else result


class Task(Closure):
    """One of a phase's tasks. `scratch` is its thread's own memory."""

    def __call__(self, index: int, scratch: Bytes) -> None: ...


class Kernel:
    """See `kernel`."""

    levels: tuple[int, ...] = (2,)  # of LLVM's passes, for each time that they run

    def __init__(self, function: Callable[..., Any], signature: type[Closure]) -> None:
        self.function, self.signature, self.routine = function, signature, routine(function)
        self.name = function.__name__
        parameters = inspect.signature(function).parameters.values()
        self.passed = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        self.constants = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.names = {p.name for p in parameters} - set(self.passed)
        self._variants: dict[Any, Variant] = {}

    @lazy
    def bound(self) -> Fields:
        """The forms of the parameters that a planner binds."""
        own, declared = annotations_of(self.function), annotations_of(self.signature.declared)
        if [own.get(name) for name in self.passed] != [
            declared[name] for name in _parameters_of(self.signature.declared).forms
        ]:
            raise TypeError(f"before its /, {self.name} must take the parameters of {self.signature.__name__}")
        names = [name for name in inspect.signature(self.function).parameters if name in self.names]
        return Fields(self.name, {name: Any if name in self.constants else own[name] for name in names})

    def bind(self, /, **arguments: Any) -> Any:
        """A `Bound` closure. The element types of the arguments, and the constants, select the code."""
        arguments = self.defaults | arguments
        if arguments.keys() != self.names:
            raise TypeError(f"{self.name} is bound without, or has no, {sorted(arguments.keys() ^ self.names)}")
        words: list[Any] = []
        key: list[Any] = []
        self.bound.write(arguments, words, key)
        variant = self._variants.get(exact := key_of(key)) or self._variants.setdefault(exact, Variant(self, key))
        return Bound(variant, words)


class Variant:
    """A kernel with its types and constants settled: all that the code depends on, but for the tier."""

    def __init__(self, kernel: Kernel, key: list[Any]) -> None:
        self.kernel, self.key = kernel, key

    @lazy
    def name(self) -> str:
        return f"{self.kernel.name}({', '.join(str(part) for part in self.key if part not in (Absent, Present))})"

    @property
    def arity(self) -> int:
        """The words that a call passes, after the closure."""
        return sum(width_of(annotations_of(self.kernel.function)[name]) for name in self.kernel.passed)

    def emit(self, closure: Value, *words: Value) -> Any:
        passed = _parameters_of(self.kernel.signature.declared).read(iter(words), iter(()))
        bound = self.kernel.bound.read(words_at(simd.pointer(closure, "int64") + 1), iter(self.key))
        return self.kernel.routine(*passed.values(), **bound)


class Bound(NamedTuple):
    """A closure as a planner holds it. A word is a number, None, an operand, a `Bound`, or a list of words."""

    variant: Variant
    words: list[Any]


def kernel(signature: type[Closure]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare an entry point, which Numba compiles like a `routine`. It has three kinds of parameters.

    Those before `/` are the signature's, and come with each call. The next ones are bound by a planner, and typed by
    their annotations. Keyword-only ones are constants of the compiled code.
    """
    return lambda function: Kernel(function, signature)
