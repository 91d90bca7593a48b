"""How a notebook shows zenjit's objects. Every piece of text goes through `escape`, and colours suit any theme."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np

from ..._tensors.arguments import arguments
from ..._tensors.packed import PackedWeight
from ..._tensors.quantized import QuantizedArray

_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px"'
_CORNER = 4, 8  # the rows and columns of codes that are shown


def card(title: str, fields: Mapping[str, Any], folded: Mapping[str, str] | None = None, opened: str = "") -> str:
    """A table of fields, then listings that unfold on a click; the one named `opened` starts unfolded."""
    rows = "".join(f"<tr><th {_CELL}>{escape(k)}</th><td {_CELL}>{escape(str(v))}</td></tr>" for k, v in fields.items())
    listings = "".join(
        f'<details{" open" * (name == opened)}><summary style="cursor:pointer">{escape(name)}</summary>'
        f'<pre style="max-height:24em;overflow:auto;font-size:85%">{escape(text)}</pre></details>'
        for name, text in (folded or {}).items()
        if text
    )
    # The classes keep MathJax from reading a `$` in assembly as the start of a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><strong>{escape(title)}</strong>'
        f'<table style="margin:4px 0">{rows}</table>{listings}</div>'
    )


def amount(nbytes: int) -> str:
    unit = min((max(nbytes, 1).bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**unit:.1f} {' KMG'[unit]}iB" if unit else f"{nbytes} bytes"


def _memory(nbytes: int, size: int) -> str:
    return f"{amount(nbytes)}, {8 * nbytes / size:.2f} bits per element" if size else amount(nbytes)


def _parameter(array: np.ndarray) -> str:
    if array.size == 1:
        return f"{float(array.item(0)):.6g} ({array.dtype})"
    with np.errstate(invalid="ignore"):
        span = f", from {float(array.min()):.4g} to {float(array.max()):.4g}" if array.size else ""
    return f"{array.dtype}{list(array.shape)}{span}"


def _first_codes(q: QuantizedArray) -> str:
    """A corner of the first matrix, for which nothing else is unpacked."""
    if not q.size:
        return ""
    counts = ((1,) * q.ndim + _CORNER)[2:][-q.ndim :] if q.ndim else ()
    shape = tuple(map(min, q.shape, counts))
    layout, (stored, *parameters) = arguments(q)
    corner = stored[(*map(slice, shape), ...)].copy()
    codes = q._wrap(layout._replace(shape=shape), (corner, *parameters)).codes
    rows = codes.astype(np.float32).reshape(-1, shape[-1] if shape else 1)
    return "\n".join(" ".join(f"{code:7.5g}" for code in row) for row in rows)


def _quantized_array(q: QuantizedArray) -> str:
    parameters = {name: getattr(q, name) for name in ("scale", "zero_point", "offset", "group_index")}
    fields = {
        "shape": q.shape,
        "dtype": q.dtype,
        "block_size": "the whole array" if q.scale.size == 1 else q.block_size,
        **{name: _parameter(array) for name, array in parameters.items() if array is not None},
        "memory": _memory(q.nbytes, q.size),
    }
    return card("QuantizedArray", fields, {"first codes": _first_codes(q)})


def _packed_weight(weight: PackedWeight) -> str:
    fields = {
        "packed for": weight._op + (f", {weight._groups} groups" if weight._groups > 1 else ""),
        "shape": weight.shape,
        "dtype": f"{weight.dtype}, quantized" if weight._quantization else weight.dtype,
        "layouts held": len(weight._forms),
        "memory": _memory(weight.nbytes, int(np.prod(weight.shape))),
    }
    return card("PackedWeight", fields)


def tensor(value: QuantizedArray | PackedWeight) -> str:
    return _quantized_array(value) if isinstance(value, QuantizedArray) else _packed_weight(value)
