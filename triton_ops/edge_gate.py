"""The gradient of edge features: a gather of node rows through a gate."""

import triton
import triton.language as tl

from triton_ops.reductions import pass_gate
from triton_ops.tiles import (
    addresses,
    in_range,
    load_rows,
    store_rounded,
)


@triton.jit
def through_gate(
    value: tl.tensor,
    x: tl.tensor,
    attr: tl.tensor,
    weight: tl.tensor,
    best: tl.tensor,
    place: tl.tuple,
    RELU: tl.constexpr,
    BY_ROW: tl.constexpr,
    VEC: tl.constexpr,
) -> tl.tensor:
    """Reads a gate's operands for a tile of edges, and zeroes `value` where it is closed."""
    batch, edge, row, col, valid, cols, mask = place
    DOUBLE: tl.constexpr = value.dtype == tl.float64
    source, target = row if BY_ROW else col, col if BY_ROW else row
    return pass_gate(
        value,
        load_rows(x, batch, source, cols, mask, VEC, DOUBLE),
        None if attr is None else load_rows(attr, batch, edge, cols, mask, VEC, DOUBLE),
        None if weight is None else load_rows(weight, batch, edge, edge * 0, valid, 1, DOUBLE),
        None if best is None else load_rows(best, batch, target, cols, mask, VEC, DOUBLE),
        RELU,
    )


@triton.jit
def edge_gate(
    x: tl.tensor,
    out: tl.tensor,
    gate_x: tl.tensor,
    gate_attr: tl.tensor,
    gate_best: tl.tensor,
    weight: tl.tensor,
    gate_weight: tl.tensor,
    row_index: tl.tensor,
    col_index: tl.tensor,
    row_index_stride: tl.tensor,
    col_index_stride: tl.tensor,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    vectors: tl.tensor,
    summed: tl.tensor,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DOUBLE: tl.constexpr,
    LONG: tl.constexpr,
    RELU: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    groups, tiles = tl.cdiv(num_edges, ROWS), tl.cdiv(vectors * VEC, COLS)
    cols = tl.program_id(0) % tiles * COLS + tl.arange(0, COLS)[None, :]
    group = tl.program_id(0) // tiles
    batch = group // groups
    edge = (group % groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = edge < num_edges

    row = tl.load(row_index + edge * row_index_stride, live, other=0)
    valid, col = live & in_range(row, num_rows), row
    if col_index is not None:
        col = tl.load(col_index + edge * col_index_stride, live, other=0)
        valid &= in_range(col, num_cols)
    mask = valid & (cols < vectors * VEC)

    sums = tl.zeros((ROWS, COLS), tl.float64 if DOUBLE or LONG else tl.float32)
    for part in range(summed):
        source = batch * summed + part
        value = load_rows(x, source, row, cols, mask, VEC, DOUBLE)
        if weight is not None:
            value *= load_rows(weight, source, edge, edge * 0, valid, 1, DOUBLE)
        if gate_x is not None:
            place = source, edge, row, col, valid, cols, mask
            value = through_gate(
                value, gate_x, gate_attr, gate_weight, gate_best, place, RELU, BY_ROW, VEC
            )
        sums += value
    store_rounded(addresses(out, batch, edge, cols, VEC), sums, mask)
    tl.device_assert(valid | ~live, "an edge names a node that is not a row of the features")
