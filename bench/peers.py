"""The peer libraries: loaded on first use, all on zenjit's thread count."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

import zenjit as zj
from bench.case import Call, Peer

PACKAGES = {
    "ZenDNN": ("torch", "zentorch"),
    "oneDNN": ("torch",),
    "PyTorch": ("torch",),
    "ORT": ("onnxruntime", "onnx"),
    "OpenVINO": ("openvino", "onnx"),
    "llama.cpp": ("llama_cpp", "gguf"),
    "JAX": ("jax",),
    "Inductor": ("torch",),
    "NumPy": (),
    "zenjit": (),  # another schedule of our own
}

_modes = ExitStack()  # held for the life of the process


def threads() -> int:
    return zj.get_options()["threads"]


@cache
def cpu_has(feature: str) -> bool:
    return bool(get_host_cpu_features().get(feature))


@cache
def installed(library: str) -> bool:
    return all(importlib.util.find_spec(package) for package in PACKAGES[library])


def for_dtype(dtype: str, peers_of: Callable[[str], list[Peer]], float32_only: list[Peer]) -> list[Peer]:
    """The peers of a float case, given those that take any type and those that take float32 alone.

    A CPU without bfloat16 instructions leaves the peers only slow bfloat16 paths. Their users would run float32
    there, so the float32 paths compete too, on the same values.
    """
    if dtype == "float32":
        return peers_of(dtype) + float32_only
    widened = float32_only if cpu_has("avx512bf16") else peers_of("float32") + float32_only
    stand_ins = [replace(peer, note=", ".join(filter(None, [peer.note, "f32"])), dtype="f32") for peer in widened]
    return peers_of(dtype) + stand_ins


def handicap(dtype: str, ran: list[Peer]) -> str:
    """Why a ratio to these peers is no win, if it is not."""
    others = [peer for peer in ran if peer.library != "zenjit"]
    if not others:
        return ""
    if dtype == "bfloat16" and not cpu_has("avx512bf16") and not cpu_has("bf16"):
        return "the CPU has no bfloat16"
    if dtype == "bfloat16" and all(peer.dtype == "f32" for peer in others):
        return "float32 stands in"
    return "NumPy stands in" if all(peer.fallback for peer in others) else ""


def sums_saturate() -> bool:
    """Without VNNI, the peers' int8 products are right only if one operand has 7 bits."""
    return not cpu_has("avx512vnni") and not cpu_has("avxvnni")


@cache
def torch() -> Any:
    import torch

    torch.set_num_threads(threads())
    _modes.enter_context(torch.inference_mode())
    return torch


def tensor(array: np.ndarray, dtype: str | None = None) -> Any:
    """A tensor in memory of its own: ZenDNN caches weights by address, and may overwrite them."""
    if array.dtype.name == "bfloat16":
        view = torch().from_numpy(array.view(np.int16)).view(torch().bfloat16)
    else:
        view = torch().from_numpy(array)
    return view.to(getattr(torch(), dtype or array.dtype.name), copy=True)


@cache
def _zentorch_extension() -> Any:
    """zentorch's operators without its package, whose import spends seconds on torch.compile."""
    torch()
    package = importlib.util.find_spec("zentorch")
    assert package and package.origin
    folder = Path(package.origin).parent
    torch().ops.load_library(folder / "libzentorch.so")
    spec = importlib.machinery.PathFinder.find_spec("zentorch._C", [str(folder)])
    assert spec and spec.loader
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def zendnn() -> Any:
    _zentorch_extension()
    return torch().ops.zentorch


def forget_weights() -> None:
    """Empty ZenDNN's caches, which would take the next weight at a freed address for the old one."""
    if _zentorch_extension.cache_info().currsize:
        zendnn().zentorch_flush_moe_weight_cache()
        _zentorch_extension().clear_weight_cache()


@cache
def _onnxruntime() -> Any:
    import onnxruntime

    # With a pool per session, the copies of a rotation would spin against each other.
    onnxruntime.set_global_thread_pool_sizes(threads(), 1)
    return onnxruntime


def onnx_call(
    op: str,
    inputs: list[np.ndarray],
    weights: list[np.ndarray],
    outputs: tuple[str, ...] = ("y",),
    domain: str = "",
    **attributes: Any,
) -> Call:
    """A call of a one-node model that returns a list. `weights` are initializers, which ONNX Runtime prepacks."""
    from onnx import TensorProto, helper

    runtime = _onnxruntime()
    feed = {f"x{index}": array for index, array in enumerate(inputs)}
    held = {f"w{index}": np.ascontiguousarray(array) for index, array in enumerate(weights)}
    wanted = [name for name in outputs if name]

    def declare(name: str, array: np.ndarray) -> Any:
        """External, because a large weight takes seconds to pass through protobuf."""
        proto = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        proto.data_location = TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=name)
        return proto

    graph = helper.make_graph(
        [helper.make_node(op, [*feed, *held], outputs, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
        [declare(name, array) for name, array in held.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.use_per_session_threads = False
    values = [runtime.OrtValue.ortvalue_from_numpy(array) for array in held.values()]
    if values:
        options.add_external_initializers(list(held), values)
    run = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run
    return lambda: run(wanted, feed)


def onnx_session(source: str | bytes) -> Any:
    runtime = _onnxruntime()
    options = runtime.SessionOptions()
    options.use_per_session_threads = False
    return runtime.InferenceSession(source, options, ["CPUExecutionProvider"])


def onnx_runtime(source: str | bytes, feed: dict[str, np.ndarray]) -> Call:
    """A call of an ONNX file, or of its bytes, that returns a list."""
    session = onnx_session(source)
    return lambda: session.run(None, feed)


def openvino(source: str | bytes, feed: dict[str, np.ndarray]) -> Call:
    """The same on OpenVINO, compiled for these shapes. Left to itself it would take bfloat16 where the CPU has it."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it then reports to nobody
    import openvino

    core = openvino.Core()
    model = core.read_model(source)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads()}
    infer = core.compile_model(model, "CPU", config).create_infer_request().infer
    return lambda: infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def first(results: Any) -> Any:
    return results[0]
