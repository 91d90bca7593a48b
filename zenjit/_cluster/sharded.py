"""`ShardedWeight`, and the fork and join of `linear` and `fused_moe` over its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from .. import _chains, _checks
from .._call import Operator, call
from .._ops.moe import checked_ids, expert_slots, fused_moe, reduce_slots
from .._ops.products import linear
from .._options import available_isas, get_options, options
from .._tensors.arguments import RemoteWeight
from .._tensors.arrays import as_array, as_destination, dtype_name
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import system
from ..dispatch.planners import elementwise
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan


class Shard(NamedTuple):
    start: int
    stop: int
    worker: str
    threads: int  # of that worker
    neighbours: int  # the workers on its machine, itself included
    pack: Any  # the future of its PackedWeight


class ShardedWeight(RemoteWeight):
    """What `shard` returns. It has the weight's `shape` and `dtype`, and the `workers` that hold its parts."""

    def __init__(self, weight: Any, client: Any, shards: Sequence[Shard], local: PackedWeight | None = None) -> None:
        self._client, self._shards, self._local = client, shards, local
        self._side = Tensor("weight", weight.shape, weight.dtype.name, isinstance(weight, QuantizedArray))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._side.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._side.dtype)

    @property
    def workers(self) -> list[str]:
        """The address of each part's worker, in order; none if the weight stayed local."""
        return [shard.worker for shard in self._shards]

    def _linear(self, x: Any, bias: Any, **keywords: Any) -> Any:
        return _sharded_linear(x, self, bias, **keywords)

    def _fused_moe(self, *arguments: Any, **keywords: Any) -> Any:
        return _sharded_moe(*arguments, **keywords)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("a ShardedWeight serves only as the weight of linear, or as gate_up and down of fused_moe")

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedWeight belongs to its client and cannot be pickled; shard the weight again")

    def __repr__(self) -> str:
        return f"ShardedWeight(shape={self.shape}, dtype={self.dtype}, workers={len(self._shards)})"


def in_worker(
    threads: int, neighbours: int, chosen: dict[str, Any], job: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Run a job with the caller's options, on no more than this worker's share of its machine."""
    chosen = {name: value for name, value in chosen.items() if name != "isa" or value in available_isas()}
    with options(threads=max(1, min(threads, system.usable_cores() // neighbours)), **chosen):
        return job(*arguments, **keywords)


def submit(client: Any, shard: Shard, job: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    now = get_options()
    chosen = {name: now[name] for name in ("isa", "precision", "batch_invariant", "native_f16")}
    # A strict restriction would wait for ever on a worker that has gone.
    where = {"workers": [shard.worker], "allow_other_workers": True, "pure": False}
    return client.submit(in_worker, shard.threads, shard.neighbours, chosen, job, *arguments, **where, **keywords)


def joined(client: Any, fork: Callable[[], list[Any]]) -> list[Any]:
    from distributed import KilledWorker

    try:
        return client.gather(fork())
    except (CancelledError, KilledWorker) as error:
        raise RuntimeError("a worker that held part of the weight is gone; shard the weight again") from error


def _input(x: Any, inner: int, weight: ShardedWeight) -> tuple[Any, Tensor]:
    x = x if isinstance(x, QuantizedArray) else as_array(x, "x")
    if x.shape[-1:] != (inner,):
        raise ValueError(
            f"x has shape {x.shape}, but the sharded weight has shape {weight.shape}; x must be [..., {inner}]"
        )
    return x, Tensor("x", x.shape, x.dtype.name, isinstance(x, QuantizedArray))


def _asked_type(dtype: Any, out: Any) -> str | None:
    return as_destination(out, "out").dtype.name if out is not None else None if dtype is None else dtype_name(dtype)


def _plan_join(
    plan: Plan, steps: _chains.Steps, dtype: Any, default: str, bias: Any, sums: Operand, *operands: Operand
) -> None:
    if sums.dtype.startswith("int"):
        out, compute = plan.result(sums.shape, _checks.result_type(plan, dtype, sums.dtype, [sums.dtype])), sums.dtype
    else:
        out, compute = _chains.result(plan, sums.shape, steps, dtype, default)
    chain = _chains.chain(sums.shape, steps, operands, bias)
    plan.describe(
        elementwise.apply(plan, sums, out, compute, chain), "workers sum their columns; the post-ops run here"
    )


_JOIN = Operator("linear_join", "bias sums post_ops", _plan_join)


def _sharded_linear(
    x: Any, weight: ShardedWeight, bias: Any, post_ops: Any, dtype: Any, out: Any, **keywords: Any
) -> Any:
    if weight._local:
        return linear(x, weight._local, bias, post_ops=post_ops, dtype=dtype, out=out, **keywords)
    if len(weight.shape) != 2:
        raise ValueError(
            f"weight has shape {weight.shape} and is sharded by experts, for fused_moe; linear needs [N, K]"
        )
    (x, side), (steps, operands) = _input(x, weight.shape[1], weight), _chains.resolve(post_ops)
    exact = side.is_small_integer and weight._side.is_small_integer
    default, asked = "float32" if exact else side.float_type, _asked_type(dtype, out)
    whole = exact and bias is None and not steps and asked in (None, "int32", "int64")
    sums = asked if whole else _checks.compute_type(asked or default)
    client = weight._client
    parts = joined(
        client, lambda: [submit(client, s, linear, x, s.pack, dtype=sums, **keywords) for s in weight._shards]
    )
    return call(_JOIN, (steps, dtype, default), out, bias, np.concatenate(parts, -1), *operands)


def _used_slots(x: Any, gate_up: Any, down: Any, ids: np.ndarray, **keywords: Any) -> np.ndarray:
    return expert_slots(x, gate_up, down, ids, **keywords)[ids >= 0]


def _sharded_moe(x: Any, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, **keywords: Any) -> Any:
    gate_up, down = (w._local if isinstance(w, ShardedWeight) and w._local else w for w in (gate_up, down))
    if not isinstance(gate_up, ShardedWeight) and not isinstance(down, ShardedWeight):
        return fused_moe(x, gate_up, down, expert_ids, expert_weights, **keywords)
    places = [[shard[:3] for shard in getattr(weight, "_shards", [])] for weight in (gate_up, down)]
    if places[0] != places[1] or len(gate_up.shape) != 3 or len(down.shape) != 3:
        raise ValueError(
            f"gate_up and down must both be sharded by experts over the same workers, got {gate_up!r} and {down!r}"
        )
    (x, side), ids = _input(x, gate_up.shape[2], gate_up), checked_ids(expert_ids, gate_up.shape[0]).astype(np.int64)
    if ids.shape[:-1] != x.shape[:-1] or not ids.ndim:
        raise ValueError(
            f"x has shape {x.shape}, so expert_ids must be [..., top_k] with its leading axes, got {ids.shape}"
        )
    ending = {name: keywords.pop(name) for name in ("post_ops", "dtype", "out")}
    compute = _checks.compute_type(_asked_type(ending["dtype"], ending["out"]) or side.float_type)
    biases = {}
    for name, weight in (("gate_up_bias", gate_up), ("down_bias", down)):
        if (bias := keywords.pop(name)) is not None:
            biases[name] = as_array(bias, name)
            if biases[name].shape != weight.shape[:2]:
                raise ValueError(f"{name} has shape {biases[name].shape}; it must have shape {weight.shape[:2]}")
    owned = [((ids >= a.start) & (ids < a.stop), a, b) for a, b in zip(gate_up._shards, down._shards, strict=True)]
    owned = [part for part in owned if part[0].any()] or owned[:1]  # one call even so, which checks the arguments

    def fork(mine: np.ndarray, a: Shard, b: Shard) -> Any:
        own = {name: bias[a.start : a.stop] for name, bias in biases.items()}
        arguments = x, a.pack, b.pack, np.where(mine, ids - a.start, -1)
        return submit(gate_up._client, a, _used_slots, *arguments, dtype=compute, **own, **keywords)

    slots = np.zeros((*ids.shape, x.shape[-1]), compute)
    for (mine, *_), values in zip(owned, joined(gate_up._client, lambda: [fork(*part) for part in owned]), strict=True):
        slots[mine] = values
    return reduce_slots(slots, ids, expert_weights, default=side.float_type, **ending)
