"""`Backend`, the `onnx` package's own interface to a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._loading import load
from ._session import InferenceSession
from ._support import NEWEST_OPSET, UnsupportedModelError


def _by_name(names: list[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
    if len(inputs) != len(names):
        raise ValueError(f"inputs has {len(inputs)} arrays, but the model's inputs are {names}")
    return dict(zip(names, inputs, strict=True))


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._names = [arg.name for arg in session.get_inputs()]
        self._results = base.namedtupledict("Outputs", [arg.name for arg in session.get_outputs()])

    def run(self, inputs: Any) -> tuple[Any, ...]:
        """`inputs` is a list, a dict by name, or a lone array. The result takes an index or an output's name."""
        return self._results(*self.session.run(None, _by_name(self._names, inputs)))


class Backend(base.Backend):
    """An `onnx.backend.base.Backend`, which runs models and single nodes on the CPU. It inherits `run_model`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device` is "CPU"."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether zenjit can run `model` on `device`. It ignores `kwargs`."""
        try:
            load(model)
        except UnsupportedModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`model` made ready for `device`, with a method `run(inputs)`.

        It ignores `kwargs`, in which the `onnx` package's test runner passes its tolerances.
        """
        if not cls.supports_device(device):
            raise ValueError(f"device must be 'CPU', got {device!r}")
        return PreparedModel(InferenceSession(model))

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """The outputs of one `node` for `inputs` on `device`. It ignores `outputs_info`.

        The opset is `opset_version` in `kwargs`, or else the newest.
        """
        feed = {name: np.asarray(x) for name, x in _by_name([name for name in node.input if name], inputs).items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET))
        opsets = [helper.make_opsetid(domain, n) for domain, n in ({node.domain: 1} | {"": version}).items()]
        return cls.prepare(helper.make_model(graph, opset_imports=opsets), device).run(feed)
