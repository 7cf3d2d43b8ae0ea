"""The mechanism that registers operators, and one module for each of them."""

from fused_ops.ops import (  # noqa: F401 (registers them)
    aggregate_lookup,
    edge_grads,
    gather_segments,
    head_terms,
    row_dot,
)
from fused_ops.ops.attention import (
    aggregate_heads,
    dot_scores,
    edge_softmax,
    gat_scores,
    gatv2_scores,
)
from fused_ops.ops.batch_norm import batch_norm
from fused_ops.ops.col_sum import col_sum
from fused_ops.ops.gin_aggregate import gin_aggregate, gine_aggregate
from fused_ops.ops.gin_layer import gin_layer
from fused_ops.ops.lookup import lookup
from fused_ops.ops.pool import pool

__all__ = [
    "aggregate_heads",
    "batch_norm",
    "col_sum",
    "dot_scores",
    "edge_softmax",
    "gat_scores",
    "gatv2_scores",
    "gin_aggregate",
    "gin_layer",
    "gine_aggregate",
    "lookup",
    "pool",
]
