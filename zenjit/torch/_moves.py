"""Views, copies, gathers and scatters. The graph is functional, so a result may lie in memory in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._graph.formulas import assign, copied
from .._graph.traced import Traced, lifted
from .._ops.embedding import embedding
from ._table import Array, Lowering, Site, Unsupported, lowers


def _along(dim: int, x: Array, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index, ...)


def _repeated(site: Site, number: Any) -> Array:
    if isinstance(number, Traced):
        return np.broadcast_to(number, site.shape)
    value = torch.full((), number, dtype=getattr(torch, site.dtype), device="cpu").item()  # by PyTorch's rules
    return np.broadcast_to(lifted(site.graph, np.array(value, site.dtype)), site.shape)


def _padded(mode: Any) -> Lowering:
    def pad(site: Site, x: Array, sides: Sequence[int], *value: Any) -> Array:
        pairs = [(0, 0)] * (x.ndim - len(sides) // 2) + list(zip(sides[-2::-2], sides[::-2], strict=True))
        widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
        fill: Any = {"constant_values": value[0]} if value and value[0] else {}
        y = np.pad(x, widths, mode, **fill) if any(map(any, widths)) else x
        return y[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(y.shape, pairs, strict=True))]

    return pad


_SAME = ("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", "prims.convert_element_type")
lowers(*_SAME)(lambda site, x, *how, **more: x)
lowers("_unsafe_view", "squeeze", "unsqueeze")(lambda site, x, *how: np.reshape(x, site.shape))
lowers("view")(lambda site, x, how: x.view(site.dtype) if isinstance(how, torch.dtype) else np.reshape(x, site.shape))
lowers("expand")(lambda site, x, *how, **more: Traced(site.graph, x._view.broadcast_to(site.shape, "")))
lowers("permute")(lambda site, x, dims: x.transpose(dims))
lowers("t")(lambda site, x: x.T)
lowers("transpose")(lambda site, x, a, b: x.swapaxes(a, b) if x.ndim else x)
lowers("select")(lambda site, x, dim, index: x[_along(dim, x, index)])
lowers("slice")(lambda site, x, dim=0, start=None, end=None, step=1: x[_along(dim, x, slice(start, end, step))])
lowers("split")(lambda site, x, size, dim=0: np.split(x, range(size, x.shape[dim], size), dim))
lowers("split_with_sizes")(lambda site, x, sizes, dim=0: np.split(x, np.cumsum(sizes)[:-1], dim))
lowers("unbind")(lambda site, x, dim=0: [x[_along(dim, x, n)] for n in range(x.shape[dim])])
lowers("diagonal")(lambda site, x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2))
lowers("flip")(lambda site, x, dims: np.flip(x, dims) if x.ndim else x)
lowers("roll")(lambda site, x, shifts, dims=(): np.roll(x, shifts, dims or None))
lowers("repeat")(lambda site, x, counts: np.tile(x, counts))
lowers("copy")(lambda site, x, source, non_blocking=False: np.broadcast_to(source, site.shape))
lowers("full", "full_like", "fill", folded=False)(lambda site, like, number, **how: _repeated(site, number))
lowers("empty", "empty_strided", "empty_permuted", "empty_like", folded=False)(
    lambda site, *_, **__: _repeated(site, 0)
)
lowers("constant_pad_nd")(_padded("constant"))
lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(_padded("reflect"))
lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")(_padded("edge"))


@lowers("unfold")
def unfold(site: Site, x: Array, dim: int, size: int, step: int) -> Array:
    return np.lib.stride_tricks.sliding_window_view(x, size, dim)[_along(dim, x, slice(None, None, step))]


def strided(memory: Traced, shape: Sequence[int], strides: Sequence[int], offset: int) -> Traced:
    """`as_strided`, of a contiguous array."""
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= memory.size:
        raise Unsupported("it reaches beyond its argument")
    view = memory._view.strided(tuple(shape), tuple(stride * memory.itemsize for stride in strides))
    return Traced(memory._graph, replace(view, offset=view.offset + offset * memory.itemsize))


@lowers("cat")
def cat(site: Site, parts: Sequence[Array], dim: int = 0) -> Array:
    parts = [site.typed(part) for part in parts if part.size] or [_repeated(site, 0)]
    return np.concatenate(parts, dim) if len(parts) > 1 else parts[0]


@lowers("embedding")
def look_up(site: Site, table: Array, ids: Array, *for_gradients: Any, **more: Any) -> Array:
    return embedding(table, ids) if "float" in site.dtype else np.take(table, ids, 0)


def _index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(part is not None and part.dtype.name in ("bool", "uint8") for part in indices):
        raise Unsupported("a mask picks a number of elements that depends on data")
    return tuple(slice(None) if part is None else part for part in indices)


def _beside(x: Array, ids: Array, dim: int) -> Array:
    """The part that `gather` and `scatter` reach: along the other axes, as much as there is of `ids`."""
    return x[(*(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(ids.shape)), ...)]


lowers("index", "_unsafe_index")(lambda site, x, indices: x[_index(indices)])
lowers("index_select")(lambda site, x, dim, ids: np.take(x, ids.reshape(-1), dim))
lowers("gather")(lambda site, x, dim, ids, sparse_grad=False: np.take_along_axis(_beside(x, ids, dim), ids, dim))


def _writable(site: Site, x: Array) -> Array:
    return x if site.in_place else copied(x, x._view.order if x._view.is_dense else None)


@lowers("index_put", "_unsafe_index_put")
def index_put(site: Site, x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    mask = indices[0] if len(indices) == 1 and indices[0].dtype == bool else None
    if mask is not None and values.size == 1 and not accumulate:
        return np.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), site.typed(values).reshape(()), x)
    index, y = _index(indices), _writable(site, x)
    if accumulate:
        np.add.at(y, index, values)
    else:
        y[index] = values
    return y


def _scattering(accumulate: bool) -> Lowering:
    def scatter(site: Site, x: Array, dim: int, ids: Array, values: Any) -> Array:
        values = values[tuple(map(slice, ids.shape))] if isinstance(values, Traced) else site.typed(values)
        index: list[Any] = [lifted(site.graph, steps) for steps in np.indices(ids.shape, sparse=True)]
        index[dim] = ids
        return index_put(site, x, index, values, accumulate)

    return scatter


lowers("scatter")(_scattering(False))
lowers("scatter_add")(_scattering(True))


@lowers("slice_scatter")
def slice_scatter(
    site: Site, x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    if part.shape == x.shape:
        return part
    y = _writable(site, x)
    y[_along(dim, x, slice(start, end, step))] = part
    return y


@lowers("select_scatter")
def select_scatter(site: Site, x: Array, part: Array, dim: int, index: int) -> Array:
    index %= x.shape[dim]
    return slice_scatter(site, x, np.expand_dims(part, dim), dim, index, index + 1)


@lowers("copy_", folded=False)
def write_back(site: Site, x: Array, value: Array, non_blocking: bool = False) -> Array:
    """The graph ends with these, for the inputs that it changes."""
    assign(x, value)
    return x
