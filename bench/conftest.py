"""Options, saving and the closing tables of `pytest bench`."""

# ruff: noqa: E402
import os
import sys

# These slow NumPy, and OpenBLAS reads them as it loads.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    if os.environ.pop(_name, None) and "numpy" in sys.modules:
        raise RuntimeError(f"NumPy was loaded with {_name} set, which slows it: unset it, or run `pytest bench` alone")
# The AVX2 tier meets peers held to AVX2. ONNX Runtime and ZenDNN cannot be held.
if os.environ.get("ZENJIT_ISA") == "avx2":
    os.environ.update(OPENBLAS_CORETYPE="Haswell", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    os.environ.update({f"{library}_ENABLE_INSTRUCTIONS": "AVX2" for library in ("MKL", "FBGEMM")})

import importlib.metadata
import platform
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_name
from pytest_benchmark.utils import get_tag
from threadpoolctl import threadpool_limits

import zenjit as zj
from bench import cases, headlines, peers, tables, timing
from bench.results import Result, Run, saved_runs

RESULTS = pytest.StashKey[list[Result]]()
EARLIER_RUNS = pytest.StashKey[set[Path]]()


def pytest_addoption(parser):
    group = parser.getgroup("zenjit benchmarks")
    group.addoption("--quick", action="store_true", help="three rounds of short samples, for tuning")
    group.addoption("--full", action="store_true", help="the whole cross product of shapes")
    group.addoption("--headlines", action="store_true", help="only the classes that the README quotes")
    group.addoption("--peers", metavar="NAMES", help=f"only these, by commas: {', '.join(peers.PACKAGES)}; or none")


def pytest_configure(config):
    config.stash[RESULTS] = []
    config.stash[EARLIER_RUNS] = set(saved_runs())
    chosen_libraries(config)  # a misspelt name stops the run here
    config.addinivalue_line("filterwarnings", "ignore:torch.quantize_per_tensor")  # deprecated, but its fastest
    # pytest-benchmark reads its options after this hook. Its own table would show only our side.
    config.option.benchmark_autosave = config.option.benchmark_autosave or get_tag()
    config.option.benchmark_quiet = not config.option.benchmark_compare


def pytest_generate_tests(metafunc):
    if "case_id" in metafunc.fixturenames:  # ids alone, because parameters are saved as JSON
        table = cases.table(metafunc.config.option.full)
        chosen = headlines.among(table) if metafunc.config.option.headlines else table
        metafunc.parametrize("case_id", [case.id for case in chosen])


def chosen_libraries(config):
    if config.option.peers is None:
        return set(peers.PACKAGES)
    known = {name.lower(): name for name in peers.PACKAGES}
    names = set(config.option.peers.lower().split(",")) - {"none"}
    if unknown := names - known.keys():
        raise pytest.UsageError(f"--peers got {', '.join(sorted(unknown))}; it takes {', '.join(known)} or none")
    return {known[name] for name in names}


@pytest.fixture(scope="session")
def libraries(pytestconfig):
    with threadpool_limits(peers.threads(), "blas"):
        yield chosen_libraries(pytestconfig)


@pytest.fixture(scope="session")
def effort(pytestconfig):
    return timing.QUICK if pytestconfig.option.quick else timing.CAREFUL


@pytest.fixture(scope="session")
def table(pytestconfig):
    return {case.id: case for case in cases.table(pytestconfig.option.full)}


@pytest.fixture(scope="session")
def class_sizes(table):
    return Counter((bar, case.dtype) for case in table.values() for bar in case.bars)


@pytest.fixture(scope="session")
def results(pytestconfig):
    return pytestconfig.stash[RESULTS]


def setting(config):
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {}
    for package in ("numba", "numpy", "torch", "zentorch", "onnxruntime", "openvino", "llama-cpp-python"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    options = zj.get_options()
    return {
        "cpu": f"{cpu} ({get_host_cpu_name()})",
        "isa": options["isa"] or zj.available_isas()[-1],
        "threads": options["threads"],
        "quick": config.option.quick,
        "versions": versions,
    }


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_machine_info(config):
    return setting(config)  # the default spends a second in py-cpuinfo


def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash[RESULTS]:
        blocks = {
            "cases": tables.aligned(tables.case_rows(results)),
            "bars": tables.aligned(tables.class_rows(results)),
            "setting": tables.notes(Run(results, setting(config))),
        }
        if config.option.verbose > 0:
            rows = [[r.id, name, tables.duration(time)] for r in results for name, time in r.peers.items()]
            blocks = {"every peer": tables.aligned([["Case", "Peer", "Time"], *rows]), **blocks}
        for title, lines in blocks.items():
            terminalreporter.section(title)
            terminalreporter.write_line("\n".join(lines))
        if saved := set(saved_runs()) - config.stash[EARLIER_RUNS]:
            terminalreporter.write_line(f"Saved as {max(saved)}")
