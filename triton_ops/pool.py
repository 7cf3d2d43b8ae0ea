"""Pooling without atomics and, where the rows are in order, without a sort.

The first kernel supposes that `batch` ascends. A program finds its graph's rows by a search and
reduces them; a long graph is cut into pieces at multiples of a fixed number of rows. The program
of a piece also notes whether its rows do ascend. If all do, the second kernel merges the pieces.
If not, it starts afresh, and picks each graph's rows out of the whole of `batch`.

`ids` is `batch`, or its sorted copy if `order` gives the row of each entry. `notes` is [4, pieces]:
whether a piece is out of order; its graph; that graph's rows, if it is long and begins with this
piece; and its pieces. The ties of a max or min follow all the pieces' values in `partials`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.reductions import divide, finish, fold_rows, is_tied, neutral, take
from triton_ops.tiles import addresses, in_range, load_rows, store_rounded

_SCAN = tl.constexpr(1024)  # entries of `batch` or `notes` that a program looks at together


@triton.jit
def _count_live(live_rows: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    live = num_rows
    if live_rows is not None:
        stated = tl.load(live_rows)
        tl.device_assert(
            in_range(stated, num_rows + 1), "live_rows exceeds the rows, or is negative"
        )
        live = tl.minimum(tl.maximum(stated, 0), num_rows).to(num_rows.dtype)
    return live


@triton.jit
def write_keys(
    keys: tl.tensor,
    ids: tl.tensor,
    live_rows: tl.tensor,
    id_stride: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Narrows the ids for a sort. Padding goes last, and an id that is out of range stays so."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = row < _count_live(live_rows, num_rows)
    graph = tl.minimum(tl.maximum(tl.load(ids + row * id_stride, live, other=0), -1), size)
    tl.store(keys + row, tl.where(live, graph, size), row < num_rows)


@triton.jit
def _find_rows(ids: tl.tuple, live: tl.tensor, graph: tl.tensor, FAN_OUT: tl.constexpr) -> tl.tuple:
    """Returns where the graph's rows start and end: in [0, live], whatever the ids hold."""
    data, stride = ids
    probe = tl.arange(1, FAN_OUT + 1).to(tl.int64)
    start, end, span = live * 0, live * 0, live
    while span > 0:
        step = tl.cdiv(span, FAN_OUT)
        low, high = start + probe * step - 1, end + probe * step - 1
        before = (low < live) & (tl.load(data + low * stride, low < live) < graph)
        within = (high < live) & (tl.load(data + high * stride, high < live) <= graph)
        counts = tl.sum(before.to(tl.int32) + (within.to(tl.int32) << 16))  # one sum for both
        start += (counts & 0xFFFF) * step
        end += (counts >> 16) * step
        span = step - 1
    return start, end


@triton.jit
def _reduce_run(
    matrix: tl.tensor,
    order: tl.tensor,
    ties_from: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    place: tl.tuple,
    SUM: tl.constexpr,
    REDUCE: tl.constexpr,
    VEC: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Reduces `length` consecutive rows, with their own ties if `ties_from`."""
    batch, cols, in_width = place
    ties = tl.zeros((SLOTS, cols.shape[1]), SUM)
    value = neutral(ties, REDUCE)
    slot = tl.arange(0, SLOTS)[:, None]
    for step in range(0, length, SLOTS * UNROLL):
        tiles: tl.tuple = ()
        counts: tl.tuple = ()
        for k in tl.static_range(UNROLL):  # nothing uses a value yet, so all are in flight at once
            due = step + k * SLOTS + slot < length
            row = first + step + k * SLOTS + slot
            source = row if order is None else tl.load(order + row, due, other=0)
            tiles += (tl.load(addresses(matrix, batch, source, cols, VEC), due & in_width, 0.0),)
            if ties_from is not None:
                pointers = addresses(matrix, batch, ties_from + row, cols, VEC)
                counts += (tl.load(pointers, due & in_width, 0.0),)
        for k in tl.static_range(UNROLL):
            due = step + k * SLOTS + slot < length
            count = 1 if ties_from is None else counts[k]
            value, ties = take(value, ties, tiles[k].to(SUM), count, due, REDUCE)
    return fold_rows(value, ties, REDUCE)


@triton.jit
def _store_graph(
    out: tl.tensor,
    counts: tl.tensor,
    graph: tl.tensor,
    value: tl.tensor,
    ties: tl.tensor,
    length: tl.tensor,
    place: tl.tuple,
    REDUCE: tl.constexpr,
    VEC: tl.constexpr,
) -> None:
    batch, cols, in_width = place
    store_rounded(addresses(out, batch, graph, cols, VEC), finish(value, length, REDUCE), in_width)
    if REDUCE == "mean":
        tl.store(addresses(counts, batch, graph, cols * 0, 1), tl.maximum(length, 1), cols == 0)
    if REDUCE == "max" or REDUCE == "min":
        tl.store(addresses(counts, batch, graph, cols, VEC), tl.maximum(ties, 1), in_width)


@triton.jit
def _place(slab: tl.tensor, width: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """Returns the batch and the columns of a slab, and which of those exist."""
    tiles = tl.cdiv(width, COLS)
    cols = slab % tiles * COLS + tl.arange(0, COLS)[None, :]
    return slab // tiles, cols, cols < width


@triton.jit
def pool_runs(
    x: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    notes: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    live_rows: tl.tensor,
    id_stride: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    vectors: tl.tensor,
    slabs: tl.tensor,
    piece_rows: tl.tensor,
    VEC: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    REDUCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    live, num_pieces = _count_live(live_rows, num_rows), tl.cdiv(num_rows, piece_rows)
    # Pieces take longest, so they go first. Neighbouring programs read the same rows.
    task, slab = tl.program_id(0) // slabs, tl.program_id(0) % slabs
    is_piece, cut = task < num_pieces, tl.minimum(task, num_pieces) * piece_rows
    marked = tl.load(ids + cut.to(tl.int64) * id_stride, is_piece & (cut < live), other=-1)
    graph = tl.where(is_piece, marked, task - num_pieces)
    start, end = _find_rows((ids, id_stride), live, graph, THREADS)
    is_long = in_range(graph, size) & (end - start > piece_rows)
    # A graph's first piece also takes the rows before it, so a piece never spans two graphs.
    leads = cut - start < piece_rows
    first = tl.where(is_piece & ~leads, cut, start)
    length = tl.where(is_piece, tl.minimum(cut + piece_rows, end), end) - first

    if is_long == is_piece:
        place = _place(slab, vectors * VEC, COLS)
        SUM: tl.constexpr = partials[0].dtype.element_ty
        value, ties = _reduce_run(
            x, order, None, first, length, place, SUM, REDUCE, VEC, SLOTS, UNROLL
        )
        if is_piece:
            batch, cols, in_width = place
            tl.store(addresses(partials, batch, task, cols, VEC), value, in_width)
            if REDUCE == "max" or REDUCE == "min":
                tl.store(addresses(partials, batch, num_pieces + task, cols, VEC), ties, in_width)
        else:
            _store_graph(out, counts, graph, value, ties, length, place, REDUCE, VEC)

    if is_piece & (slab == 0):
        descents = tl.zeros((THREADS,), tl.int32)
        for block in range(0, piece_rows, THREADS):
            row = cut.to(tl.int64) + block + tl.arange(0, THREADS)
            own = tl.load(ids + row * id_stride, row < live, other=0)
            after = tl.load(ids + (row + 1) * id_stride, row + 1 < live, other=0)
            descents |= ((row + 1 < live) & (own > after)).to(tl.int32)
            tl.device_assert(
                (row >= live) | in_range(own, size), "batch names a graph outside [0, size)"
            )
        tl.store(notes + task, tl.max(descents))
        tl.store(notes + num_pieces + task, graph)
        merged = is_long & leads & (cut >= start) & (cut < end)
        tl.store(notes + 2 * num_pieces + task, tl.where(merged, end - start, 0))
        tl.store(notes + 3 * num_pieces + task, tl.cdiv(end, piece_rows) - task)


@triton.jit
def _reduce_scattered(
    x: tl.tensor,
    ids: tl.tuple,
    live: tl.tensor,
    graph: tl.tensor,
    place: tl.tuple,
    REDUCE: tl.constexpr,
    VEC: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    """Reduces in float64 a graph whose rows may be anywhere, and counts them."""
    data, stride = ids
    batch, cols, in_width = place
    ties = tl.zeros((SLOTS, cols.shape[1]), tl.float64)
    value, length = neutral(ties, REDUCE), live * 0
    for block in range(0, live, _SCAN):
        at = block + tl.arange(0, _SCAN)
        own = tl.load(data + at.to(tl.int64) * stride, at < live, other=-1) == graph
        found = tl.sum(own.to(tl.int32))
        if found > 0:
            ranks = tl.cumsum(own.to(tl.int32), 0)
            for step in range(0, found, SLOTS):
                rank = step + tl.arange(0, SLOTS)[:, None]
                row = block + tl.sum((ranks[None, :] <= rank).to(tl.int32), 1, keep_dims=True)
                due = (rank < found) & (row < live)
                rows = load_rows(x, batch, row, cols, due & in_width, VEC, True)
                value, ties = take(value, ties, rows, 1, due, REDUCE)
        length += found
    total, count = fold_rows(value, ties, REDUCE)
    return total, count, length


@triton.jit
def pool_rest(
    x: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    notes: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    live_rows: tl.tensor,
    id_stride: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    vectors: tl.tensor,
    slabs: tl.tensor,
    piece_rows: tl.tensor,
    VEC: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    REDUCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
    num_pieces = tl.cdiv(num_rows, piece_rows)
    descents = tl.zeros((_SCAN,), tl.int32)
    if order is None:
        for block in range(0, num_pieces, _SCAN):
            at = block + tl.arange(0, _SCAN)
            descents |= tl.load(notes + at, at < num_pieces, other=0)

    if tl.max(descents) == 0:
        for task in range(tl.program_id(0), num_pieces * slabs, tl.num_programs(0)):
            piece = task // slabs
            length = tl.load(notes + 2 * num_pieces + piece)
            if length > 0:
                place = _place(task % slabs, vectors * VEC, COLS)
                value, ties = _reduce_run(
                    partials,
                    None,
                    num_pieces if REDUCE == "max" or REDUCE == "min" else None,
                    piece,
                    tl.load(notes + 3 * num_pieces + piece),
                    place,
                    tl.float64,
                    REDUCE,
                    VEC,
                    SLOTS,
                    UNROLL,
                )
                graph = tl.load(notes + num_pieces + piece)
                _store_graph(out, counts, graph, value, ties, length, place, REDUCE, VEC)
    else:
        live = _count_live(live_rows, num_rows)
        for job in range(tl.program_id(0), size * slabs, tl.num_programs(0)):
            where = _place(job % slabs, vectors * VEC, COLS)
            total, tied, rows = _reduce_scattered(
                x, (ids, id_stride), live, job // slabs, where, REDUCE, VEC, SLOTS
            )
            _store_graph(out, counts, job // slabs, total, tied, rows, where, REDUCE, VEC)


@triton.jit
def unpool_rows(
    grad: tl.tensor,
    out: tl.tensor,
    gate_x: tl.tensor,
    gate_best: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    live_rows: tl.tensor,
    id_stride: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    vectors: tl.tensor,
    slabs: tl.tensor,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ONE_COUNT: tl.constexpr,
) -> None:
    DOUBLE: tl.constexpr = grad[0].dtype.element_ty == tl.float64
    LANES: tl.constexpr = COLS // VEC
    # Tensors are [accesses, VEC], so that an id is read once an access, not once an element.
    access = tl.arange(0, ROWS * LANES)[:, None]
    slab, tiles = tl.program_id(0) % slabs, tl.cdiv(vectors, LANES)
    batch, vector = slab // tiles, slab % tiles * LANES + access % LANES
    cols, in_width = vector * VEC + tl.arange(0, VEC)[None, :], vector < vectors
    row = (tl.program_id(0) // slabs).to(tl.int64) * ROWS + access // LANES
    graph = tl.load(ids + row * id_stride, row < num_rows, other=0)
    live = row < _count_live(live_rows, num_rows)
    valid = live & in_range(graph, size)
    mask = valid & in_width
    value = load_rows(grad, batch, graph, cols, mask, VEC, DOUBLE)
    if counts is not None:
        if ONE_COUNT:
            count = tl.load(addresses(counts, batch, graph, row * 0, 1), valid, other=1.0)
        else:
            count = tl.load(addresses(counts, batch, graph, cols, VEC), mask, other=1.0)
        value = divide(value, count)
    if gate_x is not None:
        own = load_rows(gate_x, batch, row, cols, mask, VEC, DOUBLE)
        best = load_rows(gate_best, batch, graph, cols, mask, VEC, DOUBLE)
        value = tl.where(is_tied(own, best), value, 0)
    store_rounded(addresses(out, batch, row, cols, VEC), value, (row < num_rows) & in_width)
    tl.device_assert(valid | ~live, "batch names a graph outside [0, size)")
