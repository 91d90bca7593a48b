"""The table of cases on another platform, and its results against this one's. `scripts/emulate.py` runs it.

Every result is checked against float64 where it is computed. Integer results must also have the recorded bits, and
the float results of the larger calls, which have no reference of their own, must be near the recorded ones.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import numba
import numpy as np

import zenjit as zj
from scripts.paths import PATHS
from tests.support import f64, normal
from tests.support.cases import CASES
from tests.support.cases.source import ASPECTS, Source, arrays_in
from tests.support.internals import fenced
from zenjit import simd
from zenjit.dispatch.runtime import compilers
from zenjit.kernels import lang

# One for each dot step and each way to a weight.
SHORT_PATHS = [
    "linear float32 by packed float32, 30 rows",
    "linear float16 by packed float16, 3 rows",
    "linear dynamic by int4 group 32, 1 rows",
    "linear dynamic by int4 group 32, 75 rows",
    "linear exact uint8 by int8, 75 rows",
    "linear exact int4 by int4, 75 rows",
    "linear uint8 by int8 per row, 3 rows",
    "conv2d taps, int8 input",
]
_SHORT_SHARE = 3  # in the short form, each tier takes every third case


def _whole_function(rng):
    weight = normal(rng, (64, 48))
    layer = zj.jit(lambda x: np.tanh(zj.linear(x - x.mean(-1, keepdims=True), weight, precision="int16")))
    return lambda: layer(normal(rng, (40, 48)))


def _table_codes(rng):
    """Its codes pass 127, so that the step has one side signed and one not."""
    blocks = rng.integers(0, 256, (40, 4, 18), np.uint8)
    blocks[..., :2] = np.float16([0.01]).view(np.uint8)
    weight = zj.formats.from_gguf(blocks.reshape(-1), "IQ4_NL", (40, 128))
    return lambda: zj.linear(normal(rng, (20, 128)), weight, quantize_input=True)


@zj.kernel
def _reversed_in_a_tile(row, x, out):
    """It takes over a page of stack, which Windows has each function probe."""
    tile = simd.tile(256)
    for i in range(256):
        tile[i] = simd.load(x[row], i)
    simd.store(out[row], 0, tile[row] + tile[255 - row])


def _own_kernel(rng):
    x, out = normal(rng, (9, 320)), np.zeros((9, 4), np.float32)
    return lambda: (_reversed_in_a_tile[9](x, out), out)[1]


def _inside_njit(rng):
    return partial(numba.njit(lambda x: zj.softmax(x)), normal(rng, (5, 70)))


def _saved(rng):
    with tempfile.TemporaryDirectory() as folder:
        zj.save(Path(folder, "weights"), {"weight": zj.quantize(normal(rng, (8, 64)), "int4", block_size=32)})
        return zj.load(Path(folder, "weights"))["weight"].codes.copy().copy


MORE = {
    "jit in int16": _whole_function,
    "a table of codes": _table_codes,
    "a kernel": _own_kernel,
    "inside njit": _inside_njit,
}
if sys.platform != "win32":  # safetensors does not load under Wine 8.0
    MORE["a saved file"] = _saved


def results(short, turn=None):
    """(name, arrays, whether they were checked). With `turn`, the short form's share for that tier."""
    for n, (name, case) in enumerate(CASES.items()):
        if short and turn is not None and n % _SHORT_SHARE != turn % _SHORT_SHARE:
            continue
        for seed in range(1 if short else 4):
            source = Source.seeded([zlib.crc32(name.encode()), seed], varied=ASPECTS if seed > 1 else (), least=1)
            problem = case(source)
            problem.check(found := problem.run())
            with fenced("end"):
                problem.check(problem.run())
            yield f"{name} {seed}", arrays_in(found), True
    paths = SHORT_PATHS if short else [name for name in PATHS if not name.endswith((" 12 rows", " 30 rows"))]
    for name, path in [*((name, PATHS[name]) for name in dict.fromkeys([*SHORT_PATHS, *paths])), *MORE.items()]:
        yield name, arrays_in(path(np.random.default_rng(0))()), False


def compare(name, found, recorded, checked):
    for n, array in enumerate(found):
        expected = recorded[f"{name} {n}"]
        if "int" in array.dtype.name:
            np.testing.assert_array_equal(f64(array), expected, name)
        elif not checked:
            bound = 2e-2 if array.itemsize == 2 else 1e-3 if "int16" in name else 1e-4
            assert np.linalg.norm(f64(array) - expected) <= bound * np.linalg.norm(expected), name


def compile_with(python):
    """Have a native Python compile the tiers' kernels, which is twenty times as fast. The runtime's compile here."""
    command = [python, "-E", "-m", __spec__.name, "serve"]  # without this platform's PYTHONPATH
    other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    here = lang.object_code

    def object_code(variant, tier, symbol):
        request = tier.features and compilers._request(compilers.Job(variant, tier, symbol))
        if not request:
            return here(variant, tier, symbol)
        other.stdin.write(request)
        other.stdin.flush()
        return pickle.load(other.stdout)

    lang.object_code = object_code


def serve():
    while sys.stdin.buffer.peek(1):
        kernel, key, tier, symbol = pickle.load(sys.stdin.buffer)
        pickle.dump(lang.object_code(lang.Variant(kernel, key), tier, symbol), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["record", "check", "serve"])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--tier", help="the one that must be detected as the best")
    parser.add_argument("--turn", type=int)
    parser.add_argument("--compiler", help="a native Python")
    args = parser.parse_args()
    if args.action == "serve":
        return serve()
    start = time.monotonic()
    zj.set_options(threads=2)
    if args.action == "record":
        named = {f"{name} {n}": f64(a) for name, found, _ in results(args.short) for n, a in enumerate(found)}
        return np.savez(args.file, **named)
    assert zj.available_isas()[-1] == args.tier, zj.available_isas()
    if args.compiler:
        compile_with(args.compiler)
    recorded, count = np.load(args.file), 0
    for name, found, checked in results(args.short, args.turn):
        compare(name, found, recorded, checked)
        count += 1
    print(f"{sys.platform}, {args.tier}: {count} calls passed in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
