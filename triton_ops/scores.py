"""Attention's scores for each edge and head, and the gradients of the leaky ones.

csrc/attention.h has the formulas. The batches of each matrix are its heads.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.csr import clamp, unpack
from triton_ops.runs import find_run, gather, read_ahead
from triton_ops.tiles import addresses, in_range, load_rows, store_rounded


@triton.jit
def _leaked(value: tl.tensor, z: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, value, value * slope)


@triton.jit
def score_edges(
    own: tl.tensor,
    other: tl.tensor,
    attr: tl.tensor,
    att: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    heads: tl.tensor,
    vectors: tl.tensor,
    slope: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    factor: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    EDGES: tl.constexpr,
    HEADS: tl.constexpr,
    COLS: tl.constexpr,
    LEAKY: tl.constexpr,
) -> None:
    """Scores the sorted edges.

    Each program takes as many sorted edges, so a hub is no burden, and `own` stays in L1.
    """
    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    _, _, col, ids = unpack(csr, num_rows, num_edges)
    groups = tl.cdiv(num_edges, EDGES)
    pair = tl.arange(0, EDGES * HEADS)[:, None]
    at = (tl.program_id(0) % groups).to(num_edges.dtype) * EDGES + pair // HEADS
    head = tl.program_id(0) // groups * HEADS + pair % HEADS
    live = (at < num_edges) & (head < heads)
    column, edge = tl.load(col + at, live, other=0), tl.load(ids + at, live, other=0)
    valid = live & in_range(column, num_cols) & in_range(edge, num_edges)
    row = tl.load(rows + edge.to(tl.int64) * rows_stride, valid, other=0)
    valid &= in_range(row, num_rows)

    sums = tl.zeros((EDGES * HEADS, COLS), SUM)
    for tile in range(tl.cdiv(vectors * VEC, COLS)):
        cols = tile * COLS + tl.arange(0, COLS)[None, :]
        mask = valid & (cols < vectors * VEC)
        term = load_rows(other, head, column, cols, mask, VEC, DOUBLE)
        left = load_rows(own, head, row, cols, mask, VEC, DOUBLE)
        if LEAKY:
            term += left
        if attr is not None:
            term += load_rows(attr, head, edge, cols, mask, VEC, DOUBLE)
        if not LEAKY:
            term *= left
        else:
            term = _leaked(term, term, tl.full((1, 1), slope, SUM))
            if att is not None:
                term *= load_rows(att, head, head * 0, cols, mask, VEC, DOUBLE)
        sums += term
    score = tl.sum(sums, 1, keep_dims=True) * tl.full((1, 1), factor, SUM)
    tl.store(out + edge.to(tl.int64) * heads + head, score, valid)
    tl.device_assert(valid | ~live, "csr is damaged, or was sorted for a graph of another size")


@triton.jit
def sum_leaky_grads(
    own: tl.tensor,
    other: tl.tensor,
    attr: tl.tensor,
    att: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    heads: tl.tensor,
    vectors: tl.tensor,
    slope: tl.tensor,
    grad: tl.tensor,
    grad_own: tl.tensor,
    own_partials: tl.tensor,
    att_terms: tl.tensor,
    att_partials: tl.tensor,
    grad_attr: tl.tensor,
    piece_edges: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sums runs of edges as aggregate.py does, whose second kernel finishes the long rows."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    _, _, col, ids = unpack(csr, num_rows, num_edges)
    piece_groups = tl.cdiv(tl.cdiv(num_edges, piece_edges), SLOTS)
    groups = piece_groups + tl.cdiv(num_rows, SLOTS)
    group, thread = tl.program_id(0) % groups, tl.arange(0, SLOTS * LANES)[:, None]
    # A slot's threads lie along the heads, end to end.
    vector = tl.program_id(0) // groups * LANES + thread % LANES
    head, cols = vector // vectors, vector % vectors * VEC + tl.arange(0, VEC)[None, :]
    has_pieces = group < piece_groups
    slot = tl.where(has_pieces, group, group - piece_groups) * SLOTS + thread // LANES
    row, _, mine, first, length = find_run(csr, num_rows, num_edges, piece_edges, has_pieces, slot)
    mine &= head < heads
    span = ((cols, mine),)

    leak = tl.full((1, 1), slope, SUM)
    own_row = load_rows(own, head, row, cols, mine, VEC, DOUBLE)
    if att is not None:
        att_row = load_rows(att, head, head * 0, cols, mine, VEC, DOUBLE)
    own_sum, att_sum = tl.zeros(cols.shape, SUM), tl.zeros(cols.shape, SUM)
    nodes, edges = read_ahead(col + first, length, UNROLL), read_ahead(ids + first, length, UNROLL)
    for step in range(0, tl.max(length), UNROLL):
        left, these_edges = length - step, edges
        others = gather(other, head, nodes, num_cols, span, left, VEC)
        grads = gather(grad, head, edges, num_edges, ((thread * 0, mine),), left, 1)
        if attr is not None:
            attrs = gather(attr, head, edges, num_edges, span, left, VEC)
        nodes = read_ahead(col + first + step + UNROLL, left - UNROLL, UNROLL)
        edges = read_ahead(ids + first + step + UNROLL, left - UNROLL, UNROLL)
        for k in tl.static_range(UNROLL):
            z = own_row + others[k].to(SUM)
            if attr is not None:
                z += attrs[k].to(SUM)
            term = _leaked(grads[k] if att is None else grads[k] * att_row, z, leak)
            own_sum += tl.where(k < left, term, 0)
            if att_terms is not None:
                att_sum += tl.where(k < left, grads[k] * _leaked(z, z, leak), 0)
            if grad_attr is not None:
                edge = clamp(these_edges[k], num_edges - 1)
                store_rounded(addresses(grad_attr, head, edge, cols, VEC), term, mine & (k < left))

    if has_pieces:
        tl.store(addresses(own_partials, head, slot, cols, VEC), own_sum, mine)
        if att_terms is not None:
            tl.store(addresses(att_partials, head, slot, cols, VEC), att_sum, mine)
    else:
        store_rounded(addresses(grad_own, head, row, cols, VEC), own_sum, mine)
        if att_terms is not None:
            tl.store(addresses(att_terms, head, row, cols, VEC), att_sum, mine)
