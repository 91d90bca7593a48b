"""A log in memory: the distinct calls once each, and three numbers per record."""

from array import array
from functools import lru_cache
from typing import NamedTuple

from .problems import Problem

MAX_NAME = 200  # characters kept of a name; real ones are under 100
MAX_SIZE = 2**48  # no real axis is longer, and products of such sizes stay within a float
MAX_MS = 1e12  # thirty years
SHOWN_SKIPS = 3

_SHORT_TYPES = {
    "float": "f32", "float32": "f32", "double": "f64", "float64": "f64", "bfloat16": "bf16", "c10::BFloat16": "bf16",
    "float16": "f16", "c10::Half": "f16", "int8": "s8", "signed char": "s8", "uint8": "u8", "unsigned char": "u8",
    "int4": "s4", "uint4": "u4", "int16": "s16", "short int": "s16", "int32": "s32", "int": "s32", "int64": "s64",
    "long int": "s64", "float8_e4m3fn": "f8_e4m3", "float8_e5m2": "f8_e5m2", "float4_e2m1fn": "f4_e2m1",
}  # fmt: skip


class ProfileError(ValueError):
    """A fault in a log or in the arguments, with a message for the user."""


class Call(NamedTuple):
    """What a record says, apart from its time."""

    op: str
    shape: str = ""
    types: tuple[str, ...] = ()  # oneDNN's names; for a product: input, weight, result
    kernel: str = ""
    flops: int = 0
    problem: Problem | None = None
    post_ops: tuple[str, ...] = ()
    bias: bool = False
    phase: str = "execute"  # or "create", "compile", "pack"
    isa: str = ""
    cache_hit: bool | None = None
    threads: int = 0
    arithmetic: str = ""  # for zenjit's calls: the type whose peak applies

    @property
    def dtype(self) -> str:
        return self.types[0] if len(set(self.types)) == 1 else ":".join(self.types)


def solving(op: str, problem: Problem, types: tuple[str, ...] = (), kernel: str = "") -> Call:
    return Call(op, problem.shape, types, kernel, problem.flops, problem)


def short_type(name: str) -> str:
    return _SHORT_TYPES.get(name, name)


def printable(text: str) -> str:
    """Text from a log, safe to show on a terminal and to store in any export."""
    text = text[:MAX_NAME]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def size(value: str | int) -> int:
    number = int(value)
    if not 0 <= number <= MAX_SIZE:
        raise ValueError(f"{number} is not a size")
    return number


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.split("x")]


def milliseconds(value: str | float) -> float:
    ms = float(value)
    if not 0 <= ms <= MAX_MS:  # NaN fails too
        raise ValueError(f"{value} is not a time")
    return ms


# What taking a damaged record apart can raise.
DAMAGE = (ValueError, LookupError, TypeError, ArithmeticError)


class Log:
    def __init__(self, backend: str, form: str) -> None:
        self.backend = backend
        self.form = form  # the format's name, for people
        self.calls: list[Call] = []
        self._index: dict[Call, int] = {}
        # One entry per record, in order:
        self.ids = array("i")  # into `calls`
        self.ms = array("d")
        self.lines = array("q")  # line number; in a trace, the event's number
        self.weights = array("q")  # address of a constant weight, where the format has them
        self.counts = array("q")  # calls that the record sums up, in a table

        self.enclosed = array("q")  # pairs: a line whose time is part of another's, and that other line
        self.header: list[int] = []  # lines without which the others cannot be read
        self.steps: list[int] = []  # records that the log itself marks as starting an iteration
        self.unordered = ""  # why the log has no iterations to look for
        self.threads = 0
        self.skipped = 0
        self.skipped_examples: list[str] = []
        self.notes: list[str] = []

    def intern(self, call: Call) -> int:
        index = self._index.get(call)
        if index is None:
            if not 0 <= call.flops < MAX_SIZE**2:
                raise ValueError("impossible operation count")
            op, kernel, isa, types, post_ops = _names(call.op, call.kernel, call.isa, call.types, call.post_ops)
            call = call._replace(
                op=op, shape=printable(call.shape), kernel=kernel, isa=isa, types=types, post_ops=post_ops
            )
            index = self._index.setdefault(call, len(self.calls))
            if index == len(self.calls):
                self.calls.append(call)
        return index

    def add(self, index: int, ms: float, line: int) -> None:
        self.ids.append(index)
        self.ms.append(ms)
        self.lines.append(line)

    def skip(self, where: str, text: str) -> None:
        self.skipped += 1
        if len(self.skipped_examples) < SHOWN_SKIPS:
            self.skipped_examples.append(f"{where}: {printable(text.strip())}")


@lru_cache(256)  # so that calls which differ only in shape share these objects
def _names(
    op: str, kernel: str, isa: str, types: tuple[str, ...], post_ops: tuple[str, ...]
) -> tuple[str, str, str, tuple[str, ...], tuple[str, ...]]:
    return (
        printable(op),
        printable(kernel),
        printable(isa),
        tuple(map(printable, types)),
        tuple(map(printable, post_ops)),
    )


class LineReader:
    """Reads one format, a line at a time. A line is taken apart only the first time its text, less the time, occurs."""

    def __init__(self, backend: str, form: str) -> None:
        self.log = Log(backend, form)
        self._seen: dict[int, int] = {}  # by the text's 64-bit hash: the texts would take five times the memory

    def feed(self, line: str, at: int, number: int) -> None:
        """Takes a line whose marker starts at `at`. If it is unreadable, adds nothing and raises `DAMAGE`."""
        raise NotImplementedError

    def parse(self, text: str) -> Call:
        raise NotImplementedError

    def index_of(self, text: str) -> int:
        index = self._seen.get(key := hash(text))
        if index is None:
            index = self._seen[key] = self.log.intern(self.parse(text))
        return index
