"""The two-pass column sum. One kernel serves both passes; sizes and `ks` are run-time arguments."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.launch import (
    Gpu,
    Kernel,
    Launch,
    Matrix,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.tiles import store_rounded, sum_in_pairs

# An accumulator takes this many terms before it is folded into the float64 total.
_BLOCK_STEPS = tl.constexpr(8)
_DEPTH = tl.constexpr(8)  # loads that a thread has in flight
_WARPS_PER_MULTIPROCESSOR = 16  # with _DEPTH loads each, enough to saturate the memory


@Kernel
def _sum_chunks(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ks: tl.tensor,
    width: tl.tensor,
    lines: tl.tensor,
    lead: tl.tensor,
    tail: tl.tensor,
    DENSE_AXIS: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DOUBLE: tl.constexpr,
    OVERLAP: tl.constexpr,
    RELEASE: tl.constexpr,
) -> None:
    """out[line, chunk] = the sum of `ks` rows of x[line].

    With dense columns the window starts `lead` columns early, on an aligned address, and ends on
    one too; `tail` elements follow `rows`, where such a window would leave the tensor.
    """
    data, line_stride, row_stride, col_stride = x
    integral: tl.constexpr = data.dtype.element_ty.is_int()
    SUM: tl.constexpr = tl.int64 if integral else tl.float64 if DOUBLE else tl.float32
    # Sums of 16-bit values have bits to spare in float32, and their threads no registers.
    TOTAL: tl.constexpr = tl.float64 if data.dtype.element_ty == tl.float32 else SUM

    tiles = tl.cdiv(lead + width, COLS)
    cols = tl.program_id(0) % tiles * COLS + tl.arange(0, COLS)
    line = (tl.program_id(0) // tiles % lines).to(tl.int64)
    chunk = (tl.program_id(0) // tiles // lines).to(tl.int64)
    data += line * line_stride * VEC
    row = tl.arange(0, ROWS)[:, None]
    first, count = chunk * ks, tl.minimum(ks, rows - chunk * ks).to(ks.dtype)
    readable = cols < width
    if DENSE_AXIS == 1:
        row_step, offsets = row_stride.to(tl.int64) * VEC, cols
        readable = cols < tl.cdiv(lead + width, VEC) * VEC
    elif DENSE_AXIS == 0:
        row_step, offsets = 1, cols.to(tl.int64) * col_stride * VEC
        first, count = first // VEC * VEC, count // VEC * VEC
    else:
        row_step, offsets = row_stride.to(tl.int64), cols.to(tl.int64) * col_stride
    pointers = data + (first + row) * row_step + offsets[None, :]

    if OVERLAP:
        gdc_wait()
        if RELEASE:
            gdc_launch_dependents()
    STEP: tl.constexpr = _DEPTH * ROWS
    totals = tl.zeros((ROWS, COLS), TOTAL)
    for block in range(0, count, _BLOCK_STEPS * STEP):
        sums = tl.zeros((ROWS, COLS), SUM)
        for step in range(block, tl.minimum(block + _BLOCK_STEPS * STEP, count), STEP):
            terms: tl.tuple = ()
            for k in tl.static_range(_DEPTH):
                at = step + k * ROWS
                mask = (row < count - at) & readable[None, :]
                terms += (
                    tl.load(pointers + at * row_step, mask, 0, eviction_policy="evict_first"),
                )
            sums += sum_in_pairs(terms, SUM)
        totals += sums.to(TOTAL)
    total = tl.sum(totals.to(SUM), 0)

    col = cols - lead
    wanted = (col >= 0) & (col < width)
    if DENSE_AXIS == 1 and VEC > 1:
        for extra in range(tl.cdiv(tail, width)):
            ours = wanted & (extra * width + col < tail) & ((rows + extra) // ks == chunk)
            total += tl.load(data + (rows + extra) * row_step + cols, ours, other=0).to(SUM)

    results, out_line_stride, out_chunk_stride, out_col_stride = out
    offsets = line * out_line_stride + chunk * out_chunk_stride + col.to(tl.int64) * out_col_stride
    store_rounded(results + offsets, total, wanted)


class Plan(NamedTuple):
    lanes: int  # threads along the dense axis
    warps: int
    chunks: int


def choose_plan(rows: int, vectors: int, vec: int, folded: bool, last: bool, gpu: Gpu) -> Plan:
    """Narrow tiles need few chunks and a short second pass; wide ones read whole pages."""
    accesses, wide = rows * vectors, vectors >= 3072
    if last or (not folded and rows <= 4096 and vectors >= 128 and not (wide and accesses >> 21)):
        lanes = max(1024 // rows, min(vectors // 64, 8), vectors // 1024)  # one chunk, one launch
        lanes = min(2 if lanes <= 2 else 8 if lanes <= 8 else 32 if lanes <= 32 else 128, vectors)
        lanes = next_power_of_2(lanes)
        if rows * lanes >= 8192 and vectors <= lanes * gpu.multiprocessors:
            return Plan(lanes, 16, 1)
        return Plan(lanes, 4 if lanes == 128 or rows * lanes <= 2048 else 8, 1)
    if wide:
        lanes, warps = 128 if vec > 1 else 256, 4
    else:
        lanes = 32 if vectors >= 512 and accesses >> 22 else 8 if accesses >> 20 else 4
        lanes, warps = min(lanes, next_power_of_2(vectors)), 8
    programs = min(gpu.multiprocessors * _WARPS_PER_MULTIPROCESSOR // warps, accesses >> 11)
    return Plan(lanes, warps, max(programs // ceil_div(vectors, lanes), 1))


class Axis(NamedTuple):
    """A dimension of the result, with its strides in what is read and in what is written."""

    size: int
    in_stride: int
    out_stride: int


def _column_axes(x: Tensor, out: Tensor) -> list[Axis]:
    """The axes of x after the first, merged where they can be. The last is the densest."""
    axes: list[Axis] = []
    for size, in_stride, out_stride in zip(out.shape, x.stride()[1:], out.stride(), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == (size * in_stride, size * out_stride):
            size *= axes.pop().size
        axes.append(Axis(size, in_stride, out_stride))
    if len(axes) > 1:
        axes.sort(key=lambda axis: -(axis.in_stride or math.inf))
    return axes or [Axis(1, 1, 1)]


class Pass(NamedTuple):
    launch: Launch
    programs: int
    sizes: tuple[int, ...]
    lead: int
    partials: tuple[tuple[int, int], torch.dtype] | None  # what it writes, if not the result


def _prepare_passes(
    x: Tensor, out: Tensor, axes: list[Axis], ks: int | None, may_lead: bool, last_pass: bool
) -> list[Pass]:
    double = out.dtype is torch.float64
    rows, row_stride = x.shape[0], x.stride(0)
    lines, line_stride, out_line_stride = axes[0] if len(axes) == 2 else (1, 0, 0)
    cols, col_stride, out_col_stride = axes[-1]
    vec = 16 // x.element_size()
    lead = x.data_ptr() // x.element_size() % vec
    fold, tail = 1, 0

    if col_stride == 1 and not (cols == 1 and row_stride > 1):
        dense_axis = 1
        # Contiguous rows of an awkward width are read `fold` at a time, as one aligned row.
        unit = vec // math.gcd(vec, cols)
        fewest = 32 if x.nbytes >> 27 else 128  # to repay the partial sums that folding adds
        alignable = may_lead or not lead
        contiguous = row_stride == cols and lines == 1
        if contiguous and alignable and rows >= fewest * unit and not last_pass:
            fold = unit if ks is None or ks % unit == 0 or ks >= rows else 1
        elements, width = rows * cols, cols * fold
        rows, row_stride = rows // fold, row_stride * fold
        ragged = (lead + width) % vec != 0
        if (row_stride | line_stride) % vec or not alignable or ragged > row_stride:
            vec, lead = 1, 0
        else:
            rows -= ragged
        tail = elements - rows * width
        row_stride //= vec
    else:
        dense_axis, width = (0 if row_stride == 1 else -1), cols
        if dense_axis < 0 or lead or (col_stride | line_stride | rows | (ks or 0)) % vec:
            vec = 1
        col_stride, lead = col_stride // vec, 0

    gpu = describe(x.device)
    all_rows = rows + ceil_div(tail, width)
    if dense_axis == 0:
        plan = choose_plan(rows, lines * width, vec, False, last_pass, gpu)
        lanes = 4 if rows <= 16 * vec else 64
        tile_rows, tile_cols = lanes * vec, 32 * plan.warps // lanes
    else:
        vectors = lines * ceil_div(lead + width, vec)
        plan = choose_plan(all_rows, vectors, vec, fold > 1, last_pass, gpu)
        tile_rows, tile_cols = ceil_div(32 * plan.warps, plan.lanes), plan.lanes * vec
    if ks is None:
        step = tile_rows * _DEPTH.value
        ks = ceil_div(all_rows, plan.chunks * step) * step
    else:
        ks = ceil_div(ks, fold)
    ks = min(ks, all_rows)
    chunks = ceil_div(all_rows, ks)

    two_passes = chunks * fold > 1
    if two_passes:
        kept = (
            torch.int64 if out.dtype is torch.int64 else torch.float64 if double else torch.float32
        )
        partials = out.new_empty((chunks * fold, lines * cols), dtype=kept)
        target = Matrix(partials, width, lines * width, 1)
    else:
        target = Matrix(out, out_line_stride, 0, out_col_stride)
    source = Matrix(_earlier(x, lead), line_stride // vec, row_stride, col_stride)
    programs = chunks * lines * ceil_div(lead + width, tile_cols)
    sizes = rows, ks, width, lines, lead, tail
    launch = Launch(
        _sum_chunks,
        (layout_of(source), layout_of(target)),
        DENSE_AXIS=dense_axis,
        VEC=vec,
        ROWS=tile_rows,
        COLS=tile_cols,
        DOUBLE=double,
        OVERLAP=gpu.overlaps_launches,
        RELEASE=two_passes,
        num_warps=plan.warps,
        maxnreg=64 if x.is_floating_point() and not double else 128,
        launch_pdl=gpu.overlaps_launches,
    )
    if not two_passes:
        return [Pass(launch, programs, sizes, lead, None)]
    axes = [Axis(lines, cols, out_line_stride), Axis(cols, 1, out_col_stride)]
    second = _prepare_passes(partials, out, axes if lines > 1 else axes[1:], None, False, True)
    return [Pass(launch, programs, sizes, lead, ((chunks * fold, lines * cols), kept)), *second]


def _earlier(x: Tensor, elements: int) -> Tensor:
    return x.as_strided((1,), (1,), x.storage_offset() - elements) if elements else x


@once_per(layout_key)
def _prepare(
    x: Tensor, out: Tensor, _shape: torch.Size, ks: int | None, may_lead: bool
) -> list[Pass] | None:
    axes = _column_axes(x, out)
    return _prepare_passes(x, out, axes, ks, may_lead, False) if len(axes) <= 2 else None


def col_sum(x: Tensor, ks: int | None, out: Tensor) -> None:
    """Fills `out`, which is floating or int64, with the sum of a non-empty `x` over its rows."""
    # Whether the aligned address before x is still in its storage.
    misaligned = x.data_ptr() % 16
    may_lead = not misaligned or misaligned <= x.storage_offset() * x.element_size()
    passes = _prepare(x, out, x.shape, ks, may_lead)
    if passes is None:  # more strides than the kernel takes: peel off the shortest dimension
        _, dim = min((size, dim) for dim, size in enumerate(out.shape) if size > 1)
        for part, result in zip(x.unbind(dim + 1), out.unbind(dim), strict=True):
            col_sum(part, ks, result)
        return
    for launch, programs, sizes, lead, partials in passes:
        sums = out if partials is None else out.new_empty(size=partials[0], dtype=partials[1])
        launch(programs, sizes, _earlier(x, lead), sums)
        x = sums
