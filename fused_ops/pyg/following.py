"""Edges that a patched model sorted for itself, with a snapshot that tells when they change."""

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import check_limit
from fused_ops._library import triton_module
from fused_ops.graph import Edges, snapshot
from fused_ops.ops.sort_edges import csr_length

_same_edges = torch.ops.fused_ops.same_edges.default


class FollowingGraph:
    """On the CPU. The arguments are those of `Edges.sort`."""

    def __init__(
        self,
        edge_index: Tensor,
        size: tuple[int, int],
        transposed: bool,
        with_ids: bool,
        sorted_axis: int | None,
    ) -> None:
        self._size, self._with_ids, self._sorted_axis = size, with_ids, sorted_axis
        self._edges = self._take(edge_index, transposed)

    def edges(self, for_backward: bool) -> Edges:
        kept, csr, csr_t, num_rows, transposed = self._edges
        if for_backward and csr_t is None:
            self._edges = Edges(kept, csr, self._sort(kept, not transposed), num_rows, transposed)
        return self._edges

    def follow(self, edge_index: Tensor) -> bool:
        """Compares the contents, and returns whether this graph now holds those edges."""
        return _same_edges(edge_index, self._edges.edge_index)

    def _take(self, edge_index: Tensor, transposed: bool) -> Edges:
        csr = self._sort(edge_index, transposed)  # which checks the indices, before they narrow
        return Edges(snapshot(edge_index), csr, None, self._size[not transposed], transposed)

    def _sort(self, edge_index: Tensor, transposed: bool) -> Tensor:
        return Edges.sort(edge_index, self._size, transposed, self._with_ids, self._sorted_axis).csr


class FollowingGpuGraph(FollowingGraph):
    """For at least one edge. The host cannot learn the result of a comparison without waiting, so
    the GPU sorts again if it must, and a bad index ends in a device assertion."""

    def follow(self, edge_index: Tensor) -> bool:
        kept, csr, csr_t, _, _ = self._edges
        self._sorter.follow(edge_index, csr, csr_t, kept)
        return True

    def _take(self, edge_index: Tensor, transposed: bool) -> Edges:
        check_limit(edge_index.shape[1], "edges")
        check_limit(max(self._size), "nodes")
        kept = edge_index.new_empty(size=edge_index.shape, dtype=torch.int32)
        csr = self._sort(edge_index, transposed, kept)
        return Edges(kept, csr, None, self._size[not transposed], transposed)

    def _sort(self, edge_index: Tensor, transposed: bool, kept: Tensor | None = None) -> Tensor:
        with _torch.profiled("fused_ops::sort_edges"):
            size, num_edges, axis = self._size, edge_index.shape[1], 0 if transposed else 1
            length = csr_length(size[axis], num_edges, self._with_ids)
            csr = edge_index.new_empty(length, dtype=torch.int32)
            how = size, num_edges, axis, self._with_ids, self._sorted_axis, csr.device
            sorter = triton_module("sort_edges").sorter(*how)
            sorter.sort(edge_index, csr, kept)
        if kept is not None:
            self._sorter = sorter
        return csr
