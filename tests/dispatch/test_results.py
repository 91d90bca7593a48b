import sys

import numpy as np
import pytest

from zenjit.dispatch.runtime import results

SHAPE, DTYPE = (4099, 2048), np.dtype("float32")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere results come from NumPy")
def test_pages_are_reused_only_when_the_last_view_has_died():
    first = results.empty(SHAPE, DTYPE)
    assert type(first) is np.ndarray and first.shape == SHAPE and first.flags.c_contiguous and first.flags.writeable
    first[-1] = 7
    address, view = first.ctypes.data, memoryview(first[-1])
    del first
    second = results.empty(SHAPE, DTYPE)
    second[-1] = 8
    assert second.ctypes.data != address and view[0] == 7
    del view
    later = [results.empty(SHAPE, DTYPE) for _ in range(5)]
    assert [array.ctypes.data for array in later].count(address) == 1


def test_a_result_beyond_all_memory_raises_numpys_error():
    with pytest.raises(MemoryError):
        results.empty((1 << 58,), DTYPE)
