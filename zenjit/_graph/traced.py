"""`Traced`: what a function's arrays are while `jit` runs it. NumPy's protocols turn each use into a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from .._call import Operator
from .._keys import current_value
from .._tensors.arrays import Abstract, as_array
from ..dispatch.machine import settings
from .errors import Untraceable, users_line, written_constant
from .nodes import Graph, Node, plan_for
from .views import View, fresh

# What stands for each of NumPy's functions and ufuncs, and for each method of an array by name; see `functions/`.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*keys: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        IMPLEMENTATIONS.update(dict.fromkeys(keys, function))
        return function

    return register


def unsupported(name: str) -> Untraceable:
    return Untraceable(name, "Write it with the functions that jit knows, or call it outside the function.")


def _needs_values(what: str, remedy: str) -> Any:
    def refuse(self: Traced, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Untraceable(f"{what}, since an array has no values until the program runs", remedy)

    return refuse


def _in_place(name: str) -> Any:
    """For a scalar, Python then falls back on the plain operator."""
    inherited = getattr(np.lib.mixins.NDArrayOperatorsMixin, f"__i{name}__")
    return lambda self, other: NotImplemented if self._is_scalar else inherited(self, other)


class Traced(Abstract, np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_graph", "_is_scalar", "_view")

    def __init__(self, graph: Graph, view: View, is_scalar: bool = False) -> None:
        """With `is_scalar`, it stands for a NumPy scalar, which nothing can write to."""
        self._graph, self._view, self._is_scalar = graph, view, is_scalar

    shape = property(lambda self: self._view.shape)
    strides = property(lambda self: self._view.strides)
    dtype = property(lambda self: np.dtype(self._view.dtype))
    ndim = property(lambda self: self._view.ndim)
    size = property(lambda self: self._view.size)
    itemsize = property(lambda self: self._view.itemsize)
    nbytes = property(lambda self: self._view.nbytes)
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real)
    imag = property(np.imag)
    device = "cpu"

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "truediv"))
    __ifloordiv__, __imod__, __ipow__, __ilshift__ = map(_in_place, ("floordiv", "mod", "pow", "lshift"))
    __irshift__, __iand__, __ior__, __ixor__ = map(_in_place, ("rshift", "and", "or", "xor"))

    def __pow__(self, exponent: Any) -> Any:
        is_square = type(exponent) is int and exponent == 2 and not self._is_scalar  # its types are not `power`'s
        return np.square(self) if is_square else super().__pow__(exponent)

    def __round__(self, digits: int | None = None) -> Any:
        return self.__int__() if digits is None else self.round(digits)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)})"

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return IMPLEMENTATIONS["getitem"](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        IMPLEMENTATIONS["setitem"](self, index, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name not in IMPLEMENTATIONS:
            raise unsupported(f"an array's {name}")
        return IMPLEMENTATIONS[name].__get__(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and ufunc in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[ufunc](*inputs, **keywords)
        if ("ufunc", method) not in IMPLEMENTATIONS:
            raise unsupported(f"np.{ufunc.__name__}.{method}")
        return IMPLEMENTATIONS["ufunc", method](ufunc, *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if ("like", function) in IMPLEMENTATIONS:  # NumPy has taken `like=self` out of the keywords
            return IMPLEMENTATIONS["like", function](self._graph, *arguments, **keywords)
        if function not in IMPLEMENTATIONS:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return IMPLEMENTATIONS[function](*arguments, **keywords)

    __bool__ = _needs_values("a branch on an array", "Use np.where, or pass the choice as a Python value.")
    __int__ = __float__ = __complex__ = item = tolist = _needs_values(
        "a conversion to a Python number", "Keep it an array, or return it and convert it outside."
    )
    __index__ = _needs_values(
        "an array as a size or a slice's bound, or as an index of a list or of an array that the function made",
        "Pass a size as a Python int. Index with start + np.arange(count), into np.asarray(table, like=index).",
    )
    __array__ = _needs_values(
        "a conversion to a plain array, as by np.asarray, or by indexing or assigning to one that the function made",
        "Use the array as it is. Make the other from it: np.zeros_like(x, shape=...), or np.asarray(table, like=x).",
    )

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        raise Untraceable(problem, remedy)

    def _is_destination(self) -> bool:
        return self._view.writeable and not self._view.buffer.constant and not self._is_scalar

    def _overlaps(self, other: Any) -> bool:
        return self._view.overlaps(other._view)

    def _derived(self, value: Any, key: Hashable, make: Callable[[np.ndarray], Any]) -> Any:
        view = view_in(self._graph, value)
        if not (constant := view.buffer.constant):
            return None
        place = constant.key, view.offset, view.layout
        return self._graph.constants.derived((key, place), lambda: make(constant.read(view)))

    def _record(self, operator: Operator, static: tuple[Any, ...], out: Any, arrays: Any) -> Any:
        """A call of one of zenjit's operators."""
        graph, static = self._graph, tuple(map(current_value, static))
        inputs = [None if array is None else view_in(graph, array) for array in operator.inputs(arrays)]
        for place in operator.updates:
            destination(arrays[place])
        plan = plan_for(operator, settings.current(), static, inputs, None if out is None else destination(out))
        if out is not None:  # it is no longer there to give the result its type
            static = _with_dtype(operator, static, out)
        results = add_node(graph, operator, static, inputs, [fresh(shape, dtype.name) for shape, dtype in plan.results])
        if out is not None:
            out[...] = results[0]
            return out
        if plan.wrap:
            return plan.wrap(results[0], arrays)  # type: ignore[arg-type]
        return results[0] if len(results) == 1 else tuple(results)


def _with_dtype(operator: Operator, static: tuple[Any, ...], out: Traced) -> tuple[Any, ...]:
    return Node(operator, static, (), (), settings.current()).static_with(dtype=out.dtype.name)


def graph_of(*values: Any) -> Graph:
    return next(value._graph for value in values if isinstance(value, Traced))


def view_in(graph: Graph, value: Any) -> View:
    """Of a traced array, or of anything array-like as a constant."""
    if not isinstance(value, Traced):
        value = as_array(value, "an operand")
        if not isinstance(value, Traced):  # as the values of a QuantizedArray may be
            return graph.constants.view(value)
    if value._graph is not graph or not graph.is_open:
        raise Untraceable("an array that is left over from another trace", "Return it, or pass it as an argument.")
    if mirror := graph.mirrors.get(value._view.buffer):
        mirror.before_use()
    return value._view


def lifted(graph: Graph, value: Any) -> Traced:
    return Traced(graph, view_in(graph, value), getattr(value, "_is_scalar", isinstance(value, np.generic)))


def destination(value: Any) -> View:
    """The view of an array that is about to be written."""
    if not isinstance(value, Traced) or value._view.buffer.constant:
        raise written_constant()
    if value._is_scalar:
        raise TypeError("a NumPy scalar cannot be written to")
    if not value._view.writeable:
        raise ValueError("the destination is not writable")
    return view_in(value._graph, value)


def add_node(graph: Graph, operator: Operator, static: Any, inputs: Any, results: list[View]) -> list[Traced]:
    node = graph.add(Node(operator, static, inputs, results, settings.current(), graph.origin or users_line()))
    for view in node.writes if graph.mirrors else ():
        if mirror := graph.mirrors.get(view.buffer):
            mirror.after_write()
    return [Traced(graph, view) for view in results]
