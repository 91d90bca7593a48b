"""TEMPORARY: runs kernels that are not yet in the language. Delete it with its last user."""

# ruff: noqa
# mypy: ignore-errors
from __future__ import annotations
import functools, inspect
from . import lang, simd
from .addresses import Addresses
from .lang import routine
from .lang.closures import Variant
from .lang.words import words_at
from .simd import Pointer, Target, Value

Table = Closure = Rows = Pointer
Kernel = object


def staged(f):
    return f


def call(closure, *arguments):
    return simd.call_c(closure[0], closure, *arguments)


class _Kernel(lang.Kernel):
    def __init__(self, function, elements):
        super().__init__(function, None)
        self.elements = elements
        self.annotations = {
            n: p.annotation.rpartition(".")[2] for n, p in inspect.signature(function).parameters.items()
        }
        self.keywords = self.constants


class _Variant(Variant):
    @property
    def arity(self):
        return len(self.kernel.annotations) - len(self.kernel.keywords)

    def emit(self, closure, *words):
        k = self.kernel
        words = [*words, *(simd.pointer(closure, "int64")[1 + i] for i in range(len(k.keywords)))]

        def typed(n, a, w):
            if a in ("int", "float"):
                return w.view(a + "64")
            return simd.pointer(w, k.elements.get(n, "uint8") if a == "Pointer" else "int64")

        given = {n: typed(n, a, w) for (n, a), w in zip(k.annotations.items(), words)}
        return k.routine(**given)


def kernel(**elements):
    return lambda function: _Kernel(function, elements)


def generator(make):
    @functools.cache
    @functools.wraps(make)
    def generate(tier, *spec):
        made = make(tier, *spec)
        made.name = make.__name__
        return _Variant(made, list(spec))

    return generate


class _Bound(lang.Bound):
    def __getitem__(self, name):
        return (
            self.words[self.variant.kernel.keywords.index(name)] if isinstance(name, str) else super().__getitem__(name)
        )

    @property
    def kernel(self):
        return self.variant


def _old(x):
    if isinstance(x, Addresses):
        return (x.first, x.stride, x.inner_count, *(w for a in x.inner for w in (a.size, a.stride)))
    return [_old(i) for i in x] if type(x) in (list, tuple) else x


def Bound(variant, /, **arguments):
    k = variant.kernel
    assert arguments.keys() == set(k.keywords), (k.name, arguments.keys() ^ set(k.keywords))
    return _Bound(
        variant, [float(arguments[n]) if k.annotations[n] == "float" else _old(arguments[n]) for n in k.keywords]
    )


@routine
def row_address(rows, index):
    address = rows[0]
    for axis in range(rows[2]):
        outer = index // rows[3 + 2 * axis]
        address += (index - outer * rows[3 + 2 * axis]) * rows[4 + 2 * axis]
        index = outer
    return address + index * rows[1]


def row_at(rows, index, dtype):
    return simd.pointer(row_address(rows, index), dtype)
