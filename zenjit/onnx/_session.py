"""`InferenceSession`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .._options import options
from .._tensors.arrays import view_of
from ._loading import ModelMetadata, NodeArg, load
from ._preparing import prepare
from ._running import Runner
from ._steps import step_names

_PROVIDER = "CPUExecutionProvider"
_MAX_RUNNERS = 32  # lists of outputs, each with its own traces


class InferenceSession:
    """A model made ready to run, behind ONNX Runtime's interface. Several threads may call `run` at once.

    - `path_or_bytes`, or `path_or_model`: a path, serialized bytes or an `onnx.ModelProto`.
    - `sess_options`: ONNX Runtime's `SessionOptions`, of which only `intra_op_num_threads` counts.
    - `providers`: None, or a list that includes "CPUExecutionProvider".
    - `provider_options`, `disabled_optimizers`, `enable_fallback`, `read_config_from_model`: accepted and ignored.
    """

    def __init__(
        self,
        path_or_bytes: Any = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        path_or_model: Any = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
    ) -> None:
        if path_or_bytes is not None and path_or_model is not None:
            raise TypeError("path_or_model is another name for path_or_bytes; give only one")
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise ValueError(f"sess_options must be None or ONNX Runtime's SessionOptions, got {sess_options!r}")
        self.set_providers(providers, provider_options)
        self._options, self._threads = sess_options, max(getattr(sess_options, "intra_op_num_threads", 0), 0)
        self._model, self._inputs, self._outputs = load(path_or_bytes if path_or_model is None else path_or_model)
        with self._thread_count():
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
        """A list of "CPUExecutionProvider" alone."""
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """An empty dict for that provider."""
        return {_PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Only checks that the CPU is among `providers`, and ignores `provider_options`."""
        if providers and _PROVIDER not in [entry if isinstance(entry, str) else entry[0] for entry in providers]:
            raise ValueError(f"providers is {providers!r}; it must include {_PROVIDER!r}, the only one there is")

    def get_session_options(self) -> Any:
        """The `sess_options` that were given, or None."""
        return self._options

    def get_overridable_initializers(self) -> list[NodeArg]:
        """An empty list: every initializer is a constant."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, version, descriptions and `custom_metadata_map`."""
        metadata = self._model.metadata
        return metadata._replace(custom_metadata_map=dict(metadata.custom_metadata_map))

    def steps(self) -> list[str]:
        """The program's steps in order, each named by the operators that it runs, joined by "+"."""
        return step_names(self._model)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """The outputs in `output_names`, or with None all, as a list of new C-ordered arrays.

        `input_feed` is a dict from input names to arrays. Of `run_options`, only `terminate` counts, at the start.
        """
        if run_options is not None and not hasattr(run_options, "terminate"):
            raise ValueError(f"run_options must be None or ONNX Runtime's RunOptions, got {run_options!r}")
        if run_options is not None and run_options.terminate:
            raise RuntimeError("the run is refused, since run_options.terminate is set")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None, got {output_names!r}")
        names = tuple(output_names or self._model.outputs)
        runner, feeds = self._runners.get(names) or self._runner(names), self._feeds(input_feed)
        with self._thread_count():
            return runner(feeds)

    def _thread_count(self) -> AbstractContextManager[None]:
        return options(threads=self._threads) if self._threads else nullcontext()

    def _runner(self, names: tuple[str, ...]) -> Runner:
        known = set(self._model.outputs)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"output_names has {unknown}, but the model's outputs are {self._model.outputs}")
        if len(self._runners) >= _MAX_RUNNERS:
            self._runners.clear()
        return self._runners.setdefault(names, Runner(self._model, names))

    def _feeds(self, feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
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
        return {name: self._checked(name, feed[name]) for name in names}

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
