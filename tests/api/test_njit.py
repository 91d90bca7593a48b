"""zenjit's operators inside `@numba.njit`, against the same function in Python. Compiling is slow, so they share."""

import contextvars
import gc
import sys
import threading
import weakref

import numba
import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_product, assert_same_bits, guarded, normal, run_python


@numba.njit(nogil=True)
def layer(x, weight, bias):
    return zj.linear(x, weight, bias, post_ops="relu")


@numba.njit(nogil=True)
def times(x, weight):
    return zj.linear(x, weight)


def python_calls(function, *arguments):
    """zenjit's modules whose Python code runs during a call."""
    seen = []
    sys.setprofile(
        lambda frame, event, _: seen.append(frame.f_globals.get("__name__", "")) if event == "call" else None
    )
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return [module for module in seen if module.startswith("zenjit")]


def assert_same(function, *arguments):
    for _ in range(2):  # planned, and then found
        for got, wanted in zip(function(*arguments), function.py_func(*arguments), strict=True):
            assert_same_bits(np.asarray(got, wanted.dtype if isinstance(got, float) else None), wanted)


def test_products(rng):
    @numba.njit
    def products(x, w, packed, bias):
        return (
            zj.linear(x, w, bias, post_ops=("gelu", zj.post.add(bias), zj.post.mul(bias[0]))),
            zj.matmul(x, w.T, bias=bias, post_ops=["relu", "tanh"], dtype=np.float64),
            zj.linear(x[0], packed, post_ops=zj.post.clip(None, 0.5)),
            zj.dot(x[0], w[0]),
            zj.inner(x, w),
            zj.vecdot(x, w[0]),
            zj.tensordot(x, w, axes=((1,), (1,))),
            zj.einsum("ik,jk->ji", x, w),
        )

    x, w, bias = normal(rng, (5, 24)), normal(rng, (20, 24)), normal(rng, 20)
    assert_same(products, x, w, zj.prepack(w), bias)


def test_norms_softmax_attention_and_convolution(rng):
    @numba.njit
    def others(x, gain, filters, eps, length):
        residual = np.ones_like(x)
        return (
            zj.layer_norm(x, gain, gain, eps=eps),
            zj.fused_add_rms_norm(x, residual, gain),
            residual,
            zj.softmax(x, -1, log=True),
            zj.attention(x, x, x, causal=True, scale=0.5, key_lengths=length),
            zj.conv2d(x, filters, gain, stride=(2, 1), padding="same", algorithm="direct"),
        )

    x, gain, filters = normal(rng, (3, 6, 8)), normal(rng, 8), normal(rng, (3, 3, 8, 8))
    packed = zj.prepack(filters, "conv2d")
    assert_same(others, x, gain, packed, 1e-5, 6)
    assert_same(others, x, gain, packed, 0.5, 6)
    assert python_calls(others, x, gain, packed, 0.5, 2) == []  # a length is data
    assert_same(others, x, gain, packed, 0.5, 2)
    with pytest.raises(ValueError, match="key_lengths holds 7, but k has 6 keys"):
        others(x, gain, packed, 0.5, 7)


def test_only_a_new_shape_enters_python(rng):
    packed, bias = zj.prepack(normal(rng, (20, 24))), normal(rng, 20)
    layer(normal(rng, (1, 24)), packed, bias)
    for rows in (2, 0, 7):
        assert python_calls(layer, normal(rng, (rows, 24)), packed, bias)
        x = guarded(normal(rng, (rows, 24))) if rows else normal(rng, (0, 24))
        assert python_calls(layer, x, packed, bias) == []
        assert_same_bits(layer(x, packed, bias), layer.py_func(x, packed, bias))


def test_out_may_overlap_an_input_in_any_way(rng):
    @numba.njit
    def into(x, w, out, use_bias):
        return zj.linear(x, w, w[0] if use_bias else None, out=out)

    start, w = normal(rng, (16, 24)), normal(rng, (24, 24))
    for first, use_bias in [(8, False), (0, False), (3, True), (8, True), (0, True), (5, False)]:
        memory = start.copy()
        result = into(memory[:8], w, memory[first : first + 8], use_bias)
        wanted = start.copy()
        wanted[first : first + 8] = zj.linear(start[:8], w, w[0] if use_bias else None)
        assert np.shares_memory(result, memory)
        assert_same_bits(memory, wanted)


def test_errors_are_the_operators_own_and_can_be_caught(rng):
    @numba.njit
    def or_else(x, weight):
        try:
            return zj.linear(x, weight).sum()
        except Exception:
            return -1.0

    x, packed = normal(rng, (2, 5)), zj.prepack(normal(rng, (20, 24)))
    with pytest.raises(ValueError) as plain:
        zj.linear(x, packed)
    for _ in range(2):
        with pytest.raises(ValueError) as compiled:
            times(x, packed)
        assert str(compiled.value) == str(plain.value) and or_else(x, packed) == -1
    with pytest.raises(ValueError, match="packed with op='matmul'"):
        times(x, zj.prepack(x.T, "matmul"))
    with pytest.raises(MemoryError):
        times(np.lib.stride_tricks.as_strided(x, (2**44, 24), (0, 0)), packed)


PACKED = zj.prepack(np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, s: zj.softmax(x.view(np.int32)), "x must be an array of float32 or float64"),
        (lambda x, s: zj.softmax(x, dtype="bfloat16"), "dtype must be float32 or float64"),
        (lambda x, s: zj.einsum(s, x), "subscripts decides the result's type"),
        (lambda x, s: zj.softmax(x, eps=1), "unexpected keyword argument 'eps'"),
        (lambda x, s: zj.linear(x, PACKED), "pass it as an argument"),
    ],
)
def test_refusals_while_compiling(function, message):
    with pytest.raises(numba.NumbaError, match=message):
        numba.njit(function)(np.ones((2, 2), np.float32), "ij")


def test_options_are_those_of_each_call(rng):
    x, w = normal(rng, (9, 24)), normal(rng, (20, 24))
    packed = zj.prepack(w)
    exact, rounded = zj.linear(x, packed), zj.linear(x, packed, precision="bf16")
    assert (exact != rounded).any()
    for again in (False, True):
        assert_same_bits(times(x, packed), exact)
        with zj.options(precision="bf16"):
            assert not again or python_calls(times, x, packed) == []
            assert_same_bits(times(x, packed), rounded)
            assert_same_bits(contextvars.Context().run(times, x, packed), exact)
            later = contextvars.copy_context()
        assert_same_bits(later.run(times, x, packed), rounded)
        zj.set_options(precision="bf16")
        try:
            assert_same_bits(times(x, packed), rounded)
        finally:
            zj.set_options(precision=None)


def test_float64_on_another_tier(rng):
    x, w = normal(rng, (9, 24), "float64"), normal(rng, (20, 24), "float64")
    with zj.options(isa="generic"):
        assert_product(times(x, w), x, w)
        assert zj.explain(times, x, w).isa == "generic"


def test_a_weight_is_not_kept_and_not_mistaken_for_the_next(rng):
    x = normal(rng, (9, 24))
    for _ in range(8):  # each is likely to get the last one's address
        w = normal(rng, (20, 24))
        packed = zj.prepack(w)
        alive = weakref.ref(packed)
        assert_product(times(x, packed), x, w)
        zj.weight_cache.clear()
        assert_product(times(x, packed), x, w)
        del packed
        gc.collect(0)
        assert alive() is None


def test_packs_in_a_tuple_have_a_shape_and_a_product(rng):
    @numba.njit
    def chain(x, weights):
        for weight in weights:
            x = (x @ weight) * np.float32(weight.shape[0] * weight.ndim)
        return x, weights[0]

    x, w = normal(rng, (9, 24)), normal(rng, (24, 24))
    weights = zj.prepack(w, "matmul"), zj.prepack(zj.quantize(w, axis=1), "matmul")
    (got, first), (wanted, _) = chain(x, weights), chain.py_func(x, weights)
    assert_same_bits(got, wanted)
    assert first is weights[0]


def test_threads_share_a_function(rng):
    packed, inputs, results = zj.prepack(normal(rng, (64, 24))), [normal(rng, (n, 24)) for n in range(90, 110)], []
    threads = [threading.Thread(target=lambda: results.append([times(x, packed) for x in inputs])) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4
    for made in results:
        assert_same_bits(np.concatenate(made), np.concatenate([zj.linear(x, packed) for x in inputs]))


def test_the_profiler_and_explain_see_inside(rng):
    x, packed = normal(rng, (9, 24)), zj.prepack(normal(rng, (20, 24)))
    with zj.profile() as calls:
        result = times(x, packed)
    assert [record.op for record in calls.records] == ["linear"] and zj.explain(times, x, packed).threads == 1
    assert_same_bits(result, zj.linear(x, packed))


PARALLEL = """
import sys, warnings
import numba, numpy as np, zenjit as zj

@numba.njit(parallel=True, cache=True)
def each(x, weight, out):
    for i in numba.prange(len(x)):
        zj.linear(zj.rms_norm(x[i, : 1 + i % 3], eps=1e-3), weight, out=out[i, : 1 + i % 3])

rng = np.random.default_rng(0)
x, packed = rng.standard_normal((30, 3, 24), np.float32), zj.prepack(rng.standard_normal((20, 24), np.float32))
for precision in "f32", "bf16":
    with zj.options(precision=precision):
        got, wanted = np.zeros((2, 30, 3, 20), np.float32)
        each(x, packed, got), each.py_func(x, packed, wanted)
        assert got.any() and (got == wanted).all()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        each(x, packed, np.zeros((30, 3, 19), np.float32))
    except Exception as error:
        assert "out has shape" in str(error.__cause__ or error)
assert "out has shape" in str(caught[0].message)
print(numba.threading_layer(), sum(each.stats.cache_hits.values()))
"""


def test_prange_on_each_threading_layer_and_from_numbas_cache(tmp_path):
    (tmp_path / "each.py").write_text(PARALLEL)
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import each"
    first, second = (
        run_python(script, NUMBA_THREADING_LAYER=name, NUMBA_NUM_THREADS="3", NUMBA_CACHE_DIR=str(tmp_path)).stdout
        for name in ("workqueue", "default")
    )
    assert first == "workqueue 0\n" and second.endswith(" 1\n")


def test_large_results_are_apart_while_they_live(rng):
    x, packed = normal(rng, (2**13, 24)), zj.prepack(normal(rng, (2**10, 24)))
    wanted = zj.linear(x[::512], packed)
    kept = [times(x, packed) for _ in range(2)]
    for _ in range(3):
        kept = [kept[1], times(x, packed)]
        assert not np.may_share_memory(*kept)
        assert all((result[::512] == wanted).all() for result in kept)
