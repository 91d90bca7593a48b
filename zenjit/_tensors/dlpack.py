"""DLPack tensors of types that `np.from_dlpack` refuses: they cross as unsigned integers of the same width."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

_UNSIGNED = 1
# By DLPack's (code, bits).
_NARROW_FLOATS = {(4, 16): "bfloat16", (10, 8): "float8_e4m3fn", (12, 8): "float8_e5m2", (14, 8): "float8_e8m0fnu"}
# Where the type's code lies: after data, device and ndim, which in the versioned structure follow a header.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    def __init__(self, tensor: Any) -> None:
        self.tensor, self.dtype = tensor, ""

    def __dlpack__(self, **keywords: Any) -> Any:
        capsule = self.tensor.__dlpack__(**keywords)
        name = _capsule_name(capsule)
        if name in _TYPE_OFFSETS:
            kind = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _TYPE_OFFSETS[name])
            self.dtype = _NARROW_FLOATS.get((kind[0], kind[1]), "")
            if self.dtype:
                kind[0] = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


def from_dlpack(tensor: Any) -> np.ndarray:
    source = _Relabelled(tensor)
    array = np.from_dlpack(source)
    return array.view(source.dtype) if source.dtype else array
