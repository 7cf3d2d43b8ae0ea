"""Dot products of pairs of rows: the gradients of edge weights and of eps."""

import triton.language as tl
from torch import Tensor

from triton_ops.edge_gate import through_gate
from triton_ops.launch import Kernel, Launch, ceil_div, layout_key, layout_of, once_per
from triton_ops.tiles import (
    NO_GATE,
    Gate,
    as_batches,
    as_column,
    column_layout,
    in_range,
    load_rows,
    needs_float64,
    tile_shape,
    view_matrices,
)

_WARPS = 4
_ACCESSES = 2  # for each thread and operand


@Kernel
def _row_dot(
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


def row_dot(
    a: Tensor,
    b: Tensor,
    a_index: Tensor | None,
    b_index: Tensor | None,
    out: Tensor,
    attr: Tensor | None = None,
    gate: Gate = NO_GATE,
) -> None:
    """Fills `out` [..., pairs], which is not empty; see `fused_ops::weight_grad`."""
    gate_x, gate_attr, gate_weight, relu, gate_best, by_row = gate
    given = a, b, attr, gate_x, gate_attr, gate_best, as_column(gate_weight)
    tensors = given if a.dim() < 4 else [it if it is None else as_batches(it) for it in given]
    launch, rows, vectors = _prepare(out, a_index, b_index, (a.shape[-1], relu, by_row), *tensors)
    strides = [0 if index is None else index.stride(0) for index in (a_index, b_index)]
    num_pairs = out.shape[-1]
    programs = out.numel() // num_pairs * ceil_div(num_pairs, rows)
    sizes = *strides, num_pairs, a.shape[-2], b.shape[-2], vectors
    launch(programs, sizes, *tensors, out, a_index, b_index)


@once_per(layout_key)
def _prepare(
    out: Tensor,
    a_index: Tensor | None,
    b_index: Tensor | None,
    options: tuple[int, bool, bool],
    *tensors: Tensor | None,
) -> tuple[Launch, int, int]:
    width, relu, by_row = options
    vec, matrices = view_matrices(*tensors[:-1])
    rows, cols = tile_shape(width, vec, _WARPS * _ACCESSES)
    plain = map(layout_of, (out, a_index, b_index))
    launch = Launch(
        _row_dot,
        [*map(layout_of, matrices), column_layout(tensors[-1]), *plain],
        VEC=vec,
        ROWS=rows,
        COLS=cols,
        DOUBLE=needs_float64(out),
        RELU=relu,
        BY_ROW=by_row,
        num_warps=_WARPS,
    )
    return launch, rows, width // vec
