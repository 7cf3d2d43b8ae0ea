"""Chooses the tiles of the pooling kernels, and launches them."""

from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.launch import (
    Launch,
    Layout,
    Setting,
    between,
    ceil_div,
    describe,
    layout_key,
    layout_of,
    next_power_of_2,
    once_per,
)
from triton_ops.pool_kernels import pool_rest, pool_runs, unpool_rows
from triton_ops.reductions import has_ties
from triton_ops.tiles import as_batches, column_layout, tile_shape, view_matrices

_WARPS = 4
_UNROLL = 8  # rows in flight for each thread
_REGISTERS = 64  # left to itself, ptxas takes fewer and waits for each load
_UNPOOL_ACCESSES = 4  # for each thread
_REST_PROGRAMS = 2  # for each multiprocessor; they mostly find nothing to do
# A piece is at least a row for each thread. Longer ones mean fewer partial results.
_PIECE_ROWS = 128, 1024
# Picking scattered rows out takes rows x graphs steps, and one program for each graph. From
# either of these sizes on, the ids are sorted in case they need it.
_SORT_FROM_ROWS, _SORT_FROM_STEPS = 1 << 18, 1 << 30


class _Pool(NamedTuple):
    runs: Launch
    rest: Launch
    vectors: int
    slabs: int  # batches times tiles of columns
    partial_size: int  # for each piece
    programs: int  # of the second kernel


def pool(
    x: Tensor, batch: Tensor, reduce: str, live_rows: Tensor | None, out: Tensor, counts: Tensor
) -> None:
    """Fills `out` [..., size, F] and `counts`, of which one is not empty; see `fused_ops::pool`."""
    shape = x.shape
    if shape[-1] == 0:  # there is no gradient to share out
        counts.fill_(1)
        return
    num_rows, size, order = shape[-2], out.shape[-2], None
    if len(shape) > 3:
        x, out, counts = as_batches(x), as_batches(out), as_batches(counts)
    if num_rows >= _SORT_FROM_ROWS or num_rows * size >= _SORT_FROM_STEPS:
        batch, order = _sort(batch, size, live_rows)
    plan = _prepare_pool(x, out, counts, batch, order, live_rows, (shape[:-2], shape[-1], reduce))
    piece_rows = between(_PIECE_ROWS[0], next_power_of_2(num_rows >> 9), _PIECE_ROWS[1])
    num_pieces = ceil_div(num_rows, piece_rows)
    partials = counts.new_empty(num_pieces * plan.partial_size)
    notes = counts.new_empty(4 * num_pieces, dtype=torch.int32)
    scalars = batch.stride(0), num_rows, size, plan.vectors, plan.slabs, piece_rows
    tensors = x, out, counts, partials, notes, batch, order, live_rows
    plan.runs((num_pieces + size) * plan.slabs, scalars, *tensors)
    plan.rest(plan.programs, scalars, *tensors)


def _sort(batch: Tensor, size: int, live_rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Padding goes last. An id that is out of range stays so, for the kernel to report."""
    ids = batch.clamp(-1, size).to(torch.int16 if size < 1 << 15 else torch.int32)
    if live_rows is not None:
        ids.masked_fill_(torch.arange(len(ids), device=ids.device) >= live_rows.view(()), size)
    return ids.sort(stable=True)


@once_per(layout_key)
def _prepare_pool(
    x: Tensor,
    out: Tensor,
    counts: Tensor,
    batch: Tensor,
    order: Tensor | None,
    live_rows: Tensor | None,
    options: tuple[torch.Size, int, str],
) -> _Pool:
    leading, width, reduce = options
    vec, matrices = view_matrices(x, out, counts if has_ties(reduce) else None)
    sources, results, ties = map(layout_of, matrices)
    batches, vectors = leading.numel(), width // vec
    layouts = [
        sources,
        results,
        ties or column_layout(counts),
        Layout(counts.dtype, strides=(vectors, batches * vectors, 1)),
        Layout(torch.int32),
        *map(layout_of, (batch, order, live_rows)),
    ]
    slots, cols = tile_shape(width, vec, _WARPS)
    gpu = describe(x.device)
    settings: dict[str, Setting] = {"VEC": vec, "REDUCE": reduce, "num_warps": _WARPS}
    settings |= {"OVERLAP": gpu.overlaps_launches, "launch_pdl": gpu.overlaps_launches}
    runs = {"COLS": cols, "SLOTS": slots, "UNROLL": _UNROLL, "THREADS": 32 * _WARPS}
    # Finding a scattered row costs each slot a pass over a block of ids. So the slots are few, and
    # a whole warp shares each pass, however narrow the rows.
    rest = {"COLS": 32 * vec, "SLOTS": 2 * _WARPS, "UNROLL": _UNROLL // 2}
    return _Pool(
        Launch(pool_runs, layouts, maxnreg=_REGISTERS, **runs, **settings),
        Launch(pool_rest, layouts, **rest, **settings),
        vectors,
        batches * ceil_div(width, cols),
        batches * width * (2 if has_ties(reduce) else 1),
        gpu.multiprocessors * _REST_PROGRAMS,
    )


def unpool(
    grad: Tensor,
    batch: Tensor,
    counts: Tensor | None,
    gate_x: Tensor | None,
    gate_best: Tensor | None,
    live_rows: Tensor | None,
    out: Tensor,
) -> None:
    """Fills `out` [..., N, F], which is not empty; see `fused_ops::unpool`."""
    shape, given = out.shape, (grad, out, gate_x, gate_best, counts)
    tensors = given if len(shape) < 4 else [it if it is None else as_batches(it) for it in given]
    one_count = counts is not None and counts.shape[-1] == 1
    options = shape[:-2], shape[-1], one_count
    launch, rows, vectors, slabs = _prepare_unpool(batch, live_rows, options, *tensors)
    scalars = batch.stride(0), shape[-2], grad.shape[-2], vectors, slabs
    launch(ceil_div(shape[-2], rows) * slabs, scalars, *tensors, batch, live_rows)


@once_per(layout_key)
def _prepare_unpool(
    batch: Tensor,
    live_rows: Tensor | None,
    options: tuple[torch.Size, int, bool],
    *tensors: Tensor | None,
) -> tuple[Launch, int, int, int]:
    leading, width, one_count = options
    vec, matrices = view_matrices(*tensors[:-1], None if one_count else tensors[-1])
    layouts = [layout_of(it) for it in (*matrices, batch, live_rows)]
    if one_count:
        layouts[4] = column_layout(tensors[-1])
    rows, cols = tile_shape(width, vec, _WARPS * _UNPOOL_ACCESSES)
    settings = {"VEC": vec, "ROWS": rows, "COLS": cols, "ONE_COUNT": one_count}
    launch = Launch(unpool_rows, layouts, num_warps=_WARPS, **settings)
    return launch, rows, width // vec, leading.numel() * ceil_div(width, cols)
