"""What tests share: float64 references, tight comparisons, and awkward memory."""

import ctypes
import math
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

import zenjit as zj

ROOT = Path(__file__).parents[2]
THOROUGH = int(os.environ.get("ZENJIT_TEST_THOROUGH") or 0)  # above 0, searches go wider and this many times as long
NUMPY_2_0 = np.__version__.startswith("2.0.")  # `jit` follows later ones, where they differ
FLOATS = ["float32", "bfloat16", "float16", "float64"]


def has_bfloat16_step():
    """On such a tier, a value that is handed from one product to the next may be rounded to bfloat16."""
    return zj.get_options()["isa"] in ("avx512_bf16", "avx512_fp16")


def f64(x):
    return np.asarray(x).astype(np.float64)


def normal(rng, shape, dtype="float32", scale=1.0):
    return np.asarray(rng.standard_normal(shape) * scale).astype(dtype)


def assert_near(actual, expected, *, ulps=2.0, scale=0.0, compute=None):
    """Within one rounding to `actual`'s type, plus `ulps` of the arithmetic's type at `abs(expected) + scale`.

    For a sum, `scale` is the size of its terms. NaN and infinities must stand in the same places.
    """
    expected = f64(expected)
    assert type(actual) is np.ndarray and actual.shape == expected.shape, (type(actual), actual.shape, expected.shape)
    stored = ml_dtypes.finfo(actual.dtype)
    eps = float(ml_dtypes.finfo(compute or ("float64" if actual.dtype == np.float64 else "float32")).eps)
    with np.errstate(all="ignore"):
        bound = abs(expected) * float(stored.eps) / 2 + float(stored.smallest_subnormal)
        bound = bound + ulps * eps * (abs(expected) + scale)
        got = f64(actual)
        same = (got == f64(expected.astype(actual.dtype))) | (np.isnan(got) & np.isnan(expected))
        good = same | (np.isfinite(expected) & (abs(got - expected) <= bound))
    if not good.all():
        at = tuple(int(i) for i in np.argwhere(~good)[0])
        raise AssertionError(
            f"{(~good).sum()} of {good.size} differ; at {at}: {got[at]}, not {expected[at]} +- {bound[at]:.3g}"
        )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    np.testing.assert_array_equal(*(np.ascontiguousarray(a).view(f"u{a.itemsize}") for a in (actual, expected)))


_libc = None if sys.platform == "win32" else ctypes.CDLL(None)


def forbid(address):
    """Make the page at this address unreadable."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert _libc.mprotect(*page, 0) == 0


def guarded(array, at="end"):
    """A copy that touches an unreadable page, so that one byte past its start or end faults."""
    page = mmap.PAGESIZE
    room = -(-max(array.nbytes, 1) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        forbid(memory.ctypes.data + offset)
    start = page + (room - array.nbytes if at == "end" else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def layouts(array):
    """The same values in each awkward layout, by name."""

    def holding(view):
        view[...] = array
        return view

    flip = (slice(None, None, -1),) * array.ndim
    read_only = array.copy()
    read_only.flags.writeable = False
    found = {
        "fortran": np.array(array, order="F"),
        "reversed": array[flip].copy()[flip],
        "every other": holding(
            np.zeros([2 * n for n in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]
        ),
        "padded": holding(np.zeros([n + 3 for n in array.shape], array.dtype)[tuple(slice(n) for n in array.shape)]),
        "misaligned": holding(np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)),
        "field": holding(np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])["value"]),
        "read-only": read_only,
    }
    if array.dtype.type.__module__ == "numpy":
        found["swapped"] = array.astype(array.dtype.newbyteorder())
    return found


def run_python(code, *, timeout=120, check=True, **environment):
    """Run a script in a new process, with NumPy as np and zenjit as zj."""
    command = [sys.executable, "-c", "import numpy as np, zenjit as zj\n" + textwrap.dedent(code)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stderr
    return done


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

ACTIVATIONS = {
    name: np.errstate(all="ignore")(formula)
    for name, formula in {
        "relu": lambda x: np.maximum(x, 0),
        "relu6": lambda x: np.clip(x, 0, 6),
        "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
        "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        "silu": lambda x: x / (1 + np.exp(-x)),
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "tanh": lambda x: np.tanh(x),
        "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
        "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    }.items()
}


def post_op_cases(rng, shape):
    """name: (post_ops, the same in float64), for a result of this shape."""
    full, row, column = normal(rng, shape), normal(rng, shape[-1:], "bfloat16"), normal(rng, (*shape[:-1], 1))
    return {name: (name, formula) for name, formula in ACTIVATIONS.items()} | {
        "add": (zj.post.add(full), lambda x: x + f64(full)),
        "mul": ([zj.post.mul(row), zj.post.mul(column), zj.post.mul(0.5)], lambda x: x * f64(row) * f64(column) * 0.5),
        "clip": (zj.post.clip(-0.5, 1), lambda x: np.clip(x, -0.5, 1)),
        "leaky_relu": (zj.post.leaky_relu(0.25), lambda x: np.where(x < 0, x / 4, x)),
        "elu": (zj.post.elu(1.5), lambda x: np.where(x < 0, 1.5 * np.expm1(np.minimum(x, 0)), x)),
        "chain": (["gelu", zj.post.add(full), "relu"], lambda x: np.maximum(ACTIVATIONS["gelu"](x) + f64(full), 0)),
    }


def assert_product(actual, x, weight, *, ulps=2.0):
    """`actual` is `x @ weight.T`, within a few roundings of the sum of the terms' sizes."""
    x, weight = f64(x), f64(weight).mT
    assert_near(actual, x @ weight, ulps=ulps, scale=abs(x) @ abs(weight))
