"""`zj.kernel`: launches, types, helpers, edits, and its place among the operators."""

import math
import pickle
import textwrap
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_near, assert_same_bits, f64, guarded, layouts, normal, run_python
from zenjit import post, simd


@zj.kernel
def normalize(row, x, out, eps, *, UNROLL=2):
    total = 0.0
    for i in range(0, x.shape[1], simd.lanes(x)):
        v = simd.load(x[row], i)
        total = simd.fma(v, v, total)
    scale = 1 / simd.sqrt(simd.sum(total) + eps)
    for i in range(0, x.shape[1], simd.lanes(x)):
        simd.store(out[row], i, simd.load(x[row], i) * scale)


def normalized(x, eps=1e-6):
    return f64(x) / np.sqrt((f64(x) ** 2).sum(1, keepdims=True) + eps)


def both(kernel, tasks, *arguments, **constants):
    """Run it compiled and simulated, each on copies, and return each one's last array."""
    results = []
    for launch in (kernel[tasks], kernel.simulate[tasks]):
        copies = [guarded(each) if isinstance(each, np.ndarray) else each for each in arguments]
        launch(*copies, **constants)
        results.append([each for each in copies if isinstance(each, np.ndarray)][-1])
    return results


def test_a_kernel_runs_on_every_tier_and_in_simulation(rng, isa):
    for shape in (5, 37), (300, 3), (3, 0), (0, 3):
        x = normal(rng, shape)
        for out in both(normalize, len(x), x, np.zeros_like(x), 1e-6):
            assert_near(out, normalized(x), ulps=4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_floats_widen_on_a_load_and_round_on_a_store(rng, dtype):
    x = normal(rng, (5, 37), dtype)
    for out in both(normalize, 5, x, np.zeros_like(x), 1e-6):
        assert_near(out, normalized(x), ulps=4 if dtype == "float64" else 1)


def test_numbers_and_threads_change_from_launch_to_launch(rng):
    x = normal(rng, (1000, 20))

    def run(eps, threads=2):
        with zj.options(threads=threads):
            normalize[1000](x, out := np.zeros_like(x), eps)
        return out

    with ThreadPoolExecutor(4) as pool:
        for eps, out in enumerate(pool.map(run, map(float, range(40)))):
            assert_near(out, normalized(x, eps), ulps=4)
    assert_same_bits(run(3.0, threads=1), run(3.0))
    normalize[1000](out=(out := np.zeros_like(x)), eps=3.0, x=x)
    assert_same_bits(out, run(3.0))


def test_any_layout_is_written_where_it_lies_or_refused(rng):
    x = normal(rng, (4, 19))
    odd = np.zeros(4, [("pad", "u1"), ("row", "f4", 19)])["row"]
    for name, out in (layouts(x * 0) | {"upward": (x * 0)[::-1], "odd": odd}).items():
        if name in ("padded", "misaligned", "upward", "odd"):
            for _ in range(2):
                out[...] = 0
                normalize[4](x, out, 1e-6)
                assert_near(out, normalized(x), ulps=4)
        else:
            with pytest.raises((TypeError, ValueError), match=r"last axis must be contiguous|read-only|swapped"):
                normalize[4](x, out, 1e-6)
            assert not out.any()
    normalize[4](same := x.copy(), same, 1e-6)
    assert_near(same, normalized(x), ulps=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: normalize(x, x, 1.0), TypeError, r"normalize\[tasks\]"),
        (lambda x: normalize[-1], ValueError, "number of tasks"),
        (lambda x: normalize[2**70], ValueError, "number of tasks"),
        (lambda x: normalize[2.0], TypeError, "integer"),
        (lambda x: normalize[2, 2], TypeError, "divmod"),
        (lambda x: normalize[1](x, x), TypeError, "missing a required argument: 'eps'"),
        (lambda x: normalize[1](x, x, 1.0, WIDTH=2), TypeError, "WIDTH"),
        (lambda x: normalize[1](x, x, 1.0, UNROLL=[2]), TypeError, "UNROLL is keyword-only"),
        (lambda x: normalize[1](x, [[1.0]], 1.0), TypeError, "out must be an array"),
        (lambda x: normalize[1](x, x, 2**64), OverflowError, "eps"),
        (lambda x: normalize[1](x.astype(complex), x, 1.0), TypeError, "x has dtype complex128"),
        (lambda x: normalize[1](x.astype(object), x, 1.0), TypeError, "x has dtype object"),
        (lambda x: zj.kernel(lambda: None), TypeError, "index first"),
        (lambda x: zj.kernel(3), TypeError, "plain Python function"),
    ],
)
def test_a_bad_launch_is_refused(call, error, message):
    x = np.ones((2, 3), np.float32)
    normalize[1](x, x, 1.0)
    with pytest.raises(error, match=message):
        call(x)


def test_every_kind_of_argument():
    @zj.kernel
    def fill(task, count, flag, scalar, absent, default=7, out=None, *, KIND=np.int8, PAIR=(1.5, 2)):
        extra = 100 if absent is None else absent[0]
        out[task] = simd.astype(count + task, KIND) + flag + scalar + extra + default + PAIR[task] + out.ndim

    for out in both(fill, 2, 127, True, np.float32(0.25), None, 7, np.zeros(2)):
        assert out.tolist() == [127 + 1 + 0.25 + 107 + 1.5 + 1, -128 + 1 + 0.25 + 107 + 2 + 1]


@numba.njit
def squared(v):
    return v * v


def spread(row, *, power=1):
    """A helper with a loop, a branch and two results."""
    low, high = math.inf, -math.inf
    for i in range(len(row)):
        if row[i] == row[i]:
            low, high = min(low, row[i]), max(high, row[i])
    return low**power, high**power


def test_helpers_loop_branch_and_take_views(rng):
    @zj.kernel
    def ranges(task, x, out, *, FINISH):
        low, high = spread(x[task // 3, task % 3, 1:-1], power=3)
        out[task] = FINISH(squared(high - low))

    x = normal(rng, (2, 3, 9), "float64")
    x[0, 0, 4] = np.nan
    expected = (np.nanmax(x[..., 1:-1], 2) ** 3 - np.nanmin(x[..., 1:-1], 2) ** 3).ravel() ** 2
    for finish in np.sqrt, lambda v: v + 1:
        for out in both(ranges, 6, x, np.zeros(6), FINISH=finish):
            assert_near(out, finish(expected), ulps=8)


def test_what_a_kernel_captures_may_change_between_launches():
    cell = {
        "config": SimpleNamespace(gain=2),
        "TABLE": np.array([1.0, 2.0]),
        "LIST": [10],
        "zj": zj,
        "HALF": Fraction(1, 2),
    }
    exec("def helper(v): return v + 1", cell)
    exec("@zj.kernel\ndef f(i, out): out[0] = helper(TABLE[i + 1] * config.gain) + LIST[0] + float(HALF)", cell)
    edits = ["", "def helper(v): return v - 1", "config.gain = 3", "TABLE[1] = 4", "LIST[0] = 20", "HALF *= 3"]
    for edit, expected in zip(edits, [15.5, 13.5, 15.5, 21.5, 31.5, 32.5], strict=True):
        exec(edit, cell)
        for _ in range(2):
            cell["f"][1](out := np.zeros(1))
            assert out[0] == expected, edit


def test_helpers_that_are_edited_in_place_or_reached_without_a_name():
    cell = {"__name__": "__main__", "zj": zj, "GAIN": 1}
    exec("def helper(v, by=2, *, plus=0): return v * by + plus\nhelper.extra = 0", cell)
    exec("class Gain:\n    def __call__(self): return GAIN\ngain = Gain()", cell)
    exec("@zj.kernel\ndef f(i, out): out[0] = helper(i + 1) + helper.extra + abs(i) + gain()", cell)
    edits = {
        "": 3,
        "helper.__code__ = (lambda v, by, *, plus: v * by * 2 + plus).__code__": 5,  # as IPython's autoreload does
        "helper.__defaults__ = (3,)": 7,
        "helper.__kwdefaults__ = {'plus': 10}": 17,
        "helper.extra = 20": 37,
        "def abs(v): return 100": 137,
        "GAIN = 2": 138,
    }
    for edit, expected in edits.items():
        exec(edit, cell)
        for _ in range(2):
            cell["f"][1](out := np.zeros(1))
            assert out[0] == expected, edit


def test_math_takes_no_vector_and_none_takes_no_index():
    @zj.kernel
    def f(i, x, bias):
        simd.store(x, 0, math.exp(simd.load(x, bias[i])))

    with pytest.raises(TypeError, match="a vector is not one number"):
        f[1](np.zeros(3), np.zeros(1, int))
    with pytest.raises(TypeError, match="None cannot be indexed"):
        f[1](np.zeros(3), None)


def test_a_flag_is_true_or_false_at_run_time():
    @zj.kernel
    def f(i, out, flag):
        out[0], out[1], out[2] = flag is True, flag is not True, flag is None

    for flag in True, False:
        for out in both(f, 1, np.zeros(3), flag):
            assert out.tolist() == [flag, not flag, False]
    with pytest.raises(TypeError, match="cannot compare an array with an array"):
        zj.kernel(lambda i, a, b: None if a is b else simd.store(a, 0, 1))[1](out, out)


def test_constants_that_are_equal_but_differ_get_their_own_code():
    @zj.kernel
    def put(task, out, *, VALUE):
        out[0] = VALUE

    for value in 0.0, -0.0, 0.0:
        put[1](out := np.ones(1), VALUE=value)
        assert_same_bits(out, np.array([value]))


def test_another_process_finds_the_code_and_reports_its_own_line(tmp_path):
    source = """
        import numpy as np, zenjit as zj
        def helper(x, i):
            return x[i] + {}
        @zj.kernel
        def mine(i, x):
            x[0] = helper(x, i)
    """
    script = """
        import os, pathlib, mine
        count = lambda: len(list(pathlib.Path(os.environ["ZENJIT_CACHE_DIR"]).glob("*.o")))
        zj.set_options(threads=1)
        before = count()
        try:
            mine.mine[2](x := np.zeros(1))
        except IndexError as error:
            print(x[0], count() - before, str(error).splitlines()[1][-1])
    """
    outputs = []
    for blank, number in (0, 1), (2, 1), (0, 5):
        (tmp_path / "mine.py").write_text("\n" * blank + textwrap.dedent(source.format(number)))
        how = {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1", "ZENJIT_CACHE_DIR": str(tmp_path)}
        outputs.append(run_python(script, **how).stdout.split())
    assert outputs[0][::2] == ["1.0", "4"] and outputs[1:] == [["1.0", "0", "6"], ["5.0", "1", "4"]]


def test_a_kernel_pickles_by_name():
    assert repr(pickle.loads(pickle.dumps(normalize[3]))) == "normalize[3]"
    assert pickle.loads(pickle.dumps(normalize)) is normalize


def test_explain_and_profile_see_a_launch(rng):
    x, out = normal(rng, (5, 37)), np.zeros((5, 37), np.float32)
    with zj.options(isa="generic", threads=1):
        found = zj.explain(normalize[5], x, out, 1e-6)
        assert (found.op, found.isa, found.threads) == ("normalize", "generic", 1) and not out.any()
        normalize[5](x, out, 1e-6)
        with zj.profile() as calls:
            normalize[5](x, out, 1e-6)
    assert [(r.op, r.isa, r.shapes) for r in calls.records] == [("normalize", "generic", ((5, 37), (5, 37)))]


@pytest.mark.parametrize("name", ["add", "copy", "linear", "softmax", "rms_norm", "conv2d", "rope", "quantize"])
def test_a_kernel_may_have_the_name_of_an_operator(rng, name):
    def body(row, x, out):
        out[row, 0] = x[row, 1]

    body.__name__ = name
    launch, x = zj.kernel(body)[5], normal(rng, (5, 37))

    def function(x):
        launch(x, out := x * 2)
        return out + 1

    with zj.profile() as calls:
        expected = function(x)
    assert [record.op for record in calls.records] == [name]
    assert_same_bits(zj.jit(function)(x), expected)


def test_a_kernel_is_a_step_of_jit(rng):
    constant = normal(rng, (5, 37))

    def function(x, kept, eps):
        doubled, out, unused = x * 2, np.zeros_like(x), np.empty_like(x)
        early = out + 1
        normalize[5](doubled, out, eps)
        normalize[5](doubled, unused, eps)
        doubled += out
        normalize[3](constant, kept[1:4], 0.5)
        normalize[4](doubled, doubled, eps)
        wide = np.concatenate([x, x], 1)
        normalize[5](x, wide[:, 37:], eps)
        turned, back = np.zeros_like(x, shape=(37, 5)), np.zeros_like(x)
        normalize[37](x.T.copy(), turned, eps)  # the copies must stay
        normalize[5](wide[:, ::2].copy(), back, eps)
        wide[:, 1::2] = back
        return turned.T, early, np.maximum(out, 0), doubled, wide

    x, jitted = normal(rng, (5, 37)), zj.jit(function)
    for eps in np.float64(1), np.float64(2):
        kept = np.zeros((2, 5, 37), np.float32)
        for a, b in zip(jitted(x, kept[0], eps), function(x, kept[1], eps), strict=True):
            assert_same_bits(a, b)
        assert_same_bits(*kept)
    with pytest.raises(IndexError, match="index 5"):
        zj.jit(lambda x: normalize[6](x, np.empty_like(x), 1.0))(x)
    with pytest.raises((TypeError, ValueError), match=r"[Pp]ass it"):
        zj.jit(lambda x: normalize[5](x, constant, 1.0))(x)


def test_tensors_are_written_in_place_and_autograd_hears_only_of_those():
    torch = pytest.importorskip("torch")
    x, out = torch.randn(5, 37, requires_grad=True).relu(), torch.zeros(5, 37)
    normalize[5](x, out, 1e-6)
    assert_near(out.numpy(), normalized(x.detach().numpy()), ulps=4)
    x.sum().backward()
    saved = torch.ones(5, 37, requires_grad=True) * out
    normalize[5](x, out, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


NEW = {"sin": np.sin, "cos": np.cos, "floor": np.floor, "rint": np.rint, "log1p": np.log1p, "expm1": np.expm1}


def test_the_new_functions_work_in_njit_and_in_a_step(rng):
    @numba.njit(fastmath=True)
    def loop(x, out):
        v = simd.load(x, 0)
        for i, y in enumerate((simd.sin(v), simd.cos(v), simd.floor(v), simd.rint(v), simd.log1p(v), simd.expm1(v))):
            simd.store(out[i], 0, y)
        return simd.min(v), simd.max(v)

    x = np.abs(normal(rng, simd.lanes(), scale=3))
    out = np.zeros((6, len(x)), np.float32)
    assert loop(x, out) == (x.min(), x.max())
    assert_near(out, [f(f64(x)) for f in NEW.values()], ulps=4)
    step = post.custom(lambda v: sum(getattr(simd, name)(v) for name in NEW))
    assert_near(step(x), sum(f(f64(x)) for f in NEW.values()), ulps=8)
