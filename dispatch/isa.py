"""What this machine offers: ISA tiers, usable cores and caches."""

from __future__ import annotations

import contextlib
import math
import os
import platform
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numba

from ..kernels.simd import TIERS, Target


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
    implied = next((tier.features for tier in TIERS.values() if name in tier.cpus), frozenset())
    flags = [flag.strip() for flag in listed.split(",")]
    return (implied | {f[1:] for f in flags if f.startswith("+")}) - {f[1:] for f in flags if f.startswith("-")}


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


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
