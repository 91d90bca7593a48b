"""The events of a Chrome trace, one at a time, so that memory does not grow with the file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .model import ProfileError

MAX_NESTING = 64  # within one event or header field; PyTorch's reach 5
MAX_VALUE = 2**22  # characters in one event or header field
_MAX_DAMAGED = 100  # each costs a pass over the buffer
_SEPARATORS = re.compile(r"[\s,:]*")
_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|([\[{])|([\]}])')
_NEXT_EVENT = re.compile(r'\{\s*"(?:ph|name|cat)"\s*:')
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_NESTING} levels"
_TRACE_KEY = re.compile(r'"(?:traceEvents|ph)"\s*:')
# On Windows, PyTorch writes paths as they are. The one group is a string that ends well only if it has no escapes.
_STRING = re.compile(
    r"""
      " (?: [^"\\\n] | \\["\\/bfnrt] | \\u[0-9a-fA-F]{4} )*+ (?: " (?= \s*+ (?: [,:}\]] | \Z ) ) | (?: \\\w{0,4} )? \Z )
    | ( " [^"\n]*+ " ) (?= \s*+ [,:}\]] )
    | " (?: [^"\\\n] | \\. )*+ "?
    """,
    re.VERBOSE,
)
_ONLY_OPENS = re.compile(rf'(?:\s*+(?:\[|\{{\s*+"[^"]*+"\s*+:)){{{MAX_NESTING + 1}}}')


def is_trace(head: str) -> bool:
    """Whether a file that starts like this is a trace. Text logs start with a bracket too."""
    if _ONLY_OPENS.match(head):
        raise ProfileError(_TOO_DEEP)
    return bool(re.match(r'\s*(?:\{\s*"|\[\s*\{)', head) and _TRACE_KEY.search(head))


def _escaped(string: re.Match[str]) -> str:
    return string[1].replace("\\", "\\\\") if string[1] else string[0]


class _Scanner:
    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces: Iterator[str] | None = iter(pieces)
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self.text, self.at = "", 0
        self.escaped = False  # the buffer's stray backslashes have been doubled

    def peek(self) -> str:
        """The next character after any separators, or "" at the end. A whole value is then in the buffer."""
        while True:
            self.at = _SEPARATORS.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self._pieces is None or len(self.text) - self.at > MAX_VALUE:
                return self.text[self.at : self.at + 1]
            parts, length = [self.text[self.at :]], 0
            while length < MAX_VALUE:
                if (piece := next(self._pieces, None)) is None:
                    self._pieces = None
                    break
                parts.append(piece)
                length += len(piece)
            self.text, self.at, self.escaped = "".join(parts), 0, False

    def _escape(self) -> None:
        self.text, self.at, self.escaped = _STRING.sub(_escaped, self.text[self.at :]), 0, True

    def value(self) -> Any:
        """Raises a plain ValueError where the JSON is damaged, and ProfileError past a limit."""
        text, start = self.text, self.at
        try:
            value, end = self._decode(text, start)
        except RecursionError:
            raise ProfileError(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            if not self.escaped and text.find("\\", start, error.pos + 1) >= 0:
                self._escape()
                return self.value()
            value, end = None, len(text) if error.msg.startswith("Unterminated") else error.pos
            if end - start <= MAX_VALUE:
                raise
        if end - start > MAX_VALUE:
            raise ProfileError(f"a JSON value is longer than the limit of {MAX_VALUE:,} characters")
        if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
            depth = 0
            for bracket in _BRACKET.finditer(text, start, end):
                depth += bool(bracket[1]) - bool(bracket[2])
                if depth > MAX_NESTING:
                    raise ProfileError(_TOO_DEEP)
        self.at = end
        return value

    def enter_events(self) -> bool:
        """Moves into the list of events, if there is one."""
        if self.peek() == "{":
            self.at += 1
            if '\\"' in self.text[: self.text.find('"traceEvents"')]:  # a path that ends in a backslash raises no error
                self._escape()
            while self.peek() == '"' and self.value() != "traceEvents":
                self.peek()
                self.value()
        found = self.peek() == "["
        self.at += found
        return found


def events(pieces: Iterable[str]) -> Iterator[Any]:
    """Each element of `traceEvents`, or of a bare list. A damaged or cut-off one comes as a string: its first text."""
    scanner, damaged = _Scanner(pieces), 0
    try:
        if not scanner.enter_events():
            return
    except ProfileError:
        raise
    except ValueError as error:
        raise ProfileError(f"the trace's JSON is damaged before its first event: {error}") from None
    while scanner.peek() not in ("]", ""):
        try:
            yield scanner.value()
        except ProfileError:
            raise
        except ValueError:
            yield scanner.text[scanner.at : scanner.at + 200]
            if (damaged := damaged + 1) > _MAX_DAMAGED:
                raise ProfileError(f"more than {_MAX_DAMAGED} events are not valid JSON") from None
            if (following := _NEXT_EVENT.search(scanner.text, scanner.at + 1)) is None:
                return
            scanner.at, scanner.escaped = following.start(), False
