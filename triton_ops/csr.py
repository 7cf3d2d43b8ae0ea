"""The layout of sorted edges, as in csrc/views.h: rowptr, marks, col and ids, back to back."""

import triton
import triton.language as tl

from triton_ops.tiles import in_range

# marks[k] is the row of edge k * MARK_SPACING.
MARK_SPACING = tl.constexpr(64)
_AUDIT_STEP = tl.constexpr(4)  # entries that a thread checks at once


@triton.jit
def unpack(csr: tl.tensor, num_rows: tl.tensor, num_edges: tl.tensor) -> tl.tuple:
    """Pointers to rowptr, marks, col and ids."""
    marks = csr + num_rows + 1
    col = marks + tl.cdiv(num_edges, MARK_SPACING)
    return csr, marks, col, col + num_edges


@triton.jit
def edges_of(rowptr: tl.tensor, row: tl.tensor, live: tl.tensor, num_edges: tl.tensor) -> tl.tuple:
    """Returns each live row's first edge and degree, inside the arrays whatever those hold."""
    end = clamp(tl.load(rowptr + row + 1, live, other=0), num_edges).to(tl.int32)
    start = clamp(tl.load(rowptr + row, live, other=0), end).to(tl.int32)
    return start, end - start


@triton.jit
def clamp(index: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(index.to(tl.uint32), highest.to(tl.uint32))


@triton.jit
def audit(
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    num_edges: tl.tensor,
    WITH_IDS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Asserts that this program's share of the csr is sound; the sums only clamp what they read."""
    rowptr, marks, col, ids = unpack(csr, num_rows, num_edges)
    BLOCK: tl.constexpr = _AUDIT_STEP * THREADS
    sound = tl.full((BLOCK,), True, tl.int1)
    blocks = tl.cdiv(tl.maximum(num_rows, num_edges), BLOCK)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        start = tl.load(rowptr + at, at < num_rows, other=0)
        end = tl.load(rowptr + at + 1, at < num_rows, other=0)
        sound &= (start <= end) & ((at > 0) | (start == 0))
        sound &= (at != num_rows - 1) | (end == num_edges)
        sound &= (at >= num_edges) | in_range(tl.load(col + at, at < num_edges), num_cols)
        if WITH_IDS:
            sound &= (at >= num_edges) | in_range(tl.load(ids + at, at < num_edges), num_edges)
        marked = at < tl.cdiv(num_edges, MARK_SPACING)
        row = tl.load(marks + at, marked, other=-1)
        start, degree = edges_of(rowptr, row, in_range(row, num_rows), num_edges)
        sound &= ~marked | in_range(at * MARK_SPACING - start, degree)
    tl.device_assert(sound, "csr is damaged, or was sorted for a graph of another size")
