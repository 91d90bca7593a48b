import numpy as np
import pytest

import zenjit as zj
from tests.support import FLOATS, assert_near, assert_same_bits, f64, guarded, layouts, normal, post_op_cases
from tests.support.internals import tier
from tests.support.norm_reference import expect, standardized

KINDS = ["layer", "rms", "add_rms", "layer_add"]


def run(kind, x, residual, weight, bias, **options):
    if kind == "add_rms":
        return zj.fused_add_rms_norm(x, residual, weight, **options)
    if kind == "layer_add":
        return zj.fused_layer_norm_add(x, residual, weight, bias, **options)
    return zj.layer_norm(x, weight, bias, **options) if kind == "layer" else zj.rms_norm(x, weight, **options)


def check(kind, x, residual, weight, bias, eps=1e-5, axis=-1, **options):
    expected, terms = expect(kind, x, residual, weight, bias, eps, axis)
    with zj.options(native_f16=False):
        result = run(kind, x, residual, weight, bias, eps=eps, axis=axis, **options)
    assert_near(result, expected, ulps=4, scale=terms)
    return result


def operands(rng, shape, dtype="float32", axis=-1):
    return [normal(rng, s, dtype) for s in (shape, shape, shape[axis:], shape[axis:])]


@pytest.mark.parametrize(
    ("kind", "dtype"), [*zip(KINDS, ["float32", "float32", "bfloat16", "bfloat16"], strict=True), ("layer", "float64")]
)
def test_every_tail_on_every_tier_stays_inside_its_arrays(isa, rng, kind, dtype):
    for size in [*range(1, 70), 127, 128, 129, 1003, 4096, 4097, 9000]:
        for at in ("start", "end"):
            arrays = [guarded(a, at) for a in operands(rng, (2, size), dtype)]
            out = guarded(np.zeros((2, size), dtype), at)
            assert check(kind, *arrays, out=out) is out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_type(rng, kind, dtype):
    assert check(kind, *operands(rng, (3, 5, 100), dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("layer", ("bfloat16", "float32", "float32", "float16", "float64")),
        ("layer_add", ("float16", "bfloat16", None, "float64", "float32")),
        ("rms", ("float64", "float32", "bfloat16", None, "float16")),
        ("add_rms", ("bfloat16", "float32", "bfloat16", None, "bfloat16")),
        ("add_rms", ("float32", "float64", None, None, "float32")),
    ],
)
def test_mixed_types(rng, kind, types):
    arrays = [t and a.astype(t) for a, t in zip(operands(rng, (4, 77), "float64"), types, strict=False)]
    assert check(kind, *arrays, dtype=types[-1]).dtype == types[-1]


def test_integers_and_lists_count_as_float64():
    assert_near(zj.layer_norm([[1, 2, 4]]), standardized([[1, 2, 4]], True), scale=1)
    assert zj.layer_norm([[1, 2, 4]]).dtype == np.float64


def test_parameters_and_the_added_residual_broadcast(rng):
    x, residual, weight, bias = operands(rng, (2, 3, 20))
    check("layer_add", x, residual[0, :, :1], weight, bias[:1], axis=1)
    assert_same_bits(zj.rms_norm(x, weight[None, None]), zj.rms_norm(x, weight))


def test_rows_far_from_zero(vector_width, rng):
    assert_near(zj.layer_norm(np.float32([40000, 40001, 40002, 40003])), standardized(np.arange(4), True), scale=1)
    outlier = np.r_[1e4, normal(rng, 999)]
    for row in (200000 + np.arange(700) % 3, 1e7 + np.arange(5000) % 2, outlier, 5 + normal(rng, 300)):
        check("layer", row.astype(np.float32), None, None, None)


def test_a_long_row_keeps_its_accuracy(rng):
    row = rng.choice(np.float32([0.1, -0.1]), 1 << 21)
    assert_near(zj.rms_norm(row), standardized(row, False), ulps=16)


@pytest.mark.parametrize("dtype", FLOATS)
def test_constant_rows_give_exact_zeros(dtype):
    huge = {"float16": 6e4, "float64": 1.7e308}.get(dtype, 3e38)
    for size in (1, 7, 256, 1003):
        x = np.repeat(np.array([[1234.0], [0.1], [0], [-huge], [huge / 7]]).astype(dtype), size, 1)
        assert not f64(zj.layer_norm(x)).any()
    assert not f64(zj.rms_norm(x[2])).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_rows_whose_squares_leave_the_range(rng, kind, dtype):
    exponents = [-1070, -600, -490, 500, 520, 1023] if dtype == "float64" else [-130, -80, -30, 60, 64, 100, 127]
    unit = np.round(rng.uniform(-1, 1.9, (len(exponents), 50)) * 8) / 8
    x = np.ldexp(unit, np.c_[exponents]).astype(dtype)
    assert_near(run(kind, x, None, None, None, eps=0), standardized(unit, kind == "layer", 0), ulps=4, scale=1)


def test_known_extremes():
    assert zj.rms_norm(np.full(8, 300, np.float16)).tolist() == [1] * 8
    assert_near(zj.layer_norm(np.float32([1e30, -1e30])), [1, -1])
    assert_near(zj.rms_norm(np.float32([1e-30, -1e-30]), eps=1e-60), [0.5**0.5, -(0.5**0.5)])
    assert np.isnan(zj.rms_norm(np.zeros(3, np.float32), eps=0)).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_stay_in_their_rows(rng, kind, dtype):
    x, residual, weight, bias = operands(rng, (7, 45), dtype)
    x[1, 44], x[3, 0] = np.nan, np.inf
    x.view(f"i{x.itemsize}")[5, 20] = -1  # the NaN that a careless rounding turns into zero
    with np.errstate(invalid="ignore"):
        assert np.isfinite(f64(check(kind, x, residual, weight, bias)[::2])).all()


@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_threads_nor_other_rows(rng, kind):
    x, residual, weight, bias = operands(rng, (301, 333))
    with zj.options(threads=1):
        alone = np.stack([run(kind, x[i], residual[i].copy(), weight, bias) for i in range(len(x))])
    with zj.options(threads=3):
        assert_same_bits(run(kind, x, residual, weight, bias), alone)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_any_layout_of_any_array(rng, kind, axis):
    arrays = operands(rng, (3, 4, 21), axis=axis)
    expected = run(kind, *(a.copy() for a in arrays), axis=axis)
    for position, array in enumerate([*arrays, expected * 0]):
        for name, view in layouts(array).items():
            if name == "read-only" and (position == 4 or (kind, position) == ("add_rms", 1)):
                continue
            *inputs, out = (view if i == position else a.copy() for i, a in enumerate([*arrays, expected * 0]))
            np.testing.assert_array_equal(run(kind, *inputs, axis=axis, out=out), expected)
            np.testing.assert_array_equal(inputs[1], arrays[1] + arrays[0] if kind == "add_rms" else arrays[1])


@pytest.mark.parametrize("kind", KINDS)
def test_out_may_overlap_an_input(rng, kind):
    x, residual, weight, bias = operands(rng, (5, 37))
    expected = run(kind, x, residual.copy(), weight, bias)
    same, shifted = x.copy(), np.r_[x, x[:1]]
    assert_same_bits(run(kind, same, residual.copy(), weight, bias, out=same), expected)
    assert_same_bits(run(kind, shifted[:-1], residual.copy(), weight, bias, out=shifted[1:]), expected)
    same[0] = weight
    assert_same_bits(run(kind, x, residual.copy(), same[0], bias, out=same), expected)
    if kind == "layer_add":
        assert_same_bits(run(kind, x, residual, weight, bias, out=residual), expected)


@pytest.mark.parametrize(("kind", "dtype"), [("layer", "float32"), ("add_rms", "bfloat16")])
def test_a_result_larger_than_the_caches_has_the_same_bits(rng, kind, dtype):
    x, residual, weight, bias = operands(rng, (3, 1024), dtype)
    expected, copies = run(kind, x, residual.copy(), weight, bias), 6000
    padded = guarded(np.zeros((copies, 3, 1024 + 8), dtype), "start")  # only some rows start on a cache line
    run(kind, np.tile(x, (copies, 1, 1)), np.tile(residual, (copies, 1, 1)), weight, bias, out=padded[..., :1024])
    assert (padded[..., :1024] == expected).all() and not padded[..., 1024:].any()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)])
def test_empty_arrays(rng, shape):
    x, residual, weight, bias = operands(rng, shape)
    assert all(run(kind, x, residual, weight, bias).shape == shape for kind in KINDS)
    assert zj.batch_norm(x, weight, bias).shape == shape


@pytest.mark.parametrize(
    ("x_type", "residual_type"), [*zip(FLOATS, FLOATS, strict=True), ("bfloat16", "float32"), ("float32", "bfloat16")]
)
def test_fused_add_is_the_norm_of_what_it_stored(rng, x_type, residual_type):
    x, residual = normal(rng, (9, 1003), x_type), normal(rng, (9, 1003), residual_type)
    weight, total = normal(rng, 1003, x_type), (f64(x) + f64(residual)).astype(residual_type)
    result = zj.fused_add_rms_norm(x, residual, weight)
    assert_same_bits(residual, total)
    assert_same_bits(result, zj.rms_norm(residual, weight, dtype=x_type))


def test_fused_add_normalizes_the_rounded_sum():
    x, residual = np.array([[1, 0], [256, 100]], zj.bfloat16)
    assert zj.fused_add_rms_norm(x, residual, eps=1e-6)[1] == 0.515625


def test_fused_add_reads_inputs_that_overlap_residual_as_copies(rng):
    for views in (lambda a: (a, a, a[0]), lambda a: (a[:-1], a[1:], a[2]), lambda a: (a[::-1], a, a[0].copy())):
        x, residual, weight = views(normal(rng, (6, 40)))
        total, before = x + residual, weight.copy()
        assert_same_bits(zj.fused_add_rms_norm(x, residual, weight), zj.rms_norm(total, before))
        assert_same_bits(residual, total)


def test_fused_add_updates_a_torch_tensor(rng):
    torch = pytest.importorskip("torch")
    x, residual, weight, _ = operands(rng, (4, 40), "bfloat16")
    for tensor in (zj.to_torch(residual.copy()), zj.to_torch(residual.T.copy()).T):
        result = zj.fused_add_rms_norm(zj.to_torch(x), tensor, torch.nn.Parameter(zj.to_torch(weight)))
        assert_same_bits(zj.asarray(tensor), x + residual)
        assert_same_bits(result, zj.rms_norm(x + residual, weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda r: {"out": r}, ValueError, "out overlaps residual"),
        (lambda r: {"out": r[::-1]}, ValueError, "out overlaps residual"),
        (lambda r: {"out": np.zeros((4, 9), np.float32)}, ValueError, "out has shape"),
        (lambda r: {"residual": r.tolist()}, TypeError, "residual must be a writable array"),
        (lambda r: {"residual": None}, TypeError, "residual must be a writable array"),
        (lambda r: {"residual": r[0]}, ValueError, "residual has shape"),
        (lambda r: {"residual": r.view(np.int32)}, TypeError, "residual has dtype int32"),
        (lambda r: {"residual": layouts(r)["read-only"]}, ValueError, "residual is read-only"),
        (lambda r: {"residual": np.broadcast_to(r[0, 0], r.shape)}, ValueError, "residual is read-only"),
        (lambda r: {"residual": np.lib.stride_tricks.as_strided(r, strides=(0, 4))}, ValueError, "share memory"),
        (lambda r: {"weight": np.ones(7)}, ValueError, r"weight has shape \(7,\)"),
        (lambda r: {"x": r.astype(complex)}, TypeError, "x has dtype complex128"),
        (lambda r: {"x": None}, TypeError, "x must be an array"),
        (lambda r: {"eps": -1.0}, ValueError, "eps must be at least 0"),
        (lambda r: {"eps": np.nan}, ValueError, "eps must be"),
        (lambda r: {"axis": 2}, ValueError, "axis is 2"),
        (lambda r: {"dtype": "int8"}, TypeError, "dtype is int8"),
    ],
)
def test_a_refused_call_writes_nothing(change, error, message):
    x, residual = np.ones((2, 4, 8), np.float32)
    with pytest.raises(error, match=message):
        zj.fused_add_rms_norm(**{"x": x, "residual": residual} | change(residual))
    assert (residual == 1).all()


def test_missing_arrays_are_named():
    with pytest.raises(TypeError, match="residual must be an array"):
        zj.fused_layer_norm_add(np.ones(3), None)
    with pytest.raises(TypeError, match="var must be an array"):
        zj.batch_norm(np.ones(3), np.ones(3), None)
    with pytest.raises(ValueError, match=r"mean has shape \(4,\)"):
        zj.batch_norm(np.ones((2, 3, 4)), np.ones(4), np.ones(3), axis=1)


@pytest.mark.parametrize("kind", KINDS)
def test_float16_arithmetic_is_within_two_ulps(rng, kind):
    x, residual, weight, bias = operands(rng, (40, 203), "float16")
    x, residual = ((f64(a) * np.logspace(-6, 3.7, 40)[:, None]).astype(np.float16) for a in (x, residual))
    expected, terms = expect(kind, x, residual, weight, bias, eps=0)
    with zj.options(isa=tier("avx512_fp16")):
        assert zj.can_use_f16_fma_kernel()
        stored = residual.copy()
        native = run(kind, x, stored, weight, bias, eps=0)
        if kind == "add_rms":
            assert_same_bits(native, zj.rms_norm(stored, weight, eps=0))
        assert (native != check(kind, x, residual, weight, bias, eps=0)).any()
    ulp = f64(np.spacing(terms.astype(np.float16)))
    assert (abs(f64(native) - expected) <= 2 * ulp + 2.0**-24 * abs(f64(weight))).all()


def batch_case(rng, shape, axis, dtype="float32"):
    """Arguments, the float64 result, and the size of its terms."""
    x, (mean, weight, bias) = normal(rng, shape, dtype), normal(rng, (3, shape[axis]), dtype)
    var = rng.uniform(0.1, 2, shape[axis]).astype(dtype)
    m, v, w, b = (f64(a).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))) for a in (mean, var, weight, bias))
    scaled = (f64(x) - m) / np.sqrt(v + 1e-5) * w
    return (x, mean, var, weight, bias), scaled + b, abs(scaled) + abs(b)


def test_batch_norm_on_any_axis(isa, rng):
    for shape in [(2, 5, 6, 3), (7, 64), (211, 130), (2, 19, 1, 1), (9,), (3, 700)]:
        for axis in range(len(shape)):
            arrays, expected, terms = batch_case(rng, shape, axis)
            assert_near(zj.batch_norm(*map(guarded, arrays), axis=axis), expected, scale=terms)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_batch_norm_in_each_type(rng, dtype):
    arrays, expected, terms = batch_case(rng, (6, 4, 33), -1, dtype)
    result = zj.batch_norm(*arrays)
    assert result.dtype == dtype
    assert_near(result, expected, scale=terms)


@pytest.mark.parametrize("name", ["relu", "mul", "chain"])
def test_batch_norm_with_post_ops(rng, name):
    arrays, expected, terms = batch_case(rng, (6, 4, 10), -1)
    post_ops, formula = post_op_cases(rng, (6, 4, 10))[name]
    assert_near(zj.batch_norm(*arrays, post_ops=post_ops), formula(expected), ulps=8, scale=terms + 1)


def test_batch_norm_keeps_values_near_a_large_mean():
    result = zj.batch_norm(np.float32([[40000], [40001]]), np.float32([40000.5]), np.float32([0.09]), eps=0)
    assert_near(result, [[-5 / 3], [5 / 3]])


def test_batch_norm_in_any_layout_and_in_place(rng):
    arrays, _, _ = batch_case(rng, (4, 6, 5), -1)
    expected = zj.batch_norm(*arrays)
    for position, array in enumerate(arrays):
        for view in layouts(array).values():
            assert_same_bits(zj.batch_norm(*arrays[:position], view, *arrays[position + 1 :]), expected)
    assert_same_bits(zj.batch_norm(*arrays, out=arrays[0]), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bits_do_not_depend_on_where_a_row_lies_in_its_cache_line(vector_width, rng, dtype):
    for size in 33, 288, 333:
        x, residual = normal(rng, (2, size), dtype)
        expected = zj.fused_add_rms_norm(x, summed := residual.copy())
        for start in range(1, 33):
            rows = np.zeros((2, 384), dtype)
            rows[:, start : start + size] = x, residual
            out, stream = rows[:, start : start + size]
            assert_same_bits(zj.fused_add_rms_norm(out, stream, out=out), expected)
            assert_same_bits(stream, summed)
            assert not rows[:, :start].any() and not rows[:, start + size :].any()
