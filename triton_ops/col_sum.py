"""The two-pass column sum. One kernel serves both passes; sizes and `ks` are run-time arguments."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.tiles import store_rounded, sum_in_pairs

# An accumulator takes this many terms before it is folded into the float64 total.
_BLOCK_STEPS = tl.constexpr(8)


@triton.jit
def sum_chunks(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ks: tl.tensor,
    width: tl.tensor,
    lines: tl.tensor,
    lead: tl.tensor,
    tail: tl.tensor,
    DENSE_AXIS: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    DOUBLE: tl.constexpr,
    OVERLAP: tl.constexpr,
    RELEASE: tl.constexpr,
) -> None:
    """Sums each chunk of `ks` rows of x[line] into out[line, chunk].

    With dense columns the window starts `lead` columns early, on an aligned address, and ends on
    one too; `tail` elements follow `rows`, where such a window would leave the tensor.
    """
    data, line_stride, row_stride, col_stride = x
    integral: tl.constexpr = data.dtype.element_ty.is_int()
    SUM: tl.constexpr = tl.int64 if integral else tl.float64 if DOUBLE else tl.float32
    # Sums of 16-bit values have bits to spare in float32, and their threads no registers.
    TOTAL: tl.constexpr = tl.float64 if data.dtype.element_ty == tl.float32 else SUM

    tiles = tl.cdiv(lead + width, COLS)
    cols = tl.program_id(0) % tiles * COLS + tl.arange(0, COLS)
    line = (tl.program_id(0) // tiles % lines).to(tl.int64)
    chunk = (tl.program_id(0) // tiles // lines).to(tl.int64)
    data += line * line_stride * VEC
    row = tl.arange(0, ROWS)[:, None]
    first, count = chunk * ks, tl.minimum(ks, rows - chunk * ks).to(ks.dtype)
    readable = cols < width
    if DENSE_AXIS == 1:
        row_step, offsets = row_stride.to(tl.int64) * VEC, cols
        readable = cols < tl.cdiv(lead + width, VEC) * VEC
    elif DENSE_AXIS == 0:
        row_step, offsets = 1, cols.to(tl.int64) * col_stride * VEC
        first, count = first // VEC * VEC, count // VEC * VEC
    else:
        row_step, offsets = row_stride.to(tl.int64), cols.to(tl.int64) * col_stride
    pointers = data + (first + row) * row_step + offsets[None, :]

    if OVERLAP:
        gdc_wait()
        if RELEASE:
            gdc_launch_dependents()
    STEP: tl.constexpr = DEPTH * ROWS
    totals = tl.zeros((ROWS, COLS), TOTAL)
    for block in range(0, count, _BLOCK_STEPS * STEP):
        sums = tl.zeros((ROWS, COLS), SUM)
        for step in range(block, tl.minimum(block + _BLOCK_STEPS * STEP, count), STEP):
            terms: tl.tuple = ()
            for k in tl.static_range(DEPTH):
                at = step + k * ROWS
                mask = (row < count - at) & readable[None, :]
                terms += (
                    tl.load(pointers + at * row_step, mask, 0, eviction_policy="evict_first"),
                )
            sums += sum_in_pairs(terms, SUM)
        totals += sums.to(TOTAL)
    total = tl.sum(totals.to(SUM), 0)

    col = cols - lead
    wanted = (col >= 0) & (col < width)
    if DENSE_AXIS == 1 and VEC > 1:
        for extra in range(tl.cdiv(tail, width)):
            ours = wanted & (extra * width + col < tail) & ((rows + extra) // ks == chunk)
            total += tl.load(data + (rows + extra) * row_step + cols, ours, other=0).to(SUM)

    results, out_line_stride, out_chunk_stride, out_col_stride = out
    offsets = line * out_line_stride + chunk * out_chunk_stride + col.to(tl.int64) * out_col_stride
    store_rounded(results + offsets, total, wanted)
