"""The arguments of `zenjit profile`. Every run of `zenjit` imports this, so the work is in `session`."""

import argparse
import math
import sys

_BACKENDS = {
    "zenjit": "zenjit",
    "zendnn": "zendnn",
    "zentorch": "zendnn",
    "onednn": "onednn",
    "dnnl": "onednn",
    "benchdnn": "onednn",
    "pytorch": "pytorch",
    "torch": "pytorch",
}


def _backend(text: str) -> str | None:
    """A version may follow the name, as in zendnn_5.2; the log itself shows which it is."""
    name = text.lower().rstrip("0123456789._-")
    if name != "auto" and name not in _BACKENDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of zenjit, zendnn, onednn, pytorch, auto")
    return _BACKENDS.get(name)


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-12 <= number <= 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _whole(text: str, least: int = 1) -> int:
    if not text.isdecimal() or not least <= int(text) <= 10**12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


def _iteration(text: str) -> int | str:
    if text != "all" and not (text.removeprefix("-").isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an iteration: count from 1, or back from -1, or give 'all'")
    return text if text == "all" else int(text)


def _peaks(text: str) -> dict[str, float]:
    """Peaks by type; the key "" is for any type."""
    return {name.strip(): _positive(value) for name, _, value in (part.rpartition("=") for part in text.split(","))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", metavar="LOG", help="a zenjit, ZenDNN, oneDNN or PyTorch log, maybe gzipped; - is stdin")
    add(
        "--backend",
        type=_backend,
        action="append",
        metavar="NAME",
        help="zenjit, zendnn, onednn or pytorch (default: detected)",
    )
    add("--iterations", type=_whole, action="append", metavar="N", help="how many the log holds (default: detected)")
    add(
        "--iteration",
        type=_iteration,
        action="append",
        metavar="I",
        help="the one to report, from 1, or 'all' (default: the last but one)",
    )
    add(
        "--time",
        type=_positive,
        action="append",
        metavar="SECONDS",
        help="your program's time for that iteration, the base of impact",
    )
    add("--label", action="append", metavar="NAME", help="a name for each log, in order (default: its file's)")
    add(
        "--peak-gflops",
        type=_peaks,
        action="append",
        metavar="X",
        help="the base of efficiency: a number, or f32=435,bf16=880",
    )
    add("--replay", action="store_true", help="also time the log's products, norms and convolutions on zenjit")
    add(
        "--top",
        type=lambda text: _whole(text, 0),
        default=20,
        metavar="N",
        help="rows shown per table; 0 is all (default: 20)",
    )
    add = parser.add_argument_group("exports", "Each takes a file, or - for standard output.").add_argument
    add("--csv", metavar="FILE", help="the table by shape")
    add("--xlsx", metavar="FILE", help="an Excel workbook with charts")
    add("--json", metavar="FILE", help="every table")
    add("--slice", metavar="FILE", help="the log's own lines for the iteration")
    add("--benchdnn", metavar="FILE", help="the distinct products, as a batch file for benchdnn --matmul")
    parser.epilog = "Give --backend, --iterations, --iteration, --time and --peak-gflops once, or once for each log."


def run(args: argparse.Namespace) -> int:
    from .model import ProfileError
    from .session import run_session

    try:
        run_session(args)
    except ProfileError as error:
        print(f"zenjit profile: {error}", file=sys.stderr)
        return 2
    return 0
