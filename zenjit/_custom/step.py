"""`post.custom`: a user's function as a step of a chain."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import operator
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _ipython, _pickles
from .._chains import PostOp
from .._ops.elementwise import apply
from ..dispatch.runtime import code_cache
from ..kernels.lang import foreign, staging
from ..kernels.post_ops import Step
from ..kernels.simd import TIERS, Value, local
from ..kernels.simd.targets import emitting
from .tape import FUNCTIONS, Entry, Result, Tape, Vector, recording, replay

_LIBRARIES = ("zenjit", "numpy", "numba", "llvmlite")  # a mistake is never on one of their lines


@dataclass(frozen=True)
class Formula:
    """What a function did when it was decorated. `digest` is of the code that this emits, and so keys the kernel."""

    name: str
    digest: str
    entries: tuple[Entry, ...] = field(compare=False)

    def __call__(self, x: Value) -> Value:
        return replay(self.entries, x)

    def __str__(self) -> str:
        return f"{self.name}#{self.digest}"


class Custom(PostOp):
    """A step made by `post.custom`. Call it on a vector inside another such step, or on an array."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(Step(formula))
        self._formula = formula

    def __call__(self, x: Any) -> Any:
        if recording.tape is None:
            return apply(x, self)
        results = [recording.tape.record(operator.pos, x)]
        for function, arguments in self._formula.entries:
            operands = (results[a.position] if isinstance(a, Result) else a for a in arguments)
            results.append(recording.tape.record(function, *operands))
        return results[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        names = {function: name for name, function in FUNCTIONS.items()}
        entries = [
            (names[function], [tuple(a) if isinstance(a, Result) else a for a in arguments])
            for function, arguments in self._formula.entries
        ]
        return _pickles.restore, ("post.custom", self._formula.name, self._formula.digest, entries)

    def __repr__(self) -> str:
        return f"post.custom({self._formula.name})"


def _unpickled(name: str, digest: str, listed: list[tuple[str, list[Any]]]) -> Custom:
    entries = (
        Entry(FUNCTIONS[function], tuple(Result(*a) if isinstance(a, tuple) else a for a in arguments))
        for function, arguments in listed
    )
    return Custom(Formula(name, digest, tuple(entries)))


_pickles.restorers["post.custom"] = _unpickled


def _rehearsed(function: Callable[[Value], Any], dtype: str) -> str:
    with emitting(None, TIERS["generic"]):
        return str(staging.rehearse(function, [staging.VectorType(dtype, 4)]).module)


def _recorded(function: Callable[..., Any]) -> tuple[Entry, ...]:
    entries: list[Entry] = []

    def run(x: Value) -> None:
        outer, tape = recording.tape, Tape(x)
        try:
            recording.tape = tape
            result = function(tape.argument)
        finally:
            recording.tape = outer
        if not isinstance(result, Vector | int | float):
            raise TypeError(f"it must return a vector, but returned {type(result).__name__}")
        tape.record(operator.pos, result)
        entries.extend(tape.entries)

    _rehearsed(run, "float64")
    return tuple(entries)


def _digest(entries: tuple[Entry, ...]) -> str:
    def emit(x: Value) -> None:
        local(x.dtype, x.lanes).write(replay(entries, x))  # the store shows which value is the result

    return hashlib.sha256("".join(_rehearsed(emit, dtype) for dtype in foreign.FLOATS).encode()).hexdigest()[:24]


def _mistake(error: Exception, function: Callable[..., Any], name: str) -> TypeError:
    """The error in a few lines: the user's innermost line, or else the function's first."""
    code = getattr(function, "__code__", None)
    places = [(code.co_filename, code.co_firstlineno)] if code else []
    while places and linecache.getline(*places[0]).lstrip().startswith("@"):
        places[0] = places[0][0], places[0][1] + 1
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            places.append((frame.f_code.co_filename, line))
    if isinstance(error, foreign.NumbaError):
        problem = "an @njit function cannot be called here; leave it a plain Python function"
    else:
        problem = str(error) if type(error) is TypeError else f"{type(error).__name__}: {error}"
    lines = [f"post.custom cannot compile {name}: {problem}"]
    for file, line in places[-1:]:
        lines += [f"  {_ipython.source_name(file)}, line {line}", f"    {linecache.getline(file, line).strip()}"]
    return TypeError("\n".join(lines).rstrip())


def custom(function: Callable[[Any], Any]) -> Custom:
    """Make a step of `post_ops` from a function of one vector, written with operators and `zenjit.simd`.

    The function runs once, now. So the globals and closure variables that it reads keep their present values.
    """
    if isinstance(function, Custom):
        return function
    if not callable(function):
        raise TypeError(f"function must be a function of one vector, got {function!r}")
    function = getattr(function, "py_func", function)  # what an @njit function was made from
    name = getattr(function, "__name__", type(function).__name__)
    code_cache.compiling(lambda: staging.rehearse(lambda: None, []))  # Numba sets itself up on first use
    try:
        entries = _recorded(function)
    except Exception as error:
        mistake = _mistake(error, inspect.unwrap(function), name)
    else:
        return Custom(Formula(name, code_cache.compiling(lambda: _digest(entries)), entries))
    raise mistake
