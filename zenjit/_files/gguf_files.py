"""Whole GGUF files, mapped into memory."""

from __future__ import annotations

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._tensors import narrow
from .._tensors.quantized import QuantizedArray
from ..kernels.formats import KINDS
from .container import TYPES

_MAGIC = b"GGUF"
_PLAIN = ("F16", "F32", "F64", "BF16", "I8", "I16", "I32", "I64")  # safetensors has the same names
_NAMED = 3  # tensors in a warning


def is_gguf(path: str) -> bool:
    """By its first bytes, or if those are amiss by its name."""
    with open(path, "rb") as file:
        start = file.read(9)
    return start.startswith(_MAGIC) or (path.lower().endswith(".gguf") and not start.endswith(b"{"))


class _Tensors(dict[str, Any]):
    """Those that were read. Asking for one that was not says why."""

    unread: dict[str, str]

    def __missing__(self, name: str) -> Any:
        if name in self.unread:
            raise KeyError(f"tensor {name!r} has the GGUF kind {self.unread[name]}, which zenjit does not read")
        raise KeyError(name)


@contextmanager
def _reading(path: str) -> Iterator[Any]:
    """The file's reader. Whatever the package makes of a damaged header becomes a ValueError."""
    with open(path, "rb") as file:
        start = file.read(64)
    if not start.startswith(_MAGIC):
        hint = "; it looks like a Git LFS pointer" if start.startswith(b"version ") else ""
        raise ValueError("it is truncated" if _MAGIC.startswith(start) else f"it is not a GGUF file{hint}")
    try:
        from .gguf_reader import Reader
    except ImportError as error:
        raise ImportError(f"cannot load {path}: GGUF files need `pip install 'zenjit[gguf]'` ({error})") from None
    try:
        yield Reader(path)
    except (ValueError, KeyError, OverflowError, RecursionError) as error:
        ours = type(error) is ValueError and str(error).startswith(("it ", "its "))
        raise ValueError(str(error) if ours else f"it is damaged, or of another version: {error!s:.200}") from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"cannot load {path}: too little memory is left to map it") from None
        raise


def metadata(path: str) -> dict[str, Any]:
    with _reading(path) as reader:
        return dict(reader.metadata())


def _quantized(name: str, kind: str, shape: tuple[int, ...], data: np.ndarray) -> QuantizedArray:
    try:
        narrow.check_scales(kind, data, f"tensor {name!r}")
    except ValueError as error:
        raise ValueError(f"it is damaged: {error}") from None
    return QuantizedArray._wrap(*narrow.gguf_parts(kind, shape, data))


def tensors(path: str) -> dict[str, Any]:
    found, unread = {}, {}
    with _reading(path) as reader:
        for name, kind, shape, data in reader.described:
            if name in found or name in unread:
                raise ValueError(f"its header is damaged: tensor {name!r} appears twice")
            if kind in KINDS:
                found[name] = _quantized(name, kind, shape, data)
            elif kind in _PLAIN:
                found[name] = data.view(TYPES[kind]).reshape(shape)
            else:
                unread[name] = kind
    if not unread:
        return found
    names = ", ".join(map(repr, list(unread)[:_NAMED])) + (f" and {len(unread) - _NAMED} more" * (len(unread) > _NAMED))
    kinds = ", ".join(sorted(set(unread.values())))
    warnings.warn(f"{path}: zenjit does not read the GGUF kind {kinds}, so it left out {names}", stacklevel=5)
    partial = _Tensors(found)
    partial.unread = unread
    return partial
