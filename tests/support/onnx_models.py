"""ONNX models built on the spot, for the tests and the benchmarks."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """`b.Relu(x)` adds a node and returns its output's name. Inputs other than names become initializers."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.feed = [], [], [], {}
        self.names = (f"t{i}" for i in itertools.count())

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape, np.float32) * np.float32(scale))

    def input(self, value, shape=None):
        name = f"x{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape or value.shape))
        self.feed[name] = value
        return name

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.initializers.append(numpy_helper.from_array(array, next(self.names)))
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self.names) for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(op, [*map(self.constant, inputs)], names, f"{op}_{names[0]}", **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def mlp(sizes, batch):
    """A model and a feed: Gemm layers with ReLU between them."""
    b = Builder()
    x = b.input(b.normal(batch, sizes[0]), ["batch", sizes[0]])
    for i, (k, n) in enumerate(itertools.pairwise(sizes)):
        x = b.Gemm(b.Relu(x) if i else x, b.normal(n, k, scale=(2 / k) ** 0.5), b.normal(n, scale=0.1), transB=1)
    return b.model(x), b.feed


def resnet(blocks, batch, *, bottleneck, width=64, size=224, classes=1000):
    """A model and a feed: ResNet with random weights, as exported with its BatchNorm folded in."""
    b = Builder()

    def conv(x, inputs, outputs, taps, stride=1, gain=2.0):
        weight = b.normal(outputs, inputs, taps, taps, scale=(gain / (inputs * taps * taps)) ** 0.5)
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        return b.Conv(x, weight, b.normal(outputs, scale=0.1), **window)

    x = b.Relu(conv(b.input(b.normal(batch, 3, size, size), ["batch", 3, size, size]), 3, width, 7, 2))
    x, channels = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, count in enumerate(blocks):
        inner = width << stage
        outer = inner * (4 if bottleneck else 1)
        for block in range(count):
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = b.Relu(conv(b.Relu(conv(x, channels, inner, 1)), inner, inner, 3, stride))
            else:
                y = b.Relu(conv(x, channels, inner, 3, stride))
            y = conv(y, inner, outer, 1 if bottleneck else 3, gain=0.25)
            shortcut = conv(x, channels, outer, 1, stride, gain=1.0) if (stride, channels) != (1, outer) else x
            x, channels = b.Relu(b.Add(y, shortcut)), outer
    x = b.Flatten(b.GlobalAveragePool(x))
    x = b.Gemm(x, b.normal(classes, channels, scale=channels**-0.5), b.normal(classes, scale=0.1), transB=1)
    return b.model(x), b.feed


def quantized(model, feed, activations="QInt8", weights="QInt8", form="QDQ", **options):
    """By ONNX Runtime's quantizer, calibrated on the feed; without a feed, its dynamic quantization."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        typed = onnx.shape_inference.infer_shapes(model)
        onnx.save(typed, source)
        options["weight_type"] = quantization.QuantType[weights]
        if feed is None:
            quantization.quantize_dynamic(source, target, **options)
        else:
            how = {
                "quant_format": quantization.QuantFormat[form],
                "activation_type": quantization.QuantType[activations],
            }
            quantization.quantize_static(source, target, Reader(), **how, **options)
        return onnx.load(target)
