"""Estimate the speed of the Arm tiers' inner loops with llvm-mca, on any machine: `python -m scripts.arm_estimates`.

A loop's share of the peak is the time that its multiplications alone would take, over the time of the whole loop. It
assumes that all data are in L1. The models of these cores need LLVM 17 or later.
"""

import argparse
import re
import subprocess
from typing import NamedTuple

import numpy as np

import zenjit as zj
from zenjit._tools.inspection import inner_loop
from zenjit.dispatch.machine import isa
from zenjit.kernels import lang
from zenjit.kernels.simd import TIERS

CORES = {"neoverse-n1": "neon_dot", "neoverse-v1": "neon_i8mm"}
# The weight's type, its group, and the instruction that multiplies.
JOBS = {
    "float32": ("float32", 0, "fmla"),
    "int8": ("int8", -1, "sdot|smmla"),
    "int4, a scale for each row": ("int4", -1, "sdot|smmla"),
    "int4 in groups of 128": ("int4", 128, "sdot|smmla"),
    "int4 in groups of 32": ("int4", 32, "sdot|smmla"),
}
_TURNS = 200


class Loop(NamedTuple):
    text: str
    products: list[str]

    @property
    def spills(self) -> int:
        """Loads and stores of vector registers on the stack. Without a negative offset, x29 is a plain pointer."""
        return len(re.findall(r"\b(?:ld|st)u?[rp]\s+[qds]\d+.*\[(?:sp\b|x29, #-)", self.text))


def loop_of(tier: str, job: str) -> Loop:
    """Of a product with many rows."""
    dtype, group, mnemonic = JOBS[job]
    x = np.ones((96, 512), np.float32)
    weight = zj.quantize(x, dtype, block_size=group) if group else zj.prepack(x)
    with zj.options(isa=isa.available().get(tier) or TIERS[tier].emulated_on(isa.best())):
        plan = zj.explain(zj.linear, x, weight, quantize_input=bool(group))._plan
    text = inner_loop(lang.assembly(plan.main.variant, TIERS[tier]), mnemonic)
    return Loop(text, re.findall(rf"^\s*(?:{mnemonic})\s.*", text, re.MULTILINE))


def cycles(program: str, core: str, text: str) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_TURNS}", "-all-views=0", "-summary-view"]
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _TURNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    parser.add_argument("--show", action="store_true", help="print each loop")
    args = parser.parse_args()
    print("| Core | Product | Step | Share of its peak | Spills |\n|---|---|---|---|---|")
    for core, tier in CORES.items():
        for job in JOBS:
            loop = loop_of(tier, job)
            share = cycles(args.mca, core, "\n".join(loop.products)) / cycles(args.mca, core, loop.text)
            print(f"| {core} | {job} | `{loop.products[0].split()[0]}` | {share:.0%} | {loop.spills} |")
            if args.show:
                print(loop.text)


if __name__ == "__main__":
    main()
