"""`InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._tensors.arrays import view_of
from ._loading import NodeArg, load
from ._preparing import prepare
from ._steps import step_names
from ._tracing import Runner

_PROVIDER = "CPUExecutionProvider"
_MAX_RUNNERS = 32  # lists of outputs, each with its own traces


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
        self._model, self._inputs, self._outputs = load(path_or_model)
        prepare(self._model)
        self._input_names = set(self._model.inputs)
        self._last_shapes: dict[str, tuple[int, ...]] = {}  # which need no second check
        self._runners: dict[tuple[str, ...], Runner] = {}

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each input that `run` needs."""
        return [arg._replace(shape=list(arg.shape)) for arg in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each output."""
        return [arg._replace(shape=list(arg.shape)) for arg in self._outputs]

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def steps(self) -> list[str]:
        """The program's steps in order, each named by the operators that it runs, joined by "+"."""
        return step_names(self._model)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[np.ndarray]:
        """The named outputs, or with None all of them, as new C-ordered arrays."""
        if run_options is not None:
            raise ValueError("run_options must be None; set threads and precision with zenjit.options")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None, got {output_names!r}")
        names = tuple(output_names or self._model.outputs)
        return (self._runners.get(names) or self._runner(names))(self._feeds(input_feed))

    def _runner(self, names: tuple[str, ...]) -> Runner:
        known = set(self._model.outputs)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"output_names has {unknown}, but the model's outputs are {self._model.outputs}")
        if len(self._runners) >= _MAX_RUNNERS:
            self._runners.clear()
        return self._runners.setdefault(names, Runner(self._model, names))

    def _feeds(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        names = self._model.inputs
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
        dtype, shape = self._model.types[name], self._model.shapes.get(name)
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
        return array
