"""Other processes compile the very same code, and nothing depends on their doing so."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import zenjit as zj
from zenjit.dispatch.machine import system
from zenjit.dispatch.runtime import code_cache, compilers
from zenjit.kernels import lang, runtime
from zenjit.kernels.gemm import blocking
from zenjit.kernels.simd import TIERS

TIER = TIERS["generic"]
OURS = [blocking.either.bind(limit=1, few=None, many=None).variant, runtime.signature.bind().variant]


@lang.kernel(runtime.ModeSwap)
def plus(mode: int, /, *, amount: int) -> int:
    return mode + amount


def job_of(variant):
    return compilers.Job(variant, TIER, compilers.symbol_of(variant, TIER))


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The processes, on a machine of two cores with no kernel loaded or stored."""
    code_cache.in_default_float_mode(int)
    compilers.crew.dismiss()
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    monkeypatch.setattr(system, "usable_cores", lambda: 2)
    monkeypatch.setattr(code_cache, "_KERNELS_PER_PROCESS", 1)
    monkeypatch.setattr(code_cache, "_addresses", {})
    monkeypatch.setenv("ZENJIT_CACHE_DIR", str(tmp_path))
    yield processes
    assert all(process.returncode is not None for process in processes)


def test_another_process_gives_the_same_code_or_none(started):
    users, stale = job_of(plus.bind(amount=1).variant), compilers.Job(OURS[0], TIER, "either_of_other_sources")
    jobs = [users, stale, *map(job_of, OURS)]
    compilers.crew.hire(5)
    codes = [job.done.wait(100) and job.code for job in compilers.crew.offer(jobs)]
    compilers.crew.dismiss()
    assert codes == [None, None, *(lang.object_code(job.variant, TIER, job.symbol) for job in jobs[2:])]
    assert len(started) == 1


def test_an_idle_process_ends(started, monkeypatch):
    monkeypatch.setattr(compilers, "_SCRIPT", STUCK)
    monkeypatch.setattr(compilers, "_IDLE_SECONDS", 0.01)
    compilers.crew.hire(1)
    started[0].wait(50)


def test_an_empty_cache_starts_a_process_on_the_kernels_that_products_run(started, monkeypatch):
    offered = []
    monkeypatch.setattr(compilers.crew, "offer", offered.extend)
    with zj.options(threads=2):
        code_cache._load_first()
        compilers.crew.dismiss()
    with zj.options(threads=1):
        x, packed = np.ones((200, 64), np.float32), zj.prepack(np.ones((64, 64), np.float32))
        model = zj.jit(lambda x: (zj.linear(x, packed), zj.gated_mlp(x[:1], packed, x[:64, :32])))
        model(x)
        (compiled,) = model._traces.values()
    own = [runtime.launch.bind(), runtime.meeting.bind(), runtime.worker.bind(pool=0, me=0, scratch=0)]
    used = [b.variant for b in own] + [variant for node in compiled.nodes for variant in node.plan().kernels()]
    assert len(started) == 1 and offered
    assert {job.variant.name for job in offered} <= {variant.name for variant in used if not variant.key}


STUCK = "import pickle, sys, time; pickle.dump(None, sys.stdout.buffer); sys.stdout.flush(); time.sleep(100)"
MISHAPS = {
    "dies": (compilers, "_SCRIPT", "raise SystemExit"),
    "prints": (compilers, "_SCRIPT", "print('hello')"),
    "hangs": (compilers, "_SCRIPT", STUCK),
    "is missing": (sys, "executable", "/no/such/python"),
    "is no Python": (sys, "executable", "/usr/bin/an-application"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_this_process_compiles_what_another_does_not(started, monkeypatch, tmp_path, mishap):
    monkeypatch.setattr(*MISHAPS[mishap])
    monkeypatch.setattr(compilers, "_IMPORTABLE", {*compilers._IMPORTABLE, "tests"})
    monkeypatch.setattr(compilers, "_PATIENCE_SECONDS", 0.1)
    first = 100 * (1 + list(MISHAPS).index(mishap))
    kernels = [(plus.bind(amount=first + n).variant, TIER) for n in range(8)]
    code_cache.compile_together(kernels, 2)
    assert set(kernels) <= code_cache._addresses.keys() and len(list(tmp_path.iterdir())) == 8
    assert len(started) == (not mishap.startswith("is"))


def test_stored_kernels_or_one_thread_start_no_process(started):
    kernels = [(plus.bind(amount=-n).variant, TIER) for n in range(1, 4)]
    code_cache.compile_together(kernels, 1)
    assert not started
    code_cache.compile_together(kernels, 2)
    code_cache._addresses.clear()
    code_cache.compile_together(kernels, 2)
    assert len(started) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot signal itself")
def test_an_interrupt_ends_the_other_processes(started, monkeypatch):
    monkeypatch.setattr(code_cache, "compile_listeners", [lambda name: os.kill(os.getpid(), signal.SIGINT)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            code_cache.compile_together([(plus.bind(amount=1000 + n).variant, TIER) for n in range(4)], 2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(started) == 1 and started[0].returncode is not None
