"""An operator's call from a user's `@njit` function: find its program by a key, and run it, all without the GIL.

What the table lacks is asked of Python, in `zenjit/_njit/`. A call holds a seat throughout. The seat has its arena, and
shows Python that entries which it has dropped may still be in use.
"""

from __future__ import annotations

from . import runtime, simd
from .lang import Closure, List, Record, Table, kernel, list_at, routine
from .njit_memory import DATA, NDIM, OWNER, RELEASE, SHAPE, Heap, allocate

MAX_WORDS, MAX_ARRAYS = 512, 60  # of a call; they lie on the stack
MAX_SEATS, BUCKETS = 1024, 4096
SEAT = 16  # words, so that no two seats share a pair of cache lines
TICKET, ARENA = range(2)  # of a seat. The ticket counts up, and is odd during a call.
SITE, PROCESS, SCOPE, KEY_HEAD = range(4)  # a key starts with these; PROCESS and SCOPE stand for the options
PROCESS_ID, LIVE_SCOPES, LATEST_SCOPE = range(3)  # the words of `settings.published`
PLAN, FURNISH, WATCH, FAULT, NO_MEMORY = range(5)  # requests to Python
DONE, ENTRY, MY_SEAT, VALUE, IS_WORKER, NOTE = range(6)  # the words that go with a request, and its answer
RESULT = -1  # among an entry's sources
_FIXED = 4  # a program's first arguments: the pool, the program, the arena and the workspace
ENTRY_NEXT, ENTRY_SIZE = range(2)  # Python rewrites these words of an `Entry`
_APART = -(2**62)  # in place of the distance between arrays that do not overlap


class Call(Closure):
    """`words` describe the arguments, and `addresses` are the arrays'. The result is 0 if Python has an error."""

    def __call__(self, words: Table, addresses: Table, result: Table, numba: Table) -> int:
        raise NotImplementedError


class Interpreter(Record):
    """C functions and objects of the process."""

    ask: int
    thread_id: int
    thread_state: int
    take_gil: int
    release_gil: int
    read_variable: int
    read_integer: int
    release_object: int
    scope_variable: int
    options: Table
    listeners: Table  # their number


class Shared(Record):
    buckets: Table
    seats: Table
    owners: Table  # the number of seats with an arena, and then the thread that last had each
    pool: Table
    no_pool: Table  # one without workers


class Entry(Record):
    """A planned call."""

    next: Table
    size: int  # of the key, or -1 once one of its weights has died
    key: Table
    program: int
    workspace_bytes: int
    threads: int
    verbose: bool
    result_bytes: int  # -1 if it goes to `out`
    shape: int
    sources: Table  # a count, and for each of the program's arrays its number, or RESULT, or minus a pack's address


class Extent(Record):
    """An array among the arguments."""

    shape: int  # where it starts among the words; the strides follow
    ndim: int
    itemsize: int
    written: bool


@routine
def _scope(python: Interpreter, is_worker: int) -> int:
    """What stands for the `with options(...)` blocks in force."""
    if not python.options[LIVE_SCOPES]:
        return 0
    if is_worker:
        return python.options[LATEST_SCOPE]
    found, identity = simd.local("int64", 1), 0
    gil = simd.call_c(python.take_gil)
    found[0] = 0
    simd.call_c(python.read_variable, python.scope_variable, 0, found)
    if found[0]:
        identity = simd.call_c(python.read_integer, found[0])
        simd.call_c(python.release_object, found[0])
    simd.call_c(python.release_gil, gil)
    return identity


@routine
def _reach(words: Table, array: Extent, sign: int) -> int:
    """From an array's address to its lowest byte, or with sign 1 past its highest."""
    end = max(sign, 0) * array.itemsize
    for axis in range(array.shape, array.shape + array.ndim):
        end += sign * max(sign * (words[axis] - 1) * words[axis + array.ndim], 0)
    return end


@routine
def _add_overlaps(key: Table, size: int, addresses: Table, arrays: List[Extent], count: int) -> int:
    """A program suits only arrays that overlap as they did when it was planned."""
    words = key + KEY_HEAD
    for i in range(count):
        if arrays[i].written:
            low, high = _reach(words, arrays[i], -1), _reach(words, arrays[i], 1)
            for j in range(count):
                distance = addresses[j] - addresses[i]
                meets = distance + _reach(words, arrays[j], -1) < high and low < distance + _reach(words, arrays[j], 1)
                key[size] = distance if meets else _APART
                size += 1
    return size


@routine
def _bucket(key: Table, size: int) -> int:
    """It leaves out the options, which Python may read again."""
    mixed = key[SITE]
    for i in range(KEY_HEAD, size):
        mixed = (mixed ^ key[i]) * 0x5851F42D4C957F2D
    return (mixed >> 40) & (BUCKETS - 1)


@routine
def _find(bucket: Table, key: Table, size: int) -> int:
    at = simd.atomic_load(bucket)
    while at:
        entry = list_at(simd.pointer(at, "int64"), Entry)[0]
        if entry.size == size:
            differs = 0
            for i in range(size):
                differs |= entry.key[i] ^ key[i]
            if not differs:
                return at
        at = simd.address(entry.next)
    return 0


@routine
def _try_seat(seat: Table) -> bool:
    ticket = simd.atomic_load(seat + TICKET)
    return ticket % 2 == 0 and simd.atomic_replace(seat + TICKET, ticket, ticket + 1)


@routine
def _take_seat(shared: Shared, me: int) -> int:
    """This thread's last one if it is free, since its arena is warm."""
    for n in range(shared.owners[0]):
        if shared.owners[1 + n] == me and _try_seat(shared.seats + SEAT * n):
            return n
    n = 0
    while not _try_seat(shared.seats + SEAT * n):
        n = (n + 1) % MAX_SEATS
    shared.owners[1 + n] = me
    return n


@routine
def _callers(shared: Shared) -> int:
    busy = 0
    for n in range(shared.owners[0]):
        busy += simd.atomic_load(shared.seats + SEAT * n + TICKET) % 2
    return busy


@routine
def _ask(python: Interpreter, request: int, key: Table, addresses: Table, note: Table) -> bool:
    note[DONE] = 0
    simd.call_c(python.ask, request, key, addresses, note)
    return note[DONE] != 0


@routine
def _launch(entry: Entry, fixed: Table, words: Table, addresses: Table, arrays: List[Extent], result: Table) -> int:
    arguments = simd.local("int64", _FIXED + MAX_ARRAYS)
    objects = simd.local("int64", (_FIXED + MAX_ARRAYS) * runtime.STAND_IN_WORDS)
    for i in range(_FIXED + entry.sources[0]):
        source = -fixed[i] if i < _FIXED else entry.sources[1 + i - _FIXED]
        data, shape = -source, 0
        if source == RESULT:
            data, shape = result[DATA], entry.shape
        elif source >= 0:
            data, shape = addresses[source], simd.address(words + arrays[source].shape)
        arguments[i] = runtime.stand_in(objects + i * runtime.STAND_IN_WORDS, data, shape)
    return runtime.run_program(arguments)


@kernel(Call)
def call_operator(
    words: Table,
    addresses: Table,
    result: Table,
    numba: Table,
    /,
    python: Interpreter,
    shared: Shared,
    heap: Heap,
    site: int,
    size: int,
    extents: Table,
    count: int,
    workspace_bytes: int,
) -> int:
    key, note, arrays = simd.local("int64", MAX_WORDS), simd.local("int64", NOTE), list_at(extents, Extent)
    note[IS_WORKER] = int(simd.call_c(python.thread_state) == 0)  # one of Numba's threads
    key[SITE], key[PROCESS], key[SCOPE] = site, python.options[PROCESS_ID], _scope(python, note[IS_WORKER])
    for i in range(size):
        key[KEY_HEAD + i] = words[i]
    key_size = _add_overlaps(key, KEY_HEAD + size, addresses, arrays, count)
    note[MY_SEAT] = _take_seat(shared, simd.call_c(python.thread_id))
    seat, spare, fixed = shared.seats + SEAT * note[MY_SEAT], simd.local("int64", NDIM), simd.local("int64", _FIXED)
    note[VALUE], spare[OWNER] = _bucket(key, key_size), 0
    note[ENTRY] = _find(shared.buckets + note[VALUE], key, key_size)
    done = note[ENTRY] != 0 or _ask(python, PLAN, key, addresses, note)
    done = done and (seat[ARENA] != 0 or _ask(python, FURNISH, key, addresses, note))
    if done:
        entry = list_at(simd.pointer(note[ENTRY], "int64"), Entry)[0]
        spare[DATA] = seat[ARENA] + runtime.FRAGMENT_BYTES + runtime.SCRATCH_BYTES
        done = entry.result_bytes < 0 or allocate(heap, numba, entry.result_bytes, result)
        if done and entry.workspace_bytes > workspace_bytes:
            done = allocate(heap, numba, entry.workspace_bytes, spare)
        if not done:
            _ask(python, NO_MEMORY, key, addresses, note)
        elif entry.verbose or python.listeners[0]:
            note[VALUE] = result[DATA]
            done = _ask(python, WATCH, key, addresses, note)
        else:
            # Where calls run side by side, as under `prange`, the cores are taken.
            alone = entry.threads > 1 and (note[IS_WORKER] != 0 or _callers(shared) > 1)
            fixed[0] = simd.address(shared.no_pool) if alone else simd.address(shared.pool)
            fixed[1], fixed[2], fixed[3] = entry.program, seat[ARENA], spare[DATA]
            note[VALUE] = _launch(entry, fixed, words, addresses, arrays, result)
            done = note[VALUE] == 0 or _ask(python, FAULT, key, addresses, note)
        for axis in range(result[NDIM]):
            result[SHAPE + axis] = simd.pointer(entry.shape, "int64")[axis]
    simd.atomic_store(seat + TICKET, seat[TICKET] + 1)
    if spare[OWNER]:
        simd.call_c(numba[RELEASE], spare[OWNER])
    if result[OWNER] and not done:
        simd.call_c(numba[RELEASE], result[OWNER])
    return int(done)
