"""Reading runs of edges, for the kernels that reduce them. aggregate.py explains runs."""

import triton
import triton.language as tl

from triton_ops.csr import MARK_SPACING, clamp, edges_of, unpack
from triton_ops.tiles import addresses


@triton.jit
def run_from(
    cut: tl.tensor, start: tl.tensor, degree: tl.tensor, mine: tl.tensor, piece_edges: tl.tensor
) -> tl.tuple:
    """Returns the first edge and the length of the run that is cut this far into its row.

    A row's first piece also takes the edges before it, so a piece never spans two rows.
    """
    skipped = tl.where(cut >= piece_edges, cut, 0)
    length = tl.where(mine, tl.minimum(cut + piece_edges, degree) - skipped, 0).to(tl.int32)
    return start + skipped, length


@triton.jit
def find_run(
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_edges: tl.tensor,
    piece_edges: tl.tensor,
    has_pieces: tl.tensor,
    slot: tl.tensor,
) -> tl.tuple:
    """Finds the piece of that number, or without `has_pieces` the row.

    Returns its row, the row's degree, whether it is to be run that way, its first edge and length.
    """
    rowptr, marks, _, _ = unpack(csr, num_rows, num_edges)
    live = slot < tl.where(has_pieces, tl.cdiv(num_edges, piece_edges), num_rows)
    mark = tl.load(marks + slot * (piece_edges // MARK_SPACING), live & has_pieces, other=0)
    row = clamp(tl.where(has_pieces, mark, slot), num_rows - 1)
    start, degree = edges_of(rowptr, row, live, num_edges)
    mine = live & ((degree > piece_edges) == has_pieces)
    cut = tl.where(has_pieces, slot * piece_edges - start, 0)
    first, length = run_from(cut, start, degree, mine, piece_edges)
    return row, degree, mine, first, length


@triton.jit
def read_ahead(indices: tl.tensor, remaining: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(UNROLL):
        values += (tl.load(indices + k, k < remaining),)
    return values


@triton.jit
def gather(
    matrix: tl.tensor,
    batch: tl.tensor,
    rows: tl.tuple,
    num_rows: tl.tensor,
    spans: tl.tuple,
    remaining: tl.tensor,
    VEC: tl.constexpr,
) -> tl.tuple:
    """Loads each span of each row. Nothing uses a value yet, so all loads are in flight at once."""
    tiles: tl.tuple = ()
    for k in tl.static_range(len(rows)):
        for span in tl.static_range(len(spans)):
            pointers = addresses(matrix, batch, clamp(rows[k], num_rows - 1), spans[span][0], VEC)
            tiles += (tl.load(pointers, spans[span][1] & (k < remaining), other=0.0),)
    return tiles


@triton.jit
def self_scale(self_eps: tl.tensor, eps: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    scale = 1 + tl.full((1,), self_eps, DTYPE)
    if eps is not None:
        scale += tl.load(eps).to(DTYPE)
    return scale
