"""`gather_segments`: runs of positions along one dimension, end to end, with increments added.

Segment `i` fills the result from `offsets[i]` to the next offset, or to `size`, with the source
from `starts[i]` on. The loader packs each attribute with it.
"""

import torch
from torch import Tensor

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
        shape = [*self.source.shape]
        shape[self.dim] = self.size
        return self.starts.new_empty(shape, dtype=self.source.dtype)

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
