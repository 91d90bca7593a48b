"""`post.custom`: a user's function as a step of a chain."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from .. import _pickles
from .._chains import PostOp
from .._ops.elementwise import apply
from ..dispatch.runtime import code_cache
from ..kernels.formulas import expression
from ..kernels.formulas.steps import Recorded
from ..kernels.lang import foreign, staging
from ..kernels.post_ops import Step
from . import vectors
from .faults import at_line
from .old_pickles import Formula, replayed  # those pickles look for `Formula` in this module

_LIBRARIES = ("zenjit", "numpy", "numba", "llvmlite")  # a mistake is never on one of their lines


class Custom(PostOp):
    """A step made by `post.custom`. Call it on a vector inside another such step, or on an array."""

    def __init__(self, recorded: Recorded) -> None:
        super().__init__(Step(recorded))
        self._recorded = recorded

    def __call__(self, x: Any) -> Any:
        return vectors.inlined(self._recorded, x) if vectors.is_recording() else apply(x, self)

    def __reduce__(self) -> tuple[Any, ...]:
        step = self._recorded
        terms = [tuple(term) for term in step.formula.terms]
        return _pickles.restore, ("post.custom formula", step.name, terms, step.formula.outputs, step.numbers)

    def __setstate__(self, state: tuple[dict[str, Formula], Any]) -> None:
        """Only the pickles of release 0.1.0 have a state."""
        old = state[0]["_formula"]
        Custom.__init__(self, _from_calls(old.name, "", old.entries)._recorded)

    def __repr__(self) -> str:
        return f"post.custom({self._recorded.name})"


def _from_terms(name: str, terms: list[tuple[Any, ...]], outputs: tuple[int, ...], numbers: Any) -> Custom:
    return Custom(Recorded.of(name, expression.Formula(tuple(expression.Term(*t) for t in terms), outputs), numbers))


def _from_calls(name: str, digest: str, entries: Any) -> Custom:
    return Custom(vectors.recorded(lambda x: replayed(entries, x), name))


_pickles.restorers.update({"post.custom formula": _from_terms, "post.custom": _from_calls})


def _mistake(error: Exception, function: Callable[..., Any], name: str) -> TypeError:
    """The error in a few lines: the user's innermost line, or else the function's first."""
    code = getattr(function, "__code__", None)
    places = [(code.co_filename, code.co_firstlineno)] if code else []
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            places.append((frame.f_code.co_filename, line))
    if isinstance(error, foreign.NumbaError):
        problem = "an @njit function cannot be called here; leave it a plain Python function"
    else:
        problem = str(error) if type(error) is TypeError else f"{type(error).__name__}: {error}"
    problem = f"post.custom cannot compile {name}: {problem}"
    return TypeError(at_line(problem, *places[-1]) if places else problem)


def custom(function: Callable[[Any], Any]) -> Custom:
    """Make a step of `post_ops` from a `function` of one vector, written with operators, ufuncs and `zenjit.simd`.

    The function runs once, now. So the globals and closure variables that it reads keep their present values.
    """
    if isinstance(function, Custom):
        return function
    if not callable(function):
        raise TypeError(f"function must be a function of one vector, got {function!r}")
    function = getattr(function, "py_func", function)  # what an @njit function was made from
    name = getattr(function, "__name__", type(function).__name__)
    # The function may call Numba, whose first use must not be interrupted.
    code_cache.compiling(lambda: staging.rehearse(lambda: None, []))
    try:
        return Custom(vectors.recorded(function, name))
    except Exception as error:
        mistake = _mistake(error, inspect.unwrap(function), name)
    raise mistake
