"""What this machine offers: ISA tiers, usable cores and caches."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numba

from ...kernels.simd import TIERS, Target
from ...kernels.simd.tiers import lost_without

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp5?(?:-\w+)*\.so[.\d]*$", re.MULTILINE)


@cache
def cpu_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot ask on every platform
        return frozenset()


def _numba_features() -> frozenset[str]:
    """What Numba's compile target allows, which users narrow to keep to an older CPU."""
    name, listed = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if listed is None:
        return cpu_features() if numba.config.ENABLE_AVX else frozenset()
    # The list amends the features of the CPU that is named, by default this one, from left to right.
    name = microarchitecture() if name is None else name
    features = set(next((tier.features for tier in TIERS.values() if name in tier.cpus), ()))
    if name == microarchitecture() and name not in ("generic", "x86-64"):
        features = set(cpu_features())
    for flag in map(str.strip, listed.split(",")):
        if flag.startswith("+"):
            features.add(flag[1:])
        elif flag.startswith("-"):
            features.discard(lost_without(flag[1:]))
    return frozenset(features)


@cache
def available() -> dict[str, Target]:
    """The tiers that can run here, least preferred first."""
    features = cpu_features() & _numba_features()
    return {name: tier for name, tier in TIERS.items() if tier.features <= features}


def best() -> Target:
    return list(available().values())[-1]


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


def microarchitecture() -> str:
    return llvm.get_host_cpu_name()
