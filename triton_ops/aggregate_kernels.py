"""Neighbour sums without atomics.

Each slot of a program adds one run of edges in order: a whole short row, which it then finishes,
or one piece of a long row. Pieces are cut at multiples of a fixed number of edges, so the k-th is
found from `marks` alone, and the host never has to learn the degrees. A second kernel adds each
long row's pieces in order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.csr import MARK_SPACING, audit, clamp, edges_of, unpack
from triton_ops.launch import (
    Kernel,
)
from triton_ops.tiles import (
    addresses,
    in_range,
    load_rows,
    store_rounded,
    sum_in_pairs,
)

_AUDIT_STEP = tl.constexpr(4)  # entries that a thread checks at once


@triton.jit
def _read_ahead(indices: tl.tensor, remaining: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(UNROLL):
        values += (tl.load(indices + k, k < remaining),)
    return values


@triton.jit
def _gather(
    matrix: tl.tensor,
    batch: tl.tensor,
    rows: tl.tuple,
    num_rows: tl.tensor,
    spans: tl.tuple,
    remaining: tl.tensor,
    VEC: tl.constexpr,
) -> tl.tuple:
    """Each span of each row. Nothing uses a value yet, so all the loads are in flight at once."""
    tiles: tl.tuple = ()
    for k in tl.static_range(len(rows)):
        for span in tl.static_range(len(spans)):
            pointers = addresses(matrix, batch, clamp(rows[k], num_rows - 1), spans[span][0], VEC)
            tiles += (tl.load(pointers, spans[span][1] & (k < remaining), other=0.0),)
    return tiles


@triton.jit
def _finish(
    sums: tl.tensor,
    degree: tl.tensor,
    own: tl.tensor,
    self_eps: tl.tensor,
    eps: tl.tensor,
    MEAN: tl.constexpr,
) -> tl.tensor:
    if MEAN:
        count = tl.maximum(degree, 1).to(sums.dtype)
        sums = sums / count if sums.dtype == tl.float64 else tl.div_rn(sums, count)
    if own is not None:
        scale = 1 + tl.full((1,), self_eps, sums.dtype)
        if eps is not None:
            scale += tl.load(eps).to(sums.dtype)
        sums += scale * own
    return sums


@Kernel
def sum_runs(
    x: tl.tensor,
    x_dst: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    csr: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    attr: tl.tensor,
    gate_x: tl.tensor,
    gate_attr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    vectors: tl.tensor,
    piece_edges: tl.tensor,
    self_eps: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    MEAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    SPANS: tl.constexpr,
    UNROLL: tl.constexpr,
    RELU: tl.constexpr,
    GATE_BY_ROW: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    rowptr, marks, col, ids = unpack(csr, num_rows, num_edges)
    num_pieces = tl.cdiv(num_edges, piece_edges)
    piece_groups = tl.cdiv(num_pieces, SLOTS)
    groups = piece_groups + tl.cdiv(num_rows, SLOTS)
    tiles = tl.cdiv(vectors, SPANS * LANES)
    # Pieces take longest, so they go first. A tile of columns is done for every row before the
    # next is begun, which keeps that slab of x in L2.
    group, slab = tl.program_id(0) % groups, tl.program_id(0) // groups
    batch = slab // tiles
    # Tensors are [threads, VEC], which leaves the compiler no layouts to convert between.
    # A slot is LANES threads, and each of them makes SPANS accesses to a row for one index.
    thread = tl.arange(0, SLOTS * LANES)[:, None]
    vector = slab % tiles * SPANS * LANES + thread % LANES
    spans: tl.tuple = ()
    for _ in tl.static_range(SPANS):
        spans += ((vector * VEC + tl.arange(0, VEC)[None, :], vector < vectors),)
        vector += LANES

    has_pieces = group < piece_groups
    slot = tl.where(has_pieces, group, group - piece_groups) * SLOTS + thread // LANES
    live = slot < tl.where(has_pieces, num_pieces, num_rows)
    mark = tl.load(marks + slot * (piece_edges // MARK_SPACING), live & has_pieces, other=0)
    row = clamp(tl.where(has_pieces, mark, slot), num_rows - 1)
    start, degree = edges_of(rowptr, row, live, num_edges)
    mine = live & ((degree > piece_edges) == has_pieces)
    # A row's first piece also takes the edges before it, so a piece never spans two rows.
    cut = tl.where(has_pieces, slot * piece_edges - start, 0)
    skipped = tl.where(cut >= piece_edges, cut, 0)
    length = tl.where(mine, tl.minimum(cut + piece_edges, degree) - skipped, 0).to(tl.int32)
    first = start + skipped

    if x_dst is not None:
        whole = mine & ~has_pieces
        own = [load_rows(x_dst, batch, row, it[0], whole & it[1], VEC, DOUBLE) for it in spans]

    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    WITH_IDS: tl.constexpr = weight is not None or attr is not None or gate_attr is not None
    sums: tl.tuple = [tl.zeros(it[0].shape, SUM) for it in spans]
    # Indices are read a step ahead, so that a step waits for memory once and not twice.
    nodes = _read_ahead(col + first, length, UNROLL)
    edges = _read_ahead(ids + first, length, UNROLL) if WITH_IDS else nodes
    for step in range(0, tl.max(length), UNROLL):
        left = length - step
        sources = _gather(x, batch, nodes, num_cols, spans, left, VEC)
        if weight is not None:
            factors = _gather(weight, batch, edges, num_edges, ((thread * 0, mine),), left, 1)
        if attr is not None:
            attrs = _gather(attr, batch, edges, num_edges, spans, left, VEC)
        if gate_attr is not None:
            gate_attrs = _gather(gate_attr, batch, edges, num_edges, spans, left, VEC)
            if GATE_BY_ROW:
                gates = _gather(gate_x, batch, (row,), num_rows, spans, left, VEC)
            else:
                gates = _gather(gate_x, batch, nodes, num_cols, spans, left, VEC)
        nodes = _read_ahead(col + first + step + UNROLL, left - UNROLL, UNROLL)
        if WITH_IDS:
            edges = _read_ahead(ids + first + step + UNROLL, left - UNROLL, UNROLL)

        added: tl.tuple = ()
        for span in tl.static_range(SPANS):
            total = sums[span]
            for at in tl.static_range(span, UNROLL * SPANS, SPANS):
                message = sources[at].to(SUM)
                if weight is not None:
                    message *= factors[at // SPANS].to(SUM)
                if attr is not None:
                    message += attrs[at].to(SUM)
                if RELU:
                    message = tl.where(message < 0, 0, message)
                if gate_attr is not None:
                    gate = gates[span if GATE_BY_ROW else at].to(SUM) + gate_attrs[at].to(SUM)
                    message = tl.where(gate <= 0, 0, message)
                total += message
            added += (total,)
        sums = added

    for span in tl.static_range(SPANS):
        cols, mask = spans[span][0], spans[span][1] & mine
        if has_pieces:
            tl.store(addresses(partials, batch, slot, cols, VEC), sums[span], mask)
        else:
            self_term = None if x_dst is None else own[span]
            result = _finish(sums[span], degree, self_term, self_eps, eps, MEAN)
            store_rounded(addresses(out, batch, row, cols, VEC), result, mask)


@Kernel
def sum_pieces(
    partials: tl.tensor,
    x_dst: tl.tensor,
    out: tl.tensor,
    csr: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    vectors: tl.tensor,
    piece_edges: tl.tensor,
    self_eps: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    MEAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    SUM_VEC: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    WITH_IDS: tl.constexpr,
) -> None:
    """Each slot watches one piece, and finishes the long row that begins with it."""
    # The first kernel lets this one start only once the csr is final, so it may be read early.
    audit(csr, num_rows, num_cols, num_edges, WITH_IDS, _AUDIT_STEP * SLOTS * LANES)
    rowptr, marks, _, _ = unpack(csr, num_rows, num_edges)
    num_pieces = tl.cdiv(num_edges, piece_edges)
    vectors *= VEC // SUM_VEC  # fewer partial sums than 16-bit features fill an access
    groups, tiles = tl.maximum(tl.cdiv(num_pieces, SLOTS), 1), tl.cdiv(vectors, LANES)
    group, slab = tl.program_id(0) % groups, tl.program_id(0) // groups
    batch, thread = slab // tiles, tl.arange(0, SLOTS * LANES)[:, None]
    vector = slab % tiles * LANES + thread % LANES
    cols = vector * SUM_VEC + tl.arange(0, SUM_VEC)[None, :]

    first = group * SLOTS + thread // LANES
    row = tl.load(marks + first * (piece_edges // MARK_SPACING), first < num_pieces, other=-1)
    start, degree = edges_of(rowptr, row, in_range(row, num_rows), num_edges)
    mine = (degree > piece_edges) & in_range(first * piece_edges - start, piece_edges)
    mine &= vector < vectors
    count = tl.where(mine, (start + degree - 1) // piece_edges + 1 - first, 0).to(tl.int32)
    longest = tl.max(count)
    own = None
    if x_dst is not None:
        own = load_rows(x_dst, batch, row, cols, mine, VEC, DOUBLE)
    if OVERLAP:  # noqa: SIM102 (a constant and a run-time test)
        # Idle programs make room at once. One always waits, or later kernels would not.
        if (longest > 0) | (tl.program_id(0) == 0):
            gdc_wait()

    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    totals = tl.zeros(cols.shape, tl.float64)
    for step in range(0, longest, UNROLL):
        terms: tl.tuple = ()
        for k in tl.static_range(UNROLL):
            due = k < count - step
            terms += (load_rows(partials, batch, first + step + k, cols, due, VEC, DOUBLE),)
        totals += sum_in_pairs(terms, SUM).to(tl.float64)
    result = _finish(totals.to(SUM), degree, own, self_eps, eps, MEAN)
    store_rounded(addresses(out, batch, row, cols, VEC), result, mine)
