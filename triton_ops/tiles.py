"""Loading and storing tiles of rows, shared by the kernels.

Kernels take a constant VEC: the elements in one 16-byte access, or 1. Above 1, columns are
contiguous, and widths and strides are passed in units of VEC: multiplying them back in the kernel
is what tells the compiler that wide accesses are safe.
"""

import triton
import triton.language as tl


@triton.jit
def addresses(
    matrix: tl.tensor, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor, VEC: tl.constexpr
) -> tl.tensor:
    """Returns the addresses of a matrix's elements. `rows` and `cols` broadcast together."""
    data, batch_stride, row_stride, col_stride = matrix
    if VEC == 1:
        cols = cols.to(tl.int64) * col_stride
    if row_stride.dtype == tl.int32:  # unsigned factors make the product a single instruction
        row_stride = row_stride.to(tl.uint32)
    return (
        data + batch.to(tl.int64) * batch_stride * VEC + cols + rows.to(tl.int64) * row_stride * VEC
    )


@triton.jit
def load_rows(
    matrix: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
    VEC: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tensor:
    """Loads matrix[batch, rows, cols] in the accumulator's type, and zero outside `mask`."""
    values = tl.load(addresses(matrix, batch, rows, cols, VEC), mask, other=0.0)
    return values.to(tl.float64 if DOUBLE else tl.float32)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores with one rounding to nearest even, from float64 to 16 bits too."""
    if values.dtype == tl.float64 and pointers.dtype.element_ty.primitive_bitwidth == 16:
        # The way leads through float32, which is harmless if that step rounds to odd.
        dropped: tl.constexpr = (1 << 29) - 1
        bits = values.to(tl.int64, bitcast=True)
        odd = (bits | ((bits & dropped) + dropped)) >> 29 << 29
        tl.store(pointers, odd.to(tl.float64, bitcast=True).to(tl.float32), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def sum_in_pairs(terms: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """Adds tiles as a tree."""
    if len(terms) == 1:
        return terms[0].to(DTYPE)
    else:
        half: tl.constexpr = len(terms) // 2
        return sum_in_pairs(terms[:half], DTYPE) + sum_in_pairs(terms[half:], DTYPE)


@triton.jit
def in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < size)
