"""The rates that `testing.benchmark` records."""

from functools import partial
from types import SimpleNamespace

import numpy as np

import zenjit as zj


class Fixture:
    """Like pytest-benchmark's, with calls of one nanosecond: a rate is then the amount of work."""

    stats = SimpleNamespace(stats=SimpleNamespace(median=1e-9))

    def __init__(self):
        self.extra_info = {}

    def __call__(self, op, *args, **kwargs):
        return op(*args, **kwargs)


def work(op, *args, **kwargs):
    zj.testing.benchmark(fixture := Fixture(), op, *args, **kwargs)
    return {key: round(value) for key, value in fixture.extra_info.items() if key in ("gflops", "gb_per_s")}


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_lookup_reads_only_its_rows():
    table, ids, row = ones(1000, 64), np.arange(8), 64 * 4
    assert work(zj.embedding, table, ids) == {"gb_per_s": ids.nbytes + 16 * row}
    assert work(partial(zj.embedding, table), ids=ids * 0) == {"gb_per_s": ids.nbytes + 9 * row}
    assert work(zj.embedding_bag, table, ids.reshape(2, 4)) == {"gb_per_s": ids.nbytes + 10 * row}
    codes = zj.QuantizedArray(table.astype(np.int8), ones(1000, 1), block_size=(1, 64))
    assert work(zj.embedding, codes, ids) == {"gb_per_s": ids.nbytes + 8 * (64 + 4) + 8 * row}


def test_only_the_experts_that_have_rows_count():
    x, gate_up, down, ids = ones(1, 32), ones(64, 64, 32), ones(64, 32, 32), np.int32([[3, 9, -1]])
    expert = gate_up[0].nbytes + down[0].nbytes
    expected = {"gb_per_s": 2 * x.nbytes + ids.nbytes + 2 * expert, "gflops": 2 * 2 * 3 * 32 * 32}
    assert work(zj.fused_moe, x, gate_up, down, ids) == expected
    sizes = np.bincount([5], minlength=64)
    assert work(zj.group_matmul, x, down, sizes)["gb_per_s"] == 2 * x.nbytes + sizes.nbytes + down[0].nbytes
    assert work(zj.group_matmul, [x, x[:0]], [down[0], gate_up[0].T])["gb_per_s"] == 2 * x.nbytes + down[0].nbytes


def test_a_profile_counts_no_work_for_a_skipped_slot():
    with zj.profile() as p:
        for ids in ([[3, 9, 1]], [[3, -1, -1]]):
            zj.fused_moe(ones(1, 32), ones(64, 64, 32), ones(64, 32, 32), np.int32(ids))
    assert [record.flops for record in p.records] == [slots * 6 * 32 * 32 for slots in (3, 1)]


def test_a_window_and_a_stride_pass_over_their_input():
    q, keys = ones(1, 16), ones(500, 16)
    assert work(zj.attention, q, keys, keys, window=10)["gb_per_s"] == (2 + 2 * 10) * q.nbytes
    assert work(zj.max_pool2d, ones(1, 8, 8, 16), 1, stride=(2, 4)) == {"gb_per_s": 2 * 4 * 2 * 16 * 4}


def test_a_broadcast_counts_once_and_a_post_ops_operand_counts():
    x = np.broadcast_to(ones(64), (100, 64))
    assert work(zj.apply, x, "relu") == {"gb_per_s": 101 * 64 * 4}
    assert work(zj.apply, x, zj.post.add(ones(100, 64)), out=ones(100, 64)) == {"gb_per_s": 201 * 64 * 4}


def test_a_pack_counts_the_same_whatever_else_it_was_used_for():
    x, weight = ones(1, 64), zj.prepack(ones(192, 64))
    before = work(zj.linear, x, weight)
    zj.linear(x, weight, precision="bf16")
    assert work(zj.linear, x, weight) == before == {"gflops": 2 * 64 * 192, "gb_per_s": 4 * (64 + 192 + 64 * 192)}


def test_what_is_unknown_is_left_out():
    x = ones(8, 8)
    assert work(np.tanh, x) == {}
    assert work(lambda big: zj.matmul(big[:8], x), ones(800, 8)) == {"gflops": 2 * 8**3}


def test_a_jit_function_counts_its_arguments_constants_and_results_but_no_temporary():
    x, weight = ones(8, 64), ones(64, 64)
    function = zj.jit(lambda big, *, gain: zj.softmax(zj.linear(big[:8] * gain, weight)) + big[:8])
    expected = {"gflops": 2 * 8 * 64 * 64 + 2 * x.size, "gb_per_s": 2 * x.nbytes + weight.nbytes + x[0].nbytes}
    assert work(function, ones(800, 64), gain=x[0]) == expected


def test_a_jit_function_counts_only_what_its_values_select():
    @zj.jit
    def step(table, cache, ids, position):
        x = zj.embedding(table, ids)
        cache[position] = x[0]
        return zj.attention(x, cache, cache, key_lengths=position + 1)

    row, ids = 64 * 4, np.array([3])
    found = work(step, ones(1000, 64), ones(500, 64), ids, np.int64(9))
    # Three integers, the row looked up, the one stored, ten keys and their values, and the result.
    assert found == {"gb_per_s": 3 * 8 + (1 + 1 + 20 + 1) * row, "gflops": 4 * 10 * 64 + 1}
    cache = ones(500, 64)
    assert work(zj.attention, cache[:1], cache, cache, key_lengths=10)["gb_per_s"] == 22 * row
    x, gate_up, down, ids = ones(1, 32), ones(64, 64, 32), ones(64, 32, 32), np.int32([[3, 9, -1]])
    assert work(zj.jit(zj.fused_moe), x, gate_up, down, ids) == work(zj.fused_moe, x, gate_up, down, ids)
    sizes = np.bincount([5], minlength=64)
    assert work(zj.jit(zj.group_matmul), x, down, sizes) == work(zj.group_matmul, x, down, sizes)


@zj.kernel
def double(row, x, out, *, SKIP=0):
    for i in range(SKIP, x.shape[1], zj.simd.lanes(x)):
        zj.simd.store(out[row], i, zj.simd.load(x[row], i) * 2)


def test_a_kernel_is_tuned_and_benchmarked():
    x, out = ones(8, 64), 2 * ones(8, 64)
    result = zj.tune(double[8], x, out, space={"SKIP": [0, 32]})
    assert result.best == {"SKIP": 0} and "256 of 512 elements" in result.table[1]["problem"]
    assert work(double[8], x, out) == work(zj.jit(double[8]), x, out) == {"gb_per_s": 2 * x.nbytes}
    fixture = Fixture()
    fixture.extra_info["flops"] = 10**9
    zj.testing.benchmark(fixture, double[8], x, out, **result.best)
    info = fixture.extra_info
    assert (info["kernel"], info["gflops"], info["limit"]) == ("double(SKIP=0)", 10**9, "float32")
    assert info["versions"]["numpy"] == np.__version__ and info["cpu"] == zj.cpu_info().name


def test_numpys_products_count_their_operands():
    x = ones(8, 64)
    assert work(zj.tensordot, x, x, axes=((1,), (1,)), bias=x[0, :8])["gb_per_s"] == 2 * x.nbytes + 4 * (64 + 8)
