"""Runs a log's calls on zenjit, through its public interface, to show what they would cost there."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import cycle
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

import zenjit

from .model import Call
from .problems import Convolution, Experts, Product, Rows
from .report import Report

zj: Any = zenjit
Runner = Callable[[], object]

_MAX_ELEMENTS = 2**30  # of one array: a damaged record must not exhaust memory
_MAX_FLOPS = 10**13  # of one call, about a minute on a few cores
_MAX_EXPERTS = 4096
_ROTATED_BYTES = 2**27  # of weights taken in turn: enough to overflow a last-level cache, as a model's own layers do
_SECONDS = 0.05  # spent timing each distinct call
_FLOATS = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_CODES = {"s8": "int8", "u8": "uint8", "s4": "int4", "u4": "uint4"}
_ACTIVATIONS = {
    **{name: name for name in ("relu", "relu6", "gelu_tanh", "sigmoid", "tanh", "mish", "hardswish")},
    **{"gelu_erf": "gelu", "swish": "silu", "logistic": "sigmoid", "bounded_relu": "relu6"},
}
_GATES = {"gelu_and_mul": "gelu", "swiglu_oai_mul": "swiglu_oai"}


class _Unfit(Exception):
    """Why a call is not replayed."""


def _random(shape: tuple[int, ...], dtype: str, *, per_row: bool = False) -> Any:
    """Values of a log's type. 8-bit codes get one scale, or one `per_row`; 4-bit ones the usual groups."""
    if prod(shape) > _MAX_ELEMENTS:
        raise _Unfit("too large")
    if dtype not in _FLOATS and dtype not in _CODES:
        raise _Unfit(f"type {dtype}")
    values = np.random.default_rng(0).random(min(prod(shape), 65_521), np.float32) - 0.5
    if dtype in _FLOATS:
        return np.resize(values.astype(_FLOATS[dtype]), shape)
    if dtype.endswith("4"):
        return zj.quantize(np.resize(values, shape), _CODES[dtype], block_size=128)
    return zj.quantize(np.resize(values, shape), _CODES[dtype], block_size=-1 if per_row else None)


def _types(call: Call) -> tuple[str, str, str]:
    """Of input, weight and result. A log that names no type is taken as float32."""
    types = call.types or ("f32",)
    return types[0], types[1 if len(types) == 3 else 0], types[-1]


def _keywords(call: Call, result: tuple[int, ...]) -> dict[str, Any]:
    """The bias, post-ops and result type of a product or a convolution."""
    out = _types(call)[2]
    floating = out if out in _FLOATS else "f32"
    steps = []
    for name in call.post_ops:
        if name in _ACTIVATIONS:
            steps.append(_ACTIVATIONS[name])
        elif name in ("sum", "binary_add", "binary_mul"):
            steps.append((zj.post.mul if name == "binary_mul" else zj.post.add)(_random(result, floating)))
        elif name in ("clip", "clip_v2"):
            steps.append(zj.post.clip(0, 6))
        elif name in ("leaky_relu", "elu"):
            steps.append(getattr(zj.post, name)(0.1))
        else:
            raise _Unfit(f"post-op {name}")
    keywords = {"post_ops": steps, "bias": _random(result[-1:], floating) if call.bias else None}
    if out in ("s8", "u8"):
        steps.append(zj.post.quantize(0.1, dtype=_CODES[out]))
        return keywords
    return {**keywords, "dtype": _FLOATS[floating]}


def _packed(weight: Any, op: str, copies: int, **keywords: int) -> list[Any]:
    """Weights to take in turn. A model's calls of one shape each have their own, which the cache does not hold."""
    first = zj.prepack(weight, op, **keywords)
    more = min(copies - 1, _ROTATED_BYTES // max(first.nbytes, 1))
    return [first, *(zj.prepack(weight, op, **keywords) for _ in range(more))]


def _product(call: Call, problem: Product, copies: int) -> list[Runner]:
    batch, m, k, n = problem
    x_type, weight_type, _ = _types(call)
    if batch > 1:  # both operands are activations, as in attention
        a, b = _random((batch, m, k), x_type), _random((batch, k, n), weight_type)
        return [partial(zj.matmul, a, b, **_keywords(call, (batch, m, n)))]
    x, keywords = _random((m, k), x_type), _keywords(call, (m, n))
    weights = _packed(_random((n, k), weight_type, per_row=True), "linear", copies)
    return [partial(zj.linear, x, weight, **keywords) for weight in weights]


def _convolution(call: Call, problem: Convolution, copies: int) -> list[Runner]:
    batch, channels, out_channels, groups, h, w = problem
    x_type, weight_type, _ = _types(call)
    if not groups or batch * h.out * w.out * out_channels > _MAX_ELEMENTS:
        raise _Unfit("too large")
    x = _random((batch, h.size, w.size, channels), x_type)
    keywords = _keywords(call, (batch, h.out, w.out, out_channels))
    keywords.update(stride=(h.stride, w.stride), dilation=(h.dilation, w.dilation), padding=(h.padding, w.padding))
    weight = _random((h.kernel, w.kernel, channels // groups, out_channels), weight_type)
    filters = _packed(weight, "conv2d", copies, groups=groups)
    return [partial(zj.conv2d, x, packed, groups=groups, **keywords) for packed in filters]


def _experts(call: Call, problem: Experts, copies: int) -> list[Runner]:
    """With the rows spread evenly among the experts."""
    experts, rows, k, n, n_down, gated, top_k = problem
    x_type, weight_type, _ = _types(call)
    if not 0 < experts <= _MAX_EXPERTS or not top_k or rows * max(n, n_down) > _MAX_ELEMENTS:
        raise _Unfit("too large")
    if not n_down:
        x, group_sizes = _random((rows, k), x_type), np.bincount(np.arange(rows) % experts, minlength=experts)
        weights = _packed(_random((experts, k, n), weight_type), "matmul", copies)
        return [partial(zj.group_matmul, x, weight, group_sizes) for weight in weights]
    if not gated:
        raise _Unfit("experts without a gate")
    x = _random((rows // top_k, k), x_type)
    stack = () if call.op == "gated_mlp" else (experts,)
    gate_ups = _packed(_random((*stack, n, k), weight_type, per_row=True), "linear", copies)
    downs = _packed(_random((*stack, n_down, n // 2), weight_type, per_row=True), "linear", len(gate_ups))
    operator, routing = zj.gated_mlp, []
    if stack:
        ids = (np.arange(rows // top_k * top_k, dtype=np.int32) % experts).reshape(-1, top_k)
        operator, routing = zj.fused_moe, [ids, _random(ids.shape, "f32")]
    activation = _GATES.get("".join(call.post_ops), "silu")
    return [partial(operator, x, *pair, *routing, activation=activation) for pair in zip(gate_ups, downs, strict=False)]


def _rows(call: Call, problem: Rows, copies: int) -> list[Runner]:
    dtype = _types(call)[0]
    x, vector = _random(problem, dtype), partial(_random, (problem.width,), dtype)
    arguments: dict[str, Callable[[], tuple[Any, ...]]] = {
        "softmax": lambda: (),
        "rms_norm": lambda: (vector(),),
        "layer_norm": lambda: (vector(), vector()),
        "batch_norm": lambda: (vector(), abs(vector()), vector(), vector()),
        "fused_add_rms_norm": lambda: (_random(problem, dtype), vector()),
        "fused_layer_norm_add": lambda: (_random(problem, dtype), vector(), vector()),
    }
    return [partial(getattr(zj, call.op), x, *arguments[call.op]())]


_BUILDERS: dict[type, Callable[[Call, Any, int], list[Runner]]] = {
    Product: _product,
    Convolution: _convolution,
    Experts: _experts,
    Rows: _rows,
}


def runners(call: Call, copies: int = 1) -> list[Runner]:
    """Functions that each make the call on zenjit, with up to `copies` distinct weights among them."""
    problem = call.problem
    if call.flops > _MAX_FLOPS or (
        isinstance(problem, Product) and problem.batch * problem.m * problem.n > _MAX_ELEMENTS
    ):
        raise _Unfit("too large")
    return _BUILDERS[type(problem)](call, problem, copies)


def _milliseconds(calls: list[Runner]) -> float:
    for call in calls:  # compiles, and touches every page
        call()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    for call in cycle(calls):
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end > deadline and len(times) >= 3:
            break
    return statistics.median(times) * 1e3


def replayable(report: Report) -> int:
    return sum(all(call.problem is not None for call, _ in row.members) for row in report.shapes)


def replay(report: Report, advance: Callable[[int], None] = lambda rows: None) -> None:
    """Fills in `replay_ms` of every row that zenjit can run, and notes the outcome."""
    left_out: Counter[str] = Counter()
    for row in report.shapes:
        if any(call.problem is None for call, _ in row.members):
            continue
        try:
            with zj.options(verbose=False):
                row.replay_ms = sum(n * _milliseconds(runners(call, max(int(n), 1))) for call, n in row.members)
        except (_Unfit, ValueError, TypeError, MemoryError) as reason:  # zenjit refuses what a damaged record asks
            left_out[f"{row.op} ({str(reason) or 'too large'})"] += 1
        advance(1)
    done = [(row.total_ms, row.replay_ms) for row in report.shapes if row.replay_ms is not None]
    if done:
        theirs, ours = map(sum, zip(*done, strict=True))
        logged = f" on {report.log.threads} thread(s)" if report.log.threads else ""
        report.notes += [
            f"Replay: calls that took {theirs:,.3f} ms in the log{logged} take {ours:,.3f} ms on zenjit with "
            f"{zj.get_options()['threads']} thread(s), {theirs / ours:.2f}x.",
            "That is a fair comparison only if the log comes from this machine.",
        ]
        replayed = {call for row in report.shapes if row.replay_ms is not None for call, _ in row.members}
        if lost := sum(stall.ms - stall.usual_ms for stall in report.stalls if stall.call in replayed):
            report.notes.append(
                f"Replay: {lost:,.3f} ms of the log's time is in stalls, unlike the other iterations. "
                f"Without them it is {(theirs - lost) / ours:.2f}x."
            )
    else:
        report.notes.append("Replay: the log has no product, norm or convolution with known sizes that zenjit can run.")
    if left_out:
        report.notes.append("Not replayed: " + "; ".join(f"{n} shape(s) of {why}" for why, n in left_out.items()) + ".")
