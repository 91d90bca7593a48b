"""What `testing.benchmark` adds to pytest-benchmark: its facts, its table, and its warning about comparisons.

The table's plugin is registered by a session's first call, so a project that makes none is left alone.
"""

from __future__ import annotations

import platform
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite
import numba
import numpy as np

from .._graph.jitted import Jitted
from ..dispatch.machine import settings, system
from ..dispatch.planners import limits
from ..dispatch.runtime import tracing
from .profiler import tables, text
from .profiler.program_traffic import work_of
from .profiler.read_zenjit import arithmetic
from .profiler.traffic import bytes_moved

_PLUGIN = "zenjit"
_SETTING = {"cpu": "CPU", "isa": "ISA tier", "threads": "thread count"}  # times compare only where these agree
_COLUMNS = {
    "kernel": tables.Column("Kernel", "text", 1),
    "bytes": tables.Column("Bytes", "count", 2),
    "gflops": tables.Column("GFLOPS", "rate"),
    "gb_per_s": tables.Column("GB/s", "rate"),
    "share": tables.Column("% of limit", "percent"),
    "limit": tables.Column("Limit", "text", 3),
}


@cache
def _limit(name: str, now: settings.Settings) -> float:
    """Operations of a type, or bytes of "memory", in a nanosecond under the options in force."""
    return limits.read_bandwidth() if name == "memory" else limits.peak_gflops(name)


def _work(op: Any, args: Any, kwargs: Any, result: Any, records: list[tracing.Record]) -> tuple[Any, dict[str, float]]:
    """The bytes or None, and the operations by the type that they multiply in."""
    if isinstance(op, partial):
        return _work(op.func, op.args + args, op.keywords | kwargs, result, records)
    nbytes: float | None
    if isinstance(op, Jitted):
        nbytes, counts = work_of(op, args, kwargs)
    else:
        nbytes, counts = bytes_moved(op, args, kwargs, result), [record.flops for record in records]
    flops: dict[str, float] = {}
    for record, count in zip(records, counts, strict=False):
        if count:
            name = arithmetic(record.kernel, list(record.dtypes))
            flops[name] = flops.get(name, 0) + count
    return nbytes, flops


def _rates(nbytes: float | None, flops: dict[str, float], nanoseconds: float) -> dict[str, Any]:
    """The limit that binds is the one under which the work would take longest."""
    now, found, least = settings.current(), dict[str, Any](), {}
    if total := sum(flops.values()):
        found |= {"flops": total, "gflops": total / nanoseconds}
        least[max(flops, key=flops.__getitem__)] = sum(count / _limit(name, now) for name, count in flops.items())
    if nbytes:
        found |= {"bytes": round(nbytes), "gb_per_s": nbytes / nanoseconds}
        least["memory"] = nbytes / _limit("memory", now)
    if least:
        found |= {"limit": max(least, key=least.__getitem__), "share": max(least.values()) / nanoseconds}
    return found


def run(fixture: Any, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    records: list[tracing.Record] = []
    with tracing.listening(records.append):
        op(*args, **kwargs)
    result, info, now = fixture(op, *args, **kwargs), fixture.extra_info, settings.current()
    main = max(records, key=lambda record: (record.flops, record.seconds), default=None)
    versions = {module.__name__: module.__version__ for module in (sys.modules["zenjit"], numba, llvmlite, np)}
    info.update(cpu=system.cpu_name(), isa=now.isa.name, threads=now.threads, kernel=main and main.kernel)
    info["versions"] = versions | {"python": platform.python_version()}
    if fixture.stats:  # there are none under --benchmark-disable
        nbytes, flops = _work(op, args, kwargs, result, records)
        if "flops" in info:  # the user's own count
            flops = {arithmetic(main.kernel, list(main.dtypes)) if main else "float32": info["flops"]}
        info.update(_rates(info.get("bytes", nbytes), flops, fixture.stats.stats.median * 1e9))
        if report := _report_for(fixture):
            report.add(fixture)
    return result


class _Report:
    """A plugin of one pytest session."""

    def __init__(self, session: Any) -> None:
        self._session = session  # pytest-benchmark's
        self._rows: list[list[Any]] = []
        self._notes: dict[str, None] = {}

    def add(self, fixture: Any) -> None:
        info = fixture.extra_info
        shown = info | {
            "share": info.get("share") and 100 * info["share"],
            "kernel": (info["kernel"] or "").partition("(")[0],
        }
        self._rows.append([fixture.name, *map(shown.get, _COLUMNS)])
        versions = ", ".join(f"{name} {version}" for name, version in info["versions"].items())
        self._notes[f"{info['cpu']}, {info['isa']}, {info['threads']} thread(s); {versions}"] = None
        for saved in (self._session.compared_mapping or {}).values():
            then = saved.get(fixture.fullname, {}).get("extra_info", {})
            changed = [
                f"{what} {then[key]}, now {info[key]}"
                for key, what in _SETTING.items()
                if then.get(key, info[key]) != info[key]
            ]
            if changed:
                message = f"The saved run is not comparable: it had {'; '.join(changed)}"
                self._notes[message] = None
                warnings.warn(message, stacklevel=4)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        table = tables.Table("", [tables.Column("Name", "text"), *_COLUMNS.values()], self._rows)
        terminalreporter.section("zenjit", sep="-")
        for line in [text.plain(text.Fitted(table)), *self._notes]:
            terminalreporter.write_line(line)


def _report_for(fixture: Any) -> _Report | None:
    """The fixture's only tie to its session is its test's `warn` method. A stand-in for the fixture has none."""
    if not hasattr(fixture, "_warner"):
        return None
    plugins = fixture._warner.__self__.config.pluginmanager
    if not plugins.has_plugin(_PLUGIN):
        plugins.register(_Report(plugins.get_plugin("pytest-benchmark")), _PLUGIN)
    return plugins.get_plugin(_PLUGIN)
