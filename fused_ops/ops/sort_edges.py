"""The operators that group a graph's edges by the row that receives them; see csrc/cpu/views.h."""

import torch
from torch import Tensor

from fused_ops._checks import Refusal, check_edge_index, check_limit, check_tensor, require
from fused_ops._library import triton_module
from fused_ops._torch import tracers
from fused_ops.ops.operator import Operator
from fused_ops.ops.register import library, register

_ops = torch.ops.fused_ops
_MARK_SPACING = 64


def csr_length(num_rows: int, num_edges: int, with_ids: bool) -> int:
    marks = (num_edges + _MARK_SPACING - 1) // _MARK_SPACING
    return num_rows + 1 + marks + num_edges * (2 if with_ids else 1)


def degrees(csr: Tensor, num_rows: int) -> Tensor:
    return csr.narrow(0, 1, num_rows) - csr.narrow(0, 0, num_rows)


def check_csr(
    csr: Tensor, device: torch.device, num_rows: int, num_cols: int, num_edges: int, needs_ids: bool
) -> Refusal | None:
    if refusal := check_tensor("csr", csr, device):
        return refusal
    ids = csr.numel() - csr_length(num_rows, num_edges, False)
    if not isinstance(ids + num_cols, int):
        return None  # symbolic sizes are checked when the kernel runs
    if (num_rows | num_cols) >> 31:
        return _check_nodes(num_rows, num_cols)
    if (
        csr.dtype is not torch.int32
        or csr.dim() != 1
        or not csr.is_contiguous()
        or ids not in (0, num_edges)
        or (num_edges > 0 and 0 in (num_rows, num_cols))
    ):
        return Refusal("csr is damaged, or was sorted for a graph of another size")
    if needs_ids and ids != num_edges:
        return Refusal("edge weights and features need a csr that was sorted with ids")
    return None


def _check_nodes(num_rows: int, num_cols: int) -> Refusal | None:
    return check_limit(num_rows, "nodes") or check_limit(num_cols, "nodes")


@register(_ops.sort_edges.default)
class SortEdges(Operator):
    edge_index: Tensor
    num_rows: int
    num_cols: int
    transposed: bool  # group by source, not by target
    with_ids: bool  # also keep each edge's place in edge_index
    presorted: bool  # they are grouped already, which is checked

    def allocate(self) -> Tensor:
        require(check_edge_index(self.edge_index) or _check_nodes(self.num_rows, self.num_cols))
        length = csr_length(self.num_rows, self.edge_index.shape[1], self.with_ids)
        return self.edge_index.new_empty(length, dtype=torch.int32)

    def launch(self, csr: Tensor, snapshot: Tensor | None = None) -> None:
        how = self.num_rows, self.num_cols, self.transposed, self.with_ids, self.presorted
        triton_module("sort_edges").sort_edges(self.edge_index, *how, csr, snapshot)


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
        csr = self._sort().allocate()
        return csr.new_empty(size=self.edge_index.shape), csr

    def launch(self, snapshot: Tensor, csr: Tensor) -> None:
        self._sort().launch(csr, snapshot)

    def _sort(self) -> SortEdges:
        size = self.num_dst, self.num_src
        return SortEdges(self.edge_index, *size, False, self.with_ids, self.presorted)


@register(_ops.follow_edges.default)
class FollowEdges(Operator):
    """Redoes a snapshot and its csrs if `edge_index` differs, which only the GPU finds out."""

    edge_index: Tensor
    snapshot: Tensor
    csr: Tensor
    csr_t: Tensor | None
    num_src: int
    num_dst: int
    with_ids: bool

    result_names = ()

    def allocate(self) -> None:
        edges, with_ids = self.edge_index, self.with_ids
        require(check_edge_index(edges) or _check_nodes(self.num_src, self.num_dst))
        num_edges, device = edges.shape[1], edges.get_device()
        for held, length in (
            (self.snapshot, 2 * num_edges),
            (self.csr, csr_length(self.num_dst, num_edges, with_ids)),
            (self.csr_t, csr_length(self.num_src, num_edges, with_ids)),
        ):
            if held is not None and not (
                held.numel() == length
                and held.dtype is torch.int32
                and held.get_device() == device
                and held.is_contiguous()
                and held.storage_offset() == 0
            ):
                raise ValueError("snapshot, csr and csr_t must come from edges of these sizes")

    def launch(self) -> None:
        held, size = (self.snapshot, self.csr, self.csr_t), (self.num_src, self.num_dst)
        triton_module("sort_edges").follow_edges(self.edge_index, *held, *size, self.with_ids)
