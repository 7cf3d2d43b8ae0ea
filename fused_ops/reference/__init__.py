"""Each operator in plain torch, with the signatures of the real ones.

These are slow and check nothing. They compute in float64 and cast at the end.
"""

from fused_ops.reference.aggregate import gin_aggregate, gin_layer, gine_aggregate
from fused_ops.reference.col_sum import col_sum

__all__ = ["col_sum", "gin_aggregate", "gin_layer", "gine_aggregate"]
