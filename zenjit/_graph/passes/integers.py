"""Keeping the work between `dequantize` and `quantize` in integers, where `zenjit.integer` has an operator for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import integer
from ..._tensors.arguments import arguments
from ..._tensors.quantized import QuantizedArray
from ..formulas import FORMULA
from ..nodes import Graph, Node, is_written, producer
from ..traced import Traced
from ..views import View, rebased
from .rewriting import rewrite

_CODES = ("int8", "uint8", "int16")
_PROBABILITIES = {(2.0**-8, 0, "uint8"), (2.0**-8, -128, "int8"), (2.0**-15, 0, "int16")}  # of `integer.softmax`
_MAX_SCALE = 2.0**60  # within this and its inverse, the float steps neither overflow nor lose digits


class Encoding(NamedTuple):
    scale: float
    zero_point: int
    dtype: str


def _encoding(node: Node, real: View) -> Encoding | None:
    """Of a static `quantize` or a `dequantize` on float32, with one constant, positive scale."""
    scale, zero, *rest = node.inputs[1:]
    if node["layout"].code not in _CODES or real.dtype != "float32" or not real.size or any(rest):
        return None
    if not all(view.buffer.constant and view.size == 1 for view in (scale, zero) if view):
        return None
    step, shift = (float(view.buffer.constant.read(view).item()) if view else 0.0 for view in (scale, zero))
    if not 1 / _MAX_SCALE < step < _MAX_SCALE or not shift.is_integer():
        return None
    return Encoding(step, int(shift), node["layout"].code)


class _Region:
    """What leads up to one `quantize`."""

    def __init__(self, graph: Graph, end: Node, result: Encoding) -> None:
        self.graph, self.end, self.result = graph, end, result

    def maker(self, view: View) -> Node | None:
        """The node that computes it, if its inputs last until the end."""
        node = producer(view)
        if (
            not node
            or len(node.results) > 1
            or node.results[0].dtype != view.dtype
            or node.position > self.end.position
        ):
            return None
        return None if any(is_written(read, node, self.end) for read in node.reads) else node

    def operands(self, view: View, op: str) -> list[View] | None:
        """Those of the elementwise `op` that computes it, along its own axes."""
        node = self.maker(view)
        if not node or node.operator is not FORMULA or str(node["formula"]) != op:
            return None
        views: list[Any] = [rebased(view, node.results[0], read) for read in node.reads]
        return views if all(read and read.dtype == view.dtype for read in views) else None

    def codes(self, view: View) -> tuple[View, Encoding] | None:
        """What it is dequantized from."""
        node = self.maker(view)
        encoding = _encoding(node, view) if node and node.operator.name == "dequantize" else None
        codes = rebased(view, node.results[0], node.reads[0]) if node and encoding else None
        return (codes, encoding) if codes and encoding else None

    def quantized(self, codes: View, encoding: Encoding) -> QuantizedArray:
        parameters = np.array(encoding.scale, np.float32), np.array(encoding.zero_point, np.int32)
        return QuantizedArray._trusted(Traced(self.graph, codes), *parameters)  # type: ignore[arg-type]

    def in_integers(self, x: View) -> Callable[[], Traced] | None:
        how = self.result._asdict()
        while self.result.zero_point == np.iinfo(self.result.dtype).min and (before := self.operands(x, "relu")):
            (x,) = before  # saturation does the same
        if source := self.codes(x):
            return (lambda: Traced(self.graph, source[0])) if source[1] == self.result else None
        if terms := self.operands(x, "add"):
            a, b = map(self.codes, terms)
            return a and b and (lambda: _codes(integer.add(self.quantized(*a), self.quantized(*b), **how)))
        node = self.maker(x)
        if not node or node.operator.name not in ("softmax", "layer_norm") or not x.same_elements(node.results[0]):
            return None
        rows = self.codes(node.reads[0]) if node["axis"] in (-1, x.ndim - 1) else None
        if rows and node.operator.name == "layer_norm":
            weight, bias = (view and Traced(self.graph, view) for view in node.inputs[1:3])
            return lambda: _codes(integer.layer_norm(self.quantized(*rows), weight, bias, eps=node["eps"], **how))
        if rows and not node["log"] and self.result in _PROBABILITIES:
            return lambda: _softmax(self.quantized(*rows), self.result.dtype)
        return None


def _codes(q: QuantizedArray) -> Traced:
    return arguments(q)[1][0]


def _softmax(x: QuantizedArray, dtype: str) -> Traced:
    if dtype == "int8":  # the same codes, with a zero point of -128
        return (_codes(integer.softmax(x)) ^ 128).astype(np.int8)
    return _codes(integer.softmax(x, dtype=dtype))


def keep(graph: Graph) -> None:
    for node in graph:
        result = _encoding(node, node.reads[0]) if node.operator.name == "quantize" and len(node.inputs) == 3 else None
        if result and (compute := _Region(graph, node, result).in_integers(node.reads[0])):
            rewrite(graph, node, compute)
