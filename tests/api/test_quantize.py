"""quantize, quant_params and dequantize against the plain formulas, bit for bit."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, f64, layouts, normal
from tests.support import quantization_reference as reference
from tests.support.internals import tier
from tests.support.quantization_reference import CODES

equal = np.testing.assert_array_equal


def check(x, code, *, block_size=None, axis=None, **rule):
    q = zj.quantize(x, code, block_size=block_size, axis=axis, **rule)
    scale, zero_point = reference.parameters(x, code, q.block_size, **rule)
    assert q.shape == np.shape(x) and q.dtype == code
    assert_same_bits(q.scale, scale)
    equal(q.zero_point, zero_point, strict=True)
    equal(f64(q.codes), reference.codes(x, code, q.block_size, scale, zero_point))
    equal(zj.dequantize(q), reference.values(q), strict=True)
    return q


def awkward(rng):
    x = normal(rng, (12, 77))
    x[1], x[2], x[3], x[4], x[5] = 0, 1e-38, 500, np.nan, x[5] + 1e6
    x[6, [0, 33, 76]], x[7, :2], x[8], x[9], x[10] = [np.inf, np.nan, -np.inf], [3e38, -3e38], np.inf, -abs(x[9]), -7
    return x


@pytest.mark.parametrize("code", CODES)
def test_every_code_type_on_every_tier(isa, rng, code):
    check(awkward(rng), code, block_size=-1)


@pytest.mark.parametrize("code", ["uint8", "int4"])
@pytest.mark.parametrize("block_size", [None, -1, (-1, 1), 1, 3, 8, 32, 33, 48, 128, (4, 1), (5, 32), (2, 5), 2**62])
def test_granularities(rng, code, block_size):
    for columns in (1, 9, 64, 77):
        check(awkward(rng)[:, :columns].copy(), code, block_size=block_size)


@pytest.mark.parametrize("block_size", [(-1, 1), 3])
def test_parameters_that_vary_within_a_vector(vector_width, rng, block_size):
    check(awkward(rng), "uint4", block_size=block_size)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_large_arrays_give_the_same_bits_on_any_threads(rng, threads):
    with zj.options(threads=threads):
        for shape, block_size in [
            ((301, 1001), None),
            ((300, 1000), None),
            ((1001, 130), (-1, 1)),
            ((3, 70001), -1),
            ((2, 90001), 30001),
            ((260, 2500), (128, 128)),
            ((70, 2100), (-1, 1)),
            ((5, 40, 999), (-1, 1, -1)),
        ]:
            for code in ("uint8", "int4"):
                check(normal(rng, shape), code, block_size=block_size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int32", "uint8", "float8_e4m3fn"])
def test_source_types(rng, dtype):
    check((abs(normal(rng, (5, 77), "float64")) * 30).astype(dtype), "uint8", block_size=40)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_result_types(rng, dtype):
    q = zj.quantize(normal(rng, (5, 77)), "uint4", block_size=40)
    assert_same_bits(zj.dequantize(q, dtype), reference.values(q, dtype))
    out = np.zeros((77, 10), dtype).T[::2]
    assert zj.dequantize(q, out=out) is out
    assert_same_bits(out, reference.values(q, dtype))


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16"])
def test_narrow_scales_round_up_so_that_nothing_clips(rng, scale_dtype):
    check(awkward(rng), "int4", block_size=-1, scale_dtype=scale_dtype)
    x = normal(rng, (50, 64))
    q = check(x, "int8", block_size=-1, symmetric=False, scale_dtype=scale_dtype)
    assert (abs(np.asarray(q) - x) <= f64(q.scale) * 0.5001).all()


def test_float16_data_and_scales_on_every_tier(isa, rng):
    q = check(normal(rng, (5, 77), "float16"), "uint4", block_size=32, scale_dtype="float16")
    assert_same_bits(zj.dequantize(q, "float16"), reference.values(q, "float16"))


def test_include_zero_is_onnx_runtimes_rule(rng):
    for x in (normal(rng, (9, 100)), normal(rng, (9, 100)) + 9):
        codes, scale, zero_point = reference.onnx_runtime("DynamicQuantizeLinear", x, {}, ["codes", "scale", "zero"])
        q = check(x, "uint8", include_zero=True)
        assert q.zero_point == zero_point and q.scale.item() == pytest.approx(scale.item(), rel=2e-7)
        equal(zj.quantize(x, "uint8", scale=scale, zero_point=zero_point).codes, codes)


def test_known_hard_cases():
    for x in ([0.0] * 4, [1e-38] * 4, [3e38, -3e38]):
        q = zj.quantize(np.float32(x), "uint8")
        assert np.isfinite(np.asarray(q)).all() and np.finfo("f4").tiny <= q.scale < np.inf
    assert zj.quantize(np.zeros(4, "f4"), "int4").scale == 1
    for x in (np.arange(-22, -14, dtype="f4"), np.float32([500, 500])):
        q = zj.quantize(x, "uint8")
        assert (abs(np.asarray(q) - x) <= q.scale / 2).all()
    equal(zj.quantize(np.float32([-127, 128, 0.5]), "uint8").codes, [0, 255, 127])
    special = np.float32([50000, np.inf, -np.inf, np.nan])
    equal(zj.quantize(special, "uint8", scale=1, zero_point=7).codes, [255, 255, 0, 7])
    equal(f64(zj.quantize(special, "float8_e4m3fn", scale=1).codes), [448, 448, -448, np.nan])
    equal(f64(zj.quantize(np.float32([1, -0.5, 0]), "int4").codes), [-8, 4, 0])
    assert np.isfinite(zj.quantize(np.float64([1e300, -1e300]), "uint8").scale)


@pytest.mark.parametrize("code", ["uint8", "int8", "int4"])
def test_values_next_to_ties_round_as_the_division_does(isa, rng, code):
    """One such value in each step of 32, so that no neighbour sends the step to the exact path."""
    scales = np.concatenate([rng.uniform(0.01, 3, 40), [1, 0.25, -0.3, 1e-37, 1e-42, 1e31, 3e35]]).astype("f4")[:, None]
    zero_points = rng.choice([0, 3, 128, 255, 256, -256, 257, -9000, 4000000], scales.shape).astype("i4")
    low, high = reference.limits(code)
    ties = ((rng.integers(low - 1, high + 1, (len(scales), 600)) + 0.5 - zero_points) * scales.clip(max=1e31)).astype(
        "f4"
    )
    x = np.zeros((*ties.shape, 32), "f4")
    x[:, np.arange(600), np.arange(600) % 32] = (ties.view("i4") + rng.integers(-9, 10, ties.shape, "i4")).view("f4")
    x[:, :6, 20] = [np.nan, np.inf, -np.inf, 3e38, 40000, -40000]
    x = x.reshape(len(scales), -1)
    q = zj.quantize(x, code, scale=scales, zero_point=zero_points)
    equal(f64(q.codes), reference.codes(x, code, q.block_size, scales, zero_points))


def test_given_parameters_set_the_block(rng):
    x, column, row = (
        normal(rng, (6, 40)),
        rng.uniform(0.1, 1, (6, 1)).astype("f4"),
        rng.uniform(0.1, 1, 40).astype("f4"),
    )
    for arguments, block in [
        ({"scale": 0.1}, (6, 40)),
        ({"scale": column}, (1, 40)),
        ({"scale": row}, (6, 1)),
        ({"scale": column[:, 0], "axis": 0}, (1, 40)),
        ({"scale": np.tile(column, 2), "block_size": [32]}, (1, 32)),
    ]:
        q = zj.quantize(x, "uint8", zero_point=100, **arguments)
        assert q.block_size == block and q.zero_point.shape == q.scale.shape
        equal(q.scale.ravel(), np.float32(arguments["scale"]).ravel())
        equal(q.codes, reference.codes(x, "uint8", block, q.scale, np.full(q.scale.shape, 100)))


def test_quant_params_are_those_of_quantize(rng):
    x = normal(rng, (300, 5, 77))
    for code, where in [("uint8", {}), ("int4", {"block_size": 32}), ("int8", {"axis": 1})]:
        q, (scale, zero_point) = check(x, code, **where), zj.quant_params(x, code, **where)
        equal(scale, q.scale, strict=True)
        equal(zero_point, q.zero_point, strict=True)


def test_layouts(rng):
    x = normal(rng, (6, 70))
    for view in [*layouts(x).values(), np.broadcast_to(x[0], (6, 70)), np.broadcast_to(x[:, :1], (6, 70))]:
        for block_size in (None, (4, 32)):
            check(view, "uint8", block_size=block_size)


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0)])
def test_empty_arrays(shape):
    for block_size in (None, -1, 2):
        q = zj.quantize(np.zeros(shape, "f4"), "uint4", block_size=block_size)
        assert q.codes.shape == np.asarray(q).shape == shape and (q.scale == 1).all() and not q.zero_point.any()
        assert zj.QuantizedArray(q.codes, q.scale, q.zero_point, q.block_size).shape == shape
    assert zj.quantize(np.zeros(shape, "f4"), scale=0.5).scale.item() == 0.5


@pytest.mark.parametrize("code", ["int8", "uint8"])
def test_fp16_arithmetic_stays_within_a_code_or_two_ulps(code):
    x, differs = np.arange(2**16, dtype=np.uint16).view(np.float16), False
    fitting, others = (
        [(0.013, 0), (0.37, 101), (-1.7, 255), (2.0**-14, -128), (63, 3)],
        [(1e-6, 0), (99, 1), (0.37, 999)],
    )
    for scale, zero_point in fitting + others:
        found = []
        for native in (True, False):
            with zj.options(isa=tier("avx512_fp16"), native_f16=native):
                q = zj.quantize(x, code, scale=scale, zero_point=zero_point)
                found.append((f64(q.codes), f64(zj.dequantize(q, "float16")), f64(reference.values(q, "float16"))))
        (codes, values, expected), (exact_codes, exact_values, exact_expected) = found
        equal(exact_codes, reference.codes(x, code, x.shape, q.scale, q.zero_point))
        equal(exact_values, exact_expected)
        fits = (scale, zero_point) in fitting
        assert abs(codes - exact_codes).max() <= fits
        equal(codes[~np.isfinite(x) | (x == 0)], exact_codes[~np.isfinite(x) | (x == 0)])
        assert (abs(values - expected) <= 2 * fits * f64(np.spacing(abs(expected).astype("f2")))).all()
        differs |= (codes != exact_codes).any() and (values != expected).any()
    assert differs, "the FP16 kernels did not run"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": "float32"}, TypeError, "dtype must be one of int8.*got float32"),
        ({"dtype": None}, TypeError, "dtype"),
        ({"dtype": "uint8", "symmetric": True}, ValueError, "symmetric"),
        ({"dtype": "float8_e5m2", "symmetric": False}, ValueError, "symmetric"),
        ({"symmetric": "yes"}, TypeError, "symmetric"),
        ({"axis": 2}, ValueError, "axis"),
        ({"axis": 0, "block_size": 4}, ValueError, "axis.*block_size"),
        ({"block_size": 0}, ValueError, "block_size"),
        ({"block_size": (1, 1, 1)}, ValueError, "block_size"),
        ({"block_size": 2.0}, TypeError, "block_size"),
        ({"scale_dtype": "int8"}, TypeError, "scale_dtype"),
        ({"zero_point": 1}, ValueError, "zero_point"),
        ({"scale": 0.0}, ValueError, "scale must not be zero"),
        ({"scale": 1e-60}, ValueError, "scale must not be zero"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 1e6, "scale_dtype": "f16"}, ValueError, "scale must be finite in float16"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"scale": np.ones(4)}, ValueError, r"scale has shape \(4,\)"),
        ({"scale": np.ones((2, 4)), "block_size": 4}, ValueError, r"scale has shape \(2, 4\).*\(4, 2\)"),
        ({"scale": 1, "zero_point": 0.5}, ValueError, "zero_point"),
        ({"scale": 1, "zero_point": 2**40}, ValueError, "zero_point"),
        ({"scale": 1, "zero_point": [1, 2]}, ValueError, "zero_point"),
        ({"scale": 1, "zero_point": 1, "symmetric": True}, ValueError, "symmetric"),
        ({"scale": 1, "zero_point": 1, "dtype": "float8_e5m2"}, ValueError, "zero_point"),
        ({"scale": 1, "include_zero": True}, ValueError, "include_zero"),
    ],
)
def test_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        zj.quantize(np.ones((4, 8), "f4"), **arguments)


def test_wrong_kinds_of_array():
    q = zj.quantize([1.0, 2.0])
    with pytest.raises(TypeError, match="x has dtype complex"):
        zj.quantize([1j])
    with pytest.raises(TypeError, match="q must be a QuantizedArray"):
        zj.dequantize(np.ones(3))
    with pytest.raises(TypeError, match="dtype is int8"):
        zj.dequantize(q, "int8")
    with pytest.raises(ValueError, match="out has shape"):
        zj.dequantize(q, out=np.ones(3, "f4"))
