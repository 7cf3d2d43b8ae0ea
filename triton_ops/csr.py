"""The layout of sorted edges, as in csrc/cpu/views.h: rowptr, marks, col and ids, back to back."""

import triton
import triton.language as tl

from triton_ops.launch import ceil_div

# marks[k] is the row of edge k * MARK_SPACING.
MARK_SPACING = tl.constexpr(64)


def csr_length(num_rows: int, num_edges: int, with_ids: bool) -> int:
    return num_rows + 1 + ceil_div(num_edges, MARK_SPACING.value) + num_edges * (1 + with_ids)


@triton.jit
def unpack(csr: tl.tensor, num_rows: tl.tensor, num_edges: tl.tensor) -> tl.tuple:
    """Pointers to rowptr, marks, col and ids."""
    marks = csr + num_rows + 1
    col = marks + tl.cdiv(num_edges, MARK_SPACING)
    return csr, marks, col, col + num_edges
