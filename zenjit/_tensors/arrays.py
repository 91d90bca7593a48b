"""Turning what callers pass into plain NumPy arrays and dtypes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from functools import cache, lru_cache
from typing import Any, NoReturn, cast

import ml_dtypes
import numpy as np

from ..dispatch.program.operands import is_addressable, name_of
from .dlpack import from_dlpack

bfloat16 = ml_dtypes.bfloat16

_SHORT_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
# Types that torch cannot hand to NumPy, with an integer type of their width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "float8_e8m0fnu": "uint8"}


class Abstract:
    """An array that has a type and a shape but no values yet, as in `jit`. Operators record their call on it."""

    __slots__ = ()

    def _record(self, operator: Any, static: tuple[Any, ...], out: Any, arrays: Any) -> Any:
        raise NotImplementedError

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        raise NotImplementedError

    def _is_destination(self) -> bool:
        """Whether it may be written."""
        raise NotImplementedError

    def _overlaps(self, other: Any) -> bool:
        raise NotImplementedError

    def _derived(self, value: Any, key: Hashable, make: Callable[[np.ndarray], Any]) -> Any:
        """`make(value)`, once for all traces, if the value is a constant beside this array; else None."""
        raise NotImplementedError


class Coded:
    """An array whose values must be computed. They may be `Abstract`, which `np.asarray` would refuse."""

    __slots__ = ()

    def _decoded(self) -> np.ndarray:
        raise NotImplementedError


def abstract_among(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, Abstract)]


def freeze(*arrays: Any) -> None:
    """Make arrays read-only, with all that they are views of. `jit` then neither copies nor hashes them."""
    for array in arrays:
        if isinstance(array, np.ndarray):
            array.setflags(write=False)
            freeze(array.base)


def dtype_name(dtype: Any, name: str = "dtype") -> str:
    """NumPy's name for a dtype, a scalar type, a torch dtype, or a name."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(_SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype).name
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be a NumPy dtype or a name such as 'float32', got {dtype!r}") from None


def is_tensor(value: Any) -> bool:
    return _is_tensor_type(value.__class__)


@lru_cache(maxsize=256)
def _is_tensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def _carried(dtype: Any) -> tuple[Any, np.dtype] | None:
    """For a torch dtype that cannot cross as it is: the one that carries it, and NumPy's."""
    name = str(dtype).removeprefix("torch.")
    return (getattr(sys.modules["torch"], _CARRIERS[name]), np.dtype(name)) if name in _CARRIERS else None


def _from_torch(tensor: Any, name: str) -> np.ndarray:
    try:  # first, since asking a tensor what it is takes longer than a small call
        if carried := _carried(tensor.dtype):
            return tensor.view(carried[0]).numpy().view(carried[1])
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    except (TypeError, RuntimeError) as error:
        reason = error
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} must be a dense CPU tensor, got {tensor.layout} {tensor.dtype} on {tensor.device}")
    dtype_name(tensor.dtype, f"the dtype of {name}")
    if not tensor.is_conj() and not tensor.is_neg():
        raise TypeError(f"{name} is a tensor that NumPy cannot view: {reason}")
    return _from_torch(tensor.resolve_conj().resolve_neg(), name)


def view_of(value: Any, name: str) -> np.ndarray:
    """A plain ndarray, over the same memory wherever the value has any."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _from_torch(value, name)
    if isinstance(value, Abstract):
        return cast(np.ndarray, value)
    if isinstance(value, Coded):
        return value._decoded()
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(...)")
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            if not hasattr(value, "__array__"):
                raise TypeError(f"{name} must be a CPU tensor of a type that NumPy has: {error}") from None
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None


def as_array(value: Any, name: str) -> np.ndarray:
    """An input as kernels can read it: a view where possible, else a copy."""
    if _is_tensor_type(value.__class__):  # it holds numbers, at strides of whole elements
        return _from_torch(value, name)
    array = view_of(value, name)
    if array.dtype.kind in "OSUTMm" or array.dtype.names or name_of(array.dtype).startswith("void"):
        what = f"dtype {array.dtype}" if array.ndim or isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must be an array of numbers, got {what}")
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="), order="C")


def as_integers(value: Any, name: str, strict: bool = False) -> np.ndarray:
    """Ids, offsets or sizes. An empty list passes, and unless `strict` so does an empty array of any type."""
    array = value if type(value) is np.ndarray else as_array(value, name)
    if array.dtype.kind in "iu":
        return array
    if array.size or (strict and hasattr(value, "dtype")):
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold integers")
    return array.astype(np.int64)  # NumPy takes an empty list for floats


def as_destination(value: Any, name: str) -> np.ndarray:
    """An array to write to, which has to be the caller's own memory."""
    if isinstance(value, Abstract):
        return view_of(value, name)
    if not isinstance(value, np.ndarray) and not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} must be a writable array or tensor, got {type(value).__name__}")
    array = view_of(value, name)
    if isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_neg() and not value.is_conj()):
        return array
    if array.size and view_of(value, name).ctypes.data != array.ctypes.data:  # two copies cannot lie at one address
        raise TypeError(f"{name} is a {type(value).__name__} that gives only a copy of its memory; it must give a view")
    return array


def is_writable(array: np.ndarray) -> bool:
    """A traced array answers for itself when it is written."""
    return isinstance(array, Abstract) or array.flags.writeable


def note_write(value: Any) -> None:
    """Tell a destination's owner that it has changed. Autograd then refuses to use a tensor that it had saved."""
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def asarray(tensor: Any) -> np.ndarray:
    """A NumPy view of a torch or other DLPack `tensor` on the CPU, bfloat16 and float8 included. Nothing is copied."""
    return view_of(tensor, "tensor")


def to_torch(array: Any) -> Any:
    """A torch tensor over the memory of `array`, bfloat16 and float8 included. Nothing is copied."""
    import torch

    array = view_of(array, "array")
    if not is_addressable(array) or any(stride < 0 for stride in array.strides):
        raise ValueError(
            f"array has strides {array.strides} and dtype {array.dtype.str}, which torch cannot view; pass a copy"
        )
    if array.dtype.name in _CARRIERS:
        return torch.from_numpy(array.view(_CARRIERS[array.dtype.name])).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
