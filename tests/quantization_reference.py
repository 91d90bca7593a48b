"""Quantization in plain NumPy, one block at a time."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.support import f64

INTEGER_CODES = ["int8", "uint8", "int16", "int4", "uint4"]
CODES = [*INTEGER_CODES, "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


def limits(code):
    info = ml_dtypes.iinfo(code) if code in INTEGER_CODES else ml_dtypes.finfo(code)
    return float(info.min), float(info.max)


def _stored(scale, dtype):
    info = ml_dtypes.finfo(dtype)
    size = min(max(abs(scale), float(info.smallest_normal)), float(info.max))
    near = np.array(size).astype(dtype)
    if dtype != "float32" and float(near) < size:
        near = (near.view(np.uint16) + np.uint16(1)).view(dtype)
    return float(np.copysign(float(near), scale))


def _of_block(values, code, symmetric, include_zero, dtype):
    lowest, highest = limits(code)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if low == high == 0:
        return 1.0, lowest
    if symmetric:
        peak = high if high > -low else low
        return _stored(peak / -8 if code == "int4" else abs(peak) / highest, dtype), 0
    for widen in (include_zero or low == high, True):
        if widen:
            low, high = min(low, 0), max(high, 0)
        scale = _stored((high - low) / (highest - lowest), dtype)
        zero_point = lowest + np.rint(-low / scale)
        if abs(zero_point) <= 2**22:
            break
    return scale, np.clip(zero_point, -(2**22), 2**22)


def parameters(x, code, block, symmetric=None, include_zero=False, scale_dtype="float32"):
    symmetric = limits(code)[0] < 0 if symmetric is None else symmetric
    x, grid = f64(x), [-(-n // size) for n, size in zip(np.shape(x), block, strict=True)]
    scale, zero_point = np.empty(grid), np.empty(grid)
    for at in itertools.product(*map(range, grid)):
        values = x[(*(slice(i * size, (i + 1) * size) for i, size in zip(at, block, strict=True)), ...)]
        scale[at], zero_point[at] = _of_block(values, code, symmetric, include_zero, scale_dtype)
    return scale.astype(scale_dtype), None if symmetric else zero_point.astype(np.int32)


def spread(parameter, shape, block, group_index=None):
    """One value for each element, in float64; 0 for None."""
    if parameter is None:
        return np.zeros(shape)
    picks = [np.arange(n) // size for n, size in zip(shape, block, strict=True)]
    if group_index is not None:
        picks[-1] = group_index
    return f64(parameter)[np.ix_(*picks)]


@np.errstate(all="ignore")
def codes(x, code, block, scale, zero_point):
    """As float64."""
    y = np.asarray(x).astype(np.float32) / spread(scale, np.shape(x), block).astype(np.float32)
    if not code.startswith("float8"):
        y = np.where(np.isnan(y), 0, y)
    if code in INTEGER_CODES:
        return np.clip(np.rint(f64(y)) + spread(zero_point, y.shape, block), *limits(code))
    return f64(np.clip(y, *limits(code)).astype(np.float32).astype(code))


@np.errstate(all="ignore")
def values(q, dtype="float32"):
    compute = "float64" if dtype == "float64" else "float32"
    scale, zero_point, offset = (
        spread(p, q.shape, q.block_size, q.group_index).astype(compute) for p in (q.scale, q.zero_point, q.offset)
    )
    result = (q.codes.astype(compute) - zero_point) * scale
    return np.asarray(result if q.offset is None else result + offset).astype(dtype)


def onnx_runtime(op, x, constants, outputs, **attributes):
    """The outputs of one operator on float32 `x`. Skips the test without ONNX Runtime."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node(op, ["x", *constants], outputs, **attributes)],
        op,
        [make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [make.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(graph, opset_imports=opsets, ir_version=10)
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
