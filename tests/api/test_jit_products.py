"""`dot`, `inner`, `vecdot`, `tensordot` and `einsum`: zenjit's, and NumPy's inside `jit` and on weights."""

import os
import tracemalloc

import numpy as np
import pytest

import zenjit as zj

SIZES = dict(zip("abcdijkozB", (3, 4, 5, 6, 7, 19, 9, 1, 0, 2), strict=True))
EINSUMS = [
    *("ij,jk", "ij,kj->ki", "ji,jk->ik", "bij,bjk->bik", "bij,bkj->kbi", "aibj,akbj->abik", "abc,cbd->da"),
    *("ij,j", "i,ij", "i,i", "ij,ij->i", "i,j", "ij,ij->ij", ",i", "iz,zk", "zj,jk", "io,ok", "abi,icd->acbd"),
    *(
        "ii",
        "ii->i",
        "iij,jk->ki",
        "ij->",
        "ij->j",
        "jB",
        "abj,jc->c",
        "ij,jk,kc->ic",
        "bi,ijc,bj->bc",
        "a,b,c,ab,bc,ca",
    ),
]


def whole(*shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums of products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def operands_of(text, dtype="float32"):
    terms = text.partition("->")[0].split(",")
    return [whole(*(SIZES[label] for label in term), dtype=dtype, seed=n) for n, term in enumerate(terms)]


def equal(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("text", EINSUMS)
def test_einsum(text):
    operands = operands_of(text)
    equal(zj.einsum(text, *operands), np.einsum(text, *operands))


CALLS = [
    lambda m, a, b: m.dot(a, b),
    lambda m, a, b: m.dot(a[0], b[0]),
    lambda m, a, b: m.dot(a[0, 0], b[0, :, 0]),
    lambda m, a, b: m.dot(a[0, 0, 0], b),
    lambda m, a, b: m.inner(a, b.mT),
    lambda m, a, b: m.inner(a, b[0].T),
    lambda m, a, b: m.vecdot(a, b[0, :, 0]),
    lambda m, a, b: m.vecdot(a.mT[:, :, :1], b, axis=1),
    lambda m, a, b: m.tensordot(a, b, ([0, 2], [0, 1])),
    lambda m, a, b: m.tensordot(a, b[0], 1),
    lambda m, a, b: m.tensordot(a[0, 0], b[0], 0),
    lambda m, a, b: m.einsum("...ij,...jk", a[:, None], b),
    lambda m, a, b: m.einsum("i...j,ij->...", a, b[:1, :, 0]),
    lambda m, a, b: m.einsum("bij,bjk->ik", a[..., :1], b),
    lambda m, a, b: m.einsum(a, [..., 30, 1], b, [..., 1, 2]),
    lambda m, a, b: m.einsum(a, [0, 1, 2], b, [0, 2, 3], [3, 1]),
]


def test_numpys_shapes():
    a, b = whole(3, 4, 5), whole(3, 5, 6)
    inside = zj.jit(lambda a, b: [call(np, a, b) for call in CALLS])(a, b)
    for call, traced in zip(CALLS, inside, strict=True):
        want = call(np, a, b)
        assert type(traced) is type(want)
        equal(traced, want)
        equal(call(zj, a, b), want)


PAIRS = [("int8", "int8"), ("bool", "bool"), ("int64", "int32"), ("float32", "int64"), (zj.bfloat16, zj.bfloat16)]
if os.environ.get("ZENJIT_TEST_THOROUGH"):
    PAIRS += [("uint8", "int8"), ("uint16", "uint16"), ("float16", "float16"), ("float16", "int8"), ("bool", "int8")]
    PAIRS += [("uint64", "int64"), ("float32", "float64"), ("bool", "float32"), (zj.bfloat16, "float32")]


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_numpy_keeps_its_types_inside_jit_and_zenjit_has_matmuls(left, right):
    def products(a, b):
        return a @ b, a.dot(b), np.vecdot(a, a), np.linalg.multi_dot([a, b, b.T])

    scale = 41 if "int8" in (left, right) and "float16" not in (left, right) else 1  # enough to wrap
    a, b = (whole(4, 6, dtype="int64") * scale).astype(left), abs(whole(6, 3, dtype="int64")).astype(right)
    for got, want in zip(zj.jit(products)(a, b), products(a, b), strict=True):
        equal(got, want)
    equal(zj.einsum("ij,jk->ki", a, b).T, zj.matmul(a, b))
    equal(zj.jit(zj.dot)(a, b), zj.matmul(a, b))


def test_a_constants_dot_method():
    weight, x = whole(4, 5), whole(5, 3)
    equal(zj.jit(lambda x: weight.dot(x))(x), weight @ x)


def test_complex_operands_get_numpys_result():
    a = whole(3, 4) + 1j * whole(3, 4, seed=1)
    equal(zj.vecdot(a, a), np.vecdot(a, a))


def test_keywords():
    a, b, bias = whole(3, 4, 5), whole(3, 5, 6), whole(4)
    want = np.einsum("bij,bjk->ki", a, b)
    equal(zj.einsum("bij,bjk->ki", a, b, bias=bias, post_ops="relu"), np.maximum(want + bias, 0))
    out = np.zeros((4, 6), "float32").T
    assert zj.einsum("bij,bjk->ki", a, b, out=out) is out
    equal(out, want)
    b += 1  # a plain array is read anew
    equal(zj.einsum("bij,bjk->ki", a, b, dtype="float64"), np.einsum("bij,bjk->ki", a, b, dtype="float64"))
    square = whole(5, 5)
    equal(zj.einsum("ij->ji", square, out=square), whole(5, 5).T)
    assert not np.shares_memory(zj.einsum("ij->ij", square), square)
    assert "matmul" in str(zj.explain(zj.einsum, "bij,bjk->ki", a, b))


def test_a_chain_goes_in_a_good_order():
    column, row = whole(100_000, 1), whole(1, 100_000)  # their outer product would take 40 GB
    wide = np.hstack([column, column])
    equal(zj.einsum("ij,jk,kl", wide, np.vstack([row, row]), wide), wide @ (np.vstack([row, row]) @ wide))


def test_einsum_of_one_operand_is_a_view_inside_jit():
    def clear_diagonal(x):
        np.einsum("ii->i", x)[...] = 0

    x = whole(4, 4)
    zj.jit(clear_diagonal)(x)
    equal(x, whole(4, 4) * (1 - np.eye(4, dtype="float32")))


@pytest.mark.parametrize(
    "text", ["ij,jk->il", "ij,jk->ii", "ij", "i,jk", "ij,kj", "ii,jk", "i1,jk", "...,jk->jk", "i..,jk"]
)
def test_bad_subscripts(text):
    with pytest.raises(ValueError, match=r"subscript|aligned"):
        zj.einsum(text, whole(2, 3), whole(3, 4))


def test_only_einsum_broadcasts_a_summed_axis():
    for product in (zj.dot, zj.inner, zj.vecdot):
        with pytest.raises(ValueError, match="not aligned"):
            product(whole(3, 1), whole(3, 3))


WEIGHT_CALLS = [
    lambda x, w, wt: x @ wt,
    lambda x, w, wt: np.matmul(x, wt),
    lambda x, w, wt: w @ x.T,
    lambda x, w, wt: np.dot(x, wt),
    lambda x, w, wt: np.dot(w, x[0]),
    lambda x, w, wt: np.inner(x, w),
    lambda x, w, wt: np.tensordot(w, x, (1, 1)),
    lambda x, w, wt: np.einsum("bk,nk->nb", x, w),
    lambda x, w, wt: np.einsum("kn,bk,bj->jn", wt, x, x[:, :2]),
]


@pytest.mark.parametrize("packed", [False, True])
def test_numpys_products_leave_a_weight_quantized(packed):
    x, q = whole(3, 512), zj.QuantizedArray(whole(1024, 512, dtype="int8"), np.float32(0.5))
    weights = (zj.prepack(q), zj.prepack(q.T, "matmul")) if packed else (q, q.T)
    values = np.asarray(q)
    inside = zj.jit(lambda x: [call(x, *weights) for call in WEIGHT_CALLS])(x)
    for call, traced in zip(WEIGHT_CALLS, inside, strict=True):
        equal(traced, call(x, values, values.T))
        equal(call(x, *weights), traced)
        tracemalloc.start()
        call(x, *weights)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < values.nbytes / 4


@pytest.mark.parametrize("text", ["bij,bkj->bik", "abj,cbj->ac", "ij,abj->iba", "ij,ij->ij", "j,ajc->", "i,ii"])
def test_a_quantized_operand_of_any_form(text):
    x, codes = operands_of(text)
    equal(np.einsum(text, x, zj.QuantizedArray(codes.astype("int8"), np.float32(2))), np.einsum(text, x, 2 * codes))


def test_a_packed_weight_serves_one_orientation():
    packed = zj.prepack(whole(5, 5))
    assert np.shape(packed) == (5, 5)
    for use in (lambda: whole(5, 5) @ packed, lambda: np.einsum("ij,ij", whole(5, 5), packed)):
        with pytest.raises(ValueError, match="packed with op='linear'"):
            use()
    with pytest.raises(TypeError, match="unpack"):
        np.add(1, packed)
