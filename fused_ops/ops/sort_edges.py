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


def _allocate(args: SortEdges) -> Tensor:
    check_edge_index(args.edge_index)
    num_edges = args.edge_index.shape[1]
    check_limit(num_edges, "edges")
    check_limit(args.num_rows, "nodes")
    check_limit(args.num_cols, "nodes")
    length = csr_length(args.num_rows, num_edges, args.with_ids)
    return args.edge_index.new_empty(length, dtype=torch.int32)


def _launch(args: SortEdges, csr: Tensor) -> None:
    if args.edge_index.shape[1] == 0:
        csr.zero_()
        return
    results: tuple[Tensor | None, Tensor | None]
    if args.transposed:
        axis, size, results = 0, (args.num_rows, args.num_cols), (None, csr)
    else:
        axis, size, results = 1, (args.num_cols, args.num_rows), (csr, None)
    triton_module("sort_edges").sort_edges(
        args.edge_index, size, *results, args.with_ids, axis if args.presorted else None
    )


register_kernels(_op, SortEdges, _allocate, _launch)
register_batching(_op, SortEdges, {})
_torch.merge_traced_calls(_op, library)
