"""Tensors from other libraries, and `zenjit.testing`."""

import ctypes

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal


class Foreign:
    """A tensor that offers DLPack alone. It may relabel uint16 as bfloat16, as a library that has the type would."""

    def __init__(self, array, bfloat16=False):
        self.array, self.bfloat16 = array, bfloat16

    def __dlpack__(self, **keywords):
        capsule = self.array.__dlpack__(max_version=(1, 0))
        if self.bfloat16:
            get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            )
            ctypes.c_uint8.from_address(get(capsule, b"dltensor_versioned") + 52).value = 4
        return capsule

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy 2.0 lacks DLPack 1.0")
def test_dlpack_tensors_are_read_and_written_in_place(rng):
    x, narrow = normal(rng, (3, 8)), normal(rng, (3, 8), "bfloat16")
    assert np.shares_memory(zj.asarray(Foreign(x)), x)
    assert_same_bits(zj.rms_norm(Foreign(narrow.view(np.uint16), bfloat16=True)), zj.rms_norm(narrow))
    out = Foreign(np.zeros_like(x))
    assert zj.apply(Foreign(x), "relu", out=out) is out
    assert_same_bits(out.array, np.maximum(x, 0))


def test_subclasses_and_memory_maps_give_plain_arrays(tmp_path, rng):
    np.save(tmp_path / "x.npy", x := normal(rng, (3, 8)))
    result = zj.apply(np.load(tmp_path / "x.npy", mmap_mode="r"), "relu")
    assert type(result) is np.ndarray
    assert_same_bits(result, np.maximum(x, 0))


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(8, 4, dtype=torch.bfloat16), torch.ones(3, 8, dtype=torch.bfloat16)
    result = zj.linear(x, layer.weight, layer.bias, dtype=torch.bfloat16)
    back = zj.to_torch(result)
    assert back.data_ptr() == result.ctypes.data and zj.asarray(x).ctypes.data == x.data_ptr()
    torch.testing.assert_close(back, layer(x), atol=0.02, rtol=0)
    with pytest.raises(TypeError, match="x must be a dense CPU tensor"):
        zj.rms_norm(torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match="torch cannot view"):
        zj.to_torch(result[::-1])


def test_tolerance_is_zendnns():
    assert zj.testing.tolerance("bf16", 4096) == pytest.approx((3.997696, 1e-2))
    assert zj.testing.tolerance(np.float32, 16) == pytest.approx((351 * 1.19e-7, 1e-5))
    assert zj.testing.tolerance("float32", 16, relax=True)[0] == pytest.approx(351 * 1.19e-7 + 9e-4)


@pytest.mark.parametrize("actual", [[1.0, np.nan], [1.0, np.inf], [1.0, 2.001], [[1.0, 2.0]]])
def test_assert_close_fails(actual):
    zj.testing.assert_close(np.float32([1, 2.00001]), [1, 2])
    with pytest.raises(AssertionError):
        zj.testing.assert_close(np.float32(actual), [1, 2])


@pytest.mark.benchmark(max_time=0.01)
def test_benchmark_records_the_setting_and_the_rates(benchmark):
    x = np.ones((8, 8), np.float32)
    assert (zj.testing.benchmark(benchmark, zj.matmul, x, x) == 8).all()
    info = benchmark.extra_info
    assert (info["isa"], info["threads"]) == (zj.get_options()["isa"], zj.get_options()["threads"])
    if not benchmark.disabled:
        assert info["gflops"] / info["gb_per_s"] == pytest.approx(2 * 8**3 / (3 * x.nbytes))
