"""Copies whole segments of a tensor end to end, adding increments: how a batch is made."""

import functools
import math

import torch
import triton.language as tl
from torch import Tensor

from triton_ops.launch import Kernel, Launch, Layout, ceil_div

_WARPS = 4
_BLOCK = 1024  # elements that a program copies in one step
# Other dtypes are copied as bytes.
_NATIVE = {
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


@Kernel
def _gather_segments(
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
    """`source` is [planes, length, inner]. `parts` programs share a segment of one plane."""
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


def gather_segments(
    source: Tensor,
    dim: int,
    starts: Tensor,
    offsets: Tensor,
    increments: Tensor | None,
    out: Tensor,
) -> None:
    """Fills `out`, which is not empty; see `fused_ops::gather_segments`.

    `source`, `starts` and `offsets` are contiguous.
    """
    shape, segments = source.shape, starts.numel()
    planes, size, inner = math.prod(shape[:dim]), out.size(dim), math.prod(shape[dim + 1 :])
    if source.dtype not in _NATIVE:
        inner *= source.itemsize
        source, out = (it.as_strided((it.numel(),), (1,)).view(torch.uint8) for it in (source, out))
    strides = (0, 0) if increments is None else (*increments.stride(), 0)[:2]
    parts = ceil_div(size * inner, segments * _BLOCK)  # one step each, for a segment of mean length
    launch = _prepare(out.get_device(), out.dtype, increments is not None)
    scalars = segments, parts, size, shape[dim], inner, *strides
    launch(planes * segments * parts, scalars, out, source, starts, offsets, increments)


@functools.cache
def _prepare(device: int, dtype: torch.dtype, adds: bool) -> Launch:
    """A Launch serves one device. Segments begin anywhere, so alignment would gain nothing."""
    values, indices = Layout(dtype, aligned=False), Layout(torch.int64, aligned=False)
    layouts = values, values, indices, indices, indices if adds else None
    return Launch(_gather_segments, layouts, BLOCK=_BLOCK, num_warps=_WARPS)
