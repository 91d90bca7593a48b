"""`InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._tensors.arrays import view_of
from ._loading import NodeArg, load
from ._program import Program, bind, failure
from ._rewrites import rewrite

_PROVIDER = "CPUExecutionProvider"


def _separate(arrays: list[np.ndarray]) -> None:
    """Replace with a copy each of these contiguous arrays that shares memory with another."""
    end = 0
    for start, i in sorted((array.ctypes.data, i) for i, array in enumerate(arrays)):
        if start < end:
            arrays[i] = arrays[i].copy()
        else:
            end = start + arrays[i].nbytes


class InferenceSession:
    """A model made ready to run, from a path, serialized bytes or an `onnx.ModelProto`.

    The other arguments are ONNX Runtime's. `providers` must include the CPU, and `zenjit.options` takes the place of
    `sess_options`. Several threads may call `run` at once.
    """

    def __init__(self, path_or_model: Any, sess_options: None = None, providers: Sequence[Any] | None = None) -> None:
        if sess_options is not None:
            raise ValueError("sess_options must be None; set threads and precision with zenjit.options")
        if providers and _PROVIDER not in [entry if isinstance(entry, str) else entry[0] for entry in providers]:
            raise ValueError(f"providers is {providers!r}; it must include {_PROVIDER!r}, the only one there is")
        graph, self._inputs, self._outputs = load(path_or_model)
        rewrite(graph)
        self._graph, self._calls = graph, {}
        for node in graph.nodes:
            try:
                self._calls[node] = bind(graph, node)
            except ValueError as error:
                raise failure(node, error) from error
        self._input_names = set(graph.inputs)
        self._last_shapes: dict[str, tuple[int, ...]] = {}  # which need no second check
        self._programs: dict[tuple[str, ...], Program] = {}

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each input that `run` needs."""
        return [arg._replace(shape=list(arg.shape)) for arg in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each output."""
        return [arg._replace(shape=list(arg.shape)) for arg in self._outputs]

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def steps(self) -> list[str]:
        """The operators left after the rewrites, in the order they run. A "+" joins a product and its post-ops."""
        return ["+".join(part.op for part in (node, *node.followers)) for node in self._graph.nodes]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[np.ndarray]:
        """The named outputs, or with None all of them, as new C-ordered arrays."""
        if run_options is not None:
            raise ValueError("run_options must be None; set threads and precision with zenjit.options")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None, got {output_names!r}")
        names = tuple(output_names or self._graph.outputs)
        results = (self._programs.get(names) or self._program(names))(self._feeds(input_feed))
        for i, result in enumerate(results):
            flags = result.flags  # feeds and constants are read-only, so views of them are copied too
            if not (flags.writeable and flags.c_contiguous):
                results[i] = result.copy()
        if len(results) > 1:
            _separate(results)
        return results

    def _program(self, names: tuple[str, ...]) -> Program:
        known = set(self._graph.outputs)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"output_names has {unknown}, but the model's outputs are {self._graph.outputs}")
        return self._programs.setdefault(names, Program(self._graph, self._calls, names))

    def _feeds(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        names = self._graph.inputs
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise TypeError(f"input_feed must be a dict with the keys {names}, got {type(feed).__name__}")
        if feed.keys() != self._input_names:
            missing, extra = (
                [name for name in names if name not in feed],
                [name for name in feed if name not in self._input_names],
            )
            faults = [f"{verb} {found}" for verb, found in (("lacks", missing), ("has the unknown", extra)) if found]
            raise ValueError(f"input_feed {' and '.join(faults)}; the model's inputs are {names}")
        return [self._checked(name, feed[name]) for name in names]

    def _checked(self, name: str, value: Any) -> np.ndarray:
        dtype, shape = self._graph.types[name], self._graph.shapes.get(name)
        array = value if type(value) is np.ndarray else view_of(value, f"input {name!r}")
        if array.dtype != dtype:
            literal = isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf"
            converted = array.astype(dtype) if literal or array.dtype.name == dtype.name else None
            if converted is None or (dtype.kind in "biu" and (converted != array).any()):
                raise TypeError(f"input {name!r} has dtype {array.dtype}, but the model takes {dtype}")
            array = converted
        if shape is not None and array.shape != self._last_shapes.get(name):
            fits = len(shape) == array.ndim
            if not fits or any(type(n) is int and n != m for n, m in zip(shape, array.shape, strict=True)):
                raise ValueError(f"input {name!r} has shape {array.shape}, but the model takes {list(shape)}")
            self._last_shapes[name] = array.shape
        view = array.view()
        view.setflags(write=False)
        return view
