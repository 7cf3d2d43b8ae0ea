"""The operators that group a graph's edges by the row that receives them; see csrc/views.h."""

import torch
from torch import Tensor

from fused_ops._torch import tracers
from fused_ops.ops.operator import Operator
from fused_ops.ops.register import library, register

_ops = torch.ops.fused_ops
_MARK_SPACING = 64


def csr_length(num_rows: int, num_edges: int, with_ids: bool) -> int:
    marks = (num_edges + _MARK_SPACING - 1) // _MARK_SPACING
    return num_rows + 1 + marks + num_edges * (2 if with_ids else 1)


def degrees(csr: Tensor, num_rows: int) -> Tensor:
    return csr.narrow(0, 0, num_rows + 1).diff()


@register(_ops.sort_edges.default)
class SortEdges(Operator):
    edge_index: Tensor
    num_rows: int
    num_cols: int
    transposed: bool  # group by source, not by target
    with_ids: bool  # also keep each edge's place in edge_index
    presorted: bool  # they are grouped already, which is checked

    def allocate(self) -> Tensor:
        length = csr_length(self.num_rows, self.edge_index.shape[1], self.with_ids)
        return self.edge_index.new_empty(length, dtype=torch.int32)


tracers.merge_traced_calls(SortEdges.op, library)


@register(_ops.snapshot_edges.default)
class SnapshotEdges(Operator):
    """An int32 copy of the edges, and the csr of that very copy, by target."""

    edge_index: Tensor
    num_src: int
    num_dst: int
    with_ids: bool
    presorted: bool

    result_names = "snapshot", "csr"

    def allocate(self) -> tuple[Tensor, Tensor]:
        edges = self.edge_index
        length = csr_length(self.num_dst, edges.shape[1], self.with_ids)
        snapshot = edges.new_empty(edges.shape, dtype=torch.int32)
        return snapshot, snapshot.new_empty(length)
