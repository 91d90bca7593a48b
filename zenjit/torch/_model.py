"""A graph of ATen operators, read from FX into plain records."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ._sizes import Layout, Size, layout_of, size_of, symbols_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Value:
    layout: Layout | None  # None for all but plain tensors
    maker: Op | None = None
    constant: Any = None  # a tensor that is part of the graph


@dataclass(eq=False)
class Op:
    """Its arguments hold `Value`s and `Size`s. An operator with several results has None for those that nobody uses."""

    target: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Value | None] = field(default_factory=list)
    has_several: bool = False
    common_type: Any = None  # in which a comparison takes its operands

    def __post_init__(self) -> None:
        self.name = name_of(self.target)
        self.is_view = getattr(self.target, "is_view", False) or self.name == "_unsafe_view"
        parts = list(leaves((self.arguments, tuple(self.keywords.values()))))
        self.reads: list[Value] = [part for part in parts if type(part) is Value]
        self._own_symbols = symbols_in(parts)

    @property
    def writes(self) -> list[Value]:
        return [value for value in self.results if value]

    @property
    def symbols(self) -> frozenset[Any]:
        return self._own_symbols.union(*(value.layout.symbols for value in self.reads + self.writes if value.layout))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.target, "tags", ())

    def given(self, value: Callable[[Value], Any], size: Callable[[Size], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Its arguments and keywords, with what these functions give for values and sizes."""

        def filled(item: Any) -> Any:
            kind = type(item)
            if kind is list or kind is tuple:
                return kind(map(filled, item))
            return value(item) if kind is Value else size(item) if kind is Size else item

        return [*map(filled, self.arguments)], {name: filled(item) for name, item in self.keywords.items()}

    def paired(self, made: Any) -> Iterator[tuple[Value, Any]]:
        """Each of its results that is used, with its part of what the operator returned."""
        parts = made if self.has_several else (made,)
        return ((value, parts[n]) for n, value in enumerate(self.results) if value)

    def __str__(self) -> str:
        return str(self.target) if hasattr(self.target, "overloadpacket") else self.name


@dataclass
class Model:
    inputs: list[Any]  # each a `Value` or a number
    ops: list[Op]
    outputs: list[Any]
    bound: dict[Any, tuple[int, str, int]] = field(default_factory=dict)  # each symbol's input, method and axis


def name_of(target: Any) -> str:
    """ATen's operators go by their bare names, whatever the overload."""
    if hasattr(target, "overloadpacket"):
        return str(target.overloadpacket).removeprefix("aten.")
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        for part in item:
            yield from leaves(part)
    else:
        yield item


def needed_for(values: Iterable[Any], ops: Sequence[Op], is_kept: Callable[[Op], bool]) -> list[Op]:
    needed, kept = {value for value in values if type(value) is Value}, []
    for op in reversed(ops):
        if is_kept(op) or needed.intersection(op.writes):
            needed.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _bound(examples: Sequence[Any]) -> dict[Any, tuple[int, str, int]]:
    found: dict[Any, tuple[int, str, int]] = {}
    for n, example in enumerate(examples):
        places = [(size_of(example), "", 0)]
        if layout := layout_of(example):
            places = [(size, "size", axis) for axis, size in enumerate(layout.shape)]
            places += [(size, "stride", axis) for axis, size in enumerate(layout.strides)]
        for size, method, axis in places:
            if type(size) is Size and size.formula.is_Symbol:
                found.setdefault(size.formula, (n, method, axis))
    return found


def _plain(item: Any, known: dict[Any, Any]) -> Any:
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_plain(part, known) for part in item)
    return known[item] if isinstance(item, torch.fx.Node) else size_of(item)


def _base(x: Any) -> Value:
    """What it is a view of."""
    source = x.maker.reads[0] if x.maker and x.maker.is_view else None
    return _base(source) if source and source.layout and x.layout and source.layout.dtype == x.layout.dtype else x


def _op(node: Any, known: dict[Any, Any]) -> Op:
    example = node.meta.get("val")
    arguments = _plain(node.args, known)
    if name_of(node.target) == "as_strided" and (base := _base(arguments[0])) is not arguments[0]:
        arguments = base, *arguments[1:3], size_of(example.storage_offset())  # it counts from the start of the memory
    op = Op(node.target, arguments, {name: _plain(item, known) for name, item in node.kwargs.items()})
    if op.name in ("eq", "ne", "lt", "le", "gt", "ge"):
        sides = (side.meta["val"] if isinstance(side, torch.fx.Node) else side for side in node.args)
        op.common_type = torch.result_type(*(_number_like(side) for side in sides))
    op.has_several = isinstance(example, list | tuple) and all(user.target is operator.getitem for user in node.users)
    if not op.has_several:
        known[node] = Value(layout_of(example), op)
        op.results = [known[node]]
        return op
    op.results = [None] * len(example)
    for user in node.users:
        n = user.args[1]
        known[user] = op.results[n] = op.results[n] or Value(layout_of(example[n]), op)
    return op


def _number_like(side: Any) -> Any:
    """Asking about a symbolic number would tie the graph to its value."""
    size = size_of(side)
    return size.kind() if type(size) is Size else size


def read(module: torch.fx.GraphModule) -> Model:
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    model = Model([], [], [], _bound([node.meta.get("val") for node in inputs]))
    known: dict[Any, Any] = {}
    for node in module.graph.nodes:
        example = node.meta.get("val")
        if node in known:
            continue
        if node.op == "output":
            model.outputs = list(_plain(node.args[0], known))
        elif isinstance(example, _SYMBOLIC) and symbols_in([size_of(example)]) <= model.bound.keys():
            known[node] = size_of(example)
        elif node.op == "placeholder":
            known[node] = Value(layout_of(example))
        elif node.op == "get_attr":
            item = operator.attrgetter(node.target)(module)
            known[node] = Value(layout_of(item), None, item) if isinstance(item, torch.Tensor) else item
        elif name_of(node.target) != "_assert_tensor_metadata":  # tracing has checked it
            model.ops.append(_op(node, known))
    model.inputs = [known[node] for node in inputs]
    return model
