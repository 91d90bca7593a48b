"""One step for a product's input: the norm that makes it, its rounding, and the products that share it.

The input is rounded once, by the tasks that normalize it, and independent products share a phase. Every kernel is the
one that the node had alone, so no bit changes. No weight is copied, so packs of any formats can be siblings.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ..._call import Operator
from ..._tensors.packed import PackedLayout
from ...dispatch.planners import joins
from ...dispatch.program.fragments import FIRST_SLOT
from ...dispatch.program.operands import replace
from ...dispatch.program.plans import Phase, Plan
from ..nodes import Graph, Node, is_read, is_written
from ..views import View
from .products import PRODUCTS

_NORMS = ("rms_norm", "layer_norm", "fused_add_rms_norm", "fused_layer_norm_add")
_MOST_SIBLINGS = 8  # their closures are copied for each run, and must stay a small part of a fragment


class _Part(NamedTuple):
    operator: Operator
    static: tuple[Any, ...]
    inputs: tuple[int | None, ...]  # among the step's
    waits: bool  # for the parts before it


def _plan(plan: Plan, norm: _Part | None, products: tuple[_Part, ...], *operands: Any) -> None:
    """The operands end with each part's result."""
    results, parts = iter(operands[-len(products) - bool(norm) :]), list[Plan]()

    def phases_of(part: _Part) -> list[Phase]:
        inputs = [None if place is None else operands[place] for place in part.inputs]
        with plan.part(part.operator.name, inputs, next(results)) as own:
            part.operator.planner(own, *part.static, *inputs)
        parts.append(own)
        return own.phases

    before, phases, ends = phases_of(norm) if norm else [], list[Phase](), list[Phase]()
    for product in products:
        if product.waits:
            phases, ends = [*phases, joins.side_by_side(ends)], []
        *early, last = phases_of(product)
        phases, ends = phases + early, [*ends, last]
    if norm:
        phases[0] = joins.by_rows(before.pop(), phases[0])
    plan.phases = [*before, *phases, joins.side_by_side(ends)]
    _describe(plan, parts[0] if norm else None, parts[bool(norm) :])


def _describe(plan: Plan, norm: Plan | None, products: Sequence[Plan]) -> None:
    """As its first product, with the columns of all."""
    first = products[0]
    plan.shown, plan.results, plan.dims = first.shown, first.results, first.dims
    plan.main, plan.name, plan.tile, plan.why = first.main, first.name, first.tile, first.why
    plan.flops = sum(product.flops for product in products)
    if len(products) > 1:
        n, k = sum(product.dims["n"] for product in products), first.dims["k"]
        (shape, dtype), weight = first.results[0], ((n, k) if first.op == "linear" else (k, n), first.shown[1][1])
        plan.shown, plan.results, plan.dims = (
            [first.shown[0], weight],
            [((*shape[:-1], n), dtype)],
            plan.dims | {"n": n},
        )
        plan.why += f"; {len(products)} products share their input"
    if norm:
        plan.why += f"; {norm.op} runs in the tasks that round the input"


@cache
def _operator(name: str, updates: tuple[int, ...]) -> Operator:
    return Operator(name, "x", _plan, updates, takes_results=True)


def _meet(a: Node, b: Node) -> bool:
    """Whether their order matters."""
    pairs = ((a.writes, (*b.reads, *b.writes)), (b.writes, a.reads))
    return any(one.overlaps(other) for writes, views in pairs for one in writes for other in views)


def _can_move(node: Node, start: Node, end: Node) -> bool:
    """Past all the nodes between these two."""
    changed = any(is_written(view, start, end) for view in (*node.reads, *node.writes))
    return not changed and not any(is_read(view, start, end) for view in node.writes)


def _can_be_part(node: Node) -> bool:
    plan = node.plan()
    return bool(plan.phases) and not plan.wrap and (plan.writes_out or not plan.out)


def _is_sibling(node: Node, x: View) -> bool:
    if node.operator.name not in PRODUCTS or node.operator.takes_results or node["left"] or node.inputs[1] != x:
        return False
    is_packed = isinstance(node["right"], PackedLayout) and len(node["right"].shape) == 2
    return is_packed and not node.results[0].overlaps(x) and _can_be_part(node)


def _siblings(graph: Graph, first: Node) -> list[Node]:
    """It takes them out of the graph, so that one may move past another."""
    x, found = first.inputs[1], list[Node]()
    if not x or not _is_sibling(first, x):
        return found
    for node in sorted(x.buffer.readers, key=lambda node: node.position):
        suits = node.position > first.position and node.settings == first.settings and _is_sibling(node, x)
        if suits and len(found) + 1 < _MOST_SIBLINGS and _can_move(node, first, node):
            graph.remove(node)
            found.append(node)
    return found


def _norm_before(product: Node) -> Node | None:
    """The one whose rows the product's first phase rounds."""
    rows = product.plan().phases[0].rows
    if not rows or not rows.source or rows.source.slot < FIRST_SLOT or not rows.source.is_contiguous():
        return None
    x: Any = product.inputs[rows.source.slot - FIRST_SLOT]
    earlier = (node for node in x.buffer.writers if node.position < product.position)
    norm = max(earlier, key=lambda node: node.position, default=None)
    if not norm or norm.operator.name not in _NORMS or norm.settings != product.settings or not _can_be_part(norm):
        return None
    (made,), own = norm.results, norm.plan().phases[-1].rows
    same = made.is_contiguous() and (made.buffer, made.offset, made.dtype, made.size) == (
        x.buffer,
        x.offset,
        x.dtype,
        rows.source.size,
    )
    return norm if same and own and own.total == rows.total and _can_move(norm, norm, product) else None


def _joined(norm: Node | None, products: Sequence[Node]) -> Node:
    nodes = [norm, *products] if norm else products
    inputs = list(dict.fromkeys(view for node in nodes for view in node.reads))

    def part(node: Node, earlier: Sequence[Node] = ()) -> _Part:
        places = tuple(inputs.index(view) if view else None for view in node.inputs)
        return _Part(node.operator, node.static, places, any(_meet(node, other) for other in earlier))

    static = norm and part(norm), tuple(part(node, products[:n]) for n, node in enumerate(products))
    updates = tuple(inputs.index(view) for view in norm.writes[1:]) if norm else ()
    operator, results = _operator(products[0].operator.name, updates), [node.results[0] for node in nodes]
    return replace(products[0], operator=operator, static=static, inputs=inputs, results=results)


def share(graph: Graph) -> None:
    """The last pass: no other knows its steps."""
    for node in graph:
        if node.operator.name not in (*PRODUCTS, "gated_mlp") or not _can_be_part(node):
            continue
        norm, siblings = _norm_before(node), _siblings(graph, node)
        if norm or siblings:
            for part in filter(None, (norm, node)):
                graph.remove(part)
            graph.add(_joined(norm, [node, *siblings]))
