"""A log file as text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from .model import ProfileError

MAX_LINE = 2**20  # characters; the longest real record, a call on hundreds of experts, has about 2000
_CHUNK = 2**18
_MARKS = [  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b"BZh91AY": "bzip2"}


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes, already read, put back. A pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes], advance: Callable[[int], None]) -> None:
        self._head, self._rest, self._advance = head, rest, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        data = data or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even, odd = head[:256:2].count(0), head[1:256:2].count(0)
    if abs(even - odd) > min(len(head), 256) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


class Source:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._start = stream.tell() if stream.seekable() else None
        self.damaged = False  # the gzip stream broke off

    @property
    def nbytes(self) -> int | None:
        try:
            status = os.fstat(self._stream.fileno())
        except OSError:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def text(self, advance: Callable[[int], None] = lambda nbytes: None) -> Iterator[str]:
        """The text from its start, in pieces, with every line end as a line feed."""
        decoder, head = None, b""
        for data in self._bytes(advance):
            if decoder is None:
                head += data
                if data and len(head) < 256:
                    continue
                for magic, name in _ARCHIVES.items():
                    if head.startswith(magic):
                        raise ProfileError(f"this is a {name} file: unpack it first (only gzip is read directly)")
                decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(_encoding(head))("replace"), True)
                yield decoder.decode(head, final=not data)
            else:
                yield decoder.decode(data, final=not data)

    def _bytes(self, advance: Callable[[int], None]) -> Iterator[bytes]:
        """The uncompressed bytes, in pieces, then an empty piece."""
        if self._start is not None:
            self._stream.seek(self._start)
        head = self._stream.read(2)
        plain = io.BufferedReader(_Rejoined(head, self._stream, advance), _CHUNK)
        stream = gzip.GzipFile(fileobj=plain) if head == b"\x1f\x8b" else plain
        try:
            while data := stream.read1(_CHUNK):
                yield data
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damaged = True
        yield b""


@contextmanager
def open_source(path: str, *, twice: bool = False) -> Iterator[Source]:
    """Opens a file, or standard input for "-". With `twice`, a pipe is first copied so that it can be read again."""
    with ExitStack() as stack:
        stream: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        if twice and not stream.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        yield Source(stream)


def lines(pieces: Iterable[str]) -> Iterator[str]:
    rest, count = "", 0
    for piece in pieces:
        text = rest + piece
        whole, newline, rest = text.rpartition("\n")
        batch = whole.split("\n") if newline else []
        if len(text) > MAX_LINE:
            for number, line in enumerate([*batch, rest], count + 1):
                if len(line) > MAX_LINE:
                    raise ProfileError(f"line {number} is longer than the limit of {MAX_LINE:,} characters")
        count += len(batch)
        yield from batch
    if rest:
        yield rest
