"""No kernel that compiles touches memory outside its arrays, and one that does not compile says where and why."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zenjit as zj
from tests.api.test_kernels import both
from tests.support import THOROUGH, guarded
from zenjit import simd

FAR = [sign * (2**bits + step) for sign in (1, -1) for bits in (31, 32, 61, 62) for step in (-1, 0, 1)]
FAR += [2**63 - 1, 2**63 - 8, -(2**63)]
indices = st.integers(-3, 3) | st.integers(-70, 70) | st.sampled_from(FAR)


@zj.kernel
def wild(task, x, out, way, i, j, k):
    if way == 0:
        simd.store(out[task], j, simd.load(x[i], k, 1, lanes=32))
    elif way == 1:
        out[i, j] = x[task, k]
    elif way == 2:
        simd.store(out[task, i:j], k, simd.load(x[j:k], i))
    elif way == 3:
        out[task, 0] = simd.load(x, i, lanes=4)[j]
    else:
        simd.prefetch(x, i)
        simd.store(out[task], 0, simd.take(x[task], simd.arange("int64", lanes=4) * j + k))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_fuzzed_indices_shapes_and_tasks_do_what_numpy_would(dtype, vector_width):
    shapes = st.tuples(st.integers(0, 4), st.integers(0, 70))

    @settings(max_examples=100 * (1 + THOROUGH))
    @given(
        shapes, shapes, st.integers(0, 5), st.integers(0, 4), indices, indices, indices, st.booleans(), st.booleans()
    )
    def check(shape, out_shape, tasks, way, i, j, k, at_start, upward):
        at, outcomes = "start" if at_start else "end", []
        x = guarded((np.arange(np.prod(shape)) % 100).astype(dtype).reshape(shape), at)[:: -1 if upward else 1]
        for launch in wild[tasks], wild.simulate[tasks]:
            out = guarded(np.zeros(out_shape, dtype), at)
            try:
                with zj.options(threads=1 if way == 1 else 2):  # there, tasks write one element
                    launch(x, out, way, i, j, k)
                outcomes.append(out.tolist())
            except (IndexError, ValueError, OverflowError):
                outcomes.append("refused")
        assert outcomes[0] == outcomes[1]

    check()


def element(x, i):
    return x[i]


def test_a_bad_index_ends_its_task_alone_and_names_its_line():
    @zj.kernel
    def pick(task, x, places, out):
        out[task] = element(x, places[task])

    x, out = np.arange(1.0, 4), np.zeros(4)
    for _ in range(2):
        with pytest.raises(IndexError) as caught:
            pick[4](x, np.array([0, -4, -1, 1]), out)
        line = element.__code__.co_firstlineno + 1
        assert str(caught.value).splitlines() == [
            "kernel pick: index -4 is out of bounds",
            f'  File "{__file__}", line {line}',
            "    return x[i]",
        ]
        assert out.tolist() == [1, 0, 3, 2]


@zj.kernel
def undefined_in_c(task, x, way, a, b):
    if way < 0:
        view, tile = x[1:], simd.tile(2)
    if way == 0 and a >= 0 and b >= 0:  # LLVM could take the sum for positive
        x[a + b] = 1
    elif way == 1:
        x[a << b] = 1
    elif way == 2:
        x[a // b + a % b] = 1
    elif way == 3:
        x[int(a / b * 1e30)] = 1
    elif way == 4:
        view[a] = 1
    elif way == 5:
        x[0] = tile[a][0]
    elif way == 6:
        for i in range(a, 2**63 - 1, b):
            x[i] = 1
    elif way == 7:
        x[0] = simd.tile(3)[a][b] + (1.0, 2.0)[b]
    elif way == 8:
        x[a**b + abs(a) - round(a * 0.5)] = 1


def test_overflows_and_unassigned_names_stay_inside(isa):
    values, done = [0, 1, -1, 2, 64, 2**62, 2**63 - 1, -(2**63)], set()
    for at in "start", "end":
        x = guarded(np.zeros(3), at)
        for way, a, b in np.ndindex(9, 8, 8):
            try:
                undefined_in_c[1](x, way, values[a], values[b])
                done.add(way)
            except (IndexError, ValueError):
                pass
    assert done == {0, 1, 2, 3, 6, 7, 8}


def test_scalars_follow_python_and_a_divisor_of_zero_gives_zero():
    @zj.kernel
    def scalars(task, x, out):
        a, b = x[task, 0], x[task, 1]
        out[task, 0], out[task, 1] = divmod(a, b)
        out[task, 2], out[task, 3] = a / b, (a * 0.5) % 2 + (a in (1, 7)) + (not b) + a**2

    x = np.int8([[7, -2], [-7, 2], [100, 0]])
    for out in both(scalars, 3, x, np.zeros((3, 4))):
        assert out.tolist() == [[-4, -1, -3.5, 51.5], [-4, 1, -3.5, 49.5], [0, 0, np.inf, 10001]]


def forever(n): return forever(n - 1) if n else 0  # fmt: skip


def made_tile(x): return simd.tile(2, x[0, 0])  # fmt: skip


def made_scratch(x): return simd.scratch(2)  # fmt: skip


TABLE = np.zeros(1000)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda i, x: x, "returns nothing"),
        (lambda i, x: x.start, "an array has no start in a kernel, only shape"),
        (lambda i, x: x.ctypes.data, "has no ctypes"),
        (lambda i, x: getattr(simd.tile(2), "vectors"), "a tile has no vectors"),  # noqa: B009
        (lambda i, x: vars(x), "vars cannot run in a kernel"),
        (lambda i, x: x + 1, "simd.load reads a vector of it"),
        (lambda i, x: x[0, 0, 0], "too many indices"),
        (lambda i, x: x[0.5], "an index must be an integer"),
        (lambda i, x: x[:, 0], "not contiguous"),
        (lambda i, x: x[::2], "cannot have a step"),
        (lambda i, x: TABLE[i], "pass an array as an argument"),
        (lambda i, x: simd.load(4096, 0), "expected an array"),
        (lambda i, x: simd.load(x), "simd.load: missing a required argument: 'index'"),
        (lambda i, x: simd.load(x, 0, lanes=3), "power of two"),
        (lambda i, x: simd.load(x, 0, lanes=2**20), "lanes must be from 1 to 256"),
        (lambda i, x: simd.load(x, 0, lanes=i), "lanes must be a constant"),
        (lambda i, x: simd.load(x, 0, lanes=2) + simd.load(x, 0, lanes=4), "do not mix"),
        (lambda i, x: simd.load(x, 0) << 1, "takes integers"),
        (lambda i, x: simd.full(1, "uint8") + 256, "256 does not fit in uint8"),
        (lambda i, x: 1 if simd.load(x, 0) > 0 else 0, "no single truth value"),
        (lambda i, x: max(simd.load(x, 0), 0), "such as maximum"),
        (lambda i, x: simd.dot(0, simd.full(1, "int8", lanes=4), simd.full(1, "int8", lanes=4)), "whole registers"),
        (lambda i, x: simd.lookup((1, 2), simd.arange()), "16 constants"),
        (lambda i, x: simd.tile((10**6, 10**6)), "tiles take"),
        (lambda i, x: simd.scratch((2**20, 2**20)), "scratch takes"),
        (lambda i, x: simd.unroll(10**9), "unrolled turns must be from 0 to 256"),
        (lambda i, x: simd.unroll(len(x)), "must be a constant"),
        (lambda i, x: made_tile(x), "returns a tile"),
        (lambda i, x: x[0] if i else 1.0, "must keep one type"),
        (lambda i, x: [v for v in x], "comprehension"),  # noqa: C416
        (lambda i, x: print(i), "kernel.simulate"),
        (lambda i, x: np.sum(x), "sum cannot run in a kernel"),
        (lambda i, x: zj.softmax(x), "softmax cannot run in a kernel"),
        (lambda i, x: missing, "'missing' is not defined"),  # noqa: F821
        (lambda i, x: simd.cot(i), "no attribute 'cot'"),
        (lambda i, x: i + 2**70, "does not fit in int64"),
        (lambda i, x: i + 1 // 0, "ZeroDivisionError"),
    ],
)
def test_a_mistake_gets_a_short_error_at_its_line(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        zj.kernel(function)[1](np.zeros((2, 2), np.float32))
    _, place, source = str(caught.value).splitlines()
    assert place == f'  File "{__file__}", line {function.__code__.co_firstlineno}' and "(lambda i, x" in source
    assert caught.value.__context__ is None and len(caught.traceback) <= 4


@pytest.mark.parametrize(
    ("helper", "message"), [(forever, "forever calls itself"), (made_scratch, "make it in the kernel")]
)
def test_a_helpers_mistake_is_at_the_helpers_line(helper, message):
    with pytest.raises(TypeError, match=message) as caught:
        zj.kernel(lambda i, x: helper(x[0]) and None)[1](np.zeros(2, np.int32))
    assert f"line {helper.__code__.co_firstlineno}\n" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("for v in x: pass", "loops over range", 3),
        ("assert i", "raise or assert", 3),
        ("x[0] = 1.0", "one element", 3),
        ("x[0, 0] = simd.load(x, 0)", "expected one number", 3),
        ("v = simd.load(x, 0)\n    v[0] = 1", "cannot change", 4),
        ("t = 0.5\n    for j in range(i): t = simd.arange()\n    x[0, 0] = simd.sum(t)", "t is .* keep one type", None),
        ("try: i += 1\n    except Exception: pass", "cannot have try", None),
        ("a = simd.tile(200, simd.full(0, lanes=16))\n    b = simd.tile(200, a[0])", "tiles take", 4),
        ("for a in simd.unroll(256):\n        for b in simd.unroll(256): x[a, b] = 1", "unroll less", 1),
        ("global g\n    g = 1", "", None),
        ("import os", "", None),
        ("yield i", "", None),
    ],
)
def test_statements_that_a_kernel_cannot_have(body, message, line):
    exec(f"def f(i, x):\n    pass\n    {body}", cell := {"simd": simd})
    with pytest.raises(TypeError, match=f"kernel f cannot compile: .*{message}") as caught:
        zj.kernel(cell["f"])[1](np.zeros((2, 2), np.float32))
    assert len(str(caught.value).splitlines()) == 2 and f"line {line or ''}" in str(caught.value)
