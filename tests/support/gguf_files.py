"""Random GGUF tensors and files. The `gguf` package writes and decodes them."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")

# Where in a block each kind has a float16.
HALVES = {
    **dict.fromkeys(["Q5_0", "IQ4_NL", "IQ4_XS", "Q4_0", "Q8_0"], (0,)),
    **dict.fromkeys(["Q5_1", "Q4_K", "Q5_K", "Q4_1"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()},
}
PLAIN = ["Q4_0", "Q4_1", "Q8_0", "MXFP4"]
NARROW = [kind for kind in HALVES if kind not in PLAIN]


def random_blocks(rng, kind, shape, size=1e-3):
    """A tensor's bytes, with every pattern of bits but in its scales, and its values."""
    member = gguf.GGMLQuantizationType[kind]
    length, nbytes = gguf.GGML_QUANT_SIZES[member]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, nbytes), np.uint8)
    for at in HALVES[kind]:
        blocks[..., at : at + 2] = (rng.standard_normal((*blocks.shape[:-1], 1)) * size).astype("<f2").view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = 110 + blocks[..., 0] % 16
    data = blocks.reshape(*shape[:-1], -1)
    return data, gguf.dequantize(data, member)


def write_gguf(path, tensors, architecture="llama", metadata=()):
    """A tensor is an array, or its bytes and its kind."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
