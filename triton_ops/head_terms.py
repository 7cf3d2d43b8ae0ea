"""The two terms that each node gives to GAT's scores, and their gradients; see csrc/attention.h."""

import triton
import triton.language as tl

from triton_ops.tiles import addresses, load_rows, store_rounded


@triton.jit
def dot_heads(
    x: tl.tensor,
    att_src: tl.tensor,
    att_dst: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tensor,
    vectors: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head = tl.program_id(0) % heads
    row = (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    src_sums = tl.zeros((ROWS, COLS), src.dtype.element_ty)
    dst_sums = tl.zeros((ROWS, COLS), src.dtype.element_ty)
    for tile in range(tl.cdiv(vectors * VEC, COLS)):
        cols = tile * COLS + tl.arange(0, COLS)[None, :]
        inside = cols < vectors * VEC
        features = load_rows(x, head, row, cols, inside & (row < num_rows), VEC, DOUBLE)
        src_sums += features * load_rows(att_src, head, head * 0, cols, inside, VEC, DOUBLE)
        dst_sums += features * load_rows(att_dst, head, head * 0, cols, inside, VEC, DOUBLE)
    tl.store(src + row * heads + head, tl.sum(src_sums, 1, keep_dims=True), row < num_rows)
    tl.store(dst + row * heads + head, tl.sum(dst_sums, 1, keep_dims=True), row < num_rows)


@triton.jit
def spread_terms(
    x: tl.tensor,
    att_src: tl.tensor,
    att_dst: tl.tensor,
    grad_src: tl.tensor,
    grad_dst: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tensor,
    vectors: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    head, chunk = tl.program_id(0) % heads, (tl.program_id(0) // heads).to(tl.int64)
    width = vectors * VEC
    for tile in range(tl.cdiv(width, COLS)):
        cols = tile * COLS + tl.arange(0, COLS)[None, :]
        src_row = load_rows(att_src, head, head * 0, cols, cols < width, VEC, DOUBLE)
        dst_row = load_rows(att_dst, head, head * 0, cols, cols < width, VEC, DOUBLE)
        src_sums = tl.zeros((ROWS, COLS), shares.dtype.element_ty)
        dst_sums = tl.zeros((ROWS, COLS), shares.dtype.element_ty)
        for step in range(0, CHUNK, ROWS):
            row = chunk * CHUNK + step + tl.arange(0, ROWS)[:, None]
            mask = (row < num_rows) & (cols < width)
            features = load_rows(x, head, row, cols, mask, VEC, DOUBLE)
            src = tl.load(grad_src + row * heads + head, row < num_rows, other=0.0)
            dst = tl.load(grad_dst + row * heads + head, row < num_rows, other=0.0)
            grad = src * src_row + dst * dst_row
            store_rounded(addresses(grad_x, head, row, cols, VEC), grad, mask)
            src_sums += src * features
            dst_sums += dst * features
        share = shares + (chunk * 2 * heads + head) * width + cols
        tl.store(share, tl.sum(src_sums, 0, keep_dims=True), cols < width)
        tl.store(share + heads * width, tl.sum(dst_sums, 0, keep_dims=True), cols < width)
