"""The forms in which a PyG layer is given its graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from fused_ops import _torch
from fused_ops._checks import check_edge_index
from fused_ops.graph import Edges, Graph
from fused_ops.ops.gin_aggregate import Nodes
from fused_ops.pyg import recent


class Adjacency(NamedTuple):
    graph: Tensor | Graph
    transposed: bool  # messages go from row 1 of the edge_index to row 0
    size: Any  # as (sources, targets) of the messages
    sorted_axis: int | None = None
    weight: Tensor | None = None
    owner: Tensor | None = None  # the caller's tensor, where `graph` was computed from it
    stamp: Any = None  # changes with the writes that the owner's version does not show

    def edges(self, layer: MessagePassing, nodes: Nodes, with_ids: bool) -> Edges:
        graph = self.graph
        if isinstance(graph, Graph):
            return graph._edges(self.transposed, nodes.needs_transpose())
        size = nodes.size[::-1] if self.transposed else nodes.size
        how = size, self.transposed, with_ids, self.sorted_axis
        if not recent.can_remember(graph):
            return Edges.sort(graph, *how)
        owner = graph if self.owner is None else self.owner
        return recent.recall(layer, graph, owner, self.stamp, *how).edges(nodes.needs_transpose())


def read_adjacency(layer: MessagePassing, given: Any, size: Any, mean: bool) -> Adjacency:
    """Raises TypeError or ValueError for what only PyG can handle."""
    transposed = layer.flow == "target_to_source"
    sorted_axis = stamp = None
    if isinstance(given, EdgeIndex):
        size = given.sparse_size()
        sorted_axis = 0 if given.is_sorted_by_row else 1 if given.is_sorted_by_col else None
        stamp, given = _stamp(given), given.as_tensor()
    elif isinstance(given, Tensor) and given.layout != torch.strided:
        return _read_sparse(layer, given, mean)
    elif not isinstance(given, Graph):
        check_edge_index(given)
    if size is not None and not isinstance(size, (tuple, list)):
        raise TypeError("size is not a pair")
    size = size[::-1] if transposed and size else size
    return Adjacency(given, transposed, size, sorted_axis, stamp=stamp)


def _stamp(tensor: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() else _torch.version(tensor)


def _read_sparse(layer: MessagePassing, adj_t: Tensor, mean: bool) -> Adjacency:
    if not layer.fuse or layer.flow != "source_to_target":
        raise ValueError("this layer does not take a sparse adj_t as a matrix product")
    if torch.compiler.is_exporting():
        raise ValueError("export cannot see the entries of a sparse adj_t")
    if (layer.aggr == "mean") != mean or layer.aggr not in ("add", "sum", "mean"):
        raise ValueError("aggr, which PyG reads for a sparse adj_t, is not its aggregation module")
    if adj_t.dim() != 2 or adj_t.layout not in (torch.sparse_csr, torch.sparse_coo):
        raise ValueError("adj_t is not a two-dimensional CSR or COO matrix")
    if adj_t.layout == torch.sparse_coo:
        adj_t = adj_t.coalesce()
        edge_index = owner = adj_t.indices()
        stamp = None
    else:
        owner, rowptr = adj_t.col_indices(), adj_t.crow_indices()
        stamp = None if torch.compiler.is_compiling() else (rowptr.data_ptr(), _stamp(rowptr))
        rows = torch.repeat_interleave(rowptr.diff(), output_size=owner.numel())
        edge_index = torch.stack((rows, owner))
    weight = adj_t.values().clone()  # Dynamo fails on a view of a sparse tensor
    return Adjacency(edge_index, True, adj_t.shape[::-1], 0, weight, owner, stamp)
