"""All that depends on the operating system: the CPU's facts, limits, memory advice, bare threads, signals and forks."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_ulong, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    _library = ctypes.WinDLL("kernel32")
    give_way = _library.SwitchToThread
else:
    import resource

    _library = ctypes.CDLL(None)
    _library.pthread_self.restype = c_void_p
    give_way = _library.sched_yield

# Linux's; a Python built on old headers, as conda's is, lacks the names.
MADV_DONTNEED, MADV_FREE, MADV_HUGEPAGE, MADV_NOHUGEPAGE = 4, 8, 14, 15
madvise: Any = _library.madvise if sys.platform == "linux" else None  # None where those mean nothing

ROOMY_STACK = 8 << 20  # Linux's default
_Attributes = ctypes.c_int64 * 32  # room for any system's pthread_attr_t
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp5?(?:-\w+)*\.so[.\d]*$", re.MULTILINE)


def has_feature(entry: int, bit: int, name: str) -> bool:
    """Of an Arm CPU: by a bit of Linux's auxiliary vector, or by a name that macOS knows."""
    if sys.platform == "darwin":
        return bool(_sysctl(name))
    if sys.platform == "linux":
        _library.getauxval.restype = c_ulong
        return bool(_library.getauxval(c_ulong(entry)) >> bit & 1)
    return False


def _sysctl(name: str) -> int:
    """0 for a name that this macOS lacks."""
    value = ctypes.c_int64()
    _library.sysctlbyname(name.encode(), byref(value), byref(c_size_t(8)), None, c_size_t(0))
    return value.value


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, UnicodeError):
        return ""


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and those above it, since any of them may hold the limit."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / (controller if controllers else "") / p for p in (own, *own.parents)]
    return folders


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cgroup's CPU limit, rounded up to whole cores."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        text = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        with contextlib.suppress(ValueError, ZeroDivisionError):  # "max", or no such file
            quota, period = map(int, text.split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _openmp_places() -> Iterator[set[int]]:
    """The sets of cores that the OpenMP libraries in this process bind their threads to."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for path in set(_OPENMP_LIBRARY.findall(maps)):
        with contextlib.suppress(OSError, AttributeError):  # it is older than OpenMP 4.5
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cores)
                yield set(cores)


def _allowed_cores() -> set[int]:
    """This thread's affinity; but if OpenMP has bound it to one place, as importing PyTorch can, all the places."""
    own = os.sched_getaffinity(0)
    if any(map(os.environ.get, _OPENMP_BINDING)):
        with contextlib.suppress(OSError):
            places = list(_openmp_places())
            if os.sched_getaffinity(0) != own:  # LLVM's library binds the thread that first asks
                os.sched_setaffinity(0, own)
            if own in places:
                return own.union(*places)
    return own


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Lift OpenMP's binding of this thread for the block."""
    with contextlib.ExitStack() as after:
        if hasattr(os, "sched_getaffinity") and (own := os.sched_getaffinity(0)) != (allowed := _allowed_cores()):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, allowed)
                after.callback(os.sched_setaffinity, 0, own)
        yield


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(_allowed_cores()) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota(root) or cores)


def memory_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the cgroup's limit if that is less."""
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        total = 8 << 30
    folders = _cgroup_folders(root, "memory")
    limits = [_read(folder / name).strip() for folder in folders for name in ("memory.max", "memory.limit_in_bytes")]
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


@cache
def cache_bytes() -> dict[int, int]:
    """The size of each level of data cache. Where the system does not say, a Zen 3's."""
    sizes = {1: 32 << 10, 2: 512 << 10, 3: 32 << 20}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(ValueError):
            if _read(folder / "type").strip() != "Instruction":
                sizes[int(_read(folder / "level"))] = int(_read(folder / "size").strip().removesuffix("K")) << 10
    return sizes


def cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def is_rationed() -> bool:
    """Whether idle pages count against a limit, so that keeping them could fail anyone's next allocation."""
    if sys.platform == "win32":
        return True
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return _never_overcommits() or any(limit != resource.RLIM_INFINITY for limit in limits)


@cache
def _never_overcommits() -> bool:
    return _read(Path("/proc/sys/vm/overcommit_memory")).strip() == "2"


def start_thread(code: int, argument: int, stack_bytes: int) -> bool:
    """Run the C function on a thread unknown to the interpreter. False if the system refuses one."""
    if sys.platform == "win32":
        reserve, _library.CreateThread.restype = 0x10000, c_void_p
        handle = _library.CreateThread(None, c_size_t(stack_bytes), c_void_p(code), c_void_p(argument), reserve, None)
        return bool(handle and _library.CloseHandle(c_void_p(handle)))
    attributes, thread = _Attributes(), c_void_p()
    _library.pthread_attr_init(attributes)
    _library.pthread_attr_setstacksize(attributes, c_size_t(stack_bytes))
    error = _library.pthread_create(byref(thread), attributes, c_void_p(code), c_void_p(argument))
    _library.pthread_attr_destroy(attributes)
    if not error:
        _library.pthread_detach(thread)
    return not error


def stack_bytes() -> int:
    """Of this thread. Windows gives each at least the executable's own size."""
    size = c_size_t(ROOMY_STACK)
    if sys.platform == "darwin":
        _library.pthread_get_stacksize_np.restype = c_size_t
        return _library.pthread_get_stacksize_np(c_void_p(_library.pthread_self()))
    if sys.platform == "linux" and threading.current_thread() is not threading.main_thread():
        attributes = _Attributes()
        if not _library.pthread_getattr_np(c_void_p(_library.pthread_self()), attributes):
            _library.pthread_attr_getstacksize(attributes, byref(size))
            _library.pthread_attr_destroy(attributes)
    return size.value


def block_broken_pipes() -> None:
    """On this thread. A program may have made it fatal to write to a process that has died."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
