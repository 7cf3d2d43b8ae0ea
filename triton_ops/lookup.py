"""Sums of table rows, and their gradient for small tables.

Every row of a small table is a hub, so the gradient is a product on the tensor cores: a matrix of
ones, where a row has a key, times the rows' gradients. A key is a row of the stacked tables.
Both kernels get `codes` as its pointer, its two strides, and the tables' sizes.
"""

import triton
import triton.language as tl

from triton_ops.tiles import addresses, in_range


@triton.jit
def _code(codes: tl.tuple, row: tl.tensor, live: tl.tensor, TABLE: tl.constexpr) -> tl.tuple:
    """Returns a column of codes, and which of them are in range."""
    column = codes[0] + codes[2].to(tl.int64) * TABLE
    code = tl.load(column + row.to(tl.int64) * codes[1], live, other=0)
    return code, in_range(code, codes[3 + TABLE])


@triton.jit
def sum_rows(
    codes: tl.tuple,
    tables: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    vectors: tl.tensor,
    VEC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums the tables' rows. The `count` vectors are numbered straight through, so none idles."""
    SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane = tl.arange(0, VEC)[None, :]
    row, live = at // vectors, at < count
    total, sound = tl.zeros((BLOCK, VEC), SUM), live
    for table in tl.static_range(len(tables)):
        code, valid = _code(codes, row, live, table)
        start = (code.to(tl.int64) * vectors + (at - row * vectors)) * VEC
        total += tl.load(tables[table] + start + lane, live & valid, other=0.0).to(SUM)
        sound &= valid
    tl.store(out + at.to(tl.int64) * VEC + lane, total, live)
    tl.device_assert(sound | ~live, "a code is not a row of its table")


@triton.jit
def _keys_of(
    codes: tl.tuple, row: tl.tensor, live: tl.tensor, first: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """Returns each row's bits for the keys [first, first + KEYS), and if its codes are good."""
    BITS: tl.constexpr = tl.int64 if KEYS > 32 else tl.int32
    bits, sound, start = tl.zeros_like(row).to(BITS), live, -first
    for table in tl.static_range(len(codes) - 3):
        code, valid = _code(codes, row, live, table)
        key = start + code.to(tl.int32)
        bits |= (live & valid & in_range(key, KEYS)).to(BITS) << (key & (KEYS - 1)).to(BITS)
        sound &= valid
        start += codes[3 + table]
    return bits, sound | ~live


@triton.jit
def _leading_bits(values: tl.tensor) -> tl.tensor:
    """Returns the part of a float32 that a bfloat16 holds exactly."""
    return (values.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _product(hits: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Returns hits @ values. A float32 goes in as three bfloat16 parts, the least first."""
    if values.dtype == tl.float32:
        PIECE: tl.constexpr = tl.bfloat16
        high = _leading_bits(values)
        middle = _leading_bits(values - high)
        ones = tl.where(hits, 1.0, 0.0).to(PIECE)
        sums = tl.dot(ones, (values - high - middle).to(PIECE))
        return tl.dot(ones, high.to(PIECE), tl.dot(ones, middle.to(PIECE), sums))
    else:
        return tl.dot(tl.where(hits, 1.0, 0.0).to(values.dtype), values)


@triton.jit
def sum_by_code(
    codes: tl.tuple,
    grad: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    ks: tl.tensor,
    num_keys: tl.tensor,
    vectors: tl.tensor,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Sums into out[chunk, key] the rows of grad, among the chunk's `ks`, that have the key."""
    DOUBLE: tl.constexpr = grad[0].dtype.element_ty == tl.float64
    width, zero = vectors * VEC, tl.zeros((1, 1), tl.int32)
    key_tiles, tiles = tl.cdiv(num_keys, KEYS), tl.cdiv(width, COLS)
    first = tl.program_id(0) % key_tiles * KEYS
    cols = tl.program_id(0) // key_tiles % tiles * COLS + tl.arange(0, COLS)[None, :]
    chunk = tl.program_id(0) // key_tiles // tiles
    begin, end = chunk * ks, tl.minimum(chunk * ks + ks, rows)
    key = tl.arange(0, KEYS)[:, None]
    out += (chunk.to(tl.int64) * num_keys + first) * width
    wanted = (first + key < num_keys) & (cols < width)

    by_product = not DOUBLE
    if not DOUBLE:
        sums, sound = tl.zeros((KEYS, COLS), tl.float32), tl.full((ROWS,), True, tl.int1)
        for step in tl.range(begin, end, ROWS, num_stages=1):
            row = step + tl.arange(0, ROWS)
            mask = (row[:, None] < end) & (cols < width)
            values = tl.load(addresses(grad, zero, row[:, None], cols, VEC), mask, other=0.0)
            bits, good = _keys_of(codes, row, row < end, first, KEYS)
            sums += _product((bits[None, :] >> key) & 1 != 0, values)
            sound &= good
        # Zero times infinity or NaN would spoil other keys, and is sure to show.
        finite = tl.min((tl.abs(sums) < float("inf")).to(tl.int32))
        by_product = (finite & tl.min(sound.to(tl.int32))) != 0
        if by_product:
            tl.store(out + key.to(tl.int64) * width + cols, sums, wanted)
    if not by_product:
        totals = tl.zeros((KEYS, COLS), tl.float64 if DOUBLE else tl.float32)
        for at in range(begin, end):
            one = at + zero
            terms = tl.load(addresses(grad, zero, one, cols, VEC), cols < width, other=0.0)
            its_bits, its_good = _keys_of(codes, one, one < end, first, KEYS)
            totals += tl.where((its_bits >> key) & 1 != 0, terms.to(totals.dtype), 0.0)
            # The forward pass has asserted this. Here that call would slow the tensor cores.
            totals = tl.where(its_good, totals, float("nan"))
        tl.store(out + key.to(tl.int64) * width + cols, totals, wanted)
