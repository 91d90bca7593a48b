"""The one name that zenjit's pickles hold, `zenjit._pickles.restore`, so that everything else is free to move."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

# Pickles of release 0.1.0 name modules instead. These have moved since.
_MOVED = {
    "_quantized.array": "_tensors.quantized",
    "_weights.packed": "_tensors.packed",
    "_custom.tape": "_custom.old_pickles",
}

restorers: dict[str, Callable[..., Any]] = {}  # a kind's name and arguments must never change


def restore(kind: str, *state: Any) -> Any:
    return restorers[kind](*state)


def alias_moved_modules() -> None:
    sys.modules.update({f"zenjit.{old}": sys.modules[f"zenjit.{new}"] for old, new in _MOVED.items()})
