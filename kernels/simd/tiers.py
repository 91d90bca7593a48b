"""Every ISA tier by name, least preferred first."""

from . import arm, x86
from .generic import Portable, generic_tier
from .targets import Target

_FAMILIES = {"x86_64": x86.X86, "aarch64": arm.Arm, "arm64": arm.Arm}
_GENERIC = generic_tier(_FAMILIES.get(Target.triple.partition("-")[0], Portable))

TIERS = {tier.name: tier for tier in (_GENERIC, *x86.TIERS)}


def lost_without(feature: str) -> str:
    """Of the features that tiers need, the one that goes when LLVM is told to do without this one."""
    return "avx" if feature in ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2") else feature
