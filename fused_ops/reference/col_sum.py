"""The column sum."""

import torch
from torch import Tensor


def col_sum(x: Tensor, ks: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return x.to(dtype).sum(0, dtype=torch.float64 if dtype.is_floating_point else None).to(dtype)
