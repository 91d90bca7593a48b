"""Whatever the process around it has set, zenjit gives the same results at a fair cost."""

import os
import platform
import signal
import sys
import textwrap

import numpy as np
import pytest

import zenjit as zj
from tests.support import run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets limits and reads /proc")
x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it sets MXCSR")

_HELPERS = """
import ctypes, os, re, resource, signal, threading

def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def leave_room(mebibytes):
    resource.setrlimit(resource.RLIMIT_AS, ((status("VmSize") << 10) + (mebibytes << 20), resource.RLIM_INFINITY))

def swap_mxcsr(word):
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    old, environment[7] = environment[7], word
    libm.fesetenv(environment)
    return old & ~0x3F  # without the flags

DEFAULT = 0x1F80
FLUSH, DENORMALS_ARE_ZERO, DOWN, UP, TOWARD_ZERO = (DEFAULT | bits for bits in (0x8000, 0x40, 0x2000, 0x4000, 0x6000))
"""


def run(script, **environment):
    return run_python(_HELPERS + textwrap.dedent(script), **environment).stdout


@x86_linux
@pytest.mark.parametrize("first", ["DEFAULT", "FLUSH | DENORMALS_ARE_ZERO | UP"])
def test_the_floating_point_mode_changes_no_bit(first):
    run(f"""
        x = np.tile(np.float32([1e-39, 1 / 3, -0.7, 2e-38]), 1 << 17)
        factor = np.float32([0.3])
        expected = (x * factor).tobytes()
        q = np.random.default_rng(0).standard_normal((3, 5, 24))
        attended = set()
        for mode in {first}, FLUSH, DENORMALS_ARE_ZERO, DOWN, UP, TOWARD_ZERO, DEFAULT:  # the first starts the pool
            for threads in 3, 1:
                with zj.options(threads=threads, weight_cache_bytes=mode):  # new options, so a new plan
                    swap_mxcsr(mode)
                    y, z = zj.apply(x, zj.post.mul(factor)), zj.attention(q, q, q)
                    assert swap_mxcsr(DEFAULT) == mode
                assert y.tobytes() == expected, (mode, threads)
                attended.add(z.tobytes())
        assert len(attended) == 1
    """)


@x86_linux
def test_a_kernel_compiled_under_flushing_keeps_its_constants(tmp_path):
    script = """
        tiny = float(np.float32(1e-39))
        swap_mxcsr(FLUSH | DENORMALS_ARE_ZERO)
        y = zj.post.custom(lambda v: v + tiny)(np.zeros(1, np.float32))
        swap_mxcsr(DEFAULT)
        assert y[0] == np.float32(1e-39) > 0
    """
    run(script, ZENJIT_CACHE_DIR=str(tmp_path))


@linux
def test_small_stacks_compile_and_compute(tmp_path):
    script = """
        rng = np.random.default_rng(0)
        x, q = rng.standard_normal((70, 512)), zj.quantize(rng.standard_normal((96, 512), np.float32), block_size=2)
        threading.stack_size(65536)
        found = []
        thread = threading.Thread(target=lambda: found.extend(zj.linear(x, q) for _ in range(20)))
        thread.start(), thread.join()
        found.append(zj.linear(x, q))
        weight = q.codes * q.scale.astype(np.float64).repeat(2, 1)
        assert len(found) == 21 and threading.stack_size() == 65536
        assert all(np.allclose(y, x @ weight.T, 0, 1e-11) for y in found)
    """
    run(script, ZENJIT_NUM_THREADS="3", ZENJIT_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="it needs POSIX signals")
@pytest.mark.parametrize("work", ["zj.apply(x, 'relu')", "zj.post.custom(lambda v: v)"])
def test_any_handler_may_raise_during_the_first_compile(tmp_path, work):
    script = f"""
        from numba.core.typing import BaseContext
        heard = []
        def handler(number, frame):
            heard.append(number)
            raise TimeoutError
        numbers = signal.SIGALRM, signal.SIGUSR1
        for number in numbers:
            signal.signal(number, handler)
        def insert(*arguments, real=getattr(BaseContext, "_insert_global"), calls=[]):
            calls.append(1)
            for number in numbers * (len(calls) == 20):  # while Numba fills its tables
                signal.raise_signal(number)
            return real(*arguments)
        setattr(BaseContext, "_insert_global", insert)
        x = np.float32([-1, 2])
        try:
            {work}
        except TimeoutError:
            print("raised")
        assert heard == list(numbers) and all(signal.getsignal(number) is handler for number in numbers)
        assert zj.apply(x, "relu").tolist() == [0, 2]
    """
    assert run(script, ZENJIT_CACHE_DIR=str(tmp_path)) == "raised\n"


@linux
def test_a_good_file_is_not_called_damaged_when_memory_is_short(tmp_path):
    zj.save(tmp_path / "w", {"w": zj.prepack(np.ones((4096, 4096), np.float32))})
    run(f"""
        for room in 32, 96:  # too little to map it, and then to pack it
            leave_room(room)
            try:
                zj.load({str(tmp_path / "w")!r})
            except MemoryError:
                continue
            raise AssertionError(room)
    """)


@linux
def test_a_limit_on_address_space_leaves_what_numpy_would():
    run("""
        x = np.broadcast_to(np.ones(1 << 18, np.float32), (300, 1 << 18))  # a MiB to a row
        with zj.options(threads=2):
            zj.apply(x[:40], "relu")
        leave_room(400)
        with zj.options(threads=64):
            for rows in 260, 262, 264:
                assert zj.apply(x[:rows], "relu")[-1, -1] == 1
        np.empty(300 << 20, np.uint8)
    """)


@linux
def test_threads_between_calls_hold_no_memory():
    run("""
        x, called, leave = np.ones(64, np.float32), threading.Semaphore(0), threading.Event()
        zj.apply(x, "relu")
        before = status("VmRSS")
        for _ in range(200):
            threading.Thread(target=lambda: (zj.apply(x, "relu"), called.release(), leave.wait()), daemon=True).start()
            called.acquire()
        assert status("VmRSS") - before < 200 * 100  # KiB
    """)


@linux
@pytest.mark.parametrize("binding", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_openmp_binds_only_its_own_threads(binding):
    cores = sorted(os.sched_getaffinity(0))
    script = f"""
        try:
            ctypes.CDLL("libgomp.so.1")  # as importing PyTorch does
        except OSError:
            raise SystemExit
        bound, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        print(zj.get_options()["threads"])
        with zj.options(threads=2):
            zj.apply(np.ones(1 << 20, np.float32), "relu")
        (worker,) = set(os.listdir("/proc/self/task")) - others
        assert sorted(os.sched_getaffinity(int(worker))) == {cores} and os.sched_getaffinity(0) == bound
    """
    value = "true" if binding == "OMP_PROC_BIND" else " ".join(map(str, cores))
    if not (threads := run(script, ZENJIT_NUM_THREADS="", OMP_NUM_THREADS="", **{binding: value})):
        pytest.skip("there is no libgomp")
    assert int(threads) == zj.cpu_info().cores


@pytest.mark.parametrize(("features", "kept"), [("-avx512f", ("generic", "avx2")), ("-sse4.1", ("generic",))])
def test_numbas_list_of_features_amends_the_cpus_own(features, kept):
    tiers = run_python("print(*zj.available_isas())", NUMBA_CPU_FEATURES=features).stdout.split()
    assert tiers == [name for name in zj.available_isas() if name.startswith(kept)]


def test_sizes_count_the_data():
    weight = np.ones((1024, 1024), np.float32)
    q = zj.quantize(weight, "int4", block_size=32)
    measures = [sys.getsizeof, pytest.importorskip("dask.sizeof").sizeof]
    for value, nbytes in (zj.prepack(weight), 4 << 20), (q, q.nbytes), (zj.post.add(weight), 4 << 20):
        assert all(nbytes <= measure(value) < 1.05 * nbytes for measure in measures)


@x86_linux
def test_a_weight_packed_under_another_rounding_serves_later_calls():
    run("""
        rng = np.random.default_rng(0)
        x, weight = rng.standard_normal((1, 4, 4, 16), np.float32), rng.standard_normal((3, 3, 1, 16))
        packed, how = zj.prepack(weight, "conv2d", groups=16), {"dtype": "float32", "groups": 16}
        swap_mxcsr(UP)
        first = zj.conv2d(x, packed, **how), zj.conv2d(x, weight, const_weights=True, **how)
        swap_mxcsr(DEFAULT)
        later = zj.conv2d(x, packed, **how), zj.conv2d(x, weight, const_weights=True, **how)
        cold = zj.conv2d(x, zj.prepack(weight, "conv2d", groups=16), **how)
        assert all(np.array_equal(y, cold) for y in (*first, *later))
    """)
