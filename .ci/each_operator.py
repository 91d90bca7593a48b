"""Run every operator once in each float type, and save the results or check them against saved ones.

Under an emulated CPU this shows that detection picks the right tier, and that its kernels use no other instruction.
"""

import sys

import numpy as np

import zenjit as zj


def results(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return (rng.integers(-99, 100, shape) / 64).astype(dtype)  # the same on every CPU

    x, w, gain, image = normal(19, 72), normal(40, 72), normal(72), normal(9, 9, 16)
    int4, int8 = zj.quantize(w, "int4", block_size=32), zj.quantize(w, "int8", block_size=-1)
    yield from (zj.rms_norm(x, gain), zj.layer_norm(x, gain, gain), zj.fused_add_rms_norm(x, x.copy(), gain))
    yield from (zj.fused_layer_norm_add(x, x, gain), zj.batch_norm(x, gain, abs(gain)))
    yield zj.apply(x, ["gelu", "gelu_tanh", "silu", "mish", "hardswish", "tanh", "relu6", zj.post.elu(1.0), "sigmoid"])
    yield from (zj.cast(x, "float8_e4m3fn"), zj.dequantize(int4), zj.quant_params(x, "uint8")[0])
    for rows in (x[:1], x):
        yield from (zj.linear(rows, w), zj.linear(rows, zj.prepack(w)), zj.matmul(rows, w.T.copy()))
        yield from (zj.linear(rows, q, quantize_input=on) for q in (int4, int8) for on in (False, True))
        yield zj.attention(rows[None], x[None], x[None], causal=True)
    gate_up, down, (ids, mix) = normal(3, 32, 72), normal(3, 72, 16), zj.route(x[:, :3], 2)
    yield from (zj.fused_moe(x, gate_up, down, ids, mix), zj.gated_mlp(x, gate_up[0], down[0]))
    yield from (zj.group_matmul(x, down, [9, 0, 10]), zj.matmul_chain(x, [down[0], down[1].T]))
    yield from (zj.conv2d(image, normal(3, 3, 16 // groups, 16), padding=1, groups=groups) for groups in (1, 4, 16))
    yield from (zj.max_pool2d(image, 2), zj.avg_pool2d(image, 3), zj.softmax(x), zj.rope(x, gain[:36], gain[36:]))
    yield from (zj.embedding(int4, [3, 1]), zj.embedding_bag(w, [0, 5, 2], [0, 2]))
    if dtype == "float32":
        q, codes = zj.quantize(x), rng.integers(0, 4, (5, 70), np.uint8)
        yield zj.conv2d(image, normal(3, 3, 16, 16), algorithm="winograd")
        yield from (zj.integer.add(q, q, scale=0.1), zj.integer.layer_norm(q, scale=0.1), zj.integer.softmax(q))
        yield from (zj.linear(int4.codes, int4.codes), zj.linear(q.codes, int8.codes), zj.genomics.ccc(codes))


def main(action, path, isa=None):
    found = [np.asarray(r).astype(np.float64) for dtype in ("float32", "bfloat16", "float16") for r in results(dtype)]
    if action == "save":
        np.savez(path, *found)
        return
    assert zj.available_isas()[-1] == zj.get_options()["isa"] == isa, zj.available_isas()
    for number, (actual, expected) in enumerate(zip(found, np.load(path).values(), strict=True)):
        np.testing.assert_array_equal(actual, expected, f"result {number}")
    print(f"{isa}: {len(found)} results have the bits of the native run")


if __name__ == "__main__":
    main(*sys.argv[1:])
