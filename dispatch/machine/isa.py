"""The ISA tiers that this machine offers."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm
import numba

from ...kernels.simd import TIERS, Target
from ...kernels.simd.tiers import PROBES, lost_without
from . import system


@cache
def cpu_features() -> frozenset[str]:
    if PROBES:
        return frozenset(name for name, probe in PROBES.items() if system.has_feature(*probe))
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


def microarchitecture() -> str:
    return llvm.get_host_cpu_name()
