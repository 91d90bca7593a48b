"""How arguments lie in 64-bit words: those that a planner binds, those of a call, and the records of a `List`.

Each annotation has a form, which checks a value and writes it as words, and inside a kernel reads it back. What
shapes the code rather than the data, such as an element type, goes to `key`, and selects the kernel's variant.
"""

from __future__ import annotations

import functools
import itertools
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Generic, TypeVar

from .. import simd
from ..simd import Pointer, Value
from .records import NUMBERS, Record, Table, annotations_of

_T = TypeVar("_T")
_NO_POINTERS = Value, float, Record


class Form:
    """A constant."""

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        key.append(value)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Any:
        return next(key)


def _described(value: Any) -> str:
    if isinstance(value, Value):
        return f"a vector of {value.dtype}" if value.lanes else f"a {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"


class Late:
    """An integer that a planner binds, but that only the launch knows."""


class _Number(Form):
    def __init__(self, dtype: str) -> None:
        self.dtype, self.real = dtype, dtype == "float64"

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        if isinstance(value, int) or (self.real and isinstance(value, float)):
            words.append(float(value) if self.real else int(value))
        elif isinstance(value, Late) and not self.real:
            words.append(value)
        elif isinstance(value, Value) and not value.lanes and (self.real or not simd.is_float(value.dtype)):
            words.append(value.to(self.dtype))
        else:
            raise TypeError(f"must be {'a number' if self.real else 'an integer'}, got {_described(value)}")

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Value:
        return next(words).view(self.dtype) if self.real else next(words).to(self.dtype)


class _Address(Form):
    """A planner gives an operand, a list of words, or an address. With a fixed element type, None is null."""

    def __init__(self, dtype: str | None) -> None:
        self.dtype = dtype

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        dtype = getattr(value, "dtype", None)
        if isinstance(value, _NO_POINTERS) or not (dtype or self.dtype):
            raise TypeError(f"must be a pointer, got {_described(value)}")
        if self.dtype not in (None, "uint8") and dtype not in (None, self.dtype):
            raise TypeError(f"must point to {self.dtype}, not to {dtype}")
        words.append(value)
        if not self.dtype:
            key.append(dtype)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Pointer:
        return simd.pointer(next(words), self.dtype or next(key))


class Fields(Form):
    """Named values in order: a record's fields, or a function's parameters."""

    def __init__(self, owner: str, annotations: dict[str, Any]) -> None:
        self.owner, self.forms = owner, {name: form_of(annotation) for name, annotation in annotations.items()}

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        for name, form in self.forms.items():
            if form is _INTEGER and type(value[name]) is int:  # most are
                words.append(value[name])
                continue
            try:
                form.write(value[name], words, key)
            except TypeError as error:
                raise TypeError(f"{self.owner}: {name} {error}") from None

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Any:
        return {name: form.read(words, key) for name, form in self.forms.items()}


class _Record(Fields):
    def __init__(self, record: type[Record]) -> None:
        super().__init__(record.__name__, {name: annotations_of(record)[name] for name in record.fields})
        self.record = record

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        if not isinstance(value, self.record):
            raise TypeError(f"must be a {self.owner}, got {_described(value)}")
        fields = {name: getattr(value, name) for name in self.forms} if "_whole" in vars(value) else vars(value)
        super().write(fields, words, key)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Record:
        return self.record(**super().read(words, key))


class _Optional(Form):
    """None is a constant, so the kernel's tests for it cost nothing."""

    def __init__(self, form: Form) -> None:
        self.form = form

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        key.append(Absent if value is None else Present)
        if value is not None:
            self.form.write(value, words, key)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Any:
        return None if next(key) is Absent else self.form.read(words, key)


class Absent:
    """A mark in a key."""


class Present:
    """A mark in a key."""


class _Tuple(Form):
    """Its length is a constant, and its items may differ in type."""

    def __init__(self, form: Form) -> None:
        self.form = form

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        for item in value:
            key.append(Present)
            self.form.write(item, words, key)
        key.append(Absent)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Any:
        return tuple(self.form.read(words, key) for _ in iter(key.__next__, Absent))


class List(Record, Generic[_T]):
    """Records or closures in memory, one after another. A planner gives a Python list, or an int64 operand."""

    table: Table
    form: Form

    def __getitem__(self, index: Any) -> _T:
        return self.form.read(words_at(self.table + index * _width(self.form)), iter(()))

    def __setitem__(self, index: Any, item: _T) -> None:
        for i, word in enumerate(as_words(self.form, item)):
            self.table[index * _width(self.form) + i] = word


class _List(_Address):
    def __init__(self, item: Any) -> None:
        self.dtype, self.item = "int64", item

    def write(self, value: Any, words: list[Any], key: list[Any]) -> None:
        if isinstance(value, list):
            value = words_of(self.item, value)
        super().write(value.table if isinstance(value, List) else value or None, words, key)

    def read(self, words: Iterator[Value], key: Iterator[Any]) -> Any:
        return List(super().read(words, key), form_of(self.item))


def words_of(annotation: Any, items: list[Any]) -> list[Any]:
    """A planner's list, as a `List` lies in memory."""
    words: list[Any] = []
    for item in items:
        form_of(annotation).write(item, words, [])
    return words


def list_at(start: Pointer, annotation: Any) -> List[Any]:
    return List(start.view("int64"), form_of(annotation))


def words_at(start: Pointer) -> Iterator[Value]:
    return (start[i] for i in itertools.count())


def as_words(form: Form, value: Any) -> list[Any]:
    """A value that a kernel holds, as int64 values."""
    words: list[Any] = []
    form.write(value, words, [])
    return [_as_word(word) for word in words]


def _as_word(word: Any) -> Value:
    if isinstance(word, Pointer):
        return simd.address(word)
    real = isinstance(word, float) or getattr(word, "dtype", None) == "float64"
    return simd.convert(word, "float64").view("int64") if real else simd.convert(0 if word is None else word, "int64")


def _width(form: Form) -> int:
    return sum(map(_width, form.forms.values())) if isinstance(form, Fields) else 1


def width_of(annotation: Any) -> int:
    """The words of one item of a `List`."""
    return _width(form_of(annotation))


@functools.cache
def form_of(annotation: Any) -> Form:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in NUMBERS:
        return _Number(NUMBERS[annotation])
    if annotation is Pointer:
        return _Address(None)
    if origin is Annotated and arguments[0] is Pointer:
        return _Address(arguments[1])
    if origin is List:
        return _List(arguments[0])
    if origin is tuple and arguments[-1] is ... and type(form_of(arguments[0])) is not Form:
        return _Tuple(form_of(arguments[0]))
    if origin in (typing.Union, types.UnionType) and type(form := form_of(arguments[0])) is not Form:
        return form if getattr(form, "nullable", False) else _Optional(form)
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return getattr(annotation, "form_of_words", _Record)(annotation)
    return Form()


_INTEGER = form_of(int)
