"""A stable radix sort of edges by row, in a single launch.

On small graphs a launch costs more than a phase of the sort. So all programs are resident at once
(a cooperative launch), loop over the tiles, and meet at barriers between phases. That also lets
the device decide, with no word from the host, that the edges have not changed and need no sort.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_ops.csr import MARK_SPACING, unpack
from triton_ops.launch import INTERPRETED, Kernel, Launch, ceil_div, describe, once_per_layout
from triton_ops.tiles import in_range

# Every supported GPU holds this many threads of this many registers on a multiprocessor.
_RESIDENT_THREADS, _REGISTERS = 1024, 64
# Beyond this many edges times passes, torch's radix sort repays its many launches.
_LIBRARY_SORT_WORK = 1 << 20


@triton.jit
def _barrier(arrivals: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Waits for every program and its writes. Returns the arrivals that there have then been."""
    tl.debug_barrier()
    expected += tl.num_programs(0)
    seen = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
    while seen < expected:
        seen = tl.atomic_add(arrivals, 0, sem="acquire")
    tl.debug_barrier()
    return expected


@triton.jit
def _sort_tiles(
    keys: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    num_edges: tl.tensor,
    shift: tl.tensor,
    TILE: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    """Writes counts[digit, tile], and each tile's (digit, place) pairs in order.

    The last tile is padded with the highest digit, which sorts last.
    """
    tiles = tl.cdiv(num_edges, TILE)
    place = tl.arange(0, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        edge = tile * TILE + place
        digit = tl.where(edge < num_edges, tl.load(keys + edge), -1) >> shift & (DIGITS - 1)
        tl.store(counts + tl.arange(0, DIGITS) * tiles + tile, tl.histogram(digit, DIGITS))
        tl.store(order + edge, tl.sort(digit * TILE + place))


@triton.jit
def _scan_counts(
    counts: tl.tensor, tiles: tl.tensor, TILE: tl.constexpr, DIGITS: tl.constexpr
) -> None:
    """Replaces each digit's counts by their running totals over the tiles."""
    for digit in range(tl.program_id(0), DIGITS, tl.num_programs(0)):
        carried = tl.zeros((), tl.int32)
        for first in range(0, tiles, TILE):
            tile = first + tl.arange(0, TILE)
            count = tl.load(counts + digit * tiles + tile, tile < tiles, other=0)
            tl.store(counts + digit * tiles + tile, carried + tl.cumsum(count), tile < tiles)
            carried += tl.sum(count)


@triton.jit
def _scatter(
    source: tl.tuple,
    target: tl.tuple,
    order: tl.tensor,
    counts: tl.tensor,
    num_edges: tl.tensor,
    TILE: tl.constexpr,
    DIGITS: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> None:
    """Moves the edges into the order of one digit. A sorted tile is written in runs."""
    tiles = tl.cdiv(num_edges, TILE)
    place = tl.arange(0, TILE)
    running = counts + tl.arange(0, DIGITS) * tiles
    totals = tl.load(running + tiles - 1)
    digit_start = tl.cumsum(totals) - totals
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        live = place < num_edges - tile * TILE
        # One element at a time, so that neighbouring threads write neighbouring slots below.
        ordered = tl.load(order + tl.max_contiguous(tile * TILE + place, 1))
        through = tl.load(running + tile)
        before = tl.load(running + tile - 1, tile > 0, other=0)
        # Where a digit's run goes, less where it stands in the sorted tile.
        offset = digit_start + through - tl.cumsum(through - before)
        slot = tl.gather(offset, ordered // TILE, 0) + place
        edge = tile * TILE + (ordered & (TILE - 1))
        # All loads go before any store: the compiler cannot tell that they do not overlap.
        moved = [tl.load(array + edge, live) for array in source[:ARRAYS]]
        for array in tl.static_range(ARRAYS):
            tl.store(target[array] + slot, moved[array], live)


@triton.jit
def _index_rows(
    keys: tl.tensor,
    csr: tl.tensor,
    num_rows: tl.tensor,
    num_edges: tl.tensor,
    THREADS: tl.constexpr,
    FAN_OUT: tl.constexpr,
) -> None:
    """Writes rowptr and marks from the sorted rows. A search, unlike a fill, is blind to gaps."""
    rowptr, marks, _, _ = unpack(csr, num_rows, num_edges)
    for block in range(tl.program_id(0), tl.cdiv(num_rows + 1, THREADS), tl.num_programs(0)):
        row = block * THREADS + tl.arange(0, THREADS)
        below = tl.zeros((THREADS,), num_edges.dtype)
        span = num_edges
        while span > 0:  # several probes at a time: the search waits on memory, not on arithmetic
            stride = span // FAN_OUT + 1
            passed = tl.zeros_like(below)
            for k in tl.static_range(1, FAN_OUT):
                probe = k * stride <= num_edges - below
                passed += (probe & (tl.load(keys + below + k * stride - 1, probe) < row)).to(
                    below.dtype
                )
            below += passed * stride
            span = stride - 1
        tl.store(rowptr + row, below, row <= num_rows)
    for block in range(
        tl.program_id(0), tl.cdiv(num_edges, MARK_SPACING * THREADS), tl.num_programs(0)
    ):
        mark = block * THREADS + tl.arange(0, THREADS)
        live = mark * MARK_SPACING < num_edges
        tl.store(marks + mark, tl.load(keys + mark * MARK_SPACING, live), live)


@Kernel
def _sort(
    edge_index: tl.tensor,
    csr: tl.tensor,
    scratch: tl.tensor,
    state: tl.tensor,
    snapshot: tl.tensor,
    permutation: tl.tensor,
    axis_stride: tl.tensor,
    edge_stride: tl.tensor,
    row_axis: tl.tensor,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    passes: tl.tensor,
    IF_CHANGED: tl.constexpr,
    WITH_IDS: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    THREADS: tl.constexpr,
    FAN_OUT: tl.constexpr,
) -> None:
    """`state` starts as zeros: a barrier for each row_axis, then whether the edges have changed.

    Given the `permutation` that sorts the edges, `scratch` is their sorted rows.
    """
    DIGITS: tl.constexpr = 1 << BITS
    tiles = tl.cdiv(num_edges, TILE)
    arrivals, changed, arrived = state + row_axis, state + 2, tl.zeros((), tl.int32)
    edge_stride = edge_stride.to(tl.int64)

    if snapshot is not None:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            edge = tile * TILE + tl.arange(0, TILE)
            for axis in tl.static_range(2):
                now = tl.load(
                    edge_index + axis * axis_stride + edge * edge_stride, edge < num_edges
                )
                kept = snapshot + axis * num_edges + edge
                differs = (edge < num_edges) & (now != tl.load(kept, edge < num_edges))
                tl.store(kept, now, differs)
                tl.store(changed + tl.zeros_like(edge), 1, differs)
        arrived = _barrier(arrivals, arrived)
    if IF_CHANGED:  # noqa: SIM102 (a constant and a run-time test)
        if tl.load(changed, volatile=True) == 0:
            return

    # Rows, cols and ids pass back and forth between two sets of arrays, and end in the csr.
    _, _, col, ids = unpack(csr, num_rows, num_edges)
    size = tiles.to(tl.int64) * TILE
    order, counts = scratch + 3 * size, scratch + (5 if WITH_IDS else 4) * size
    source = scratch, col, ids
    target = scratch + size, scratch + 2 * size, scratch + 4 * size
    if passes % 2 == 1:
        source, target = target, source

    rows, cols = edge_index + row_axis * axis_stride, edge_index + (1 - row_axis) * axis_stride
    first_bad = tl.zeros((TILE,), num_edges.dtype) + num_edges
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        edge = tile * TILE + tl.arange(0, TILE)
        live = edge < num_edges
        row = tl.load(rows + edge * edge_stride, live, other=0)
        node = tl.load(cols + edge * edge_stride, live, other=0)
        valid = in_range(row, num_rows) & in_range(node, num_cols)
        if permutation is None:
            follows = live & (edge > 0) & (passes == 0)
            valid &= tl.load(rows + (edge - 1) * edge_stride, follows, other=0) <= row
            tl.store(source[0] + edge, tl.where(valid, row, 0), live)
            origin = edge
        else:
            origin = tl.load(permutation + edge, live)
            node = tl.load(cols + origin * edge_stride, live)
        first_bad = tl.where(valid, first_bad, tl.minimum(first_bad, edge))
        tl.store(source[1] + edge, node, live)
        if WITH_IDS:
            tl.store(source[2] + edge, origin, live)
    bad = tl.min(first_bad)
    tl.debug_barrier()  # the first pass reads only this program's own tiles

    if permutation is None:
        for digit in range(passes):
            shift = tl.cast(digit * BITS, tl.int32)
            _sort_tiles(source[0], order, counts, num_edges, shift, TILE, DIGITS)
            arrived = _barrier(arrivals, arrived)
            _scan_counts(counts, tiles, TILE, DIGITS)
            arrived = _barrier(arrivals, arrived)
            _scatter(source, target, order, counts, num_edges, TILE, DIGITS, 3 if WITH_IDS else 2)
            arrived = _barrier(arrivals, arrived)
            source, target = target, source
        if passes == 0:
            _barrier(arrivals, arrived)
    _index_rows(scratch, csr, num_rows, num_edges, THREADS, FAN_OUT)

    # Faults are raised last, so that no program is left waiting at a barrier.
    if bad < num_edges:
        axis = tl.where(
            in_range(tl.load(rows + bad * edge_stride), num_rows), 1 - row_axis, row_axis
        )
        value = tl.load(edge_index + axis * axis_stride + bad * edge_stride)
        limit = tl.where(axis == row_axis, num_rows, num_cols)
        tl.device_print(
            "edge_index[i, j] is v, valid range [0, n); i, j, v, n =", axis, bad, value, limit
        )
        tl.device_assert(
            in_range(value, limit), "edge_index has a node index outside the valid range"
        )
        tl.device_assert(bad == num_edges, "edge_index is marked as sorted, but is out of order")


class Plan(NamedTuple):
    passes: int
    bits: int  # of a digit
    tile: int
    warps: int
    fan_out: int  # of the search for each row's first edge


def choose_plan(num_rows: int, num_edges: int) -> Plan:
    key_bits = max((num_rows - 1).bit_length(), 1)
    passes = ceil_div(key_bits, 8)
    bits = max(ceil_div(key_bits, passes), 6)
    return Plan(passes, bits, 512 if num_edges >> 15 else 256, 4, 4 if num_rows >> 15 else 8)


def sort_edges(
    edge_index: Tensor,
    size: tuple[int, int],
    by_target: Tensor | None,
    by_source: Tensor | None,
    with_ids: bool,
    sorted_axis: int | None = None,
    snapshot: Tensor | None = None,
) -> None:
    """Fills either csr or both from at least one edge; `size` is (sources, targets).

    Given the int32 `snapshot` of the edges that they hold already, it redoes them, and the
    snapshot, only if edge_index differs from it.
    """
    state = edge_index.new_zeros(4, dtype=torch.int32)
    if_changed = snapshot is not None
    for row_axis, csr in ((1, by_target), (0, by_source)):
        if csr is None:
            continue
        how = size, row_axis, row_axis == sorted_axis, with_ids, if_changed
        scratch_size, launch = _prepare(edge_index, csr, snapshot, *how)
        if scratch_size is None:
            scratch, permutation = edge_index[row_axis].int().contiguous().sort(stable=True)
        else:
            scratch, permutation = csr.new_empty(scratch_size), None
        launch(edge_index, csr, scratch, state, snapshot, permutation)
        snapshot = None  # the second sort follows the verdict that the first left in `state`


@once_per_layout
def _prepare(
    edge_index: Tensor,
    csr: Tensor,
    snapshot: Tensor | None,
    size: tuple[int, int],
    row_axis: int,
    presorted: bool,
    with_ids: bool,
    if_changed: bool,
) -> tuple[int | None, Launch]:
    """The size of the scratch, or None if torch is to sort the rows, and the launch."""
    num_rows, num_cols, num_edges = size[row_axis], size[1 - row_axis], edge_index.shape[1]
    plan = choose_plan(num_rows, num_edges)
    passes = 0 if presorted else plan.passes
    by_library = not if_changed and passes * num_edges > _LIBRARY_SORT_WORK
    tiles, threads = ceil_div(num_edges, plan.tile), 32 * plan.warps
    resident = describe(csr.device).multiprocessors * (_RESIDENT_THREADS // threads)
    useful = max(tiles, 1 << plan.bits, ceil_div(num_rows, threads))
    fresh = csr.new_empty(0)  # stands for the scratch and the state
    launch = _sort.prepare(
        1 if INTERPRETED else min(useful, resident),  # the interpreter runs one at a time
        (edge_index, csr, fresh, fresh, snapshot, fresh.long() if by_library else None),
        (
            *edge_index.stride(),
            row_axis,
            num_edges,
            num_rows,
            num_cols,
            0 if by_library else passes,
        ),
        IF_CHANGED=if_changed,
        WITH_IDS=with_ids,
        TILE=plan.tile,
        BITS=plan.bits,
        THREADS=threads,
        FAN_OUT=plan.fan_out,
        num_warps=plan.warps,
        maxnreg=_REGISTERS,
        launch_cooperative_grid=True,
    )
    return None if by_library else tiles * ((4 + with_ids) * plan.tile + (1 << plan.bits)), launch
