"""Weights split across the workers of a Dask cluster. Needs the `dask` extra."""

from __future__ import annotations

from collections import Counter
from typing import Any

try:
    import distributed
except ImportError as error:
    raise ImportError("zenjit.distributed needs Dask: pip install 'dask[array,distributed]'") from error

from . import _checks
from ._cluster.sharded import Shard, ShardedWeight, joined, submit
from ._tensors.arrays import as_array
from ._tensors.packed import PackedWeight, prepack
from ._tensors.quantized import QuantizedArray
from .dispatch.planners.gemm.narrow import narrow_columns
from .dispatch.planners.gemm.packs import format_for
from .kernels.simd import TIERS, ceil_div, round_up

__all__ = ["ShardedWeight", "shard"]
__dir__ = __all__.copy  # leaves out what is only imported

# Rows in the widest panel of any tier, so that no part but the last ends in a partial one.
_PANEL = max(format_for(tier, "float32")[0].columns for tier in TIERS.values())
_NARROW = max(map(narrow_columns, TIERS.values()))


def shard(weight: Any, client: Any, *, threshold: int = 0) -> ShardedWeight:
    """Pack the rows of a `weight` [N, K], or the experts of one [E, N, K], on the workers of a Dask `client`.

    `linear` and `fused_moe` take the resulting `ShardedWeight`, send only activations, and on equal CPUs give the bits
    of the prepacked local weight. A weight of fewer than `threshold` rows in all is packed here instead.
    """
    if not isinstance(client, distributed.Client):
        raise TypeError(f"client must be a dask.distributed.Client, got {type(client).__name__}")
    if isinstance(weight, PackedWeight):
        weight = prepack(weight, "linear").unpack()
    weight = weight if isinstance(weight, QuantizedArray) else as_array(weight, "weight")
    if weight.ndim not in (2, 3):
        raise ValueError(f"weight has shape {weight.shape}; it must be [N, K] or [E, N, K]")
    if not weight.size or weight.size // weight.shape[-1] < _checks.integer(threshold, "threshold", 0):
        return ShardedWeight(weight, client, [], prepack(weight))
    workers = dict(sorted(client.nthreads().items()))
    if not workers:
        raise ValueError("client has no workers; start some, or call client.wait_for_workers(n) first")
    hosts = {worker: distributed.comm.get_address_host(worker) for worker in workers}
    neighbours = Counter(hosts.values())
    share = ceil_div(len(weight), len(workers))
    share = round_up(share, _PANEL) if weight.ndim == 2 and share > _PANEL else share
    narrow = _NARROW if weight.ndim == 2 else 0  # a part this narrow would be summed in another order
    starts, shards = range(0, max(len(weight) - narrow, 1), max(share, narrow + 1)), []
    for start, stop, (worker, threads) in zip(starts, [*starts[1:], len(weight)], workers.items(), strict=False):
        place = Shard(start, stop, worker, threads, neighbours[hosts[worker]], None)
        [part] = client.scatter([weight[place.start : place.stop]], workers=[worker], hash=False)
        shards.append(place._replace(pack=submit(client, place, prepack, part)))
    joined(client, lambda: [submit(client, place, repr, place.pack) for place in shards])  # raises what packing did
    return ShardedWeight(weight, client, shards)
