"""Where the shards of a weight live, on real worker processes on loopback."""

import pytest

import zenjit as zj
from tests.api.test_distributed import cluster, shard
from tests.support import normal
from zenjit._cluster.sharded import submit
from zenjit.dispatch.machine import system


def test_packs_stay_where_they_were_made(client, rng):
    sharded = shard(normal(rng, (256, 64)), client)
    for _ in range(5):
        zj.linear(normal(rng, (3, 64)), sharded)
    assert [list(client.who_has([s.pack])[s.pack.key]) for s in sharded._shards] == [[w] for w in sharded.workers]


def test_workers_share_the_cores(client, rng):
    sharded = shard(normal(rng, (256, 8)), client)
    threads = [submit(client, s, zj.get_options).result()["threads"] for s in sharded._shards]
    assert threads == [max(1, min(4, system.usable_cores() // 2))] * 2


@pytest.fixture(scope="module")
def client():
    with cluster(threads=4) as client:
        yield client
