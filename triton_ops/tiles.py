"""Loading and storing tiles of rows, shared by the kernels.

Kernels take a constant VEC: the elements in one 16-byte access, or 1. Above 1, columns are
contiguous, and widths and strides are passed in units of VEC: multiplying them back in the kernel
is what tells the compiler that wide accesses are safe.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops.launch import Layout, Matrix, layout_of, next_power_of_2

# x, attr, weight, relu, best and by_row; see Gate in csrc/cpu/aggregation.h.
Gate = tuple[Tensor | None, Tensor | None, Tensor | None, bool, Tensor | None, bool]
NO_GATE: Gate = None, None, None, False, None, False


def as_batches(tensor: Tensor) -> Tensor:
    """[..., rows, cols] with at most one leading dimension."""
    return tensor.flatten(0, -3) if tensor.dim() > 3 else tensor


def with_dense_rows(tensor: Tensor) -> Tensor:
    """For node features that are gathered many times: one copy costs less than strided reads."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def view_matrices(*tensors: Tensor | None) -> tuple[int, list[Matrix | None]]:
    """The widest VEC that all of these [..., rows, cols] tensors allow, and their views."""
    layouts: list[tuple[Tensor, int, int, int] | None] = []
    vec = 8
    for tensor in tensors:
        if tensor is None:
            layouts.append(None)
            continue
        tensor = as_batches(tensor)
        *batch, row_stride, col_stride = tensor.stride()
        batch_stride = batch[0] if batch else 0
        layouts.append((tensor, batch_stride, row_stride, col_stride))
        if col_stride != 1 or tensor.data_ptr() % 16:
            vec = 1
        # The lowest set bit is the largest power of two that divides them all.
        multiples = vec | tensor.shape[-1] | batch_stride | row_stride
        vec = multiples & -multiples
    assert layouts[0] is not None
    vec = min(vec, 16 // layouts[0][0].element_size())
    return vec, [it and Matrix(it[0], it[1] // vec, it[2] // vec, it[3]) for it in layouts]


def as_column(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.unsqueeze(-1)


def column_layout(column: Tensor | None) -> Layout | None:
    """Of a [..., rows, 1] operand, which is read with a VEC of 1 whatever the others' is."""
    return None if column is None else layout_of(view_matrices(column)[1][0])


def tile_shape(width: int, vec: int, warps: int) -> tuple[int, int]:
    """Rows and columns of a tile that gives each thread one access, and a row at most one warp."""
    lanes = min(next_power_of_2(width // vec), 32)
    return 32 * warps // lanes, lanes * vec


def needs_float64(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.dtype is torch.float64 for tensor in tensors)


@triton.jit
def addresses(
    matrix: tl.tensor, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor, VEC: tl.constexpr
) -> tl.tensor:
    """`rows` and `cols` broadcast against each other."""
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
    """matrix[batch, rows, cols] in the accumulator's type; zero outside `mask`."""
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
