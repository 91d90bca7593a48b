"""Every operator at once from eight threads, beside process pools, cache clears and interrupts.

    python -m tests.dispatch.soak SECONDS

It fails on a wrong answer, a hang or growing memory.
"""

import contextlib
import faulthandler
import gc
import hashlib
import io
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import zenjit as zj
from tests.support.cases import CASES
from tests.support.cases.source import Source, arrays_in
from zenjit import _call
from zenjit._tools import cli as _cli

THREADS = 8
GROWTH_BYTES = 24 << 20  # allocators' pools settle within this
STRETCHES = 4  # a leak grows in each of them, and a pool that is still filling does not
JOBS = [(name, 0) for name in CASES]


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def problem(job):
    name, seed = job
    return CASES[name](Source.seeded(seed, least=1))


def digest(result):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays_in(result))).digest()


def answer(job):
    return digest(problem(job).run())


def checked_answer(job):
    made = problem(job)
    made.check(result := made.run())
    return digest(result)


class Soak:
    def __init__(self):
        self.expected = {job: checked_answer(job) for job in JOBS}
        self.weight = Source.seeded(0).rng.standard_normal((256, 256), "float32")
        self.square = digest(zj.linear(self.weight, zj.prepack(self.weight)))
        self.stop, self.calls, self.interrupts = threading.Event(), itertools.count(), 0
        self.laps = threading.Semaphore(0)  # released by each thread once it has done every job

    def step(self, job):
        assert answer(job) == self.expected[job], job
        assert digest(zj.linear(self.weight, self.weight, const_weights=True)) == self.square
        next(self.calls)

    def compute(self, number):
        with zj.options(threads=1 + number % 4):
            for done, job in enumerate(itertools.islice(itertools.cycle(JOBS), 5 * number, None)):
                if self.stop.is_set():
                    return
                if done == len(JOBS):
                    self.laps.release()
                self.step(job)

    def clear_caches(self):
        while not self.stop.wait(0.2):
            zj.weight_cache.clear()
            _call._plans.clear()

    def use_pool(self, method):
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map_async(answer, JOBS).get(120) == list(self.expected.values()), method

    def be_interrupted(self, seconds):
        """Work on the main thread, where Ctrl-C lands."""
        end, jobs = time.monotonic() + seconds, itertools.cycle(JOBS)
        while time.monotonic() < end:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + self.interrupts % 17 * 0.003)
                while time.monotonic() < end:  # Python drops an interrupt that lands in a finalizer
                    self.step(next(jobs))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                self.interrupts += 1

    def run(self, seconds):
        with ThreadPoolExecutor(THREADS + 1) as threads:
            work = [threads.submit(self.clear_caches), *(threads.submit(self.compute, n) for n in range(THREADS))]
            try:
                self.use_pool("fork")
                self.use_pool("spawn")
                self.be_interrupted(seconds / 2)
                # Until then a thread may still compile a kernel, or touch its arena for the first time.
                assert all(self.laps.acquire(timeout=120) for _ in range(THREADS)), [
                    w.result(0) for w in work if w.done()
                ]
                for _ in range(STRETCHES):
                    settled = resident_bytes()
                    with contextlib.redirect_stdout(io.StringIO()):
                        _cli.main(["cache", "clear"])
                    self.be_interrupted(seconds / 2)
                    if (growth := resident_bytes() - settled) < GROWTH_BYTES:
                        break
                self.use_pool("fork")
            finally:
                self.stop.set()
        for done in work:
            done.result()
        assert self.interrupts and growth < GROWTH_BYTES, (self.interrupts, growth)
        print(f"{next(self.calls)} rounds, {self.interrupts} interrupts, memory grew by {growth >> 10} KiB")


if __name__ == "__main__":
    duration = float(sys.argv[1])
    faulthandler.dump_traceback_later(duration + 300, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    Soak().run(duration)
