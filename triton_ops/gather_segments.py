"""Copies whole segments of a tensor end to end, adding increments."""

import triton
import triton.language as tl


@triton.jit
def gather_segments(
    out: tl.tensor,
    source: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    increments: tl.tensor,
    segments: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    segment_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copies segments of `source`, [planes, length, inner]. `parts` programs share each."""
    part = (tl.program_id(0) % parts).to(tl.int64)
    segment = (tl.program_id(0) // parts % segments).to(tl.int64)
    plane = (tl.program_id(0) // parts // segments).to(tl.int64)

    start, begin = tl.load(starts + segment), tl.load(offsets + segment)
    following = tl.load(offsets + tl.minimum(segment + 1, segments - 1))
    end = tl.where(segment + 1 < segments, following, size.to(tl.int64))
    ordered = (begin >= 0) & (begin <= end) & (end <= size) & ((segment > 0) | (begin == 0))
    inside = (start >= 0) & (start <= length - (end - begin))
    tl.device_assert(ordered, "offsets must rise from 0 to at most size")
    tl.device_assert(inside, "starts puts a segment outside source")

    count = tl.where(ordered & inside, (end - begin) * inner, 0)
    for first in range(part * BLOCK, count, parts.to(tl.int64) * BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        live = at < count
        values = tl.load(source + (plane * length + start) * inner + at, live)
        if increments is not None:
            column = plane * inner + at % inner
            added = tl.load(increments + segment * segment_stride + column * column_stride, live)
            values += added.to(values.dtype)
        tl.store(out + (plane * size + begin) * inner + at, values, live)
