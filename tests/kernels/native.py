"""Running a kernel on arrays, with no operator around it."""

import numpy as np

from zenjit.dispatch.machine import settings
from zenjit.dispatch.program.plans import Plan
from zenjit.dispatch.program.programs import Program


def run_plan(add_phases, *arrays):
    """`add_phases(plan, *operands)` fills in a plan, which then runs once."""
    plan = Plan(settings.current(), arrays, None)
    add_phases(plan, *plan.operands)
    Program.of_one(plan).run(*arrays)
    return plan


def run(kernel, tasks=1, **arguments):
    """Run a `Task` kernel, with arrays in place of operands. Returns its variant."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}

    def add_phases(plan, *operands):
        plan.phase(kernel.bind(**arguments | dict(zip(arrays, operands, strict=True))), tasks, 1)

    return run_plan(add_phases, *arrays.values()).kernels()[0]
