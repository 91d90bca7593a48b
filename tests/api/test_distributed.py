"""On a cluster of real worker processes on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, normal

distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")

from zenjit.distributed import shard  # noqa: E402


def cluster(threads=1):
    return distributed.Client(
        n_workers=2, threads_per_worker=threads, host="127.0.0.1", dashboard_address="127.0.0.1:0", set_as_default=False
    )


@pytest.fixture(scope="module")
def client():
    with cluster(threads=4) as client:
        yield client


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "W4A8"])
def test_linear_has_the_local_bits(client, rng, kind):
    dtype, keywords = ("float32", {"quantize_input": True}) if kind == "W4A8" else (kind, {})
    weight, bias = normal(rng, (301, 96), dtype), normal(rng, 301)
    weight = zj.quantize(weight, "int4", block_size=32) if keywords else weight
    sharded = shard(weight, client)
    assert len(set(sharded.workers)) == 2 and sharded.shape == (301, 96)
    for x in (normal(rng, 96, dtype), normal(rng, (2, 20, 96), dtype)):
        keywords["post_ops"] = ["gelu", zj.post.add(normal(rng, (*x.shape[:-1], 301)))]
        assert_same_bits(zj.linear(x, sharded, bias, **keywords), zj.linear(x, zj.prepack(weight), bias, **keywords))


def test_options_out_and_exact_sums_carry_over(client, rng):
    x, weight = normal(rng, (5, 96)), normal(rng, (130, 96))
    out = np.empty((5, 130), np.float32)
    with zj.options(precision="bf16"):
        assert zj.linear(x, shard(zj.prepack(weight), client), out=out) is out
        assert_same_bits(out, zj.linear(x, zj.prepack(weight)))
    x, weight = np.int8(x * 20), np.int8(weight * 20)
    assert_same_bits(zj.linear(x, shard(weight, client)), np.int32(x) @ weight.T)


def test_fused_moe_has_the_local_bits(client, rng):
    x, gate_up, down = normal(rng, (9, 32)), normal(rng, (5, 48, 32)), normal(rng, (5, 32, 24))
    ids, mix = zj.route(normal(rng, (9, 5)), 3)
    ids[0] = -1
    keywords = {"gate_up_bias": normal(rng, (5, 48)), "down_bias": normal(rng, (5, 32)), "post_ops": zj.post.add(x)}
    expected = zj.fused_moe(x, zj.prepack(gate_up), zj.prepack(down), ids, mix, **keywords)
    for threshold in (0, 10**6):
        sharded = [shard(weight, client, threshold=threshold) for weight in (gate_up, down)]
        assert len(sharded[0].workers) == (0 if threshold else 2)
        assert_same_bits(zj.fused_moe(x, *sharded, ids, mix, **keywords), expected)
    with pytest.raises(ValueError, match="both be sharded"):
        zj.fused_moe(x, shard(gate_up, client), down, ids)


def test_bad_arguments(client):
    sharded = shard(np.ones((4, 3), np.float32), client)
    with pytest.raises(ValueError, match=r"x must be \[..., 3\]"):
        zj.linear(np.ones(4), sharded)
    with pytest.raises(TypeError, match="needs a quantized weight"):
        zj.linear(np.ones(3), sharded, quantize_input=True)
    with pytest.raises(TypeError, match="ShardedWeight serves only"):
        zj.matmul(np.ones(4), sharded)
    with pytest.raises(TypeError, match="weight has dtype complex128"):
        shard(np.ones((4, 3), complex), client)
    with pytest.raises(TypeError, match="client must be"):
        shard(np.ones((4, 3)), None)


@pytest.mark.parametrize("missing", [False, True])
def test_ccc_of_dask_arrays_runs_tile_by_tile(client, rng, missing):
    left, right = rng.integers(0, 256, (50, 30), np.uint8), rng.integers(0, 256, (21, 30), np.uint8)
    lazy = da.from_array(left, (20, 7))
    for function, other in ((zj.genomics.ccc, None), (zj.genomics.ccc_tally, right)):
        result = function(lazy, other, missing=missing, fields=119)
        assert isinstance(result, da.Array) and result.chunks[0] == (20, 20, 10)
        assert_same_bits(client.compute(result).result(), function(left, other, missing=missing, fields=119))


def test_a_worker_killed_in_the_middle_gives_a_clear_error(rng):
    with cluster() as client, ThreadPoolExecutor(1) as thread:
        x, sharded = normal(rng, (3, 64)), shard(normal(rng, (256, 64)), client)
        victim = sharded.workers[0]
        pid = client.run(os.getpid, workers=[victim])[victim]
        os.kill(pid, signal.SIGSTOP)  # holds the call open
        call = thread.submit(zj.linear, x, sharded)
        time.sleep(0.3)
        os.kill(pid, signal.SIGKILL)
        for attempt in (call, thread.submit(zj.linear, x, sharded)):
            with pytest.raises(RuntimeError, match="shard the weight again"):
                attempt.result(timeout=60)
