"""The `zenjit` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ... import __version__
from ..._options import get_options
from ...dispatch.runtime import code_cache
from ...kernels.simd import FLOATS
from ..inspection import cpu_info
from ..profiler import command as profiler


def _demo(arguments: argparse.Namespace) -> int:
    from . import demo

    return demo.run(small=arguments.small)


def _warmup(arguments: argparse.Namespace) -> int:
    from . import warmup

    warmup.run(arguments.dtype or ["float32", "bfloat16"])
    if not os.access(code_cache.folder(), os.W_OK):
        print(
            f"zenjit: cannot write to {code_cache.folder()}, so nothing was kept; set ZENJIT_CACHE_DIR", file=sys.stderr
        )
        return 1
    print(_cache_summary())
    return 0


def _cache_summary() -> str:
    sizes = code_cache.entries().values()
    return f"{code_cache.folder()}: {len(sizes)} kernels, {sum(sizes) / 1024:.0f} KiB"


def _info(arguments: argparse.Namespace) -> int:
    import llvmlite
    import numba
    import numpy

    options = " ".join(f"{name}={value}" for name, value in get_options().items())
    print(f"zenjit {__version__} ({', '.join(f'{m.__name__} {m.__version__}' for m in (numba, llvmlite, numpy))})")
    print(cpu_info(), f"{'options':17}{options}", f"{'kernel cache':17}{_cache_summary()}", sep="\n")
    return 0


def _cache(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        entries = code_cache.entries()
        for path in entries:
            path.unlink(missing_ok=True)
        print(f"Removed {len(entries)} kernels")
    print(_cache_summary())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="zenjit", description="JIT-compiled deep-learning operators for NumPy.")
    parser.add_argument("--version", action="version", version=f"zenjit {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, run: object, description: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=description, description=description)
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "run each operator family, check it against float64, and time it against NumPy")
    demo.add_argument("--small", action="store_true", help="use tiny sizes: a quick check, with times that mean little")
    command("info", _info, "show the CPU, its ISA tiers, the options in force and the kernel cache")
    warmup = command("warmup", _warmup, "compile the common kernels into the kernel cache")
    warmup.add_argument(
        "--dtype",
        action="append",
        choices=FLOATS,
        help="default: float32 and bfloat16",
    )
    command("cache", _cache, "show or empty the kernel cache").add_argument(
        "action", choices=["info", "clear"], nargs="?", default="info"
    )
    profiler.add_arguments(
        command("profile", profiler.run, "report where the time goes in logs of zenjit, ZenDNN, oneDNN or PyTorch")
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        get_options()
    except ValueError as error:  # a bad environment variable
        print(f"zenjit: {error}", file=sys.stderr)
        return 2
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"zenjit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
