"""The function that `torch.compile` calls with each graph that it captures."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from .. import _checks
from ..dispatch.machine import settings
from . import _decompositions
from ._model import Model, Op, Value, leaves, needed_for, read
from ._placing import growing_symbols
from ._running import Call, Runner
from ._simplifying import simplify
from ._sizes import Size, Sizes
from ._table import Options


def _options(given: Mapping[str, Any]) -> Options:
    if unknown := given.keys() - Options._fields:
        raise ValueError(f"options has {', '.join(map(repr, unknown))}; zenjit's are {', '.join(Options._fields)}")
    precision, weights, block_size, quantize_input = Options(**given)
    if weights is None and (block_size is not None or quantize_input):
        raise ValueError("block_size and quantize_input are for quantized weights; add 'weights': 'int8' or 'int4'")
    return Options(
        None if precision is None else settings.precision(precision, "precision"),
        None if weights is None else _checks.one_of(weights, "weights", ("int8", "int4")),
        _block_size(block_size, weights),
        _checks.flag(quantize_input, "quantize_input"),
    )


def _block_size(given: Any, weights: Any) -> int:
    """-1 is a whole row."""
    if given is None:
        return 32 if weights == "int4" else -1
    return -1 if given == -1 else _checks.integer(given, "block_size", 1)


def _parameters(model: Model, declared: set[int]) -> list[int]:
    """The places of the inputs that count as constants: parameters, and batch norms' statistics."""
    statistics = {x for op in model.ops if op.name == "_native_batch_norm_legit_no_training" for x in op.arguments[3:5]}
    written = {op.reads[0] for op in model.ops if op.name == "copy_"}
    return [
        n
        for n, x in enumerate(model.inputs)
        if type(x) is Value and (n in declared or x in statistics) and x not in written
        if x.layout and not x.layout.symbols and 0 not in x.layout.shape
    ]


class Graph:
    """What runs in place of one captured graph."""

    _boxed_call = True  # it takes its arguments as a list

    def __init__(self, module: torch.fx.GraphModule, parameters: set[int], options: Options) -> None:
        model = self._model = read(module)
        simplify(model)
        # An output that is a view is taken from its base as PyTorch would, so outputs alias what they do in eager.
        self._views = _views(model)
        wanted = [*model.outputs, *(value for op in self._views for value in op.reads)]
        bases = [x for x in dict.fromkeys(leaves(wanted)) if type(x) is Value and x.maker and not x.maker.is_view]
        ops = needed_for(bases, model.ops, lambda op: not op.is_view)
        self._places = _parameters(model, parameters)
        constants = [model.inputs[n] for n in self._places]
        inner = replace(model, ops=ops, outputs=bases)
        self._runner = Runner(inner, constants, growing_symbols(inner, constants), options)
        self._precision = options.precision

    def __call__(self, given: list[Any]) -> list[Any]:
        model = self._model
        symbols = {
            symbol: getattr(given[n], method)(axis) if method else given[n]
            for symbol, (n, method, axis) in model.bound.items()
        }
        call = Call(Sizes(symbols), dict(zip(model.inputs, given, strict=True)))
        with settings.scoped({"precision": self._precision} if self._precision else {}):
            self._runner.run(call, [given[n] for n in self._places])
        for op in self._views:
            call.in_pytorch(op)
        return [call.tensor(x) if type(x) is Value else call.sizes[x] if type(x) is Size else x for x in model.outputs]


def _views(model: Model) -> list[Op]:
    return needed_for(model.outputs, [op for op in model.ops if op.is_view], lambda op: False)


@cache
def _warn_of_gradients() -> None:
    warnings.warn(
        "This call needs gradients, so PyTorch runs it: zenjit is for inference. "
        "Call the model under torch.no_grad() or torch.inference_mode().",
        stacklevel=2,
    )


def _needs_gradients(module: torch.fx.GraphModule) -> bool:
    (output,) = (node for node in module.graph.nodes if node.op == "output")
    examples = (node.meta.get("example_value") for node in output.all_input_nodes)
    return any(getattr(example, "grad_fn", None) for example in examples)


def _in_pytorch(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    _warn_of_gradients()
    return make_boxed_func(module.forward)


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"mode is {mode!r}, which is Inductor's; zenjit takes options: {', '.join(Options._fields)}")
    checked = _options(options or {})
    if _needs_gradients(module):
        _warn_of_gradients()
        return module.forward

    _decompositions.keep_resizes_whole(module)

    def for_inference(functional: torch.fx.GraphModule, inputs: Sequence[Any]) -> Graph:
        # AOTAutograd puts the module's own tensors first. It moves others only if they share memory that is written.
        real = [*module.parameters(), *module.buffers(), *examples]
        places = range(len(real)) if len(real) == len(inputs) else ()
        return Graph(functional, {n for n in places if isinstance(real[n], torch.nn.Parameter)}, checked)

    return aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=_in_pytorch,
        decompositions=_decompositions.table(),
        keep_inference_input_mutations=True,
    )(module, examples)
