"""The operators of experts."""

from .grouped import group_matmul, matmul_chain
from .moe import fused_moe, gated_mlp, route

__all__ = ["fused_moe", "gated_mlp", "group_matmul", "matmul_chain", "route"]
