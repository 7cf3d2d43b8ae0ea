"""`sort_edges` groups a graph's edges by the row that receives them; see csrc/cpu/views.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import check_edge_index, check_limit
from fused_ops._library import triton_module
from fused_ops.ops._register import library, register_batching, register_kernels

_op = torch.ops.fused_ops.sort_edges.default
_MARK_SPACING = 64


class SortEdges(NamedTuple):
    edge_index: Tensor
    num_rows: int
    num_cols: int
    transposed: bool  # group by source, not by target
    with_ids: bool  # also keep each edge's place in edge_index
    presorted: bool  # they are grouped already, which is checked


def csr_length(num_rows: int, num_edges: int, with_ids: bool) -> int:
    marks = (num_edges + _MARK_SPACING - 1) // _MARK_SPACING
    return num_rows + 1 + marks + num_edges * (2 if with_ids else 1)


def degrees(csr: Tensor, num_rows: int) -> Tensor:
    return csr.narrow(0, 1, num_rows) - csr.narrow(0, 0, num_rows)


def check_csr(csr: Tensor, num_rows: int, num_cols: int, num_edges: int, needs_ids: bool) -> None:
    length = csr.numel()
    if not isinstance(length + num_rows + num_edges, int):
        return  # symbolic sizes are checked when the kernel runs
    with_ids = length == csr_length(num_rows, num_edges, True)
    if (
        (csr.dtype, csr.dim()) != (torch.int32, 1)
        or not csr.is_contiguous()
        or not (with_ids or length == csr_length(num_rows, num_edges, False))
        or (num_edges > 0 and 0 in (num_rows, num_cols))
    ):
        raise ValueError("csr is damaged, or was sorted for a graph of another size")
    if needs_ids and not with_ids:
        raise ValueError("edge weights and features need a csr that was sorted with ids")


def _allocate(args: SortEdges) -> Tensor:
    check_edge_index(args.edge_index)
    num_edges = args.edge_index.shape[1]
    check_limit(num_edges, "edges")
    check_limit(args.num_rows, "nodes")
    check_limit(args.num_cols, "nodes")
    length = csr_length(args.num_rows, num_edges, args.with_ids)
    return args.edge_index.new_empty(length, dtype=torch.int32)


def _launch(args: SortEdges, csr: Tensor) -> None:
    edge_index, num_rows, num_cols, transposed, with_ids, presorted = args
    num_edges = edge_index.shape[1]
    if num_edges == 0:
        csr.zero_()
        return
    axis, size = (0, (num_rows, num_cols)) if transposed else (1, (num_cols, num_rows))
    how = size, num_edges, axis, with_ids, axis if presorted else None, csr.device
    triton_module("sort_edges").sorter(*how).sort(edge_index, csr)


register_kernels(_op, SortEdges, _allocate, _launch)
register_batching(_op, SortEdges, {})
_torch.merge_traced_calls(_op, library)
