"""`conv2d` against a plain float64 loop, on each of its paths."""

import itertools
import pickle

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, f64, guarded, layouts, normal, post_op_cases
from tests.support.convolution_reference import by_image, check, convolve

# The filter's shape and the keywords, for each path.
PATHS = {
    "taps": ((3, 2, 19, 21), {"padding": 1}),
    "groups": ((3, 3, 33, 36), {"padding": 1, "groups": 2, "stride": 2}),
    "pointwise": ((1, 1, 19, 21), {"stride": 2}),
    "first layer": ((5, 5, 3, 21), {"padding": 2, "stride": 2}),
    "narrow": ((3, 3, 4, 20), {"padding": 1, "groups": 5}),
    "depthwise": ((3, 3, 1, 19), {"padding": 1, "groups": 19}),
    "winograd": ((3, 3, 19, 21), {"padding": 1, "algorithm": "winograd"}),
}
DIRECT = [path for path in PATHS if path != "winograd"]


def problem(rng, path, dtype="float32", image=(2, 9, 11)):
    shape, keywords = PATHS[path]
    x = normal(rng, (*image, shape[2] * keywords.get("groups", 1)), dtype)
    return x, normal(rng, shape, dtype), dict(keywords)


def packed(weight, keywords):
    return zj.prepack(weight, "conv2d", groups=keywords.get("groups", 1))


@pytest.mark.parametrize("path", PATHS)
def test_each_path_on_each_vector_width(rng, vector_width, path):
    x, weight, keywords = problem(rng, path)
    for at in ("start", "end"):
        y = check(guarded(x, at), guarded(weight, at), **keywords)
        check(guarded(x, at), packed(weight, keywords), out=guarded(np.full_like(y, np.nan), at), **keywords)


def random_problem(rng):
    groups, inputs, outputs = [
        (1, rng.integers(1, 9), rng.integers(1, 40)),
        (1, rng.integers(9, 80), rng.integers(1, 90)),
        (rng.integers(2, 40), 1, 1),
        (rng.integers(2, 7), 1, rng.choice([3, 8])),
        (rng.integers(2, 7), 4, 4),
        (rng.integers(2, 5), rng.integers(2, 24), rng.integers(5, 24)),
    ][rng.integers(6)]
    taps, stride, dilation = rng.integers(1, 5, 2), rng.integers(1, 4, 2), rng.choice([1, 1, 1, 2, 3], 2)
    sizes = (taps - 1) * dilation + rng.integers(1, 18, 2)
    pads = rng.integers(0, 5, (2, 2)).tolist()
    padding = [0, "same", "valid", pads, tuple(pads[0]), pads[0][0]][rng.integers(6)]
    x, weight = (
        normal(rng, (rng.integers(1, 4), *sizes, groups * inputs)),
        normal(rng, (*taps, inputs, groups * outputs)),
    )
    return x, weight, {"stride": stride.tolist(), "dilation": tuple(dilation), "padding": padding, "groups": groups}


def test_random_geometries(rng):
    for turn in range(200):
        x, weight, keywords = random_problem(rng)
        check(x[0] if turn % 7 == 0 else x, packed(weight, keywords) if turn % 2 else weight, **keywords)


def test_random_geometries_in_int8(rng):
    for turn in range(60):
        x, weight, keywords = random_problem(rng)
        check(zj.quantize(x, "uint8" if turn % 2 else "int8"), zj.quantize(weight, axis=3), **keywords)


def winograd_problems(rng):
    for turn in range(60):
        x = normal(rng, (rng.integers(1, 4), *rng.integers(3, 30, 2), rng.integers(1, 40)))
        weight = normal(rng, (3, 3, x.shape[3], rng.integers(1, 150)))
        weight = packed(weight, {}) if turn % 3 else weight
        keywords = {"padding": rng.integers(0, 4, (2, 2)).tolist(), "algorithm": "winograd"}
        yield x, weight, keywords


def test_random_winograd_geometries(rng):
    for x, weight, keywords in winograd_problems(rng):
        check(x, weight, **keywords)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("shape", [(1, 40, 40, 64, 64), (3, 7, 7, 600, 130), (1, 14, 14, 1100, 300)])
def test_layers_of_several_blocks_and_tasks(rng, shape, algorithm):
    x, weight = np.maximum(normal(rng, shape[:4]), 0), normal(rng, (3, 3, *shape[3:]))
    for filters in (weight, packed(weight, {})):
        y = check(x, filters, padding=1, algorithm=algorithm)
    zj.testing.assert_close(y, convolve(x, weight, padding=1), k=9 * shape[3])
    for threads in (1, 3):
        with zj.options(threads=threads):
            assert_same_bits(zj.conv2d(x, filters, padding=1, algorithm=algorithm), y)


@pytest.mark.parametrize(
    ("taps", "stride", "groups", "inputs", "outputs"),
    [
        (5, 1, 9, 1, 1),
        (7, 2, 9, 1, 1),
        (3, 1, 1100, 1, 1),
        (3, 2, 3, 8, 8),
        (3, 1, 5, 1, 2),
        (2, 1, 5, 2, 1),
        (3, 1, 3, 2, 3),
    ],
)
def test_depthwise_and_narrow_shapes(rng, taps, stride, groups, inputs, outputs):
    x, weight = normal(rng, (2, 9, 16, groups * inputs)), normal(rng, (taps, taps, inputs, groups * outputs))
    check(guarded(x), weight, stride=stride, padding="same", groups=groups)


@pytest.mark.parametrize(("taps", "stride", "inputs"), [(9, 2, 1), (15, 1, 2), (31, 1, 1), (33, 1, 1)])
def test_wide_depthwise_filters(rng, taps, stride, inputs):
    x, weight = normal(rng, (2, 3, 45, 19 * inputs)), normal(rng, (2, taps, inputs, 19 * inputs))
    check(guarded(x), weight, stride=stride, padding="same", groups=19)


def test_the_input_decides_whether_the_last_axis_is_a_multiplier(rng):
    weight = normal(rng, (3, 3, 4, 4))
    for filters in (weight, zj.prepack(weight, "conv2d", groups=4), zj.quantize(weight, axis=2)):
        assert check(normal(rng, (6, 6, 4)), filters, groups=4).shape == (4, 4, 16)
        assert check(normal(rng, (6, 6, 16)), filters, groups=4).shape == (4, 4, 4)


def test_very_large_filters_and_lines(rng):
    check(normal(rng, (130, 131, 9)), normal(rng, (130, 130, 9, 2)))
    check(normal(rng, (100, 120, 2)), normal(rng, (100, 100, 1, 2)), groups=2)
    check(normal(rng, (3, 50_000, 2)), normal(rng, (3, 3, 1, 2)), groups=2, padding=1)
    check(normal(rng, (50, 50, 9)), normal(rng, (40, 40, 9, 2)))


@pytest.mark.parametrize(
    ("dtype", "path"),
    [
        *itertools.product(["bfloat16", "float64"], ["taps", "first layer", "depthwise", "winograd"]),
        *itertools.product(["float16"], ["pointwise", "narrow", "depthwise"]),
    ],
)
def test_types(rng, dtype, path):
    x, weight, keywords = problem(rng, path, dtype)
    if (path, dtype) == ("winograd", "float64"):
        with pytest.raises(ValueError, match="the result is float64"):
            zj.conv2d(x, weight, **keywords)
        return
    for filters in (weight, packed(weight, keywords)):
        assert check(x, filters, **keywords).dtype == dtype


def test_a_large_1x1_widens_its_rows_task_by_task(rng):
    dtype = "float16"  # no tier has a dot step for it
    x, weight = guarded(normal(rng, (2, 85, 87, 150), dtype)), normal(rng, (1, 1, 150, 21), dtype)
    for filters in (weight, packed(weight, {})):
        check(x, filters, stride=2)


def test_many_groups_to_a_task(rng):
    x, weight = normal(rng, (2, 20, 20, 7 * 34)), normal(rng, (3, 3, 34, 7 * 5))
    check(x, weight, normal(rng, 35), padding=1, groups=7)
    check(zj.quantize(x), zj.quantize(weight), padding=1, groups=7)


def test_mixed_types(rng):
    for path in ("taps", "depthwise"):
        x, weight, keywords = problem(rng, path)
        assert check(x, packed(weight, keywords), dtype="float64", **keywords).dtype == np.float64
        assert check(x, weight.astype("bfloat16"), **keywords).dtype == np.float32
        whole = check((9 * x).astype(np.int8), packed((9 * weight).astype(np.int8), keywords), ulps=0, **keywords)
        assert_same_bits(zj.conv2d((9 * x).astype(int).tolist(), (9 * weight).astype(int), **keywords), whole)


def test_bfloat16_and_int8_on_each_tier(rng, isa):
    x, weight, keywords = problem(rng, "groups")
    check(x.astype("bfloat16"), packed(weight.astype("bfloat16"), keywords), **keywords)
    check(zj.quantize(x + 1, "uint8"), zj.quantize(weight, axis=3), **keywords)


@pytest.mark.parametrize("path", PATHS)
def test_precision_rounds_both_operands(rng, path):
    x, weight, keywords = problem(rng, path)
    for filters in (weight, packed(weight, keywords)):
        check(x, filters, precision="bf16", values=(x.astype("bfloat16"), weight.astype("bfloat16")), **keywords)


@pytest.mark.parametrize("path", DIRECT)
def test_dynamic_quantization_has_a_scale_for_each_image(rng, path):
    x, weight, keywords = problem(rng, path, image=(3, 9, 11))
    x[1] *= 1000
    q = zj.quantize(weight, axis=3)
    y = check(x, q, quantize_input=True, values=(by_image(x), q), **keywords)
    x[0], x[1, 2, 3, 0] = 0, np.inf
    again = zj.conv2d(x, q, quantize_input=True, **keywords)
    assert not again[0].any() and np.isnan(again[1]).all()
    assert_same_bits(again[2], y[2])


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"dtype": "uint8", "axis": 3},
        {"dtype": "int4", "block_size": (1, 1, 8, 1)},
        {"axis": 2},
        {"dtype": "float8_e4m3fn", "axis": 3},
    ],
    ids=str,
)
def test_quantized_filters(rng, how):
    x, weight, keywords = problem(rng, "taps")
    q = zj.quantize(weight, **how)
    check(x, q, **keywords)
    check(zj.quantize(x + 2, "uint8"), q, ulps=8, **keywords)  # the zero points' terms are larger than the values
    back = pickle.loads(pickle.dumps(packed(q, keywords))).unpack()
    assert back.block_size == q.block_size
    assert_same_bits(np.asarray(back), np.asarray(q))


def test_quantized_inputs_of_other_kinds_and_a_quantized_result(rng):
    x, weight, keywords = problem(rng, "taps")
    q = zj.quantize(weight, axis=3)
    check(zj.quantize(x, axis=3), q, **keywords)
    check(zj.quantize(x[0], axis=0), q, **keywords)
    check(zj.quantize(x), weight, **keywords)
    y = zj.conv2d(zj.quantize(x), q, post_ops=zj.post.quantize(0.5, 128, "uint8"), **keywords)
    assert_same_bits(
        y.codes, zj.quantize(zj.conv2d(zj.quantize(x), q, **keywords), "uint8", scale=0.5, zero_point=128).codes
    )


def test_groups_with_every_post_op(rng):
    x, weight, keywords = problem(rng, "groups")
    bias = normal(rng, weight.shape[3])
    for post_ops, after in post_op_cases(rng, zj.conv2d(x, weight, **keywords).shape).values():
        check(x, weight / 8, bias, post_ops=post_ops, after=after, ulps=16, **keywords)


@pytest.mark.parametrize("path", PATHS)
def test_a_residual_may_be_the_result(rng, path):
    x, weight, keywords = problem(rng, path)
    bias, residual = normal(rng, weight.shape[3]), normal(rng, zj.conv2d(x, weight, **keywords).shape)
    before, post_ops = f64(residual), [zj.post.add(residual), "relu"]
    y = check(x, weight, bias, post_ops=post_ops, after=lambda y: np.maximum(y + before, 0), out=residual, **keywords)
    assert y is residual


@pytest.mark.parametrize("path", PATHS)
def test_layouts(rng, path):
    x, weight, keywords = problem(rng, path)
    expected = zj.conv2d(x, weight, **keywords)
    for view in layouts(x).values():
        assert_same_bits(zj.conv2d(view, weight, **keywords), expected)
    for view in layouts(weight).values():
        check(x, view, **keywords)
        check(x, view, const_weights=True, **keywords)
    for view in layouts(np.zeros_like(expected)).values():
        if view.flags.writeable:
            np.testing.assert_array_equal(zj.conv2d(x, weight, out=view, **keywords), expected)
    check(np.broadcast_to(x[:1, :, :1], x.shape), weight, **keywords)


def test_a_first_layer_reads_planes_with_one_copy(rng):
    x, weight = normal(rng, (2, 3, 60, 70), "float16").transpose(0, 2, 3, 1), packed(normal(rng, (3, 3, 3, 8)), {})
    check(x, weight, padding=1)
    assert zj.explain(zj.conv2d, x, weight, padding=1).workspace_bytes < 1.1 * 4 * x.size


def test_out_may_be_the_input(rng):
    x, weight, keywords = problem(rng, "depthwise")
    check(x, weight, values=(x.copy(), weight), out=x, **keywords)


@pytest.mark.parametrize("path", PATHS)
def test_nan_stays_in_its_image(rng, path):
    x, weight, keywords = problem(rng, path)
    clean = zj.conv2d(x, weight, post_ops="relu", **keywords)
    x[0, -1, -1, -1] = np.nan
    y = zj.conv2d(x, weight, post_ops="relu", **keywords)
    assert_same_bits(y[1], clean[1])
    spoiled = np.isnan(convolve(x, weight, **{k: v for k, v in keywords.items() if k != "algorithm"}))
    assert np.isnan(y[spoiled]).all() and (path == "winograd" or not np.isnan(y[~spoiled]).any())


def test_empty_arrays(rng):
    assert zj.conv2d(np.ones((0, 5, 5, 3), "f4"), np.ones((3, 3, 3, 4), "f4")).shape == (0, 3, 3, 4)
    for make in (np.asarray, lambda w: packed(w, {}), zj.quantize):
        assert zj.conv2d(np.ones((5, 5, 3), "f4"), make(np.ones((3, 3, 3, 0), "f4"))).shape == (3, 3, 0)
        for taps in (1, 3):
            y = zj.conv2d(np.ones((taps, taps, 0), "f4"), make(np.ones((taps, taps, 0, 2), "f4")), np.float32([1, 2]))
            assert y.tolist() == [[[1, 2]]]
    assert not zj.conv2d(np.ones((3, 3, 0), "f4"), np.ones((3, 3, 0, 4), "f4"), groups=2, padding=1).any()
    check(np.ones((1, 0, 4, 3), "f4"), normal(rng, (3, 3, 3, 2)), normal(rng, 2), padding=2)


def test_packed_and_cached_filters(rng):
    x, weight, keywords = problem(rng, "winograd")
    filters, original = packed(weight, keywords), weight.copy()
    before = filters.nbytes
    zj.weight_cache.clear()
    for _ in range(2):
        check(x, weight, const_weights=True, **keywords)
    assert zj.weight_cache.info()[:3] == (1, 1, 1)
    weight *= 2
    check(x, weight, const_weights=True, **keywords)
    check(x, filters, values=(x, original), **keywords)
    assert before < 2 * weight.nbytes < filters.nbytes
    assert_same_bits(filters.unpack(), original)
    with zj.options(isa="generic"):
        check(x, filters)


@pytest.mark.parametrize("path", PATHS)
def test_scratch_stays_within_one_input(rng, path):
    def beyond_input(image):
        x, weight, keywords = problem(rng, path, image=image)
        room = zj.explain(zj.conv2d, x, packed(weight, keywords), **keywords).workspace_bytes
        return room - x.nbytes * 1.05 * (path == "first layer")

    assert beyond_input((4, 200, 200)) <= max(beyond_input((1, 100, 100)), 0)


@pytest.mark.parametrize(
    ("x", "weight", "keywords", "error", "message"),
    [
        ((1, 16, 9, 9), (3, 3, 16, 8), {}, ValueError, r"x is NCHW, pass x.transpose\(0, 2, 3, 1\)$"),
        ((16, 9, 9), (3, 3, 16, 8), {}, ValueError, r"x.transpose\(1, 2, 0\)"),
        ((1, 9, 9, 16), (8, 16, 3, 3), {}, ValueError, r"weight is OIHW, pass weight.transpose\(2, 3, 1, 0\)$"),
        ((1, 16, 9, 9), (8, 16, 3, 3), {}, ValueError, r"x.transpose\(0, 2, 3, 1\).*weight.transpose\(2, 3, 1, 0\)"),
        (
            (1, 32, 32, 3),
            (64, 3, 3, 3),
            {},
            ValueError,
            r"larger than the padded image.*weight.transpose\(2, 3, 1, 0\)",
        ),
        ((1, 9, 9, 16), (16, 1, 3, 3), {"groups": 16, "const_weights": True}, ValueError, r"weight.transpose"),
        ((1, 9, 9, 6), (3, 3, 2, 8), {"groups": 4}, ValueError, "groups is 4, which does not divide the 6 channels"),
        ((1, 9, 9, 6), (3, 3, 2, 8), {"groups": 3}, ValueError, "does not divide the 8 output channels"),
        ((1, 9, 9, 9), (3, 3, 3, 8), {"groups": 3}, ValueError, "does not divide the 8 output channels"),
        ((1, 4, 4, 2), (3, 3, 2, 2), {"dilation": 3, "padding": 1}, ValueError, "7x7 with its dilation.* 6x6"),
        ((4, 4), (3, 3, 2, 2), {}, ValueError, r"x has shape \(4, 4\)"),
        ((4, 4, 2), (3, 2, 2), {}, ValueError, r"weight has shape \(3, 2, 2\)"),
        ((4, 4, 2), (0, 3, 2, 2), {}, ValueError, "KH and KW above 0"),
        *[
            ((4, 4, 2), (3, 3, 2, 2), *case)
            for case in [
                ({"stride": 0}, ValueError, "stride must be at least 1"),
                ({"stride": 1.0}, TypeError, "stride must be an integer"),
                ({"stride": 2**70}, ValueError, "stride must be at most"),
                ({"dilation": (1, 1, 1)}, ValueError, "dilation must be an integer or"),
                ({"padding": -1}, ValueError, "padding must be at least 0"),
                ({"padding": "full"}, ValueError, "padding must be an integer, "),
                ({"groups": 0}, ValueError, "groups must be at least 1"),
                ({"algorithm": "fft"}, ValueError, "algorithm must be one of"),
                ({"algorithm": "winograd", "stride": 2}, ValueError, r"but stride is \(2, 2\)"),
                ({"quantize_input": True}, TypeError, "needs a quantized weight"),
                ({"bias": np.ones(3)}, ValueError, "bias has shape"),
                ({"out": np.ones((3, 3, 2), "f4")}, ValueError, "out has shape"),
            ]
        ],
    ],
)
def test_errors(x, weight, keywords, error, message):
    with pytest.raises(error, match=message):
        zj.conv2d(np.ones(x, "f4"), np.ones(weight, "f4"), **keywords)


def test_a_pack_for_another_use_is_refused():
    x, weight = np.ones((4, 4, 2), "f4"), np.ones((3, 3, 2, 2), "f4")
    for filters in (zj.prepack(weight), zj.prepack(weight, "conv2d", groups=2)):
        with pytest.raises(ValueError, match="weight was packed with"):
            zj.conv2d(x, filters)
