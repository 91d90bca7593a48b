"""Every ISA tier by name, least preferred first."""

from . import arm, x86
from .generic import Portable, generic_tier
from .targets import ARCHITECTURE

_GENERIC = {"x86_64": x86.BASELINE, "aarch64": arm.BASELINE}.get(ARCHITECTURE) or generic_tier(Portable)

TIERS = {tier.name: tier for tier in (_GENERIC, *x86.TIERS, *arm.TIERS)}
PROBES = arm.PROBES if ARCHITECTURE == "aarch64" else {}  # the features to ask the operating system about


def lost_without(feature: str) -> str:
    """Of the features that tiers need, the one that goes when LLVM is told to do without this one."""
    return "avx" if feature in ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2") else feature
