"""A whole layer of gated experts: sort the slots, multiply by gate and up, multiply by down, and sum each token's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ....kernels.experts.groups import Destination, Source
from ....kernels.post_ops import Step
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..elementwise import Chain
from ..gemm.inputs import prepare
from ..gemm.methods import Input
from ..gemm.products import Product
from ..gemm.sides import float_product
from ..tensors import Tensor
from . import groups, moe
from .groups import AT_START, Load, Work


class Experts(NamedTuple):
    """Stacks of weights, or one expert's. The biases are [E, N] either way."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Operand | None
    down_bias: Operand | None
    activation: str
    schedule: str
    precision: str
    dynamic: bool  # inputs are quantized on the fly


def _dense(plan: Plan, x: Operand, compute: str) -> Operand:
    return elementwise.contiguous(plan, elementwise.converted(plan, x, compute), 0)


def layer(
    plan: Plan,
    x: Tensor,
    experts: Experts,
    ids: Operand | None,
    mix: Operand | None,
    out: Operand,
    chain: Chain,
    compute: str,
) -> None:
    """Without `ids` there is one expert. If `out` has an axis more than `x`, it gets each slot's output unsummed."""
    count, (width, inner) = math.prod(experts.down.shape[:-2]), experts.down.shape[-2:]
    tokens, top_k = math.prod(x.shape[:-1]), ids.shape[-1] if ids else 1
    if ids:
        ids, mix = elementwise.contiguous(plan, ids, 0), mix and _dense(plan, mix, compute)
    elif experts.down_bias:
        bias = experts.down_bias.view((width,)).broadcast_to(out.shape, "down_bias")
        chain = Chain((Step("add", 1),), (bias,)).then(chain)
    finish = elementwise.epilogue(plan, compute, compute, out, chain)

    chunks = moe.Chunks(plan, tokens, top_k * (inner + width) + width)
    first, source = _first_product(plan, x, experts, compute, chunks, top_k)
    slots = chunks.size * top_k
    load = Load(max(slots, 1), max(min(count, slots), 1), chunks.size)
    runs, order, places = moe.sort(plan, ids, count, load, chunks)
    hidden, why = plan.temporary((slots, inner), compute), "the experts have no hidden units"
    if inner:
        gate = moe.gated(plan, hidden, experts.gate_up_bias, experts.activation)
        why = groups.multiply(plan, [Work(first, source.replace(tokens=order), gate)], runs, load, experts.schedule)

    second, source = _second_product(plan, hidden, experts, x.dtype)
    destination = Destination(finish, chunks.chunk.start)
    if places:
        values = plan.temporary((slots, width), compute)
        destination = groups.destination(plan, compute, compute, values, experts.down_bias, Chain())
    why_down = groups.multiply(plan, [Work(second, source, destination)], runs, load, experts.schedule)
    first.describe(max(slots // load.experts, 1), why if why == why_down else f"gate_up has {why}; down has {why_down}")
    if places:
        outputs, terms = (top_k, 1) if out.ndim > len(x.shape) else (1, top_k)
        moe.weighted_sum(plan, values, places, mix, chunks.chunk, moe.Sums(chunks.size, outputs, terms), finish)
    chunks.close()


def _first_product(
    plan: Plan, x: Tensor, experts: Experts, compute: str, chunks: moe.Chunks, top_k: int
) -> tuple[Product, Source]:
    """Floats are prepared a chunk at a time; anything else whole, as in `linear`. It begins the chunks' loop."""
    if floats := x.plain and x.is_float and elementwise.contiguous(plan, x.plain):
        chunks.begin()
        x = replace(x, plain=chunks.in_hand(floats))
    product, rows = float_product(
        plan, x, experts.gate_up, "linear", compute, experts.precision, experts.dynamic, top_k
    )
    if not floats:
        chunks.begin()
    return product, groups.in_order(rows, AT_START if floats else chunks.chunk.start)


def _second_product(plan: Plan, hidden: Operand, experts: Experts, input_type: str) -> tuple[Product, Source]:
    """A bfloat16 input lets the hidden values round to it too, where that gives a faster dot step."""
    dtype = "bfloat16" if input_type == "bfloat16" else hidden.dtype
    a = Input(dtype, "dynamic" if experts.dynamic else "float", experts.precision)
    weight = experts.down.weight("linear")
    product = Product(plan, a, weight, hidden.dtype, hidden.shape[0] // max(weight.matrices.size, 1))
    return product, groups.in_order(prepare(product, hidden))


def sum_slots(
    plan: Plan, slots: Operand, places: Operand, mix: Operand | None, out: Operand, chain: Chain, compute: str
) -> None:
    """The last step alone, for slots that were computed elsewhere."""
    tokens, finish = math.prod(out.shape[:-1]), elementwise.epilogue(plan, compute, compute, out, chain)
    values, mix = _dense(plan, slots, compute), mix and _dense(plan, mix, compute)
    moe.weighted_sum(plan, values, places, mix, moe.whole(tokens), moe.Sums(tokens, 1, places.shape[-1]), finish)
