"""`zj.kernel`: a user's function as a kernel, and its launches."""

from __future__ import annotations

import functools
import inspect
import operator
import struct
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from .._call import _run
from .._tensors.arrays import Abstract, abstract_among, as_destination, is_tensor, note_write
from ..dispatch.machine import settings, system
from ..dispatch.program.operands import name_of
from ..dispatch.runtime import code_cache, pool, tracing
from . import simulated
from .tasks import ARRAY, NONE, NUMBERS, SCALAR, Body, Edition, Refusal, check_array, operator_for, written

_MOST_KEPT = 512  # plans of one kernel, and launches
_MOST_TASKS = 2**62
_FORMS = {np.ndarray: ARRAY, int: "q", float: "d", bool: "?", type(None): NONE}
_state, _arenas, _listeners, _current = pool.state, pool.arenas, tracing.listeners, settings.current
_kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Form:
    """How arguments of certain types become a launch's arrays, the last of which holds its numbers."""

    def __init__(self, forms: str) -> None:
        numbers = [i for i, form in enumerate(forms) if form in NUMBERS]
        self.arrays, self.numbers = (
            _picker([i for i, form in enumerate(forms) if form in (ARRAY, SCALAR)]),
            _picker(numbers),
        )
        self.pack = struct.Struct("".join(forms[i] for i in numbers).replace("?", "q") + "8x").pack  # never empty
        self.latest: tuple[bytes, Any] = b"", None  # numbers, and a tuple of their table

    def table(self, packed: bytes) -> tuple[np.ndarray]:
        self.latest = latest = packed, (np.frombuffer(packed, np.int64),)
        return latest[1]


def _argument(value: Any, name: str) -> Any:
    """A number, None, or an array over the caller's own memory."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise OverflowError(f"{name} is {value}, which does not fit in a kernel's 64 bits")
    if value is None or isinstance(value, bool | Abstract):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if not isinstance(value, np.ndarray) and not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{name} must be an array, a tensor, a number or None, got {type(value).__name__};"
            " a keyword-only parameter takes other constants"
        )
    array = as_destination(value, name)
    if not array.dtype.isnative:
        raise TypeError(f"{name} has dtype {array.dtype.str}, whose bytes are swapped; convert it with astype")
    return array


def _key_of(value: Any, name: str) -> Any:
    """Of a constant, which must not be able to change behind the code that it went into."""
    if isinstance(value, tuple):
        return tuple(_key_of(item, name) for item in value)
    if not isinstance(value, int | float | str | np.generic | np.dtype | np.ufunc | type | FunctionType | None):
        raise TypeError(
            f"{name} is keyword-only, so it is compiled in: it must be a number, a string, a dtype, a function, None"
            f" or a tuple of those; got {type(value).__name__}"
        )
    return type(value), repr(value) if isinstance(value, float | np.generic) else value


def _count(tasks: Any) -> int:
    if isinstance(tasks, tuple):
        raise TypeError("a launch takes one number of tasks; for a grid, split the task's index with divmod")
    if not 0 <= (count := operator.index(tasks)) <= _MOST_TASKS:
        raise ValueError(f"the number of tasks must be from 0 to 2**62, got {count}")
    return count


class Launch:
    """`kernel[tasks]`. Call it with the kernel's arguments after the first, and its constants by keyword."""

    def __init__(self, kernel: Kernel, tasks: int) -> None:
        self.kernel, self.tasks, self.__name__ = kernel, tasks, kernel.__name__

    def __repr__(self) -> str:
        return f"{self.__name__}[{self.tasks}]"

    @property
    def __signature__(self) -> inspect.Signature:
        return self.kernel._signature

    def __call__(self, /, *arguments: Any, **keywords: Any) -> None:
        kernel = self.kernel
        key: Any = None
        plan: Any
        borrowed: Any
        if form := kernel._forms.get((*map(type, arguments),)):
            arrays, edition = form.arrays(arguments), kernel._edition
            key = self.tasks, form, _current(), pool.signature(*((_state,) + arrays))  # noqa: RUF005 - no list
            try:
                if keywords:
                    key += (*keywords.items(), *map(type, keywords.values()))
                plan, packed, (latest, table) = edition.plans.get(key), form.pack(*form.numbers(arguments)), form.latest
                borrowed = plan and not _listeners and not edition.captures.have_changed() and _arenas.pop()
            except (TypeError, IndexError, struct.error):  # the long way says why, or makes an arena
                borrowed = key = None
            if borrowed:  # `pool.run`, without the cost of a call
                table = table if packed == latest else form.table(packed)
                if stopped := pool.launch(*((_state, plan.table) + borrowed + arrays + table)):  # noqa: RUF005
                    raise plan.program.error(pool.stop_in(borrowed[0], stopped))
                _arenas.append(borrowed)
                return
        try:
            self._checked(arguments, keywords, key)
        except Refusal as refusal:  # its traceback would be a page of the compiler's
            problem = str(refusal)
        else:
            return
        raise TypeError(problem)

    def _checked(self, given: tuple[Any, ...], keywords: dict[str, Any], quick_key: Any) -> None:
        """A first launch of its kind, or one with tensors, traced arrays, defaults or listeners."""
        kernel, now = self.kernel, _current()
        originals, arguments, constants = kernel._bind(given, keywords)
        body = kernel._body(arguments, constants)
        form, plans = _Form(body.forms), body.edition.plans
        arrays = (*form.arrays(arguments), *form.table(form.pack(*form.numbers(arguments))))
        if traced := abstract_among(arrays):
            if (places := written(body, arrays[:-1], now.isa)) is None:
                places = {i for i, x in enumerate(arrays) if isinstance(x, Abstract) and x._is_destination()}
            updates = tuple(sorted(places))
            traced[0]._record(operator_for(self.__name__, updates), (body, self.tasks), None, arrays)
            return
        layouts = pool.signature(_state, *arrays)
        if not layouts or not (plan := plans.get(key := (body, self.tasks, now, layouts))):
            every = operator_for(self.__name__, tuple(range(len(arrays) - 1)))
            plan = code_cache.in_default_float_mode(every.plan, now, (body, self.tasks), arrays, None)
            if len(plans) >= _MOST_KEPT:
                plans.clear()
            if layouts:
                plans[key] = plan
        # A key by equality alone must not meet 0.0 and -0.0, or (1,) and (1.0,).
        plain = keywords.keys() <= constants.keys() and all(type(v) in (int, bool, str) for v in keywords.values())
        if layouts and plain and len(given) == len(arguments) and all(type(each) in _FORMS for each in given):
            kernel._forms.setdefault((*map(type, given),), form)
            if quick_key and not now.verbose:
                plans[quick_key] = plan
        try:
            _run(plan, None, arrays)
        finally:
            if tensors := {i: x for i, x in enumerate(form.arrays(originals)) if is_tensor(x)}:
                places = written(body, arrays[:-1], now.isa)
                for i in tensors if places is None else places & tensors.keys():
                    note_write(tensors[i])


class _Simulator:
    """`kernel.simulate[tasks](...)` runs the tasks in order in plain Python, with the current tier's lanes."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __getitem__(self, tasks: int) -> Callable[..., None]:
        return functools.partial(self._run, _count(tasks))

    def _run(self, tasks: int, /, *given: Any, **keywords: Any) -> None:
        _, arguments, constants = self._kernel._bind(given, keywords)
        values = []
        for name, value in zip(self._kernel._signature.parameters, arguments, strict=False):
            if type(value) in (int, float):
                value = np.asarray(value, NUMBERS[_FORMS[type(value)]])
            if isinstance(value, np.ndarray):
                check_array(name, name_of(value.dtype), value.shape, value.strides)
                value = value.view(simulated.Array) if value.ndim else value.view(simulated.Array)[()]
            values.append(value)
        outer, simulated.now.tier = simulated.now.tier, _current().isa
        try:
            with np.errstate(all="ignore"):
                for task in range(tasks):
                    self._kernel._function(task, *values, **constants)
        finally:
            simulated.now.tier = outer


class Kernel:
    """A function under `@zj.kernel`. `kernel[tasks](...)` runs it, and `kernel.simulate[tasks](...)` interprets it."""

    __name__: str

    def __init__(self, function: FunctionType) -> None:
        whole = inspect.signature(function, follow_wrapped=False)
        parameters = list(whole.parameters.values())
        if not function.__code__.co_argcount or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(
                f"kernel {function.__name__} must take the task's index first, and no *arguments or **keywords"
            )
        functools.update_wrapper(self, function)
        self._function, self._signature = function, whole.replace(parameters=parameters[1:])
        self._edition = Edition(function)
        self._forms: dict[tuple[type, ...], _Form] = {}
        self._launches: dict[int, Launch] = {}
        self.simulate = _Simulator(self)
        _kernels.add(self)

    def __getitem__(self, tasks: int) -> Launch:
        if type(tasks) is int and (launch := self._launches.get(tasks)):
            return launch
        if len(self._launches) >= _MOST_KEPT:
            self._launches.clear()
        return self._launches.setdefault(_count(tasks), Launch(self, _count(tasks)))

    __iter__ = None  # or Python would count through `__getitem__` for ever

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError(f"a kernel is launched with its number of tasks: {self.__name__}[tasks](...)")

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}{self._signature}>"

    def __reduce__(self) -> Any:
        """By name, as a function is. One from a script or a notebook needs a pickler that sends functions whole."""
        module = self._function.__module__
        named = module != "__main__" and getattr(sys.modules.get(module), self.__name__, None) is self
        return self.__name__ if named else (kernel, (self._function,))

    def _bind(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The arguments as given and as checked, and the constants."""
        try:
            bound = self._signature.bind(*given, **keywords)
        except TypeError as error:
            raise TypeError(f"kernel {self.__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        return bound.args, tuple(map(_argument, bound.args, bound.arguments)), bound.kwargs

    def _body(self, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Body:
        if self._edition.captures.have_changed():
            self._edition = Edition(self._function)
        forms = "".join((ARRAY if a.ndim else SCALAR) if hasattr(a, "ndim") else _FORMS[type(a)] for a in arguments)
        return self._edition.body(forms, constants, tuple(_key_of(value, name) for name, value in constants.items()))


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel of a `function` written with `zenjit.simd`.

    The function takes a task's index, then arrays and numbers. Its keyword-only parameters are compile-time constants.
    It writes its results into arrays that it is given.

    - `kernel[n](...)` runs it for each index below `n`, side by side on zenjit's threads.
    - `kernel.simulate[n](...)` runs them in order in plain Python, for `print` and a debugger.
    """
    if isinstance(function, Kernel):
        return function
    function = getattr(function, "py_func", function)  # what an @njit function was made from
    if not isinstance(function, FunctionType):
        raise TypeError(f"function must be a plain Python function, got {function!r}")
    return Kernel(function)


def _forget_plans() -> None:
    for each in _kernels:
        each._edition.plans.clear()


# Planning again is what starts the child's own workers.
system.at_fork(after_in_child=_forget_plans)
