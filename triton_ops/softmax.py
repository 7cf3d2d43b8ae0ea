"""A softmax over each row's edges, and with `weights` its gradient; see csrc/attention.h.

A thread takes one head of one run, as aggregate.py cuts them. It first sums the run up: the
greatest score and the sum of exp(score - that), or for the gradient the sum of weight * value. It
then finishes a whole row at once. In the second kernel each piece merges all the summaries of its
row, in order, and finishes its own edges.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.csr import audit, clamp, unpack
from triton_ops.runs import find_run, read_ahead
from triton_ops.tiles import sum_in_pairs

_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _places(edges: tl.tuple, num_edges: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tuple:
    return [clamp(edge, num_edges - 1).to(tl.int64) * heads + head for edge in edges]


@triton.jit
def _read(array: tl.tensor, places: tl.tuple, left: tl.tensor, OTHER: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(len(places)):
        values += (tl.load(array + places[k], k < left, other=OTHER),)
    return values


@triton.jit
def _merge(top: tl.tensor, total: tl.tensor, tops: tl.tuple, totals: tl.tuple) -> tl.tuple:
    """Adds summaries to a softmax's. Without `totals`, they are single scores."""
    new_top = top
    for k in tl.static_range(len(tops)):
        new_top = tl.maximum(new_top, tops[k])
    shift = tl.where(new_top == _LOWEST, 0, new_top)  # so that scores of -inf weigh nothing
    terms: tl.tuple = ()
    for k in tl.static_range(len(tops)):
        term = tl.exp(tops[k] - shift)
        terms += (term if totals is None else term * totals[k],)
    return new_top, total * tl.exp(top - shift) + sum_in_pairs(terms, top.dtype)


@triton.jit
def _finish(
    values: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    run: tl.tuple,
    UNROLL: tl.constexpr,
) -> None:
    ids, length, num_edges, heads, head = run
    edges = read_ahead(ids, length, UNROLL)
    for step in range(0, tl.max(length), UNROLL):
        left, places = length - step, _places(edges, num_edges, heads, head)
        given = _read(values, places, left, 0.0)
        if weights is not None:
            factors = _read(weights, places, left, 0.0)
        edges = read_ahead(ids + step + UNROLL, left - UNROLL, UNROLL)
        for k in tl.static_range(UNROLL):
            if weights is None:
                result = tl.exp(given[k] - top) / total
            else:
                result = factors[k] * (given[k] - total)
            tl.store(out + places[k], result, k < left)


@triton.jit
def normalize_runs(
    values: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    heads: tl.tensor,
    piece_edges: tl.tensor,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    SUM: tl.constexpr = out.dtype.element_ty
    _, _, _, ids = unpack(csr, num_rows, num_edges)
    piece_groups = tl.cdiv(tl.cdiv(num_edges, piece_edges), SLOTS)
    groups = piece_groups + tl.cdiv(num_rows, SLOTS)
    group, thread = tl.program_id(0) % groups, tl.arange(0, SLOTS * LANES)
    head = tl.program_id(0) // groups * LANES + thread % LANES
    has_pieces = group < piece_groups
    slot = tl.where(has_pieces, group, group - piece_groups) * SLOTS + thread // LANES
    _, _, mine, first, length = find_run(csr, num_rows, num_edges, piece_edges, has_pieces, slot)
    length = tl.where(head < heads, length, 0)

    top, total = tl.full(thread.shape, _LOWEST, SUM), tl.zeros(thread.shape, SUM)
    edges = read_ahead(ids + first, length, UNROLL)
    for step in range(0, tl.max(length), UNROLL):
        left, places = length - step, _places(edges, num_edges, heads, head)
        given = _read(values, places, left, _LOWEST if weights is None else 0.0)
        if weights is not None:
            factors = _read(weights, places, left, 0.0)
        edges = read_ahead(ids + first + step + UNROLL, left - UNROLL, UNROLL)
        if weights is None:
            top, total = _merge(top, total, given, None)
        else:
            products: tl.tuple = ()
            for k in tl.static_range(UNROLL):
                products += (given[k] * factors[k],)
            total += sum_in_pairs(products, SUM)

    if has_pieces:
        summary = partials + (slot.to(tl.int64) * heads + head) * 2
        tl.store(summary, top, mine & (head < heads))
        tl.store(summary + 1, total, mine & (head < heads))
    else:
        run = ids + first, length, num_edges, heads, head
        _finish(values, weights, out, top, total, run, UNROLL)


@triton.jit
def normalize_pieces(
    values: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    heads: tl.tensor,
    piece_edges: tl.tensor,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # The first kernel lets this one start only once the csr is final, so it may be read early.
    audit(csr, num_rows, num_cols, num_edges, True, SLOTS * LANES)
    SUM: tl.constexpr = out.dtype.element_ty
    rowptr, _, _, ids = unpack(csr, num_rows, num_edges)
    groups, thread = tl.cdiv(tl.cdiv(num_edges, piece_edges), SLOTS), tl.arange(0, SLOTS * LANES)
    head = tl.program_id(0) // groups * LANES + thread % LANES
    slot = tl.program_id(0) % groups * SLOTS + thread // LANES
    row, degree, mine, first, length = find_run(csr, num_rows, num_edges, piece_edges, True, slot)
    mine &= head < heads
    start = clamp(tl.load(rowptr + row, mine, other=0), num_edges - degree).to(num_edges.dtype)
    first_piece = tl.cdiv(start, piece_edges)
    count = tl.where(mine, tl.cdiv(start + degree, piece_edges) - first_piece, 0).to(tl.int32)
    longest = tl.max(count)
    if OVERLAP:  # noqa: SIM102 (a constant and a run-time test)
        # Idle programs make room at once. One always waits, or later kernels would not.
        if (longest > 0) | (tl.program_id(0) == 0):
            gdc_wait()

    top, total = tl.full(thread.shape, _LOWEST, SUM), tl.zeros(thread.shape, tl.float64)
    for step in range(0, longest, UNROLL):
        places: tl.tuple = ()
        for k in tl.static_range(UNROLL):
            places += (((first_piece + step + k).to(tl.int64) * heads + head) * 2,)
        totals = _read(partials + 1, places, count - step, 0.0)
        if weights is None:
            top, total = _merge(top, total, _read(partials, places, count - step, _LOWEST), totals)
        else:
            total += sum_in_pairs(totals, SUM)
    run = ids + first, tl.where(mine, length, 0), num_edges, heads, head
    _finish(values, weights, out, top, total.to(SUM), run, UNROLL)
