"""Run `tests/elsewhere.py` on an aarch64 Python under qemu, or on a Windows Python under Wine.

It needs micromamba, and `qemu-aarch64` or `wine`. The other platform's Python comes from conda-forge, and its packages
are wheels of the versions installed here. They are kept beside this environment.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import zenjit as zj

ROOT = Path(__file__).parents[1]
# qemu's name for a CPU whose best tier each is.
ARM_CPUS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_i8mm": "max,sve=off,sme=off,pauth=off"}
PLATFORMS = {
    "arm": ("qemu-aarch64", "linux-aarch64", ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]),
    "windows": ("wine", "win-64", ["win_amd64"]),
}
_PACKAGES = "numba", "llvmlite", "numpy", "ml_dtypes", "platformdirs", "rich", "safetensors", "pytest"


def run(*command: object, **variables: object) -> None:
    """Through pipes, since under Wine Python cannot start on a file or a closed input."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, input=b"", capture_output=True)
    sys.stdout.buffer.write(done.stdout + done.stderr)
    sys.stdout.flush()
    done.check_returncode()


def installed(name: str) -> Path:
    """The folder of that platform's Python. Its packages are in `site`."""
    _, subdir, tags = PLATFORMS[name]
    folder, python = Path(sys.prefix, name), f"{sys.version_info.major}.{sys.version_info.minor}"
    wanted = [f"{package}=={version(package)}" for package in _PACKAGES]
    wanted += ["colorama"] * (name == "windows")  # pip goes by this system's markers
    stamp = folder / "wanted.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        system = ["sysroot_linux-aarch64=2.28", "libstdcxx", "zlib"] if name == "arm" else []
        create = ["micromamba", "create", "-qy", "-p", folder, "--platform", subdir, "-c", "conda-forge"]
        run(*create, f"python={python}", *system, CONDA_OVERRIDE_GLIBC=2.28)
        wheels = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
        run(
            sys.executable, "-m", "pip", "install", "-q", "--no-warn-conflicts", *wheels, "-t", folder / "site", *wanted
        )
        stamp.write_text("\n".join(wanted))
    return folder


def on_arm(folder: Path, check: list[object]) -> None:
    def on_tier(turn: int, tier: str) -> None:
        qemu = ["qemu-aarch64", "-cpu", ARM_CPUS[tier], "-L", folder / "aarch64-conda-linux-gnu/sysroot"]
        own = ["-E", f"LD_LIBRARY_PATH={folder / 'lib'}", folder / "bin/python"]
        more = ["--tier", tier, "--turn", turn, "--compiler", sys.executable]
        run(*qemu, *own, "-m", "tests.elsewhere", *check, *more, PYTHONPATH=folder / "site", OPENBLAS_CORETYPE="ARMV8")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(on_tier, range(len(ARM_CPUS)), ARM_CPUS))


def on_windows(folder: Path, check: list[object]) -> None:
    python = ["wine", folder / "python.exe", "-m", "tests.elsewhere"]
    paths = {"WINEPREFIX": folder / "wine", "WINEPATH": folder / "Library/bin", "PYTHONPATH": folder / "site"}
    runtime = "ucrtbase=n,b;winedbg.exe="  # Wine's own C library lacks functions that NumPy calls; a crash must exit
    try:
        run(*python, *check, "--tier", zj.available_isas()[-1], WINEDEBUG="-all", WINEDLLOVERRIDES=runtime, **paths)
    finally:
        run("wineserver", "--wait", **paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=PLATFORMS)
    parser.add_argument("--short", action="store_true", help="a seed for each case, and a few of the larger calls")
    args = parser.parse_args()
    if absent := [program for program in ("micromamba", PLATFORMS[args.platform][0]) if not shutil.which(program)]:
        parser.error(f"it needs {' and '.join(absent)} on the PATH")
    folder = installed(args.platform)
    with tempfile.TemporaryDirectory() as scratch:
        results = [Path(scratch, "results.npz"), *["--short"] * args.short]
        run(sys.executable, "-m", "tests.elsewhere", "record", *results)
        (on_arm if args.platform == "arm" else on_windows)(folder, ["check", *results])


if __name__ == "__main__":
    main()
