"""The gradient of edge features: a gather of node rows through the ReLU's gate."""

import math

import triton.language as tl
from torch import Tensor

from triton_ops.launch import Kernel, ceil_div
from triton_ops.tiles import (
    addresses,
    in_range,
    load_rows,
    needs_float64,
    store_rounded,
    tile_shape,
    view_matrices,
    with_dense_rows,
)

_LONG_SUM = 256  # which would drift in float32
_WARPS = 4
_ACCESSES = 2  # for each thread and operand


@Kernel
def _edge_gate(
    x: tl.tensor,
    gate_x: tl.tensor,
    gate_attr: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    gate_index: tl.tensor,
    index_stride: tl.tensor,
    gate_index_stride: tl.tensor,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_gate_rows: tl.tensor,
    vectors: tl.tensor,
    summed: tl.tensor,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    groups, tiles = tl.cdiv(num_edges, ROWS), tl.cdiv(vectors * VEC, COLS)
    cols = tl.program_id(0) % tiles * COLS + tl.arange(0, COLS)[None, :]
    group = tl.program_id(0) // tiles
    batch, edge = (
        group // groups,
        (group % groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
    )
    live = edge < num_edges

    row = tl.load(index + edge * index_stride, live, other=0)
    valid = in_range(row, num_rows)
    if gate_x is not None:
        gate_row = tl.load(gate_index + edge * gate_index_stride, live, other=0)
        valid &= in_range(gate_row, num_gate_rows)
    mask = live & valid & (cols < vectors * VEC)

    sums = tl.zeros((ROWS, COLS), tl.float64 if DOUBLE else tl.float32)
    for part in range(summed):
        source = batch * summed + part
        value = load_rows(x, source, row, cols, mask, VEC, DOUBLE)
        if gate_x is not None:
            gate = load_rows(gate_x, source, gate_row, cols, mask, VEC, DOUBLE)
            gate += load_rows(gate_attr, source, edge, cols, mask, VEC, DOUBLE)
            value = tl.where(gate <= 0, 0, value)
        sums += value
    store_rounded(addresses(out, batch, edge, cols, VEC), sums, mask)
    tl.device_assert(valid | ~live, "an edge names a node that is not a row of the features")


def edge_gate(
    x: Tensor,
    index: Tensor,
    gate_x: Tensor | None,
    gate_index: Tensor | None,
    gate_attr: Tensor | None,
    out: Tensor,
) -> None:
    """Fills `out` [..., E, F], which is not empty; see `fused_ops::edge_gate`."""
    num_edges, width = out.shape[-2:]
    batches = math.prod(out.shape[:-2])
    summed = math.prod(x.shape[:-2]) // batches
    vec, matrices = view_matrices(with_dense_rows(x), gate_x, gate_attr, out)
    rows, cols = tile_shape(width, vec, _WARPS * _ACCESSES)
    _edge_gate(
        batches * ceil_div(num_edges, rows) * ceil_div(width, cols),
        (*matrices, index, gate_index),
        (
            index.stride(0),
            0 if gate_index is None else gate_index.stride(0),
            num_edges,
            x.shape[-2],
            0 if gate_x is None else gate_x.shape[-2],
            width // vec,
            summed,
        ),
        VEC=vec,
        ROWS=rows,
        COLS=cols,
        DOUBLE=summed > _LONG_SUM or needs_float64(x, gate_x, gate_attr, out),
        num_warps=_WARPS,
    )
