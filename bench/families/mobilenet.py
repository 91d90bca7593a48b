"""The whole of MobileNetV2 under `jit`, with random weights. The shape is the batch of images."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.conv import by_taps

WHOLE = Bar("mobilenet-v2", 1.0)
# Expansion, channels, blocks and the first block's stride.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


def cases(full: bool) -> Iterator[Case]:
    for batch in (1, 8):
        yield Case((WHOLE,), "float32", (batch, 224, 224, 3), model)


@cache
def parameters(layer: int, size: int, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    weight = data.normal((size, size, inputs, outputs), seed=2 * layer, scale=(1.5 / (size * size * inputs)) ** 0.5)
    return weight, data.normal((outputs,), seed=2 * layer + 1, scale=0.1)


def network(x: Any, conv: Callable[..., Any], mean: Callable[[Any], Any]) -> Any:
    """`conv(x, weight, bias, stride, groups, relu6, residual)` runs one layer."""
    numbers = iter(range(100))

    def layer(
        x: Any, size: int, inputs: int, outputs: int, stride: int = 1, relu6: bool = True, residual: Any = None
    ) -> Any:
        return conv(
            x, *parameters(next(numbers), size, inputs, outputs), stride, outputs if inputs == 1 else 1, relu6, residual
        )

    x, channels = layer(x, 3, 3, 32, 2), 32
    for expansion, outputs, blocks, stride in STAGES:
        for block in range(blocks):
            hidden = layer(x, 1, channels, expansion * channels) if expansion > 1 else x
            hidden = layer(hidden, 3, 1, expansion * channels, 1 if block else stride)
            x, channels = layer(hidden, 1, expansion * channels, outputs, 1, False, x if block else None), outputs
    return layer(mean(layer(x, 1, channels, 1280)), 1, 1280, 1000, 1, False)


def in_numpy(images: np.ndarray, products: list[int]) -> np.ndarray:
    def conv(x: Any, weight: Any, bias: Any, stride: int, groups: int, relu6: bool, residual: Any) -> Any:
        y = by_taps(x, data.wide(weight), data.wide(bias), stride, relu=False) + (0 if residual is None else residual)
        products.append(weight.size * y[..., 0].size)
        return y.clip(0, 6) if relu6 else y

    return network(images, conv, lambda x: x.mean((1, 2), keepdims=True))[:, 0, 0]


def in_zenjit(images: np.ndarray) -> np.ndarray:
    def conv(x: Any, weight: Any, bias: Any, stride: int, groups: int, relu6: bool, residual: Any) -> Any:
        steps = ["relu6"] * relu6 + ([] if residual is None else [zj.post.add(residual)])
        return zj.conv2d(x, weight, bias, stride=stride, padding=len(weight) // 2, groups=groups, post_ops=steps)

    return network(images, conv, lambda x: zj.avg_pool2d(x, x.shape[1:3]))[:, 0, 0]


def as_onnx(shape: tuple[int, ...]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    nodes, held = [], []

    def node(op: str, inputs: list[str], *constants: Any, **attributes: Any) -> str:
        names = [f"w{len(held) + i}" for i in range(len(constants))]
        held.extend(
            numpy_helper.from_array(np.asarray(c, np.float32, order="C"), n)
            for c, n in zip(constants, names, strict=True)
        )
        nodes.append(helper.make_node(op, inputs + names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, weight: Any, bias: Any, stride: int, groups: int, relu6: bool, residual: Any) -> str:
        geometry = {"strides": [stride] * 2, "pads": [len(weight) // 2] * 4, "group": groups}
        y = node("Conv", [x], weight.transpose(3, 2, 0, 1), bias, **geometry)
        return node("Clip", [y], 0, 6) if relu6 else node("Add", [y, residual]) if residual else y

    logits = node("Flatten", [network("x", conv, lambda x: node("GlobalAveragePool", [x]))])
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (shape[0], 1000))]
    graph = helper.make_graph(nodes, "mobilenet", inputs, outputs, held)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()


def model(case: Case) -> Contest:
    images, products = data.normal(case.shape, seed=3), []
    expected, feed = in_numpy(data.wide(images[-1:]), products), {"x": images.transpose(0, 3, 1, 2).copy()}

    def ours() -> Call:
        function = zj.jit(in_zenjit)
        return lambda: function(images)

    rivals = [
        Peer("OpenVINO", lambda: peers.openvino(as_onnx(feed["x"].shape), feed), read=peers.first),
        Peer("ORT", lambda: peers.onnx_runtime(as_onnx(feed["x"].shape), feed), read=peers.first),
    ]
    return Contest(ours, rivals, expected, 1e-4, slice(-1, None), flops=2 * len(images) * sum(products))
