"""Pooling."""

from torch import Tensor

from fused_ops.reference.aggregate import reduce_rows


def pool(x: Tensor, batch: Tensor, size: int | None = None, reduce: str = "sum") -> Tensor:
    if x.dim() == 1:
        return pool(x.unsqueeze(-1), batch, size, reduce).squeeze(-1)
    if size is None:
        size = int(batch.max()) + 1 if len(batch) else 0
    return reduce_rows(x.double(), batch.long(), size, reduce).to(x.dtype)
