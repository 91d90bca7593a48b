"""Quantization in plain NumPy, one block at a time."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.support import f64

INTEGER_CODES = ["int8", "uint8", "int16", "int4", "uint4"]
CODES = [*INTEGER_CODES, "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]

# The keywords of `quantize` for each kind of weight.
KINDS = {
    "int8 per row": {"dtype": "int8", "block_size": -1},
    "uint8 group 64": {"dtype": "uint8", "block_size": 64},
    "int4 group 32": {"dtype": "int4", "block_size": 32, "scale_dtype": "float16"},
    "uint4 group 128": {"dtype": "uint4", "block_size": 128},
    "mxfp4": {"dtype": "float4_e2m1fn", "block_size": 32},
    "float8 tiles": {"dtype": "float8_e4m3fn", "block_size": (16, 128)},
}
ODD_KINDS = {
    "int4 per tensor": {"dtype": "int4"},
    "int4 group 16": {"dtype": "int4", "block_size": 16},
    "int4 group 21": {"dtype": "int4", "block_size": 21},
    "int4 group 700": {"dtype": "int4", "block_size": 700},
    "int8 group 5": {"dtype": "int8", "block_size": 5},
    "int8 per column": {"dtype": "int8", "block_size": (-1, 1)},
    "uint4 down columns": {"dtype": "uint4", "block_size": (8, 1)},
    "int16": {"dtype": "int16", "block_size": -1},
    "float8_e5m2": {"dtype": "float8_e5m2"},
}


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


def exact_values(q):
    """By the formula in float64, and not by a kernel."""
    return values(q, "float64")


def as_int8(x, group_of):
    """`x` after `quantize_input`, given the group of each column."""
    x, result = np.float32(x), np.empty(x.shape)
    for group in np.unique(group_of):
        part = x[..., group_of == group]
        scale = abs(part).max(-1, keepdims=True) / np.float32(127)
        result[..., group_of == group] = f64(np.rint(part / scale)) * scale
    return result


def integers(rng, shape, dtype):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max + 1, shape).astype(dtype)


def assert_encodes(q, expected, code, scale, zero_point=0, slack=0.1):
    """Each code is the nearest one, but for values close to a tie."""
    assert (q.dtype, q.shape, q.scale.item(), q.zero_point.item()) == (
        code,
        expected.shape,
        np.float32(scale),
        zero_point,
    )
    exact = np.clip(np.nan_to_num(expected / f64(np.float32(scale))) + zero_point, *limits(code))
    assert (abs(f64(q.codes) - exact) <= 0.5 + slack).all()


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
