"""Neighbour reductions without atomics.

Each slot of a program takes one run of edges in order: a whole short row, which it then finishes,
or one piece of a long row. Pieces are cut at multiples of a fixed number of edges, so the k-th is
found from `marks` alone, and the host never has to learn the degrees. A second kernel merges each
long row's pieces in order. The ties of a max or min follow all the pieces' values in `partials`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.csr import MARK_SPACING, audit, clamp, edges_of, unpack
from triton_ops.reductions import finish, form_message, neutral, pass_gate, take
from triton_ops.runs import find_run, gather, read_ahead, self_scale
from triton_ops.tiles import (
    addresses,
    in_range,
    load_rows,
    store_rounded,
    sum_in_pairs,
)


@triton.jit
def _store_row(
    value: tl.tensor,
    tied: tl.tensor,
    degree: tl.tensor,
    self_term: tl.tensor,
    self_eps: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    best: tl.tensor,
    ties: tl.tensor,
    place: tl.tuple,
    REDUCE: tl.constexpr,
    VEC: tl.constexpr,
) -> None:
    batch, row, cols, mask = place
    value = finish(value, degree, REDUCE)
    if best is not None:
        tl.store(addresses(best, batch, row, cols, VEC), value, mask)
        tl.store(addresses(ties, batch, row, cols, VEC), tl.maximum(tied, 1), mask)
    if self_term is not None:
        value += self_scale(self_eps, eps, value.dtype) * self_term
    store_rounded(addresses(out, batch, row, cols, VEC), value, mask)


@triton.jit
def sum_runs(
    x_dst: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    best: tl.tensor,
    ties: tl.tensor,
    csr: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    vectors: tl.tensor,
    piece_edges: tl.tensor,
    self_eps: tl.tensor,
    messages: tl.tensor,
    x: tl.tensor,
    attr: tl.tensor,
    gate_x: tl.tensor,
    gate_attr: tl.tensor,
    gate_best: tl.tensor,
    weight: tl.tensor,
    gate_weight: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
    REDUCE: tl.constexpr,
    OVERLAP: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    SPANS: tl.constexpr,
    UNROLL: tl.constexpr,
    WITH_IDS: tl.constexpr,
    RELU: tl.constexpr,
    GATE_RELU: tl.constexpr,
    GATE_BY_ROW: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    _, _, col, ids = unpack(csr, num_rows, num_edges)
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
    row, degree, mine, first, length = find_run(
        csr, num_rows, num_edges, piece_edges, has_pieces, slot
    )

    if x_dst is not None:
        whole = mine & ~has_pieces
        self_term = [
            load_rows(x_dst, batch, row, part[0], whole & part[1], VEC, DOUBLE) for part in spans
        ]

    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    values: tl.tuple = [neutral(tl.zeros(part[0].shape, SUM), REDUCE) for part in spans]
    tied: tl.tuple = [tl.zeros(part[0].shape, SUM) for part in spans]
    # Indices are read a step ahead, so that a step waits for memory once and not twice.
    nodes = read_ahead(col + first, length, UNROLL)
    edges = read_ahead(ids + first, length, UNROLL) if WITH_IDS else nodes
    for step in range(0, tl.max(length), UNROLL):
        left = length - step
        sources = gather(x, batch, nodes, num_cols, spans, left, VEC)
        if weight is not None:
            factors = gather(weight, batch, edges, num_edges, ((thread * 0, mine),), left, 1)
        if attr is not None:
            attrs = gather(attr, batch, edges, num_edges, spans, left, VEC)
        if gate_attr is not None:
            gate_attrs = gather(gate_attr, batch, edges, num_edges, spans, left, VEC)
        if gate_weight is not None:
            scales = gather(gate_weight, batch, edges, num_edges, ((thread * 0, mine),), left, 1)
        if gate_x is not None:
            if GATE_BY_ROW:
                gates = gather(gate_x, batch, (row,), num_rows, spans, left, VEC)
            else:
                gates = gather(gate_x, batch, nodes, num_cols, spans, left, VEC)
        if gate_best is not None:
            if GATE_BY_ROW:
                bests = gather(gate_best, batch, nodes, num_cols, spans, left, VEC)
            else:
                bests = gather(gate_best, batch, (row,), num_rows, spans, left, VEC)
        taken = edges
        nodes = read_ahead(col + first + step + UNROLL, left - UNROLL, UNROLL)
        if WITH_IDS:
            edges = read_ahead(ids + first + step + UNROLL, left - UNROLL, UNROLL)

        new_values: tl.tuple = ()
        new_tied: tl.tuple = ()
        for span in tl.static_range(SPANS):
            value, count = values[span], tied[span]
            for at in tl.static_range(span, UNROLL * SPANS, SPANS):
                message = form_message(
                    sources[at].to(SUM),
                    None if attr is None else attrs[at],
                    None if weight is None else factors[at // SPANS],
                    RELU,
                )
                if gate_x is not None:
                    message = pass_gate(
                        message,
                        gates[span if GATE_BY_ROW else at],
                        None if gate_attr is None else gate_attrs[at],
                        None if gate_weight is None else scales[at // SPANS],
                        None if gate_best is None else bests[at if GATE_BY_ROW else span],
                        GATE_RELU,
                    )
                if messages is not None:
                    edge = clamp(taken[at // SPANS], num_edges - 1)
                    pointers = addresses(messages, batch, edge, spans[span][0], VEC)
                    store_rounded(pointers, message, spans[span][1] & (at // SPANS < left))
                value, count = take(value, count, message, 1, at // SPANS < left, REDUCE)
            new_values += (value,)
            new_tied += (count,)
        values = new_values
        if ties is not None:  # Triton 3.8 can fail on a loop that updates what nothing reads
            tied = new_tied

    for span in tl.static_range(SPANS):
        cols, mask = spans[span][0], spans[span][1] & mine
        if has_pieces:
            tl.store(addresses(partials, batch, slot, cols, VEC), values[span], mask)
            if ties is not None:
                tl.store(addresses(partials, batch, num_pieces + slot, cols, VEC), tied[span], mask)
        else:
            _store_row(
                values[span],
                tied[span],
                degree,
                None if x_dst is None else self_term[span],
                self_eps,
                eps,
                out,
                best,
                ties,
                (batch, row, cols, mask),
                REDUCE,
                VEC,
            )


@triton.jit
def sum_pieces(
    x_dst: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    best: tl.tensor,
    ties: tl.tensor,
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
    REDUCE: tl.constexpr,
    OVERLAP: tl.constexpr,
    SUM_VEC: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    WITH_IDS: tl.constexpr,
) -> None:
    """Finishes the long rows. Each slot watches one piece, and the row that begins with it."""
    # The first kernel lets this one start only once the csr is final, so it may be read early.
    audit(csr, num_rows, num_cols, num_edges, WITH_IDS, SLOTS * LANES)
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
    self_term = None
    if x_dst is not None:
        self_term = load_rows(x_dst, batch, row, cols, mine, VEC, DOUBLE)
    if OVERLAP:  # noqa: SIM102 (a constant and a run-time test)
        # Idle programs make room at once. One always waits, or later kernels would not.
        if (longest > 0) | (tl.program_id(0) == 0):
            gdc_wait()

    SUM: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    tied = tl.zeros(cols.shape, tl.float64)
    total = neutral(tied, REDUCE)
    for step in range(0, longest, UNROLL):
        terms: tl.tuple = ()
        counts: tl.tuple = ()
        for k in tl.static_range(UNROLL):
            due, piece = k < count - step, first + step + k
            terms += (load_rows(partials, batch, piece, cols, due, VEC, DOUBLE),)
            if ties is not None:
                counts += (load_rows(partials, batch, num_pieces + piece, cols, due, VEC, DOUBLE),)
        if (
            REDUCE == "sum" or REDUCE == "mean"
        ):  # a tree of float32 additions is as good, and faster
            total += sum_in_pairs(terms, SUM).to(tl.float64)
        else:
            for k in tl.static_range(UNROLL):
                term, more = terms[k].to(tl.float64), 0 if ties is None else counts[k]
                total, new_tied = take(total, tied, term, more, k < count - step, REDUCE)
                if ties is not None:
                    tied = new_tied
    place = batch, row, cols, mine
    _store_row(
        total.to(SUM), tied, degree, self_term, self_eps, eps, out, best, ties, place, REDUCE, VEC
    )
