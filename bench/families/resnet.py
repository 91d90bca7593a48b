"""The whole of ResNet-50, from notebooks/models/resnet.py, with random weights. The shape is the batch of images.

Every side has its batch norms folded. int8 is static, with activations of 8 bits between the layers.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

import zenjit as zj
from bench import data, peers
from bench.case import Bar, Call, Case, Contest, Peer
from bench.families.conv import by_taps
from notebooks.models import resnet

WHOLE = Bar("resnet50", 1.1)
FAST = Bar("fast-cnn", 1.5)  # precision="fast", against the peers' float32
NARROW = Bar("resnet50-narrow", None)  # bfloat16 and int8

TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2, "int8": 5e-2}  # 53 layers each round their result


def cases(full: bool) -> Iterator[Case]:
    for dtype, batch in itertools.product(TOLERANCE, (1, 8)):
        yield Case((WHOLE if dtype == "float32" else NARROW,), dtype, (batch, 224, 224, 3), model)
    for batch in 1, 8:
        yield Case((FAST,), "float32", (batch, 224, 224, 3), model, "resnet50")


@cache
def checkpoint() -> dict[str, np.ndarray]:
    """Weights under timm's names, scaled so that activations keep their size from layer to layer."""
    weights = {"fc.weight": data.normal((1000, 2048), seed=1, scale=0.02), "fc.bias": data.normal((1000,), seed=2)}

    def conv(name: str, inputs: int, stride: int, relu: bool, residual: Any) -> int:
        width = 64 if name == "conv1" else 32 << int(name.removeprefix("layer")[0])
        size = 7 if name == "conv1" else 3 if name.endswith("conv2") else 1
        outputs, seed = width if relu and residual is None else 4 * width, len(weights)
        scale = ((0.1 if residual else 1 + relu) / (size * size * inputs)) ** 0.5
        weights[f"{name}.weight"] = data.normal((outputs, inputs, size, size), seed=seed, scale=scale)
        for part, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{resnet.norm_of(name)}.{part}"] = mean + data.normal((outputs,), seed=len(weights), scale=0.05)
        return outputs

    resnet.features(3, conv, lambda channels: channels)
    return weights


def in_numpy(images: np.ndarray, seen: dict[str, np.ndarray]) -> np.ndarray:
    """The logits, in the type of the images. `seen` gets each layer's result."""
    weights, layers = checkpoint(), resnet.folded(checkpoint())

    def conv(name: str, x: np.ndarray, stride: int, relu: bool, residual: Any) -> np.ndarray:
        y = by_taps(x, *(array.astype(x.dtype) for array in layers[name]), stride, relu=False)
        y = y if residual is None else y + residual
        seen[name] = np.maximum(y, 0) if relu else y
        return seen[name]

    def max_pool(x: np.ndarray) -> np.ndarray:
        x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])  # after ReLU, zeros never win
        return np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((-2, -1))

    return resnet.features(images, conv, max_pool).mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def in_pytorch(images: np.ndarray, dtype: str, fused: bool) -> Call:
    """Channels last. `fused` calls oneDNN's prepacked operators, as a frozen `torch.compile` graph does."""
    torch, weights = peers.torch(), checkpoint()
    ops, functional, x = torch.ops.mkldnn, torch.nn.functional, peers.tensor(images, dtype).permute(0, 3, 1, 2)
    classifier, packed = [peers.tensor(weights[f"fc.{part}"], dtype) for part in ("weight", "bias")], {}
    layers = {
        name: (
            peers.tensor(w, dtype).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last),
            peers.tensor(b, dtype),
        )
        for name, (w, b) in resnet.folded(weights).items()
    }

    def conv(name: str, x: Any, stride: int, relu: bool, residual: Any) -> Any:
        weight, bias = layers[name]
        pad = weight.shape[-1] // 2
        if not fused:
            y = torch.conv2d(x, weight, bias, stride, pad)
            y = y if residual is None else y.add_(residual)
            return y.relu_() if relu else y
        geometry = [pad] * 2, [stride] * 2, [1, 1], 1
        if name not in packed:
            packed[name] = ops._reorder_convolution_weight(weight, *geometry, list(x.shape))
        if residual is None:
            return ops._convolution_pointwise.default(
                x, packed[name], bias, *geometry, "relu" if relu else "none", [], ""
            )
        return ops._convolution_pointwise_.binary(
            residual, x, packed[name], bias, *geometry, "add", None, "relu", [], None
        )

    def max_pool(x: Any) -> Any:
        return functional.max_pool2d(x, 3, 2, 1)

    return lambda: functional.linear(resnet.features(x, conv, max_pool).mean((2, 3)), *classifier)


def largest_code() -> int:
    """Of a filter, for both sides: ONNX Runtime's makers advise 7 bits where its sums would saturate."""
    return 64 if peers.sums_saturate() else 127


def as_onnx(
    images: np.ndarray, ranges: dict[str, tuple[float, float]] | None = None, runner: Any = peers.onnx_runtime
) -> Call:
    """With the range of each layer's result, it is the graph of QLinear operators that static quantization gives."""
    from onnx import TensorProto, helper, numpy_helper

    weights, layers = checkpoint(), resnet.folded(checkpoint())
    nodes, held = [], {}

    def node(op: str, *inputs: Any, **attributes: Any) -> str:
        def named(item: Any) -> str:
            if not isinstance(item, str):
                held[f"w{len(held)}"] = np.asarray(item, order="C")
            return item if isinstance(item, str) else f"w{len(held) - 1}"

        nodes.append(helper.make_node(op, list(map(named, inputs)), [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def codes(low: float, high: float) -> tuple[Any, Any]:
        return np.float32((high - low) / 255), np.uint8(round(-255 * low / (high - low)))

    def conv(name: str, x: Any, stride: int, relu: bool, residual: Any) -> Any:
        weight, bias = layers[name][0].transpose(3, 2, 0, 1), layers[name][1]
        geometry = {"strides": [stride] * 2, "pads": [weight.shape[-1] // 2] * 4}
        if not ranges:
            y = node("Conv", *x, weight, bias, **geometry)
            y = node("Add", y, *residual) if residual else y
            return (node("Relu", y) if relu else y,)
        scale, result = abs(weight).max((1, 2, 3)) / largest_code(), codes(*ranges[name])  # a range from 0 is the ReLU
        filters = np.rint(weight / scale[:, None, None, None]).astype(np.int8), scale, np.zeros(len(scale), np.int8)
        own = codes(-ranges[name][1] / 2, ranges[name][1] / 2) if residual else result
        y = node("QLinearConv", *x, *filters, *own, np.rint(bias / scale / x[1]).astype(np.int32), **geometry)
        return node("QLinearAdd", y, *own, *residual, *result, domain="com.microsoft") if residual else y, *result

    def max_pool(x: Any) -> Any:
        return node("MaxPool", x[0], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), *x[1:]

    first = codes(images.min(), images.max())
    x = resnet.features((node("QuantizeLinear", "x", *first), *first) if ranges else ("x",), conv, max_pool)
    x = node("Flatten", node("GlobalAveragePool", node("DequantizeLinear", *x) if ranges else x[0]))
    logits = node("Gemm", x, weights["fc.weight"], weights["fc.bias"], transB=1)
    feed = {"x": images.transpose(0, 3, 1, 2).copy()}
    graph = helper.make_graph(
        nodes,
        "resnet50",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, feed["x"].shape)],
        [helper.make_empty_tensor_value_info(logits)],
        [numpy_helper.from_array(array, name) for name, array in held.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return runner(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed)


def model(case: Case) -> Contest:
    images, seen = data.normal(case.shape, seed=3), {}
    expected = in_numpy(data.wide(images[-1:]), seen)
    sizes = {name: weight.size for name, (weight, _) in resnet.folded(checkpoint()).items()}

    def ours() -> Call:
        calibration = images[-1:] if case.dtype == "int8" else None
        network = resnet.ResNet50(checkpoint(), case.dtype, calibration, largest_code())
        run = zj.jit(network, precision="fast") if FAST in case.bars else network
        return lambda: run(images)

    def in_torch(dtype: str) -> list[Peer]:
        fused = Peer("PyTorch", lambda: in_pytorch(images, dtype, True), "fused")
        # Without bfloat16 instructions PyTorch's own bfloat16 convolution takes seconds.
        needs = "avx512bf16" * (dtype == "bfloat16")
        return [fused, Peer("PyTorch", lambda: in_pytorch(images, dtype, False), needs=needs)]

    if case.dtype == "int8":
        ranges = {name: (min(y.min(), 0), y.max()) for name, y in seen.items()}
        rivals = [Peer("ORT", lambda: as_onnx(images, ranges), read=peers.first, dtype="uint8")]
    else:
        onnxruntime = Peer("ORT", lambda: as_onnx(images), read=peers.first)
        openvino = Peer("OpenVINO", lambda: as_onnx(images, runner=peers.openvino), read=peers.first)
        numpy = Peer("NumPy", lambda: lambda: in_numpy(images, {}), fallback=True)
        rivals = peers.for_dtype(case.dtype, in_torch, [onnxruntime, openvino, numpy])
    flops = 2 * len(images) * sum(size * seen[name][..., 0].size for name, size in sizes.items())
    tolerance = data.FAST_MODEL_TOLERANCE if FAST in case.bars else TOLERANCE[case.dtype]
    return Contest(ours, rivals, expected, tolerance, slice(-1, None), flops=flops, peak=case.dtype)
