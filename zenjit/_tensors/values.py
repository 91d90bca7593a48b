"""Checks and arithmetic on a few values, which may be at hand now, or only when a `jit` function runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._call import Operator, call
from ..dispatch.planners import checks
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from .arrays import Abstract, abstract_among


def _plan_refusal(plan: Plan, message: str, dtype: str, marks: Operand, values: Operand) -> None:
    def error(word: int) -> ValueError:
        return ValueError(message.format(str(np.array(word, np.int64).view(values.dtype).astype(dtype)[()])))

    checks.require_unmarked(plan, marks, error, values)
    plan.name, plan.why = "check", "the values are known only at run time"


_REFUSAL = Operator("check", "marks values", _plan_refusal)


def refuse(marks: Any, values: Any, message: str) -> None:
    """Raise a ValueError if any mark is set. The first marked value takes the place of `{}` in the message."""
    if isinstance(marks, Abstract):
        wide = {"i": np.int64, "u": np.uint64}.get(values.dtype.kind, np.float64)
        call(_REFUSAL, (message, values.dtype.name), None, marks, values.astype(wide))
    elif marks.any():
        raise ValueError(message.format(str(values[marks].flat[0])))


def number(array: Any) -> Any:
    """An array's one element in float64: a Python float, or else a traced one."""
    return float(array.item()) if type(array) is np.ndarray else array.reshape(()).astype(np.float64)


def vector(*numbers: Any) -> np.ndarray:
    """Of what `number` gives."""
    try:
        return np.array(numbers)
    except TypeError:  # one is traced; asking first would slow every eager call
        like = abstract_among(numbers)[0]
    return np.stack([np.asarray(n, np.float64, like=like) for n in numbers])
