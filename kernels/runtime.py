"""The native side of a call: its key, its launch, and the threads that share its tasks.

`signature` and `launch` become CPython functions, which read NumPy's array structure directly. That takes any dtype
without a view, and costs a fraction of Numba's own dispatch.
"""

from __future__ import annotations

from typing import Any

from . import simd
from .lang import Bytes, Closure, List, Record, Span, Table, Task, kernel, list_at, routine, unroll
from .simd import CACHE_LINE, Pointer

# Words of a PyArrayObject and of its descriptor; both layouts are part of NumPy's stable ABI.
_HEAD = object.__basicsize__ // 8
_OB_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _DESCR, _FLAGS = _HEAD - 1, *(_HEAD + i for i in (0, 1, 2, 3, 5, 6))
_DESCR_KIND_AND_NUMBER = _HEAD + 1
_DESCR_ITEMSIZE = _HEAD + 3
_WRITEABLE = 0x400
STAND_IN_WORDS = _SHAPE - _DATA + 1

# The pool is one table of words. What threads write lies on cache lines of its own, 128 bytes apart.
NDARRAY, NONE, NEW_BYTES, NEW_INT, RELEASE_GIL, TAKE_GIL, SLEEP, WAKE, YIELD, WORKERS = range(10)
BUSY = 16
# The job in hand. Its tasks have the tickets from FIRST up to LAST, and no ticket is ever used again.
JOB, TEAM, FIRST, LAST, AHEAD = range(32, 37)  # AHEAD starts a `Stream`
SEATS = 48
# Each thread has a seat, the caller the first. Its share of the tickets is taken up to NEXT. Each `_GROUP` of threads
# counts the tasks that it has DONE in its first seat.
NEXT, DONE, ASLEEP, LOCK = 0, 16, 32, 33
SEAT = 48

# A fragment is one operator's code: these words, its phases and their closures, and after WORDS words its relocations.
# A kernel that finds a bad index writes FAULT, and the offending VALUE.
WORDS, PHASES, RELOCATIONS, FAULT, VALUE, HEADER = range(6)
FRAGMENT_BYTES = 1 << 16  # the start of a thread's arena, where the running fragment is copied if it fits
SCRATCH_BYTES = 1 << 21  # follows it; each task may use this much

_KEY_WORDS = 512
_SPINS_PER_YIELD = 256  # about 5 us; yielding lets a thread that shares the core finish its task
_SPINS_BEFORE_SLEEP = 200 * _SPINS_PER_YIELD  # about 1 ms, which bridges the Python between a model's layers

_GROUP = 8  # additions to one word take turns, and the caller reads each such word
_NEAR = 4  # seats, its own among them, where a thread looks for tasks at once
_SPINS_BEFORE_SEARCH = 128  # then it looks in all; most joins are over by then, and the others are worth the traffic
_AHEAD_BYTES = 1 << 18  # half of a small L2
_LINES_PER_SPIN = 8  # about what memory delivers meanwhile, so a new job finds no queue of requests


class Builtin(Closure):
    """A CPython function of the `METH_FASTCALL` kind."""

    def __call__(self, arguments: Table, count: int) -> int:
        raise NotImplementedError


class ModeSwap(Closure):
    def __call__(self, mode: int) -> int:
        raise NotImplementedError


class Thread(Closure):
    def __call__(self) -> None: ...


class Phase(Record):
    """Tasks that may run side by side."""

    task: Task
    count: Table  # an earlier phase may compute it
    threads: int
    streams: bool  # it reads the next of its program's streams


class Stream(Record):
    """A weight that a phase to come reads once, in order. Threads with nothing to do fetch the start of their parts."""

    start: int
    task_bytes: int
    tasks: int
    team: int


class Base(Record):
    """An address: an offset into one of the launch's arguments, or with argument 0 the offset alone."""

    argument: int
    offset: int


class PlacedStream(Record):
    argument: int  # as in a `Base`, whose offset is the stream's start
    stream: Stream


class Step(Record):
    """One operator of a program. Steps that are alike share their fragment."""

    fragment: Table
    bases: List[Base]  # by slot; slot 0 is where the fragment runs
    streams: List[PlacedStream]  # of its own phases and all later ones, and then an empty one


class Fault(Record):
    """How a kernel stops its program. The phase in hand still runs to its end."""

    header: Table
    code: int

    def report(self, value: Any) -> None:
        self.header[FAULT], self.header[VALUE] = self.code, value


def _data(array: int) -> Pointer:
    return simd.pointer(simd.pointer(array, "int64")[_DATA], "int64")


@kernel(Builtin)
def signature(arguments: Table, count: int, /) -> int:
    """`signature(pool, *arrays)`: bytes that hold each array's type and layout, or 0 if one is no plain ndarray."""
    pool, key, size = _data(arguments[0]), simd.local("int64", _KEY_WORDS), 0
    for i in range(1, count):
        key[size] = -1
        if arguments[i] != pool[NONE]:
            array = simd.pointer(arguments[i], "int64")
            if array[_OB_TYPE] != pool[NDARRAY]:
                return simd.call_c(pool[NEW_INT], 0)
            ndim = simd.pointer(array + _NDIM, "int32")[0]
            if size + 2 * ndim + 2 + count >= _KEY_WORDS:
                return simd.call_c(pool[NEW_INT], 0)
            key[size] = ndim + (simd.pointer(array + _FLAGS, "int32")[0] & _WRITEABLE)
            for axis in range(ndim):
                key[size + 1] = simd.pointer(array[_SHAPE], "int64")[axis]
                key[size + 2] = simd.pointer(array[_STRIDES], "int64")[axis]
                size += 2
            size += 1
            key[size] = simd.pointer(array[_DESCR], "int64")[_DESCR_KIND_AND_NUMBER]
        size += 1
    return simd.call_c(pool[NEW_BYTES], key, 8 * size)


@routine
def _reach(array: Table, sign: int) -> int:
    """An array's lowest address, or with sign 1 the one past its highest."""
    end = array[_DATA] + max(sign, 0) * simd.pointer(array[_DESCR], "int64")[_DESCR_ITEMSIZE]
    for axis in range(simd.pointer(array + _NDIM, "int32")[0]):
        size, stride = simd.pointer(array[_SHAPE], "int64")[axis], simd.pointer(array[_STRIDES], "int64")[axis]
        end += sign * max(sign * (size - 1) * stride, 0)
    return end


@kernel(Builtin)
def meeting(arguments: Table, count: int, /) -> int:
    """`meeting(pool, out, *arrays)`: a bit for each array that is `out` itself, or -1 if another may overlap it."""
    pool, out, same = _data(arguments[0]), simd.pointer(arguments[1], "int64"), 0
    for i in range(2, count):
        array = simd.pointer(arguments[i], "int64")
        if arguments[i] == pool[NONE]:
            continue
        if array[_OB_TYPE] != pool[NDARRAY] or out[_OB_TYPE] != pool[NDARRAY]:
            same = -1
        elif arguments[i] == arguments[1] and i < 32:
            same |= 1 << (i - 2)
        elif _reach(array, -1) < _reach(out, 1) and _reach(out, -1) < _reach(array, 1):
            same = -1
    return simd.call_c(pool[NEW_INT], same)


def _seat(pool: Table, member: Any) -> Table:
    return pool + SEATS + SEAT * member


@routine
def _work(pool: Table, me: int, reach: int, scratch: Pointer) -> None:
    """Run this thread's own share, whose data its cache may still hold, and then help in the next seats, to `reach`.

    A thread may come however late. The next job's FIRST is this one's LAST and is written before all else, so words of
    two jobs leave no tasks. And once a job is over, each NEXT is past its tickets.
    """
    last = simd.atomic_load(pool + LAST)
    team = simd.atomic_load(pool + TEAM)
    first = simd.atomic_load(pool + FIRST)
    if first >= last or me >= team:
        return
    done = 0
    for turn in range(min(reach, team)):
        member = (me + turn) % team
        start, end = first + (last - first) * member // team, first + (last - first) * (member + 1) // team
        seen = simd.atomic_load(_seat(pool, member) + NEXT)
        while seen < end:
            ticket = max(seen, start)
            if simd.atomic_replace(_seat(pool, member) + NEXT, seen, ticket + 1):
                # The job cannot end before this task does, so its words are safe to read.
                Task(simd.pointer(pool[JOB], "int64"))(ticket - first, scratch)
                done += 1
            seen = simd.atomic_load(_seat(pool, member) + NEXT)
    if done:
        simd.atomic_add(_seat(pool, me - me % _GROUP) + DONE, done)


@routine
def _own_part(pool: Table, me: int) -> Span:
    """The addresses that this thread should fetch. The words may be of two jobs, since any address is safe."""
    ahead = list_at(pool + AHEAD, Stream)[0]
    team = max(ahead.team, 1)
    first, end = ahead.tasks * me // team, min(ahead.tasks * (me + 1) // team, ahead.tasks)
    return Span(ahead.start + first * ahead.task_bytes, min((end - first) * ahead.task_bytes, _AHEAD_BYTES))


@routine
def _spin(pool: Table, spins: int, part: Span, fetched: int) -> int:
    """One turn of waiting. Returns how much of the part has now been fetched."""
    if fetched < part.size:
        for line in unroll(_LINES_PER_SPIN):
            simd.prefetch(simd.pointer(part.start + fetched, "uint8") + line * CACHE_LINE, 2)
        fetched += _LINES_PER_SPIN * CACHE_LINE
    simd.pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        simd.call_c(pool[YIELD])
    return fetched


@routine
def _done(pool: Table, team: int) -> int:
    """By the groups of this team, ever."""
    total = 0
    for member in range(0, team, _GROUP):
        total += simd.atomic_load(_seat(pool, member) + DONE)
    return total


@routine
def _run_tasks(pool: Table, task: Task, tasks: int, threads: int, ahead: Stream, scratch: Pointer) -> None:
    team = min(threads, min(tasks, pool[WORKERS] + 1))
    if team <= 1 or simd.atomic_swap(pool + BUSY, 1):  # a second caller works alone rather than wait
        for index in range(tasks):
            task(index, scratch)
        return
    first, goal = pool[LAST], _done(pool, team) + tasks
    simd.atomic_store(pool + FIRST, first)
    simd.atomic_store(pool + TEAM, team)
    pool[JOB], list_at(pool + AHEAD, Stream)[0] = simd.address(task.entry), ahead
    simd.atomic_swap(pool + LAST, first + tasks)  # all workers watch this one word
    for member in range(1, team):  # these words seldom change, so they are in this core's cache
        seat = _seat(pool, member)
        if simd.atomic_load(seat + ASLEEP) and simd.atomic_swap(seat + ASLEEP, 0):
            simd.call_c(pool[WAKE], seat[LOCK])
    part, spins, fetched = _own_part(pool, 0), 0, 0
    while spins == 0 or _done(pool, team) < goal:
        if spins == 0 or spins == _SPINS_BEFORE_SEARCH:
            _work(pool, 0, team if spins else _NEAR, scratch)
        else:
            fetched = _spin(pool, spins, part, fetched)
        spins += 1
    simd.atomic_store(pool + BUSY, 0)


def run_phase(pool: Table, phase: Phase, scratch: Pointer, ahead: Stream | None = None) -> None:
    _run_tasks(pool, phase.task, phase.count[0], phase.threads, ahead or Stream(0, 0, 0, 0), scratch)


@routine
def _address(base: Base, arguments: Table) -> int:
    return base.offset + simd.address(_data(arguments[base.argument])) if base.argument else base.offset


@routine
def _relocated(step: Step, arguments: Table) -> Table:
    """A copy of the step's fragment, with this run's addresses."""
    source, copy = step.fragment, simd.pointer(_address(step.bases[0], arguments), "int64")
    for i in range(source[WORDS]):
        copy[i] = source[i]
    relocations = source + source[WORDS]
    for i in range(source[RELOCATIONS]):
        word, slot = relocations[2 * i], relocations[2 * i + 1]
        if slot >= 0:  # an offset becomes an address
            copy[word] += _address(step.bases[slot], arguments)
        else:  # the number of an axis of the array in `-slot` becomes its length
            array = simd.pointer(arguments[step.bases[-slot].argument], "int64")
            copy[word] = simd.pointer(array[_SHAPE], "int64")[copy[word]]
    return copy


@kernel(Builtin)
def launch(arguments: Table, count: int, /) -> int:
    """`launch(pool, program, arena, workspace, *arrays)`: run a program's steps on the arrays, without the GIL.

    A program is a count and that many `Step`s. The result is 0, or one more than the number of the step that reported
    a fault, whose header is then at the start of the arena.
    """
    pool = _data(arguments[0])
    state = simd.call_c(pool[RELEASE_GIL])
    stopped = run_program(arguments)
    simd.call_c(pool[TAKE_GIL], state)
    return simd.call_c(pool[NEW_INT], stopped)


def stand_in(room: Table, data: Any, shape: Any) -> Any:
    """For a caller that has no NumPy arrays: an address with those words of one that `run_program` reads."""
    room[0], room[_SHAPE - _DATA] = data, shape
    return simd.address(room) - 8 * _DATA


@routine
def run_program(arguments: Table) -> int:
    """`launch`, but for the GIL."""
    pool, program, arena = _data(arguments[0]), _data(arguments[1]), _data(arguments[2])
    steps, scratch, stopped = list_at(program + 1, Step), arena.view("uint8") + FRAGMENT_BYTES, 0
    mode = simd.swap_float_mode()  # every task has the default, whichever thread takes it
    for n in range(program[0]):
        fragment, streamed = _relocated(steps[n], arguments), 0
        for i in range(fragment[PHASES]):
            if not fragment[FAULT]:
                phase = list_at(fragment + HEADER, Phase)[i]
                streamed += int(phase.streams)
                placed = steps[n].streams[streamed]
                start = _address(Base(placed.argument, placed.stream.start), arguments)
                run_phase(pool, phase, scratch, placed.stream.replace(start=start))
        if fragment[FAULT]:
            arena[FAULT], arena[VALUE], stopped = fragment[FAULT], fragment[VALUE], n + 1
            break
    simd.swap_float_mode(mode)
    return stopped


@kernel(ModeSwap)
def float_mode(mode: int, /) -> int:
    """`simd.swap_float_mode` for Python. A negative mode stands for the default."""
    return simd.swap_float_mode() if mode < 0 else simd.swap_float_mode(mode)


@kernel(Thread)
def worker(pool: Table, me: int, scratch: Bytes) -> None:
    """The life of a pool thread."""
    seat, seen, spins, start, size, fetched = _seat(pool, me), 0, 0, 0, 0, 0
    idle = 0  # spins since it was last in a team
    simd.swap_float_mode()  # a thread inherits its maker's
    while pool[NDARRAY]:
        posted = simd.atomic_load(pool + LAST)
        if posted != seen or spins == _SPINS_BEFORE_SEARCH:
            if posted != seen:
                seen, spins = posted, 0
            if me < simd.atomic_load(pool + TEAM):
                idle = 0
            part = _own_part(pool, me)
            if part.start != start:
                start, size, fetched = part.start, part.size, 0
            _work(pool, me, pool[WORKERS] + 1 if spins else _NEAR, scratch)
        elif idle < _SPINS_BEFORE_SLEEP:
            fetched = _spin(pool, idle, Span(start, size), fetched)
        else:
            simd.atomic_swap(seat + ASLEEP, 1)
            # Whoever clears ASLEEP decides: if a caller did, its wake-up must be taken.
            if simd.atomic_load(pool + LAST) == seen or not simd.atomic_swap(seat + ASLEEP, 0):
                simd.call_c(pool[SLEEP], seat[LOCK], 1)
                idle = 0
        spins, idle = spins + 1, idle + 1
