"""Records: named groups of run-time values, with methods."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from ..simd import Pointer

_T = TypeVar("_T")

# Annotations of fields and parameters. `int`, `float` and `bool` are numbers known at run time. A plain `Pointer` has
# the element type of what it is given, and so does a `Value`. Any other type is a constant of the compiled code.
Bytes: TypeAlias = Annotated[Pointer, "uint8"]
Table: TypeAlias = Annotated[Pointer, "int64"]
Constant: TypeAlias = Annotated[_T, "constant"]  # for a number

NUMBERS = {int: "int64", float: "float64", bool: "bool"}


class Record:
    """Subclasses annotate their fields. A record costs nothing: it is its fields, in registers or in words.

    A planner builds one from numbers and operands, and a kernel from its own values.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.fields = (*cls.fields, *cls.__annotations__)
        own = {name: vars(cls)[name] for name in cls.fields if name in vars(cls)}
        cls._defaults = cls._defaults | own
        for name in own:  # or they would hide the fields from `__getattr__`
            delattr(cls, name)

    def __init__(self, *values: Any, **named: Any) -> None:
        own = self.__dict__
        own.update(zip(self.fields, values, strict=False))
        if len(values) == len(self.fields) and not named:  # the usual case, and planners make many records
            return
        own.update(named)
        if len(own) != len(values) + len(named) or (self._defaults | own).keys() != set(self.fields):
            raise TypeError(f"{type(self).__name__} has the fields {self.fields}, got {len(values)} and {list(named)}")
        own.update(self._defaults | own)

    if not typing.TYPE_CHECKING:
        __iter__ = None  # or Python would count through a `__getitem__` for ever

        def __getattr__(self, name: str) -> Any:
            """A record that comes from Numba is whole, and is taken apart only as far as it is used."""
            if name not in self.fields:
                raise AttributeError(f"a {type(self).__name__} has no {name}")
            return self.__dict__["_whole"].member(self.fields.index(name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise TypeError(f"a {type(self).__name__} cannot change; replace({name}=...) makes another")

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self.fields if name not in changes}, **changes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.fields)})"


# Of a record class or a function.
annotations_of: Callable[[Any], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)
