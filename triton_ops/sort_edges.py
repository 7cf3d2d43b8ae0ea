"""Chooses between our radix sort and torch's, and launches it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.launch import (
    CACHED_LAUNCHES,
    INTERPRETED,
    Launch,
    Layout,
    Scalars,
    ceil_div,
    describe,
)
from triton_ops.sort_edges_kernels import radix_sort

# Every supported GPU holds this many threads of this many registers on a multiprocessor.
_RESIDENT_THREADS, _REGISTERS = 1024, 64
# Beyond this many edges times passes, torch's radix sort repays its many launches.
_LIBRARY_SORT_WORK = 1 << 20


class Plan(NamedTuple):
    passes: int
    bits: int  # of a digit
    tile: int
    warps: int
    fan_out: int  # of the search for each row's first edge


def _key_bits(num_rows: int) -> int:
    return max((num_rows - 1).bit_length(), 1)


def choose_plan(num_rows: int, num_edges: int) -> Plan:
    key_bits = _key_bits(num_rows)
    passes = ceil_div(key_bits, 8)
    bits = max(ceil_div(key_bits, passes), 6)
    return Plan(passes, bits, 512 if num_edges >> 15 else 256, 4, 4 if num_rows >> 15 else 8)


class _Schedule(NamedTuple):
    programs: int  # that would have work
    scratch_size: int
    passes: tuple[int, int]  # by rows, and by columns
    plan: Plan


@functools.lru_cache(CACHED_LAUNCHES)
def _schedule(num_rows: int, num_cols: int, num_edges: int, with_ids: bool) -> _Schedule:
    passes, bits, tile, warps, _ = plan = choose_plan(num_rows, num_edges)
    tiles = ceil_div(num_edges, tile)
    programs = max(tiles, 1 << bits, ceil_div(num_rows, 32 * warps))
    scratch_size = max(tiles * ((4 + with_ids) * tile + (1 << bits)), programs)
    return _Schedule(programs, scratch_size, (passes, ceil_div(_key_bits(num_cols), bits)), plan)


def sort_edges(
    edge_index: Tensor,
    num_rows: int,
    num_cols: int,
    transposed: bool,
    with_ids: bool,
    presorted: bool,
    csr: Tensor,
    snapshot: Tensor | None,
) -> None:
    """Fills `csr`, and copies the edges to the contiguous int32 `snapshot`."""
    num_edges, row_axis = edge_index.shape[1], 0 if transposed else 1
    if num_edges == 0:
        csr.zero_()
        return
    programs, scratch_size, (passes, _), plan = _schedule(num_rows, num_cols, num_edges, with_ids)
    passes, permutation = 0 if presorted else passes, None
    if passes * num_edges > _LIBRARY_SORT_WORK:
        scratch, permutation = edge_index[row_axis].int().contiguous().sort(stable=True)
        passes = 0
    else:
        scratch = csr.new_empty(scratch_size)
    present = False, snapshot is not None, permutation is not None
    launch = _launch(edge_index.dtype, *present, False, csr.device, with_ids, *plan[1:])
    scalars = *edge_index.stride(), row_axis, num_edges, num_rows, num_cols, passes, 0
    _cooperate(
        launch, programs, plan, scalars, edge_index, csr, None, scratch, snapshot, permutation
    )


def follow_edges(
    edge_index: Tensor,
    snapshot: Tensor,
    csr: Tensor,
    csr_t: Tensor | None,
    num_src: int,
    num_dst: int,
    with_ids: bool,
) -> None:
    """Redoes the snapshot, csr and its transpose, if edge_index differs from the snapshot."""
    if (num_edges := edge_index.shape[1]) == 0:
        return
    programs, scratch_size, passes, plan = _schedule(num_dst, num_src, num_edges, with_ids)
    scratch, present = csr.new_empty(scratch_size), (csr_t is not None, True, False)
    launch = _launch(edge_index.dtype, *present, True, csr.device, with_ids, *plan[1:])
    scalars = *edge_index.stride(), 1, num_edges, num_dst, num_src, *passes
    _cooperate(launch, programs, plan, scalars, edge_index, csr, csr_t, scratch, snapshot, None)


# By device. Under MPS or a green context the process has fewer multiprocessors than the GPU.
_resident_threads: dict[torch.device, int] = {}


def _cooperate(
    launch: Launch, programs: int, plan: Plan, scalars: Scalars, edges: Tensor, *rest: Tensor | None
) -> None:
    """Launches as many programs as are resident at once. Their number never changes the result."""
    device = edges.device
    threads = _resident_threads.get(device) or describe(device).multiprocessors * _RESIDENT_THREADS
    _resident_threads[device] = threads
    programs = (
        1 if INTERPRETED else min(programs, threads // (32 * plan.warps))
    )  # it runs them in turn
    try:
        launch(programs, scalars, edges, *rest)
    except RuntimeError as error:
        if "too many blocks in cooperative launch" not in str(error) or programs == 1:
            raise
        _resident_threads[device] = programs // 2 * 32 * plan.warps
        _cooperate(launch, programs, plan, scalars, edges, *rest)


@functools.lru_cache(CACHED_LAUNCHES)
def _launch(
    index_dtype: torch.dtype,
    with_csr_t: bool,
    with_snapshot: bool,
    with_permutation: bool,
    if_changed: bool,
    _device: torch.device,
    with_ids: bool,
    bits: int,
    tile: int,
    warps: int,
    fan_out: int,
) -> Launch:
    ours = Layout(torch.int32)  # every operand but edge_index is a whole tensor
    layouts = (
        Layout(index_dtype, aligned=False),
        ours,
        ours if with_csr_t else None,
        ours,
        ours if with_snapshot else None,
        Layout(torch.int64) if with_permutation else None,
    )
    return Launch(
        radix_sort,
        layouts,
        IF_CHANGED=if_changed,
        WITH_IDS=with_ids,
        TILE=tile,
        BITS=bits,
        THREADS=32 * warps,
        FAN_OUT=fan_out,
        num_warps=warps,
        maxnreg=_REGISTERS,
        launch_cooperative_grid=True,
    )
