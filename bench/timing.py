"""The method: contenders are checked, then take turns, and their medians are compared."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from bench import data, peers
from bench.case import Call, Contest, Peer

PAUSE = 0.06  # seconds between contenders, whose threads spin after a call
LONGEST_PAUSE = 0.5
PEER_TOLERANCE = 6e-2  # shows the same job, not accuracy: some peers round activations to 7 bits per tensor


@dataclass(frozen=True)
class Effort:
    rounds: int
    sample: float  # seconds that a turn should last
    cutoff: float  # a peer this many times slower than the fastest one sits out the rounds


CAREFUL = Effort(rounds=5, sample=0.03, cutoff=1.5)
QUICK = Effort(rounds=3, sample=0.015, cutoff=1.3)


class WrongResultError(AssertionError):
    pass


@dataclass
class Contender:
    call: Call
    best: float  # its quickest single call, which sizes its turns

    def loops(self, effort: Effort) -> int:
        return math.ceil(effort.sample / self.best)

    def get_ready(self, effort: Effort) -> None:
        """Wait for the last contender's threads to stop, then wake this one's and refill the cache."""
        pause()
        for _ in range(math.ceil(self.loops(effort) / 4) if self.best < effort.sample else 0):
            self.call()

    def turn(self, effort: Effort, *args: Any, **kwargs: Any) -> float:
        """Seconds per call. The empty arguments make the loop cost what pytest-benchmark's costs our side."""
        self.get_ready(effort)
        call, loops = self.call, range(self.loops(effort))
        start = time.perf_counter()
        for _ in loops:
            call(*args, **kwargs)
        return (time.perf_counter() - start) / len(loops)


def pause() -> None:
    """Sleep for PAUSE, and on while a thread of this process still spins, as OpenBLAS's do."""
    step = PAUSE / 6
    time.sleep(PAUSE - step)
    for _ in range(round(LONGEST_PAUSE / step)):
        used = time.process_time()
        time.sleep(step)
        if time.process_time() - used < step / 4:
            return


def checked_call(contest: Contest, side: Peer | None = None) -> Call:
    """A peer's call, or ours, once its result has proved right and each of its weights has been used."""
    calls = [(side or contest).prepare() for _ in range(contest.copies)]
    rotation = itertools.cycle(calls)
    call = calls[0] if len(calls) == 1 else lambda: next(rotation)()
    if side is None and contest.before:
        contest.before()
    result = call()
    if side is None or side.checked:
        error = data.error(side.read(result) if side else result, contest.expected, contest.sample)
        tolerance = PEER_TOLERANCE if side and contest.tolerance else contest.tolerance
        if error > tolerance:
            raise WrongResultError(f"wrong result: off by {error:.2g} of the largest value, allowed {tolerance:.2g}")
    for _ in range(contest.copies * contest.period - 1):
        call()
    return call


def screened(call: Call, effort: Effort) -> Contender:
    pause()
    times = []
    end = time.perf_counter() + effort.sample
    # A few calls unless they are long: one disturbed call must not put the fastest peer out.
    while (start := time.perf_counter()) < end or not times or (len(times) < 3 and sum(times) < 5 * effort.sample):
        call()
        times.append(time.perf_counter() - start)
    return Contender(call, min(times))


def obstacle(peer: Peer, libraries: Collection[str]) -> str:
    if peer.library not in libraries:
        return "left out by --peers"
    if not peers.installed(peer.library):
        return "not installed"
    if peer.needs and not peers.cpu_has(peer.needs):
        return f"needs a CPU with {peer.needs}"
    return ""


def enlist(contest: Contest, effort: Effort, libraries: Collection[str]) -> tuple[dict[str, Contender], dict[str, str]]:
    """The peers that do the job, and for each of the others why not."""
    present: dict[str, Contender] = {}
    absent: dict[str, str] = {}
    for peer in sorted(contest.peers, key=lambda peer: peer.fallback):
        if peer.fallback and present:
            continue
        if reason := obstacle(peer, libraries):
            absent[peer.name] = reason
            continue
        try:
            present[peer.name] = screened(checked_call(contest, peer), effort)
        except Exception as refusal:  # each library has its own error types
            if peer.library == "zenjit":
                raise
            message = f"{type(refusal).__name__}: {' '.join(str(refusal).split())[:160]}"
            absent[peer.name] = "wrong result" if isinstance(refusal, WrongResultError) else message
    return present, absent


def take_turns(
    pedantic: Callable[..., Any], contest: Contest, call: Call, rivals: dict[str, Contender], effort: Effort
) -> dict[str, float]:
    """Time our call through pytest-benchmark's `pedantic`, the rivals between its rounds; their seconds per call."""
    slowest = effort.cutoff * min((rival.best for rival in rivals.values()), default=0)
    turns: dict[str, list[float]] = {name: [] for name, rival in rivals.items() if rival.best <= slowest}
    ours = Contender(call, math.inf) if contest.before else screened(call, effort)
    rounds_left = effort.rounds

    def get_ready() -> None:
        if contest.before:
            contest.before()
        ours.get_ready(effort)

    def between_rounds() -> None:
        nonlocal rounds_left
        if not rounds_left:
            return  # after the extra call by which `pedantic` gets a result
        for name, times in turns.items():
            times.append(rivals[name].turn(effort))
        rounds_left -= 1
        if rounds_left:
            get_ready()

    get_ready()
    pedantic(call, teardown=between_rounds, rounds=effort.rounds, iterations=max(1, ours.loops(effort)))
    return {name: statistics.median(turns.get(name, [rival.best])) for name, rival in rivals.items()}
