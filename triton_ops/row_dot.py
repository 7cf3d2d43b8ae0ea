"""Dot products of pairs of rows: the gradients of edge weights and of eps."""

import triton
import triton.language as tl

from triton_ops.edge_gate import through_gate
from triton_ops.tiles import (
    in_range,
    load_rows,
)


@triton.jit
def row_dot(
    a: tl.tensor,
    b: tl.tensor,
    attr: tl.tensor,
    gate_x: tl.tensor,
    gate_attr: tl.tensor,
    gate_best: tl.tensor,
    gate_weight: tl.tensor,
    out: tl.tensor,
    a_index: tl.tensor,
    b_index: tl.tensor,
    a_index_stride: tl.tensor,
    b_index_stride: tl.tensor,
    num_pairs: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    vectors: tl.tensor,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DOUBLE: tl.constexpr,
    RELU: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    groups = tl.cdiv(num_pairs, ROWS)
    batch = tl.program_id(0) // groups
    pair = (tl.program_id(0) % groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = pair < num_pairs
    if a_index is None:
        a_row, b_row = pair, pair
    else:
        a_row = tl.load(a_index + pair * a_index_stride, live, other=0)
        b_row = tl.load(b_index + pair * b_index_stride, live, other=0)
    valid = live & in_range(a_row, a_rows) & in_range(b_row, b_rows)

    sums = tl.zeros((ROWS, COLS), tl.float64 if DOUBLE else tl.float32)
    for tile in range(tl.cdiv(vectors * VEC, COLS)):
        cols = tile * COLS + tl.arange(0, COLS)[None, :]
        mask = valid & (cols < vectors * VEC)
        left = load_rows(a, batch, a_row, cols, mask, VEC, DOUBLE)
        right = load_rows(b, batch, b_row, cols, mask, VEC, DOUBLE)
        if attr is not None:
            right += load_rows(attr, batch, pair, cols, mask, VEC, DOUBLE)
        product = left * right
        if gate_x is not None:
            place = batch, pair, a_row, b_row, valid, cols, mask
            product = through_gate(
                product, gate_x, gate_attr, gate_weight, gate_best, place, RELU, BY_ROW, VEC
            )
        sums += product
    tl.store(out + batch.to(tl.int64) * num_pairs + pair, tl.sum(sums, 1, keep_dims=True), live)
    tl.device_assert(valid | ~live, "an edge names a node that is not a row of the features")
