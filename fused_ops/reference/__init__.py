"""Each operator in plain torch, with the signatures of the real ones.

These are slow and check nothing. They compute in float64 and cast at the end.
"""

from fused_ops.reference.aggregate import gin_aggregate, gin_layer, gine_aggregate
from fused_ops.reference.attention import (
    aggregate_heads,
    dot_scores,
    edge_softmax,
    gat_scores,
    gatv2_scores,
)
from fused_ops.reference.batch_norm import batch_norm
from fused_ops.reference.col_sum import col_sum
from fused_ops.reference.lookup import lookup
from fused_ops.reference.pool import pool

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
