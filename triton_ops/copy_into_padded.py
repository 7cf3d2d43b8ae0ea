"""Copies up to six tensors into larger buffers, and writes up to three counts."""

import triton
import triton.language as tl


@triton.jit
def copy_into_padded(
    copy_0: tl.tensor,
    copy_1: tl.tensor,
    copy_2: tl.tensor,
    copy_3: tl.tensor,
    copy_4: tl.tensor,
    copy_5: tl.tensor,
    count_0: tl.tensor,
    count_1: tl.tensor,
    count_2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Makes the copies and writes the counts. Each program takes one block of every copy."""
    _copy_block(copy_0, BLOCK)
    _copy_block(copy_1, BLOCK)
    _copy_block(copy_2, BLOCK)
    _copy_block(copy_3, BLOCK)
    _copy_block(copy_4, BLOCK)
    _copy_block(copy_5, BLOCK)
    if tl.program_id(0) == 0:
        _write(count_0)
        _write(count_1)
        _write(count_2)


@triton.jit
def _copy_block(copy: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copies a block of words, whose runs of `length` lie `spacing` apart in the buffer."""
    buffer, source, words, length, spacing = copy
    first = tl.program_id(0).to(words.dtype) * BLOCK
    if first < words:
        at = first + tl.arange(0, BLOCK)
        values = tl.load(source + at, at < words)
        tl.store(buffer + (at // length).to(tl.int64) * spacing + at % length, values, at < words)


@triton.jit
def _write(count: tl.tensor) -> None:
    place, value, is_used = count
    tl.store(place, value.to(tl.int64), is_used != 0)
