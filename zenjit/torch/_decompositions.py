"""Which operators PyTorch takes apart before zenjit sees them."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from ._model import name_of
from ._table import LOWERINGS

# Beside those that lead to PyTorch's core operators. A release may lack some.
_MORE = """_adaptive_avg_pool2d adaptive_max_pool2d _addmm_activation addmv _batch_norm_no_update native_batch_norm
    _native_batch_norm_legit_functional _batch_norm_with_update_functional dist logsumexp narrow_copy permute_copy
    unbind_copy view_copy"""


@cache
def table() -> dict[Any, Any]:
    core = core_aten_decompositions()
    more = get_decompositions(
        [getattr(torch.ops.aten, name) for name in _MORE.split() if hasattr(torch.ops.aten, name)]
    )
    return {op: function for op, function in (*core.items(), *more.items()) if name_of(op) not in LOWERINGS}
