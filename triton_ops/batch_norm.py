"""Batch norm's two kernels. A program owns a chunk of the rows in a tile of the columns.

It adds up two sums over its chunk (SUM), and shares them with the tile's other programs. Then each
adds all the chunks' sums, in the same order, and maps its own chunk (MAP). It walks that backwards,
to meet first what is still in the cache. The phases are two overlapping launches, which beat one
with a barrier. With a single chunk there are no `partials`, and one launch does both.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.tiles import addresses, store_rounded, sum_in_pairs

_MERGE_DEPTH = tl.constexpr(2)  # chunks whose sums a thread loads at once


@triton.jit
def _start(live_rows: tl.tensor, rows: tl.tensor, width: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """Returns the number of chunks, this one, its rows and columns, and the count of live rows."""
    tiles = tl.maximum(tl.cdiv(width, COLS), 1)
    chunks, chunk = tl.num_programs(0) // tiles, tl.program_id(0) // tiles
    cols = tl.program_id(0) % tiles * COLS + tl.arange(0, COLS)[None, :]
    ks = tl.cdiv(rows, chunks)
    live = rows
    if live_rows is not None:
        given = tl.load(live_rows)
        tl.device_assert((given >= 0) & (given <= rows), "live_rows must be in [0, N]")
        live = tl.minimum(tl.maximum(given, 0), rows).to(rows.dtype)
    return chunks, chunk, chunk * ks, tl.minimum(chunk * ks + ks, rows), cols, live


@triton.jit
def _at(matrix: tl.tuple, rows: tl.tensor, cols: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    return addresses(matrix, tl.zeros((1, 1), tl.int32), rows, cols, VEC)


@triton.jit
def _entries(vector: tl.tuple, cols: tl.tensor) -> tl.tensor:
    return vector[0] + cols.to(tl.int64) * vector[1]


@triton.jit
def _read(
    vector: tl.tuple, cols: tl.tensor, width: tl.tensor, ABSENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if vector is None:
        return tl.full(cols.shape, ABSENT, DTYPE)
    else:
        return tl.load(_entries(vector, cols), cols < width, other=0.0).to(DTYPE)


@triton.jit
def _share(
    partials: tl.tensor,
    chunk: tl.tensor,
    cols: tl.tensor,
    width: tl.tensor,
    sums: tl.tensor,
    products: tl.tensor,
) -> None:
    pointers = partials + chunk.to(tl.int64) * 2 * width + cols
    tl.store(pointers, sums, cols < width)
    tl.store(pointers + width, products, cols < width)


@triton.jit
def _merge(
    partials: tl.tensor,
    chunks: tl.tensor,
    cols: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tuple:
    """Waits for all the chunks' sums, and adds them."""
    if OVERLAP:
        gdc_wait()
    sums = tl.zeros((ROWS, cols.shape[1]), tl.float64)
    products = tl.zeros_like(sums)
    for step in range(0, chunks, _MERGE_DEPTH * ROWS):
        for k in tl.static_range(_MERGE_DEPTH):
            chunk = step + k * ROWS + tl.arange(0, ROWS)[:, None]
            pointers = partials + chunk.to(tl.int64) * 2 * width + cols
            mask = (chunk < chunks) & (cols < width)
            sums += tl.load(pointers, mask, other=0.0, cache_modifier=".cg")
            products += tl.load(pointers + width, mask, other=0.0, cache_modifier=".cg")
    return tl.sum(sums, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True)


@triton.jit
def _enter(FIRST: tl.constexpr, MAP: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """Waits for the kernel before.

    A second launch may read the inputs at once, as the first has.
    """
    if OVERLAP and FIRST:
        gdc_wait()
        if not MAP:
            gdc_launch_dependents()


@triton.jit
def _track(
    running: tl.tuple, cols: tl.tensor, mask: tl.tensor, value: tl.tensor, momentum: float
) -> None:
    pointers = _entries(running, cols)
    before = tl.load(pointers, mask, other=0.0).to(tl.float64)
    store_rounded(pointers, (1 - momentum) * before + momentum * value, mask)


@triton.jit
def normalize(
    x: tl.tuple,
    out: tl.tuple,
    statistics: tl.tensor,
    partials: tl.tensor,
    weight: tl.tuple,
    bias: tl.tuple,
    live_rows: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    running_mean: tl.tuple,
    running_var: tl.tuple,
    num_batches_tracked: tl.tensor,
    momentum: float,
    eps: float,
    TRAINING: tl.constexpr,
    RELU: tl.constexpr,
    SUM: tl.constexpr,
    MAP: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ACC: tl.constexpr = statistics.dtype.element_ty
    STEP: tl.constexpr = DEPTH * ROWS
    _enter(SUM or not TRAINING, MAP, OVERLAP)
    width = vectors * VEC
    chunks, chunk, begin, end, cols, live = _start(live_rows, rows, width, COLS)
    inside, live_end = cols < width, tl.minimum(end, live)
    if TRAINING:
        top = _at(x, tl.zeros((1, 1), tl.int32), cols, VEC)
        origin = tl.load(top, inside & (live > 0), other=0.0).to(tl.float64)

    if SUM:
        # A thread takes squares about the first of its few rows, and moves them to the origin in
        # float64. Then neither a large mean nor an outlier in the first row makes them cancel.
        totals = tl.zeros((ROWS, COLS), tl.float64)
        square_totals = tl.zeros((ROWS, COLS), tl.float64)
        for step in range(begin, live_end, STEP):
            first = step + tl.arange(0, ROWS)[:, None]
            pivot = tl.load(_at(x, first, cols, VEC), (first < live_end) & inside, 0.0).to(ACC)
            near, square = tl.zeros((ROWS, COLS), ACC), tl.zeros((ROWS, COLS), ACC)
            for k in tl.static_range(1, DEPTH):
                mask = (first + k * ROWS < live_end) & inside
                value = tl.load(_at(x, first + k * ROWS, cols, VEC), mask, 0.0).to(ACC)
                distance = tl.where(mask, value - pivot, 0.0)
                near += distance
                square += distance * distance
            terms = tl.minimum(tl.cdiv(tl.maximum(live_end - first, 0), ROWS), DEPTH)
            offset = pivot.to(tl.float64) - origin
            far = near.to(tl.float64) + terms.to(tl.float64) * offset
            totals += far
            square_totals += square.to(tl.float64) + offset * (near.to(tl.float64) + far)
        sums, squares = tl.sum(totals, 0, keep_dims=True), tl.sum(square_totals, 0, keep_dims=True)
        if partials is not None:
            _share(partials, chunk, cols, width, sums, squares)

    if MAP:
        # What does not depend on the sums is on its way while we wait for them.
        row = end - STEP + tl.arange(0, STEP)[:, None]
        wanted = (row >= begin) & (row < live) & inside
        values = tl.load(_at(x, row, cols, VEC), wanted, 0.0)
        gain, shift = _read(weight, cols, width, 1, ACC), _read(bias, cols, width, 0, ACC)
        if TRAINING:
            count = tl.maximum(live, 1).to(tl.float64)
            share = 1 / count
            if partials is not None:
                sums, squares = _merge(partials, chunks, cols, width, ROWS, OVERLAP)
            moved = sums * share
            exact_mean, variance = origin + moved, squares * share - moved * moved
            variance = tl.where(variance < 0, 0.0, variance)
        else:
            exact_mean = _read(running_mean, cols, width, 0, tl.float64)
            variance = _read(running_var, cols, width, 0, tl.float64)
        mean, inverse_std = exact_mean.to(ACC), (1 / tl.sqrt(variance + eps)).to(ACC)
        scale = gain * inverse_std

        for _ in range(begin, end, STEP):
            y = (values.to(ACC) - mean) * scale + shift
            if RELU:
                y = tl.where(y < 0, 0.0, y)
            if live_rows is not None:
                y = tl.where(row < live, y, 0.0)
            tl.store(_at(out, row, cols, VEC), y, (row >= begin) & inside)
            row -= STEP
            wanted = (row >= begin) & (row < live) & inside
            values = tl.load(_at(x, row, cols, VEC), wanted, 0.0)

        if chunk == 0:
            tl.store(statistics + cols, mean, inside)
            tl.store(statistics + width + cols, inverse_std, inside)
            if TRAINING:
                tl.device_assert(live != 1, "x must have more than one row in training")
                if running_mean is not None:
                    unbiased = variance * (count / tl.maximum(count - 1, 1))
                    _track(running_mean, cols, inside & (live > 1), exact_mean, momentum)
                    _track(running_var, cols, inside & (live > 1), unbiased, momentum)
                if num_batches_tracked is not None:
                    tl.atomic_add(num_batches_tracked, 1, tl.program_id(0) == 0, sem="relaxed")


@triton.jit
def _masked(
    grad: tl.tensor, centred: tl.tensor, scale: tl.tensor, shift: tl.tensor, RELU: tl.constexpr
) -> tl.tensor:
    """Masks the gradient by the ReLU, with the very arithmetic of the forward pass."""
    grad = grad.to(centred.dtype)
    return tl.where(centred * scale + shift <= 0, 0.0, grad) if RELU else grad


@triton.jit
def normalize_backward(
    x: tl.tuple,
    x_grad: tl.tuple,
    statistics: tl.tensor,
    partials: tl.tensor,
    weight: tl.tuple,
    bias: tl.tuple,
    live_rows: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    grad: tl.tuple,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    TRAINING: tl.constexpr,
    RELU: tl.constexpr,
    SUM: tl.constexpr,
    MAP: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ACC: tl.constexpr = statistics.dtype.element_ty
    STEP: tl.constexpr = DEPTH * ROWS
    _enter(SUM, MAP, OVERLAP)
    width = vectors * VEC
    chunks, chunk, begin, end, cols, live = _start(live_rows, rows, width, COLS)
    inside, live_end = cols < width, tl.minimum(end, live)
    mean = tl.load(statistics + cols, inside, other=0.0)
    inverse_std = tl.load(statistics + width + cols, inside, other=0.0)
    scale = _read(weight, cols, width, 1, ACC) * inverse_std
    shift = _read(bias, cols, width, 0, ACC)

    if SUM:
        totals = tl.zeros((ROWS, COLS), tl.float64)
        product_totals = tl.zeros((ROWS, COLS), tl.float64)
        for step in range(begin, live_end, STEP):
            terms: tl.tuple = ()
            product_terms: tl.tuple = ()
            for k in tl.static_range(DEPTH):
                at = step + k * ROWS + tl.arange(0, ROWS)[:, None]
                mask = (at < live_end) & inside
                distance = tl.load(_at(x, at, cols, VEC), mask, 0.0).to(ACC) - mean
                term = tl.load(_at(grad, at, cols, VEC), mask, 0.0)
                term = _masked(term, distance, scale, shift, RELU)
                terms += (term,)
                product_terms += (tl.where(mask, term * distance, 0.0),)
            totals += sum_in_pairs(terms, ACC).to(tl.float64)
            product_totals += sum_in_pairs(product_terms, ACC).to(tl.float64)
        sums = tl.sum(totals, 0, keep_dims=True)
        products = tl.sum(product_totals, 0, keep_dims=True)
        if partials is not None:
            _share(partials, chunk, cols, width, sums, products)

    if MAP:
        row = end - STEP + tl.arange(0, STEP)[:, None]
        wanted = (row >= begin) & (row < live) & inside
        values = tl.load(_at(x, row, cols, VEC), wanted, 0.0)
        grads = tl.load(_at(grad, row, cols, VEC), wanted, 0.0)
        share = 1 / tl.maximum(live, 1).to(tl.float64)
        if partials is not None:
            sums, products = _merge(partials, chunks, cols, width, ROWS, OVERLAP)
        products = tl.where(live > 0, products * inverse_std.to(tl.float64), 0.0)
        grad_mean = (sums * share).to(ACC)
        slope = (products * inverse_std.to(tl.float64) * share).to(ACC)

        for _ in range(begin, end, STEP):
            centred = values.to(ACC) - mean
            result = _masked(grads, centred, scale, shift, RELU)
            if TRAINING:
                result = result - grad_mean - centred * slope
            result *= scale
            if live_rows is not None:
                result = tl.where(row < live, result, 0.0)
            tl.store(_at(x_grad, row, cols, VEC), result, (row >= begin) & inside)
            row -= STEP
            wanted = (row >= begin) & (row < live) & inside
            values = tl.load(_at(x, row, cols, VEC), wanted, 0.0)
            grads = tl.load(_at(grad, row, cols, VEC), wanted, 0.0)

        if chunk == 0:
            store_rounded(weight_grad + cols, products, inside)
            store_rounded(bias_grad + cols, sums, inside)
