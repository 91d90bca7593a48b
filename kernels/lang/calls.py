"""Calls from a user's `@njit` function to a `Call` closure: their arguments as words, and their results.

The code holds no address, so Numba can cache it. Each call site has a description, from which Python makes its closure
when the site first runs. This module is loaded only when Numba first meets an operator or a pack.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, errors, types, typing
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_constant
from numba.cpython.listobj import ListInstance
from numba.extending import NativeValue, box, make_attribute_wrapper, models, register_model, unbox
from numba.np.arrayobj import populate_array

TypingError = errors.TypingError
TEXT_WORDS = 4  # of a string's characters, which is more than any valid name has
LIST_ITEMS = 8
_WORD = ir.IntType(64)
_TABLE = _WORD.as_pointer()

Form = tuple[Any, ...]  # how one argument lies in the words; see `form_of`


class PackType(types.Type):
    """An object with a `shape`, which compiled code keeps alive and hands on."""

    def __init__(self, element: str, ndim: int) -> None:
        self.element, self.ndim = element, ndim
        super().__init__(f"PackedWeight({element}, {ndim}d)")


@register_model(PackType)
class _PackModel(models.StructModel):
    def __init__(self, manager: Any, kind: PackType) -> None:
        owner, shape = types.MemInfoPointer(types.voidptr), types.UniTuple(types.intp, kind.ndim)
        super().__init__(manager, kind, [("owner", owner), ("object", types.pyobject), ("shape", shape)])


make_attribute_wrapper(PackType, "shape", "shape")


@unbox(PackType)
def _unbox(kind: PackType, given: Any, c: Any) -> Any:
    pack, shape = (
        cgutils.create_struct_proxy(kind)(c.context, c.builder),
        c.pyapi.object_getattr_string(given, "_shape"),
    )
    pack.object, pack.shape = given, c.unbox(types.UniTuple(types.intp, kind.ndim), shape).value
    pack.owner = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.get_null_value(cgutils.voidptr_t), given)
    c.pyapi.decref(shape)
    return NativeValue(pack._getvalue(), is_error=c.pyapi.c_api_error())


@box(PackType)
def _box(kind: PackType, value: Any, c: Any) -> Any:
    given = cgutils.create_struct_proxy(kind)(c.context, c.builder, value).object
    c.pyapi.incref(given)
    c.context.nrt.decref(c.builder, kind, value)
    return given


@lower_constant(PackType)
def _constant(context: Any, builder: Any, kind: PackType, value: Any) -> None:
    raise errors.UnsupportedError("a PackedWeight cannot be a global of an @njit function; pass it as an argument")


class DeferredType(types.Type):
    """A call of the function `maker`, such as `post.add`, that Python makes when it plans."""

    def __init__(self, maker: str, arguments: tuple[tuple[str, Any], ...]) -> None:
        self.maker, self.arguments = maker, arguments
        super().__init__(f"post.{maker}({', '.join(f'{name}={kind}' for name, kind in arguments)})")


@register_model(DeferredType)
class _DeferredModel(models.StructModel):
    def __init__(self, manager: Any, kind: DeferredType) -> None:
        super().__init__(manager, kind, kind.arguments)


def form_of(kind: Any, is_data: Callable[[str], bool], name: str) -> Form:
    """A number goes into the key, unless `is_data` says of its parameter that it is read as an array."""
    if isinstance(kind, types.Array) and isinstance(kind.dtype, types.Number | types.Boolean):
        return "array", kind.dtype.name, kind.ndim, kind.mutable
    if isinstance(kind, PackType):
        return ("pack",)
    if isinstance(kind, DeferredType):
        return "deferred", kind.maker, tuple((n, form_of(k, is_data, f"{kind.maker}.{n}")) for n, k in kind.arguments)
    if isinstance(kind, types.BaseTuple | types.LiteralList):
        return "tuple", tuple(form_of(item, is_data, name) for item in kind.types)
    if isinstance(kind, types.List):
        return "list", form_of(kind.dtype, is_data, name)
    if isinstance(kind, types.Optional):
        return "optional", form_of(kind.type, is_data, name)
    if isinstance(kind, types.NoneType | types.Omitted):
        return "constant", getattr(kind, "value", None)
    if isinstance(kind, types.StringLiteral | types.IntegerLiteral | types.BooleanLiteral):
        return "constant", kind.literal_value
    if isinstance(kind, types.NumberClass | types.DType):
        return "constant", str(kind.dtype)
    if isinstance(kind, types.Integer | types.Float | types.Boolean):
        return ("array", kind.name, 0, False) if is_data(name) else ("number", kind.name)
    if isinstance(kind, types.UnicodeType):
        return ("text",)
    raise TypingError(f"{name} is of type {kind}, which a zenjit operator cannot take inside @njit")


class _Writer:
    """Emits the code that turns arguments into words and addresses."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder
        self.words: list[Any] = []
        self.addresses: list[Any] = []

    def _fields(self, kind: Any, value: Any) -> Any:
        return cgutils.create_struct_proxy(kind)(self.context, self.builder, value)

    def _stored(self, kind: Any, value: Any) -> Any:
        """A zeroed word that starts with the number."""
        word = cgutils.alloca_once_value(self.builder, _WORD(0))
        value = self.context.get_value_as_data(self.builder, kind, value)
        self.builder.store(value, self.builder.bitcast(word, value.type.as_pointer()))
        return word

    def _add_if(self, present: Any, form: Form, kind: Any, value: Any) -> None:
        self.add(form, kind, self.builder.select(present, value, ir.Constant(value.type, None)))

    def add(self, form: Form, kind: Any, value: Any) -> None:
        builder = self.builder
        match form:
            case ("array", _, ndim, _) if isinstance(kind, types.Array):
                array = self.context.make_array(kind)(self.context, builder, value)
                self.words += cgutils.unpack_tuple(builder, array.shape, ndim)
                self.words += cgutils.unpack_tuple(builder, array.strides, ndim)
                self.addresses.append(builder.ptrtoint(array.data, _WORD))
            case ("array", *_):
                self.addresses.append(builder.ptrtoint(self._stored(kind, value), _WORD))
            case ("number", _):
                self.words.append(builder.load(self._stored(kind, value)))
            case ("pack",):
                self.words.append(builder.ptrtoint(self._fields(kind, value).object, _WORD))
            case ("text",):
                self._add_text(self._fields(kind, value))
            case ("tuple", items):
                for i, item in enumerate(items):
                    self.add(item, kind.types[i], builder.extract_value(value, i))
            case ("deferred", _, items):
                for i, (_, item) in enumerate(items):
                    self.add(item, kind.arguments[i][1], builder.extract_value(value, i))
            case ("optional", inner):
                optional = self.context.make_helper(builder, kind, value)
                present = cgutils.as_bool_bit(builder, optional.valid)
                self.words.append(builder.zext(present, _WORD))
                self._add_if(present, inner, kind.type, optional.data)
            case ("list", inner):
                items = ListInstance(self.context, builder, kind, value)
                self.words.append(items.size)
                for i in range(LIST_ITEMS):  # even an empty list has room for one item
                    present = builder.icmp_signed("<", _WORD(i), items.size)
                    self._add_if(present, inner, kind.dtype, items.getitem(builder.select(present, _WORD(i), _WORD(0))))

    def _add_text(self, text: Any) -> None:
        builder, room, width = self.builder, _WORD(8 * TEXT_WORDS), self.builder.zext(text.kind, _WORD)
        nbytes = builder.mul(text.length, width)
        nbytes = builder.select(builder.icmp_signed("<", nbytes, room), nbytes, room)
        copy = _table(builder, [_WORD(0)] * TEXT_WORDS)
        cgutils.raw_memcpy(builder, copy, text.data, nbytes, 1)
        self.words += [width, nbytes, *(_read(builder, copy, i) for i in range(TEXT_WORDS))]


def _table(builder: Any, words: Sequence[Any]) -> Any:
    table = cgutils.alloca_once(builder, _WORD, size=max(len(words), 1))
    for i, word in enumerate(words):
        builder.store(word, builder.gep(table, [_WORD(i)]))
    return table


def _read(builder: Any, table: Any, index: int) -> Any:
    return builder.load(builder.gep(table, [_WORD(index)]))


def _closure(context: Any, builder: Any, make: Callable[[], int]) -> Any:
    """What `make()` gave when this site first ran. It is pickled into the code."""
    kept = cgutils.add_global_variable(builder.module, _WORD, builder.module.get_unique_name("zenjit.site"))
    kept.linkage, kept.initializer = "internal", _WORD(0)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load_atomic(kept, "acquire", 8))):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        function = python.unserialize(python.serialize_object(make))
        with builder.if_then(cgutils.is_not_null(builder, function)):
            made = python.call_function_objargs(function, [])
            python.decref(function)
            with builder.if_then(cgutils.is_not_null(builder, made)):
                builder.store_atomic(python.long_as_longlong(made), kept, "release", 8)
                python.decref(made)
        python.gil_release(gil)
        with builder.if_then(cgutils.is_null(builder, builder.load_atomic(kept, "acquire", 8))):
            context.call_conv.return_exc(builder)
    return builder.inttoptr(builder.load_atomic(kept, "acquire", 8), _TABLE)


def signature(result: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Its parameters are just those given, and the positional ones are named `_0`, `_1` and so on."""
    names = [*(f"_{i}" for i in range(len(arguments))), *keywords]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return typing.signature(result, *arguments, *keywords.values()).replace(pysig=inspect.Signature(parameters))


def lower_deferred(function: Callable[..., Any]) -> None:
    @lower_builtin(function, types.VarArg(types.Any))
    def _(context: Any, builder: Any, given: Any, values: Any) -> Any:
        made = ir.Constant(context.get_value_type(given.return_type), None)
        for i, value in enumerate(values):
            made = builder.insert_value(made, value, i)
        return impl_ret_borrowed(context, builder, given.return_type, made)


def lower_call(function: Callable[..., Any], site_of: Callable[[dict[str, Any]], Any], error: type[Exception]) -> None:
    """`site_of(types by name)` has their `forms`, and the place of `out` or None; called, it makes the closure."""

    @lower_builtin(function, types.VarArg(types.Any))
    def _(context: Any, builder: Any, given: Any, values: Any) -> Any:
        site, kind = site_of(dict(zip(given.pysig.parameters, given.args, strict=True))), given.return_type
        writer, ndim = _Writer(context, builder), getattr(kind, "ndim", 0) if site.out is None else 0
        for argument in zip(site.forms, given.args, values, strict=True):
            writer.add(*argument)
        closure = _closure(context, builder, site)
        result = _table(builder, [_WORD(0), _WORD(0), _WORD(ndim), *[_WORD(0)] * ndim])
        tables = [closure, _table(builder, writer.words), _table(builder, writer.addresses), result]
        tables.append(builder.bitcast(context.nrt.get_nrt_api(builder), _TABLE))
        code = builder.inttoptr(builder.load(closure), ir.FunctionType(_WORD, [_TABLE] * 5).as_pointer())
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.call(code, tables))):
            context.call_conv.return_user_exc(builder, error, ())
        if site.out is not None:
            return impl_ret_borrowed(context, builder, kind, values[site.out])
        if isinstance(kind, types.Array):
            return _array(context, builder, kind, result)
        array = _array(context, builder, types.Array(kind, 0, "C"), result)
        number = builder.load(context.make_array(types.Array(kind, 0, "C"))(context, builder, array).data)
        context.nrt.decref(builder, types.Array(kind, 0, "C"), array)
        return number


def _array(context: Any, builder: Any, kind: Any, result: Any) -> Any:
    """From a result's words: its owner, its data, its number of axes and their lengths."""
    array, itemsize = context.make_array(kind)(context, builder), _WORD(kind.dtype.bitwidth // 8)
    shape, strides = [_read(builder, result, 3 + axis) for axis in range(kind.ndim)], [itemsize]
    for length in shape[::-1]:
        strides.insert(0, builder.mul(strides[0], length))
    owner, data = (
        builder.inttoptr(_read(builder, result, i), f.type) for i, f in enumerate((array.meminfo, array.data))
    )
    populate_array(array, data=data, shape=shape, strides=strides[1:], itemsize=itemsize, meminfo=owner)
    return array._getvalue()
