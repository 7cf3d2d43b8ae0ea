"""Fast, accurate and repeatable operators and training steps for graph networks in PyTorch.

Importing the package registers the operators under `torch.ops.fused_ops`.
"""

from fused_ops._library import cpu_capability, library_path, save_kernels  # isort: skip (it checks torch's version first)
from fused_ops import reference
from fused_ops.explaining import explain
from fused_ops.graph import Graph
from fused_ops.ops import (
    aggregate_heads,
    batch_norm,
    col_sum,
    dot_scores,
    edge_softmax,
    gat_scores,
    gatv2_scores,
    gin_aggregate,
    gin_layer,
    gine_aggregate,
    lookup,
    pool,
)
from fused_ops.pyg import patch
from fused_ops.pyg.loader import DataLoader
from fused_ops.replay import capture
from fused_ops.unpatching import unpatch

__all__ = [
    "DataLoader",
    "Graph",
    "aggregate_heads",
    "batch_norm",
    "capture",
    "col_sum",
    "cpu_capability",
    "dot_scores",
    "edge_softmax",
    "explain",
    "gat_scores",
    "gatv2_scores",
    "gin_aggregate",
    "gin_layer",
    "gine_aggregate",
    "library_path",
    "lookup",
    "patch",
    "pool",
    "reference",
    "save_kernels",
    "unpatch",
]
