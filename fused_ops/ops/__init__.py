"""The mechanism that registers operators, and one module for each of them."""

from fused_ops.ops import edge_gate, gather_segments, row_dot  # noqa: F401 (registers them)
from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.gin_aggregate import gin_aggregate, gine_aggregate
from fused_ops.ops.gin_layer import gin_layer

__all__ = ["col_sum", "gin_aggregate", "gin_layer", "gine_aggregate"]
