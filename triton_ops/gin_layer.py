"""A whole GIN layer: a tile of rows is summed in registers, passes both Linears, and is stored.

Long rows would hold up their tile, so a small kernel sums their pieces first, as `aggregate` does.
The layer starts beside it, and only a tile that has a long row waits for it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.csr import MARK_SPACING, audit, clamp, edges_of, unpack
from triton_ops.reductions import finish
from triton_ops.runs import gather, read_ahead, run_from, self_scale
from triton_ops.tiles import addresses, load_rows, sum_in_pairs

_PARTIALS_AT_ONCE = tl.constexpr(2)  # more would push the common loop out of the registers
_HUB_PIECES = tl.constexpr(16)  # with more, all the slots of a tile share a row's pieces


@triton.jit
def _slots(
    vectors: tl.tensor, VEC: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tuple:
    """Returns each access's slot, and its columns with their mask. A slot spans the whole row."""
    access = tl.arange(0, SLOTS * LANES)[:, None]
    vector = access % LANES
    return access // LANES, (vector * VEC + tl.arange(0, VEC)[None, :], vector < vectors)


@triton.jit
def _add_run(
    total: tl.tensor,
    x: tl.tensor,
    batch: tl.tensor,
    indices: tl.tensor,
    length: tl.tensor,
    longest: tl.tensor,
    num_cols: tl.tensor,
    span: tl.tuple,
    VEC: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    nodes = read_ahead(indices, length, UNROLL)
    for step in range(0, longest, UNROLL):
        sources = gather(x, batch, nodes, num_cols, (span,), length - step, VEC)
        nodes = read_ahead(indices + step + UNROLL, length - step - UNROLL, UNROLL)
        for k in tl.static_range(UNROLL):
            total += sources[k].to(tl.float32)
    return total


@triton.jit
def sum_long_rows(
    x: tl.tensor,
    partials: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    vectors: tl.tensor,
    piece_edges: tl.tensor,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Sums the pieces of long rows, one to a slot, and checks the csr."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    rowptr, marks, col, _ = unpack(csr, num_rows, num_edges)
    num_pieces = tl.cdiv(num_edges, piece_edges)
    groups = tl.maximum(tl.cdiv(num_pieces, SLOTS), 1)
    slot, span = _slots(vectors, VEC, LANES, SLOTS)
    batch, piece = tl.program_id(0) // groups, tl.program_id(0) % groups * SLOTS + slot
    mark = tl.load(marks + piece * (piece_edges // MARK_SPACING), piece < num_pieces, other=0)
    start, degree = edges_of(rowptr, clamp(mark, num_rows - 1), piece < num_pieces, num_edges)
    mine = degree > piece_edges
    first, length = run_from(piece * piece_edges - start, start, degree, mine, piece_edges)
    total, longest = tl.zeros(span[0].shape, tl.float32), tl.max(length)
    total = _add_run(total, x, batch, col + first, length, longest, num_cols, span, VEC, UNROLL)
    tl.store(addresses(partials, batch, piece, span[0], VEC), total, mine & span[1])
    audit(csr, num_rows, num_cols, num_edges, False, THREADS)


@triton.jit
def _add_pieces(
    partials: tl.tensor,
    batch: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    span: tl.tuple,
    VEC: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns the sum of every STRIDE-th of `count` pieces."""
    total = tl.zeros(span[0].shape, tl.float64)
    for step in range(0, tl.max(count), _PARTIALS_AT_ONCE * STRIDE):
        terms: tl.tuple = ()
        for k in tl.static_range(0, _PARTIALS_AT_ONCE * STRIDE, STRIDE):
            due = span[1] & (k < count - step)
            terms += (load_rows(partials, batch, first + step + k, span[0], due, VEC, False),)
        total += sum_in_pairs(terms, tl.float32).to(tl.float64)
    return total.to(tl.float32)


@triton.jit
def _merge_long_rows(
    partials: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    degree: tl.tensor,
    piece_edges: tl.tensor,
    slot: tl.tensor,
    span: tl.tuple,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Returns the sum of each long row, and 0 for the others."""
    first = tl.cdiv(start, piece_edges)
    count = tl.where(degree > piece_edges, tl.cdiv(start + degree, piece_edges) - first, 0)
    sums = _add_pieces(partials, batch, first, count * (count <= _HUB_PIECES), span, VEC, 1)
    hubs = tl.where(count > _HUB_PIECES, slot, SLOTS)
    while tl.min(hubs) < SLOTS:
        mine = slot == tl.min(hubs)
        own_first, own_count = tl.max(first * mine) + slot, tl.max(count * mine) - slot
        shares = _add_pieces(partials, batch, own_first, own_count, span, VEC, SLOTS)
        total = tl.sum(shares.reshape(SLOTS, LANES, VEC), 0, keep_dims=True)
        sums = tl.where(mine, total.broadcast_to(SLOTS, LANES, VEC).reshape(sums.shape), sums)
        hubs = tl.where(mine, SLOTS, hubs)
    return sums


@triton.jit
def _as_factor(values: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounds a factor for `tl.dot`. Tensor cores would cut float32 to TF32, where cuBLAS rounds."""
    values = values.to(DTYPE)
    if PRECISION == "tf32":
        rounded = (values.to(tl.int32, bitcast=True) + 0x1000) >> 13 << 13
        values = tl.where(values != values, values, rounded.to(tl.float32, bitcast=True))
    return values


@triton.jit
def _load_row(vector: tl.tuple, outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    cols = tl.arange(0, OUTPUTS)[None, :]
    return tl.load(vector[0] + cols.to(tl.int64) * vector[1], cols < outputs, other=0.0)


@triton.jit
def _load_linear(
    weight: tl.tuple,
    bias: tl.tuple,
    outputs: tl.tensor,
    vectors: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    VEC: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Returns the transposed weight and the bias, rounded to DTYPE and padded with zeros."""
    rows, cols = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, INPUTS)[None, :]
    pointers = addresses(weight, tl.zeros((), tl.int32), rows, cols, VEC)
    values = tl.load(pointers, (rows < outputs) & (cols < vectors * VEC), other=0.0)
    if bias is None:
        added = tl.zeros((1, OUTPUTS), DTYPE)
    else:
        added = _load_row(bias, outputs, OUTPUTS).to(DTYPE)
    return _as_factor(values, DTYPE, PRECISION).T, added


@triton.jit
def _apply_linear(
    inputs: tl.tensor,
    linear: tl.tuple,
    scale: tl.tuple,
    shift: tl.tuple,
    outputs: tl.tensor,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Returns a Linear's results, but for their last rounding."""
    weight, bias = linear
    DTYPE: tl.constexpr = weight.dtype
    OUTPUTS: tl.constexpr = weight.shape[1]
    y = tl.dot(_as_factor(inputs, DTYPE, PRECISION), weight, input_precision=PRECISION)
    y += bias.to(tl.float32)
    if scale is not None:
        y = y.to(DTYPE).to(tl.float32) * _load_row(scale, outputs, OUTPUTS).to(tl.float32)
        y += _load_row(shift, outputs, OUTPUTS).to(tl.float32)
    if RELU:
        y = tl.where(y < 0, 0, y)
    return tl.where(tl.arange(0, OUTPUTS)[None, :] < outputs, y, 0)  # infinity times padding is NaN


@triton.jit
def layer_tiles(
    x: tl.tensor,
    partials: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    vectors: tl.tensor,
    piece_edges: tl.tensor,
    x_dst: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    weight1: tl.tensor,
    bias1: tl.tensor,
    scale1: tl.tensor,
    shift1: tl.tensor,
    weight2: tl.tensor,
    bias2: tl.tensor,
    scale2: tl.tensor,
    shift2: tl.tensor,
    batches: tl.tensor,
    vectors1: tl.tensor,
    vectors2: tl.tensor,
    out_vectors: tl.tensor,
    self_eps: tl.tensor,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    VEC1: tl.constexpr,
    VEC2: tl.constexpr,
    OUT_VEC: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REDUCE: tl.constexpr,
    FINAL_RELU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the layer. A program keeps the weights in shared memory, for tile after tile."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    WIDTH: tl.constexpr = LANES * VEC
    rowptr, _, col, _ = unpack(csr, num_rows, num_edges)
    slot, span = _slots(vectors, VEC, LANES, SLOTS)
    batch, first_top = tl.program_id(0) % batches, tl.program_id(0) // batches * SLOTS
    stride = tl.num_programs(0) // batches * SLOTS
    # A tile's edges are looked up one turn ahead.
    start, degree = edges_of(rowptr, first_top + slot, first_top + slot < num_rows, num_edges)
    hidden, outputs = vectors2 * VEC2, out_vectors * OUT_VEC
    first = _load_linear(weight1, bias1, hidden, vectors1, HIDDEN, WIDTH, VEC1, DTYPE, PRECISION)
    second = _load_linear(
        weight2, bias2, outputs, vectors2, OUTPUTS, HIDDEN, VEC2, DTYPE, PRECISION
    )

    # What the compiler would hoist out of this loop does not fit in the registers.
    for top in tl.range(first_top, num_rows, stride, num_stages=1, disable_licm=True):
        sums, length, longest = tl.zeros(span[0].shape, tl.float32), degree, tl.max(degree)
        if longest > piece_edges:
            if OVERLAP:
                gdc_wait()
            sums = _merge_long_rows(
                partials, batch, start, degree, piece_edges, slot, span, VEC, LANES, SLOTS
            )
            length = tl.where(degree > piece_edges, 0, degree)
            longest = tl.max(length)
        row = top + slot
        if x_dst is not None:
            pointers = addresses(x_dst, batch, row, span[0], VEC)
            self_term = tl.load(pointers, (row < num_rows) & span[1], other=0.0)
        sums = _add_run(sums, x, batch, col + start, length, longest, num_cols, span, VEC, UNROLL)
        sums = finish(sums, degree, REDUCE)
        if x_dst is not None:
            sums += self_scale(self_eps, eps, tl.float32) * self_term.to(tl.float32)
        start, degree = edges_of(rowptr, row + stride, row + stride < num_rows, num_edges)

        y = sums.reshape(SLOTS, WIDTH)
        y = _apply_linear(y, first, scale1, shift1, hidden, True, PRECISION)
        y = _apply_linear(y, second, scale2, shift2, outputs, FINAL_RELU, PRECISION)
        rows, cols = top + tl.arange(0, SLOTS)[:, None], tl.arange(0, OUTPUTS)[None, :]
        tl.store(
            addresses(out, batch, rows, cols, OUT_VEC), y, (rows < num_rows) & (cols < outputs)
        )
    if OVERLAP:  # noqa: SIM102 (a constant and a run-time test)
        if tl.program_id(0) == 0:  # or later kernels would not wait for the first one either
            gdc_wait()
