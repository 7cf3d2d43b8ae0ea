"""Dot products of pairs of rows: the gradients of edge weights and of eps."""

import triton.language as tl
from torch import Tensor

from triton_ops.launch import Kernel, Launch, ceil_div, layout_key, layout_of, once_per
from triton_ops.tiles import (
    as_batches,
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
    valid = in_range(a_row, a_rows) & in_range(b_row, b_rows)

    sums = tl.zeros((ROWS, COLS), tl.float64 if DOUBLE else tl.float32)
    for tile in range(tl.cdiv(vectors * VEC, COLS)):
        cols = tile * COLS + tl.arange(0, COLS)[None, :]
        mask = live & valid & (cols < vectors * VEC)
        left = load_rows(a, batch, a_row, cols, mask, VEC, DOUBLE)
        sums += left * load_rows(b, batch, b_row, cols, mask, VEC, DOUBLE)
    tl.store(out + batch.to(tl.int64) * num_pairs + pair, tl.sum(sums, 1, keep_dims=True), live)
    tl.device_assert(valid | ~live, "an edge names a node that is not a row of the features")


def row_dot(
    a: Tensor, b: Tensor, a_index: Tensor | None, b_index: Tensor | None, out: Tensor
) -> None:
    """Fills `out` [..., pairs], which is not empty; see `fused_ops::row_dot`."""
    a, b, num_pairs = as_batches(a), as_batches(b), out.shape[-1]
    launch, rows, vectors = _prepare(a, b, out, a_index, b_index, a.shape[-1])
    strides = [0 if index is None else index.stride(0) for index in (a_index, b_index)]
    programs = out.numel() // num_pairs * ceil_div(num_pairs, rows)
    sizes = *strides, num_pairs, a.shape[-2], b.shape[-2], vectors
    launch(programs, sizes, a, b, out, a_index, b_index)


@once_per(layout_key)
def _prepare(
    a: Tensor, b: Tensor, out: Tensor, a_index: Tensor | None, b_index: Tensor | None, width: int
) -> tuple[Launch, int, int]:
    vec, matrices = view_matrices(a, b)
    rows, cols = tile_shape(width, vec, _WARPS * _ACCESSES)
    layouts = [layout_of(it) for it in (*matrices, out, a_index, b_index)]
    double = needs_float64(out)
    launch = Launch(
        _row_dot, layouts, VEC=vec, ROWS=rows, COLS=cols, DOUBLE=double, num_warps=_WARPS
    )
    return launch, rows, width // vec
