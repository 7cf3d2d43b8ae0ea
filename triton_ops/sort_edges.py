"""A stable radix sort of edges by row, in a single launch. radix.py has one pass of it.

On small graphs a launch costs more than a phase of the sort. So all programs are resident at once
(a cooperative launch), loop over the tiles, and meet at barriers between phases. That also lets
the device decide, with no word from the host, that the edges have not changed and need no sort.
"""

import triton
import triton.language as tl

from triton_ops.barrier import wait_for_all
from triton_ops.csr import MARK_SPACING, unpack
from triton_ops.radix import BLOCK, lay_out, scan_runs, scatter, sort_tiles
from triton_ops.tiles import in_range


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
    from_last = tl.num_programs(0) - 1 - tl.program_id(0)  # which are likelier to be idle
    for block in range(from_last, tl.cdiv(num_edges, MARK_SPACING * THREADS), tl.num_programs(0)):
        mark = block * THREADS + tl.arange(0, THREADS)
        live = mark * MARK_SPACING < num_edges
        tl.store(marks + mark, tl.load(keys + mark * MARK_SPACING, live), live)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> None:
    for block in range(tl.program_id(0), tl.cdiv(length, 2 * TILE), tl.num_programs(0)):
        at = block * 2 * TILE + tl.arange(0, 2 * TILE)
        tl.store(target + at, tl.load(source + at, at < length), at < length)


@triton.jit
def _differs(
    edge_index: tl.tuple,
    snapshot: tl.tensor,
    verdicts: tl.tensor,
    num_edges: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Tells whether any edge differs from the snapshot. Every program learns the same answer."""
    data, axis_stride, edge_stride = edge_index
    place = tl.arange(0, TILE)
    differs = tl.zeros((TILE,), tl.int1)
    for tile in range(tl.program_id(0), tl.cdiv(num_edges, TILE), tl.num_programs(0)):
        edge = tile * TILE + place
        for axis in tl.static_range(2):
            now = tl.load(data + axis * axis_stride + edge * edge_stride, edge < num_edges, other=0)
            differs |= now != tl.load(snapshot + axis * num_edges + edge, edge < num_edges, other=0)
    tl.store(verdicts + tl.program_id(0), tl.max(differs.to(tl.int32)))
    wait_for_all()
    for first in range(0, tl.num_programs(0), TILE):
        differs |= (
            tl.load(verdicts + first + place, first + place < tl.num_programs(0), other=0) > 0
        )
    return tl.max(differs.to(tl.int32)) > 0


@triton.jit
def _sort_one_way(
    edge_index: tl.tuple,
    way: tl.tuple,
    scratch: tl.tensor,
    snapshot: tl.tensor,
    permutation: tl.tensor,
    num_edges: tl.tensor,
    WITH_IDS: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    FAN_OUT: tl.constexpr,
) -> tl.tensor:
    """Returns the first bad edge in this program's tiles, or `num_edges`."""
    data, axis_stride, edge_stride = edge_index
    csr, row_axis, num_rows, num_cols, passes, bits = way
    tiles = tl.cdiv(num_edges, TILE)

    # Rows, cols and ids pass back and forth between two sets of arrays, and end in the csr.
    _, _, col, ids = unpack(csr, num_rows, num_edges)
    size = tiles.to(tl.int64) * TILE
    spare = scratch + (4 if WITH_IDS else 3) * size
    source = scratch, col, ids
    target = scratch + size, scratch + 2 * size, scratch + 3 * size
    if passes % 2 == 1:
        source, target = target, source

    rows, cols = data + row_axis * axis_stride, data + (1 - row_axis) * axis_stride
    first_bad = tl.zeros((TILE,), num_edges.dtype) + num_edges
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        edge = tile * TILE + tl.arange(0, TILE)
        live = edge < num_edges
        row = tl.load(rows + edge * edge_stride, live, other=0)
        node = tl.load(cols + edge * edge_stride, live, other=0)
        valid = in_range(row, num_rows) & in_range(node, num_cols)
        if snapshot is not None:
            tl.store(snapshot + row_axis * num_edges + edge, row, live)
            tl.store(snapshot + (1 - row_axis) * num_edges + edge, node, live)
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
        # What the compiler would hoist out of this loop does not fit in the registers.
        for shift in tl.range(0, passes * bits, bits, disable_licm=True):
            if shift > 0:
                wait_for_all()
            mask = ((1 << bits) - 1).to(tl.int32)
            highest = tl.minimum(tl.maximum(num_rows - 1, 0) >> shift, mask).to(tl.int32)
            values = (highest // BLOCK + 1) * BLOCK
            digit = tl.cast(shift, tl.int32), mask, values
            tables = lay_out(spare, values, size, TILE)
            sort_tiles(source[0], digit, tables, num_edges, TILE, THREADS)
            wait_for_all()
            scan_runs(tables, values, tiles, THREADS)
            wait_for_all()
            graph = csr, num_rows, num_edges
            scatter(source, target, tables, values, graph, passes == 1, TILE, THREADS, WITH_IDS)
            source, target = target, source
    if passes != 1:
        if permutation is None:
            wait_for_all()
        _index_rows(scratch, csr, num_rows, num_edges, THREADS, FAN_OUT)
    return bad


@triton.jit
def _report(edge_index: tl.tuple, way: tl.tuple, bad: tl.tensor, num_edges: tl.tensor) -> None:
    data, axis_stride, edge_stride = edge_index
    _, row_axis, num_rows, num_cols, _, _ = way
    if bad < num_edges:
        edge = data + bad * edge_stride
        row_is_valid = in_range(tl.load(edge + row_axis * axis_stride), num_rows)
        axis = tl.where(row_is_valid, 1 - row_axis, row_axis)
        value = tl.load(edge + axis * axis_stride)
        limit = tl.where(row_is_valid, num_cols, num_rows)
        tl.device_print(
            "edge_index[i, j] is v, valid range [0, n); i, j, v, n =", axis, bad, value, limit
        )
        tl.device_assert(
            in_range(value, limit), "edge_index has a node index outside the valid range"
        )
        tl.device_assert(bad == num_edges, "edge_index is marked as sorted, but is out of order")


@triton.jit
def radix_sort(
    data: tl.tensor,
    csr: tl.tensor,
    csr_t: tl.tensor,
    scratch: tl.tensor,
    snapshot: tl.tensor,
    permutation: tl.tensor,
    original_snapshot: tl.tensor,
    original_csr: tl.tensor,
    original_csr_t: tl.tensor,
    axis_stride: tl.tensor,
    edge_stride: tl.tensor,
    row_axis: tl.tensor,
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    num_cols: tl.tensor,
    passes: tl.tensor,
    bits: tl.tensor,
    passes_t: tl.tensor,
    bits_t: tl.tensor,
    IF_CHANGED: tl.constexpr,
    WITH_IDS: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    FAN_OUT: tl.constexpr,
) -> None:
    """Sorts the edges by row.

    Given the `permutation` that sorts the edges, `scratch` is their sorted rows.
    """
    edge_index = data, axis_stride, edge_stride.to(tl.int64)
    if IF_CHANGED:
        compared = snapshot
        if original_snapshot is not None:
            compared, edges = original_snapshot, num_edges.to(tl.int64)
            but_rows = 1 + tl.cdiv(edges, MARK_SPACING) + edges * (2 if WITH_IDS else 1)
            _copy(original_snapshot, snapshot, 2 * edges, TILE)
            _copy(original_csr, csr, num_rows + but_rows, TILE)
            if csr_t is not None:
                _copy(original_csr_t, csr_t, num_cols + but_rows, TILE)
        if not _differs(edge_index, compared, scratch, num_edges, TILE):
            return
        wait_for_all()  # to have read the verdicts from the scratch
    way, bad = (csr, row_axis, num_rows, num_cols, passes, bits), num_edges
    for turn in range(1 if csr_t is None else 2):
        now = way
        if csr_t is not None:  # noqa: SIM102 (decided when it is compiled)
            if turn == 1:
                wait_for_all()
                now = csr_t, 1 - row_axis, num_cols, num_rows, passes_t, bits_t
        found = _sort_one_way(
            edge_index,
            now,
            scratch,
            snapshot,
            permutation,
            num_edges,
            WITH_IDS,
            TILE,
            THREADS,
            FAN_OUT,
        )
        bad = tl.minimum(bad, found)
    # Faults are raised last, so that no program is left waiting at a barrier.
    _report(edge_index, way, bad, num_edges)
