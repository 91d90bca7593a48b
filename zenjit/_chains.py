"""From `post_ops=` to the chain that an epilogue runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _checks
from ._arrays import as_array
from .dispatch.elementwise import Chain
from .dispatch.operands import Operand
from .kernels.post_ops import ACTIVATIONS, Step

Steps = tuple[Step, ...]


class PostOp:
    """One step of `post_ops`, made by a function of `zenjit.post`."""

    __slots__ = ("arrays", "steps")

    def __init__(self, step: Step, arrays: tuple[Any, ...] = ()) -> None:
        self.steps, self.arrays = (step,), arrays

    def __repr__(self) -> str:
        shown = (repr(a.item()) if a.ndim == 0 else f"{a.dtype}{list(a.shape)}" for a in map(np.asarray, self.arrays))
        return f"post.{self.steps[0]}({', '.join(shown)})"


_NAMED = {name: PostOp(Step(name)) for name in ACTIVATIONS}
_BINARY = {name: Step(name, 1) for name in ("add", "mul")}


def with_operand(name: str, array: Any) -> PostOp:
    if type(array) is not np.ndarray:
        array = as_array(array, f"the operand of post.{name}")
    return PostOp(_BINARY[name], (array,))


def _step(item: Any) -> PostOp:
    if isinstance(item, PostOp):
        return item
    if not isinstance(item, str):
        raise TypeError(f"post_ops must hold names, or steps from zenjit.post such as post.add(array); got {item!r}")
    return _NAMED.get(item) or _NAMED[_checks.one_of(item, "a name in post_ops", list(_NAMED))]


def resolve(post_ops: Any) -> tuple[Steps, tuple[Any, ...]]:
    """The steps, which are a static argument of the call, and their arrays."""
    if type(post_ops) is not tuple and type(post_ops) is not list:
        if post_ops is None:
            return (), ()
        if isinstance(post_ops, str | PostOp) or not isinstance(post_ops, Sequence):
            one = _step(post_ops)
            return one.steps, one.arrays
    steps: Steps = ()
    arrays: tuple[Any, ...] = ()
    for item in post_ops:
        one = _step(item)
        steps += one.steps
        arrays += one.arrays
    return steps, arrays


def chain(shape: Sequence[int], steps: Steps, operands: Sequence[Operand], bias: Operand | None = None) -> Chain:
    """The checked chain for a result of this shape: the bias, then the steps."""
    names = [f"the operand of post.{step} in post_ops" for step in steps for _ in range(step.operands)]
    if bias:
        steps, operands, names = (_BINARY["add"], *steps), (bias, *operands), ["bias", *names]
    return Chain(
        steps, tuple(_checks.numbers(o, n).broadcast_to(shape, n) for o, n in zip(operands, names, strict=True))
    )
