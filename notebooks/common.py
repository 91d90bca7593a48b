"""What the notebooks share: a timer, and the look of their plots."""

import time
import timeit
from collections.abc import Callable

import matplotlib.pyplot as plt

import zenjit as zj

plt.rcParams.update(
    {
        "figure.dpi": 90,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": "medium",
        "legend.frameon": False,
    }
)


def seconds(work: Callable[[], object], budget: float = 0.25) -> float:
    """The fastest of the runs that fit the budget, two at least. A run before them compiles and warms up."""
    work()
    times, end = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timeit.timeit(work, number=1))
    return min(times)


def machine() -> str:
    """What a timing was taken on."""
    cpu = zj.cpu_info()
    return f"{cpu.name}, {cpu.isa}, {cpu.threads} thread{'s' * (cpu.threads > 1)}"
