"""Each operator in plain torch, with the signatures of the real ones.

These are slow and check nothing. They compute in float64 and cast at the end.
"""

from fused_ops.reference.aggregate import gin_aggregate, gin_layer, gine_aggregate
from fused_ops.reference.batch_norm import batch_norm
from fused_ops.reference.col_sum import col_sum
from fused_ops.reference.lookup import lookup
from fused_ops.reference.pool import pool

__all__ = [
    "batch_norm",
    "col_sum",
    "gin_aggregate",
    "gin_layer",
    "gine_aggregate",
    "lookup",
    "pool",
]
