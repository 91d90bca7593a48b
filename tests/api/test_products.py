"""Float `matmul` and `linear`."""

import numpy as np
import pytest

import zenjit as zj
from tests.support import (
    FLOATS,
    assert_near,
    assert_product,
    assert_same_bits,
    f64,
    guarded,
    layouts,
    normal,
    post_op_cases,
)
from tests.support.internals import tier

# Every tile height and a ragged one; K below, at and above a vector and a block; partial panels.
SHAPES = [
    (1, 1, 1),
    (1, 67, 150),
    (2, 1100, 33),
    (3, 8, 64),
    (4, 15, 17),
    (5, 33, 1),
    (6, 512, 16),
    (13, 2100, 70),
    (70, 129, 300),
]


def ways(weight):
    """A [N, K] weight as each kernel takes it."""
    return {"rows": weight, "columns": np.asfortranarray(weight), "packed": zj.prepack(weight)}


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_on_every_tier(isa, rng, dtype):
    for m, k, n in SHAPES:
        x, weight = normal(rng, (m, k), dtype), normal(rng, (n, k), dtype)
        for form in ways(weight).values():
            result = zj.linear(x, form)
            assert result.dtype == dtype and result.flags.c_contiguous
            assert_product(result, x, weight)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "bfloat16", "float64"),
        ("float16", "int8", "float16"),
        ("int4", "bfloat16", "bfloat16"),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("float32", "int32", "float64"),
    ],
)
def test_mixed_types(rng, a, b, result):
    for m in (2, 19):
        x, w = normal(rng, (m, 37), a, 2), normal(rng, (37, 21), b, 2)
        for form in (w, zj.prepack(w, "matmul")):
            got = zj.matmul(x, form)
            assert got.dtype == result
            assert_product(got, x, w.T)


def test_linear_keeps_the_type_of_x_unless_told(rng):
    x, weight = normal(rng, (3, 40), "bfloat16"), normal(rng, (5, 40))
    assert zj.linear(x, weight).dtype == zj.bfloat16
    assert_product(zj.linear(x, weight, dtype="f32"), x, weight)
    assert_product(zj.linear(x, weight, out=np.empty((3, 5))), x, weight)
    assert_same_bits(zj.linear([[1, 2]], [[3, 4]]), np.array([[11.0]]))


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_precision_rounds_operands_and_leaves_the_default_alone(isa, rng, precision):
    narrow = {"bf16": "bfloat16", "f16": "float16"}[precision]
    for m in (1, 20):
        x, weight = normal(rng, (m, 77)), normal(rng, (35, 77))
        for form in ways(weight).values():
            before = zj.linear(x, form)
            rounded = zj.linear(x, form, precision=precision)
            assert rounded.dtype == np.float32
            assert_product(rounded, x.astype(narrow), weight.astype(narrow))
            with zj.options(precision=precision):
                assert_same_bits(zj.linear(x, form), rounded)
                assert_same_bits(zj.linear(x, form, precision="f32"), before)


@pytest.mark.parametrize("name", list(post_op_cases(np.random.default_rng(0), (1, 1))))
def test_bias_and_post_ops(rng, name):
    for m in (1, 9):
        x, weight, bias = normal(rng, (2, m, 600), scale=0.05), normal(rng, (37, 600)), normal(rng, 37)
        post_ops, formula = post_op_cases(rng, (2, m, 37))[name]
        assert_near(
            zj.linear(x, weight, bias, post_ops=post_ops), formula(f64(x) @ f64(weight).T + bias), ulps=8, scale=3
        )


@pytest.mark.parametrize("m", [1, 20])
def test_any_layout_gives_the_result_of_a_copy(rng, m):
    a, b = normal(rng, (2, m, 37)), normal(rng, (2, 37, 21))
    with zj.options(batch_invariant=True):
        expected = zj.matmul(a, b)
        for view_a, view_b in zip(layouts(a).values(), layouts(b).values(), strict=True):
            assert_same_bits(zj.matmul(view_a, view_b), expected)
    for view in layouts(b).values():
        assert_near(zj.matmul(a, view), f64(a) @ f64(b), scale=16)
    same = np.broadcast_to(np.float32(2), (37, 21))
    assert_near(zj.matmul(a, same), f64(a) @ same, scale=16)


def test_out_may_be_an_operand():
    a = np.float32([[1, 2], [3, 4]])
    assert zj.matmul(a, a, out=a) is a
    assert a.tolist() == [[7, 10], [15, 22]]
    assert zj.matmul(np.eye(2, dtype="f4"), np.eye(2, dtype="f4"), post_ops=zj.post.add(a), out=a).tolist() == [
        [8, 10],
        [15, 23],
    ]


def test_an_empty_sum_is_zero():
    out = np.full((2, 3), np.nan, np.float32)
    assert zj.matmul(np.ones((2, 0), "f4"), np.ones((0, 3), "f4"), out=out).tolist() == [[0] * 3] * 2
    assert (
        zj.linear(np.ones((30, 0), "f4"), zj.prepack(np.ones((3, 0), "f4")), np.float32([1, 2, 3])).tolist()
        == [[1, 2, 3]] * 30
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_and_infinity_stay_in_their_row(isa, rng, dtype):
    for m in (3, 20):
        x, weight = normal(rng, (m, 33), dtype), abs(normal(rng, (19, 33), dtype))
        x[0, -1], x[2, 0] = np.nan, np.inf
        for form in ways(weight).values():
            result = f64(zj.linear(x, form))
            assert (
                np.isnan(result[0]).all()
                and (result[2] == np.inf).all()
                and np.isfinite(result[[1, *range(3, m)]]).all()
            )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("at", ["start", "end"])
def test_nothing_outside_an_array_is_touched(isa, rng, dtype, at):
    for m, k, n in [(1, 1, 1), (1, 9, 9), (3, 33, 5), (19, 9, 17), (19, 64, 9)]:
        x, weight = guarded(normal(rng, (m, k), dtype), at), normal(rng, (n, k), dtype)
        for form in (guarded(weight, at), guarded(weight.T, at).T, zj.prepack(guarded(weight, at))):
            assert_product(zj.linear(x, form, out=guarded(np.zeros((m, n), dtype), at)), x, weight)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bits_do_not_depend_on_threads_or_the_split(rng, dtype):
    for m in (1, 3, 100):
        x, weight = normal(rng, (m, 1100), dtype), normal(rng, (1300, 1100), dtype)
        for form in ways(weight).values():
            with zj.options(threads=1):
                expected = zj.linear(x, form, dtype="f32")
            for options in (
                {"threads": 2},
                {"threads": 7},
                {"threads": 3, "split_threshold": 0},
                {"threads": 3, "split_threshold": 10**6},
            ):
                with zj.options(**options):
                    assert_same_bits(zj.linear(x, form, dtype="f32"), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_batch_invariance(isa, rng, dtype):
    x, weight = normal(rng, (70, 1300), dtype), normal(rng, (70, 1300), dtype)
    with zj.options(batch_invariant=True):
        for form in ways(weight).values():
            whole = zj.linear(x, form, dtype="f32")
            for m in (1, 2, 3, 7, 17):
                assert_same_bits(zj.linear(x[5 : 5 + m], form, dtype="f32"), whole[5 : 5 + m])


def test_long_sums_stay_accurate():
    x = np.full((20, 1 << 18), 0.1, np.float32)
    for m in (1, 20):
        for form in ways(x[:3]).values():
            np.testing.assert_allclose(zj.linear(x[:m], form), f64(x[0]) @ f64(x[0]), rtol=3e-4)


@pytest.mark.parametrize("dtype", ["int32", "uint64", "bool", "complex64"])
def test_other_types_get_the_result_of_numpy(dtype):
    a = np.arange(6).reshape(2, 3).astype(dtype)
    result = zj.matmul(a, a.T)
    assert result.dtype == dtype and (result == a @ a.T).all()
    out = np.zeros((2, 2), dtype)
    assert zj.matmul(a, a.T, bias=a[:, 0], out=out) is out and (out == a @ a.T + a[:, 0]).all()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (
            {"weight": np.ones((3, 4), "f4")},
            ValueError,
            r"x has shape \(2, 3\).*weight must be \[..., N, 3\].*transposed",
        ),
        ({"weight": np.ones((2, 4, 3)), "x": np.ones((3, 2, 3))}, ValueError, "do not broadcast"),
        ({"weight": None}, TypeError, "weight must be an array"),
        ({"weight": 2.0}, ValueError, "weight is a scalar"),
        ({"weight": np.ones((4, 3), complex)}, TypeError, "weight has dtype complex128"),
        ({"weight": lambda: zj.prepack(np.ones((3, 4)), "matmul")}, ValueError, "packed with op='matmul'"),
        ({"x": lambda: zj.prepack(np.ones((2, 3)))}, TypeError, "PackedWeight"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"precision": "tf32"}, ValueError, "precision must be"),
        ({"quantize_input": True}, TypeError, "needs a quantized weight"),
        ({"const_weights": "yes"}, TypeError, "const_weights"),
        ({"post_ops": zj.post.quantize(1.0)}, ValueError, "out cannot be given"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, error, words):
    out = np.zeros((2, 4), np.float32)
    arguments = {name: value() if callable(value) else value for name, value in arguments.items()}
    with pytest.raises(error, match=words):
        zj.linear(**{"x": np.ones((2, 3), "f4"), "weight": np.ones((4, 3), "f4"), "out": out} | arguments)
    assert not out.any()


@pytest.mark.parametrize("n", [160, 200])  # slim panels on AVX-512, and whole ones
def test_a_short_last_strip_over_several_blocks_of_k(vector_width, rng, n):
    weight = normal(rng, (n, 1600))
    packed = zj.prepack(weight)
    with zj.options(threads=1):
        for m in 7, 8, 9, 10, 145:  # the last has enough strips to prefetch rows
            x = guarded(normal(rng, (m, 1600)))
            assert_product(zj.linear(x, packed), x, weight)


def test_slim_panels_save_padding(rng):
    with zj.options(isa=tier("avx512")):
        for n, width in (24, 32), (64, 64), (96, 32), (200, 64):
            packed = zj.prepack(normal(rng, (n, 64)))
            assert packed.nbytes == 4 * 64 * -(-n // width) * width
