"""A write lands in the caller's memory, its owner learns of it, and it costs no more memory than it fills."""

import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal

X = normal(np.random.default_rng(0), (8, 8))
WRITES = {
    "out": lambda t: zj.softmax(X, out=t),
    "in place": lambda t: zj.softmax(t, out=t),
    "a view": lambda t: zj.softmax(X, out=t.T),
    "linear": lambda t: zj.linear(X, X, out=t),
    "wide integers": lambda t: zj.matmul(X.astype(np.int64), X.astype(np.int64), out=t),
    "a list": lambda t: zj.group_matmul([X], [X], out=[t]),
    "residual": lambda t: zj.fused_add_rms_norm(X, t),
    "a strided residual": lambda t: zj.fused_add_rms_norm(X, t.T),
}


@pytest.mark.parametrize("name", WRITES)
def test_autograd_learns_of_a_write(name):
    torch = pytest.importorskip("torch")
    saved = torch.ones(8, 8)
    loss = (torch.ones(8, 8, requires_grad=True) * saved).sum()
    WRITES[name](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        uncounted = torch.ones(8, 8)
    WRITES[name](uncounted)
    assert torch.equal(uncounted, saved)


def test_a_read_or_a_refused_call_leaves_the_gradient():
    torch = pytest.importorskip("torch")
    leaf, saved = torch.ones(8, 8, requires_grad=True), torch.full((8, 8), 2.0)
    loss = (leaf * saved).sum()
    zj.softmax(saved)
    with pytest.raises(ValueError, match="out has shape"):
        zj.softmax(X[:2], out=saved)
    loss.backward()
    assert (leaf.grad == 2).all()


class Exporting:
    def __init__(self, export):
        self.export = export

    def __dlpack__(self, **keywords):
        return self.export().__dlpack__(**keywords)

    def __dlpack_device__(self):
        return 1, 0


class Elsewhere:
    def __dlpack__(self, **keywords):
        raise BufferError("not on the CPU")

    def __array__(self, dtype=None, copy=None):
        return X.copy()


@pytest.mark.parametrize("kind", ["dlpack", "array", "negated"])
def test_a_destination_that_is_converted_by_a_copy_is_refused(kind):
    if kind == "negated":
        torch = pytest.importorskip("torch")
        copying = torch.ones(8, 8, dtype=torch.complex64).conj().imag
    else:
        copying = Exporting(X.copy) if kind == "dlpack" else Elsewhere()
    for write in (WRITES["out"], WRITES["residual"], WRITES["a list"]):
        with pytest.raises(TypeError, match="only a copy"):
            write(copying)
    assert zj.softmax(copying).shape == (8, 8)


@pytest.mark.parametrize(("read", "written"), [(np.s_[:, :, 5], np.s_[:, :, 5]), (np.s_[1:, :, 5], np.s_[:-1, :, 5])])
@pytest.mark.parametrize("name", ["rope", "rms_norm", "linear"])
def test_an_overlapping_out_allocates_no_more_than_its_elements(rng, name, read, written):
    cache, angles, weight = np.zeros((4, 8, 2048, 64), np.float32), normal(rng, (2, 32)), normal(rng, (64, 64))
    arguments = {"rope": angles, "rms_norm": (), "linear": (weight,)}[name]
    operator = getattr(zj, name)
    operator(cache[read], *arguments, out=cache[written])  # compiles
    cache[:, :, 5] = normal(rng, (4, 8, 64))
    expected = operator(cache[read].copy(), *arguments)
    tracemalloc.start()
    try:
        operator(cache[read], *arguments, out=cache[written])
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes / 50
    finally:
        tracemalloc.stop()
    assert_same_bits(cache[written], expected)
