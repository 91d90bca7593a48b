"""The 2-way Custom Correlation Coefficient (CCC) of 2-bit genetic codes, as CoMet computes it."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from . import _checks
from ._files import plink
from ._ops import ccc as local
from ._ops import genotypes
from ._ops.ccc import Codes
from ._tensors.arrays import abstract_among, as_array, freeze
from ._tools.notebook import progress
from .kernels.genomics.codes import Coding

__all__ = ["Genotypes", "ccc", "ccc_pairs", "ccc_tally", "from_dosages", "read_bed"]
__dir__ = __all__.copy  # leaves out what is only imported


class Genotypes:
    """Read-only codes of [markers, people], packed four to a byte. `from_dosages` and `read_bed` make them.

    An index picks markers. `np.asarray` gives the codes: 0, 1 and 3 for dosages 0, 1 and 2, and 2 where one is missing.
    It has `shape`; `fields`, the number of people; `missing`, whether any is; and the markers' `names`, or None.
    """

    def __init__(
        self, packed: Any, fields: int, inverted: bool, names: np.ndarray | None, missing: bool | None = None
    ) -> None:
        local.checked(packed, "packed", False, _checks.integer(fields, "fields", 0))
        freeze(packed, names)
        self._packed, self._fields, self._inverted = packed, fields, inverted
        self._names, self._missing = names, missing

    @property
    def fields(self) -> int:
        """The number of people."""
        return self._fields

    @property
    def names(self) -> np.ndarray | None:
        """The markers' names, if a file gave them."""
        return self._names

    @property
    def missing(self) -> bool:
        """Whether any genotype is missing. The first time, it reads them all."""
        if self._missing is None:
            self._missing = genotypes.any_missing(self._packed, self._fields, self._inverted)
        return self._missing

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._fields

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, markers: Any) -> Genotypes:
        if isinstance(markers, int | np.integer):
            markers = [markers]
        if not isinstance(markers, slice) and (isinstance(markers, tuple) or np.ndim(markers) != 1):
            raise IndexError("Genotypes take one index, of markers: a number, a slice, a list or a mask")
        names = None if self._names is None else self._names[markers]
        known = self._missing if _is_dask(self._packed) or not self._missing else None
        return Genotypes(self._packed[markers], self._fields, self._inverted, names, known)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Genotypes are packed, so their codes need a copy")
        of_byte = (np.arange(256)[:, None] >> [0, 2, 4, 6] & 3 ^ 3 * self._inverted).astype(dtype or np.uint8)
        return of_byte[np.asarray(self._packed)].reshape(len(self), 4 * self._packed.shape[1])[:, : self._fields]

    def to_dask(self, chunks: Any = "auto") -> Genotypes:
        """The same genotypes with `chunks` markers to a chunk, for which the functions here return Dask arrays."""
        from ._cluster.ccc_tiles import in_bands

        if isinstance(chunks, tuple) and len(chunks) == 2 and chunks[1] in (-1, None):  # as for a Dask array
            chunks = chunks[0]
        packed = self._packed.rechunk({0: chunks}) if _is_dask(self._packed) else in_bands(self._packed, chunks)
        return Genotypes(packed, self._fields, self._inverted, self._names, self.missing)

    def __reduce__(self) -> tuple[Any, ...]:
        return Genotypes, (self._packed, self._fields, self._inverted, self._names, self._missing)

    def __repr__(self) -> str:
        return f"Genotypes({len(self)} markers, {self._fields} people{', on Dask' * _is_dask(self._packed)})"


def from_dosages(array: Any) -> Genotypes:
    """`Genotypes` from an `array` [markers, people] of an allele's counts: 0, 1 or 2.

    Negative, NaN or masked means missing.
    """
    return Genotypes(*genotypes.packed_dosages(array), False, None)


def read_bed(path: str | os.PathLike[str]) -> Genotypes:
    """Map the PLINK 1 `.bed` file at `path`, with its `.bim` and `.fam`, as `Genotypes`. Dosages count allele 1."""
    packed, people, names = plink.read(path)
    return Genotypes(packed, people, True, names)


def _is_dask(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")


def _codes(given: Any, name: str, missing: bool, fields: Any) -> Codes:
    if isinstance(given, Genotypes):
        if fields is not None and _checks.integer(fields, "fields", 0) != given.fields:
            raise ValueError(f"fields is {fields}, but {name} has {given.fields} people; Genotypes need no fields=")
        return Codes(name, given._packed, given.fields, Coding(True, given.missing, given._inverted))
    if _is_dask(given):
        from ._cluster.ccc_tiles import whole_rows

        return local.checked(whole_rows(given, name), name, missing, fields)
    return local.checked(as_array(given, name), name, missing, fields)


def _sides(left: Any, right: Any, missing: Any, fields: Any) -> tuple[Codes, Codes | None, Any]:
    """Both sides, and the module that computes on them."""
    missing = _checks.flag(missing, "missing")
    a, b = _codes(left, "left", missing, fields), None if right is None else _codes(right, "right", missing, fields)
    local.check_pair(a, b)
    for given, codes in ((left, a), (right, b)):
        if codes and not isinstance(given, Genotypes):
            local.warn_of_dosages(codes)
    if _is_dask(a.array) or (b and _is_dask(b.array)):
        from ._cluster import ccc_tiles

        return a, b, ccc_tiles
    return a, b, local


def ccc_tally(left: Any, right: Any = None, *, missing: bool = False, fields: int | None = None) -> Any:
    """int32 [I, J, 2, 2]: over the fields, the count of `a` bits in `left[i]` times that of `b` bits in `right[j]`.

    - `left`, `right`: `Genotypes`, or [vectors, fields] of codes from 0 to 3. `right=None` pairs `left` with itself in
      half the time. Dask arrays give a Dask array.
    - `missing`: code 2 counts for nothing. `Genotypes` know this themselves.
    - `fields`: the arrays' rows hold this many codes, packed four to a byte, low bits first.
    """
    a, b, where = _sides(left, right, missing, fields)
    return where.all_pairs(a, b, metric=False)


def ccc(left: Any, right: Any = None, *, missing: bool = False, fields: int | None = None) -> Any:
    """float64 [I, J, 2, 2]: `4.5 T / sum(T) (1 - 2/3 f_a(left)) (1 - 2/3 f_b(right))` for the tallies `T`.

    `f_a` is the share of `a` bits among a vector's own counted bits. Where a denominator is 0, so is the quotient.
    The parameters are those of `ccc_tally`.
    """
    a, b, where = _sides(left, right, missing, fields)
    return where.all_pairs(a, b, metric=True)


def ccc_pairs(
    left: Any, right: Any = None, *, threshold: float, missing: bool = False, fields: int | None = None
) -> Any:
    """The entries of `ccc` at or above `threshold`, as records of `i`, `j`, `a`, `b` and `ccc`, sorted in that order.

    With `right=None`, only those with `i < j`. Memory follows the hits, and not the pairs. The other parameters are
    those of `ccc_tally`.
    """
    threshold = _checks.real(threshold, "threshold")
    a, b, where = _sides(left, right, missing, fields)
    if where is not local:
        return where.hits(a, b, threshold)
    if traced := abstract_among((a.array, b and b.array)):
        traced[0]._refuse("the length of ccc_pairs' result depends on the data", "call it outside the function")
    tiles, found, hits = local.tiles(a, b), [], 0
    if len(tiles) == 1:  # too short a wait for a bar
        return local.tile_hits(*tiles[0], threshold)
    with progress.bar("ccc_pairs", len(tiles)) as advance:
        for tile in tiles:
            advance(f"{hits:,} hits")
            found.append(local.tile_hits(*tile, threshold))
            hits += len(found[-1])
    return local.merged(found)
