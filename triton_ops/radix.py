"""One pass of a stable radix sort, in three phases with a barrier between each two.

1. `sort_tiles` sorts each tile of edges by one digit of their row, and notes where in the tile each
   value of that digit has its run.
2. `scan_runs` adds up each value's runs over the tiles, which tells how far each run must move.
3. `scatter` moves the edges.

A digit may have thousands of values, so that most small graphs take a single pass. Every phase
shares its work out by edges or by values, so a hub costs no more than any other node.
"""

import triton
import triton.language as tl

from triton_ops.bitonic import bitonic_sort
from triton_ops.csr import MARK_SPACING, unpack

# The values that one program scans at a time. There are at most THREADS such blocks.
BLOCK = tl.constexpr(128)
_DEPTH = tl.constexpr(32)  # tiles that one thread scans at a time


@triton.jit
def lay_out(scratch: tl.tensor, values: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Returns a pass's tables, which follow one another in `scratch`.

    They are each tile's (value, place) pairs in order, each block's total, where each value begins
    within its block, and an entry for each value and tile.
    """
    return scratch, scratch + size, scratch + size + TILE, scratch + size + TILE + values


@triton.jit
def _entry(runs: tl.tensor, value: tl.tensor, tile: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Returns the address of a value's entry for one tile."""
    return runs + (tiles.to(tl.int64) * (value // BLOCK) + tile) * BLOCK + value % BLOCK


@triton.jit
def sort_tiles(
    keys: tl.tensor,
    digit: tl.tuple,
    tables: tl.tuple,
    num_edges: tl.tensor,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Sorts each tile, and writes where each run begins and ends in the halves of its entry."""
    shift, mask, values = digit
    order, _, _, runs = tables
    place, tiles = tl.arange(0, TILE), tl.cdiv(num_edges, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        edge = tile * TILE + place
        key = tl.load(keys + edge, edge < num_edges)
        for first in range(0, values, TILE):
            tl.store(_entry(runs, first + place, tile, tiles), 0, first + place < values)
        # The last tile's padding sorts last.
        pairs = tl.where(edge < num_edges, key >> shift & mask, values) * TILE + place
        pairs = bitonic_sort(pairs, THREADS // 32)
        tl.store(order + edge, pairs)

        value = pairs // TILE
        following = tl.gather(value, (place + 1) % TILE, 0)
        is_last = (value != following) | (place == TILE - 1)
        begin = _entry(runs, following, tile, tiles).to(tl.pointer_type(tl.int16))
        end = _entry(runs, value, tile, tiles).to(tl.pointer_type(tl.int16)) + 1
        tl.debug_barrier()  # the zeros must be written first
        tl.store(begin, place + 1, (value < following) & (following < values))
        tl.store(end, place + 1, is_last & (value < values))


@triton.jit
def scan_runs(tables: tl.tuple, values: tl.tensor, tiles: tl.tensor, THREADS: tl.constexpr) -> None:
    """Replaces each run by its place among its value's edges, less its place in its tile."""
    _, totals, starts, runs = tables
    # A thread scans a column of entries by itself, since a scan across threads is much slower.
    # A value has several threads, each with the next _DEPTH tiles.
    GROUPS: tl.constexpr = THREADS // BLOCK
    thread, depth = tl.arange(0, THREADS)[None, :], tl.arange(0, _DEPTH)[:, None]
    for block in tl.range(tl.program_id(0), values // BLOCK, tl.num_programs(0), disable_licm=True):
        count = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, tiles, GROUPS * _DEPTH):
            tile = first + thread // BLOCK * _DEPTH
            entries = _entry(runs, block * BLOCK, tile, tiles) + thread % BLOCK + depth * BLOCK
            # Hiding the alignment keeps the compiler from giving a thread several columns.
            entries, live = tl.multiple_of(entries, (4, 4)), depth < tiles - tile
            run = tl.load(entries, live, other=0)
            tl.debug_barrier()  # or the compiler would wait for each load in turn
            end = run >> 16
            length = end - (run & 0xFFFF)
            sums = tl.sum(length, 0).reshape(GROUPS, BLOCK)
            before = (count[None, :] + tl.cumsum(sums, 0) - sums).reshape(1, THREADS)
            tl.store(entries, before + tl.cumsum(length, 0) - end, live)
            count += tl.sum(sums, 0)
        tl.store(starts + block * BLOCK + tl.arange(0, BLOCK), tl.cumsum(count) - count)
        tl.store(totals + block, tl.sum(count))


@triton.jit
def scatter(
    source: tl.tuple,
    target: tl.tuple,
    tables: tl.tuple,
    values: tl.tensor,
    graph: tl.tuple,
    is_whole_row: tl.tensor,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    WITH_IDS: tl.constexpr,
) -> None:
    """Moves the rows, columns and ids into the digit's order.

    A digit that is the whole row also gives the csr its rowptr and marks, and no row need move.
    """
    order, totals, starts, runs = tables
    csr, num_rows, num_edges = graph
    rowptr, marks, _, _ = unpack(csr, num_rows, num_edges)
    thread, stride = tl.arange(0, THREADS), tl.num_programs(0) * THREADS
    total = tl.load(totals + thread, thread < values // BLOCK, other=0)
    before_block, tiles = tl.cumsum(total) - total, tl.cdiv(num_edges, TILE)
    for first in range(tl.program_id(0) * THREADS, num_edges, stride):
        tile, live = first // TILE, thread < num_edges - first
        pair = tl.load(order + first + thread, live, other=0)
        value, edge = pair // TILE, tile * TILE + pair % TILE
        # All loads go first: the compiler moves none across a store that may overlap.
        key = tl.load(source[0] + edge, live & ~is_whole_row)
        moved = [tl.load(array + edge, live) for array in source[1 : 3 if WITH_IDS else 2]]
        slot = tl.load(starts + value) + tl.load(_entry(runs, value, tile, tiles))
        slot += tl.gather(before_block, value // BLOCK, 0) + first % TILE + thread
        tl.store(target[0] + slot, key, live & ~is_whole_row)
        for array in tl.static_range(len(moved)):
            tl.store(target[1 + array] + slot, moved[array], live)
        is_marked = live & is_whole_row & (slot % MARK_SPACING == 0)
        tl.store(marks + slot // MARK_SPACING, value, is_marked)
    if is_whole_row:
        from_last = tl.num_programs(0) - 1 - tl.program_id(0)  # which are likelier to be idle
        for first in range(from_last * THREADS, num_rows + 1, stride):
            row = first + thread
            value = tl.minimum(row, values - 1).to(tl.int32)
            start = tl.load(starts + value) + tl.gather(before_block, value // BLOCK, 0)
            tl.store(rowptr + row, tl.where(row < num_rows, start, num_edges), row <= num_rows)
