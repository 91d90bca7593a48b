"""The 2-way Custom Correlation Coefficient (CCC) of 2-bit genetic codes, as CoMet computes it."""

from __future__ import annotations

from typing import Any

from . import _checks
from ._ops.ccc import pairs

__all__ = ["ccc", "ccc_tally"]
__dir__ = __all__.copy  # leaves out what is only imported


def _pairs(left: Any, right: Any, missing: Any, fields: Any, metric: bool) -> Any:
    missing = _checks.flag(missing, "missing")
    if hasattr(left, "__dask_graph__") or hasattr(right, "__dask_graph__"):
        from ._cluster.ccc_tiles import pairs_by_tile

        return pairs_by_tile(left, right, missing, fields, metric)
    return pairs(left, right, missing, fields, metric)


def ccc_tally(left: Any, right: Any = None, *, missing: bool = False, fields: int | None = None) -> Any:
    """int32 [I, J, 2, 2]: over the fields, the count of `a` bits in `left[i]` times that of `b` bits in `right[j]`.

    Inputs are [vectors, fields] of codes 0..3, or with `fields=n` packed four to a byte, low bits first. `right=None`
    pairs `left` with itself in half the time. With `missing`, code 2 counts for nothing. Dask arrays give a Dask array.
    """
    return _pairs(left, right, missing, fields, metric=False)


def ccc(left: Any, right: Any = None, *, missing: bool = False, fields: int | None = None) -> Any:
    """float64 [I, J, 2, 2]: `4.5 T / sum(T) (1 - 2/3 f_a(left)) (1 - 2/3 f_b(right))` for the tallies `T`.

    `f_a` is the share of `a` bits among a vector's own counted bits. Where a denominator is 0, so is the quotient.
    """
    return _pairs(left, right, missing, fields, metric=True)
