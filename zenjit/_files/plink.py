"""PLINK 1's files: the genotypes of a `.bed`, with the people of its `.fam` and the markers of its `.bim`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..kernels.simd import ceil_div

_MAGIC, _BY_MARKER = b"\x6c\x1b", b"\x01"
_FAM = "family, person, father, mother, sex and phenotype"
_BIM = "chromosome, name, centimorgans, position, allele 1 and allele 2"
_COLUMNS = 6  # at least; some programs add phenotypes
_NO_VALUE = {"NA", ".", "M", "F"}  # what tables have for a sex, in place of a number


def _rows(path: Path, columns: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells. Blank lines and comments are left out."""
    width = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.split(maxsplit=1)[:1] in ([], ["#"]):  # a spreadsheet's #N/A is no comment
                    continue
                parts = line.split("\t" if line.strip().count("\t") >= _COLUMNS - 1 else None)
                cells = [cell.strip('"') for part in parts if (cell := part.strip())]
                width = width or len(cells)
                if len(cells) != width or width < _COLUMNS:
                    found = f"{len(cells)} column{'s' * (len(cells) != 1)}"
                    wanted = f"{columns}, parted by spaces or tabs" if len(cells) < _COLUMNS else "as many as the first"
                    raise ValueError(f"{path}, line {number} has {found}; each line must have {wanted}")
                yield number, cells
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8; save it in that encoding") from None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _people(path: Path) -> int:
    """A heading must not count: the `.bed` would often have the same length for one person more."""
    count = 0
    for count, (number, cells) in enumerate(_rows(path, _FAM), 1):
        if count == 1 and not any(_is_number(cell) or cell in _NO_VALUE for cell in cells[2:]):
            raise ValueError(f"{path}, line {number} looks like a heading; a .fam has only a line for each person")
    return count


def _markers(path: Path) -> np.ndarray:
    names = []
    for number, cells in _rows(path, _BIM):
        if not _is_number(cells[3]):
            raise ValueError(f"{path}, line {number} has {cells[3]!r} for a position; each line must have {_BIM}")
        names.append(cells[1])
    return np.array(names, np.dtypes.StringDType())


def read(path: str | os.PathLike[str]) -> tuple[np.ndarray, int, np.ndarray]:
    """The mapped bytes as [markers, bytes], the number of people, and the markers' names."""
    given = Path(path).expanduser()
    bed = given if given.suffix.lower() == ".bed" else given.with_name(given.name + ".bed")
    with bed.open("rb") as file:
        head = file.read(3)
    if head[:2] != _MAGIC or len(head) < 3:
        raise ValueError(f"{bed} is not a PLINK 1 .bed file, which starts with the bytes 6c 1b 01")
    if head[2:] != _BY_MARKER:
        order = "lists its genotypes by person" if head[2] == 0 else f"is in PLINK's mode {head[2]}"
        raise ValueError(f"{bed} {order}, and not in marker-major order; rewrite it with plink --make-bed")
    fam, bim = (bed.with_suffix(end.upper() if bed.suffix.isupper() else end) for end in (".fam", ".bim"))
    people, names = _people(fam), _markers(bim)
    shape, size = (len(names), ceil_div(people, 4)), bed.stat().st_size
    if size != 3 + shape[0] * shape[1]:
        raise ValueError(
            f"{bed} has a length of {size} bytes, but the {shape[0]} markers of {bim.name} and the {people} people of "
            f"{fam.name} need {3 + shape[0] * shape[1]}; it is cut short, or the files do not belong together"
        )
    return np.asarray(np.memmap(bed, np.uint8, "r"))[3:].reshape(shape), people, names
