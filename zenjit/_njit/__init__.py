"""zenjit's operators inside a user's `@numba.njit`.

`typing` gives a call its result type and a `sites.Site`. At run time `kernels/njit_calls.py` finds the call's program
in `table`, or has the site trace one. None of those is loaded until Numba meets an operator or a pack.
"""

from __future__ import annotations

from typing import Any

from numba.extending import typeof_impl

from .._tensors.packed import PackedWeight
from ..kernels.lang import foreign
from .operators import OPERATORS, STEPS


def _signature(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    from . import typing

    return typing.signature(function, arguments, keywords)


def _type_of_pack(weight: PackedWeight, context: Any) -> Any:
    from . import typing

    return typing.type_of_pack(weight)


def install() -> None:
    foreign.type_calls([*OPERATORS.values(), *STEPS.values()], _signature)
    typeof_impl.register(PackedWeight, _type_of_pack)
