"""`zenjit warmup`: fill the kernel cache with what most models use. Sizes are run-time, so small ones serve."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

import zenjit as zj


def _calls(dtype: str) -> Iterator[Callable[[], Any]]:
    x, gain = np.ones((256, 256), dtype), np.ones(256, dtype)
    yield partial(zj.rms_norm, x, gain)
    yield partial(zj.layer_norm, x, gain, gain)
    yield partial(zj.fused_add_rms_norm, x, x.copy(), gain)
    yield partial(zj.fused_layer_norm_add, x, x, gain, gain)
    yield partial(zj.batch_norm, x, gain, gain, gain, gain)
    yield partial(zj.softmax, x)
    packed = zj.prepack(x)
    quantized = zj.quantize(x, "int8", block_size=-1), zj.quantize(x, "int4", block_size=32)
    for rows in (x[:1], x):
        yield partial(zj.attention, rows[None], x[None], x[None], causal=True)
        yield partial(zj.matmul, rows, x)
        for weight in (x, packed, *quantized):
            yield partial(zj.linear, rows, weight)
        for weight in quantized:
            yield partial(zj.linear, rows, weight, quantize_input=True)
    for post_ops in ((), "relu", "gelu", "silu", zj.post.add(x)):
        for bias in (None, gain):
            yield partial(zj.linear, x, packed, bias, post_ops=post_ops)
    yield partial(
        zj.fused_moe,
        x,
        zj.prepack(x[None]),
        zj.prepack(x[None, :, :128]),
        np.zeros((256, 1), np.int32),
        np.ones((256, 1), np.float32),
    )
    for size in (1, 3):
        filters = zj.prepack(np.ones((size, size, 256, 256), dtype), "conv2d")
        yield partial(zj.conv2d, x.reshape(16, 16, 256), filters, gain, padding="same", post_ops="relu")


def run(dtypes: Sequence[str]) -> None:
    for dtype in dtypes:
        for call in track(list(_calls(dtype)), f"Compiling {dtype}", console=Console(stderr=True)):
            call()
