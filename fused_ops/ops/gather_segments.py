"""`gather_segments`: runs of positions along one dimension, end to end, with increments added.

Segment `i` fills the result from `offsets[i]` to the next offset, or to `size`, with the source
from `starts[i]` on. It makes each attribute of the loader's batches.
"""

import math

import torch
from torch import Tensor

from fused_ops._library import triton_module
from fused_ops.ops.operator import Operator
from fused_ops.ops.register import register

INTEGERS = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))


@register(torch.ops.fused_ops.gather_segments.default)
class GatherSegments(Operator):
    source: Tensor  # of any dtype; a GPU also reads it from pinned memory
    dim: int
    starts: Tensor
    offsets: Tensor
    increments: Tensor | None  # [segments], or [segments, elements of a slice across dim]
    size: int

    def allocate(self) -> Tensor:
        source, starts, offsets, size = self.source, self.starts, self.offsets, self.size
        shape, segments, device = [*source.shape], starts.shape, starts.device
        if not 0 <= self.dim < len(shape):
            raise ValueError("dim must be in [0, source.dim())")
        if not (
            starts.dtype is offsets.dtype is torch.int64
            and len(segments) == 1
            and offsets.shape == segments
            and offsets.device == device
        ):
            raise ValueError("starts and offsets must be int64 vectors of one length and device")
        # The kernel checks a symbolic size.
        if isinstance(size, int) and (size < 0 or (size > 0 and segments[0] == 0)):
            raise ValueError("offsets must rise from 0 to at most size")
        if source.device != device and not _is_readable_from_a_gpu(source):
            raise ValueError(f"source must be on {device}, or contiguous in pinned memory")
        if self.increments is not None:
            self._check_increments(self.increments, shape)
        shape[self.dim] = size
        return starts.new_empty(size=shape, dtype=source.dtype)

    def _check_increments(self, increments: Tensor, shape: list[int]) -> None:
        expected = [*self.starts.shape]
        if increments.dim() == 2:
            expected.append(math.prod(shape[: self.dim] + shape[self.dim + 1 :]))
        if [*increments.shape] != expected or increments.dtype is not torch.int64:
            raise ValueError(
                "increments must be int64, with a number or a slice of source for each segment"
            )
        if increments.device != self.starts.device:
            raise ValueError(f"increments must be on {self.starts.device}, as starts is")
        if self.source.dtype not in INTEGERS:
            raise ValueError("source must hold integers to take increments")

    def launch(self, out: Tensor) -> None:
        source, tables = self.source, (self.starts.contiguous(), self.offsets.contiguous())
        launcher = triton_module("gather_segments").gather_segments
        launcher(source.contiguous(), self.dim, *tables, self.increments, out)
        if source.is_cpu and out.is_cuda:
            # Before it reuses pinned memory, torch waits only for streams that copied from it.
            source.view(-1)[:1].to(out.device, non_blocking=True)

    def decompose(self) -> Tensor:
        positions = torch.arange(self.size, device=self.starts.device)
        segment = torch.bucketize(positions, self.offsets.contiguous(), right=True) - 1
        rows = positions + (self.starts - self.offsets).index_select(0, segment)
        out = self.source.index_select(self.dim, rows)
        if self.increments is None:
            return out
        added = self.increments.index_select(0, segment).to(out.dtype)
        last = out.movedim(self.dim, -1)
        added = added if added.dim() == 1 else added.T.reshape(last.shape)
        return (last + added).movedim(-1, self.dim).contiguous()


def _is_readable_from_a_gpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and (tensor.is_pinned() or not tensor.numel())
