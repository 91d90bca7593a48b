"""ONNX models on zenjit's kernels, behind the interface of ONNX Runtime."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "onnx":
        raise
    raise ModuleNotFoundError("zenjit.onnx needs the onnx package: pip install 'zenjit[onnx]'", name="onnx") from None

from ._backend import Backend
from ._session import InferenceSession
from ._support import UnsupportedModelError

__all__ = ["Backend", "InferenceSession", "UnsupportedModelError"]
__dir__ = __all__.copy  # leaves out what is only imported
