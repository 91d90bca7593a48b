"""Takes the colour codes out of a log's lines, and mends the records that a coloured line has cut in two.

Processes that share a terminal or a file write in blocks. So one's line can land in the middle of another's record,
and then only its colour shows where it starts.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OPENING = re.compile(r"\x1b\[(?!0*m)[0-9;]*m")  # not a reset
_TIME = re.compile(r"(?:time[=:] ?[-+.\deE]+ ?[mu]?s|,\d[-+.\deE]*(?:,ms)?)\s*$")
_MAX_TRIED = 16  # lines between a record's halves, and places in each


def _plain(line: str) -> str:
    return _CODE.sub("", line)


def _has_time(text: str) -> bool:
    return bool(_TIME.search(text[-64:]))


def _mend(held: list[str], tail: str, marker: re.Pattern[str]) -> str | None:
    """The record that ends in `tail`, if one of these lines has its first half. That half is taken out of them."""
    for index, line in reversed(list(enumerate(held))):
        cuts = [found.start() for found in islice(_OPENING.finditer(line), _MAX_TRIED)]
        for cut in cuts + [len(line)] * (index + 1 < len(held)):
            head, rest = _plain(line[:cut]), _plain(line[cut:])
            whole = _has_time(head + rest) and not marker.search(rest)  # the colour is within a record, as grep's is
            if not whole and marker.search(head + tail) and _has_time(head + tail):
                held[index] = rest
                return head + tail
    return None


def uncoloured(lines: Iterable[str], marker: re.Pattern[str]) -> Iterator[str]:
    """A line for each line. A mended record takes the place of its second half."""
    held: list[str] = []  # the latest line, or the latest coloured ones and the one before them
    coloured = False
    for line in lines:
        if coloured and not _OPENING.match(line):
            if not marker.search(tail := _plain(line)):
                line = _mend(held, tail, marker) or line
            yield from map(_plain, held)
            held, coloured = [], False
        held.append(line)
        if "\x1b" in line:
            coloured = True
            if len(held) > _MAX_TRIED:
                yield _plain(held.pop(0))
        elif len(held) > 1:
            yield held.pop(0)
    yield from map(_plain, held)
