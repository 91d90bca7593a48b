"""From `post_ops=` to the chain that an epilogue runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _checks, _pickles
from ._tensors.arguments import arguments
from ._tensors.arrays import Abstract, as_array
from ._tensors.quantized import QuantizedArray
from .dispatch.planners.elementwise import Chain
from .dispatch.program.operands import Operand
from .dispatch.program.plans import Plan
from .kernels.post_ops import ACTIVATIONS, Step
from .kernels.quant.codes import FOUR_BIT, INTEGER_CODES
from .kernels.quant.quantization import encode
from .kernels.simd import Value

Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Quantizing:
    """The formula of `post.quantize`."""

    code: str

    def __call__(self, x: Value, scale: Value, zero_point: Value) -> Value:
        return encode(x, scale, zero_point, self.code)

    def __str__(self) -> str:
        return f"quantize to {self.code}"

    def wrap(self, codes: np.ndarray, arrays: Sequence[Any]) -> QuantizedArray:
        """The result, given the call's arrays, which end with this step's."""
        scale, zero_point = arrays[-2:]
        if "float" in self.code or not (isinstance(zero_point, Abstract) or zero_point.any() or self.code[0] == "u"):
            zero_point = None
        if scale.size == 1:
            return QuantizedArray._trusted(codes, scale, zero_point, None, self.code)
        return QuantizedArray(codes.astype(self.code, copy=False), scale, zero_point)


class PostOp:
    """One step of `post_ops`, made by a function of `zenjit.post`."""

    __slots__ = ("arrays", "steps")

    def __init__(self, step: Step, arrays: tuple[Any, ...] = ()) -> None:
        self.steps, self.arrays = (step,), arrays

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + sum(getattr(array, "nbytes", 0) for array in self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        formula, operands = self.steps[0]
        if isinstance(formula, Quantizing):
            return _pickles.restore, ("post.quantize", formula.code, self.arrays)
        return _pickles.restore, ("post", formula, operands, self.arrays)

    def __repr__(self) -> str:
        shown = (
            repr(a.item()) if isinstance(a, np.ndarray) and a.ndim == 0 else f"{a.dtype}{list(a.shape)}"
            for a in self.arrays
        )
        return f"post.{self.steps[0]}({', '.join(shown)})"


_pickles.restorers["post"] = lambda formula, operands, arrays: PostOp(Step(formula, operands), arrays)
_pickles.restorers["post.quantize"] = lambda code, arrays: PostOp(Step(Quantizing(code), 2), arrays)

_NAMED = {name: PostOp(Step(name)) for name in ACTIVATIONS}
_RESOLVED = {name: (step.steps, step.arrays) for name, step in _NAMED.items()}
_ZERO = np.zeros((), np.int32)
_BINARY = {name: Step(name, 1) for name in ("add", "mul")}


def with_operand(name: str, array: Any) -> PostOp:
    if type(array) is QuantizedArray:
        layout, (codes, scale, zero_point, offset, group_index) = arguments(array)
        broadcasts = all(n in (1, size) for n, size in zip(scale.shape, array.shape, strict=True))
        if broadcasts and offset is None and group_index is None and layout.code not in FOUR_BIT:
            return PostOp(Step(f"{name}_quantized", 3), (codes, _ZERO if zero_point is None else zero_point, scale))
    if type(array) is not np.ndarray:
        array = as_array(array, f"the operand of post.{name}")
    return PostOp(_BINARY[name], (array,))


def _step(item: Any) -> PostOp:
    if isinstance(item, PostOp):
        return item
    if not isinstance(item, str):
        raise TypeError(
            f"post_ops must hold names, steps such as post.add(array), or @post.custom functions; got {item!r}"
        )
    return _NAMED.get(item) or _NAMED[_checks.one_of(item, "a name in post_ops", list(_NAMED))]


def resolve(post_ops: Any) -> tuple[Steps, tuple[Any, ...]]:
    """The steps, which are a static argument of the call, and their arrays."""
    kind = type(post_ops)
    if kind is str and post_ops in _RESOLVED:
        return _RESOLVED[post_ops]
    if kind is PostOp:
        return post_ops.steps, post_ops.arrays
    if kind is not tuple and kind is not list:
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


def result(
    plan: Plan, shape: Sequence[int], steps: Steps, dtype: Any, default: str, contiguous_from: int = -1
) -> tuple[Operand, str]:
    """Declare the result of a chain whose arrays come last in the call. Also gives the arithmetic's type."""
    last = steps[-1].formula if steps else None
    if any(isinstance(step.formula, Quantizing) for step in steps[:-1]):
        raise ValueError("post.quantize must be the last step of post_ops")
    if not isinstance(last, Quantizing):
        out = plan.result(shape, _checks.result_type(plan, dtype, default), contiguous_from)
        return out, _checks.compute_type(out.dtype)
    if plan.out:
        raise ValueError("out cannot be given with post.quantize, whose result is a new QuantizedArray")
    _checks.result_type(plan, dtype, last.code, [last.code])
    plan.wrap = last.wrap
    return plan.result(shape, INTEGER_CODES.get(last.code, last.code)), "float32"


def chain(shape: Sequence[int], steps: Steps, operands: Sequence[Operand], bias: Operand | None = None) -> Chain:
    """The checked chain for a result of this shape: the bias, then the steps."""
    names = [f"the operand of post.{step} in post_ops" for step in steps for _ in range(step.operands)]
    if bias:
        steps, operands, names = (_BINARY["add"], *steps), (bias, *operands), ["bias", *names]
    return Chain(
        steps, tuple(_checks.numbers(o, n).broadcast_to(shape, n) for o, n in zip(operands, names, strict=True))
    )
